import math
import statistics

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from kgmsa.errors import ConfigError, DataError
from kgmsa.metrics import compute_per_class_metrics, score, score_resamples
from kgmsa.schema import Task

pytestmark = pytest.mark.filterwarnings("error")

MOSI, SIMS, REGRESSION = Task(scale="mosi"), Task(scale="sims"), Task()
BINARY, MULTICLASS = Task(("no", "yes")), Task(("negative", "neutral", "positive"))
MULTILABEL = Task(tuple("abcd"), multilabel=True)
TASKS = [MOSI, SIMS, REGRESSION, BINARY, MULTICLASS]


def compute_metrics(task, labels, predictions):
    return score(task, np.array(labels, np.float64), np.array(predictions, np.float32))


def compute_accuracy(pairs):
    return sum(label == prediction for label, prediction in pairs) / len(pairs)


def compute_class_f1(pairs, class_index):
    denominator = sum(
        (label == class_index) + (prediction == class_index) for label, prediction in pairs
    )
    return 2 * pairs.count((class_index, class_index)) / denominator


def compute_weighted_f1(pairs):
    return statistics.mean(compute_class_f1(pairs, label) for label, _ in pairs)


def compute_macro_f1(pairs):
    return statistics.mean(
        compute_class_f1(pairs, class_index) for class_index in {x for pair in pairs for x in pair}
    )


def compute_uar(pairs):
    return sklearn_metrics.balanced_accuracy_score(*zip(*pairs, strict=True))


def map_pairs(pairs, function):
    return [(function(label), function(prediction)) for label, prediction in pairs]


def compute_regression_reference(pairs):
    return {
        "mae": statistics.mean(abs(label - prediction) for label, prediction in pairs),
        "corr": statistics.correlation(*zip(*pairs, strict=True)),
    }


def compute_mosi_reference(pairs):
    non0 = map_pairs([pair for pair in pairs if pair[0] != 0], lambda x: x > 0)
    has0 = map_pairs(pairs, lambda x: x >= 0)
    return compute_regression_reference(pairs) | {
        "acc2_non0": compute_accuracy(non0),
        "f1_non0": compute_weighted_f1(non0),
        "acc2_has0": compute_accuracy(has0),
        "f1_has0": compute_weighted_f1(has0),
        "acc5": compute_accuracy(map_pairs(pairs, lambda x: round(max(-2, min(2, x))))),
        "acc7": compute_accuracy(map_pairs(pairs, lambda x: round(max(-3, min(3, x))))),
    }


def compute_sims_reference(pairs):
    pairs = map_pairs(pairs, lambda x: max(-1, min(1, x)))
    signs = map_pairs(pairs, lambda x: x > 0)
    return compute_regression_reference(pairs) | {
        "acc2": compute_accuracy(signs),
        "f1": compute_weighted_f1(signs),
        "acc3": compute_accuracy(map_pairs(pairs, lambda x: (x > -0.1, x > 0.1))),
        "acc5": compute_accuracy(
            map_pairs(pairs, lambda x: (x > -0.7, x > -0.1, x > 0.1, x > 0.7))
        ),
    }


def compute_binary_reference(pairs):
    true_positives = pairs.count((1, 1))
    return {
        "accuracy": compute_accuracy(pairs),
        "precision": true_positives / (true_positives + pairs.count((0, 1))),
        "recall": true_positives / (true_positives + pairs.count((1, 0))),
        "f1": compute_class_f1(pairs, 1),
        "macro_f1": compute_macro_f1(pairs),
        "uar": compute_uar(pairs),
    }


def compute_multiclass_reference(pairs):
    return {
        "accuracy": compute_accuracy(pairs),
        "weighted_f1": compute_weighted_f1(pairs),
        "macro_f1": compute_macro_f1(pairs),
        "uar": compute_uar(pairs),
    }


REFERENCES = {
    MOSI: compute_mosi_reference,
    SIMS: compute_sims_reference,
    REGRESSION: compute_regression_reference,
    BINARY: compute_binary_reference,
    MULTICLASS: compute_multiclass_reference,
}


