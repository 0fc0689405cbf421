"""Encodes and decodes one island's update of one fragment."""

import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import golomb
from diloco_sparse.kernels.device import Floats, Ints, parallel_ranges
from diloco_sparse.kernels.table import MAX_VALUE, Deltas, Ragged
from diloco_sparse.wire.primitives import Bytes, concatenate, deflate, inflate, pack, unpack

VERSION = 2
_TRAILER = struct.Struct("<I")

_Count = Annotated[int, msgspec.Meta(ge=0, le=golomb.MAX_WORDS_PER_ENTRY * golomb.MAX_SIZE)]
_Exponent = Annotated[int, msgspec.Meta(ge=-100, le=60)]


class Block(NamedTuple):
    """What is sent of one chunk of weights. The compressor gives it its meaning."""

    keys: Ints = np.empty(0, np.int32)
    """The entries' indices, in rising order and below the chunk's size."""
    levels: Ints = np.empty(0, np.int32)
    """An integer for each key, which is not zero and at most 2^16 in magnitude."""
    floats: Floats = np.empty(0, np.float32)
    """Values that are sent as they are, at most one for each weight."""
    exponent: int = 0
    """Only format version 1 has this."""

    @property
    def is_empty(self) -> bool:
        return not len(self.keys) and not len(self.floats)

    def flaw(self, key_limit: int) -> str | None:
        """What keeps this block from being coded, if anything does."""
        for name, dtype in ("keys", "int32"), ("levels", "int32"), ("floats", "float32"):
            array = getattr(self, name)
            if not isinstance(array, np.ndarray) or array.dtype != dtype or array.ndim != 1:
                return f"{name} must be a flat numpy array of {dtype}"
        if (np.diff(self.keys, prepend=-1, append=key_limit) <= 0).any():
            return f"keys must rise, from 0 to below {key_limit}"
        sizes = np.abs(self.levels)
        if len(sizes) != len(self.keys) or not ((sizes > 0) & (sizes <= 2**16)).all():
            return "each key needs one non-zero level, within 2^16"
        return f"it may have at most {key_limit} floats" if len(self.floats) > key_limit else None


@dataclass(frozen=True, eq=False)
class Blocks:
    """A block for each chunk, with the arrays of each kind end to end."""

    keys: Ragged
    levels: Ragged
    floats: Ragged
    exponents: Sequence[int] = ()

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> "Blocks":
        listed: list[Any] = list(blocks)
        keys, levels = (Ragged.of([block[i] for block in listed], np.int32) for i in (0, 1))
        return cls(keys, levels, Ragged.of([block.floats for block in listed], np.float32))

    def __iter__(self) -> Iterator[Block]:
        kinds = self.keys, self.levels, self.floats
        parts = ([flat[a:b] for a, b in pairwise(offsets.tolist())] for flat, offsets in kinds)
        return map(Block, *parts, self.exponents or [0] * len(self.keys.offsets))

    @property
    def filled(self) -> NDArray[np.bool_]:
        """Which blocks are not empty."""
        return self.keys.sizes + self.floats.sizes > 0

    def over(self, others: "Blocks | None", chosen: Collection[int]) -> "Blocks":
        """The blocks that have the chosen indices, and elsewhere the others' or none."""
        pairs = enumerate(zip(self, others or repeat(Block()), strict=False))
        return Blocks.of(own if i in chosen else other for i, (own, other) in pairs)


class Payload(NamedTuple):
    """An update of one fragment: a block for each chunk, and the buffers that changed."""

    blocks: Blocks
    buffers: dict[int, bytes]
    """The raw bytes of each module buffer that changed, by its index in the fragment."""
    statistics: Sequence[Block] = ()
    """What the library's own outer step tells the other islands."""
    version: int = VERSION
    joined: Callable[[int], Deltas] | None = None
    """If the sender has other chunks: its values on the receiver's, given the sender's slot."""


class Table(NamedTuple):
    """What sender and receiver know of a payload beforehand. Every count is checked against it."""

    chunks: Sequence[int]
    """The keys of each chunk's block lie below these."""
    buffers: Sequence[int] = ()
    """The bytes of each buffer."""
    statistics: Sequence[int] = ()
    """The keys of each block of statistics lie below these."""
    parts: bytes = b""
    """Which parts of the whole tensors the chunks are cut from, unless that is all of them."""

    @property
    def sizes(self) -> list[int]:
        return [*self.chunks, *self.statistics]

    @property
    def max_index_size(self) -> int:
        return self.bare_size + 17 * len(self.sizes)

    @property
    def max_size(self) -> int:
        """A bound on the length of a payload."""
        return 9 * sum(self.sizes) + self.max_index_size + 256

    @property
    def bare_size(self) -> int:
        """A bound on the length of a payload that has no entries."""
        return 40 + len(self.sizes) + len(self.parts) + 10 * len(self.buffers) + sum(self.buffers)


class _Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    entries: _Count
    words: _Count
    floats: _Count
    exponent: _Exponent = 0


