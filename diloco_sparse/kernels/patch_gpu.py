"""The kernels of `patch_cpu` in Triton, and XXH3-128. Nothing here waits for the GPU.

Each function takes a batch of runs: contiguous int16 tensors on one device, of at most 2^20 words.
A program handles one tile of one run. The host's padding is left out, since it ranks last.

Beyond 240 bytes, XXH3 adds 64-byte stripes into eight accumulators, which it scrambles after each
block of 16 stripes. One program does that for one run, and the host merges the accumulators.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from diloco_sparse.kernels import device
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.patch_cpu import BELOW_BASE, CLASSES

Runs = Sequence[Tensor]

_TILE, _CLASSES = tl.constexpr(512), tl.constexpr(CLASSES)
_ROWS = tl.constexpr(triton.next_power_of_2(CLASSES))
_OLD, _NEW, _LENGTH, _SHIFT, _FIELDS = map(tl.constexpr, range(5))
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME_1, _PRIME_2, _MASK = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 2**64 - 1
_START = (
    *(0xC2B2AE3D, _PRIME_1, _PRIME_2, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)


@triton.jit
def _span(table: tensor, side: tensor) -> tuple[tensor, tensor]:
    """This program's old or new run in `_table`, and its length."""
    row = table + _FIELDS * tl.program_id(0)
    return tl.load(row + side).to(tl.pointer_type(tl.int16)), tl.load(row + _LENGTH).to(tl.int32)


@triton.jit
def _tile(table: tensor, side: tensor) -> tuple[tensor, tensor, tensor]:
    """This program's words, their positions, and which of those lie inside the run."""
    run, length = _span(table, side)
    positions = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    return tl.load(run + positions, positions < length, 0), positions, positions < length


@triton.jit
def _ordinal(word: tensor) -> tensor:
    signed = word.to(tl.int16).to(tl.int32)
    return signed ^ signed >> 15 & 0x7FFF


@triton.jit
def _exponents(table: tensor, old: tensor) -> tensor:
    shift = tl.load(table + _FIELDS * tl.program_id(0) + _SHIFT).to(tl.int32)
    return (old.to(tl.int32) & 0x7FFF) >> shift


@triton.jit
def _classify(table: tensor, bases: tensor) -> tuple[tensor, tensor, tensor]:
    """Each word's class, a mask of members for each class, and the tile's indices in `counts`."""
    old, _, inside = _tile(table, _OLD)
    above = _exponents(table, old) - tl.load(bases + tl.program_id(0))
    kinds, rows = tl.minimum(tl.maximum(above, 0), _CLASSES - 1), tl.arange(0, _ROWS)
    members = ((kinds[None, :] == rows[:, None]) & inside[None, :]).to(tl.int32)
    return kinds, members, (tl.program_id(0) * _ROWS + rows) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _keys(members: tensor, firsts: tensor) -> tensor:
    return tl.sum(members * (tl.load(firsts)[:, None] + tl.cumsum(members, 1) - 1), 0)


@triton.jit
def _histogram(table: tensor, histograms: tensor) -> None:
    old, _, _ = _tile(table, _OLD)
    new, _, _ = _tile(table, _NEW)
    bins = histograms + 256 * tl.program_id(0) + _exponents(table, old)
    tl.atomic_add(bins, 1, old != new, sem="relaxed")


@triton.jit
def _tally(table: tensor, bases: tensor, counts: tensor) -> None:
    _, members, cells = _classify(table, bases)
    tl.store(counts + cells, tl.sum(members, 1))


