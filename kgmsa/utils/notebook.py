"""HTML for ``_repr_html_``: escaped, bounded in size, and without scripts or style sheets."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import pandas as pd

from kgmsa.utils.logging import format_rows

Rows = Sequence[tuple[str, object]]

_MAX_ROWS, _MAX_COLUMNS, _MAX_NOTES = 60, 20, 10
_MAX_CELL_CHARACTERS, _MAX_TEXT_CHARACTERS, _MAX_PAGE_CHARACTERS = 100, 1_000, 3_000_000
#: As in pandas, a table with more than ``_MAX_ROWS`` rows shows this many at each end.
_EDGE_ROW_COUNT = 5
_LEFT_ALIGNED_STYLE = 'style="text-align:left;vertical-align:top;overflow-wrap:anywhere"'
_NOWRAP_STYLE = 'style="text-align:{};vertical-align:top;white-space:nowrap"'


class RowSummary(ABC):
    """A result that is printed, and displayed in a notebook, as names with values."""

    @abstractmethod
    def _list_rows(self) -> Rows:
        """Return the name and the value of each row."""

    def __str__(self) -> str:
        return format_rows(self._list_rows())

    def _repr_html_(self) -> str:
        return render_rows(self._list_rows())


def render_rows(rows: Rows, title: str = "") -> str:
    """Render names and values as a table with two columns."""
    lines = [
        f"<tr><th {_NOWRAP_STYLE.format('left')}>{_escape(name, _MAX_CELL_CHARACTERS)}</th>"
        f"<td {_LEFT_ALIGNED_STYLE}>{_escape(value)}</td></tr>"
        for name, value in rows[:_MAX_ROWS]
    ]
    omitted = [f"{len(rows) - _MAX_ROWS:,} more rows"] if len(rows) > _MAX_ROWS else []
    return _wrap_in_container(
        f"{_render_title(title)}<table>{''.join(lines)}</table>{_render_notes(omitted)}"
    )


def render_table(table: pd.DataFrame, notes: Sequence[str] = (), title: str = "") -> str:
    """Render a data frame without its index, followed by ``notes``."""
    visible = table.iloc[:, :_MAX_COLUMNS]
    styles = [
        _NOWRAP_STYLE.format("right" if pd.api.types.is_numeric_dtype(dtype) else "left")
        for dtype in visible.dtypes
    ]

    def render_row(tag: str, cells: Iterable[object]) -> str:
        elements = (
            f"<{tag} {style}>{_escape(_format_cell(cell), _MAX_CELL_CHARACTERS)}</{tag}>"
            for style, cell in zip(styles, cells, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    is_long = len(table) > _MAX_ROWS
    if is_long:
        visible = visible.iloc[list(range(_EDGE_ROW_COUNT)) + list(range(-_EDGE_ROW_COUNT, 0))]
    lines = [render_row("td", cells) for cells in visible.itertuples(index=False, name=None)]
    if is_long:
        lines.insert(_EDGE_ROW_COUNT, render_row("td", "…" * len(styles)))
    if visible.shape != table.shape:
        notes = ["{:,} rows × {:,} columns".format(*table.shape), *notes]
    header = render_row("th", visible.columns)
    return _wrap_in_container(
        f"{_render_title(title)}<table><thead>{header}</thead><tbody>{''.join(lines)}</tbody></table>"
        + _render_notes(notes)
    )


def render_page(document: str, title: str) -> str:
    """Embed an HTML document in a sandboxed frame, which confines its style sheet."""
    if len(document) > _MAX_PAGE_CHARACTERS:
        return render_rows([(title, "too large to display; write it to a file with save(path)")])
    return (
        f'<iframe sandbox title="{html.escape(title)}" srcdoc="{html.escape(document)}" '
        'style="width:100%;max-width:944px;height:720px;border:1px solid #8884;resize:vertical">'
        "</iframe>"
    )


def _render_title(title: str) -> str:
    return f"<p><b>{_escape(title)}</b></p>" if title else ""


def _render_notes(notes: Sequence[str]) -> str:
    lines = [_escape(note) for note in notes[:_MAX_NOTES]]
    if len(notes) > _MAX_NOTES:
        lines.append(f"{len(notes) - _MAX_NOTES:,} more notes")
    return f'<p style="opacity:0.75">{"<br>".join(lines)}</p>' if lines else ""


def _format_cell(cell: object) -> object:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    if pd.api.types.is_float(cell):
        return format(cell, ".2e" if 0 < abs(cell) < 1e-3 else ".4f")  # type: ignore[arg-type]
    return cell


def _escape(value: object, max_length: int = _MAX_TEXT_CHARACTERS) -> str:
    text = str(value)
    text = text if len(text) <= max_length else f"{text[:max_length]}…"
    # A path that is not valid UTF-8 has lone surrogates, which a notebook cannot store.
    text = text.encode(errors="replace").decode()
    # No math renderer pairs delimiters across elements, even if it ignores the CSS classes.
    return html.escape(text).replace("$", "<span>$</span>")


def _wrap_in_container(content: str) -> str:
    # These classes disable MathJax 2 and 3.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{content}</div>'
