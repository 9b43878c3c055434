"""Multi-run experiments: model comparisons, ablations and hyperparameter searches."""
