"""Brings a sharded model to one rank's disk, a tensor at a time."""

import tempfile
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.patches.codec.gpu import Reader
from diloco_sparse.patches.sync.disk import writing_temporary_files
from diloco_sparse.patches.tensors.tensor_bytes import (
    FileSlab,
    Layout,
    Slab,
    Slabs,
    Table,
    TensorSlab,
    sections,
)


def on_disk(table: Table, stack: ExitStack) -> Slabs:
    """Room for these tensors in a temporary file, which lasts until the stack closes."""
    with writing_temporary_files():
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    placed, end = {}, 0
    for name, layout in table.items():
        placed[name] = FileSlab(layout, file.fileno(), end)
        end += layout.nbytes
    return placed


def gather_to_disk(
    tensors: Mapping[str, Any], parts: Mapping[str, TensorSlab], stack: ExitStack
) -> Slabs | None:
    """Every rank calls this, and the model's first rank gets the result.

    `parts` are this rank's shards of the tensors to keep, with the dtypes to cast them to.
    """
    first = min(min(shards.ranks(t)) for t in tensors.values() if shards.is_sharded(t))
    table = {n: Layout(part.layout.dtype, tuple(tensors[n].shape)) for n, part in parts.items()}
    # Tied names too: a rank whose shard is empty cannot see the tie, and all must gather alike.
    gathered = ((name, shards.whole(tensor)) for name, tensor in tensors.items())
    if dist.get_rank() != first:
        deque(gathered, maxlen=0)
        return None
    try:
        result = on_disk(table, stack)
        for name, whole in gathered:
            if name in result:
                _store(name, TensorSlab(name, whole, parts[name].dtype), result[name])
    except StoreError:
        deque(gathered, maxlen=0)  # The other ranks would wait in the remaining collectives.
        raise
    return result


def _store(name: str, source: TensorSlab, target: Slab) -> None:
    for chunks in sections({name: target.layout}):
        read = Reader({name: source}, chunks)
        for chunk in chunks:
            with writing_temporary_files():
                target.write(chunk.start, read(chunk))
