"""The commands that train many runs: ``compare``, ``ablate`` and ``tune``."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from kgmsa.data import Store
from kgmsa.errors import ConfigError
from kgmsa.experiments.folds import create_folds
from kgmsa.experiments.options import ExperimentOptions
from kgmsa.experiments.plan import create_plan
from kgmsa.experiments.runner import Runner, Study, UpdateCallback
from kgmsa.experiments.tuning import Tuning
from kgmsa.experiments.variants import Variant, create_ablation_variants, create_model_variants
from kgmsa.pipeline.summaries import describe_modalities, describe_run
from kgmsa.registry import get_short_name
from kgmsa.runs.config import TrainConfig
from kgmsa.runs.configuration import merge_user_config
from kgmsa.runs.locations import STUDIES_DIRECTORY, find_default_store
from kgmsa.runs.object_settings import serialize_model_setting
from kgmsa.schema import VISION
from kgmsa.settings import Overrides, as_dict, flatten_settings, get_config_file
from kgmsa.utils.extras import import_extra
from kgmsa.utils.paths import AnyPath

#: The config keys that have a dedicated ``train`` option.
_OPTION_BY_CONFIG_KEY = {
    "model.name": "model",
    "encoder.name": "encoder",
    **{name: name for name in ("modalities", "epochs", "seed", "precision")},
}


def compare(
    data: AnyPath | None = None,
    models: AnyPath | type | Sequence[AnyPath | type] = (),
    out: AnyPath | None = None,
    *,
    seeds: int = 3,
    folds: int | None = None,
    validation_only: bool = False,
    keep_runs: bool = False,
    jobs: int = 1,
    on_update: UpdateCallback | None = None,
    **options: Any,
) -> Study:
    """Train each model with each seed, and compare the models with the first one.

    Runs that already have results in ``out`` are skipped, so repeating a call resumes a study, and
    more seeds or models extend it. A failed run does not stop the others, and is listed in the
    result's ``failures``.

    Args:
        data: The store directory. Defaults to the only store under ``datasets/``.
        models: A list or a comma-separated string. Each item is a model's name or class, a YAML
            config file, or the result of :func:`~kgmsa.tune`. ``options`` override the file.
        out: The study directory. Defaults to ``studies/<dataset>-compare``.
        seeds: The number of consecutive seeds, starting at ``seed``.
        folds: If set, cross-validate with this many folds, and score the pooled out-of-fold
            predictions. The default ``out`` then ends in ``-<folds>-fold``.
        validation_only: If ``True``, compare on the validation split and read no test labels.
        keep_runs: If ``True``, keep each run directory, with its weights, after scoring.
        jobs: The number of runs to train in parallel processes. They are distributed over the
            visible GPUs, unless ``device`` is ``cpu`` or ``cuda:N``, and divide the CPU threads.
        on_update: Called with the study after each update of its summary files.
        **options: ``encoder``, ``modalities``, ``epochs``, ``seed``, ``device``, ``precision``,
            ``config`` and ``set``, as for :func:`~kgmsa.train`.

    Returns:
        The study, with per-run results and summary statistics.

    Raises:
        ConfigError: If a setting is invalid, or ``out`` was created with other settings or data.
    """
    model_list = str(models).split(",") if isinstance(models, str | Path) else models
    names = [
        str(serialize_model_setting("name", get_config_file(model))).strip()
        for model in (model_list if isinstance(model_list, Iterable) else [model_list])
    ]
    if not names or not all(names):
        raise ConfigError(f"models must be non-empty names, such as 'mmkt,kd-msa', got {models!r}")
    if "model" in options:
        raise ConfigError(f"compare takes models, not model; got model={options['model']!r}")
    experiment_options = _resolve_options(data, jobs=jobs, **options)
    # The models argument takes precedence over model.name in a config file.
    experiment_options.user_config.get("model", {}).pop("name", None)
    return _run_study(
        experiment_options,
        create_model_variants(experiment_options, names),
        "compare",
        {"models": ",".join(names)},
        _get_output_directory(out, experiment_options.store.name, "compare", folds=folds),
        seeds=seeds,
        fold_count=folds,
        validation_only=validation_only,
        keep_runs=keep_runs,
        on_update=on_update,
    )


def ablate(
    data: AnyPath | None = None,
    model: str | type | None = None,
    out: AnyPath | None = None,
    *,
    suite: str | Path | Sequence[str | Path] | None = None,
    seeds: int = 3,
    folds: int | None = None,
    validation_only: bool = False,
    keep_runs: bool = False,
    jobs: int = 1,
    on_update: UpdateCallback | None = None,
    **options: Any,
) -> Study:
    """Compare a model with its ablated variants. Resuming works as in :func:`~kgmsa.compare`.

    Args:
        data: The store directory. Defaults to the only store under ``datasets/``.
        model: The model's name or class. Defaults to ``mmkt``.
        out: The study directory. Defaults to ``studies/<dataset>-<model>-ablate``.
        suite: One or more of ``paper``, ``modalities`` and YAML files. Defaults to ``paper`` if
            the model defines ablations, and to ``modalities`` otherwise.
        seeds: The number of consecutive seeds, starting at ``seed``.
        folds: If set, cross-validate with this many folds, and score the pooled out-of-fold
            predictions. The default ``out`` then ends in ``-<folds>-fold``.
        validation_only: If ``True``, compare on the validation split and read no test labels.
        keep_runs: If ``True``, keep each run directory, with its weights, after scoring.
        jobs: The number of runs to train in parallel, as for :func:`~kgmsa.compare`.
        on_update: Called with the study after each update of its summary files.
        **options: ``encoder``, ``modalities``, ``epochs``, ``seed``, ``device``, ``precision``,
            ``config`` and ``set``, as for :func:`~kgmsa.train`.

    Returns:
        The study, with the unmodified model as its reference.
    """
    experiment_options = _resolve_options(data, model=model, jobs=jobs, **options)
    base_config = experiment_options.resolve_config({})
    suites = [suite] if isinstance(suite, str | Path) else list(suite or ())
    return _run_study(
        experiment_options,
        create_ablation_variants(experiment_options, base_config, suites),
        "ablate",
        {"suite": suites},
        _get_output_directory(
            out, experiment_options.store.name, base_config.model_name, "ablate", folds=folds
        ),
        seeds=seeds,
        fold_count=folds,
        validation_only=validation_only,
        keep_runs=keep_runs,
        on_update=on_update,
    )


def tune(
    data: AnyPath | None = None,
    model: str | type | None = None,
    out: AnyPath | None = None,
    *,
    trials: int = 30,
    space: str | Path | Mapping[str, Any] | None = None,
    jobs: int = 1,
    **options: Any,
) -> Tuning:
    """Search hyperparameters with Optuna and write ``best.yaml``. No test label is read.

    The first trial uses the untuned settings. Repeating a call resumes a search, and a larger
    ``trials`` extends it.

    Args:
        data: The store directory. Defaults to the only store under ``datasets/``.
        model: The model's name or class. Defaults to ``mmkt``.
        out: The search directory. Defaults to ``studies/<dataset>-<model>-tune``.
        trials: The total number of trials, including pruned and failed ones.
        space: A mapping from each setting to a list of choices, or to ``low``, ``high`` and
            optionally ``log``; or a YAML file with that mapping. Defaults to the model's space.
        jobs: The number of trials to train in parallel, as for :func:`~kgmsa.compare`. Trial
            ``n`` is sampled and pruned from trials 0 to ``n - jobs``, so the same ``seed`` and
            ``jobs`` give the same search.
        **options: ``encoder``, ``modalities``, ``epochs``, ``seed``, ``device``, ``precision``,
            ``config`` and ``set``, as for :func:`~kgmsa.train`. These settings are not tuned.

    Returns:
        The best trial's score and settings, and the table of all trials.

    Raises:
        ConfigError: If a setting is invalid, or ``out`` was created with other settings, data or
            search space.
    """
    import_extra("optuna", "tune", "tuning")
    from kgmsa.experiments.search import Search

    _check_count("trials", trials)
    experiment_options = _resolve_options(data, model=model, jobs=jobs, **options)
    store, base_config = experiment_options.store, experiment_options.resolve_config({})
    run_description = describe_run(as_dict(base_config), _get_vision_source(store, base_config))
    out = _get_output_directory(out, store.name, base_config.model_name, "tune")
    description = f"{run_description}; {store.title}"
    return Search(experiment_options, base_config, space, out, description).run(trials)


def _resolve_options(
    data: AnyPath | None,
    *,
    jobs: int,
    device: str = "auto",
    config: AnyPath | None = None,
    set: Overrides | None = None,
    **named_options: Any,
) -> ExperimentOptions:
    """Open the store, and merge ``config``, ``set`` and ``named_options`` into a user config."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError(
            f"compare, ablate and tune do not support WORLD_SIZE={os.environ['WORLD_SIZE']}; "
            "start them without torchrun, and use --jobs for parallel runs"
        )
    _check_count("jobs", jobs)
    for name in named_options.keys() - _OPTION_BY_CONFIG_KEY.values():
        raise TypeError(f"unexpected argument {name!r}")
    user_config = json.loads(
        json.dumps(merge_user_config(config, set, **named_options), default=str)
    )
    return ExperimentOptions(Store(data or find_default_store()), user_config, device, jobs)


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be an integer of at least 1, got {value!r}")


