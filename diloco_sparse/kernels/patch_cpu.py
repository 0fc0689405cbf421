"""The numba kernels of patches, which code changed 16-bit words relative to the old ones.

An update of a given size changes a small weight far more often than a large one, and by more *ulps*
(units in the last place). The receiver holds the old weights. So words are put in *classes* by
their old exponent, and a changed word's *key* is its rank by class, then by position.

Arrays of words have a length that is a multiple of 64. Indices are cast to unsigned types in hot
loops, which spares numba's test for negative ones. numba does not turn comparisons into bit masks,
so the intrinsics at the end do that as LLVM vectors, for the 64 words from an index on.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy import int16, int32, uint16, uint32, uint64
from numpy.typing import NDArray

from diloco_sparse.kernels.device import Ints, kernel

Words = NDArray[uint16]

LANES, CLASSES = 64, 12
BELOW_BASE = 0.03
"""The share of the changes whose exponents may be below the base. They join the lowest class."""
_EACH_BYTE = 0x0101010101010101
_NTH_IN_BYTE = np.array(
    [sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8
)
_WORDS, _BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)
_MASK, _INT = ir.IntType(64), ir.IntType(32)
_popcount = types.ExternalFunction("llvm.ctpop.i64", types.int64(types.int64))


def as_words(data: NDArray[np.uint8]) -> Words:
    """A view of the whole words in some bytes."""
    return data[: len(data) // 2 * 2].view(uint16)


def unpack_entries(entries: NDArray[np.int64]) -> tuple[Ints, Ints, Ints, Ints]:
    """Sort what a GPU's `diff` found in a run: keys, positions, ulps, and the count by class."""
    ordered = np.sort(entries)
    keys, positions = ((ordered >> bit & 0xFFFFF).astype(np.int32) for bit in (36, 16))
    counts = np.bincount(ordered >> 56, minlength=CLASSES).astype(np.int32)
    return keys, positions, ordered.astype(np.int16).astype(np.int32), counts


@kernel
def diff(old: Words, new: Words) -> Ints:
    """The rising positions at which the bits differ."""
    positions, count = np.empty(len(old) + 4, int32), 0
    for start in range(0, len(old), LANES):
        mask = differing(old, new, start)
        at, count = count, count + _popcount(mask)
        # Writing four positions unconditionally saves most blocks a mispredicted branch.
        while True:
            for _ in range(4):
                positions[at] = start + trailing_zeros(mask)
                at, mask = at + 1, mask & mask - 1
            if not mask:
                break
    return positions[:count].copy()


@kernel
def _ordinal(word: int) -> int:
    """Map a float's bits to an integer in the same order, with -0 below +0. Its own inverse."""
    signed = int16(word)
    return int(signed ^ signed >> 15 & 0x7FFF)


@kernel
def _members(masks: Any, kind: int) -> Any:
    """The mask of a block's words that are in one class, given the bits of their classes."""
    low = (masks[0] ^ (kind & 1) - 1) & (masks[1] ^ (kind >> 1 & 1) - 1)
    return low & (masks[2] ^ (kind >> 2 & 1) - 1) & (masks[3] ^ (kind >> 3) - 1)


