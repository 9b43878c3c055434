"""Explain one prediction."""

from collections.abc import Sequence
from pathlib import Path

from kgmsa.data import Store
from kgmsa.data.fold_store import get_split_name
from kgmsa.errors import ConfigError, DataError
from kgmsa.explanations import Explanation, Sample
from kgmsa.pipeline.applicability import check_sample_options, require_option
from kgmsa.pipeline.pages import get_run_metadata
from kgmsa.runs.labels import decode_labels, get_task_labels
from kgmsa.runs.prediction_inputs import build_record
from kgmsa.runs.predictor import Predictor
from kgmsa.schema import Media
from kgmsa.utils.outputs import HTML_REPORT, check_output_path
from kgmsa.utils.paths import AnyPath


def explain(
    run: AnyPath,
    text: str | None = None,
    image: Media | None = None,
    *,
    audio: Media | None = None,
    video: Media | None = None,
    context: str | Sequence[str] | None = None,
    target: str | None = None,
    transcribe: str | Path | None = None,
    data: AnyPath | None = None,
    id: str | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    allow_code: bool = False,
) -> Explanation:
    """Explain a run's prediction for a new sample or a stored sample.

    Args:
        run: The run directory.
        text: The text of a new sample.
        image: The image of a new sample: a path, a file's bytes, a PIL image or an RGB array.
        audio: The audio of a new sample: a path, a file's bytes or ``(waveform, sample_rate)``.
        video: The video of a new sample: a path or a file's bytes.
        context: The text preceding ``text``: a string, or dialogue turns in chronological order.
        target: The entity or aspect that the prediction refers to.
        transcribe: A Whisper model for a clip without text. Defaults to the run's, if it has one.
        data: The store that contains ``id``. Defaults to the store that the run was trained on.
        id: The id of a stored sample from any split, instead of a new sample.
        out: The path of an HTML file to write.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        allow_code: Import the modules that the run's config references as ``module:Class``.

    Returns:
        The prediction with its attributions.
    """
    record = build_record(text, image, audio, video, context, target)
    if (record is None) == (id is None) or (data and id is None):
        raise ConfigError(
            "expected either --text, --image, --audio or --video; or --id, optionally with --data"
        )
    require_option("--audio or --video", record is not None, {"--transcribe": transcribe})
    check_output_path(out, HTML_REPORT)
    # The rounding error of bfloat16 is as large as most word attributions.
    predictor = Predictor(run, device, "fp32", allow_code, transcribe=transcribe)
    if record is not None:
        predictor.media.check_files(record)
        check_sample_options(record, predictor.run, transcribe)
        sample = Sample(predictor, predictor.graphs_of([record]))
        explanation = Explanation.of(
            sample, get_run_metadata(predictor.run), image=record.files.get("image")
        )
    else:
        store = (
            predictor.run.apply_fold(Store(data)) if data else predictor.run.open_training_store()
        )
        explanation = _explain_stored_sample(predictor, store, str(id))
    if out:
        explanation.save(out)
    return explanation


def _explain_stored_sample(predictor: Predictor, store: Store, sample_id: str) -> Explanation:
    ids = store.samples.ids.to_strings()
    if sample_id not in ids:
        raise DataError(f"{store.path} has no sample {sample_id!r}; an example id is {ids[0]!r}")
    row, task = ids.index(sample_id), predictor.run.task
    sample = Sample(predictor, predictor.graphs_in(store, None), row)
    split = get_split_name(store, row)
    try:
        label = decode_labels(task, get_task_labels(task, sample.graphs, store.task, split)[:, 0])[
            0
        ]
    except DataError:  # The sample is unlabeled, or labeled for another task.
        label = None
    metadata = get_run_metadata(predictor.run) | {
        "sample": f"{sample_id}, from {store.name} {split}"
    }
    return Explanation.of(sample, metadata, label)