def generate_samples(task, seed, size=120):
    """Return labels and predictions, rounded to 0.1 so that many lie on a bin edge."""
    rng = np.random.default_rng(seed)
    if task.classes:
        return rng.integers(len(task.classes), size=(2, size))
    return rng.normal(0, 0.7 if task == SIMS else 2, (2, size)).round(1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("task", TASKS)
def test_metrics_match_python_reference(task, seed):
    labels, predictions = generate_samples(task, seed)
    expected = REFERENCES[task](list(zip(labels.tolist(), predictions.tolist(), strict=True)))
    metrics = compute_metrics(task, labels, predictions)
    assert list(metrics) == list(expected)
    assert metrics == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_metrics_are_invariant_to_order_repetition_and_label_dtype(task):
    labels, predictions = generate_samples(task, 0)
    order = np.random.default_rng(1).permutation(np.tile(np.arange(len(labels)), 2))
    permuted_metrics = compute_metrics(task, labels.astype(np.float32)[order], predictions[order])
    assert permuted_metrics == pytest.approx(compute_metrics(task, labels, predictions), abs=1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_true_labels_score_perfectly(task):
    labels, _ = generate_samples(task, 0)
    metrics = compute_metrics(task, labels, labels)
    assert metrics == pytest.approx({name: float(name != "mae") for name in metrics}, abs=1e-6)


def test_f1_is_weighted_by_support():
    labels, predictions = [-1] * 317 + [1] * 140, [-1] * 457
    assert compute_metrics(SIMS, labels, predictions)["f1"] == pytest.approx(0.5682, abs=5e-5)
    assert compute_metrics(MOSI, labels, predictions)["f1_non0"] == pytest.approx(0.5682, abs=5e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("task", "name", "boundary", "inside", "outside"),
    [
        (MOSI, "acc2_has0", 0, 1, -1),
        (MOSI, "acc7", 0.5, 0, 1),
        (MOSI, "acc7", -0.5, 0, -1),
        (MOSI, "acc7", 1.5, 2, 1),
        (MOSI, "acc7", 2.5, 2, 3),
        (MOSI, "acc7", 3.5, 3, 2),
        (MOSI, "acc5", -3, -2, -1),
        (SIMS, "acc2", 0, -1, 1),
        (SIMS, "acc3", 0.1, 0, 0.2),
        (SIMS, "acc3", -0.1, -0.2, 0),
        (SIMS, "acc5", 0.7, 0.6, 0.8),
        (SIMS, "acc5", -0.7, -0.8, -0.6),
        (SIMS, "acc5", 1.5, 0.8, 0.6),
    ],
)
def test_bin_edges(task, name, boundary, inside, outside, dtype):
    for other, expected in (inside, 1), (outside, 0):
        assert compute_metrics(task, [dtype(boundary)], [other])[name] == expected
        assert compute_metrics(task, [other], [boundary])[name] == expected


def test_non0_drops_zero_labels_and_treats_zero_prediction_as_negative():
    metrics = compute_metrics(MOSI, [0, -1, -2], [-1, 0, 0])
    assert (metrics["acc2_non0"], metrics["acc2_has0"]) == (1, 0)


def test_only_sims_clips_before_mae():
    assert [compute_metrics(task, [1], [5])["mae"] for task in (MOSI, REGRESSION, SIMS)] == [
        4,
        4,
        0,
    ]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("labels", "predictions"), [([1], [0]), ([0], [0]), ([0, 0], [1, 0]), ([0, 1, 1], [1, 1, 1])]
)
def test_degenerate_inputs_return_finite_floats(task, labels, predictions):
    metrics = compute_metrics(task, labels, predictions)
    assert all(type(value) is float and math.isfinite(value) for value in metrics.values())
    assert metrics.get("corr", 0) == 0


def test_undefined_metrics_are_zero():
    metrics = compute_metrics(MOSI, [0, 0], [1, -1])
    assert metrics["acc2_non0"] == metrics["f1_non0"] == 0
    assert compute_metrics(BINARY, [0, 0], [0, 0]) == {
        "accuracy": 1,
        "precision": 0,
        "recall": 0,
        "f1": 0,
        "macro_f1": 0.5,
        "uar": 1,
    }


def test_macro_f1_counts_every_class_of_the_task():
    assert compute_metrics(MULTICLASS, [0, 2], [0, 2])["macro_f1"] == pytest.approx(2 / 3)
    assert compute_metrics(MULTICLASS, [1, 1], [1, 1])["macro_f1"] == pytest.approx(1 / 3)


def test_uar_averages_over_the_classes_in_the_labels():
    assert compute_metrics(MULTICLASS, [0, 0, 2], [0, 1, 2])["uar"] == 0.75


@pytest.mark.parametrize("seed", range(8))
def test_per_class_metrics_match_sklearn(seed):
    task = Task(tuple("abcdef"))
    labels, predictions = generate_samples(task, seed, size=8)  # so that classes are absent
    table = compute_per_class_metrics(task, labels, predictions)
    expected = sklearn_metrics.precision_recall_fscore_support(
        labels, predictions, labels=range(6), zero_division=0
    )
    np.testing.assert_allclose(table[["precision", "recall", "f1", "support"]].T, expected)
    assert table["predicted"].tolist() == np.bincount(predictions, minlength=6).tolist()
    assert tuple(table.index) == task.classes


def test_per_class_metrics_reject_regression():
    with pytest.raises(ConfigError, match="require classes"):
        compute_per_class_metrics(MOSI, np.zeros(1), np.zeros(1))


def test_a_column_of_predictions_is_not_broadcast():
    assert compute_metrics(REGRESSION, [1, 2, 3], [[1], [2], [3]])["mae"] == 0


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        ([], [], "0 predictions"),
        ([1, 2], [1], "1 predictions against 2"),
        ([1, 2], [1, np.nan], "1 of 2 predictions are not finite"),
        ([np.inf], [1], "labels are not finite"),
    ],
)
def test_invalid_input_is_rejected(labels, predictions, message):
    with pytest.raises(DataError, match=message):
        compute_metrics(MOSI, labels, predictions)


