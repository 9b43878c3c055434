import shutil
import subprocess
from pathlib import Path

import pytest

from kgmsa.experiments.markup import format_latex
from kgmsa.experiments.summary import load_summary

#: Regression has the most metrics, and so the widest tables.
REGRESSION_STUDY = Path(__file__).parents[2] / "benchmarks/results/mosi"


def test_minus_signs_use_math_mode_but_hyphens_do_not():
    tables = format_latex(load_summary(REGRESSION_STUDY))
    assert "& $-$0." in tables and "[$-$0." in tables and "kd-msa &" in tables


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_tables_compile_without_overfull_boxes(columns, tmp_path):
    preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}"
    body = format_latex(load_summary(REGRESSION_STUDY))
    (tmp_path / "paper.tex").write_text(
        rf"{preamble}\begin{{document}}{body}\end{{document}}", "utf-8"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout
