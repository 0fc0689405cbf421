"""Brings a sharded model to one rank's disk, a tensor at a time."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from diloco_sparse import shards
from diloco_sparse.patches.gpu import Reader
from diloco_sparse.patches.slabs import FileSlab, Layout, Slabs, Table, TensorSlab, sections


def on_disk(table: Table, stack: ExitStack) -> Slabs:
    """Room for these tensors in a temporary file, which lasts until the stack closes."""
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
    result = on_disk(table, stack) if dist.get_rank() == first else None
    # Tied names too: a rank whose shard is empty cannot see the tie, and all must gather alike.
    for name, tensor in tensors.items():
        whole = shards.whole(tensor)
        if result is not None and name in result:
            source = {name: TensorSlab(name, whole, parts[name].dtype)}
            for chunks in sections({name: table[name]}):
                read = Reader(source, chunks)
                for chunk in chunks:
                    result[name].write(chunk.start, read(chunk))
    return result
