"""Helpers shared by the HTML reports of ``explain`` and ``evaluate``."""

from kgmsa.pipeline.summaries import RunSummary
from kgmsa.runs.run import Run


def get_run_metadata(run: Run) -> dict[str, str]:
    """Return the fields that identify ``run`` in a report header."""
    summary = RunSummary.of(run)
    return {"run": f"{run.path}, trained on {summary.dataset}", "model": summary.describe()}
