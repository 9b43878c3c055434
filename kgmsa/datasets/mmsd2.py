"""MMSD2.0 (Qin et al., Findings of ACL 2023): Twitter2019's tweets, cleaned and relabelled."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import field
from pathlib import Path
from typing import ClassVar

from kgmsa.datasets.raw_files import build_format_error
from kgmsa.datasets.tweet_files import MMSD2, format_tweet_id
from kgmsa.datasets.tweet_reader import TweetOptions, TweetReader
from kgmsa.datasets.tweet_vision import TweetVisionLoader
from kgmsa.errors import DataError
from kgmsa.schema import SPLITS, Record
from kgmsa.settings import settings
from kgmsa.utils.decoding import read_text

_ENTRY_FORMAT = '{"image_id": id, "text": text, "label": 0 or 1}'


@settings
class Mmsd2Options(TweetOptions):
    """The ``reader.*`` settings of MMSD2.0: those of Twitter2019, and ``attribute_mirror``.

    Args:
        attribute_mirror: Like ``mirror``, for the attribute words, which are Twitter2019's.
    """

    attribute_mirror: str | None = field(default=None, compare=False)


class Mmsd2(TweetReader):
    """Twitter2019 without its hashtag cues, relabelled (Qin et al., 2023); fetched on first use."""

    Options = Mmsd2Options
    source = MMSD2
    split_files: ClassVar[Mapping[str, str]] = {
        split: f"text_json_final/{split}.json" for split in SPLITS
    }

    def get_search_directories(self, raw: Path) -> list[Path]:
        """Return the directories to search for the split files."""
        # A clone of the authors' repository has all files under data/.
        return [raw, raw / "data"]

    def parse_split(self, path: Path, split: str) -> Iterator[Record]:
        """Yield the records of the JSON file ``path``."""
        for entry_number, entry in enumerate(_read_entries(path), start=1):
            match entry:
                case {"image_id": str() | int() as tweet_id, "text": str() as text, "label": 0 | 1}:
                    yield Record(format_tweet_id(tweet_id), text, split, int(entry["label"]))
                case _:
                    raise build_format_error(path, f"entry {entry_number}", _ENTRY_FORMAT, entry)

    def create_vision_loader(self, raw: Path) -> TweetVisionLoader:
        """Return a vision loader that also searches Twitter2019's directories."""
        options = self.options
        directories = [*self.get_search_directories(raw), *_get_twitter2019_directories(raw)]
        return TweetVisionLoader(
            options.vision, directories, options.image_folder, options.attribute_mirror
        )


def _read_entries(path: Path) -> list:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path} is not valid JSON ({error}); fix it, or delete it to download it again"
        ) from error
    if not isinstance(entries, list):
        raise build_format_error(path, "top level", f"a list of {_ENTRY_FORMAT}", entries)
    return entries


def _get_twitter2019_directories(raw: Path) -> list[Path]:
    """List candidate Twitter2019 directories: siblings of ``raw`` and of its symlink target."""
    return [
        sibling
        for path in dict.fromkeys((raw.absolute(), raw.resolve()))
        for sibling in (path.parent / "twitter2019", path.parent.parent / "twitter2019" / "raw")
    ]
