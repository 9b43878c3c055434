"""The parts of an explanation and of a report that are specific to multilabel tasks."""

import pandas as pd

from kgmsa.explanations.sample import Sample
from kgmsa.explanations.words import word_attributions
from kgmsa.schema import LABEL_SEPARATOR, TEXT, Task

#: Each class needs its own occlusion pass.
_MAX_EXPLAINED_CLASSES = 6


def explain_classes(sample: Sample) -> dict[str, pd.DataFrame | None]:
    """Map the top class, then the other predicted ones, to their word attributions, if any."""
    run, calibration = sample.predictor.run, sample.predictor.calibration
    if not run.task.multilabel:
        return {}
    scores = sample.predictor.infer(sample.graphs).scores
    predicted_count = calibration.predict_labels(scores).sum().clip(1, _MAX_EXPLAINED_CLASSES)
    uses_text = TEXT in run.config.modalities
    return {
        run.task.classes[index]: word_attributions(sample, index) if uses_text else None
        for index in calibration.rank_labels(scores)[0, :predicted_count].tolist()
    }


def parse_indicators(cells: pd.Series, task: Task) -> pd.DataFrame:
    """Convert joined class names to a boolean column per class."""
    rows = [[name in names for name in task.classes] for names in cells.str.split(LABEL_SEPARATOR)]
    return pd.DataFrame(rows, cells.index, list(task.classes))


def compute_confusion_counts(samples: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Count each class's true and false positives and negatives."""
    true, predicted = (parse_indicators(samples[name], task) for name in ("label", "prediction"))
    masks_by_outcome = {
        "true positive": true & predicted,
        "false positive": ~true & predicted,
        "false negative": true & ~predicted,
        "true negative": ~true & ~predicted,
    }
    return pd.DataFrame({name: mask.sum() for name, mask in masks_by_outcome.items()})
