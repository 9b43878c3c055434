from collections import Counter

import numpy as np
import pytest

from kgmsa.datasets.mustardpp import TABLE_FILE, MustardOptions, MustardPlusPlus
from kgmsa.errors import DataError

SCENES = [f"1_{index}" for index in range(20)]


@pytest.fixture
def raw_directory(tmp_path):
    lines = ["SCENE,KEY,SENTENCE,SPEAKER,Sarcasm"]
    for index, scene in enumerate(SCENES):
        key = f"{scene}_u" if index else "Disgust"
        lines += [
            f"{scene},{scene}_c_10,last,PERSON,",
            f'{scene},{scene}_c_2,"two\nlines",PERSON,',
            f"{scene},{key},text {index},S{index // 2},{index % 2}",
        ]
    (tmp_path / TABLE_FILE).write_text("\n".join(lines))
    return tmp_path


def read_records(raw_directory, **options):
    return list(MustardPlusPlus(MustardOptions(**options)).read(raw_directory).records)


@pytest.mark.parametrize("seed", range(3))
def test_utterances_have_context_and_speakers_stay_in_one_split(raw_directory, seed):
    records = read_records(raw_directory, split_seed=seed)
    assert [record.id for record in records] == SCENES
    assert (records[3].context, records[3].group, records[3].label) == ("two lines\nlast", "S1", 1)
    assert len({(record.group, record.split) for record in records}) == 10
    assert Counter(record.split for record in records) == {"train": 16, "valid": 2, "test": 2}


def test_context_turns_limits_the_context(raw_directory):
    assert [read_records(raw_directory, context_turns=count)[0].context for count in (0, 1)] == [
        "",
        "last",
    ]


def test_features_are_joined_by_id_and_clips_by_name(raw_directory):
    np.savez(raw_directory / "features.npz", id=SCENES[::-1], audio=np.arange(40.0).reshape(20, 2))
    assert read_records(raw_directory)[0].audio.tolist() == [[38, 39]]
    directory = raw_directory / "all_videos" / "final_utterance_videos"
    directory.mkdir(parents=True)
    for name in "1_0_u.mp4", "1_1_c.mp4":
        (directory / name).touch()
    expected = [directory / "1_0_u.mp4", None]
    assert [record.video for record in read_records(directory)[:2]] == expected
    (raw_directory / "features.npz").unlink()
    assert [record.video for record in read_records(raw_directory)[:2]] == expected


def test_invalid_files_are_reported(raw_directory):
    np.savez(raw_directory / "features.npz", id=SCENES[1:], audio=np.ones((19, 2)))
    with pytest.raises(DataError, match="no features for the SCENE 1_0"):
        read_records(raw_directory)
    (raw_directory / "features.npz").write_text("truncated")
    with pytest.raises(DataError, match="cannot read"):
        read_records(raw_directory)
    (raw_directory / TABLE_FILE).write_text("SCENE,KEY,SENTENCE,SPEAKER,Sarcasm\n1,1_u,hi,A,2")
    with pytest.raises(DataError, match="line 2: expected 0 or 1"):
        read_records(raw_directory)
    with pytest.raises(DataError, match="download"):
        read_records(raw_directory / "missing")


def test_real_corpus(real_data):
    records = read_records(real_data / "mustardpp")
    assert Counter(record.label for record in records) == {0: 601, 1: 601}
    assert Counter(record.split for record in records) == {"train": 956, "valid": 127, "test": 119}
    assert len({(r.group, r.split) for r in records}) == len({r.group for r in records})
    assert {(r.audio.shape, r.vision.shape) for r in records} == {((1, 291), (1, 2048))}
