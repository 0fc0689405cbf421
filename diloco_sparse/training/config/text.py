"""Reads a text file however an editor or a shell saved it."""

import json
from pathlib import Path

from diloco_sparse.training.config.errors import InputError


def read_text(path: Path) -> str:
    """The file's text, with `\\n` for every line ending and no byte-order marks.

    An encoding that the file does not announce is never guessed: it must be UTF-8.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    encoding = json.detect_encoding(raw)
    if encoding.endswith(("-le", "-be")):  # These are its guesses for text without a mark.
        encoding = "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"{path}, line {line}: not {name} text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, so it is not text; save the file as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files joined with `cat` have a mark at the start of each part.
    return text.replace("\n\ufeff", "\n")