@pytest.mark.parametrize("seed", range(4))
def test_multilabel_metrics_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    labels, predictions = rng.random((2, 60, 4)) < [0.5, 0.3, 0.2, 0.15]
    counts = rng.integers(3, size=60)
    resampled = labels.repeat(counts, axis=0), predictions.repeat(counts, axis=0)
    weighted_accuracies = [
        sklearn_metrics.balanced_accuracy_score(*(values[:, index] for values in resampled))
        for index in range(4)
    ]
    expected = {
        f"{average}_f1": sklearn_metrics.f1_score(*resampled, average=average)
        for average in ("macro", "micro", "weighted")
    } | {
        "weighted_accuracy": np.mean(weighted_accuracies),
        "jaccard": sklearn_metrics.jaccard_score(*resampled, average="samples", zero_division=1),
        "exact_match": sklearn_metrics.accuracy_score(*resampled),
    }
    assert score(MULTILABEL, *resampled) == pytest.approx(expected)
    by_counts = score_resamples(MULTILABEL, labels, predictions, counts[None].astype(float))
    assert {name: values[0] for name, values in by_counts.items()} == pytest.approx(expected)

    table = compute_per_class_metrics(MULTILABEL, *resampled)
    np.testing.assert_allclose(table["weighted_accuracy"], weighted_accuracies)
    np.testing.assert_allclose(
        table[["precision", "recall", "f1", "support"]].T,
        sklearn_metrics.precision_recall_fscore_support(*resampled),
    )


def test_weighted_accuracy_of_a_constant_label_uses_the_defined_rate():
    table = compute_per_class_metrics(
        MULTILABEL, np.array([[0, 0, 1, 1]]), np.array([[0, 1, 0, 1]])
    )
    assert table["weighted_accuracy"].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("predictions", [np.zeros(8), np.zeros((4, 2)), np.full((2, 4), 0.5)])
def test_multilabel_predictions_must_be_indicators(predictions):
    with pytest.raises(DataError, match="must be 0 or 1"):
        score(MULTILABEL, np.zeros((2, 4)), predictions)
