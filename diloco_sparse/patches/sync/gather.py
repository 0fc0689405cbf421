"""Gathers a sharded model onto one rank's disk, a layer at a time."""

from collections import deque

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.patches.codec.gpu_chunks import HostReader
from diloco_sparse.patches.models.checkpoint import Checkpoint
from diloco_sparse.patches.sync.disk import Scratch, writing_temporary_files
from diloco_sparse.patches.tensors.schema import Schema, sections_of
from diloco_sparse.patches.tensors.tensor_bytes import FileBytes, TensorBytes, Weights, schema_of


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
