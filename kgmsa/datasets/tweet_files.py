"""The URLs, checksums and row parsers of the two sarcasm corpora."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kgmsa.datasets.download import DownloadSource, FileChecksum
from kgmsa.datasets.raw_files import build_format_error, read_numbered_lines

ATTRIBUTE_FILE = "extract/extract_all"

TWITTER2019 = DownloadSource(
    "https://raw.githubusercontent.com/headacheboy/data-of-multimodal-sarcasm-detection"
    "/f42b16510208624d91fa545ca9bb64c6335f971e",
    {
        "text/train.txt": FileChecksum(
            3_355_209, "4621567e231fe453686be4a0a030265e8f0a999e0e1b8c6b0a9fe8ee84e24f57"
        ),
        "text/valid2.txt": FileChecksum(
            275_205, "ce3136f550cb6293e4455db07fa6f9e4d3cf29e9e17a1e5c3c2759241e842c76"
        ),
        "text/test2.txt": FileChecksum(
            277_881, "3908a8c3c170921e6fc81bef9b404965091364792aa4b2c54b486e4b74893f56"
        ),
        ATTRIBUTE_FILE: FileChecksum(
            2_616_730, "9cb5e4d5bb1e206b34c025417d2c3b57420a510f9b14bc0f5125293616b42830"
        ),
    },
)

MMSD2 = DownloadSource(
    "https://raw.githubusercontent.com/JoeYing1019/MMSD2.0"
    "/1627811f7a1e0acedce5b9df8b58919d86dd638e/data",
    {
        "text_json_final/train.json": FileChecksum(
            2_442_324, "5e392d6e22c5cc62ac3c00dbab6d63825b676c0b5e5bf2980b3a2b80c365c3ba"
        ),
        "text_json_final/valid.json": FileChecksum(
            298_901, "2029f3a9975959344f294292f2417a3b7e8d705eabd2e9f006f53ba343eb141a"
        ),
        "text_json_final/test.json": FileChecksum(
            297_800, "4c0a16e064c7e3970e0620d8590c709c1fac11be17cfb7bf8a381bfcddda09ea"
        ),
    },
)


def read_literal_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each line of a file of Python literals."""
    for line_number, line in read_numbered_lines(path):
        try:
            row = ast.literal_eval(line)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
            raise build_format_error(path, f"line {line_number}", "a Python list", line) from error
        yield f"line {line_number}", row


def read_attributes(path: Path) -> dict[str, tuple[str, ...]]:
    """Return the words that describe each tweet's image, by tweet id."""
    attributes = {}
    for location, row in read_literal_rows(path):
        match row:
            case [str() | int() as tweet_id, *words] if all(
                isinstance(word, str) for word in words
            ):
                attributes[format_tweet_id(tweet_id)] = tuple(
                    word.strip().lower() for word in words
                )
            case _:
                raise build_format_error(path, location, "[id, word, word, ...]", row)
    return attributes


def format_tweet_id(tweet_id: str | int) -> str:
    """Convert an id to a string. Callers reject floats, which lose a tweet id's precision."""
    return str(tweet_id).strip()