def _get_output_directory(out: AnyPath | None, *name_parts: str, folds: int | None = None) -> Path:
    """Return ``out``, or a deterministic default so that a restart resumes in it."""
    name = "-".join(map(get_short_name, name_parts))
    return Path(out or STUDIES_DIRECTORY / (f"{name}-{folds}-fold" if folds else name))


def _run_study(
    options: ExperimentOptions,
    variants: list[Variant],
    command_name: str,
    command_arguments: Mapping[str, Any],
    out: Path,
    *,
    seeds: int,
    fold_count: int | None,
    validation_only: bool,
    keep_runs: bool,
    on_update: UpdateCallback | None,
) -> Study:
    """Plan the runs of ``variants``, then train, score and summarize those that are pending."""
    _check_count("seeds", seeds)
    study_arguments = {
        "seeds": seeds,
        "folds": fold_count,
        "validation_only": validation_only,
        "out": out,
    }
    command = _format_command(options, command_name, {**command_arguments, **study_arguments})
    folds = [] if fold_count is None else create_folds(options.store, fold_count, validation_only)
    plan = create_plan(options, variants, seeds, validation_only, command, folds)
    configs = {variant.name: options.resolve_config(variant.settings) for variant in variants}
    modality_descriptions = {
        name: describe_modalities(as_dict(config), _get_vision_source(options.store, config))
        for name, config in configs.items()
    }
    return Runner(
        options, plan, variants, folds, modality_descriptions, out, keep_runs, on_update
    ).run()


