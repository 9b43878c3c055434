"""Write math as MathML, which browsers render without a script or a download."""

import re

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

# Without a group around it, an accented letter gets its subscript below it, not beside it.
_ACCENTED = re.compile(r"\\(?:hat|tilde|bar)\{(?:[^{}]|\{[^{}]*\})*\}")


def _visit_math(writer, node):
    latex = _ACCENTED.sub(r"{\g<0>{}}", node.astext())
    writer.body.append(tex2mathml(latex, as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (_visit_math, None), (_visit_math, None))
    return {"parallel_read_safe": True}
