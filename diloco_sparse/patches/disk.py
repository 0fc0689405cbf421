"""Temporary files and weights on the local disk, and errors that name the folder if it fails."""

import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.patches.checkpoint import Checkpoint
from diloco_sparse.patches.gpu_chunks import HostReader
from diloco_sparse.patches.schema import Schema, sections_of
from diloco_sparse.patches.tensor_bytes import FileBytes, TensorBytes, Weights, schema_of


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


def allocate_on_disk(schema: Schema) -> Weights:
    """Allocate these tensors in a temporary file, which lasts as long as they do."""
    file, placed, end = Scratch(), {}, 0
    for name, layout in schema.items():
        placed[name] = FileBytes(layout, file, end)
        end += layout.nbytes
    return placed


def gather_to_disk(checkpoint: Checkpoint) -> Weights | None:
    """Gather sharded tensors. Every rank calls this, and all but the model's first get None."""
    sharded = filter(shards.is_sharded, checkpoint.sources.values())
    first, layers = min(min(shards.ranks(tensor)) for tensor in sharded), checkpoint.layers()
    result: dict[str, TensorBytes] = {}
    try:
        for layer in layers if dist.get_rank() == first else ():
            converted = checkpoint.convert(layer)
            result |= allocate_on_disk(schema_of(converted))
            with writing_temporary_files():
                copy(converted, result)
    finally:
        deque(layers, maxlen=0)  # Each rank takes part in every collective, even after a failure.
    return result or None


def copy(source: Weights, target: Weights) -> None:
    for chunks in sections_of(schema_of(source)):
        read = HostReader(source, chunks)
        for chunk in chunks:
            target[chunk.name].write(chunk.start, read(chunk))
