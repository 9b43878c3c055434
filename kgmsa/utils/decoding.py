"""Read input files, and detect their text encoding."""

import codecs
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from charset_normalizer import from_bytes

from kgmsa.errors import ConfigError, DataError

#: Further candidates, such as cp949 or mac_roman, cause misdetections of English and Chinese text.
_CANDIDATES = "utf_16", "utf_32", "gb18030", "cp1252", "cp932"
#: Without any ASCII lines, a single cp1252 apostrophe is often detected as a Chinese character.
_ASCII_CONTEXT_BYTES = 128
_BYTE_ORDER_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_NON_ASCII = re.compile(r"[^\x00-\x7f]")


def read_bytes(path: Path) -> bytes:
    """Read a file; raise ``DataError`` if that fails."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def read_text(
    path: Path,
    notes: list[str] | None = None,
    encoding: str | None = None,
    *,
    candidates: Sequence[str] = _CANDIDATES,
    max_chaos: float = 0.2,
) -> str:
    """Read a text file, without its byte order mark.

    Args:
        path: The file.
        notes: Receives the name of a detected encoding that is not Unicode, with an excerpt.
        encoding: A Python codec name, which disables detection.
        candidates: The encodings to detect if the file is not UTF-8.
        max_chaos: charset-normalizer's ``threshold``, above which a decoding is rejected.
    """
    content = read_bytes(path)
    if encoding is not None:
        return _decode_strictly(content, encoding, path)
    # Try UTF-8 first: charset-normalizer ranks it below other encodings if there are many emoji.
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    sample = content if content.startswith(_BYTE_ORDER_MARKS) else _truncate_ascii_lines(content)
    match = from_bytes(
        sample, cp_isolation=[*candidates], steps=1, chunk_size=len(sample), threshold=max_chaos
    ).best()
    if match is None:
        raise DataError(
            f"{path} is not text in utf_8, {', '.join(candidates)}; convert it to UTF-8 or, "
            "for a table of samples, pass --encoding"
        )
    text = _decode_strictly(content, match.encoding, path)
    if notes is not None and not match.bom and (first := _NON_ASCII.search(text)):
        excerpt = text[max(first.start() - 10, 0) : first.end() + 10]
        notes.append(
            f"decoded {path} as {match.encoding}, as in {excerpt!r}; --encoding overrides that"
        )
    return text


def _truncate_ascii_lines(content: bytes) -> bytes:
    """Drop most ASCII lines, which lower the chaos score that rejects a wrong encoding."""
    lines = content.splitlines()
    ascii_context = b"\n".join(line for line in lines if line.isascii())[:_ASCII_CONTEXT_BYTES]
    return b"\n".join([*filterfalse(bytes.isascii, lines), ascii_context])


def _decode_strictly(content: bytes, encoding: str, path: Path) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise DataError(f"cannot decode {path} with encoding={encoding!r}: {error}") from error
    except (LookupError, ValueError):
        raise ConfigError(
            f"unknown encoding {encoding!r}; expected a Python codec name, such as cp1252"
        ) from None
