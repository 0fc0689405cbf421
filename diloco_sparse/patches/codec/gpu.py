"""The chunks that lie on a GPU: read, hashed and patched where they are.

A stream belongs to a thread, so all of this runs on the caller's and never on a pool's. The kernels
are imported where they are used, since that loads Triton.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from diloco_sparse.kernels import device, dispatch
from diloco_sparse.patches.codec import section
from diloco_sparse.patches.codec.section import Moves
from diloco_sparse.patches.tensors.tensor_bytes import Chunk, Slab, Slabs, TensorSlab
from diloco_sparse.wire.byte_arrays import Bytes

T = TypeVar("T")

_BATCH = 64
"""How many chunks one launch takes. It bounds the copies and tables on the GPU."""
_SHORT = 240
"""XXH3 has other algorithms for inputs of up to this many bytes."""


class Reader:
    """Reads slabs, of which some chunks may have come from a GPU already, all in one transfer."""

    def __init__(self, slabs: Slabs, chunks: Iterable[Chunk] = ()) -> None:
        self._slabs = slabs
        parts = {c: slab.part(c.start, c.stop) for c in chunks if holds(slab := slabs[c.name])}
        fetched = device.fetch(list(parts.values()))
        self._fetched = {chunk: part.numpy() for chunk, part in zip(parts, fetched, strict=True)}

    def __call__(self, chunk: Chunk) -> Bytes:
        if chunk in self._fetched:
            return self._fetched[chunk]
        return self._slabs[chunk.name].read(chunk.start, chunk.stop)


def holds(slab: Slab) -> TypeGuard[TensorSlab]:
    return isinstance(slab, TensorSlab) and dispatch.has_gpu_kernels(slab.tensor)


def takes(slabs: Slabs, chunk: Chunk) -> bool:
    """Whether the kernels work on this chunk."""
    return holds(slabs[chunk.name]) and chunk.size > _SHORT and chunk.size % 2 == 0


def hashes(
    slabs: Slabs, work: Iterable[tuple[Chunk, Moves | None]]
) -> Iterator[tuple[Chunk, bytes, bytes]]:
    """Each chunk's hash, and the one that it would have after its moves. It waits once."""
    chunks: list[Chunk] = []

    def launch(where: torch.device, batch: list[tuple[Chunk, Moves | None]]) -> Tensor:
        from diloco_sparse.kernels.patch import xxh3 as gpu_hash

        olds = {chunk: run(slabs, chunk, where) for chunk, _ in batch}
        edits = [(chunk, moves) for chunk, moves in batch if moves is not None]
        news = olds | _moved(slabs, edits, [olds[chunk].clone() for chunk, _ in edits])
        chunks.extend(olds)
        return torch.hstack(gpu_hash.accumulate([*olds.values(), *news.values()]).chunk(2))

    results = [launch(*batch) for batch in batches(work, lambda item: place(slabs, item[0]))]
    for chunk, sums in zip(chunks, rows(results), strict=True):
        yield chunk, *merge(chunk, sums)


def merge(chunk: Chunk, sums: Sequence[int]) -> tuple[bytes, bytes]:
    """A chunk's old and new hashes, from the accumulators of both."""
    from diloco_sparse.kernels.patch import xxh3 as gpu_hash

    return gpu_hash.merge(sums[:8], chunk.size), gpu_hash.merge(sums[8:], chunk.size)


def move(slabs: Slabs, work: Iterable[tuple[Chunk, Moves]]) -> None:
    """Patch chunks in place, without waiting."""
    for where, batch in batches(work, lambda item: place(slabs, item[0])):
        runs = _moved(slabs, batch, [run(slabs, chunk, where) for chunk, _ in batch])
        for chunk, words in runs.items():
            slab = slabs[chunk.name]
            assert holds(slab)
            slab.put(chunk.start, words.view(torch.uint8))  # Torch skips this if it is no copy.


def settle(slabs: Slabs) -> None:
    """Wait for the writes, after which any stream may read them."""
    device.wait(slab.tensor.device for slab in slabs.values() if holds(slab))


def _moved(
    slabs: Slabs, edits: Sequence[tuple[Chunk, Moves]], runs: list[Tensor]
) -> dict[Chunk, Tensor]:
    from diloco_sparse.kernels.patch import gpu as gpu_words

    if edits:
        shifts = [section.shift(slabs[chunk.name].layout.dtype) for chunk, _ in edits]
        bases, keys, distances = zip(*(moves for _, moves in edits), strict=True)
        gpu_words.move(runs, shifts, bases, keys, distances)
    return dict(zip((chunk for chunk, _ in edits), runs, strict=True))


def batches(
    items: Iterable[T], key: Callable[[T], torch.device]
) -> Iterator[tuple[torch.device, list[T]]]:
    """The items in their order, as many at a time as one launch on one GPU takes."""
    for gpu, neighbours in itertools.groupby(items, key):
        while batch := list(itertools.islice(neighbours, _BATCH)):
            yield gpu, batch


def place(slabs: Slabs, chunk: Chunk) -> torch.device:
    slab = slabs[chunk.name]
    assert holds(slab)
    return slab.tensor.device


def run(slabs: Slabs, chunk: Chunk, gpu: torch.device) -> Tensor:
    """A chunk's words on this GPU: a view if they lie there like that, and else a copy."""
    slab, span = slabs[chunk.name], chunk[1:]
    part = slab.part(*span) if holds(slab) else torch.from_numpy(slab.read(*span))
    if not holds(slab) or part.device != gpu:
        part = device.upload(part, gpu)
    return part.view(torch.int16)


def rows(results: list[Tensor]) -> list[list[int]]:
    """The rows of these tables, after one wait."""
    return [row for result in device.fetch(results) for row in result.tolist()]
