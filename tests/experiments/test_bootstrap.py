import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from kgmsa.experiments.bootstrap import compute_difference_interval
from kgmsa.metrics import score, score_resamples
from kgmsa.schema import Task

TASKS = [Task(scale="mosi"), Task(scale="sims"), Task(), Task(("a", "b")), Task(("a", "b", "c"))]


@pytest.mark.parametrize("task", TASKS, ids=str)
def test_weighted_metrics_equal_metrics_of_repeated_samples(task):
    generator = np.random.default_rng(0)
    if task.is_regression:
        labels, predictions = generator.normal(size=(2, 6)).round(1)
    else:
        labels, predictions = generator.integers(len(task.classes), size=(2, 6))
    counts = np.vstack([generator.multinomial(6, [1 / 6] * 6, 30), 6 * np.eye(6, dtype=int)])
    metrics = score_resamples(task, labels, predictions, counts.astype(float))
    for index, sample_counts in enumerate(counts):
        expected = score(task, labels.repeat(sample_counts), predictions.repeat(sample_counts))
        assert {name: values[index] for name, values in metrics.items()} == pytest.approx(expected)


def test_f1_matches_scikit_learn():
    for labels, predictions in np.random.default_rng(0).integers(3, size=(20, 2, 5)):
        metrics = score(TASKS[-1], labels, predictions)
        for average in "macro", "weighted":
            expected = f1_score(
                labels, predictions, labels=range(3), average=average, zero_division=0
            )
            assert metrics[f"{average}_f1"] == pytest.approx(expected)


def test_single_seed_interval_matches_scipy_paired_bootstrap():
    labels, shared_noise, independent_noise = np.random.default_rng(0).normal(size=(3, 300))
    reference, candidate = (
        labels + shared_noise,
        labels + 0.9 * shared_noise + 0.3 * independent_noise,
    )
    metric_functions = {
        "mae": lambda y, p, axis: np.abs(y - p).mean(axis),
        "corr": lambda y, p, axis: stats.pearsonr(y, p, axis=axis).statistic,
    }
    intervals = compute_difference_interval(Task(), labels, [reference], [candidate])
    for name, metric_function in metric_functions.items():
        low, high = stats.bootstrap(
            (labels, reference, candidate),
            lambda y, a, b, axis, metric_function=metric_function: (
                metric_function(y, b, axis) - metric_function(y, a, axis)
            ),
            paired=True,
            method="percentile",
        ).confidence_interval
        assert intervals[name] == pytest.approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize("seed_counts", [(3, 3), (2, 5)])
def test_seed_only_variance_matches_scipy_welch_interval(seed_counts):
    generator, labels = np.random.default_rng(0), np.zeros(5)
    errors = generator.uniform(1, 2, seed_counts[0]), generator.uniform(1, 3, seed_counts[1])
    intervals = compute_difference_interval(
        Task(), labels, *([labels + error for error in seed_errors] for seed_errors in errors)
    )
    low, high = stats.ttest_ind(*errors[::-1], equal_var=False).confidence_interval()
    assert intervals["mae"] == pytest.approx((low, high), abs=0.01 * (high - low))
    assert intervals["corr"] == (0, 0)


def test_sample_and_seed_variance_both_widen_interval():
    labels, errors = np.zeros(100), np.random.default_rng(0).uniform(1, 2, 100)

    def compute_width(*candidate):
        return np.ptp(compute_difference_interval(Task(), labels, [labels], candidate)["mae"])

    shifts = -0.02, 0, 0.02
    combined_width = compute_width(*(errors + shift for shift in shifts))
    assert combined_width > 1.1 * max(
        compute_width(errors), compute_width(*(labels + 1 + shift for shift in shifts))
    )
