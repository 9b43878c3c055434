import pytest

from kgmsa.datasets.table import Table
from kgmsa.datasets.table.reader import TableOptions


@pytest.fixture
def read_table(tmp_path):
    """Return a function that reads a table, or a file's text, as ``(records, corpus)``."""

    def read_table(table, name="table.csv", encoding="utf-8", **options):
        if isinstance(table, str):
            (tmp_path / name).write_bytes(table.encode(encoding))
            table = tmp_path / name
        corpus = Table(TableOptions(**options)).read(table)
        records = list(corpus.records)
        corpus.bad_rows.check()
        return records, corpus

    return read_table
