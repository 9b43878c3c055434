import pickle

import numpy as np
import pytest

from kgmsa.datasets.video import Mosei, Mosi, Sims
from kgmsa.errors import DataError

FRAMES = np.arange(1.0, 25).reshape(2, 4, 3)


def make_mmsa_split(*omitted_keys, **overrides):
    split_data = {
        "id": ["v$_$0001", "-w$_$2"],
        "raw_text": np.array(["NA", "so good"]),
        "audio": FRAMES,
        "vision": FRAMES[..., :2].astype(np.float32),
        "audio_lengths": [3, 9],
        "vision_lengths": np.array([0, 2]),
        "text_bert": np.tile(np.tri(2, 4, 1)[:, None], (1, 3, 1)),
        "regression_labels": np.array([-0.5, 1], np.float32),
    }
    return {
        key: value for key, value in (split_data | overrides).items() if key not in omitted_keys
    }


def get_lengths(records):
    return [(len(record.audio), len(record.vision)) for record in records]


def test_unaligned_frames_are_views_sliced_to_declared_lengths(write_file, read_corpus):
    records, corpus = read_corpus(write_file("a.pkl", {"valid": make_mmsa_split()}))
    assert [(record.id, record.text, record.split, record.label) for record in records] == [
        ("v$_$0001", "NA", "valid", -0.5),
        ("-w$_$2", "so good", "valid", 1),
    ]
    assert get_lengths(records) == [(3, 0), (4, 2)]
    np.testing.assert_array_equal(records[0].audio, FRAMES[0, :3])
    assert records[0].audio.base is records[1].audio.base is not None
    assert corpus.notes == ["valid: the file has truncated audio for 1 clip(s)"]


def test_token_mask_applies_only_to_aligned_frames(write_file, read_corpus):
    split_data = make_mmsa_split("audio_lengths", "vision_lengths", vision=np.ones((2, 7, 2)))
    assert get_lengths(read_corpus(write_file("a.pkl", {"train": split_data}))[0]) == [
        (2, 7),
        (3, 7),
    ]


def test_unimodal_labels_are_read_and_train_mix_is_skipped(write_file, read_corpus):
    split_data = make_mmsa_split(
        regression_labels_T=[0.0, 1], regression_labels_A=[-1, np.nan], regression_labels_V=["", ""]
    )
    records, corpus = read_corpus(
        write_file("a.pkl", {"train_mix": split_data, "train": split_data}), Sims
    )
    assert [record.unimodal_labels for record in records] == [{"text": 0, "audio": -1}, {"text": 1}]
    assert "skipped 'train_mix'" in corpus.notes[0]


def test_labels_and_modalities_may_be_absent(write_file, read_corpus):
    content = {
        "train": make_mmsa_split("vision", regression_labels=np.array([[np.nan], [2]])),
        "test": make_mmsa_split("vision", "regression_labels"),
    }
    records, _ = read_corpus(write_file("a.pkl", content))
    assert [record.label for record in records] == [None, 2, None, None]
    assert all(record.vision is None for record in records)


@pytest.mark.parametrize(("reader", "clip"), [(Mosi, "a_b$_$5"), (Mosei, "a_b$_$4")])
def test_mag_bert_and_misa_yield_equal_records(write_file, read_corpus, reader, clip):
    words, vision, audio = ["not", b"bad"], np.ones((2, 47)), np.ones((2, 74))
    label = np.array([[1.5, 0, 0, 9, 0, 0, 0]])
    mag_bert = write_file("a.pkl", {"dev": [((words, vision, audio), label, "a_b[4]")]})
    misa = write_file("my_dev.pkl", [((np.arange(2), vision, audio, words), label, "a_b[4]")])
    for path in mag_bert, misa:
        (record,), _ = read_corpus(path, reader)
        assert (record.id, record.text, record.split) == (clip, "not bad", "valid")
        assert (record.label, record.audio.shape, record.vision.shape) == (1.5, (2, 74), (2, 47))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": dict.fromkeys(["text", "audio", "labels", "id"], FRAMES)}, "MulT.*use MMSA's"),
        (make_mmsa_split("id", "raw_text"), "no raw_text or id"),
        (make_mmsa_split(), "contains one unnamed split; rename it"),
        (FRAMES, "not an MMSA, MAG-BERT or MISA pickle"),
        ({"train": []}, "contains no clips"),
        ({"train": [1]}, "malformed train split"),
        ({"test": make_mmsa_split(audio=FRAMES[:1])}, "audio has 1 rows for 2 ids"),
        ({"test": make_mmsa_split(vision=FRAMES[:, 0])}, r"vision must be \[frames, features\]"),
        ({"test": make_mmsa_split(raw_text=[1, 2])}, "must be strings"),
        ({"test": make_mmsa_split(audio_lengths=[1, np.nan])}, "malformed test split"),
    ],
)
def test_unsupported_content_is_rejected(write_file, read_corpus, content, message):
    with pytest.raises(DataError, match=rf"a\.pkl.*{message}"):
        read_corpus(write_file("a.pkl", content))


