"""The variants that a study compares: models, config files and ablation suites."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field
from itertools import combinations
from os.path import abspath
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kgmsa import presets
from kgmsa.errors import ConfigError, KgmsaError
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.workspace import BEST_CONFIG_FILENAME
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.configuration import merge_user_config
from kgmsa.schema import TEXT
from kgmsa.settings import load_user_config, merge_settings, parse_settings, settings
from kgmsa.utils.logging import logger

PAPER_SUITE, MODALITIES_SUITE = "paper", "modalities"
_YAML_SUFFIXES = ".yaml", ".yml"


@settings
class Variant:
    """One row of a study.

    Args:
        name: The label in tables. It starts with a letter or a digit.
        settings: Overrides of the model's preset and of the user's settings.
        multimodal: If ``True``, the variant is skipped when there is only one modality.
        published: The paper's test scores, by dataset and metric.
    """

    name: Annotated[str, Field(pattern=r"^\w[^\p{C}]*$")]
    settings: dict[str, Any]
    multimodal: bool = False
    published: dict[str, dict[str, float]] = field(default_factory=dict)


def create_model_variants(options: ExperimentOptions, names: list[str]) -> list[Variant]:
    """Return one variant for each model name or YAML config file in ``names``."""
    variants = [
        (_load_variant if name.lower().endswith(_YAML_SUFFIXES) else _create_base_variant)(
            options, name
        )
        for name in names
    ]
    if len({variant.name for variant in variants}) < len(variants):
        raise ConfigError(
            f"models must have unique names, but {names} contains a duplicate; "
            "remove it, or rename its file"
        )
    return variants


def create_ablation_variants(
    options: ExperimentOptions, base_config: TrainConfig, suites: list[str | Path]
) -> list[Variant]:
    """Return the base variant and the applicable variants of ``suites`` (or the default suite)."""
    suites = suites or [
        PAPER_SUITE if get_study_definition(base_config, "ablations") else MODALITIES_SUITE
    ]
    candidates = [variant for name in suites for variant in _load_suite_variants(name, base_config)]
    return _filter_applicable_variants(options, base_config, candidates)


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Re-raise a ``KgmsaError`` with ``name`` prefixed to its message."""
    try:
        yield
    except KgmsaError as error:
        prefixed_error = type(error)(f"{name}: {error}")
        raise prefixed_error.with_traceback(error.__traceback__) from error.__cause__


def get_study_definition(config: TrainConfig, key: str) -> Any:
    """Return a model's ``ablations`` or ``search_space``, or ``None`` if it is not defined.

    An attribute ``key`` of the model class takes precedence over the presets.
    """
    if hasattr(config.model_class, key):
        return getattr(config.model_class, key)
    return presets.load_study_definitions(config.model_name).get(key)


def _load_suite_variants(suite: str | Path, base_config: TrainConfig) -> list[Variant]:
    """Return the variants of ``suite``: ``paper``, ``modalities`` or a YAML file."""
    if suite == MODALITIES_SUITE:
        return list(_iterate_modality_subsets(base_config))
    if suite != PAPER_SUITE and not Path(suite).is_file():
        raise ConfigError(
            f"suite must be {PAPER_SUITE}, {MODALITIES_SUITE} or an existing file, got '{suite}'"
        )
    model_suite = {"ablations": get_study_definition(base_config, "ablations")}
    if suite == PAPER_SUITE and not model_suite["ablations"]:
        raise ConfigError(
            f"{base_config.model_name} defines no ablations; "
            f"set suite to {MODALITIES_SUITE} or a file"
        )
    definition = model_suite if suite == PAPER_SUITE else load_user_config(suite, None, {})
    with prefix_errors(f"the suite {suite}"):
        if set(definition) != {"ablations"} or not isinstance(
            definition["ablations"], list | tuple
        ):
            raise ConfigError(
                "expected only the key 'ablations', with a list of {name, settings} mappings"
            )
        return [parse_settings(Variant, variant) for variant in definition["ablations"]]


def _iterate_modality_subsets(base_config: TrainConfig) -> Iterator[Variant]:
    for size in range(1, len(base_config.modalities)):
        for subset in combinations(base_config.modalities, size):
            if TEXT in subset or not base_config.model_class.needs_text:
                name = "+".join(modality[0].upper() for modality in subset)
                yield Variant(name, {"modalities": list(subset)})


def _create_base_variant(options: ExperimentOptions, name: str) -> Variant:
    settings, dataset = {"model.name": name}, options.store.name
    with prefix_errors(name):
        options.resolve_config(settings)
    return Variant(name, settings, published={dataset: presets.get_published_scores(name, dataset)})


def _load_variant(options: ExperimentOptions, file: str) -> Variant:
    path, settings = Path(file), merge_settings(merge_user_config(file), options.user_config)
    # The study sets the seeds.
    settings.pop("seed", None)
    # Every search writes best.yaml, so that variant is named after the search directory.
    directory = Path(abspath(path)).parent  # noqa: PTH100 (do not resolve symbolic links)
    name = directory.name if path.name == BEST_CONFIG_FILENAME else path.stem
    with prefix_errors(file):
        options.resolve_config(settings)
        if "name" not in settings.get("model", {}):
            raise ConfigError("model.name is missing; add a line such as 'model: kd-msa'")
        return parse_settings(Variant, {"name": name, "settings": settings})


def _filter_applicable_variants(
    options: ExperimentOptions, base_config: TrainConfig, candidates: list[Variant]
) -> list[Variant]:
    """Return the base variant and the ``candidates`` that apply, without duplicate configs."""
    variants = [_create_base_variant(options, base_config.model_name)]
    configs = {base_config.model_name: base_config}
    for variant in candidates:
        with prefix_errors(variant.name):
            config = options.resolve_config(variant.settings)
        if configs.get(variant.name, config) != config:
            raise ConfigError(f"two different variants are named {variant.name}")
        if config.seed != base_config.seed:
            raise ConfigError(
                f"variant {variant.name} must not set seed, got {config.seed}; "
                "use the study's seed and seeds options"
            )
        if reason := _get_skip_reason(variant, config, base_config, configs):
            logger.info(f"skipping variant {variant.name}: {reason}")
        elif variant.name not in configs:
            variants.append(variant)
            configs[variant.name] = config
    if len(variants) == 1:
        raise ConfigError(
            f"no ablation of {base_config.model_name} applies to "
            f"modalities={','.join(base_config.modalities)}"
        )
    return variants


def _get_skip_reason(
    variant: Variant,
    config: TrainConfig,
    base_config: TrainConfig,
    previous_configs: dict[str, TrainConfig],
) -> str | None:
    if missing_modalities := [
        modality for modality in config.modalities if modality not in base_config.modalities
    ]:
        return f"the base model has no {' or '.join(missing_modalities)} modality"
    if variant.multimodal and len(config.modalities) == 1:
        return "it needs more than one modality"
    duplicates = (
        name
        for name, other_config in previous_configs.items()
        if other_config == config and name != variant.name
    )
    return next((f"its config is identical to that of {name}" for name in duplicates), None)