@kernel
def _rank(old: Words, shift: int, base: int) -> tuple[NDArray[np.int64], Words, Ints]:
    """Index the words by class, in *blocks* of 64 words and *tiles* of 64 blocks.

    Returns:
        The `_class_bits` of each block.
        By tile, class and block: how many members the tile has up to the end of the block.
        By class and tile: the first key.
    """
    blocks = len(old) // LANES
    tiles = -(-blocks // LANES)
    bits, ends = np.empty((blocks, 4), np.int64), np.empty(tiles * CLASSES * LANES, uint16)
    firsts = np.zeros(CLASSES * tiles + 1, int32)
    ends[-CLASSES * LANES :] = 0
    for tile in range(tiles):
        counts = ends[tile * CLASSES * LANES :]
        for lane in range(min(LANES, blocks - tile * LANES)):
            block = tile * LANES + lane
            masks = _class_bits(old, block * LANES, shift, base)
            at = uint64(block)
            bits[at, 0], bits[at, 1], bits[at, 2], bits[at, 3] = masks
            for kind in range(CLASSES):
                counts[uint64(kind * LANES + lane)] = _popcount(_members(masks, kind))
        for kind in range(CLASSES):
            _accumulate(counts, kind * LANES)
            firsts[kind * tiles + tile + 1] = counts[kind * LANES + LANES - 1]
    return bits, ends, np.cumsum(firsts).astype(int32)


@kernel
def to_keys(old: Words, new: Words, positions: Ints, shift: int) -> tuple[int, Ints, Ints, Ints]:
    """Return the base exponent, rising keys, their deltas in ulps, and the count by class."""
    exponents, histogram = np.empty(len(positions), np.uint8), np.zeros(256, int32)
    deltas, indices = np.empty_like(positions), positions.view(uint32)
    for entry in range(len(indices)):
        before, after = old[indices[entry]], new[indices[entry]]
        deltas[entry] = int16(_ordinal(after) - _ordinal(before))
        exponents[entry] = exponent = np.uint8((before & 0x7FFF) >> shift)
        histogram[exponent] += 1
    base = int(np.searchsorted(np.cumsum(histogram), BELOW_BASE * len(positions)))
    kinds, counts = np.empty(256, np.uint8), np.zeros(CLASSES, int32)
    for value in range(256):
        kinds[value] = min(max(value - base, 0), CLASSES - 1)
        counts[kinds[value]] += histogram[value]

    bits, ends, firsts = _rank(old, shift, base)
    tiles = len(firsts) // CLASSES
    cursors = (np.cumsum(counts) - counts).astype(uint32)
    keys, ulps = np.empty_like(positions), np.empty_like(positions)
    for entry in range(len(positions)):
        position, kind = positions[entry], int(np.int64(kinds[exponents[entry]]))
        block, tile, at = position // LANES, position // LANES**2, cursors[kind]
        end = ends[uint64((tile * CLASSES + kind) * LANES + (block & LANES - 1))]
        from_here = _popcount(_members(bits[uint64(block)], kind) & -1 << (position & LANES - 1))
        keys[at] = firsts[uint64(kind * tiles + tile)] + end - from_here
        ulps[at], cursors[kind] = deltas[entry], at + 1
    return base, keys, ulps, counts


@kernel
def _nth_bit(mask: int, n: int) -> int:
    """The index of a mask's set bit number `n`, without a branch: first its byte, then a table."""
    pairs = mask - (mask >> 1 & 0x5555555555555555)
    nibbles = (pairs & 0x3333333333333333) + (pairs >> 2 & 0x3333333333333333)
    running = (nibbles + (nibbles >> 4) & 0x0F0F0F0F0F0F0F0F) * _EACH_BYTE
    start = 8 * _popcount(((n + 128) * _EACH_BYTE - running) >> 7 & _EACH_BYTE)
    byte, rest = uint32(mask >> start & 0xFF), uint32(n - (running << 8 >> start & 0xFF))
    return int(start + _NTH_IN_BYTE[byte, rest])


@kernel
def _at_most(words: Words, start: int, bound: int) -> int:
    """How many of 64 words do not exceed a bound. All must be below 2^15."""
    count = int16(0)
    for lane in range(LANES):
        count = int16(count + (int16(words[uint64(start + lane)]) <= int16(bound)))
    return int(count)


@kernel
def from_keys(old: Words, shift: int, base: int, keys: Ints, ulps: Ints) -> tuple[Ints, Words]:
    """Undo `to_keys`: distinct positions and their new words. Keys rise, below `len(old)`."""
    bits, ends, firsts = _rank(old, shift, base)
    tiles = len(firsts) // CLASSES
    positions, entry = np.empty_like(keys), 0
    # The processor overlaps the iterations of several short loops better than of one long one.
    for kind in range(CLASSES):
        starts, tile, first = firsts[kind * tiles :], 0, entry
        entry = int(np.searchsorted(keys, starts[tiles]))
        wanted, found = keys[first:entry], positions[first:entry]
        for i in range(len(found)):
            while starts[uint64(tile + 1)] <= wanted[i]:
                tile += 1
            rank, row = wanted[i] - starts[uint64(tile)], (tile * CLASSES + kind) * LANES
            lane = _at_most(ends, row, rank)
            later = ends[uint64(row + lane)] - rank - 1  # The block's members after this one.
            found[i] = (tile * LANES + lane) * LANES + later
        for i in range(len(found)):
            mask, later = _members(bits[uint64(found[i] // LANES)], kind), found[i] & LANES - 1
            found[i] += _nth_bit(mask, _popcount(mask) - 1 - later) - later
    return positions, add_deltas(old, positions, ulps)


@kernel
def add_deltas(old: Words, positions: Ints, ulps: Ints) -> Words:
    """The new values of the words at these positions, each moved by its number of ulps."""
    values = np.empty(len(positions), uint16)
    for i in range(len(positions)):
        values[i] = _ordinal(_ordinal(old[uint32(positions[i])]) + ulps[i])
    return values


@kernel
def scatter(words: Words, positions: Ints, values: Words) -> None:
    for i in range(len(positions)):
        words[uint32(positions[i])] = values[i]


@kernel
def widen(values: NDArray[np.uint8], bits: int) -> Words:
    """Words with the signs and magnitudes of narrow values, and then the padding."""
    words = np.empty(-(-len(values) // LANES) * LANES, uint16)
    sign, up = uint16(1 << bits - 1), uint16(16 - bits)
    for i in range(len(values)):
        words[i] = uint16(uint16(values[i] & sign) << up) | values[i] & uint16(sign - 1)
    words[len(values) :] = 0x7FFF
    return words


@kernel
def scatter_narrow(data: NDArray[np.uint8], positions: Ints, words: Words, bits: int) -> None:
    """Undo `widen` for some values. Of two in a byte, the first has the low bits."""
    sign = 1 << bits - 1
    for i in range(len(positions)):
        byte, offset = divmod(positions[i] * bits, 8)
        value = words[i] >> 16 - bits & sign | words[i] & sign - 1
        data[byte] = data[byte] & ~(2 * sign - 1 << offset) | value << offset


@intrinsic
def differing(_typing: Any, old: Any, new: Any, _start: Any) -> Any:
    """The mask of the words, or of other integers, that differ."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair = (_load(context, builder, signature.args[i], args[i], args[2]) for i in (0, 1))
        return builder.bitcast(builder.icmp_unsigned("!=", *pair), _MASK)

    return types.int64(old, new, types.int64), emit


@intrinsic
def _class_bits(_typing: Any, words: Any, _start: Any, _shift: Any, _base: Any) -> Any:
    """Four masks, one for each bit of the words' classes, from the lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # A class is clamp(((word & 0x7FFF) >> shift) - base, 0, CLASSES - 1).
        words = _load(context, builder, signature.args[0], args[0], args[1])
        magnitudes = builder.and_(words, _WORDS([0x7FFF] * LANES))
        shift = splat(builder, builder.trunc(args[2], _WORDS.element), _WORDS)
        low = splat(builder, builder.trunc(args[3], _BYTES.element), _BYTES)
        exponents = builder.trunc(builder.lshr(magnitudes, shift), _BYTES)
        raised = builder.select(builder.icmp_unsigned(">", exponents, low), exponents, low)
        above, top = builder.sub(raised, low), _BYTES([CLASSES - 1] * LANES)
        classes = builder.select(builder.icmp_unsigned("<", above, top), above, top)
        bits = (builder.and_(classes, _BYTES([1 << bit] * LANES)) for bit in range(4))
        masks = [builder.bitcast(builder.icmp_unsigned("!=", b, _BYTES(None)), _MASK) for b in bits]
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.int64, 4)(words, *3 * [types.int64]), emit


@intrinsic
def _accumulate(_typing: Any, words: Any, _start: Any) -> Any:
    """Replace the words with their running sums."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = loaded = _load(context, builder, signature.args[0], args[0], args[1])
        for distance in (1, 2, 4, 8, 16, 32):
            # The lane past the last is the first of the second vector, which is zero.
            lanes = ir.VectorType(_INT, LANES)([LANES] * distance + [*range(LANES - distance)])
            sums = builder.add(sums, builder.shuffle_vector(sums, _WORDS(None), lanes))
        builder.store(sums, loaded.operands[0], align=1)
        return context.get_dummy_value()

    return types.none(words, types.int64), emit


def _load(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    line = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    pointer = builder.bitcast(builder.gep(data, [start]), line.as_pointer())
    return builder.load(pointer, typ=line, align=1)


def splat(builder: Any, value: Any, kind: Any) -> Any:
    """A vector with one value in every lane."""
    first = builder.insert_element(kind(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, kind.count)(None))
