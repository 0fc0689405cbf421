"""The changes in one section's chunks <-> bytes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import golomb, words
from diloco_sparse.kernels.cpu import Ints
from diloco_sparse.kernels.lanes import CLASSES, LANES
from diloco_sparse.kernels.words import Words
from diloco_sparse.patches.slabs import CHUNK, Chunk
from diloco_sparse.wire import entropy
from diloco_sparse.wire.buffers import Bytes, concatenate, pack, unpack

_MANTISSA_BITS = {"BF16": 7, "F16": 10}
_NO_CONTEXT = 15
"""The shift for any other dtype. It puts all words in one class."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=CHUNK)]


class _Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    base: Annotated[int, msgspec.Meta(ge=0, le=255)]
    words: _Count
    counts: Annotated[list[_Count], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class _Index(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    rows: list[_Row | bool]
    """False for a chunk that is unchanged, and True for one that is sent whole."""
    streams: Annotated[list[bytes], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class Coded(NamedTuple):
    """One chunk between the two steps of coding."""

    row: _Row | bool
    plain: Bytes
    """Its low bits, or all of it."""
    symbols: Bytes = np.empty(0, np.uint8)


class Change(NamedTuple):
    """Some new words of a chunk."""

    positions: Ints
    values: Words


def whole(new: Bytes) -> Coded:
    return Coded(True, new)


def code(old: Bytes, new: Bytes, dtype: str) -> tuple[Coded, int]:
    """Returns a chunk's changes, and how many words they touch."""
    before, after = _padded(old), _padded(new)
    positions = words.diff(before, after)
    if len(old) % 2 and old[-1] != new[-1]:
        return whole(new), len(positions) + 1
    if not len(positions):
        return Coded(False, new[:0]), 0
    shift = _MANTISSA_BITS.get(dtype, _NO_CONTEXT)
    base, keys, distances, counts = words.to_keys(before, after, positions, shift)
    symbols, bits = golomb.split(keys, distances, len(before))
    # Huffman coding never makes a symbol longer than its byte, and a row takes some 16 more.
    if len(symbols) + bits.nbytes + 16 >= len(new):
        return whole(new), len(positions)
    row = _Row(int(base), len(bits), counts.tolist())
    return Coded(row, bits.view(np.uint8), symbols), len(positions)


def encode(chunks: Sequence[Coded]) -> Bytes:
    counts = _counts([chunk.row for chunk in chunks])
    symbols = words.regroup(np.concatenate([chunk.symbols for chunk in chunks]), counts)
    streams = np.split(symbols, counts.sum(0).cumsum()[:-1])
    frames = [entropy.deflate(stream) if len(stream) else b"" for stream in streams]
    index = pack(_Index([chunk.row for chunk in chunks], frames))
    return concatenate([len(index).to_bytes(4, "little"), index, *(c.plain for c in chunks)])


def decode(body: Bytes, chunks: Sequence[Chunk]) -> Iterator[Coded]:
    """Undo `encode`. Every count is checked against its chunk before it is allocated."""
    cursor = 4 + int.from_bytes(body[:4].tobytes(), "little")
    index = unpack(body[4:cursor], _Index, "patch section")
    if len(index.rows) != len(chunks):
        raise FormatError(f"a section has {len(index.rows)} chunks, not {len(chunks)}")
    counts, lengths = _counts(index.rows), []
    entries = counts.sum(1).tolist()
    for row, count, (name, start, stop) in zip(index.rows, entries, chunks, strict=True):
        lengths.append(4 * row.words if isinstance(row, _Row) else row * (stop - start))
        if 2 * count > stop - start:
            raise FormatError(f"the patch claims more changes than {name!r} has weights")
    if cursor + sum(lengths) != len(body):
        raise FormatError("a section's length does not match its index")
    streams = zip(index.streams, counts.sum(0).tolist(), strict=True)
    by_class = concatenate(entropy.inflate(frame, total) for frame, total in streams if total)
    symbols = words.regroup(by_class, counts.T.copy())
    for row, length, count in zip(index.rows, lengths, entries, strict=True):
        yield Coded(row, body[cursor : cursor + length], symbols[:count])
        cursor, symbols = cursor + length, symbols[count:]


def resolve(coded: Coded, old: Bytes, dtype: str) -> Change:
    """Find the words that a chunk's coded changes speak of."""
    assert isinstance(coded.row, _Row)
    before = _padded(old)
    fits, keys, distances = golomb.join(
        coded.symbols, coded.plain.copy().view(np.uint32), len(before)
    )
    if fits:
        shift = _MANTISSA_BITS.get(dtype, _NO_CONTEXT)
        change = Change(*words.from_keys(before, keys, distances, shift, coded.row.base))
        if before.nbytes == len(old) or (change.positions < len(old) // 2).all():
            return change
    raise FormatError("the patch's changes do not fit their tensor")


def _counts(rows: Sequence[_Row | bool]) -> NDArray[np.int64]:
    """The number of changes by chunk and class."""
    return np.array(
        [row.counts if isinstance(row, _Row) else CLASSES * [0] for row in rows], np.int64
    )


def _padded(data: Bytes) -> Words:
    """The whole 16-bit words, filled up to a multiple of 64 with words of the top class."""
    own = words.of(data)
    if len(own) % LANES == 0 and own.flags.aligned:
        return own
    return np.concatenate([own, np.full(-len(own) % LANES, 0x7FFF, np.uint16)])
