"""A generated split keeps a text together with the contexts that quote it."""

import pytest

from kgmsa.errors import DataError


def build_rows(thread_length, template="post {}"):
    """Return 60 rows, in threads in which each row's context quotes the previous row."""
    return [
        {
            "text": template.format(index),
            "context": f"hello\n{template.format(index - 1)}" if index % thread_length else "",
            "label": "ab"[index // 2 % 2],
        }
        for index in range(60)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "rows",
    [build_rows(2), build_rows(2, "a long post that has two rows, with the number {}") * 2],
    ids=["unique", "repeated"],
)
def test_quoted_text_is_in_the_split_of_the_quoting_row(read_table, rows, seed):
    records, _ = read_table(rows, split_seed=seed)
    splits = [record.split for record in records]
    assert splits[::2] == splits[1::2] and {*splits} == {"train", "valid", "test"}


def test_chain_of_quotations_is_rejected_with_remedy(read_table):
    with pytest.raises(DataError, match=r"a context quotes.*add a split column"):
        read_table(build_rows(60))


def test_context_without_quotations_does_not_change_the_split(read_table):
    plain, with_context = (
        [record.split for record in read_table([row | cells for row in build_rows(1)])[0]]
        for cells in ({}, {"context": "hello"})
    )
    assert plain == with_context
