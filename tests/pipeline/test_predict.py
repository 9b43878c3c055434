import dataclasses
import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import kgmsa
from kgmsa import Predictor, Record, Store
from kgmsa.errors import ConfigError, DataError, RunError
from kgmsa.features.images import open_image
from kgmsa.schema import Task
from kgmsa.testing import toy_records, write_tiny_encoder
from tests.helpers import CPU_FP32, make_demo_records
from tests.media import write_tiny_resnet

pytestmark = pytest.mark.usefixtures("small_presets")

SARCASM = Task(("no", "yes"))


def build_splits(count):
    return ["train"] * (count - 8) + ["valid"] * 4 + ["test"] * 4


@pytest.fixture
def image_model_settings(tmp_path):
    return {"images.model": str(write_tiny_resnet(tmp_path / "resnet"))}


@pytest.fixture
def image_records(tmp_path):
    rng, records = np.random.default_rng(0), []
    for index, split in enumerate(build_splits(20)):
        pixels = rng.integers(0, 12 * index + 9, (40, 50, 3), np.uint8)
        Image.fromarray(pixels).save(path := tmp_path / f"{index}.jpg")
        records.append(Record(str(index), "the trip was fine", split, index % 2, image=path))
    return records


def test_new_sample_predictions_match_stored_samples(demo_run, demo_store):
    predictor = Predictor(demo_run, **CPU_FP32)
    stored = kgmsa.predict(demo_run, data=demo_store, **CPU_FP32).table
    unbatched = pd.concat([predictor([record]).table for record in make_demo_records()[-16:]])
    assert list(unbatched["id"]) == list(stored["id"])
    np.testing.assert_allclose(unbatched["prediction"], stored["prediction"], atol=1e-5)


