import numpy as np
import pytest
from scipy.special import expit, softmax

from kgmsa.metrics import compute_per_class_metrics, score
from kgmsa.runs.calibration import Calibration
from kgmsa.runs.class_weights import ClassWeights
from kgmsa.schema import Task


def test_platt_scaling_recovers_probabilities_from_shifted_logits():
    rng = np.random.default_rng(0)
    true_logit = rng.normal(0, 2, 20_000)
    labels = rng.random(20_000) < expit(true_logit)
    logits = np.stack([np.zeros(20_000), 0.3 * true_logit + 0.8], axis=1)
    calibration = Calibration.fit(logits, labels)
    np.testing.assert_allclose(
        calibration.predict_probabilities(logits)[:, 1], expit(true_logit), atol=0.02
    )
    assert calibration.threshold == pytest.approx(0.5, abs=0.08)


def test_temperature_scaling_corrects_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 3))
    labels = (rng.random((20_000, 1)) > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
    calibration = Calibration.fit(4 * logits, labels)
    assert calibration.scale == pytest.approx(0.25, abs=0.02) and calibration.bias == 0


@pytest.mark.parametrize("class_count", [2, 3])
def test_one_class_leaves_logits_uncalibrated(class_count):
    logits = np.random.default_rng(0).normal(size=(20, class_count))
    assert Calibration.fit(logits, np.ones(20)) == Calibration()


def test_small_separable_split_does_not_saturate_probabilities():
    labels = [0, 0, 1, 1]
    logits = np.array([[0, -9.0], [0, -5], [0, 5], [0, 9]])
    calibration = Calibration.fit(logits, np.array(labels))
    assert calibration.predict_probabilities(logits).max() < 0.9
    assert calibration.predict_labels(logits).tolist() == labels


def generate_imbalanced_logits(frequencies, seed=0):
    """Return labels, their true probabilities, and the logits that balanced weights lead to."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(frequencies), 20_000, p=frequencies)
    logits = rng.normal(size=(20_000, len(frequencies))) + np.eye(len(frequencies))[labels]
    return labels, softmax(logits + np.log(frequencies), axis=1), logits


@pytest.mark.parametrize("frequencies", [(0.98, 0.02), (0.5, 0.5), (0.9, 0.08, 0.02)])
def test_class_weights_change_predicted_labels_but_not_probabilities(frequencies):
    labels, probabilities, logits = generate_imbalanced_logits(frequencies)
    task = Task(tuple("abc")[: len(frequencies)])
    # With (0.5, 0.5), the validation split is balanced and the training split is not.
    training_labels = np.repeat([0, 1], [98, 2]) if len(frequencies) == 2 else labels
    calibration = Calibration.fit(
        logits, labels, ClassWeights.fit("balanced", task, training_labels)
    )
    assert np.abs(calibration.predict_probabilities(logits) - probabilities).mean() < 0.005
    recall = compute_per_class_metrics(task, labels, calibration.predict_labels(logits))["recall"]
    assert recall.min() > 0.6


def compute_soft_f1(labels, probabilities, predictions):
    """Return the positive class's F1, with each label shrunk toward its probability."""
    soft_labels = (len(labels) * labels + 500 * probabilities) / (len(labels) + 500)
    return 2 * soft_labels[predictions].sum() / (soft_labels.sum() + predictions.sum())


@pytest.mark.parametrize("seed", range(3))
def test_threshold_maximizes_soft_macro_f1_and_decreases_with_the_positive_weight(seed):
    labels, _, logits = (values[:500] for values in generate_imbalanced_logits((0.9, 0.1), seed))
    task, calibration = Task(("no", "yes")), Calibration.fit(logits, labels)
    probabilities = calibration.predict_probabilities(logits)[:, 1]

    def compute_macro_f1(is_positive):
        negative_f1 = compute_soft_f1(1 - labels, 1 - probabilities, ~is_positive)
        return (negative_f1 + compute_soft_f1(labels, probabilities, is_positive)) / 2

    assert compute_macro_f1(calibration.predict_labels(logits) == 1) == pytest.approx(
        max(compute_macro_f1(probabilities >= percent / 100) for percent in range(5, 96))
    )
    equal, weighted = (
        Calibration.fit(logits, labels, ClassWeights.fit(weights, task, labels)).threshold
        for weights in [(1, 1), (1, 20)]
    )
    assert weighted < equal == pytest.approx(calibration.threshold)


def test_threshold_from_few_samples_generalizes_better_than_their_best_threshold():
    rng, task, gains = np.random.default_rng(0), Task(("no", "yes")), []
    labels = np.arange(2100) % 2
    for _ in range(20):
        margins = rng.normal(size=len(labels)) + 0.85 * labels
        logits = np.column_stack([np.zeros_like(margins), margins])
        predictions = Calibration.fit(logits[:100], labels[:100]).predict_labels(logits[100:])
        best_margin = max(
            margins[:100], key=lambda x: np.mean((margins >= x)[:100] == labels[:100])
        )
        scores = [
            score(task, labels[100:], values)["macro_f1"]
            for values in (predictions, margins[100:] >= best_margin)
        ]
        gains.append(scores[0] - scores[1])
    assert np.mean(gains) > 0.005


def test_threshold_separates_separable_classes():
    logits = np.array([[-3.0], [-1], [-1.5], [-0.1], [0], [1], [1.5]])
    labels = (logits >= 0).astype(float)
    np.testing.assert_array_equal(Calibration.fit(logits, labels).predict_labels(logits), labels)


def test_multilabel_thresholds_maximize_each_soft_f1_or_respect_weights():
    rng, task = np.random.default_rng(0), Task(tuple("abc"), multilabel=True)
    labels = (rng.random((4000, 3)) < [0.4, 0.03, 0]).astype(float)
    logits = rng.normal(size=labels.shape) + labels + [3, -6, -9]  # 0 separates no label
    calibration = Calibration.fit(logits, labels)
    probabilities = calibration.predict_probabilities(logits)
    np.testing.assert_allclose(probabilities.mean(axis=0), labels.mean(axis=0), atol=0.005)
    predictions = calibration.predict_labels(logits)
    for index in range(2):  # the third label has no positive sample
        columns = labels[:, index], probabilities[:, index]
        assert compute_soft_f1(*columns, predictions[:, index] == 1) == pytest.approx(
            max(compute_soft_f1(*columns, columns[1] >= percent / 100) for percent in range(1, 96))
        )
    table = compute_per_class_metrics(task, labels, predictions)

    weighted = Calibration.fit(logits, labels, ClassWeights.fit("balanced", task, labels))
    weighted_table = compute_per_class_metrics(task, labels, weighted.predict_labels(logits))
    assert table["recall"]["b"] < 0.5 < weighted_table["recall"]["b"]
    assert weighted_table["weighted_accuracy"].min() > 0.65