def _get_vision_source(store: Store, config: TrainConfig) -> str | None:
    statistics = store.inputs.get(VISION)
    return statistics.source_description if statistics and VISION in config.modalities else None


def _format_command(
    options: ExperimentOptions, command_name: str, arguments: dict[str, Any]
) -> str:
    """Return the equivalent command line, with the config file's settings inlined."""
    user_config = dict(flatten_settings(options.user_config))
    named_options = {
        name: user_config.pop(config_key, None)
        for config_key, name in _OPTION_BY_CONFIG_KEY.items()
    }
    assignments = [f"{key}={_format_yaml_value(value)}" for key, value in user_config.items()]
    if isinstance(named_options["modalities"], list):
        named_options["modalities"] = ",".join(named_options["modalities"])
    leading_options = {"data": options.store.path, "model": named_options.pop("model")}
    return format_command_line(
        command_name, leading_options | arguments | named_options | {"set": assignments}
    )


def format_command_line(command_name: str, options: Mapping[str, Any]) -> str:
    """Quote a ``kgmsa`` command for a shell. A list repeats its option, and ``True`` is a flag."""
    arguments = ["kgmsa", command_name]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                arguments += [
                    f"--{name.replace('_', '-')}",
                    *([] if value is True else [str(value)]),
                ]
    return shlex.join(arguments)


def _format_yaml_value(value: Any) -> str:
    # Wrapped in a list, since PyYAML appends a document end marker to a top-level scalar.
    return yaml.safe_dump([value], default_flow_style=True, width=sys.maxsize).strip()[1:-1]