class _Index(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    rows: list[_Row | None]
    """None for a block of which nothing is sent."""
    buffers: dict[int, bytes]
    version: int = 1
    parts: bytes = b""


def encode(payload: Payload, table: Table) -> Bytes:
    padded = [*payload.statistics, *[Block()] * len(table.statistics)][: len(table.statistics)]
    parts = _split(payload.blocks, table.chunks), _split(Blocks.of(padded), table.statistics)
    rows, floats, words, symbols = ([*first, *second] for first, second in zip(*parts, strict=True))
    index = pack([rows, payload.buffers, VERSION, table.parts])
    frame = deflate(concatenate(symbols))
    return concatenate([*floats, *words, frame, index, _TRAILER.pack(len(index))])


def _split(blocks: Blocks, sizes: Sequence[int]) -> tuple[list[Any], ...]:
    """The blocks' rows in the index, and the pieces of their floats, words and symbols."""
    (keys, offsets), limits = blocks.keys, np.array(sizes, np.int64)
    symbols = np.empty(offsets[-1], np.uint8)

    def split(chunks: slice) -> tuple[Any, Any]:
        own = offsets[chunks.start : chunks.stop + 1]
        return golomb.split_all(keys, blocks.levels.flat, own, limits[chunks], symbols)

    words, counts = zip(*parallel_ranges(split, offsets), strict=True)
    columns = np.stack([blocks.keys.sizes, np.concatenate(counts), blocks.floats.sizes]).tolist()
    rows = zip(*columns, strict=True)  # Unlike lists, tuples set off no full garbage collection.
    return [row if any(row) else None for row in rows], [blocks.floats.flat], [*words], [symbols]


def decode(data: Bytes, table: Table, version_1: Table | None = None) -> Payload:
    """Undo `encode`, and check every count before it is allocated.

    A stored payload of format version 1 is read by the table that is given for it.
    """
    index, data = _split_index(data, table.max_index_size)
    if index.version == 1 and version_1 is not None:
        table = version_1
    elif index.version != VERSION:
        raise FormatError(f"the payload has format version {index.version}, not {VERSION}")
    listed = [astuple(row) if row else (0, 0, 0, 0) for row in index.rows]
    rows = np.array(listed, np.int64).reshape(-1, 4)
    _check_index(index, rows, table)
    offsets, sizes = np.pad(rows[:, :3], ((1, 0), (0, 0))).cumsum(0), np.array(table.sizes, int)
    entry_count, word_count, float_count = offsets[-1].tolist()
    boundary = 4 * (float_count + word_count)
    if boundary > len(data):
        raise FormatError("the payload is shorter than its index says")
    plain = np.require(data[:boundary].view(np.uint32), requirements=["ALIGNED", "WRITEABLE"])
    floats, words = plain[:float_count].view(np.float32), plain[float_count:]
    if not -MAX_VALUE <= floats.min(initial=0) <= floats.max(initial=0) <= MAX_VALUE:
        raise FormatError("the payload holds a non-finite value")
    symbols = inflate(data[boundary:], entry_count)
    keys, levels = np.empty((2, entry_count), np.int32)

    def join(chunks: slice) -> bool:
        own = offsets[chunks.start : chunks.stop + 1]
        return golomb.join_all(symbols, words, own, sizes[chunks], keys, levels)

    if not all(parallel_ranges(join, offsets[:, 0])):
        raise FormatError("the entries of a chunk do not fit it")

    def blocks(start: int, stop: int) -> Blocks:
        ends, kinds = offsets[start : stop + 1].T, ((keys, 0), (levels, 0), (floats, 2))
        parts = [Ragged(flat[ends[i, 0] : ends[i, -1]], ends[i] - ends[i, 0]) for flat, i in kinds]
        return Blocks(parts[0], parts[1], parts[2], rows[start:stop, 3].tolist())

    statistics = list(blocks(count := len(table.chunks), len(rows)))
    return Payload(blocks(0, count), index.buffers, statistics, index.version)


def parts_of(data: Bytes, limit: int) -> bytes:
    """The `parts` of the table that a payload was coded by. Its index may have `limit` bytes."""
    return _split_index(data, limit)[0].parts


def _split_index(data: Bytes, limit: int) -> tuple[_Index, Bytes]:
    end = len(data) - _TRAILER.size
    if end < 0:
        raise FormatError("the payload is cut short")
    (length,) = _TRAILER.unpack(data[end:].data)
    if length > min(end, limit):
        raise FormatError(f"the payload claims an index of {length} bytes")
    return unpack(data[end - length : end], _Index, "payload index"), data[: end - length]


def _check_index(index: _Index, rows: NDArray[np.int64], table: Table) -> None:
    sizes = table.sizes
    if index.parts != table.parts:
        raise FormatError("the payload is of other parts of the tensors than this rank holds")
    if len(index.rows) != len(sizes):
        raise FormatError(f"the payload has {len(index.rows)} chunks, not {len(sizes)}")
    for i in np.flatnonzero(np.maximum(rows[:, 0], rows[:, 2]) > sizes).tolist():
        raise FormatError(f"chunk {i} claims more values than its {sizes[i]} weights")
    for i, raw in index.buffers.items():
        if not 0 <= i < len(table.buffers) or len(raw) != table.buffers[i]:
            raise FormatError(f"the payload's buffer {i} is unknown or has the wrong size")
