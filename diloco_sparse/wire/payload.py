"""Encodes and decodes one island's update of one fragment."""

import struct
from collections.abc import Collection, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import cpu, golomb
from diloco_sparse.kernels.device import Floats, Ints, parallel_map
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


EMPTY = Block()


class Payload(NamedTuple):
    """An update of one fragment: a block for each chunk, and the buffers that changed."""

    blocks: list[Block]
    buffers: dict[int, bytes]
    """The raw bytes of each module buffer that changed, by its index in the fragment."""
    statistics: Sequence[Block] = ()
    """What the library's own outer step tells the other islands."""
    version: int = VERSION

    def only(self, indices: Collection[int]) -> "Payload":
        """A payload with only the blocks at these indices, and nothing else."""
        return Payload([b if i in indices else EMPTY for i, b in enumerate(self.blocks)], {})

    def is_within(self, indices: Collection[int]) -> bool:
        return all(block.is_empty or i in indices for i, block in enumerate(self.blocks))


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


class _Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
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
    sizes, every = table.sizes, (*payload.blocks, *payload.statistics)
    blocks = {i: block for i, block in enumerate(every) if not block.is_empty}
    coded = parallel_map(
        lambda i: golomb.split(blocks[i].keys, blocks[i].levels, sizes[i]), list(blocks)
    )
    rows: list[tuple[int, int, int] | None] = [None] * len(sizes)
    for (i, block), (_, words) in zip(blocks.items(), coded, strict=True):
        rows[i] = len(block.keys), len(words), len(block.floats)  # A `_Row` would add its exponent.
    symbols = concatenate(symbols for symbols, _ in coded)
    index = pack([rows, payload.buffers, VERSION, table.parts])
    plain = *(block.floats for block in blocks.values()), *(words for _, words in coded)
    return concatenate([*plain, deflate(symbols), index, _TRAILER.pack(len(index))])


def decode(data: Bytes, table: Table, version_1: Table | None = None) -> Payload:
    """Undo `encode`, and check every count before it is allocated.

    A stored payload of format version 1 is read by the table that is given for it.
    """
    index, data = _split_index(data, table)
    if index.version == 1 and version_1 is not None:
        table = version_1
    elif index.version != VERSION:
        raise FormatError(f"the payload has format version {index.version}, not {VERSION}")
    _check_index(index, table)
    sizes = table.sizes
    rows = [(i, row) for i, row in enumerate(index.rows) if row is not None]
    ends = np.cumsum([(0, 0, 0), *((r.entries, r.words, r.floats) for _, r in rows)], axis=0)
    entry_count, word_count, float_count = ends[-1].tolist()
    boundary = 4 * (float_count + word_count)
    if boundary > len(data):
        raise FormatError("the payload is shorter than its index says")
    plain = np.require(data[:boundary].view(np.uint32), requirements=["ALIGNED", "WRITEABLE"])
    floats, words = plain[:float_count].view(np.float32), plain[float_count:]
    symbols = inflate(data[boundary:], entry_count)
    blocks = [EMPTY] * len(sizes)

    def read(nth: int) -> None:
        i, row = rows[nth]
        entries_at, words_at, floats_at = map(slice, ends[nth], ends[nth + 1])
        fits, keys, levels = golomb.join(symbols[entries_at], words[words_at], sizes[i])
        if not fits:
            raise FormatError(f"the entries of chunk {i} do not fit it")
        if row.floats and not cpu.bounded(floats[floats_at]):
            raise FormatError(f"chunk {i} holds a non-finite value")
        blocks[i] = Block(keys, levels, floats[floats_at], row.exponent)

    parallel_map(read, range(len(rows)))
    count = len(table.chunks)
    return Payload(blocks[:count], index.buffers, blocks[count:], index.version)


def _split_index(data: Bytes, table: Table) -> tuple[_Index, Bytes]:
    end = len(data) - _TRAILER.size
    if end < 0:
        raise FormatError("the payload is cut short")
    (length,) = _TRAILER.unpack(data[end:].data)
    if length > min(end, table.max_index_size):
        raise FormatError(f"the payload claims an index of {length} bytes")
    return unpack(data[end - length : end], _Index, "payload index"), data[: end - length]


def _check_index(index: _Index, table: Table) -> None:
    sizes = table.sizes
    if index.parts != table.parts:
        raise FormatError("the payload is of other parts of the tensors than this rank holds")
    if len(index.rows) != len(sizes):
        raise FormatError(f"the payload has {len(index.rows)} chunks, not {len(sizes)}")
    for i, (row, size) in enumerate(zip(index.rows, sizes, strict=True)):
        if row is not None and max(row.entries, row.floats) > size:
            raise FormatError(f"chunk {i} claims more values than its {size} weights")
    for i, raw in index.buffers.items():
        if not 0 <= i < len(table.buffers) or len(raw) != table.buffers[i]:
            raise FormatError(f"the payload's buffer {i} is unknown or has the wrong size")
