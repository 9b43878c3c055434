"""Sphinx settings. Neither the build nor the pages that it writes use the network."""

import sys
from pathlib import Path

import kgmsa

sys.path.append(str(Path(__file__).parent / "_ext"))

from from_code import substitutions

project = "kgmsa"
release = kgmsa.__version__

extensions = [
    "mathml",
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "study_tables",
]
exclude_patterns = ["_build"]

myst_enable_extensions = ["deflist", "dollarmath", "substitution"]
myst_heading_anchors = 3
myst_substitutions = substitutions()

autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_custom_sections = ["Shapes"]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"kgmsa {release}"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_show_copyright = False
