"""Adaptive Golomb coding of sparse entries, into a byte for each and some raw bits.

Gaps between keys are roughly geometric, with a mean that drifts. Dividing each by a power of two
that follows the recent gaps leaves a quotient with the same distribution everywhere, so a single
Huffman table suits a whole payload. docs/reference/formats.md gives the layout.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy import int32, uint8, uint32
from numpy.typing import NDArray

from diloco_sparse.kernels.device import Ints, kernel

MAX_SIZE = 2**22
"""Keys lie below this."""
MAX_WORDS_PER_ENTRY = 2
_PLAIN_QUOTIENTS = 8
_PLAIN_MAGNITUDES = 3


@kernel
def _log2(value: int) -> int:
    return int(63 - leading_zeros(np.int64(value)))


@kernel
def _shift(recent: int) -> int:
    """The divisor's exponent, given eight times the running mean of the gaps."""
    return _log2(recent >> 4 | 1)


@kernel
def split(keys: Ints, levels: Ints, size: int) -> tuple[NDArray[uint8], NDArray[uint32]]:
    """Code the rising keys and non-zero levels of a chunk of `size` weights."""
    symbols = np.empty(len(keys), uint8)
    words, _ = split_all(keys, levels, np.array([0, len(keys)]), np.array([size]), symbols)
    return symbols, words


@kernel
def split_all(keys: Ints, levels: Ints, offsets: Any, sizes: Any, symbols: Any) -> tuple[Any, Any]:
    """Write the symbols of some chunks, and return their words and how many each has."""
    words = np.empty(MAX_WORDS_PER_ENTRY * (offsets[-1] - offsets[0]) + 1, uint32)
    counts, end = np.empty(len(sizes), np.int64), 0
    for nth, size in enumerate(sizes):
        own = slice(offsets[nth], offsets[nth + 1])
        counts[nth] = _split(keys[own], levels[own], size, symbols[own], words[end:])
        end += counts[nth]
    return words[:end].copy(), counts


@kernel
def _split(keys: Ints, levels: Ints, size: int, symbols: Any, words: Any) -> int:
    written = pending = filled = 0
    previous, negative, recent = -1, False, 8 * (size // max(len(keys), 1))
    for entry in range(len(keys)):
        gap, magnitude = keys[entry] - previous - 1, abs(levels[entry])
        width = _shift(recent)
        quotient, bits = gap >> width, gap & (1 << width) - 1
        if quotient >= _PLAIN_QUOTIENTS:
            excess = quotient - _PLAIN_QUOTIENTS + 1
            length = _log2(excess)
            bits |= (excess - (1 << length)) << width
            quotient, width = _PLAIN_QUOTIENTS + length, width + length
        pending |= bits << filled
        filled += width
        if magnitude > _PLAIN_MAGNITUDES:
            if filled >= 32:
                words[written] = pending
                written, pending, filled = written + 1, pending >> 32, filled - 32
            excess = magnitude - _PLAIN_MAGNITUDES
            length = _log2(excess)
            pending |= (2 * (excess - (1 << length)) + 1) << length << filled  # Elias gamma.
            magnitude, filled = _PLAIN_MAGNITUDES + 1, filled + 2 * length + 1
        # Store every time and advance when full: a branch here would be mispredicted.
        words[written] = pending
        written, pending, filled = written + (filled >> 5), pending >> (filled & 32), filled & 31
        symbols[entry] = quotient << 3 | (magnitude - 1) << 1 | ((levels[entry] < 0) != negative)
        previous, negative, recent = keys[entry], levels[entry] < 0, recent + gap - (recent >> 3)
    words[written] = pending
    return written + (filled > 0)


@kernel
def _read(words: NDArray[uint32], cursor: int, width: int) -> int:
    """Read `width` bits, fewer than 32, from bit `cursor` on. Past the last word they are zero."""
    index = cursor >> 5
    low = np.int64(words[index]) if index < len(words) else 0
    high = np.int64(words[index + 1]) if index + 1 < len(words) else 0
    return int((high << 32 | low) >> (cursor & 31) & (1 << width) - 1)


@kernel
def join(symbols: NDArray[uint8], words: NDArray[uint32], size: int) -> tuple[bool, Ints, Ints]:
    """Undo `split`. The flag is false unless all keys are below `size` and all words were used."""
    keys, levels = np.empty(len(symbols), int32), np.empty(len(symbols), int32)
    return _join(symbols, words, size, keys, levels), keys, levels


@kernel
def join_all(symbols: Any, words: Any, offsets: Any, sizes: Any, keys: Ints, levels: Ints) -> bool:
    """Write the keys and levels of some chunks, given the offsets of their symbols and words."""
    for nth, size in enumerate(sizes):
        own, bits = slice(offsets[nth, 0], offsets[nth + 1, 0]), offsets[nth : nth + 2, 1]
        if not _join(symbols[own], words[bits[0] : bits[1]], size, keys[own], levels[own]):
            return False
    return True


@kernel
def _join(symbols: Any, words: Any, size: int, keys: Ints, levels: Ints) -> bool:
    cursor = 0
    previous, sign, recent = -1, 1, 8 * (size // max(len(symbols), 1))
    for entry in range(len(symbols)):
        symbol = int(np.int64(symbols[entry]))
        quotient, magnitude, width = symbol >> 3, (symbol >> 1 & 3) + 1, _shift(recent)
        remainder = _read(words, cursor, width)
        cursor += width
        if quotient >= _PLAIN_QUOTIENTS:
            length = quotient - _PLAIN_QUOTIENTS
            quotient = _PLAIN_QUOTIENTS - 1 + (1 << length) + _read(words, cursor, length)
            cursor += length
        if magnitude > _PLAIN_MAGNITUDES:
            length = trailing_zeros(_read(words, cursor, 15) | 1 << 15)
            cursor += length + 1
            magnitude = _PLAIN_MAGNITUDES + (1 << length) + _read(words, cursor, length)
            cursor += length
        gap = quotient << width | remainder
        previous, recent = previous + gap + 1, recent + gap - (recent >> 3)
        if previous >= size:
            return False
        sign *= 1 - 2 * (symbol & 1)
        keys[entry], levels[entry] = previous, sign * magnitude
    return (cursor + 31) >> 5 == len(words)