def test_real_misa_clips_match_the_label_table(real_data, read_corpus):
    clips, _ = read_corpus(real_data / "samples" / "mosi_misa_dev.pkl")
    table = {
        record.id: record.label
        for record in read_corpus(real_data / "mosi")[0]
        if record.split == "valid"
    }
    assert {clip.id: clip.label for clip in clips} == pytest.approx(table)
    assert {(clip.split, clip.audio.shape[1], clip.vision.shape[1]) for clip in clips} == {
        ("valid", 74, 47)
    }


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize("is_aligned", [False, True])
def test_padding_is_removed_at_either_end(write_file, read_corpus, location, is_aligned, seed):
    def pad(array):
        widths = (8 - len(array), 0) if location == "start" else (0, 8 - len(array))
        return np.pad(array, (widths, (0, 0)))

    rng = np.random.default_rng(seed)
    # Real frames can be all zero, as where no face was found.
    clips = [
        rng.random((length, 2)) * (rng.random((length, 1)) < 0.6)
        for length in rng.integers(0, 9, 12)
    ]
    split_data = {"id": [f"v$_${index}" for index in range(12)], "raw_text": ["fine"] * 12}
    split_data["audio"] = np.stack([pad(clip) for clip in clips])
    if is_aligned:
        split_data["text_bert"] = np.stack([pad(np.ones((len(clip), 3))).T for clip in clips])
    else:
        split_data["audio_lengths"] = np.array([len(clip) for clip in clips])
    records, _ = read_corpus(write_file("feature.pkl", {"train": split_data, "config": {}}))
    assert [record.audio.tolist() for record in records] == [clip.tolist() for clip in clips]


TABLE = "video_id,clip_id,text,label,mode\nv,2,SECOND,-1,train\nv,01,FIRST,0.333,train\n"
WORD_ID_CLIPS = [
    ((np.array([7, 8]), np.ones((2, 4)), np.ones((2, 3))), np.array([[1 / 3]]), "v[0]"),
    (([9], np.ones((1, 4)), np.ones((1, 3))), -1.0, "v[1]"),
]


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("name", ["all.pickle", "Processed/all.pickle"])
def test_word_ids_get_transcripts_from_label_table(
    tmp_path, write_file, read_corpus, name, protocol
):
    path = write_file(name, pickle.dumps({"dev": WORD_ID_CLIPS}, protocol))
    table = write_file("label.csv", TABLE)
    for raw in path, tmp_path:
        records, corpus = read_corpus(raw)
        assert [(record.text, record.split, record.audio.shape) for record in records] == [
            ("FIRST", "valid", (2, 3)),
            ("SECOND", "valid", (1, 3)),
        ]
        assert corpus.files == [path, table]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "stores word ids without a vocabulary"),
        (TABLE.replace("v,2", "v,3"), "no transcript for clip v$_$2"),
        (TABLE.replace("-1", "2"), "label 2 in the table and -1 in the pickle"),
    ],
)
def test_word_ids_require_matching_label_table(write_file, get_read_error, table, message):
    if table:
        write_file("label.csv", table)
    assert message in get_read_error(write_file("train.pkl", WORD_ID_CLIPS))


def test_mmsa_pickle_beside_label_table_is_loaded_lazily(write_file):
    write_file("label.csv", TABLE)
    corpus = Mosi().read(path := write_file("a.pkl", {"train": make_mmsa_split()}))
    write_file("a.pkl", {"test": make_mmsa_split()})
    assert corpus.files == [path] and {record.split for record in corpus.records} == {"test"}


def test_real_word_id_pickle_has_transcripts(real_data, read_corpus):
    records, _ = read_corpus(real_data / "mosi_aligned")
    assert len(records) == 2195 and all(record.text for record in records)
