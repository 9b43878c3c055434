import dataclasses
import json

import numpy as np
import pytest
import torch

import kgmsa
from kgmsa import Record, Store
from kgmsa.errors import ConfigError, DataError
from kgmsa.schema import Task
from tests.helpers import SMALL_DEMO, make_demo_records


def test_fitted_state_depends_only_on_training_split(make_store):
    records = make_demo_records()
    modified_records = [
        record
        if record.split == "train"
        else dataclasses.replace(record, text="awful novelty", audio=np.full((3, 12), 99.0))
        for record in records
    ]
    first, second = (
        Store(make_store(corpus).path).builder for corpus in (records, modified_records)
    )
    assert first.linker.ppmi.any() and first.linker.has_same_fitted_state(second.linker)
    assert first.inputs == second.inputs


def test_features_are_standardized_on_training_split(make_store):
    rng = np.random.default_rng(0)
    clips = rng.normal([1e6, 0, 7, 0], [1, 1000, 0, 1], (300, 5, 4)).astype(np.float32)
    clips[0, 0, :2], clips[:, :, 3] = [np.nan, -np.inf], np.nan
    summary = make_store(
        [Record(str(index), "", "train", 0, audio=clip) for index, clip in enumerate(clips)]
    )
    x = Store(summary.path).dataset().batch(range(300))["audio"].x
    torch.testing.assert_close(x.mean(dim=0), torch.zeros(4), atol=0.04, rtol=0)
    torch.testing.assert_close(x.std(dim=0), torch.tensor([1.0, 1, 0, 0]), atol=0.01, rtol=0)
    assert summary.cleaned["non-finite audio values replaced"] == 1502


def test_summary_counts_truncated_and_cleaned_texts(make_store):
    texts = ["good  film", "@someone", "the film was awful " * 5]
    summary = make_store(
        [Record(str(index), text, "train", 0) for index, text in enumerate(texts)], max_tokens=8
    )
    assert summary.sizes == {"train": 3, "valid": 0, "test": 0}
    assert list(summary.cleaned.values()) == [3, 1, 1, 0]
    assert summary.coverage == pytest.approx({"words": 6 / 22, "samples": 2 / 3})
    assert "1 texts truncated to 8 tokens" in str(summary)


def test_changed_text_settings_add_views_without_rewriting_base(tmp_path, encoder, toy_knowledge):
    def preprocess_demo(**settings):
        config = SMALL_DEMO | toy_knowledge | settings
        return kgmsa.preprocess("demo", out=tmp_path, encoder=encoder, set=config)

    preprocess_demo()
    modified_time = (tmp_path / "base/audio/x.npy").stat().st_mtime_ns
    assert "max_tokens was 256, now 5" in str(preprocess_demo(max_tokens=5))
    assert Store(tmp_path).dataset().sizes("token").max() == 5
    with pytest.raises(DataError, match=r"reader.seed was 0, now 1"):
        preprocess_demo(**{"reader.seed": 1})
    assert (tmp_path / "base/audio/x.npy").stat().st_mtime_ns == modified_time


def test_changed_input_files_invalidate_store(tmp_path, encoder, toy_knowledge):
    table = tmp_path / "label.csv"
    arguments = {"raw": table, "out": tmp_path / "store", "encoder": encoder, "set": toy_knowledge}
    table.write_text("video_id,clip_id,text,label,mode\nv,1,GOOD,1,train\n")
    assert "the standard split is 1,284 / 229 / 686" in str(kgmsa.preprocess("mosi", **arguments))
    table.write_text(table.read_text().replace("GOOD", "BAD"))
    with pytest.raises(DataError, match="the input files differ"):
        kgmsa.preprocess("mosi", **arguments)


def test_non_store_output_directory_is_not_modified(tmp_path, make_store):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(DataError, match="not a kgmsa store"):
        make_store(make_demo_records(), out=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("manifest.json", "{}")
    ]


def test_failure_leaves_no_partial_output(tmp_path, make_store):
    with pytest.raises(DataError, match="occurs twice"):
        make_store(make_demo_records() * 2, out=tmp_path / "store")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("label", [2, -1, 0.9, "yes", np.inf])
def test_invalid_class_label_is_rejected(make_store, label):
    with pytest.raises(DataError, match="the label of sample 'a'"):
        make_store([Record("a", "", "train", label)], Task(("no", "yes")))


def test_unknown_setting_error_lists_valid_keys():
    with pytest.raises(ConfigError, match=r"'cleaning.lower'.*lowercase, drop_hashtags"):
        kgmsa.preprocess("demo", set=["cleaning.lower=true"])


def test_newer_format_version_is_rejected(make_store):
    manifest = make_store(make_demo_records()).path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(DataError, match="upgrade kgmsa"):
        Store(manifest.parent)


@pytest.mark.parametrize("sign", [1, -1])
def test_presence_leakage_is_detected_when_most_scores_are_equal(make_store, sign):
    records = [
        Record(str(index), "fine", "train", sign * score, vision=np.ones((int(score > 0), 3)))
        for index, score in enumerate([0] * 80 + list(range(1, 21)))
    ]
    assert "predicts the label" in make_store(records, Task()).notes[0]


def test_training_rejects_modality_whose_absence_leaks_label(make_store, tmp_path):
    records = [
        Record(
            str(index),
            "fine",
            "train" if index < 400 else "valid",
            index % 2,
            vision=np.full((int(index in range(1, 40, 2)), 3), index),
        )
        for index in range(420)
    ]
    summary = make_store(records, Task(("no", "yes")))
    assert "predicts the label" in summary.notes[0]
    with pytest.raises(DataError, match="20 of 400 training samples have vision"):
        kgmsa.train(summary.path, out=tmp_path)
    assert kgmsa.train(summary.path, out=tmp_path, modalities="text", epochs=1).best_epoch == 1


def test_real_twitter2019(real_data, tmp_path, encoder):
    summary = kgmsa.preprocess("twitter2019", real_data / "twitter2019", tmp_path, encoder=encoder)
    assert summary.sizes == {"train": 19_816, "valid": 2_410, "test": 2_409}
    assert summary.modalities["vision"].startswith("attribute words")
    linker = Store(tmp_path).builder.linker
    negative_ppmi = {
        word: linker.ppmi[linker.vocabulary.index(word) + 1, 0] for word in ("hate", "the")
    }
    assert negative_ppmi["hate"] > linker.knowledge.threshold > negative_ppmi["the"]
    assert len(np.unique(linker.ppmi)) > 1000


@pytest.mark.parametrize(
    "options, message",
    [
        ({"raw": "corpus"}, "--raw does not apply"),
        ({"encoding": "cp1252"}, "--encoding can only be used with --dataset table"),
        ({"header": True}, "--header can only be used with --dataset table"),
        ({"columns": {"text": "review"}}, "--column can only be used with --dataset table"),
        ({"transcribe": "unused"}, "--transcribe .* no sample has sound or video files"),
        ({"set": {"transcripts.language": "de"}}, "can only be used with --transcribe"),
    ],
)
def test_inapplicable_options_are_rejected(tmp_path, encoder, toy_knowledge, options, message):
    options = options | {"set": SMALL_DEMO | toy_knowledge | options.get("set", {})}
    with pytest.raises(ConfigError, match=message):
        kgmsa.preprocess("demo", out=tmp_path / "store", encoder=encoder, **options)
    assert not list(tmp_path.iterdir())
