"""The kernels of `patch.cpu` in Triton. Nothing here waits for the GPU.

Each function takes a batch of runs: contiguous int16 tensors on one device, of at most 2^20 words.
A program handles one tile of one run. The host's padding is left out, since it ranks last.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse.kernels import device, simd
from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.xxh3 import span, spans

_TILE, _CLASSES = tl.constexpr(512), tl.constexpr(simd.CLASSES)
_ROWS = tl.constexpr(triton.next_power_of_2(simd.CLASSES))


@triton.jit
def _tile(table: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's words, their positions, and which of those lie inside the run."""
    run, length = span(table)
    positions = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    return tl.load(run + positions, positions < length, 0), positions, positions < length


@triton.jit
def _ordinal(word: tl.tensor) -> tl.tensor:
    signed = word.to(tl.int16).to(tl.int32)
    return signed ^ signed >> 15 & 0x7FFF


@triton.jit
def _exponents(old: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    return (old.to(tl.int32) & 0x7FFF) >> tl.load(shifts + tl.program_id(0))


@triton.jit
def _classify(
    old: tl.tensor, inside: tl.tensor, shifts: tl.tensor, bases: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each word's class, a mask of members for each class, and the tile's indices in `counts`."""
    above = _exponents(old, shifts) - tl.load(bases + tl.program_id(0))
    kinds, rows = tl.minimum(tl.maximum(above, 0), _CLASSES - 1), tl.arange(0, _ROWS)
    members = ((kinds[None, :] == rows[:, None]) & inside[None, :]).to(tl.int32)
    return kinds, members, (tl.program_id(0) * _ROWS + rows) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _keys(members: tl.tensor, firsts: tl.tensor) -> tl.tensor:
    return tl.sum(members * (tl.load(firsts)[:, None] + tl.cumsum(members, 1) - 1), 0)


@triton.jit
def _histogram(olds: tl.tensor, news: tl.tensor, shifts: tl.tensor, histograms: tl.tensor) -> None:
    old, _, _ = _tile(olds)
    new, _, _ = _tile(news)
    bins = histograms + 256 * tl.program_id(0) + _exponents(old, shifts)
    tl.atomic_add(bins, 1, old != new, sem="relaxed")


@triton.jit
def _tally(olds: tl.tensor, shifts: tl.tensor, bases: tl.tensor, counts: tl.tensor) -> None:
    old, _, inside = _tile(olds)
    _, members, cells = _classify(old, inside, shifts, bases)
    tl.store(counts + cells, tl.sum(members, 1))


@triton.jit
def _compact(
    olds: tl.tensor,
    news: tl.tensor,
    shifts: tl.tensor,
    bases: tl.tensor,
    firsts: tl.tensor,
    cursors: tl.tensor,
    ends: tl.tensor,
    entries: tl.tensor,
) -> None:
    old, positions, inside = _tile(olds)
    new, _, _ = _tile(news)
    kinds, members, cells = _classify(old, inside, shifts, bases)
    # From the top, an entry holds the class, 20 bits of key, 20 of position and 16 of ulps.
    entry = kinds.to(tl.int64) << 56 | _keys(members, firsts + cells).to(tl.int64) << 36
    entry |= positions.to(tl.int64) << 16 | (_ordinal(new) - _ordinal(old) & 0xFFFF).to(tl.int64)
    # Tiles take their slots in any order, since the host sorts by key anyway.
    changed = (old != new).to(tl.int64)
    first = tl.atomic_add(cursors + tl.program_id(0), tl.sum(changed, 0), sem="relaxed")
    slots = first + tl.cumsum(changed, 0) - 1
    tl.store(entries + slots, entry, (old != new) & (slots < tl.load(ends + tl.program_id(0))))


@triton.jit
def _scatter(keys: tl.tensor, ulps: tl.tensor, count: tl.tensor, by_key: tl.tensor) -> None:
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    key = tl.load(keys + at, at < count, 0)
    tl.store(by_key + key, tl.load(ulps + at, at < count, 0), at < count)


@triton.jit
def _add_deltas(
    olds: tl.tensor, shifts: tl.tensor, bases: tl.tensor, firsts: tl.tensor, by_key: tl.tensor
) -> None:
    old, positions, inside = _tile(olds)
    _, members, cells = _classify(old, inside, shifts, bases)
    row = by_key + tl.program_id(0).to(tl.int64) * tl.num_programs(1) * _TILE
    ulps = tl.load(row + _keys(members, firsts + cells), inside, 0).to(tl.int32)
    run, _ = span(olds)
    # Several threads may have read a word, and all must have done so before one replaces it.
    tl.debug_barrier()
    tl.store(run + positions, _ordinal(_ordinal(old) + ulps).to(tl.int16), ulps != 0)


def diff(
    olds: Sequence[Tensor],
    news: Sequence[Tensor],
    shifts: Sequence[int],
    limits: Sequence[int],
    entries: Tensor,
    cursor: Tensor,
) -> tuple[Tensor, Tensor]:
    """Append an int64 for each changed word, run by run, to `entries` at `cursor`, and advance it.

    A run with more changes than its limit appends none, and what overflows `entries` is dropped.
    Returns each run's base exponent and its number of changes.
    """
    grid, old, new, shift = _grid(olds), spans(olds), spans(news), _upload(shifts, entries)
    histograms = shift.new_zeros((len(olds), 256))
    with torch.cuda.device_of(entries):
        _histogram[grid](old, new, shift, histograms)
        counts = histograms.sum(1)
        rare = histograms.cumsum(1) < cpu.BELOW_BASE * counts.double()[:, None]
        bases = rare.sum(1, dtype=torch.int32)
        taken = counts * (counts <= _upload(limits, entries))
        ends = cursor + taken.cumsum(0)
        cursor.copy_(ends[-1])
        firsts = _firsts(grid, old, shift, bases)
        _compact[grid](
            old, new, shift, bases, firsts, ends - taken, ends.clamp(max=len(entries)), entries
        )
    return bases, counts


def unpack(entries: NDArray[np.int64]) -> tuple[Ints, Ints, Ints, Ints]:
    """One run's rising keys, with their positions and distances, and the count in each class."""
    ordered = np.sort(entries)
    keys, positions = ((ordered >> bit & 0xFFFFF).astype(np.int32) for bit in (36, 16))
    counts = np.bincount(ordered >> 56, minlength=simd.CLASSES).astype(np.int32)
    return keys, positions, ordered.astype(np.int16).astype(np.int32), counts


def add_deltas(
    runs: Sequence[Tensor],
    shifts: Sequence[int],
    bases: Sequence[int],
    keys: Sequence[Ints],
    ulps: Sequence[Ints],
) -> None:
    """Add ulps to the words with these keys, in place. Keys are distinct and within their run."""
    grid, old, like = _grid(runs), spans(runs), runs[0]
    shift, base, width = _upload(shifts, like), _upload(bases, like), grid[1] * _TILE.value
    indices = _upload(np.concatenate([row * width + own for row, own in enumerate(keys)]), like)
    levels = _upload(np.concatenate(ulps), like, np.int16)
    by_key = like.new_zeros(len(runs) * width)
    with torch.cuda.device_of(like):
        _scatter[triton.cdiv(len(indices), _TILE.value),](indices, levels, len(indices), by_key)
        _add_deltas[grid](old, shift, base, _firsts(grid, old, shift, base), by_key)


def _firsts(grid: tuple[int, int], olds: Tensor, shifts: Tensor, bases: Tensor) -> Tensor:
    """The first key of each class in each tile of each run."""
    counts = shifts.new_empty((grid[0], _ROWS.value * grid[1]))
    _tally[grid](olds, shifts, bases, counts)
    return counts.cumsum(1, dtype=torch.int32) - counts


def _grid(runs: Sequence[Tensor]) -> tuple[int, int]:
    return len(runs), triton.cdiv(max(map(len, runs)), _TILE.value)


def _upload(values: Sequence[int] | Ints, like: Tensor, dtype: type = np.int32) -> Tensor:
    return device.upload(torch.from_numpy(np.asarray(values, dtype)), like.device)
