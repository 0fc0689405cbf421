"""Reads a text file however an editor or a shell saved it."""

import codecs
from pathlib import Path

from diloco_sparse.training.config.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line ending and no byte-order marks.

    An encoding that the file does not announce is never guessed: it must be UTF-8.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, so it is not text; save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` have a mark at the start of each part.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
