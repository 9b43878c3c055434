from itertools import compress, product
from pathlib import Path

import pytest

from kgmsa.features.source_types import PRECOMPUTED, SOURCE_TYPES, SPEECH
from kgmsa.features.sources import FeatureConfig
from kgmsa.schema import FACES, FILE_FIELDS, IMAGES, SOUND, VIDEO, Record
from kgmsa.settings import parse_settings

#: Each modality's file fields and source types, in order of precedence.
PRECEDENCE = {
    "text": {"sound": SPEECH, "video": SPEECH},
    "audio": {"audio_features": PRECOMPUTED, "sound": SOUND, "video": SOUND},
    "vision": {"vision_features": FACES, "image": IMAGES, "video": VIDEO},
}


def test_every_file_field_has_source_types():
    assert set(SOURCE_TYPES) == set(FILE_FIELDS)


@pytest.mark.parametrize("video_modalities", [["audio"], ["vision"], ["audio", "vision"]])
def test_first_applicable_file_provides_each_modality(video_modalities):
    settings = {"video": {"modalities": video_modalities}, "transcripts": {"model": "whisper"}}
    config = parse_settings(FeatureConfig, settings)
    for mask in product([False, True], repeat=len(FILE_FIELDS)):
        files = {name: Path(f"{name}.CSV") for name in compress(FILE_FIELDS, mask)}
        expected = {}
        for modality, source_types in PRECEDENCE.items():
            for name in filter(files.get, source_types):
                if name != "video" or modality in ["text", *video_modalities]:
                    expected.setdefault(modality, (source_types[name], files[name]))
        assert config.get_source_files(Record("1", "", **files)) == expected
