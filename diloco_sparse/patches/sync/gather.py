"""Gathers a sharded model onto one rank's disk, a tensor at a time."""

import tempfile
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.patches.codec.gpu_chunks import HostReader
from diloco_sparse.patches.sync.disk import writing_temporary_files
from diloco_sparse.patches.tensors.schema import Layout, Schema, sections_of
from diloco_sparse.patches.tensors.tensor_bytes import FileBytes, TensorBytes, TorchBytes, Weights


def allocate_on_disk(schema: Schema, stack: ExitStack) -> Weights:
    """Allocate these tensors in a temporary file, which lasts until the stack closes."""
    with writing_temporary_files():
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    placed, end = {}, 0
    for name, layout in schema.items():
        placed[name] = FileBytes(layout, file.fileno(), end)
        end += layout.nbytes
    return placed


def gather_to_disk(
    tensors: Mapping[str, Any], parts: Mapping[str, TorchBytes], stack: ExitStack
) -> Weights | None:
    """Gather sharded tensors. Every rank calls this, and all but the model's first get None.

    `parts` are this rank's shards of the tensors to keep, with the dtypes to cast them to.
    """
    first = min(min(shards.ranks(t)) for t in tensors.values() if shards.is_sharded(t))
    schema = {n: Layout(part.layout.dtype, tuple(tensors[n].shape)) for n, part in parts.items()}
    # Tied names are gathered too, because a rank whose shard is empty cannot see the tie, and all
    # ranks must run the same collectives.
    gathered = ((name, shards.whole(tensor)) for name, tensor in tensors.items())
    if dist.get_rank() != first:
        deque(gathered, maxlen=0)  # Take part in each collective, and keep nothing.
        return None
    try:
        result = allocate_on_disk(schema, stack)
        for name, whole in gathered:
            if name in result:
                _store(name, TorchBytes(name, whole, parts[name].dtype), result[name])
    except StoreError:
        deque(gathered, maxlen=0)  # The other ranks would wait in the remaining collectives.
        raise
    return result


def _store(name: str, source: TorchBytes, target: TensorBytes) -> None:
    for chunks in sections_of({name: target.layout}):
        read = HostReader({name: source}, chunks)
        for chunk in chunks:
            with writing_temporary_files():
                target.write(chunk.start, read(chunk))
