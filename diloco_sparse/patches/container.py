"""The file format of a patch: a sequence of envelopes for its head, its sections and its tail."""

import secrets
from collections.abc import Iterator
from typing import Annotated

import msgspec
import zstandard

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.keys import FollowersKey
from diloco_sparse.patches.schema import CHUNK, Schema, sections_of
from diloco_sparse.wire import envelope
from diloco_sparse.wire.envelope import MessageId, derive
from diloco_sparse.wire.primitives import (
    Bytes,
    BytesLike,
    as_bytes,
    concatenate,
    digest,
    inflate,
    pack,
    unpack,
)

MAGIC = b"DLCPATCH"
VERSION = 2
MAX_HEAD = 2**27
_HEAD = MessageId("patch", 0, 0, "", b"")
_Digest = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]

Files = dict[str, bytes | tuple[bytes]]
"""The result's safetensors headers and other files: the bytes, or `(digest,)` if unchanged."""


class Head(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    schema: Schema
    files: Files
    nonce: bytes = b""


class Tail(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    base: _Digest | None
    """The digest of the old weights. It is None in a snapshot, which needs no base."""
    result: _Digest
    changed: int
    """How many 16-bit words, or narrow values, differ."""


def followers_key(key: bytes) -> bytes:
    """The key that is derived from the islands' key to seal what they publish."""
    if isinstance(key, FollowersKey):
        raise MismatchError("this is a followers' key, which only reads; give the islands' key")
    return FollowersKey(derive(key, b"followers"))


def unwrap(message: Bytes, message_id: MessageId, key: bytes | None) -> tuple[Bytes, bytes | None]:
    """Open a message, given the followers' key or the islands'. Also return the key used."""
    try:
        return envelope.expect(message, message_id, key), key
    except MismatchError:
        if key is None:
            raise
    key = followers_key(bytes(key))  # Earlier releases let a publisher derive it twice.
    return envelope.expect(message, message_id, key), key


class Writer:
    """Makes the frames of one patch. Sections may be framed on any thread."""

    def __init__(self, schema: Schema, files: Files, key: bytes | None) -> None:
        # Under a key, the nonce keeps the sections of two patches from being mixed.
        head = pack(Head(schema, files, secrets.token_bytes(16) if key else b""))
        if len(head) > MAX_HEAD:
            raise FormatError(f"the names and attached files take more than {MAX_HEAD} bytes")
        self._head, self._key = zstandard.compress(head), key

    def start(self) -> Bytes:
        return concatenate([MAGIC, bytes([VERSION]), self._frame(self._head, _HEAD)])

    def part(self, index: int, body: BytesLike) -> Bytes:
        """Frame the section with this index, or after the last of them the tail."""
        return self._frame(body, _message_id(digest(self._head), index))

    def _frame(self, body: BytesLike, message_id: MessageId) -> Bytes:
        message = envelope.wrap(body, message_id, self._key)
        return concatenate([len(message).to_bytes(4, "little"), message])


class Patch:
    """A parsed patch. Its head and tail are verified at once, and each section when read."""

    def __init__(self, data: BytesLike, key: bytes | None) -> None:
        raw = as_bytes(data)
        if raw[: len(MAGIC)].tobytes() != MAGIC or len(raw) == len(MAGIC):
            raise FormatError("this is not a diloco_sparse patch")
        self.version = int(raw[len(MAGIC)])
        if not 1 <= self.version <= VERSION:
            raise FormatError(
                f"the patch has format version {self.version}; this release reads up to {VERSION}"
            )
        frames = _frames(raw[len(MAGIC) + 1 :])
        compressed, self._key = unwrap(next(frames, raw[:0]), _HEAD, key)
        self._id = digest(compressed)
        head = unpack(inflate(compressed, MAX_HEAD, exact=False), Head, "patch head")
        self.schema, self.files, self.size = head.schema, head.files, len(raw)
        self.nbytes = sum(layout.nbytes for layout in self.schema.values())
        """The size of all the tensors."""
        # Each chunk takes at least one byte of the patch, which limits the size of a valid schema.
        if self.nbytes > len(raw) * CHUNK or list(self.schema) != sorted(self.schema):
            raise FormatError("the patch's table of tensors is malformed")
        self.sections = sections_of(self.schema)
        self._frames = [next(frames, None) for _ in range(len(self.sections) + 1)]
        if next(frames, None) is not None:
            raise FormatError("the patch has bytes after its end")
        tail = unpack(self.body(len(self.sections)), Tail, "patch tail")
        self.base, self.result, self.changed = tail.base, tail.result, tail.changed
        if self.base is None and self.nbytes > len(raw):
            raise FormatError("the snapshot is smaller than its tensors")

    def body(self, index: int) -> Bytes:
        frame = self._frames[index]
        if frame is None:
            raise FormatError("the patch is cut short")
        return envelope.expect(frame, _message_id(self._id, index), self._key)


def _message_id(patch_id: bytes, index: int) -> MessageId:
    return MessageId("patch", 0, 0, "", patch_id, index + 1)


def _frames(data: Bytes) -> Iterator[Bytes]:
    while len(data):
        end = 4 + int.from_bytes(data[:4].tobytes(), "little")
        if end > len(data):
            raise FormatError("the patch is cut short, or a length in it is damaged")
        yield data[4:end]
        data = data[end:]
