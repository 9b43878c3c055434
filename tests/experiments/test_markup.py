import random
import string
from itertools import chain

from markdown_it import MarkdownIt

from kgmsa.experiments.markup import format_markdown_table
from kgmsa.experiments.tables import TextTable


def parse_cells(markdown):
    tokens = MarkdownIt().enable("table").parse(markdown)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} <= {"text"}
    return ["".join(child.content for child in children) for children in cells]


def test_numeric_cells_are_not_reformatted():
    rows = [["a", "b", "c"], ["007", "1.50", "+0.10"], ["1e3", "", "nan"]]
    assert parse_cells(format_markdown_table(TextTable("", rows))) == list(chain(*rows))


def test_random_cells_render_as_their_text():
    generator, alphabet = random.Random(0), string.punctuation + "ab1好"
    for _ in range(50):
        cells = ["".join(generator.choices(alphabet, k=8)) for _ in range(6)]
        markdown = format_markdown_table(TextTable("", [cells[:2], cells[2:4], cells[4:]]))
        assert parse_cells(markdown) == cells
