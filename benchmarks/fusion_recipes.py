"""Score a training recipe on a store of classes, by cross-validation outside its test split.

    python -m benchmarks.fusion_recipes STORE MODEL [KEY=VALUE ...]

It prints each epoch's accuracy and ROC AUC (the mean over classes, one against the rest) on the
pooled validation folds. No epoch is selected and no threshold is fitted, so the scores are not
optimistic. Fold `i` is trained with seed `i`.
"""

import argparse

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from benchmarks.reporting import format_table
from kgmsa import Store
from kgmsa.data.fold_store import select_fold
from kgmsa.experiments.folds import create_folds
from kgmsa.runs.configuration import merge_user_config, resolve_config
from kgmsa.runs.inference import infer
from kgmsa.training import Trainer
from kgmsa.training.setup import TrainingComponents, create_graph_builder
from kgmsa.utils.device import DeviceConfig

FOLD_COUNT = 5


def train_fold(store, user_config):
    """Return the validation probabilities, ``[epochs, classes, samples]``, and the labels."""
    config = resolve_config(store, user_config)
    device_config = DeviceConfig.resolve("auto", config.precision)
    builder = create_graph_builder(store, config)
    components = TrainingComponents.prepare(store, config, builder, device_config)
    model, valid, logits = components.model, components.valid, []
    Trainer(model, components.train.dataset, valid.dataset, config).fit(
        lambda _: logits.append(infer(model, valid.dataset, device_config).scores)
    )
    return softmax(logits, axis=2).swapaxes(1, 2), valid.labels[:, 0].astype(int)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("store", type=Store)
    parser.add_argument("model")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    results = [
        train_fold(
            select_fold(args.store, fold),
            merge_user_config(None, args.overrides, model=args.model, seed=index, patience=1000),
        )
        for index, fold in enumerate(create_folds(args.store, FOLD_COUNT, validation_only=True))
    ]
    history, labels = (np.concatenate(arrays, axis=-1) for arrays in zip(*results, strict=True))
    rows = []
    for epoch, probabilities in enumerate(history, 1):
        accuracy = np.mean(probabilities.argmax(axis=0) == labels)
        auc = roc_auc_score(np.eye(len(probabilities))[labels], probabilities.T)
        rows.append([str(epoch), f"{accuracy:.1%}", f"{auc:.1%}"])
    print(format_table(["Epoch", "Accuracy", "ROC AUC"], rows))


if __name__ == "__main__":
    main()
