"""Temporary files, and errors that name the folder and the cause when the local disk fails."""

import mmap
import os
import tempfile
import weakref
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


class Scratch:
    """A temporary file with no name. It goes with its last use, even if the process is killed."""

    def __init__(self) -> None:
        with writing_temporary_files(), tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._failure: OSError | None = None

    def fileno(self) -> int:
        return self._descriptor

    def append(self, data: memoryview) -> None:
        """A failure is left for `contents` to raise, so that the writer can finish its work."""
        try:
            while data and self._failure is None:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._failure = error
            os.ftruncate(self._descriptor, 0)

    def contents(self) -> memoryview:
        with writing_temporary_files():
            if self._failure is not None:
                raise self._failure
            return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY))
