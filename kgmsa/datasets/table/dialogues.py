"""Build each turn's context from the previous turns of its dialogue."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kgmsa.datasets.grouped_split import group_duplicates
from kgmsa.datasets.raw_files import format_list
from kgmsa.datasets.table.columns import DIALOGUE, SPEAKER_COLUMN_NAMES, TURN
from kgmsa.datasets.table.rows import TableRows
from kgmsa.errors import ConfigError
from kgmsa.schema import CONTEXT, GROUP, MAX_CHARACTERS, SPLIT_NAMES, TARGET, TEXT
from kgmsa.utils.tables import parse_number

DEFAULT_CONTEXT_TURNS = 5


def get_context_turns(reader_options: Mapping[str, Any]) -> int:
    """Return the number of previous turns that a store's reader put in each context."""
    turn_count = reader_options.get("context_turns")
    return turn_count if isinstance(turn_count, int) else DEFAULT_CONTEXT_TURNS


def get_context_columns(segments: Collection[str]) -> list[str]:
    """Return the table columns that provide a run's text ``segments``."""
    columns_by_field = {CONTEXT: (CONTEXT, DIALOGUE, TURN, "split"), TARGET: (TARGET,)}
    return [column for name in segments for column in columns_by_field.get(name, ())]


def join_turns(turns: list[str], turn_count: int) -> str:
    """Return the last ``turn_count`` of ``turns``, one per line."""
    lines = (" ".join(turn.split()) for turn in turns[max(len(turns) - turn_count, 0) :])
    return "\n".join(filter(None, lines))[-MAX_CHARACTERS:]


def add_dialogue_context(rows: TableRows, turn_count: int | None) -> None:
    """Fill empty ``context`` cells with up to ``turn_count`` previous turns.

    Each ``dialogue`` cell is prefixed with its split, so a dialogue never spans splits.
    """
    if not _select_dialogue_columns(rows):
        return
    turn_count = DEFAULT_CONTEXT_TURNS if turn_count is None else turn_count
    _qualify_dialogues(rows)
    table = rows.table[rows.table[DIALOGUE] != ""]
    turn_cells = table[TURN] if TURN in table else map(str, table.index)
    texts_by_dialogue: dict[str, dict[float, str]] = defaultdict(dict)
    turn_keys, errors = {}, {}
    for row, dialogue, cell, text in zip(
        table.index, table[DIALOGUE], turn_cells, table.get(TEXT, [""] * len(table)), strict=True
    ):
        if np.isnan(turn := parse_number(cell)):
            errors[row] = f"the turn must be a number, not {cell[:40]!r}"
        # A turn may have several rows, such as one for each target.
        elif texts_by_dialogue[dialogue].setdefault(turn, text) != text:
            errors[row] = f"the dialogue {dialogue[:40]!r} has conflicting texts for turn {cell}"
        else:
            turn_keys[row] = dialogue, turn
    rows.drop_invalid_rows(errors)
    if not turn_count:
        return
    contexts = {}
    for dialogue, texts in texts_by_dialogue.items():
        previous_texts: list[str] = []
        for turn in sorted(texts):
            contexts[dialogue, turn] = join_turns(previous_texts, turn_count)
            previous_texts.append(texts[turn])
    cells = rows.table.get(CONTEXT, dict.fromkeys(rows.table.index, ""))
    rows.set_column(
        CONTEXT,
        [
            cell or (contexts[turn_keys[row]] if row in turn_keys else "")
            for row, cell in cells.items()
        ],
    )
    rows.notes.append(
        f"context: up to {turn_count} previous turn(s), in {len(texts_by_dialogue):,} "
        f"dialogue(s) by the column {rows.column_names[DIALOGUE]!r}"
    )


def drop_context_only_turns(rows: TableRows) -> None:
    """Remove unlabelled turns, except those of a test dialogue in which no turn has a label."""
    table = rows.table
    is_labeled = table["label"] != ""
    in_unlabeled_dialogue = ~table[DIALOGUE].isin({*table[DIALOGUE][is_labeled]})
    is_sample = (table["split"] == "test") & in_unlabeled_dialogue
    is_context_only = (table[DIALOGUE] != "") & ~is_labeled & ~is_sample
    if is_context_only.any():
        rows.table = table[~is_context_only].copy()
        rows.notes.append(f"{is_context_only.sum():,} unlabelled turn(s) are context only")
    if unused := table[DIALOGUE][is_context_only & in_unlabeled_dialogue].unique().tolist():
        rows.notes.append(
            f"{len(unused):,} dialogue(s) have no label and are not used: "
            f"{format_list([repr(dialogue[:40]) for dialogue in unused])}"
        )


def group_by_dialogue(rows: TableRows) -> None:
    """Merge the groups that share a dialogue, so that no split or fold divides one."""
    # Speakers link nearly all dialogues into one group.
    if GROUP not in rows.mapped_columns and rows.column_names.get(GROUP) in SPEAKER_COLUMN_NAMES:
        rows.ignore_column(GROUP)
    rows.column_names.setdefault(GROUP, rows.column_names[DIALOGUE])
    groups = map(str.casefold, rows.table.get(GROUP, [""] * len(rows)))
    keys = {
        row_id: [key for key in enumerate(cells) if key[1]]
        for row_id, *cells in zip(rows.table["id"], groups, rows.table[DIALOGUE], strict=True)
    }
    names: dict[str, str] = {}
    for ids in group_duplicates(keys):
        _, name = min((key for row_id in ids for key in keys[row_id]), default=(0, ""))
        names |= dict.fromkeys(ids, name)
    rows.set_column(GROUP, [names[row_id] for row_id in keys])


def _select_dialogue_columns(rows: TableRows) -> bool:
    """Return whether the table has dialogues; otherwise ignore its dialogue and turn columns."""
    if TURN in rows.mapped_columns and TURN in rows.table and DIALOGUE not in rows.table:
        raise ConfigError(
            f"the turn column {rows.column_names[TURN]!r} requires a dialogue column; "
            "select it with --column dialogue=NAME"
        )
    # Without numbered turns, a column named dialogue may contain anything, such as a transcript.
    has_turns = any(not np.isnan(parse_number(cell)) for cell in rows.table.get(TURN, ()))
    if rows.has_values(DIALOGUE) and (has_turns or rows.mapped_columns & {DIALOGUE, TURN}):
        return True
    rows.ignore_column(DIALOGUE)
    rows.ignore_column(TURN)
    return False


def _qualify_dialogues(rows: TableRows) -> None:
    """Prefix dialogue ids with their split. A turn without a split takes its dialogue's."""
    if not rows.has_values("split"):
        return
    cells = [
        (dialogue, SPLIT_NAMES.get(cell.lower(), cell))
        for dialogue, cell in zip(rows.table[DIALOGUE], rows.table["split"], strict=True)
    ]
    splits_by_dialogue = defaultdict(set)
    for dialogue, split in filter(all, cells):
        splits_by_dialogue[dialogue].add(split)
    unique_splits = {
        dialogue: splits.pop()
        for dialogue, splits in splits_by_dialogue.items()
        if len(splits) == 1
    }
    cells = [(dialogue, split or unique_splits.get(dialogue, "")) for dialogue, split in cells]
    rows.set_column("split", [split for _, split in cells])
    rows.set_column(DIALOGUE, [dialogue and f"{split}/{dialogue}" for dialogue, split in cells])
