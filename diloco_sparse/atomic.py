"""Writes a file or a folder so that it appears whole or not at all."""

import glob
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, *, sole_writer: bool = True) -> Iterator[Path]:
    """Yield an unused path beside `path`, at which the block creates a file or a folder.

    If the block succeeds, that is flushed to disk and renamed to `path`. Otherwise it is removed.
    The rename replaces an existing file, but not a folder that has contents.
    What killed writers have left is removed first: by a `sole_writer` at once, else after a day.
    """
    prefix = f".{path.name}.partial-"
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(FileNotFoundError):
            if sole_writer or time.time() - leftover.stat().st_mtime > 24 * 3600:
                _remove(leftover)
    partial = path.with_name(prefix + secrets.token_hex(4))
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            fsync(written)
        partial.replace(path)
        fsync(path.parent)
    finally:
        _remove(partial)


def fsync(path: Path) -> None:
    """Flush a file, or a folder if its mount allows that: some network mounts do not."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    """Remove a file or a folder. It raises nothing, which would hide why the write failed."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
