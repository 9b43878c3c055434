"""Copy a trained model's weights into a model for other data.

A tensor's name and shape do not show whether it is still meaningful: two tasks can have the same
number of classes. So the model is rebuilt with one size of its ``ModelSpec`` changed, and the
tensors whose shapes change are those that depend on it. This needs no support from the model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kgmsa.features.text_encoder import TextEncoder
from kgmsa.models.interface import Model
from kgmsa.models.sequences import NamedEmbedding
from kgmsa.models.spec import ModelSpec
from kgmsa.schema import TEXT, Task
from kgmsa.utils.device import preserve_random_state

#: The status of a tensor after :func:`transfer_weights`.
LOADED, MATCHED, NEW = STATUSES = ("loaded", "matched by word", "new")
_SEQUENCES_PREFIX, _ENCODER_PREFIX = "sequences.", "sequences.encoder."


class _TaskWithExtraOutput(Task):
    @property
    def num_outputs(self) -> int:
        return super().num_outputs + 1


@torch.no_grad()
def transfer_weights(
    source: Model,
    model: Model,
    changed_modalities: Collection[str],
    source_vocabulary: Sequence[str],
    vocabulary: Sequence[str],
) -> dict[str, list[str]]:
    """Copy each tensor of ``source`` that has the same meaning in ``model``.

    Args:
        source: The trained model. Its text encoder is not copied; ``model`` may share it.
        model: The initialized model, which is modified in place.
        changed_modalities: The modalities whose input features differ from those of ``source``.
        source_vocabulary: The words of ``source``, in the order of their ids from 1.
        vocabulary: The words of ``model``, likewise.

    Returns:
        For each of ``STATUSES`` that occurs, the shortest name prefixes that cover its tensors.
    """
    source_tensors, tensors = _get_tensors(source), _get_tensors(model)
    word_tensor_names = _find_word_tensors(model) if source_vocabulary != vocabulary else set()
    source_modules, modules = (
        dict(m.named_modules(remove_duplicate=False)) for m in (source, model)
    )
    is_related = isinstance(model, type(source)) or isinstance(source, type(model))
    outdated_names = _find_outdated_tensors(source, model, changed_modalities)

    def plan_copy(name: str) -> tuple[str, Tensor | None]:
        owner_name = _get_owner_name(name)
        source_owner, owner = source_modules.get(owner_name), modules.get(owner_name)
        if (
            name in outdated_names
            or name not in source_tensors
            or not (is_related or name.startswith(_SEQUENCES_PREFIX))
            or (owner_name and type(source_owner) is not type(owner))
        ):
            return NEW, None
        pair = source_tensors[name], tensors[name]
        if isinstance(owner, NamedEmbedding) and isinstance(source_owner, NamedEmbedding):
            if source_owner.names != owner.names:
                return _match_by_word(*pair, source_owner.names, owner.names)
        elif name in word_tensor_names:
            return _match_by_word(*pair, ["", *source_vocabulary], ["", *vocabulary])
        return (LOADED, pair[0]) if pair[0].shape == pair[1].shape else (NEW, None)

    plans = {name: plan_copy(name) for name in tensors}
    # A bias is meaningless without its weight, so a layer is reinitialized as a whole.
    reinitialized_module_names = {
        owner_name
        for name, (status, _) in plans.items()
        if status == NEW and _is_leaf_module(modules.get(owner_name := _get_owner_name(name)))
    }
    statuses = {}
    if encoder := model.sequences.encoder:
        statuses[_ENCODER_PREFIX[:-1]] = LOADED if encoder is source.sequences.encoder else NEW
    for name, (status, value) in plans.items():
        statuses[name] = NEW if _get_owner_name(name) in reinitialized_module_names else status
        if value is not None and statuses[name] != NEW:
            tensors[name].copy_(value)
    return _group_by_status(statuses)


def _get_tensors(model: Model) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if not name.startswith(_ENCODER_PREFIX)}


def _get_owner_name(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _is_leaf_module(module: nn.Module | None) -> bool:
    return not (module is None or isinstance(module, nn.ParameterDict) or [*module.children()])


def _match_by_word(
    source: Tensor, initial: Tensor, source_words: Sequence[str], words: Sequence[str]
) -> tuple[str, Tensor | None]:
    """Return ``MATCHED`` and a copy of ``initial`` with ``source``'s entries for common words.

    The result is ``(NEW, None)`` if no word is common, or no axis has the vocabulary's size.
    """
    source_indices = {word: index for index, word in enumerate(source_words)}
    indices = [index for index, word in enumerate(words) if word in source_indices]
    for axis in range(initial.dim()):
        expected_shape = (*initial.shape[:axis], len(source_words), *initial.shape[axis + 1 :])
        if indices and initial.size(axis) == len(words) and source.shape == expected_shape:
            result = initial.cpu().clone()
            rows = source.cpu().movedim(axis, 0)[[source_indices[words[i]] for i in indices]]
            result.movedim(axis, 0)[indices] = rows
            return MATCHED, result
    return NEW, None


def _find_outdated_tensors(
    source: Model, model: Model, changed_modalities: Collection[str]
) -> set[str]:
    """Return the tensors that depend on a task or an input that ``source`` was not trained for."""
    spec, names = model.spec, set()
    if spec.task != source.spec.task:
        # _TaskWithExtraOutput covers regression, and losses that require exactly two classes.
        tasks = [replace(spec.task, classes=(*spec.task.classes, ""))] if spec.task.classes else []
        tasks.append(_TaskWithExtraOutput(**vars(spec.task)))
        probes = [partial(_rebuild_model, model, replace(spec, task=task)) for task in tasks]
        names |= _find_resized_tensors(model, probes, spec.task.num_outputs)
    for modality, width in model.sequences.widths.items():
        if modality in changed_modalities:
            names |= _find_resized_tensors(model, [partial(_widen_input, model, modality)], width)
    if spec.modalities != source.spec.modalities:
        names |= _find_resized_lists(model, source)
        if len(spec.modalities) == len(source.spec.modalities):
            # A replaced modality leaves all sizes equal, so compare with a model without it.
            with suppress(Exception):  # a user's model may require its modalities
                names |= _find_shape_mismatches(
                    model, _drop_modalities(model, source.spec.modalities)
                )
    return names


def _find_word_tensors(model: Model) -> set[str]:
    """Return the tensors whose shape depends on the size of the word vocabulary."""
    spec = replace(model.spec, num_words=model.spec.num_words + 1)
    return _find_resized_tensors(model, [partial(_rebuild_model, model, spec)], None)


def _find_resized_tensors(
    model: Model, probes: Iterable[Callable[[], Model]], size: int | None
) -> set[str]:
    """Return the names of the tensors whose shapes differ in a model built by ``probes``.

    If no probe changes a shape, return the tensors with a dimension of length ``size``.
    """
    for build_probe in probes:
        with suppress(Exception):  # a user's model may reject the probe's sizes in any way
            if names := _find_shape_mismatches(model, build_probe()):
                return names
    return {name for name, tensor in _get_tensors(model).items() if size in tensor.shape}


def _find_shape_mismatches(model: Model, probe: Model) -> set[str]:
    probe_tensors = _get_tensors(probe)
    return _find_resized_lists(model, probe) | {
        name
        for name, tensor in _get_tensors(model).items()
        if (other := probe_tensors.get(name)) is None
        or (not nn.parameter.is_lazy(other) and other.shape != tensor.shape)
    }


def _find_resized_lists(model: Model, other: Model) -> set[str]:
    """Return the tensors in module or parameter lists whose length differs in ``other``."""
    lengths, other_lengths = (
        {
            name: len(module)
            for name, module in candidate.named_modules()
            if isinstance(module, nn.ModuleList | nn.ParameterList)
        }
        for candidate in (model, other)
    )
    prefixes = tuple(f"{name}." for name in lengths if lengths[name] != other_lengths.get(name))
    return {name for name in _get_tensors(model) if name.startswith(prefixes)}


@preserve_random_state()
def _rebuild_model(model: Model, spec: ModelSpec, encoder: TextEncoder | None = None) -> Model:
    return type(model)(model.config, spec, encoder or model.sequences.encoder)


def _widen_input(model: Model, modality: str) -> Model:
    # Doubling keeps the width divisible by the number of attention heads.
    spec, width = model.spec, 2 * model.sequences.widths[modality]
    if modality == TEXT and (encoder := copy(model.sequences.encoder)):
        encoder.width = width
        return _rebuild_model(model, spec, encoder)
    statistics = replace(spec.inputs[modality], mean=[0.0] * width, scale=[1.0] * width, words=[])
    return _rebuild_model(model, replace(spec, inputs={**spec.inputs, modality: statistics}))


def _drop_modalities(model: Model, retained: Collection[str]) -> Model:
    modalities = tuple(name for name in model.spec.modalities if name in retained)
    inputs = {name: value for name, value in model.spec.inputs.items() if name in retained}
    return _rebuild_model(model, replace(model.spec, modalities=modalities, inputs=inputs))


def _group_by_status(statuses: Mapping[str, str]) -> dict[str, list[str]]:
    def list_prefixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[: index + 1]) for index in range(len(parts))]

    # Never abbreviated to "sequences", which would hide that it contains the text encoder.
    statuses_by_prefix: dict[str, set[str]] = {_SEQUENCES_PREFIX[:-1]: set(STATUSES)}
    for name, status in statuses.items():
        for prefix in list_prefixes(name):
            statuses_by_prefix.setdefault(prefix, set()).add(status)
    groups: dict[str, dict[str, None]] = {status: {} for status in STATUSES}
    for name, status in statuses.items():
        groups[status][next(p for p in list_prefixes(name) if len(statuses_by_prefix[p]) == 1)] = (
            None
        )
    return {status: list(prefixes) for status, prefixes in groups.items() if prefixes}
