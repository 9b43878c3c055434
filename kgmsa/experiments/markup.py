"""Format a study's summary as plain text, Markdown or LaTeX, escaping special characters."""

import re
from collections.abc import Mapping

import pandas as pd

from kgmsa.experiments.summary import Summary
from kgmsa.experiments.tables import (
    TextTable,
    build_detail_tables,
    build_overview_table,
    describe_findings,
    describe_method,
    describe_setup,
)
from kgmsa.utils.notebook import render_table

# An underscore inside a word is literal, and a bracket starts no link without "](".
_MARKDOWN_SPECIAL_PATTERN = re.compile(
    r"[\\`*<>|$&{}~#]|(?<![^\W_])_|_(?![^\W_])|\[(?![+-]\d)|(?<=\])[(:]"
)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)
_MINUS_PATTERN = re.compile(r"(?<![^ \[])-(?=\d)")


def format_plain_text(summary: Summary) -> str:
    """Return the overview in aligned columns."""
    rows = build_overview_table(summary).rows
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [describe_setup(summary), "", *lines, "", *describe_findings(summary)]
    ).rstrip()


def format_html(summary: Summary, failures: Mapping[str, str]) -> str:
    """Return the overview for a notebook, with the error message of each failed run."""
    header, *rows = build_overview_table(summary).rows
    notes = [*describe_findings(summary), *(f"{run}: {error}" for run, error in failures.items())]
    return render_table(pd.DataFrame(rows, columns=header), notes, describe_setup(summary))


def format_markdown(summary: Summary) -> str:
    """Return a Markdown document with all tables and the commands that reproduce them."""
    blocks = [
        f"# Study on {_escape_markdown(summary.dataset)}",
        format_markdown_overview(summary),
        describe_method(summary),
    ]
    blocks.append(format_markdown_commands(summary.commands))
    for table in build_detail_tables(summary):
        blocks += [f"## {_escape_markdown(table.title)}", format_markdown_table(table)]
    return "\n\n".join(blocks) + "\n"


def format_markdown_overview(summary: Summary) -> str:
    """Return the overview table with its setup caption and findings."""
    bullet_list = "\n".join(
        f"- {_escape_markdown(sentence)}" for sentence in describe_findings(summary)
    )
    return "\n\n".join(
        [
            _escape_markdown(describe_setup(summary)),
            format_markdown_table(build_overview_table(summary)),
            bullet_list,
        ]
    )


def format_markdown_table(table: TextTable) -> str:
    """Return a pipe table."""
    # Without disable_numparse, tabulate would reformat cells such as "007" and "+0.10".
    return table.to_frame(_escape_markdown).to_markdown(index=False, disable_numparse=True)


def format_markdown_commands(commands: list[str]) -> str:
    """Return a code block whose fence is longer than any in the commands."""
    script = "\n".join(commands)
    fence = "`" + max(["``", *re.findall("`+", script)], key=len)
    return f"{fence}sh\n{script}\n{fence}"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", " ".join(text.split()))


def format_latex(summary: Summary) -> str:
    """Return one LaTeX float per table, scaled down if it exceeds the line width."""
    comments = [r"Needs \usepackage{booktabs,graphicx}.", *"\n".join(summary.commands).splitlines()]
    setup_caption = describe_setup(summary)
    tables = [
        _format_latex_table(
            build_overview_table(summary),
            " ".join([setup_caption, describe_method(summary), *describe_findings(summary)]),
        )
    ]
    tables += [_format_latex_table(table, setup_caption) for table in build_detail_tables(summary)]
    return "\n\n".join(["\n".join(f"% {line}" for line in comments), *tables]) + "\n"


def _format_latex_table(table: TextTable, caption: str) -> str:
    # Styler's own escaping omits "<", ">" and "|", which LaTeX prints as other glyphs.
    cells = table.to_frame(_escape_latex)
    column_format = "l" + "c" * (len(cells.columns) - 1)
    tabular = cells.style.hide().to_latex(column_format=column_format, hrules=True)
    lines = [
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{_escape_latex(f'{table.title}. {caption}')}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        tabular.rstrip() + "}",
        r"\end{table*}",
    ]
    return "\n".join(lines)


def _escape_latex(text: str) -> str:
    return _MINUS_PATTERN.sub("$-$", " ".join(text.split()).translate(_LATEX_ESCAPES))
