"""Rendering of the HTML templates."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from kgmsa.explanations.drawing import truncate_label
from kgmsa.explanations.figures import render_svg
from kgmsa.utils.notebook import render_page
from kgmsa.utils.outputs import HTML_REPORT, write_output

_ENVIRONMENT = Environment(
    loader=PackageLoader("kgmsa.explanations"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "svg": lambda figure: Markup(render_svg(figure)),
    "label": truncate_label,
    "rows": lambda table: table.to_dict("records"),
    "number": lambda value, spec: "–" if pd.isna(value) else format(value, spec).replace("-", "−"),
}
_ENVIRONMENT.tests["notna"] = pd.notna


def render_template(template: str, **values: Any) -> str:
    """Render ``template`` with ``values``, which are HTML-escaped."""
    return _ENVIRONMENT.get_template(template).render(values)


class Page(ABC):
    """A result that can be written as one self-contained HTML file, or shown in a notebook."""

    @abstractmethod
    def to_html(self) -> str:
        """Return the HTML document."""

    def save(self, path: str | Path) -> None:
        """Write :meth:`to_html` to ``path`` atomically."""
        write_output(path, self.to_html(), HTML_REPORT)

    def _repr_html_(self) -> str:
        return render_page(self.to_html(), type(self).__name__)
