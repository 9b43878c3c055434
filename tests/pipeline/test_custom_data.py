import csv
import io
import shutil

import numpy as np
import pandas as pd
import pytest

import kgmsa
from kgmsa import Predictor, Record, Store
from kgmsa.cli import main
from kgmsa.errors import BadRowsError, ConfigError, DataError
from kgmsa.runs import prediction_inputs
from tests import media
from tests.forkserver import run_program
from tests.helpers import CPU_FP32
from tests.small_models import get_small_settings

ROW_COUNT = 12
CLASSES = ["=bad", "good;=1+1"]


def write_frames(path, seed):
    np.save(path, np.random.default_rng(seed).random((3, 5)))
    return path


def write_clip(path, seed):
    return media.write_video(path, [9 * seed] * 4, wave=media.generate_tone(200 + 50 * seed))


WRITERS = {
    "image": ("png", media.write_image),
    "audio": (
        "wav",
        lambda path, seed: media.write_audio(path, media.generate_tone(200 + 50 * seed)),
    ),
    "video": ("mp4", write_clip),
    "audio_features": ("npy", write_frames),
    "vision_features": ("csv", media.write_openface_csv),
}


def build_labeled_frame(**columns):
    texts = [
        f"the trip was {word} {index}"
        for index, word in enumerate(["awful", "good"] * (ROW_COUNT // 2))
    ]
    splits = ["train"] * (ROW_COUNT - 6) + ["valid"] * 2 + ["test"] * 4
    ids = [f"{index:03}" for index in range(ROW_COUNT)]
    cells = {"id": ids, "text": texts, "label": CLASSES * (ROW_COUNT // 2), "split": splits}
    return pd.DataFrame(cells | columns)


def write_table(directory, *file_columns):
    """Write a table with generated files in ``file_columns``; the last row has none."""
    (directory / "files").mkdir(parents=True)
    table = build_labeled_frame()
    for column in file_columns:
        suffix, write = WRITERS[column]
        table[column] = [f"files/{index}.{suffix}" for index in range(ROW_COUNT - 1)] + [""]
        for seed, name in enumerate(table[column][:-1]):
            write(directory / name, seed)
    table.to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


def has_visual_files(raw, columns):
    """Return whether preprocessing `raw` runs the image model."""
    if not isinstance(raw, pd.DataFrame) and raw.is_dir():
        return raw.name == "Raw"
    table = raw if isinstance(raw, pd.DataFrame) else pd.read_csv(raw, encoding="latin-1")
    names = {*table} - {*columns}
    return "image" in names or ("video" in names and "vision_features" not in names)


@pytest.fixture(scope="module")
def preprocess_table(tmp_path_factory, encoder, toy_knowledge):
    resnet = media.write_tiny_resnet(tmp_path_factory.mktemp("resnet"))

    def preprocess_table(raw, dataset="table", set=None, **options):
        options = {"out": tmp_path_factory.mktemp("store"), "encoder": encoder} | options
        config = toy_knowledge | (set or {})
        if has_visual_files(raw, options.get("columns", {})):
            config["images.model"] = str(resnet)
        return kgmsa.preprocess(dataset, raw, set=config, **options)

    return preprocess_table


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def train(store, model="mmkt", **options):
        options = CPU_FP32 | {"set": {"model": get_small_settings(model)}} | options
        return kgmsa.train(store, model, tmp_path_factory.mktemp("run"), epochs=1, **options).path

    return train


@pytest.fixture(scope="module")
def get_trained_run(tmp_path_factory, preprocess_table, train):
    """Return a cached function from file columns to their table, store and run."""
    cache = {}

    def get_trained_run(*file_columns):
        if file_columns not in cache:
            table = write_table(tmp_path_factory.mktemp("table"), *file_columns)
            cache[file_columns] = table, (store := preprocess_table(table).path), train(store)
        return cache[file_columns]

    return get_trained_run


def assert_predictions_match_store(run, store, table):
    stored = kgmsa.predict(run, data=store, **CPU_FP32).table.drop(columns="label")
    predicted = (
        Predictor(run, **CPU_FP32)(table).table.set_index("id").loc[stored["id"]].reset_index()
    )
    pd.testing.assert_frame_equal(predicted[stored.columns], stored, atol=1e-5)


@pytest.mark.parametrize(
    "file_columns, expected_sources",
    [
        ((), {}),
        (("image", "audio"), {"audio": "sound", "vision": "images"}),
        (("video",), {"audio": "sound", "vision": "video"}),
        (("video", "vision_features"), {"audio": "sound", "vision": "OpenFace tables"}),
        (("audio_features",), {"audio": "features"}),
    ],
)
def test_table_predictions_match_store_predictions(get_trained_run, file_columns, expected_sources):
    table, store, run = get_trained_run(*file_columns)
    assert {
        name: state.source_description for name, state in Store(store).inputs.items()
    } == expected_sources
    assert_predictions_match_store(run, store, table)
    result = kgmsa.predict(run, input=table)
    assert list(result.table["id"]) == list(build_labeled_frame()["id"])
    assert set(result.table["prediction"]) <= set(CLASSES)
    assert [note.split(",")[0] for note in result.notes] == [
        f"1 of 12 samples predicted without {modality}" for modality in expected_sources
    ]


def test_single_sample_prediction_matches_table_row(get_trained_run):
    table, _, run = get_trained_run("video")
    expected_probability = kgmsa.predict(run, input=table, **CPU_FP32).table.iloc[3, 2]
    text, video = build_labeled_frame()["text"][3], table.parent / "files/3.mp4"
    assert kgmsa.predict(run, text, video=video, **CPU_FP32).table.iloc[0, 2] == pytest.approx(
        expected_probability, abs=1e-5
    )
    assert kgmsa.predict(run, text, audio=video, **CPU_FP32).table.iloc[0, 2] != pytest.approx(
        expected_probability
    )
    assert list(kgmsa.explain(run, video=video).attention["vision"]) == ["attention"]


def test_table_can_mix_images_and_videos(tmp_path, preprocess_table, train):
    frame = pd.read_csv(table := write_table(tmp_path, "image", "video"), dtype=str)
    frame.loc[::2, "image"], frame.loc[1::2, "video"] = "", ""
    frame.to_csv(table, index=False)
    store = preprocess_table(table).path
    assert list(Store(store).dataset().sizes("vision")[:2]) == [2, 4]
    assert_predictions_match_store(run := train(store), store, table)
    assert "row" not in kgmsa.explain(run, data=store, id="000").attention["vision"]


def test_table_without_training_rows_can_be_evaluated(get_trained_run, preprocess_table):
    frame = build_labeled_frame(split="test").drop(columns="id")
    frame["text"] += " again"  # evaluate would exclude the run's training texts
    with pytest.raises(DataError, match=r"no training row.*reader\.classes"):
        preprocess_table(frame)
    store = preprocess_table(frame, set={"reader.classes": CLASSES}).path
    is_correct = (
        kgmsa.predict(get_trained_run()[2], input=frame).table["prediction"] == frame["label"]
    )
    assert kgmsa.evaluate(get_trained_run()[2], store).metrics["accuracy"] == pytest.approx(
        is_correct.mean()
    )


def test_text_column_is_optional_but_one_valid_row_is_required(preprocess_table, train, tmp_path):
    frame = build_labeled_frame(
        audio_features=list(np.random.default_rng(0).random((ROW_COUNT, 3, 5)))
    )
    store = preprocess_table(frame.drop(columns="text")).path
    run = train(store, model="kd-msa", modalities="audio")
    assert_predictions_match_store(run, store, frame)
    for invalid_value in tmp_path / "missing.npy", np.ones((2, 2)):
        with pytest.raises(BadRowsError, match=r"(?s)row 1: .*Without them, there are no samples"):
            kgmsa.predict(run, input=[{"audio_features": invalid_value}], skip_bad_rows=True)
    with pytest.raises(BadRowsError, match="12 row"):
        preprocess_table(build_labeled_frame(image="missing.png"), skip_bad_rows=True)


def test_cells_can_contain_feature_arrays(preprocess_table, train, tmp_path):
    frames = list(np.random.default_rng(0).random((ROW_COUNT, 3, 5)))
    store = preprocess_table(build_labeled_frame(audio_features=frames)).path
    build_labeled_frame(audio_features=[array.tolist() for array in frames]).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_predictions_match_store(train(store), store, tmp_path / "t.parquet")
    with pytest.raises(DataError, match="the input files differ"):
        preprocess_table(build_labeled_frame(audio_features=frames[::-1]), out=store)


def test_two_sources_for_one_modality_are_rejected(tmp_path, preprocess_table):
    table = write_table(tmp_path, "image", "vision_features")
    with pytest.raises(DataError, match="--column image="):
        preprocess_table(table)
    assert "OpenFace" in preprocess_table(table, columns={"image": ""}).modalities["vision"]


def test_media_incompatible_with_training_features_is_rejected(get_trained_run, demo_run):
    table, _, run = get_trained_run("image", "audio")
    video = get_trained_run("video")[0].parent / "files/0.mp4"
    with pytest.raises(
        DataError, match=r"audio nodes were given as 12 feature.*extract from an audio file"
    ):
        kgmsa.predict(demo_run, input=table)
    with pytest.raises(DataError, match=r"from images.*cannot extract from a video"):
        kgmsa.predict(run, video=video)
    with pytest.raises(
        DataError, match=r"given as 5 feature columns.*cannot extract from an audio file"
    ):
        kgmsa.predict(get_trained_run("audio_features")[2], input=[{"video": video}])
    with pytest.raises(DataError, match=r"from images.* has 8 feature columns from video"):
        kgmsa.predict(run, data=get_trained_run("video")[1])
    with pytest.raises(DataError, match="trained on text without video files"):
        kgmsa.predict(get_trained_run()[2], video=video)
    assert kgmsa.predict(get_trained_run()[2], input=table).notes == [
        "columns not used: image, audio"
    ]


def test_cell_and_file_errors_are_reported_together(get_trained_run, preprocess_table, tmp_path):
    source, _, run = get_trained_run("audio_features")
    table = shutil.copytree(source.parent, tmp_path / "copy") / source.name
    (table.parent / "files/1.npy").unlink()
    (table.parent / "files/3.npy").write_text("<html>")
    np.save(table.parent / "files/9.npy", np.ones((2, 177)))
    error_pattern = r"(?s)3 row.*line 3: .*readable.*line 5: cannot read.*line 11: .*177"
    with pytest.raises(BadRowsError, match=error_pattern):
        preprocess_table(table, out=tmp_path / "store")
    with pytest.raises(BadRowsError, match=error_pattern):
        kgmsa.predict(run, input=table, out=tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]

    summary = preprocess_table(table, skip_bad_rows=True)
    result = kgmsa.predict(run, input=table, skip_bad_rows=True)
    assert len(summary.skipped) == len(result.skipped) == 3 and "line 11" in str(summary)
    expected_ids = [f"{index:03}" for index in range(ROW_COUNT) if index not in (1, 3, 9)]
    assert list(result.table["id"]) == Store(summary.path).dataset().ids == expected_ids


def test_long_table_is_predicted_in_ordered_chunks(get_trained_run):
    predictor, row_count = (
        Predictor(get_trained_run()[2], **CPU_FP32),
        prediction_inputs._CHUNK_SIZE + 3,
    )
    texts = [["awful", "good", None][index % 3] for index in range(row_count)]
    table = predictor(pd.DataFrame({"Text": texts})).table
    assert list(table["id"]) == [str(index + 1) for index in range(row_count)]
    for samples in ["awful", "good", ""], [{"text": text} for text in texts[:3]]:
        expected = np.resize(predictor(samples).table.iloc[:, 2], row_count)
        np.testing.assert_allclose(table.iloc[:, 2], expected, atol=1e-5)


def test_csv_output_has_no_formula_with_either_delimiter(get_trained_run):
    written = Predictor(get_trained_run()[2])(
        [Record("a;@SUM(A1)", "fine"), Record("007", "")]
    ).to_csv()
    for delimiter in ",;":
        cells = [
            cell for row in csv.reader(io.StringIO(written), delimiter=delimiter) for cell in row
        ]
        assert not [cell for cell in cells if cell.startswith(("=", "@"))]
    assert "\n007," in written


def test_input_file_is_never_overwritten(get_trained_run, tmp_path):
    (table := tmp_path / "earlier.csv").write_text("id,prediction,transcript\n1,good,fine\n")
    with pytest.raises(ConfigError, match="is the input"):
        kgmsa.predict(get_trained_run()[2], input=table, out=tmp_path / "." / table.name)
    for name in "out.xlsx", "out.jsonl", "out.tsv":
        with pytest.raises(ConfigError, match=r"use \.csv"):
            kgmsa.predict(get_trained_run()[2], input=table, out=tmp_path / name)
    assert table.read_text().endswith("fine\n")


def test_transcribe_option_fills_missing_text(get_trained_run, preprocess_table, train, tmp_path):
    source, _, run_without_transcriber = get_trained_run("video")
    whisper, clip = media.write_tiny_whisper(tmp_path / "whisper"), source.parent / "files/0.mp4"
    assert "transcript" not in kgmsa.predict(run_without_transcriber, video=clip).table
    (transcript,) = kgmsa.predict(run_without_transcriber, video=clip, transcribe=whisper).table[
        "transcript"
    ]

    frame = build_labeled_frame(
        audio=[source.parent / f"files/{index % 11}.mp4" for index in range(ROW_COUNT)]
    )
    frame.loc[[0, 10], "text"] = ""
    store = preprocess_table(frame, transcribe=whisper).path
    assert transcript and Store(store).samples.texts.to_strings()[:2] == [
        transcript,
        frame["text"][1],
    ]
    shutil.rmtree(whisper)
    assert_predictions_match_store(train(store), store, frame)


def test_run_trained_on_raw_clips_predicts_new_clips(tmp_path, preprocess_table, train):
    frame = build_labeled_frame(label=[-1, 1] * 6, video_id="v", clip_id=range(ROW_COUNT))
    frame.rename(columns={"split": "mode"}).to_csv(tmp_path / "label.csv", index=False)
    clips = [write_clip(tmp_path / f"Raw/v/{index:04}.mp4", index) for index in range(ROW_COUNT)]
    clips[0].unlink()
    clips[1].write_text("<html>")
    assert f"--raw {tmp_path / 'Raw'}" in str(preprocess_table(tmp_path, "mosi"))

    summary = preprocess_table(tmp_path / "Raw", "mosi")
    assert list(summary.unreadable) == ["v$_$1"] and "stored without vision: v$_$0" in str(summary)
    run = train(summary.path, model="kd-msa")
    stored = kgmsa.predict(run, data=summary.path, **CPU_FP32).table.iloc[-1, 1:-1]
    predicted = kgmsa.predict(run, frame["text"].iloc[-1], video=clips[-1], **CPU_FP32).table.iloc[
        0, 1:
    ]
    np.testing.assert_allclose(predicted.astype(float), stored.astype(float), atol=1e-5)


def test_cli_reuses_column_mapping_and_reports_bad_rows(preprocess_table, train, tmp_path, capsys):
    frame = build_labeled_frame().rename(columns={"text": "Review"})
    run = train(preprocess_table(frame, columns={"text": "review"}).path)
    (table := tmp_path / "new.csv").write_text("key,review\na,good\na,twice\nb,too,many\n")

    def run_predict_command(*options):
        with pytest.raises(SystemExit) as exit_info:
            main(["predict", str(run), "--input", str(table), "--column", "id=key", *options])
        stdout, stderr = capsys.readouterr()
        return exit_info.value.code, len(stdout.splitlines()), stderr.splitlines()

    capsys.readouterr()
    exit_code, line_count, stderr_lines = run_predict_command()
    assert (exit_code, line_count, len(stderr_lines)) == (
        1,
        0,
        4,
    ) and "new.csv, line 4: 3 cells" in stderr_lines[2]
    exit_code, line_count, stderr_lines = run_predict_command("--skip-bad-rows")
    assert (exit_code, line_count) == (0, 2) and [line[:7] for line in stderr_lines] == [
        "skipped"
    ] * 2


@pytest.mark.parametrize(
    "file_columns, key, value",
    [
        ((), "images.model", "other/model"),
        ((), "video.modalities", "audio"),
        (("audio_features",), "video.max_frames", 4),
        (("video",), "images.grid", 3),
        (("video", "vision_features"), "video.frames_per_second", 1),
    ],
)
def test_feature_setting_without_matching_files_is_rejected(
    get_trained_run, preprocess_table, tmp_path, file_columns, key, value
):
    with pytest.raises(ConfigError, match=f"{key} does not apply: no sample has"):
        preprocess_table(
            get_trained_run(*file_columns)[0], set={key: value}, out=tmp_path / "store"
        )
    assert not list(tmp_path.iterdir())


def test_applicable_and_default_feature_settings_are_accepted(get_trained_run, preprocess_table):
    config = {"video.max_frames": 1, "images.grid": 2, "transcripts.model": None}
    store = Store(preprocess_table(get_trained_run("video")[0], set=config).path)
    assert store.dataset().sizes("vision").max() == 1


@pytest.mark.parametrize("command", [kgmsa.predict, kgmsa.explain])
def test_unused_sample_options_are_rejected(get_trained_run, train, command):
    table, store, run = get_trained_run("video")
    clip = table.parent / "files/0.mp4"
    with pytest.raises(ConfigError, match=r"--transcribe can only be used with .* without --text"):
        command(run, "fine", video=clip, transcribe="unused")
    audio_run = train(store, model="kd-msa", modalities="audio")
    with pytest.raises(ConfigError, match="--text does not apply"):
        command(audio_run, "fine", video=clip)
    with pytest.raises(ConfigError, match="--video does not apply"):
        command(audio_run, audio=table.parent / "files/1.mp4", video=clip)
    with pytest.raises(ConfigError, match="--transcribe does not apply"):
        command(audio_run, video=clip, transcribe="unused")


def test_cli_passes_encoding_header_and_positions(
    preprocess_table, get_trained_run, tmp_path, capsys
):
    frame = build_labeled_frame(id=[f"отзыв{index}" for index in range(ROW_COUNT)])
    frame.to_csv(table := tmp_path / "table.txt", header=False, index=False, encoding="cp1251")
    options = ["--encoding", "cp1251", "--no-header", "--column", "id=1", "--column", "text=2"]
    run = get_trained_run()[2]
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["predict", str(run), "--input", str(table), *options])
    assert list(pd.read_csv(io.StringIO(capsys.readouterr().out))["id"]) == list(frame["id"])
    with pytest.raises(SystemExit, match="1"):
        main(["predict", str(run), "--input", str(table), *options, "--column", "text=3"])
    assert "--column text is given twice" in capsys.readouterr().err

    columns = {"id": 1, "text": 2, "label": 3, "split": 4}
    store = preprocess_table(table, columns=columns, encoding="cp1251", header=False).path
    assert Store(store).dataset().ids == list(frame["id"])
    frame.to_csv(table, header=False, index=False)
    assert "reused the existing store" in str(preprocess_table(table, columns=columns, out=store))


def test_default_openface_columns_are_predicted_as_stored(preprocess_table, train, tmp_path):
    names = "x_0", "y_0", "X_0", "Y_0", "Z_0", "AU12_r"
    files = [
        media.write_openface_csv(tmp_path / f"{seed}.csv", seed, names) for seed in range(ROW_COUNT)
    ]
    store = preprocess_table(frame := build_labeled_frame(vision_features=files)).path
    assert Store(store).inputs["vision"].width == len(names)
    assert_predictions_match_store(train(store), store, frame)


def test_text_and_stores_need_no_media_library(get_trained_run, tmp_path):
    _, store, run = get_trained_run("video")
    program = (
        f"import sys, kgmsa; kgmsa.predict({str(run)!r}, 'fine');"
        f"kgmsa.train({str(store)!r}, out={str(tmp_path)!r}, epochs=1);"
        "assert not {'av', 'librosa', 'torchvision'} & set(sys.modules)"
    )
    assert run_program(program) == 0


@pytest.mark.parametrize(
    "column, pattern",
    [
        ("video", "*.mp4"),
        ("audio", "*.wav"),
        ("vision_features", "openface2.csv"),
        ("image", "*/*.jpg"),
    ],
)
def test_real_sample_files(real_data, preprocess_table, train, column, pattern):
    files = sorted((real_data / "samples").glob(pattern))
    frame = build_labeled_frame(
        **{column: [files[index % len(files)] for index in range(ROW_COUNT)]}
    )
    if len(files) <= 2:  # two rows per split contain every file
        frame = frame.groupby("split").head(2)
    store = preprocess_table(frame).path
    assert all(table.sizes.all() for table in Store(store).samples.sequences.values())
    assert_predictions_match_store(train(store), store, frame)
