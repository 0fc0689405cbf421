"""The changes in one section's chunks <-> bytes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import golomb
from diloco_sparse.kernels.arrays import Ints
from diloco_sparse.kernels.patch import cpu as words
from diloco_sparse.kernels.patch.cpu import Words
from diloco_sparse.kernels.patch.simd import CLASSES, LANES
from diloco_sparse.patches.tensors.tensor_bytes import CHUNK, Chunk
from diloco_sparse.wire import entropy
from diloco_sparse.wire.byte_arrays import Bytes, concatenate
from diloco_sparse.wire.headers import pack, unpack

_MANTISSA_BITS = {"BF16": 7, "F16": 10}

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


_UNCHANGED = Coded(False, np.empty(0, np.uint8))


class Change(NamedTuple):
    """Some new words of a chunk."""

    positions: Ints
    values: Words


class Moves(NamedTuple):
    """A `Change` as a patch tells it, which means nothing without the old words."""

    base: int
    keys: Ints
    distances: Ints


def shift(dtype: str) -> int:
    """Takes a word's magnitude to its exponent. In other dtypes all words are of one class."""
    return _MANTISSA_BITS.get(dtype, 15)


def whole(new: Bytes) -> Coded:
    return Coded(True, new)


def code(old: Bytes, new: Bytes, dtype: str) -> tuple[Coded, int]:
    """Returns a chunk's changes, and how many words they touch."""
    before, after = _padded(old), _padded(new)
    positions = words.diff(before, after)
    if len(old) % 2 and old[-1] != new[-1]:
        return whole(new), len(positions) + 1
    if not len(positions):
        return _UNCHANGED, 0
    base, keys, distances, counts = words.to_keys(before, after, positions, shift(dtype))
    coded = code_moves(Moves(int(base), keys, distances), counts, len(new))
    # Huffman coding never makes a symbol longer than its byte, and a row takes some 16 more.
    smaller = len(coded.symbols) + len(coded.plain) + 16 < len(new)
    return coded if smaller else whole(new), len(positions)


def code_moves(moves: Moves, counts: Ints, nbytes: int) -> Coded:
    """Code the moves in a chunk of this size, given how many there are in each class."""
    if not len(moves.keys):
        return _UNCHANGED
    symbols, bits = golomb.split(moves.keys, moves.distances, _padded_length(nbytes))
    return Coded(_Row(moves.base, len(bits), counts.tolist()), bits.view(np.uint8), symbols)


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


def decode_moves(coded: Coded, nbytes: int) -> Moves:
    """Undo `code_moves`. The padding has the highest keys, and they are refused."""
    assert isinstance(coded.row, _Row)
    bits = coded.plain.copy().view(np.uint32)
    fits, keys, distances = golomb.join(coded.symbols, bits, _padded_length(nbytes))
    if not fits or (keys[-1:] >= nbytes // 2).any():
        raise FormatError("the patch's changes do not fit their tensor")
    return Moves(coded.row.base, keys, distances)


def resolve(moves: Moves, old: Bytes, dtype: str) -> Change:
    """Find the words that a chunk's moves speak of."""
    base, keys, distances = moves
    return Change(*words.from_keys(_padded(old), keys, distances, shift(dtype), base))


def _counts(rows: Sequence[_Row | bool]) -> NDArray[np.int64]:
    """The number of changes by chunk and class."""
    return np.array(
        [row.counts if isinstance(row, _Row) else CLASSES * [0] for row in rows], np.int64
    )


def _padded_length(nbytes: int) -> int:
    return -(-(nbytes // 2) // LANES) * LANES


def _padded(data: Bytes) -> Words:
    """The whole 16-bit words, filled up to a multiple of 64 with words of the top class."""
    own = words.of(data)
    if len(own) % LANES == 0 and own.flags.aligned:
        return own
    return np.concatenate([own, np.full(-len(own) % LANES, 0x7FFF, np.uint16)])
