"""Encodes and decodes the changes in one section of a patch."""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import golomb
from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.patch_cpu import Words
from diloco_sparse.kernels.simd import CLASSES, LANES
from diloco_sparse.patches import narrow
from diloco_sparse.patches.narrow import Narrow
from diloco_sparse.patches.schema import CHUNK, Chunk
from diloco_sparse.wire.primitives import (
    Bytes,
    as_bytes,
    concatenate,
    deflate,
    inflate,
    pack,
    unpack,
)

_MANTISSA_BITS = {"BF16": 7, "F16": 10}
_DENSE = 16
"""Where more than one 8-bit value in so many has changed, XOR may be smaller."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=CHUNK)]


class _Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A sparsely coded chunk: its base exponent, 32-bit words of raw bits, and changes by class."""

    base: Annotated[int, msgspec.Meta(ge=0, le=255)]
    words: _Count
    counts: Annotated[list[_Count], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class _Index(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    rows: list[_Row | bool | _Count]
    """False if unchanged, True if sent whole, or the length of its compressed XOR with the old."""
    streams: Annotated[list[bytes], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class CodedChunk(NamedTuple):
    """One chunk after Golomb coding, and before its symbols are Huffman coded."""

    row: _Row | bool | int
    plain: Bytes
    """The bytes that are stored as they are: the raw bits of its codes, or the whole chunk."""
    symbols: Bytes = np.empty(0, np.uint8)


_UNCHANGED = CodedChunk(False, np.empty(0, np.uint8))


class SparseWrite(NamedTuple):
    """New values for some of a chunk's 16-bit words."""

    positions: Ints
    values: Words


class UlpDeltas(NamedTuple):
    """A chunk's changes in units in the last place. Only the old words give their positions."""

    base: int
    keys: Ints
    ulps: Ints


class Change(NamedTuple):
    """A coded chunk, and how many of its words, or of its narrow values, changed."""

    coded: CodedChunk
    changed: int
    positions: Ints | None = None
    """The words that changed, if writing those alone turns the old chunk into the new."""


def shift(dtype: str) -> int:
    """The right shift from a word's magnitude to its exponent. For other dtypes that gives 0."""
    return _MANTISSA_BITS.get(dtype, 15)


def whole(new: Bytes) -> CodedChunk:
    return CodedChunk(True, new)


def code(old: Bytes, new: Bytes, dtype: str) -> Change:
    """Code the changes in a chunk."""
    if dtype in narrow.FORMATS:
        return _code_narrow(old, new, narrow.FORMATS[dtype])
    before, after = _padded(old), _padded(new)
    positions = cpu.diff(before, after)
    if len(old) % 2 and old[-1] != new[-1]:
        return Change(whole(new), len(positions) + 1)
    if not len(positions):
        return Change(_UNCHANGED, 0)
    base, keys, ulps, counts = cpu.to_keys(before, after, positions, shift(dtype))
    coded = code_deltas(UlpDeltas(int(base), keys, ulps), counts, len(new))
    # A symbol takes at most a byte after Huffman coding, and the row about 16 bytes.
    if len(coded.symbols) + len(coded.plain) + 16 >= len(new):
        return Change(whole(new), len(positions))
    return Change(coded, len(positions), positions)


def _code_narrow(old: Bytes, new: Bytes, form: Narrow) -> Change:
    """Where the changes are dense, or the values may not be floats, XOR is tried too."""
    before, after = form.widen(old), form.widen(new)
    positions = cpu.diff(before, after)
    if not len(positions):
        return Change(_UNCHANGED, 0)
    base, keys, ulps, counts = cpu.to_keys(before, after, positions, form.shift)
    coded = code_deltas(UlpDeltas(int(base), keys, ulps), counts, 2 * form.count(len(new)))
    options = [(len(new), whole(new))]
    if len(positions) < len(new) // 2:
        options.append((len(deflate(coded.symbols)) + len(coded.plain) + 16, coded))
    if form.bits == 4 or len(positions) > len(new) // _DENSE:
        xor = as_bytes(zstandard.compress((old ^ new).data, 1))
        options.append((len(xor), CodedChunk(len(xor), xor)))
    return Change(min(options, key=lambda option: option[0])[1], len(positions))


def code_deltas(deltas: UlpDeltas, counts: Ints, nbytes: int) -> CodedChunk:
    """Code the deltas of a chunk of `nbytes` bytes, given their number in each class."""
    if not len(deltas.keys):
        return _UNCHANGED
    symbols, bits = golomb.split(deltas.keys, deltas.ulps, _padded_length(nbytes))
    return CodedChunk(_Row(deltas.base, len(bits), counts.tolist()), bits.view(np.uint8), symbols)


def encode(chunks: Sequence[CodedChunk]) -> Bytes:
    counts = _counts([chunk.row for chunk in chunks])
    symbols = cpu.regroup(np.concatenate([chunk.symbols for chunk in chunks]), counts)
    streams = np.split(symbols, counts.sum(0).cumsum()[:-1])
    frames = [deflate(stream) if len(stream) else b"" for stream in streams]
    index = pack(_Index([chunk.row for chunk in chunks], frames))
    return concatenate([len(index).to_bytes(4, "little"), index, *(c.plain for c in chunks)])


def decode(body: Bytes, chunks: Sequence[Chunk]) -> Iterator[CodedChunk]:
    """Undo `encode`. Every count is checked against its chunk before it is allocated."""
    cursor = 4 + int.from_bytes(body[:4].tobytes(), "little")
    index = unpack(body[4:cursor], _Index, "patch section")
    if len(index.rows) != len(chunks):
        raise FormatError(f"a section has {len(index.rows)} chunks, not {len(chunks)}")
    counts, lengths = _counts(index.rows), []
    entries = counts.sum(1).tolist()
    for row, count, (name, start, stop) in zip(index.rows, entries, chunks, strict=True):
        whole_length = stop - start if row is True else 0 if isinstance(row, _Row) else row
        lengths.append(4 * row.words if isinstance(row, _Row) else whole_length)
        if 2 * count > stop - start:
            raise FormatError(f"the patch claims more changes than {name!r} has weights")
    if cursor + sum(lengths) != len(body):
        raise FormatError("a section's length does not match its index")
    streams = zip(index.streams, counts.sum(0).tolist(), strict=True)
    by_class = concatenate(inflate(frame, total) for frame, total in streams if total)
    symbols = cpu.regroup(by_class, counts.T.copy())
    for row, length, count in zip(index.rows, lengths, entries, strict=True):
        yield CodedChunk(row, body[cursor : cursor + length], symbols[:count])
        cursor, symbols = cursor + length, symbols[count:]


def decode_deltas(coded: CodedChunk, nbytes: int) -> UlpDeltas:
    """Undo `code_deltas`. Keys in the padding, which are the highest, are refused."""
    if not isinstance(coded.row, _Row):
        raise FormatError("the patch has an XOR for a tensor that takes none")
    bits = coded.plain.copy().view(np.uint32)
    fits, keys, ulps = golomb.join(coded.symbols, bits, _padded_length(nbytes))
    if not fits or (keys[-1:] >= nbytes // 2).any():
        raise FormatError("the patch's changes do not fit their tensor")
    return UlpDeltas(coded.row.base, keys, ulps)


def resolve(deltas: UlpDeltas, old: Bytes, dtype: str) -> SparseWrite:
    """Turn a chunk's deltas into positions and new values, given its old bytes."""
    base, keys, ulps = deltas
    return SparseWrite(*cpu.from_keys(_padded(old), keys, ulps, shift(dtype), base))


def resolve_narrow(coded: CodedChunk, old: Bytes, form: Narrow) -> SparseWrite | Bytes:
    """Undo `_code_narrow`, given the chunk's old bytes."""
    if not isinstance(coded.row, _Row):
        return old ^ inflate(coded.plain, len(old))
    base, keys, ulps = decode_deltas(coded, 2 * form.count(len(old)))
    positions, words = cpu.from_keys(form.widen(old), keys, ulps, form.shift, base)
    new = form.written(old, positions, words)
    if len(new) % 2:
        return new
    touched = positions // (16 // form.bits)
    return SparseWrite(touched, cpu.as_words(new)[touched])


def _counts(rows: Sequence[_Row | bool | int]) -> NDArray[np.int64]:
    """The number of changes by chunk and class."""
    return np.array(
        [row.counts if isinstance(row, _Row) else CLASSES * [0] for row in rows], np.int64
    )


def _padded_length(nbytes: int) -> int:
    return -(-(nbytes // 2) // LANES) * LANES


def _padded(data: Bytes) -> Words:
    """The whole 16-bit words, filled up to a multiple of 64 with words of the top class."""
    words = cpu.as_words(data)
    if len(words) % LANES == 0 and words.flags.aligned:
        return words
    return np.concatenate([words, np.full(-len(words) % LANES, 0x7FFF, np.uint16)])
