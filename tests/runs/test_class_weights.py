import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

from kgmsa.errors import ConfigError
from kgmsa.runs.class_weights import ClassWeights
from kgmsa.runs.config import parse_trainer_settings
from kgmsa.schema import Task
from kgmsa.settings import load_user_config


def fit_weights(value, classes, labels=(0, 0, 1)):
    config = parse_trainer_settings(load_user_config(None, [f"class_weights={value}"], {}))
    return ClassWeights.fit(config.class_weights, Task(classes), np.array(labels, float))


@pytest.mark.parametrize("seed", range(3))
def test_balanced_weights_match_sklearn(seed):
    labels = np.random.default_rng(seed).choice(3, 200, p=[0.8, 0.15, 0.05])
    weights = fit_weights("balanced", tuple("abc"), labels)
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    np.testing.assert_allclose(weights.values, expected)
    np.testing.assert_allclose(weights.priors, 1 / 3)


def test_class_without_training_samples_has_a_finite_weight():
    assert fit_weights("balanced", tuple("abc")).values.tolist() == [0.75, 1.5, 1.5]


@pytest.mark.parametrize(
    ("value", "classes"),
    [
        ("1,4", ("a", "b")),
        ("[10, 40]", ("a", "b")),
        ("{B: 4, a: 1}", ("a", "b")),
        ("{no: 1, yes: 4}", ("No", "Yes")),
        ("{1: 4, 0: 1}", ("0", "1")),
        ("{0.5: 1, 1.5: 4}", ("0.5", "1.5")),
    ],
)
def test_explicit_weights_are_ordered_and_have_mean_one(value, classes):
    assert fit_weights(value, classes).values.tolist() == [0.5, 2]


@pytest.mark.parametrize(
    "value",
    [
        "balance",
        "true",
        "3",
        "1,0",
        "[1, -1]",
        "[1, .inf]",
        "[]",
        "1,2,3",
        "{a: 1}",
        "{a: 1, c: 2}",
    ],
)
def test_invalid_weights_are_rejected(value):
    with pytest.raises(ConfigError, match="class_weights must"):
        fit_weights(value, ("a", "b"))


def test_regression_rejects_class_weights():
    with pytest.raises(ConfigError, match="requires classes"):
        fit_weights("balanced", ())


def test_multilabel_weights_apply_to_each_label_separately():
    task, labels = Task(tuple("abc"), multilabel=True), np.array([[1, 1, 0], *[[0, 1, 0]] * 3])
    balanced = ClassWeights.fit("balanced", task, labels)
    np.testing.assert_allclose(balanced.values, [[2 / 3, 2], [1, 1], [1, 1]])
    np.testing.assert_allclose(ClassWeights.fit((5, 1, 1), task, labels).values[0], [0.5, 2.5])
