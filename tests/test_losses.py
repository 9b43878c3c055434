import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from kgmsa.errors import ConfigError
from kgmsa.losses import asymmetric, choose_loss, focal, info_nce, set_class_weights
from kgmsa.schema import Task

MULTILABEL = Task(("a", "b", "c"), multilabel=True)
MULTICLASS = Task(("a", "b", "c"))


@pytest.mark.parametrize("p", [0.02, 0.1, 0.3, 0.9])
def test_asymmetric_loss_matches_mmkt_equation_20(p):
    scores = torch.tensor([[1.0, 1.0 + math.log(p / (1 - p))]] * 2)
    shifted = max(p - 0.1, 0)
    expected = [-math.log(p), -(shifted**4) * math.log(1 - shifted)]
    assert asymmetric(scores, torch.tensor([1.0, 0.0])).tolist() == pytest.approx(
        expected, abs=1e-6
    )


def test_asymmetric_loss_has_finite_gradients_for_extreme_logits():
    scores = torch.tensor([[0.0, 1000], [1000, 0]] * 2, requires_grad=True)
    asymmetric(scores, torch.tensor([0.0, 0, 1, 1])).sum().backward()
    assert scores.grad.isfinite().all()


def test_masked_info_nce_matches_reference():
    anchors, positives = torch.randn(2, 5, 3)
    included_indices = [0, 2, 3]
    expected = torch.zeros(5)
    for i in included_indices:
        exp_similarities = {
            j: (torch.cosine_similarity(anchors[i], positives[j], 0) / 0.5).exp()
            for j in included_indices
        }
        expected[i] = -(exp_similarities[i] / sum(exp_similarities.values())).log()
    mask = torch.isin(torch.arange(5), torch.tensor(included_indices))
    torch.testing.assert_close(info_nce(anchors, positives, mask, 0.5), expected)


def test_choose_loss_rejects_unsupported_task():
    with pytest.raises(ConfigError, match="use cross-entropy"):
        choose_loss("asymmetric", MULTICLASS)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_matches_its_definition(gamma):
    scores, labels = torch.randn(20, 3) * 3, torch.randint(3, (20,))
    probabilities = scores.softmax(dim=1)[torch.arange(20), labels]
    expected = -((1 - probabilities) ** gamma) * probabilities.log()
    torch.testing.assert_close(focal(scores, labels.float(), gamma), expected)

    extreme_scores = torch.tensor([[0.0, 1000], [1000, 0]], requires_grad=True)
    focal(extreme_scores, torch.ones(2), gamma).sum().backward()
    assert extreme_scores.grad.isfinite().all()


def test_class_weights_match_torch_and_are_not_saved():
    scores, labels, weights = torch.randn(20, 3), torch.randint(3, (20,)), torch.rand(3)
    model = torch.nn.Sequential(task_loss := choose_loss("auto", MULTICLASS))
    for class_weights in weights, None:
        set_class_weights(model, MULTICLASS, class_weights)
        expected = functional.cross_entropy(scores, labels, class_weights, reduction="none")
        torch.testing.assert_close(task_loss(scores, labels.float()), expected)
        assert not model.state_dict()


def test_class_weights_are_rejected_by_a_model_that_would_ignore_them():
    set_class_weights(torch.nn.Linear(1, 1), MULTICLASS, None)
    with pytest.raises(ConfigError, match=r"cannot be applied to Linear.*choose_loss"):
        set_class_weights(torch.nn.Linear(1, 1), MULTICLASS, torch.ones(3))


def compute_hinge_loss(scores, labels):
    return functional.multi_margin_loss(scores, labels, reduction="none")


@pytest.mark.parametrize("name", [compute_hinge_loss, f"{__name__}:compute_hinge_loss"])
def test_custom_loss_receives_integer_labels_and_is_weighted(name):
    scores, labels, weights = torch.randn(20, 3), torch.randint(3, (20,)), torch.rand(3)
    set_class_weights(task_loss := choose_loss(name, MULTICLASS), MULTICLASS, weights)
    expected = compute_hinge_loss(scores, labels) * weights[labels]
    torch.testing.assert_close(task_loss(scores, labels.float()), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("torch.nn.functional:cross_entropy", r"cross_entropy must return .*\[4\].*shape \[\]"),
        (lambda scores, labels: None, "got NoneType"),
        ("torch.nn:CrossEntropyLoss", "must be a function"),
        ("math:pi", "must be a function"),
        ("math:missing", "cannot import the loss"),
        ("fokal", "focal or module:function"),
    ],
)
def test_invalid_custom_loss_is_rejected(name, message):
    with pytest.raises(ConfigError, match=message):
        choose_loss(name, MULTICLASS)(torch.randn(4, 3), torch.zeros(4))


def test_multilabel_losses_match_their_definitions():
    scores, labels = torch.randn(20, 3) * 3, torch.randint(2, (20, 3)).float()
    compute_log_losses = partial(functional.binary_cross_entropy_with_logits, reduction="none")
    log_losses, shifted = compute_log_losses(scores, labels), (scores.sigmoid() - 0.1).relu()
    expected = {
        "auto": log_losses,
        "smoothed": compute_log_losses(scores, 0.05 + 0.9 * labels),
        "focal": (scores.sigmoid() - labels).square() * log_losses,
        "asymmetric": torch.where(labels > 0, log_losses, -(shifted**4) * (1 - shifted).log()),
    }
    for name, losses in expected.items():
        torch.testing.assert_close(choose_loss(name, MULTILABEL)(scores, labels), losses.mean(1))

    weights, task_loss = torch.rand(3), choose_loss("auto", MULTILABEL)
    set_class_weights(task_loss, MULTILABEL, torch.stack([torch.ones(3), weights], dim=1))
    torch.testing.assert_close(
        task_loss(scores, labels), compute_log_losses(scores, labels, pos_weight=weights).mean(1)
    )


def test_partial_of_built_in_loss_applies_to_each_label():
    scores, labels = torch.randn(4, 3), torch.eye(4, 3)
    expected = choose_loss("cross-entropy", MULTILABEL)(scores, labels)
    actual = choose_loss(partial(focal, gamma=0.0), MULTILABEL)(scores, labels)
    torch.testing.assert_close(actual, expected)
