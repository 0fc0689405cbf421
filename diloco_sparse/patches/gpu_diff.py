"""Finds the changes in the chunks that lie on a GPU, and fetches only those."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.kernels import device
from diloco_sparse.kernels.device import Ints
from diloco_sparse.patches import gpu_chunks, section
from diloco_sparse.patches.gpu_chunks import HostReader
from diloco_sparse.patches.schema import Chunk
from diloco_sparse.patches.section import UlpDeltas
from diloco_sparse.patches.tensor_bytes import Weights

_MAX_TRANSFER = 2**27
"""How many bytes come to the host at once. A section's old and new bytes must fit."""
_SPARSE, _USUAL = 5, 64
"""Coding beats sending whole if at most 1 word in 5 changed. Before a scan, 1 in 64 is assumed."""


class Diff(NamedTuple):
    """The old and new hashes of a chunk, and its changes, as a GPU found them."""

    before: bytes
    after: bytes
    deltas: UlpDeltas
    positions: Ints
    counts: Ints
    """The number of changes in each class."""


class Comparison(NamedTuple):
    """Some sections that are ready to be coded. Chunks without a diff are compared on the host."""

    indices: range
    diffs: dict[Chunk, Diff]
    old: HostReader | None
    new: HostReader


def compare(
    old: Weights | None, new: Weights, sections: Sequence[list[Chunk]]
) -> Iterator[Comparison]:
    """Compare the sections in batches, each of which moves at most `_MAX_TRANSFER` to the host.

    How much a section moves is an estimate until it has been scanned. A section that turns out not
    to fit is scanned again in a later batch.
    """
    sides = [new] if old is None else [new, old]
    # Each chunk is compared on the GPU that has either side. A snapshot has nothing to compare.
    devices = {
        chunk: gpu_chunks.device_of(side, chunk)
        for side in ([] if old is None else [old, new])
        for chunk in itertools.chain(*sections)
        if gpu_chunks.kernels_accept(side, chunk)
    }
    changes = {chunk: _word_count(chunk) // _USUAL for chunk in devices}

    def sparse(chunk: Chunk) -> bool:
        return chunk in changes and changes[chunk] <= _word_count(chunk) // _SPARSE

    def cost(chunk: Chunk) -> int:
        if sparse(chunk):
            return 8 * changes[chunk]
        return chunk.size * sum(gpu_chunks.is_on_gpu(side[chunk.name]) for side in sides)

    def fitting(indices: range) -> tuple[range, list[Chunk]]:
        totals = itertools.accumulate(sum(map(cost, sections[index])) for index in indices)
        fits = list(itertools.takewhile(lambda total: total <= _MAX_TRANSFER, totals))
        indices = indices[: len(fits)]
        return indices, [chunk for index in indices for chunk in sections[index]]

    indices = range(0)
    while indices.stop < len(sections):
        indices, chunks = fitting(range(indices.stop, len(sections)))
        diffs = {}
        if old is not None and (scanned := {c: devices[c] for c in chunks if c in devices}):
            scan = _Scan(old, new, scanned)
            changes |= scan.changes
            indices, chunks = fitting(indices)
            diffs = scan.collect(list(filter(sparse, chunks)))
        rest = [chunk for chunk in chunks if chunk not in diffs]
        yield Comparison(
            indices, diffs, None if old is None else HostReader(old, rest), HostReader(new, rest)
        )


class _Scan:
    """Compares chunks on their GPUs, and keeps as many of the first changes there as fit."""

    def __init__(self, old: Weights, new: Weights, devices: dict[Chunk, torch.device]) -> None:
        from diloco_sparse.kernels import patch_gpu as gpu
        from diloco_sparse.kernels import xxh3

        capacity = min(_MAX_TRANSFER // 8, sum(_word_count(chunk) // _SPARSE for chunk in devices))
        self._devices, gpus = devices, set(devices.values())
        self._entries = {d: torch.empty(capacity, dtype=torch.int64, device=d) for d in gpus}
        cursors = {where: entries.new_zeros(()) for where, entries in self._entries.items()}

        def launch(where: torch.device, batch: list[Chunk]) -> Tensor:
            olds, news = (
                [gpu_chunks.words_on(side, chunk, where) for chunk in batch] for side in (old, new)
            )
            shifts = [section.shift(new[chunk.name].layout.dtype) for chunk in batch]
            limits = [_word_count(chunk) // _SPARSE for chunk in batch]
            found = gpu.diff(olds, news, shifts, limits, self._entries[where], cursors[where])
            return torch.column_stack([*found, *xxh3.accumulate(olds + news).chunk(2)])

        batches = gpu_chunks.batches(devices, devices.__getitem__)
        rows = gpu_chunks.fetch_rows([launch(*batch) for batch in batches])
        self._rows = dict(zip(devices, rows, strict=True))
        self.changes = {chunk: row[1] for chunk, row in self._rows.items()}

    def collect(self, chunks: list[Chunk]) -> dict[Chunk, Diff]:
        """Fetch the changes of the first sparse chunks, and free the buffers."""
        from diloco_sparse.kernels import patch_gpu as gpu

        used, starts = dict.fromkeys(self._entries, 0), {}
        for chunk in chunks:
            starts[chunk] = used[self._devices[chunk]]
            used[self._devices[chunk]] += self.changes[chunk]
        fetched = device.fetch([self._entries.pop(where)[:count] for where, count in used.items()])
        entries, diffs = dict(zip(used, fetched, strict=True)), {}
        for chunk, start in starts.items():
            base, count, *sums = self._rows[chunk]
            own = entries[self._devices[chunk]].numpy()[start : start + count]
            keys, positions, ulps, counts = gpu.unpack(own)
            deltas = UlpDeltas(base, keys, ulps)
            diffs[chunk] = Diff(*gpu_chunks.merge_hashes(chunk, sums), deltas, positions, counts)
        return diffs


def _word_count(chunk: Chunk) -> int:
    return chunk.size // 2
