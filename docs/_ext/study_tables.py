"""Directives that build a section from committed result files, if there are any."""

from pathlib import Path
from typing import ClassVar

from docutils.parsers.rst import directives
from sphinx.util.docutils import SphinxDirective

from kgmsa.experiments.markup import (
    format_markdown_commands,
    format_markdown_overview,
    format_markdown_table,
)
from kgmsa.experiments.summary import SUMMARY_FILENAME, load_summary
from kgmsa.experiments.tables import (
    TextTable,
    build_cost_table,
    build_overview_table,
    get_model_setup,
)
from kgmsa.experiments.tuning import Tuning
from kgmsa.experiments.workspace import TRIALS_FILENAME

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"


class Study(SphinxDirective):
    """Renders one study from its directory name, a ``title`` and optional introductory text."""

    required_arguments = 1
    option_spec: ClassVar = {"title": directives.unchanged_required}
    has_content = True

    def run(self):
        directory = Path(self.config.study_results) / self.arguments[0]
        self.env.note_dependency(directory / SUMMARY_FILENAME)
        if not (directory / SUMMARY_FILENAME).exists():
            return []
        summary = load_summary(directory)
        preprocess = (directory / "store.sh").read_text("utf-8").strip()
        tables = [
            format_markdown_overview(summary),
            format_markdown_table(build_cost_table(summary)),
        ]
        return self.build_section(tables, [preprocess, *summary.commands])

    def build_section(self, tables, commands):
        title = f"## Study: {self.options['title']}"
        blocks = [title, "\n".join(self.content), *tables, format_markdown_commands(commands)]
        return self.parse_text_to_nodes("\n\n".join(blocks), allow_section_headings=True)


class Searches(Study):
    """Renders one row for each hyperparameter search directory; the metric must be accuracy."""

    final_argument_whitespace = True

    def run(self):
        directories = [Path(self.config.study_results) / name for name in self.arguments[0].split()]
        for directory in directories:
            self.env.note_dependency(directory / TRIALS_FILENAME)
        if not (
            directories := [
                directory for directory in directories if (directory / TRIALS_FILENAME).exists()
            ]
        ):
            return []
        rows = [["Search", "Trials", "Untuned", "Best", "The best trial's changes"]]
        for search in map(Tuning.load, directories):
            scores = (f"{100 * x:.1f}" for x in (search.table["valid_accuracy"][0], search.score))
            changes = ", ".join(f"{key}={value:.3g}" for key, value in search.settings.items())
            rows.append([search.tuned, str(len(search.table)), *scores, changes or "none"])
        commands = [(directory / "tune.sh").read_text("utf-8").strip() for directory in directories]
        return self.build_section([format_markdown_table(TextTable("", rows))], commands)


class Overview(Searches):
    """Renders each model's primary test metric, with one row for each study directory."""

    def run(self):
        rows = []
        for name in self.arguments[0].split():
            directory = Path(self.config.study_results) / name
            self.env.note_dependency(directory / SUMMARY_FILENAME)
            if (directory / SUMMARY_FILENAME).exists():
                summary = load_summary(directory)
                metric = summary.metrics[0]
                header, *cells = build_overview_table(summary).rows
                scores = [row[header.index(metric)] for row in cells]
                rows.append(
                    {"Data": summary.dataset, "Metric": metric}
                    | {
                        model.name: score
                        for model, score in zip(summary.models, scores, strict=False)
                    }
                    | get_model_setup(summary.models[-1])
                )
        if not rows:
            return []
        table = TextTable("", [list(rows[0]), *(list(row.values()) for row in rows)])
        return self.parse_text_to_nodes(format_markdown_table(table))


def setup(app):
    app.add_config_value("study_results", str(RESULTS), "env")
    app.add_directive("study", Study)
    app.add_directive("searches", Searches)
    app.add_directive("overview", Overview)
    return {"parallel_read_safe": True}
