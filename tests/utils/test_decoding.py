import random

import pytest

from kgmsa.errors import ConfigError, DataError
from kgmsa.utils.decoding import read_text


def test_valid_utf8_is_never_detected_as_another_encoding(tmp_path):
    generator, path = random.Random(0), tmp_path / "text.txt"
    tokens = ["good ", "won\x92t", "😂😂", "❤️", "é", "好", "…", "¯\\_(ツ)_/¯", "\n", "№°"]
    for _ in range(300):
        text, notes = "".join(generator.choices(tokens, k=generator.randrange(8))), []
        path.write_bytes(text.encode(generator.choice(["utf-8", "utf-8-sig"])))
        assert (read_text(path, notes), notes) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "gb18030", "cp1252"])
def test_encoding_is_detected_and_legacy_encodings_are_noted(tmp_path, encoding):
    sentence = "it’s a cliché" if encoding == "cp1252" else "这部电影真的很好看"
    text, notes = "a plain English line\n" * 500 + sentence, []
    (path := tmp_path / "text.txt").write_bytes(text.encode(encoding))
    assert read_text(path, notes) == text
    is_noted = f"as {encoding}" in str(notes) and sentence[:8] in str(notes)
    assert is_noted == (not encoding.startswith("utf"))


def test_explicit_encoding_removes_the_byte_order_mark(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("text".encode("utf-8-sig"))
    assert read_text(path, encoding="utf-8") == "text"


@pytest.mark.parametrize(
    "encoding, error_class, message",
    [
        (None, DataError, "is not text in .*--encoding"),
        ("utf-8", DataError, "cannot decode .* position 3"),
        ("klingon", ConfigError, "unknown encoding 'klingon'"),
        ("hex", ConfigError, "unknown encoding 'hex'"),
    ],
)
def test_decoding_errors_name_the_cause(tmp_path, encoding, error_class, message):
    (path := tmp_path / "text.txt").write_bytes(b"caf\x81 \xff ")
    with pytest.raises(error_class, match=message):
        read_text(path, encoding=encoding)


@pytest.mark.parametrize("ascii_row_count", [3, 30, 300])
@pytest.mark.parametrize(
    "encoding, sentence",
    [
        ("cp1252", "It’s fine."),
        ("cp1252", "très bon"),
        ("gb18030", "房间很脏"),
        ("cp932", "この映画は最高でした"),
        ("cp1251", "ужасный сервис"),
    ],
)
def test_single_non_ascii_row_is_decoded_correctly_or_rejected(
    tmp_path, encoding, sentence, ascii_row_count
):
    text = "text,label\n" + "the film was good,pos\n" * ascii_row_count + f"{sentence},neg\n"
    (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
    if encoding == "cp1251":
        with pytest.raises(DataError, match="--encoding"):
            read_text(path)
    else:
        assert read_text(path) == text
