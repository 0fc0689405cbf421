"""The bytes of a patch: envelopes for its head, for each section of chunks, and for its tail."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import golomb, patch_cpu
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.patch_cpu import CLASSES, LANES, Words
from diloco_sparse.keys import followers_key
from diloco_sparse.patches.tensors import CHUNK, Chunk, Schema, SparseWrite, sections_of
from diloco_sparse.wire import envelope, primitives
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, BytesLike, concatenate, digest, pack, unpack

MAGIC, VERSION, MAX_HEAD = b"DLCPATCH", 2, 2**27
_DENSE = 16
"""Where more than one 8-bit value in so many has changed, XOR may be smaller."""
_ROW_SIZE = 16
"""About how many bytes a `_Row` takes."""
_NOTHING = np.empty(0, np.uint8)

_Digest = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=CHUNK)]
Attached = dict[str, bytes | tuple[bytes]]
"""The result's safetensors headers and other files: the bytes, or `(digest,)` if unchanged."""


class Record(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A struct that is stored as the array of its fields."""


class _Head(Record, frozen=True):
    schema: Schema
    files: Attached
    nonce: bytes = b""


class Tail(Record, frozen=True):
    base: _Digest | None
    """The digest of the old weights. It is None in a snapshot, which needs no base."""
    result: _Digest
    changed: int
    """How many 16-bit words, or narrow values, differ."""


class _Row(Record, frozen=True):
    """A sparsely coded chunk: its base exponent, 32-bit words of raw bits, and changes by class."""

    base: Annotated[int, msgspec.Meta(ge=0, le=255)]
    words: _Count
    counts: Annotated[list[_Count], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class _Index(Record, frozen=True):
    rows: list[_Row | bool | _Count]
    """False if unchanged, True if sent whole, or the length of its compressed XOR with the old."""
    streams: Annotated[list[bytes], msgspec.Meta(min_length=CLASSES, max_length=CLASSES)]


class Coded(NamedTuple):
    """One chunk after Golomb coding, and before its symbols are Huffman coded."""

    row: _Row | bool | int
    plain: Bytes = _NOTHING
    """The bytes that are stored as they are: the raw bits of its codes, or the whole chunk."""
    symbols: Bytes = _NOTHING


class UlpDeltas(NamedTuple):
    """A chunk's changes in units in the last place. Only the old words give their positions."""

    shift: int
    base: int
    keys: Ints
    ulps: Ints


Edit = SparseWrite | UlpDeltas | Bytes
"""What a patch does to a chunk: new words, deltas for a GPU to resolve, or all its new bytes."""


class Coder(NamedTuple):
    """Codes the chunks of one dtype. A narrow value, of 8 or 4 bits, is widened to a word."""

    bits: int = 16
    shift: int = 15
    """The right shift from a value's magnitude to its exponent. The default leaves none."""

    def encode(self, old: Bytes, new: Bytes) -> tuple[Coded, int, Ints | None]:
        """Also count the changes, and give the words to write unless the whole chunk must be."""
        before, after = self._words(old), self._words(new)
        positions = patch_cpu.diff(before, after)
        whole, changed = Coded(True, new), len(positions)
        if self.bits == 16 and len(old) % 2 and old[-1] != new[-1]:
            return whole, changed + 1, None
        if not changed:
            return Coded(False), 0, None
        base, keys, ulps, counts = patch_cpu.to_keys(before, after, positions, self.shift)
        coded = self.encode_deltas(base, keys, ulps, counts, len(new))
        if self.bits == 16:  # A symbol takes at most a byte after Huffman coding.
            is_smaller = len(coded.symbols) + len(coded.plain) + _ROW_SIZE < len(new)
            return (coded, changed, positions) if is_smaller else (whole, changed, None)
        options = [(len(new), whole)]
        if changed < len(new) // 2:
            size = len(primitives.deflate(coded.symbols)) + len(coded.plain) + _ROW_SIZE
            options.append((size, coded))
        if self.bits == 4 or changed > len(new) // _DENSE:  # Packed values may not be floats.
            xor = concatenate([zstandard.compress((old ^ new).data, 1)])
            options.append((len(xor), Coded(len(xor), xor)))
        return min(options, key=lambda option: option[0])[1], changed, None

    def encode_deltas(self, base: int, keys: Ints, ulps: Ints, counts: Ints, nbytes: int) -> Coded:
        """Code what `to_keys` gives for a chunk of `nbytes` bytes."""
        if not len(keys):
            return Coded(False)
        symbols, bits = golomb.split(keys, ulps, self._padded_count(nbytes))
        return Coded(_Row(int(base), len(bits), counts.tolist()), bits.view(np.uint8), symbols)

    def decode(self, coded: Coded, old: Bytes | None, nbytes: int) -> Edit | None:
        """Undo `encode`. Deltas stay unresolved if the old bytes are on a GPU, and so not given."""
        if isinstance(row := coded.row, bool):
            return coded.plain if row else None
        if isinstance(row, int):
            if self.bits == 16 or old is None:
                raise FormatError("the patch has an XOR for a tensor that takes none")
            return old ^ primitives.inflate(coded.plain, nbytes)
        bits = coded.plain.copy().view(np.uint32)
        fits, keys, ulps = golomb.join(coded.symbols, bits, self._padded_count(nbytes))
        if not fits or (keys[-1:] >= 8 * nbytes // self.bits).any():  # The padding ranks last.
            raise FormatError("the patch's changes do not fit their tensor")
        deltas = UlpDeltas(self.shift, row.base, keys, ulps)
        if old is None:
            return deltas
        positions, words = patch_cpu.from_keys(self._words(old), *deltas)
        if self.bits == 16:
            return SparseWrite(positions, words)
        patch_cpu.scatter_narrow(new := old.copy(), positions, words, self.bits)
        touched = positions // (16 // self.bits)
        return new if nbytes % 2 else SparseWrite(touched, patch_cpu.as_words(new)[touched])

    def _padded_count(self, nbytes: int) -> int:
        return -(-(8 * nbytes // self.bits) // LANES) * LANES

    def _words(self, data: Bytes) -> Words:
        """The whole values as words, filled up to a multiple of 64 with words of the top class."""
        if self.bits < 16:
            values = data if self.bits == 8 else np.stack([data & 15, data >> 4], axis=1).ravel()
            return patch_cpu.widen(values, self.bits)
        words = patch_cpu.as_words(data)
        if len(words) % LANES == 0 and words.flags.aligned:
            return words
        return np.concatenate([words, np.full(-len(words) % LANES, 0x7FFF, np.uint16)])


def coder_for(dtype: str, version: int = VERSION) -> Coder:
    """Checkpoints hold packed 4-bit weights as integers, as often as in a dtype of their own."""
    if version > 1 and dtype in ("F4", "U8", "I8", "I32"):
        return Coder(4, 0)
    if version > 1 and dtype.startswith("F8"):
        return Coder(8, {"E4M3": 3, "E5M2": 2, "E8M0": 7}[dtype[3:7]])
    return Coder(16, {"BF16": 7, "F16": 10}.get(dtype, 15))


def encode_section(chunks: Sequence[Coded]) -> Bytes:
    rows = [chunk.row for chunk in chunks]
    counts = _counts(rows)
    symbols = _regroup(np.concatenate([chunk.symbols for chunk in chunks]), counts)
    streams = np.split(symbols, counts.sum(0).cumsum()[:-1])
    index = pack(_Index(rows, [primitives.deflate(each) if len(each) else b"" for each in streams]))
    return concatenate([len(index).to_bytes(4, "little"), index, *(c.plain for c in chunks)])


def decode_section(body: Bytes, chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, Coded]]:
    """Undo `encode_section`. Every count is checked against its chunk before it is allocated."""
    cursor = 4 + int.from_bytes(body[:4].tobytes(), "little")
    index = unpack(body[4:cursor], _Index, "patch section")
    if len(index.rows) != len(chunks):
        raise FormatError(f"a section has {len(index.rows)} chunks, not {len(chunks)}")
    counts, lengths = _counts(index.rows), []
    entries = counts.sum(1).tolist()
    for row, count, (name, _, size) in zip(index.rows, entries, chunks, strict=True):
        lengths.append(4 * row.words if isinstance(row, _Row) else size if row is True else row)
        if 2 * count > size:
            raise FormatError(f"the patch claims more changes than {name!r} has weights")
    if cursor + sum(lengths) != len(body):
        raise FormatError("a section's length does not match its index")
    streams = zip(index.streams, counts.sum(0).tolist(), strict=True)
    by_class = concatenate(primitives.inflate(frame, total) for frame, total in streams if total)
    symbols = _regroup(by_class, counts.T)
    for chunk, row, length, count in zip(chunks, index.rows, lengths, entries, strict=True):
        yield chunk, Coded(row, body[cursor : cursor + length], symbols[:count])
        cursor, symbols = cursor + length, symbols[count:]


def _regroup(symbols: Bytes, counts: NDArray[np.int64]) -> Bytes:
    """Transpose runs of symbols from row-major to column-major order. `counts` has the lengths."""
    ends = counts.cumsum().reshape(counts.shape)
    runs = np.stack([ends - counts, ends]).T.reshape(-1, 2).tolist()
    return np.concatenate([symbols[start:end] for start, end in runs])


def _counts(rows: Sequence[_Row | bool | int]) -> NDArray[np.int64]:
    """The number of changes by chunk and class."""
    return np.array([r.counts if isinstance(r, _Row) else CLASSES * [0] for r in rows], np.int64)


class Writer:
    """Makes the frames of one patch. Sections may be framed on any thread."""

    def __init__(self, schema: Schema, files: Attached, key: bytes | None) -> None:
        # Under a key, the nonce keeps the sections of two patches from being mixed.
        head = pack(_Head(schema, files, secrets.token_bytes(16) if key else b""))
        if len(head) > MAX_HEAD:
            raise FormatError(f"the names and attached files take more than {MAX_HEAD} bytes")
        head, self._key = zstandard.compress(head), key
        self._id = digest(head)
        self.start = concatenate([MAGIC, bytes([VERSION]), self.frame(-1, head)])

    def frame(self, index: int, body: BytesLike) -> Bytes:
        """Frame the section with this index. The head comes before them, and the tail after."""
        message = envelope.wrap(body, _message_id(self._id, index), self._key)
        return concatenate([len(message).to_bytes(4, "little"), message])


class Patch:
    """A parsed patch. Its head and tail are verified at once, and each section when read."""

    def __init__(self, data: BytesLike, key: bytes | None) -> None:
        raw = np.frombuffer(data, np.uint8)
        if raw[: len(MAGIC)].tobytes() != MAGIC or len(raw) == len(MAGIC):
            raise FormatError("this is not a diloco_sparse patch")
        self.version, self.size = int(raw[len(MAGIC)]), len(raw)
        if not 1 <= self.version <= VERSION:
            raise FormatError(f"the patch has format {self.version}; this release reads {VERSION}")
        frame, rest = _split(raw[len(MAGIC) + 1 :])
        compressed, self._key = unwrap(frame, _message_id(b"", -1), key)
        head = unpack(primitives.inflate(compressed, MAX_HEAD, exact=False), _Head, "patch head")
        self._id, self.schema, self.files = digest(compressed), head.schema, head.files
        self.nbytes = sum(layout.nbytes for layout in self.schema.values())
        # Each chunk takes at least one byte of the patch, which limits the size of a valid schema.
        if self.nbytes > len(raw) * CHUNK or list(self.schema) != sorted(self.schema):
            raise FormatError("the patch's table of tensors is malformed")
        self.sections, self._frames = sections_of(self.schema), []
        for _ in range(len(self.sections) + 1):
            frame, rest = _split(rest)
            self._frames.append(frame)
        if len(rest):
            raise FormatError("the patch has bytes after its end")
        tail = unpack(self.body(len(self.sections)), Tail, "patch tail")
        self.base, self.result, self.changed = tail.base, tail.result, tail.changed
        if self.base is None and self.nbytes > len(raw):
            raise FormatError("the snapshot is smaller than its tensors")

    def body(self, index: int) -> Bytes:
        return envelope.expect(self._frames[index], _message_id(self._id, index), self._key)


def _message_id(patch_id: bytes, index: int) -> MessageId:
    return MessageId("patch", 0, 0, "", patch_id if index >= 0 else b"", index + 1)


def _split(data: Bytes) -> tuple[Bytes, Bytes]:
    """The first frame's envelope, and what follows it."""
    end = 4 + int.from_bytes(data[:4].tobytes(), "little")
    if end > len(data):
        raise FormatError("the patch is cut short, or a length in it is damaged")
    return data[4:end], data[end:]


def unwrap(message: Bytes, message_id: MessageId, key: bytes | None) -> tuple[Bytes, bytes | None]:
    """Open a message, given the followers' key or the islands'. Also return the key used."""
    try:
        return envelope.expect(message, message_id, key), key
    except MismatchError:
        if key is None:
            raise
    key = followers_key(key)  # Stores exist whose publisher was given the followers' key.
    return envelope.expect(message, message_id, key), key
