"""Checks that a model, with any custom layers, satisfies the model contract."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model
from torch import Tensor
from torch_geometric.data import Batch

from kgmsa.data import GraphDataset
from kgmsa.data.dataset import Transform
from kgmsa.models import Model, Targets
from kgmsa.registry import MODELS
from kgmsa.runs.run import get_weights, save_weights
from kgmsa.schema import MODALITIES, Task
from kgmsa.testing.toys import create_toy_model_with_transforms, toy_graphs

_DEFAULT_TASKS = Task(), Task(("no", "yes")), Task(("negative", "neutral", "positive"))


def check_model(
    name: str | type[Model] = "mmkt",
    settings: Mapping[str, Any] | None = None,
    modalities: Sequence[str] = MODALITIES,
    transforms: Sequence[str | dict[str, Any] | type | Transform] = (),
    tasks: Sequence[Task] | None = None,
    *,
    allow_unused_parameters: bool = False,
) -> None:
    """Check that a model satisfies the model contract.

    The checks run on generated graphs, some with empty node types: outputs are finite; a sample's
    output is independent of the rest of its batch and of any labels in the batch; every parameter
    gets a finite gradient, also in bfloat16; and saving and loading the weights preserves the
    outputs.

    Args:
        name: The model name, as passed to ``--model``, or a subclass of
            :class:`~kgmsa.models.Model`.
        settings: The ``model.*`` settings, such as the name of a custom layer.
        modalities: The modalities to enable.
        transforms: The value of the ``transforms`` setting.
        tasks: The tasks to check; by default regression and, if supported, two and three classes.
        allow_unused_parameters: Accept parameters that get no gradient, such as some of
            ``RGATConv``'s, or those of a last heterogeneous layer whose outputs are partly unused.

    Raises:
        AssertionError: For the first check that fails.
    """
    if tasks is None:
        model_class = MODELS.get_subclass(name, Model) if isinstance(name, str) else name
        tasks = [Task()] if model_class.needs_regression else _DEFAULT_TASKS
    for task in tasks:
        model_with_transforms = create_toy_model_with_transforms(
            name, settings, modalities, task, 0, transforms
        )
        model, dataset = (
            model_with_transforms.model,
            toy_graphs(transform=model_with_transforms.transform),
        )
        # Training uses mixed precision on hardware that supports it.
        for mixed_precision in False, True:
            _check_gradients(model, dataset, mixed_precision, allow_unused_parameters)

        model.eval()
        scores = _predict_scores(model, dataset.batch(np.arange(len(dataset))))
        expected_shape = len(dataset), task.num_outputs
        assert scores.shape == expected_shape, (
            f"scores has shape {tuple(scores.shape)}, expected {expected_shape}"
        )
        assert scores.isfinite().all(), "scores contains non-finite values"

        unbatched_scores = torch.cat(
            [_predict_scores(model, dataset.batch([index])) for index in range(len(dataset))]
        )
        _assert_close(
            unbatched_scores,
            scores,
            "output.scores differs between batch_size=1 and the full batch",
        )
        labeled_batch = Batch.from_data_list(list(dataset))
        _assert_close(
            _predict_scores(model, labeled_batch),
            scores,
            "label leakage: output.scores changes when the batch contains y and y_unimodal",
        )
        reloaded_model = create_toy_model_with_transforms(
            name, settings, modalities, task, 1, transforms
        ).model
        _copy_weights_via_file(model, reloaded_model)
        _assert_close(
            _predict_scores(reloaded_model, labeled_batch),
            scores,
            "saving and loading changes the scores",
        )


def toy_targets(model: Model, graphs: GraphDataset) -> Targets:
    """Create labels that are valid for a model's task.

    Args:
        model: The model whose task determines the label type.
        graphs: A dataset from :func:`toy_graphs`.

    Returns:
        The dataset's labels for regression, or cycling class indices for classification,
        ``[len(graphs)]``; for a multilabel task, indicators ``[len(graphs), num_classes]``.
    """
    label = torch.from_numpy(graphs.labels[:, 0]).float()
    if model.spec.task.multilabel:
        bits = torch.arange(len(label))[:, None] >> torch.arange(model.spec.task.num_outputs)
        label = (bits % 2).float()
    elif not model.spec.task.is_regression:
        label = torch.arange(len(label)).float() % model.spec.task.num_outputs
    return Targets(label, dict.fromkeys(MODALITIES, label), graphs.ids)


def _check_gradients(
    model: Model, dataset: GraphDataset, mixed_precision: bool, allow_unused_parameters: bool
) -> None:
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed_precision):
        output = model.train()(dataset.batch(np.arange(len(dataset))))
        loss = model.loss(output, toy_targets(model, dataset))
    loss.backward()
    assert loss.isfinite(), "the loss of a batch is not finite"
    unused_names = []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            assert parameter.grad.isfinite().all(), f"the gradient of {name} is not finite"
        elif parameter.requires_grad:
            unused_names.append(name)
    assert allow_unused_parameters or not unused_names, (
        f"parameter {unused_names[0]} has no gradient ({len(unused_names)} unused in total); "
        "if that is intended, pass allow_unused_parameters=True"
    )


def _predict_scores(model: Model, batch: Batch) -> Tensor:
    with torch.no_grad():
        return model(batch).scores


def _assert_close(actual: Tensor, expected: Tensor, message: str) -> None:
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=message)


def _copy_weights_via_file(source: Model, target: Model) -> None:
    with tempfile.TemporaryDirectory() as directory:
        save_weights(get_weights(source), path := Path(directory) / "model.safetensors")
        load_model(target, path)