@triton.jit
def _compact(
    table: tensor, bases: tensor, firsts: tensor, cursors: tensor, ends: tensor, entries: tensor
) -> None:
    old, positions, _ = _tile(table, _OLD)
    new, _, _ = _tile(table, _NEW)
    kinds, members, cells = _classify(table, bases)
    # From the top, an entry holds the class, 20 bits of key, 20 of position and 16 of ulps.
    entry = kinds.to(tl.int64) << 56 | _keys(members, firsts + cells).to(tl.int64) << 36
    entry |= positions.to(tl.int64) << 16 | (_ordinal(new) - _ordinal(old) & 0xFFFF).to(tl.int64)
    # Tiles take their slots in any order, since the host sorts by key anyway.
    changed = (old != new).to(tl.int64)
    first = tl.atomic_add(cursors + tl.program_id(0), tl.sum(changed, 0), sem="relaxed")
    slots = first + tl.cumsum(changed, 0) - 1
    tl.store(entries + slots, entry, (old != new) & (slots < tl.load(ends + tl.program_id(0))))


@triton.jit
def _add_deltas(table: tensor, bases: tensor, firsts: tensor, by_key: tensor) -> None:
    old, positions, inside = _tile(table, _OLD)
    _, members, cells = _classify(table, bases)
    row = by_key + tl.program_id(0).to(tl.int64) * tl.num_programs(1) * _TILE
    ulps = tl.load(row + _keys(members, firsts + cells), inside, 0).to(tl.int32)
    run, _ = _span(table, _OLD)
    # Several threads may have read a word, and all must have done so before one replaces it.
    tl.debug_barrier()
    tl.store(run + positions, _ordinal(_ordinal(old) + ulps).to(tl.int16), ulps != 0)


def diff(
    olds: Runs, news: Runs, shifts: list[int], limits: list[int], entries: Tensor, cursor: Tensor
) -> tuple[Tensor, Tensor]:
    """Append an int64 for each changed word, run by run, to `entries` at `cursor`, and advance it.

    A run with more changes than its limit appends none, and what overflows `entries` is dropped.
    Returns each run's base exponent and its number of changes.
    """
    table, grid = _table(olds, news, shifts)
    histograms = table.new_zeros((len(olds), 256), dtype=torch.int32)
    with torch.cuda.device_of(table):
        _histogram[grid](table, histograms)
        counts = histograms.sum(1)
        rare = histograms.cumsum(1) < BELOW_BASE * counts.double()[:, None]
        bases = rare.sum(1, dtype=torch.int32)
        taken = counts * (counts <= device.put(np.array(limits), table.device))
        ends = cursor + taken.cumsum(0)
        cursor.copy_(ends[-1])
        slots = ends - taken, ends.clamp(max=len(entries))
        _compact[grid](table, bases, _firsts(grid, table, bases), *slots, entries)
    return bases, counts


def add_deltas(runs: Runs, deltas: Sequence[tuple[int, int, Ints, Ints]]) -> None:
    """Add ulps in place, given each run's shift, base, distinct keys within it, and their ulps."""
    shifts, bases, keys, ulps = zip(*deltas, strict=True)
    (table, grid), where = _table(runs, runs, shifts), runs[0].device
    base, width = device.put(np.array(bases, np.int32), where), grid[1] * _TILE.value
    indices = device.put(np.concatenate([row * width + own for row, own in enumerate(keys)]), where)
    by_key = runs[0].new_zeros(len(runs) * width)
    by_key[indices] = device.put(np.concatenate(ulps).astype(np.int16), where)
    with torch.cuda.device_of(table):
        _add_deltas[grid](table, base, _firsts(grid, table, base), by_key)


def _firsts(grid: tuple[int, int], table: Tensor, bases: Tensor) -> Tensor:
    """The first key of each class in each tile of each run."""
    counts = bases.new_empty((grid[0], _ROWS.value * grid[1]))
    _tally[grid](table, bases, counts)
    return counts.cumsum(1, dtype=torch.int32) - counts


def _table(olds: Runs, news: Runs, shifts: Sequence[int]) -> tuple[Tensor, tuple[int, int]]:
    """A row for each pair of runs, so that one launch serves them all, and a grid of tiles."""
    pairs = zip(olds, news, shifts, strict=True)
    rows = [(old.data_ptr(), new.data_ptr(), len(old), shift) for old, new, shift in pairs]
    grid = len(olds), triton.cdiv(max(map(len, olds)), _TILE.value)
    return device.put(np.array(rows, np.int64), olds[0].device), grid