def test_store_labels_are_the_last_column(demo_run, make_store, tmp_path):
    *records, last = make_demo_records()
    store = make_store([*records, dataclasses.replace(last, label=None)]).path
    for _ in range(2):  # the second call overwrites the first one's file
        kgmsa.predict(demo_run, data=store, out=tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv")
    expected = [record.label for record in records if record.split == "test"]
    assert table.columns[-1] == "label"
    np.testing.assert_allclose(table["label"], [*expected, np.nan], atol=1e-6)
    # A label column may be the user's own, so predictions without labels do not replace it.
    with pytest.raises(ConfigError, match="refusing to overwrite"):
        kgmsa.predict(demo_run, "fine", out=tmp_path / "out.csv")


def test_edge_case_samples_keep_ids(demo_run):
    table = Predictor(demo_run)(toy_records()).table
    assert list(table["id"]) == [record.id for record in toy_records()]
    assert np.isfinite(table["prediction"]).all()


def test_other_store_uses_fitted_state_of_run(demo_run, demo_store, make_store):
    other_records = [
        dataclasses.replace(record, text="the awful trip", audio=np.full((2, 12), 9.0 + index))
        if record.split == "train"
        else record
        for index, record in enumerate(make_demo_records())
    ]
    stores = demo_store, make_store(other_records).path
    expected, actual = (kgmsa.predict(demo_run, data=store, **CPU_FP32).table for store in stores)
    assert expected.equals(actual)


def test_evaluate_rejects_training_samples(demo_run, make_store):
    resplit = make_store(
        [dataclasses.replace(record, split="test") for record in make_demo_records()]
    ).path
    with pytest.raises(DataError, match="trained on 48 of the 80 samples"):
        kgmsa.evaluate(demo_run, resplit)


def test_predictions_file_with_extra_column_is_not_overwritten(demo_run, tmp_path):
    edited_csv = kgmsa.predict(demo_run, "fine").table.assign(comment="wrong").to_csv(index=False)
    (output_path := tmp_path / "out.csv").write_text(edited_csv)
    with pytest.raises(ConfigError, match="refusing to overwrite"):
        kgmsa.predict(demo_run, "fine", out=output_path)
    assert output_path.read_text() == edited_csv
    output_path.write_text(
        'id,prediction,"p_no, ""never""",p_yes,score_text,weight_text,transcript\n'
    )
    assert kgmsa.predict(demo_run, "fine", out=output_path).to_csv() == output_path.read_text()


def test_explain_defaults_to_training_store_and_reports_missing_modality(
    demo_run, demo_store, capsys
):
    sample_id = Store(demo_store).dataset("test").ids[0]
    assert str(kgmsa.explain(demo_run, id=sample_id)) == str(
        kgmsa.explain(demo_run, data=demo_store, id=sample_id)
    )
    kgmsa.explain(demo_run, "a fine film")
    assert capsys.readouterr().err.count("predicted without audio") == 1


def test_only_predictions_files_are_overwritten(demo_run, tmp_path):
    for text in "fine", "awful":
        predictions = kgmsa.predict(demo_run, text, out=tmp_path / "out.csv")
        assert (tmp_path / "out.csv").read_text() == predictions.to_csv()
    (lexicon := tmp_path / "lexicon.csv").write_text("concept,value")
    with pytest.raises(ConfigError, match="refusing to overwrite"):
        kgmsa.predict(demo_run, "fine", out=lexicon)
    assert lexicon.read_text() == "concept,value"


def test_mismatched_feature_width_and_task_are_rejected(demo_run, make_store):
    wide_store = make_store([Record("a", "", "test", 1, vision=np.ones((2, 177)))]).path
    with pytest.raises(DataError, match=r"vision with 16 feature columns.* has 177"):
        kgmsa.predict(demo_run, data=wide_store)
    with pytest.raises(DataError, match=r"predicts scores from -3 to 3.* classes no, yes"):
        kgmsa.evaluate(demo_run, make_store([Record("a", "", "test", 1)], SARCASM).path)


def test_copied_run_is_self_contained(tmp_path, make_store, image_model_settings, image_records):
    store = make_store(image_records, SARCASM, **image_model_settings).path
    encoder = write_tiny_encoder(tmp_path / "encoder")
    kgmsa.train(store, out=tmp_path / "run", encoder=encoder, epochs=1, **CPU_FP32)
    stored = kgmsa.predict(tmp_path / "run", data=store, **CPU_FP32).table
    assert Store(store).dataset()[0]["vision"].x.shape == (4, 8)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    for directory in store, encoder, tmp_path / "resnet", tmp_path / "run":
        shutil.rmtree(directory)

    last_record = image_records[-1]
    predicted = kgmsa.predict(copy, last_record.text, last_record.image, **CPU_FP32).table
    assert predicted["p_yes"][0] == pytest.approx(stored["p_yes"][3], abs=1e-5)
    assert stored["p_yes"].nunique() == 4
    with pytest.raises(DataError, match=r"pass data \(--data\)"):
        kgmsa.evaluate(copy)


def test_unreadable_images_are_listed_by_id(make_store, image_model_settings, image_records):
    image_records[3].image.write_text("<html>")
    summary = make_store(image_records, SARCASM, **image_model_settings)
    assert list(summary.unreadable) == ["3"] and sum(summary.sizes.values()) == 20
    with pytest.raises(DataError, match="cannot read the files of any of the 1 sample"):
        make_store(image_records[3:4], SARCASM, **image_model_settings)


def test_open_image_applies_exif_orientation_and_white_background(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotated by 90 degrees.
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(tmp_path / "a.png", exif=exif)
    image = open_image(tmp_path / "a.png")
    assert (image.size, image.mode, image.getpixel((0, 0))) == ((2, 4), "RGB", (255, 255, 255))


def test_attribute_word_run_rejects_images(make_store, tmp_path, image_records):
    records = [
        dataclasses.replace(
            record, image=None, attributes=("dog", "new" if record.split == "test" else "cat")
        )
        for record in image_records
    ]
    predictor = Predictor(
        kgmsa.train(make_store(records, SARCASM).path, out=tmp_path / "run", epochs=1).path
    )
    assert predictor.run.builder.inputs["vision"].words == ["cat", "dog"]
    assert predictor.graphs_of(records[-1:])[0]["vision"].id.tolist() == [2, 0]
    assert list(predictor("fine").table) == ["id", "prediction", "p_no", "p_yes"]
    with pytest.raises(DataError, match="attribute words"):
        predictor(image_records)


def test_formula_like_ids_are_escaped_in_csv(demo_run):
    ids = ["=1+1", "@SUM(A1)", "-2+3|cmd", "+x", "-3g5yACwYnA$_$10", "007"]
    csv = Predictor(demo_run)([Record(name, "bad") for name in ids]).to_csv()
    written = pd.read_csv(io.StringIO(csv), dtype={"id": str})
    assert list(written["id"]) == [*(f"'{name}" for name in ids[:4]), *ids[4:]]
    assert written["prediction"].dtype == float


@pytest.mark.parametrize(
    "name", ["model.safetensors", "graph/tokenizer.json", "graph/ppmi.npy", "run.json"]
)
def test_corrupt_run_error_contains_file_name(name, demo_run, tmp_path):
    copy = shutil.copytree(demo_run, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:100])
    with pytest.raises((DataError, RunError), match=name):
        Predictor(copy)


def test_empty_text_row_keeps_its_id(demo_run, tmp_path):
    (path := tmp_path / "table.csv").write_text('text\ngood film\n""\nawful hotel\nsuperb meal\n')
    from_file, from_frame = (
        kgmsa.predict(demo_run, input=source, **CPU_FP32).table
        for source in (path, pd.read_csv(path))
    )
    assert list(from_file["id"]) == ["1", "2", "3", "4"]
    pd.testing.assert_frame_equal(from_file, from_frame)


def test_texts_emptied_by_cleaning_are_reported(demo_run, make_store, capsys):
    texts = ["good", "@someone", "", "https://example.invalid/a", "@someone awful"]
    store = make_store(
        [Record(str(index), text, "test", 0) for index, text in enumerate(texts, 1)]
    ).path
    expected = "cleaning removed the entire text of 2 sample(s): id 2, 4"
    assert expected in kgmsa.predict(demo_run, data=store).notes
    notes = kgmsa.predict(demo_run, input=pd.DataFrame({"text": texts})).notes
    assert expected in notes and "3 of 5 samples predicted without text" in str(notes)
    assert capsys.readouterr().err.count(expected) == 2


ROWS = [{"text": "fine", "other": "x"}]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input": ROWS, "split": "valid"}, "--split can only be used with --data"),
        ({"text": "fine", "split": "test"}, "--split can only be used with --data"),
        ({"text": "fine", "encoding": "cp1252"}, "--encoding can only be used with --input"),
        ({"data": "store", "header": False}, "--no-header can only be used with --input"),
        ({"data": "store", "skip_bad_rows": True}, "--skip-bad-rows can only be used with --input"),
        ({"data": "store", "transcribe": "unused"}, "--transcribe can only be used with"),
        ({"text": "fine", "transcribe": "unused"}, "--transcribe can only be used with"),
        ({"input": ROWS, "transcribe": "unused"}, "--transcribe .* an audio or video column"),
        ({"input": ROWS, "columns": {"label": "other"}}, "--column label=other does not apply"),
        ({"input": ROWS, "encoding": "cp1252"}, "--encoding does not apply to a table in memory"),
        ({"input": ["fine"], "columns": {"text": "other"}}, "columns does not apply to texts"),
    ],
)
def test_inapplicable_options_are_rejected(demo_run, options, message):
    with pytest.raises(ConfigError, match=message):
        kgmsa.predict(demo_run, **options)


def test_explain_rejects_transcribe_for_a_stored_sample(demo_run):
    with pytest.raises(ConfigError, match="--transcribe can only be used with --audio or --video"):
        kgmsa.explain(demo_run, id="1", transcribe="unused")


def test_printed_skipped_rows_are_truncated(demo_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = kgmsa.predict(demo_run, input=[{"id": "a", "text": "fine"}] * 51, skip_bad_rows=True)
    printed = [line for line in capsys.readouterr().err.splitlines() if line.startswith("skipped")]
    (report,) = tmp_path.glob("kgmsa-rows-*")
    assert printed[20:] == [f"skipped 30 more; the full list is in {report}"]
    assert report.read_text().splitlines() == result.skipped and len(result.skipped) == 50
