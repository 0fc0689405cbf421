"""Finds the changes in the chunks that lie on a GPU, and fetches only those."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.kernels import device
from diloco_sparse.kernels.arrays import Ints
from diloco_sparse.patches.codec import gpu, section
from diloco_sparse.patches.codec.gpu import Reader
from diloco_sparse.patches.codec.section import Moves
from diloco_sparse.patches.tensors.tensor_bytes import Chunk, Slabs

_ROOM = 2**27
"""How many bytes a comparison brings to the host at once. A section's old and new must fit."""
_SPARSE, _USUAL = 5, 64
"""With at most one word in 5 changed, coding beats sending whole. One in 64 is the first guess."""


class Diff(NamedTuple):
    """What a GPU found between a chunk's old and new words."""

    before: bytes
    after: bytes
    moves: Moves
    positions: Ints
    counts: Ints
    """By class."""


class Comparison(NamedTuple):
    """Some sections, ready to be coded on the host. A chunk that has no diff is to be read."""

    indices: range
    diffs: dict[Chunk, Diff]
    old: Reader | None
    new: Reader


def compare(old: Slabs | None, new: Slabs, sections: Sequence[list[Chunk]]) -> Iterator[Comparison]:
    """Go through the sections in rounds, each of as many as fill the room with what must cross.

    How much that is for a section is a guess until it has been scanned. Those that turn out not to
    fit are scanned once more in a later round, which knows their sizes.
    """
    sides = [new] if old is None else [new, old]
    # The side that is not there yet is uploaded. A snapshot has nothing to compare.
    places = {
        chunk: gpu.place(side, chunk)
        for side in ([] if old is None else [old, new])
        for chunk in itertools.chain(*sections)
        if gpu.takes(side, chunk)
    }
    changes = {chunk: _words(chunk) // _USUAL for chunk in places}

    def sparse(chunk: Chunk) -> bool:
        return chunk in changes and changes[chunk] <= _words(chunk) // _SPARSE

    def cost(chunk: Chunk) -> int:
        if sparse(chunk):
            return 8 * changes[chunk]
        return chunk.size * sum(gpu.holds(side[chunk.name]) for side in sides)

    def fitting(indices: range) -> tuple[range, list[Chunk]]:
        totals = itertools.accumulate(sum(map(cost, sections[index])) for index in indices)
        indices = indices[: sum(1 for _ in itertools.takewhile(lambda n: n <= _ROOM, totals))]
        return indices, [chunk for index in indices for chunk in sections[index]]

    indices = range(0)
    while indices.stop < len(sections):
        indices, chunks = fitting(range(indices.stop, len(sections)))
        diffs = {}
        if old is not None and (scanned := {c: places[c] for c in chunks if c in places}):
            scan = _Scan(old, new, scanned)
            changes |= scan.changes
            indices, chunks = fitting(indices)
            diffs = scan.collect(list(filter(sparse, chunks)))
        rest = [chunk for chunk in chunks if chunk not in diffs]
        yield Comparison(
            indices, diffs, None if old is None else Reader(old, rest), Reader(new, rest)
        )


class _Scan:
    """Compares chunks on the GPUs given, whose buffers keep the first changes that fit."""

    def __init__(self, old: Slabs, new: Slabs, places: dict[Chunk, torch.device]) -> None:
        from diloco_sparse.kernels.patch import gpu as gpu_words
        from diloco_sparse.kernels.patch import xxh3 as gpu_hash

        room = min(_ROOM // 8, sum(_words(chunk) // _SPARSE for chunk in places))
        self._places, devices = places, set(places.values())
        self._entries = {
            where: torch.empty(room, dtype=torch.int64, device=where) for where in devices
        }
        cursors = {where: entries.new_zeros(()) for where, entries in self._entries.items()}

        def launch(where: torch.device, batch: list[Chunk]) -> Tensor:
            olds, news = ([gpu.run(side, chunk, where) for chunk in batch] for side in (old, new))
            shifts = [section.shift(new[chunk.name].layout.dtype) for chunk in batch]
            limits = [_words(chunk) // _SPARSE for chunk in batch]
            found = gpu_words.diff(olds, news, shifts, limits, self._entries[where], cursors[where])
            return torch.column_stack([*found, *gpu_hash.accumulate(olds + news).chunk(2)])

        rows = gpu.rows([launch(*batch) for batch in gpu.batches(places, places.__getitem__)])
        self._rows = dict(zip(places, rows, strict=True))
        self.changes = {chunk: row[1] for chunk, row in self._rows.items()}

    def collect(self, chunks: list[Chunk]) -> dict[Chunk, Diff]:
        """Fetch the changes of the first sparse chunks, and free the buffers."""
        from diloco_sparse.kernels.patch import gpu as gpu_words

        used, starts = dict.fromkeys(self._entries, 0), {}
        for chunk in chunks:
            starts[chunk] = used[self._places[chunk]]
            used[self._places[chunk]] += self.changes[chunk]
        fetched = device.fetch([self._entries.pop(where)[:count] for where, count in used.items()])
        entries, diffs = dict(zip(used, fetched, strict=True)), {}
        for chunk, start in starts.items():
            base, count, *sums = self._rows[chunk]
            own = entries[self._places[chunk]].numpy()[start : start + count]
            keys, positions, distances, counts = gpu_words.unpack(own)
            moves = Moves(base, keys, distances)
            diffs[chunk] = Diff(*gpu.merge(chunk, sums), moves, positions, counts)
        return diffs


def _words(chunk: Chunk) -> int:
    return chunk.size // 2
