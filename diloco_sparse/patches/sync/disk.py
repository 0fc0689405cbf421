"""Turns failures of the local disk into errors that name the folder and the cause."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from diloco_sparse.errors import StoreError


@contextmanager
def writing_to(folder: str | os.PathLike[str], advice: str = "") -> Iterator[None]:
    """Raise `StoreError` in place of an `OSError` from writing in this folder."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot write to {folder}: {error.strerror or error}{advice}") from error


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """The same as `writing_to`, for the temporary folder."""
    with writing_to("any temporary folder"):
        folder = tempfile.gettempdir()
    with writing_to(f"the temporary folder {folder}", "; make room, or set TMPDIR to another"):
        yield