def _secret(offset: int) -> list[int]:
    return list(np.frombuffer(_SECRET, "<u8", 8, offset).tolist())


@cache
def _constants(gpu: torch.device) -> Tensor:
    """Rows of keys: 0-15 for stripes, 16 to scramble, 17 for the last stripe; 18 is the start."""
    rows = np.array([*map(_secret, (*range(0, 128, 8), 128, 121)), _START], np.uint64)
    # Unlike `device.upload` this waits, as any stream may read them from now on.
    return torch.from_numpy(rows.view(np.int64)).to(gpu)


@triton.jit
def _lanes(words: tensor, at: tensor, used: tensor) -> tensor:
    """Load 64 bits from each index in `at`, as four words, since a run is aligned only to those."""
    quarter = tl.arange(0, 4)[None, None, :]
    parts = tl.load(words + at[:, :, None] + quarter, used[:, :, None], 0)
    return tl.sum(parts.to(tl.uint16).to(tl.uint64) << (16 * quarter).to(tl.uint64), 2)


@triton.jit
def _stripes(words: tensor, at: tensor, used: tensor, keys: tensor) -> tensor:
    keyed = _lanes(words, at, used) ^ keys
    terms = (keyed & 0xFFFFFFFF) * (keyed >> 32) + _lanes(words, at ^ 4, used)
    return tl.sum(tl.where(used, terms, 0), 0)


@triton.jit
def _accumulate(table: tensor, constants: tensor, results: tensor) -> None:
    words, length = _span(table, tl.program_id(1))
    constants = constants.to(tl.pointer_type(tl.uint64))
    lane, stripe = tl.arange(0, 8), tl.arange(0, 16)[:, None]
    at, keys = 32 * stripe + 4 * lane[None, :], tl.load(constants + 8 * stripe + lane[None, :])
    scramble, sums = tl.load(constants + 8 * 16 + lane), tl.load(constants + 8 * 18 + lane)
    done = 0 * length
    while done + 512 < length:
        sums += _stripes(words + done, at, stripe < 16, keys)
        sums = (sums ^ sums >> 47 ^ scramble) * 0x9E3779B1
        done += 512
    sums += _stripes(words + done, at, done + 32 * stripe + 32 < length, keys)
    sums += _stripes(words + length - 32, at, stripe < 1, tl.load(constants + 8 * 17 + lane))
    tl.store(results + 16 * tl.program_id(0) + 8 * tl.program_id(1) + lane, sums.to(tl.int64))


def accumulate(olds: Runs, news: Runs) -> Tensor:
    """For each pair of runs, of more than 120 words, the eight accumulators of both."""
    table, _ = _table(olds, news, [0] * len(olds))
    with torch.cuda.device_of(results := table.new_empty((len(olds), 16))):
        _accumulate[len(olds), 2](table, _constants(table.device), results)
    return results


def merge(sums: list[int], nbytes: int) -> tuple[bytes, ...]:
    """The old and the new hash of a run of this many bytes, from its row of `accumulate`."""

    def half(accumulators: list[int], total: int, offset: int) -> bytes:
        keyed = [a & _MASK ^ key for a, key in zip(accumulators, _secret(offset), strict=True)]
        products = (a * b for a, b in zip(keyed[::2], keyed[1::2], strict=True))
        total = total + sum(product & _MASK ^ product >> 64 for product in products) & _MASK
        total = (total ^ total >> 37) * 0x165667919E3779F9 & _MASK
        return (total ^ total >> 32).to_bytes(8, "big")

    high, low = ~(nbytes * _PRIME_2), nbytes * _PRIME_1
    return tuple(half(each, high, 117) + half(each, low, 11) for each in (sums[:8], sums[8:]))
