"""MUStARD++ (Ray et al., LREC 2022): sitcom utterances with their dialogue context."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from pydantic import Field

from kgmsa.datasets.raw_files import build_format_error, format_list, index_files_by_stem
from kgmsa.datasets.reader import Reader
from kgmsa.datasets.table.dialogues import join_turns
from kgmsa.datasets.table.row_keys import RowKeys
from kgmsa.datasets.table.split_checks import describe_overlaps, describe_sizes
from kgmsa.datasets.table.splits import generate_splits
from kgmsa.datasets.tweet_reader import SARCASM
from kgmsa.errors import DataError
from kgmsa.schema import AUDIO, SPLITS, VISION, Corpus, Record
from kgmsa.settings import Seed, settings
from kgmsa.utils.tables import open_table, parse_number

TABLE_FILE, FEATURE_FILE = "mustard++_text.csv", "features.npz"
_COLUMNS = "scene", "key", "sentence", "speaker", "sarcasm"
_CONTEXT_KEY = re.compile(r".*_c_(\d+)", re.IGNORECASE)
_DOWNLOAD_HINT = f"download {TABLE_FILE} from https://github.com/cfiltnlp/MUStARD_Plus_Plus"


@settings
class MustardOptions:
    """The ``reader.*`` settings of MUStARD++.

    Args:
        split_seed: The seed of the speaker-independent split.
        context_turns: The maximum number of previous turns in the context. No scene has 20.
    """

    split_seed: Seed = 0
    context_turns: Annotated[int, Field(ge=0)] = 20


class MustardPlusPlus(Reader):
    """Sarcasm in sitcom clips, with dialogue context (Ray et al., 2022); download it yourself."""

    Options = MustardOptions
    defaults: ClassVar[Mapping[str, Any]] = {"encoder": "google-bert/bert-base-uncased"}

    def read(self, raw: Path) -> Corpus:
        """Read the corpus from ``raw``: its directory, table, feature file or clip directory."""
        table_path = _find_table(raw)
        records = _read_utterances(table_path, self.options.context_turns)
        notes: list[str] = []
        feature_path = raw / FEATURE_FILE if raw.is_dir() else raw
        if feature_path.suffix.lower() == ".npz" and feature_path.is_file():
            records, files = _attach_features(records, feature_path, notes), [feature_path]
        else:
            records = _attach_clips(records, raw, notes)
            files = [path for record in records for path in record.files.values()]
        records = _assign_splits(records, self.options.split_seed, notes)
        return Corpus(SARCASM, records, [table_path, *files], notes)


def _find_table(raw: Path) -> Path:
    if raw.is_file() and raw.suffix.lower() != ".npz":
        return raw
    # The clips are in all_videos/final_utterance_videos, up to two levels below the table.
    directories = [raw, *raw.resolve().parents[:2]] if raw.exists() else []
    for directory in directories:
        if (directory / TABLE_FILE).is_file():
            return directory / TABLE_FILE
    raise DataError(f"found no {TABLE_FILE} in or above {raw}; {_DOWNLOAD_HINT}")


def _read_utterances(path: Path, turn_count: int) -> list[Record]:
    raw_table = open_table(path, _COLUMNS)
    if missing := [column.upper() for column in _COLUMNS if column not in raw_table.header]:
        raise DataError(f"{path} has no column {', '.join(missing)}; {_DOWNLOAD_HINT}")
    table = raw_table.to_frame(_COLUMNS)[list(_COLUMNS)].fillna("").map(str.strip)
    turns: dict[str, list[tuple[int, str]]] = defaultdict(list)
    records: dict[str, Record] = {}
    for row_number, scene, key, text, speaker, label in table.itertuples():
        location = f"{raw_table.unit} {row_number}"
        # Every non-context row is an utterance; one has KEY "Disgust" instead of <SCENE>_u.
        if match := _CONTEXT_KEY.fullmatch(key):
            turns[scene].append((int(match[1]), text))
        elif parse_number(label) not in (0, 1):
            raise build_format_error(path, location, "0 or 1 as Sarcasm", label)
        elif not scene or scene in records:
            raise build_format_error(path, location, "a SCENE with one utterance", scene)
        else:
            text = " ".join(text.split())
            records[scene] = Record(scene, text, label=parse_number(label), group=speaker.upper())
    if not records:
        raise DataError(f"{path} has no labelled utterance; {_DOWNLOAD_HINT}")
    for scene, record in records.items():
        texts = [text for _, text in sorted(turns[scene], key=lambda turn: turn[0])]
        records[scene] = replace(record, context=join_turns(texts, turn_count))
    return list(records.values())


def _attach_features(records: list[Record], path: Path, notes: list[str]) -> list[Record]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            indices = {scene: index for index, scene in enumerate(archive["id"].astype(str))}
            arrays = {name: archive[name] for name in (AUDIO, VISION) if name in archive}
    except (OSError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise DataError(
            f"cannot read the arrays id, audio and vision of {path}: {error}"
        ) from error
    shapes = {name: array.shape for name, array in arrays.items()}
    if not shapes or any(shape[:1] != (len(indices),) for shape in shapes.values()):
        raise DataError(
            f"{path} must have audio or vision with a row for each of its {len(indices):,} "
            f"different ids, got the shapes {shapes}"
        )
    if missing_ids := [record.id for record in records if record.id not in indices]:
        raise DataError(f"{path} has no features for the SCENE {format_list(missing_ids)}")
    notes.append(f"{' and '.join(arrays)}: precomputed features from {path.name}")

    def get_frames(scene: str) -> dict[str, Any]:
        return {name: np.atleast_2d(array[indices[scene]]) for name, array in arrays.items()}

    return [replace(record, **get_frames(record.id)) for record in records]


def _attach_clips(records: list[Record], raw: Path, notes: list[str]) -> list[Record]:
    directories = [raw, *sorted(filter(Path.is_dir, raw.iterdir()))] if raw.is_dir() else []
    clips = index_files_by_stem(directories, [".mp4"])
    records = [replace(record, video=clips.get(f"{record.id}_u".lower())) for record in records]
    missing_ids = [record.id for record in records if record.video is None]
    if len(missing_ids) == len(records):
        notes.append(f"{raw} has no {FEATURE_FILE} or <SCENE>_u.mp4: the corpus is text only")
    elif missing_ids:
        notes.append(
            f"{len(missing_ids):,} utterance(s) kept without their missing clip: "
            f"{format_list(missing_ids)}"
        )
    return records


def _assign_splits(records: list[Record], seed: int, notes: list[str]) -> list[Record]:
    table = pd.DataFrame(
        [(record.id, record.text, record.group) for record in records],
        columns=["id", "text", "group"],
    )
    keys, labels = RowKeys.from_table(table), np.array([record.label for record in records], int)
    splits, _ = generate_splits(table["id"], keys, labels, labels, len(SPLITS), seed)
    notes.append(
        f"there is no official split; split by speaker into {describe_sizes(splits, SPLITS)} "
        f"with reader.split_seed={seed}"
    )
    notes += describe_overlaps(keys, pd.Series(splits), "speaker")
    return [
        replace(record, split=split) for record, split in zip(records, splits.tolist(), strict=True)
    ]
