"""Gathers a sharded model onto one rank's disk, a layer at a time."""

import tempfile
from collections import deque
from contextlib import ExitStack

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.patches.codec.gpu_chunks import HostReader
from diloco_sparse.patches.models.checkpoint import Checkpoint
from diloco_sparse.patches.sync.disk import writing_temporary_files
from diloco_sparse.patches.tensors.schema import Schema, sections_of
from diloco_sparse.patches.tensors.tensor_bytes import (
    FileBytes,
    TensorBytes,
    TorchBytes,
    Weights,
    schema_of,
)


def allocate_on_disk(schema: Schema, stack: ExitStack) -> Weights:
    """Allocate these tensors in a temporary file, which lasts until the stack closes."""
    with writing_temporary_files():
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    placed, end = {}, 0
    for name, layout in schema.items():
        placed[name] = FileBytes(layout, file.fileno(), end)
        end += layout.nbytes
    return placed


def gather_to_disk(checkpoint: Checkpoint, stack: ExitStack) -> Weights | None:
    """Gather sharded tensors. Every rank calls this, and all but the model's first get None."""
    sharded = filter(shards.is_sharded, checkpoint.sources.values())
    first, layers = min(min(shards.ranks(tensor)) for tensor in sharded), checkpoint.layers()
    result: dict[str, TensorBytes] = {}
    try:
        for layer in layers if dist.get_rank() == first else ():
            converted = checkpoint.convert(layer)
            result |= allocate_on_disk(schema_of(converted), stack)
            for name, tensor in converted.items():
                _store(name, tensor, result[name])
    except StoreError:
        deque(layers, maxlen=0)  # The other ranks would wait in the remaining collectives.
        raise
    deque(layers, maxlen=0)  # They take part in each collective, and keep nothing.
    return result or None


def _store(name: str, source: TorchBytes, target: TensorBytes) -> None:
    for chunks in sections_of({name: target.layout}):
        read = HostReader({name: source}, chunks)
        for chunk in chunks:
            with writing_temporary_files():
                target.write(chunk.start, read(chunk))
