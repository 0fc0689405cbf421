"""The frame around every message: its version, its id, and a checksum or an AES-GCM seal."""

import secrets
import struct
from collections.abc import Iterator

import msgspec
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire.primitives import Bytes, BytesLike, as_bytes, digest, pack, unpack

VERSION = 1
KEY_SIZE = 32
MAGIC = b"DLCS"
_MAX_HEADER = 1024
_PREFIX = struct.Struct("<4sHH")
_CHECK, _TAG, _SALT = 8, 16, 16
MAX_OVERHEAD = _PREFIX.size + _MAX_HEADER + 3 + _CHECK + _TAG


class MessageId(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The context that a message is bound to. A receiver that expects another refuses it."""

    purpose: str
    round: int
    fragment: int
    sender: str
    base: bytes
    """The digest of the state that the message builds on."""
    part: int = 0


class _Header(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    message_id: MessageId
    key_id: bytes
    salt: bytes


def wrap(
    body: BytesLike, message_id: MessageId, key: bytes | None, version: int = VERSION
) -> Bytes:
    """Frame a body, and with a key encrypt and authenticate it."""
    plain = as_bytes(body)
    salt = secrets.token_bytes(_SALT) if key else b""
    header = pack(_Header(message_id, key_id(key) if key else b"", salt))
    # The padding keeps the body's 4-byte values aligned, so that they are read where they lie.
    head = _PREFIX.pack(MAGIC, version, len(header)) + header + bytes(-len(header) % 4)
    head += digest(head)[:_CHECK]
    message = np.empty(len(head) + len(plain) + _TAG, np.uint8)
    message[: len(head)] = as_bytes(head)
    if key:
        encryptor = _cipher(key, salt).encryptor()
        encryptor.authenticate_additional_data(head)
        encryptor.update_into(plain.data, message[len(head) :].data)
        encryptor.finalize()
        tag = encryptor.tag
    else:
        message[len(head) : -_TAG] = plain
        tag = digest(head, plain)
    message[-_TAG:] = as_bytes(tag)
    return message


def unwrap(message: Bytes, key: bytes | None, version: int = VERSION) -> tuple[MessageId, Bytes]:
    """Verify a message, and return its id and its body."""
    found, header_bytes, start = _read_head(message)
    if found != version:
        raise MismatchError(f"the format version differs: {found} there, {version} here")
    header = unpack(header_bytes, _Header, "header")
    sender = repr(header.message_id.sender) if header.message_id.sender else "the writer"
    if header.key_id != (key_id(key) if key else b""):
        theirs, ours = header.key_id.hex() or "none", key_id(key).hex() if key else "none"
        raise MismatchError(f"wrong key: {sender} has the key {theirs}, and this side {ours}")
    head, body, tag = message[:start].tobytes(), message[start:-_TAG], message[-_TAG:].tobytes()
    if not key:
        if digest(head, body) != tag:
            raise FormatError(f"a message from {sender} fails its checksum")
        return header.message_id, body
    decryptor = _cipher(key, header.salt).decryptor()
    decryptor.authenticate_additional_data(head)
    plain = np.empty(len(body) + _TAG, np.uint8)  # The cipher asks for a block to spare.
    decryptor.update_into(body.data, plain.data)
    try:
        decryptor.finalize_with_tag(tag)
    except InvalidTag:
        raise FormatError(f"a message from {sender} fails authentication") from None
    return header.message_id, plain[: len(body)]


def expect(message: Bytes, message_id: MessageId, key: bytes | None) -> Bytes:
    """Verify a message that must have this id, and return its body."""
    found, body = unwrap(message, key)
    for field in MessageId.__struct_fields__:
        theirs, ours = getattr(found, field), getattr(message_id, field)
        if theirs != ours:
            if field == "base":
                theirs, ours = theirs.hex(), ours.hex()
            raise FormatError(f"a message is out of place: its {field} is {theirs!r}, not {ours!r}")
    return body


def wrap_pieces(pieces: Iterator[Bytes], first: MessageId, key: bytes | None) -> Iterator[Bytes]:
    """Frame a series of bodies. The later ids hash the first body, which should hold a nonce."""
    head = next(pieces)
    yield wrap(head, first, key)
    for part, piece in enumerate(pieces, 1):
        yield wrap(piece, msgspec.structs.replace(first, base=digest(head), part=part), key)


def expect_pieces(series: Iterator[Bytes], first: MessageId, key: bytes | None) -> Iterator[Bytes]:
    """Undo `wrap_pieces`."""
    expected = first
    for part, message in enumerate(series, 1):
        yield (body := expect(message, expected, key))
        base = digest(body) if part == 1 else expected.base
        expected = msgspec.structs.replace(first, base=base, part=part)


def peek(message: Bytes) -> tuple[int, bytes, MessageId]:
    """Read a message's version, key id and message id, without authenticating them."""
    version, header_bytes, _ = _read_head(message)
    header = unpack(header_bytes, _Header, "header")
    return version, header.key_id, header.message_id


def derive(key: bytes, purpose: bytes, salt: bytes | None = None) -> bytes:
    """Derive a key for one purpose. It reveals nothing about `key`."""
    return HKDF(SHA256(), KEY_SIZE, salt, b"diloco-sparse " + purpose).derive(key)


def key_id(key: bytes) -> bytes:
    """A public fingerprint of a key, by which a wrong key is told from a damaged message."""
    return derive(key, b"key id")[:4]


def _read_head(message: Bytes) -> tuple[int, Bytes, int]:
    """A message's version, its header, and where its body starts."""
    if len(message) < _PREFIX.size:
        raise FormatError("a message is cut short")
    magic, version, length = _PREFIX.unpack_from(message.data)
    if magic != MAGIC:
        raise FormatError("not a diloco_sparse message")
    if length > _MAX_HEADER:
        raise FormatError(f"a message claims a header of {length} bytes")
    end = _PREFIX.size + length + -length % 4
    if len(message) < end + _CHECK + _TAG:
        raise FormatError("a message is cut short")
    if digest(message[:end])[:_CHECK] != message[end : end + _CHECK].tobytes():
        raise FormatError("a message's header fails its checksum")
    return version, message[_PREFIX.size :][:length], end + _CHECK


def _cipher(key: bytes, salt: bytes) -> Cipher[modes.GCM]:
    # Rounds repeat after a fork or a resume, so no counter is a safe nonce. A random salt gives
    # each message a key of its own, under which a constant nonce is used once.
    return Cipher(algorithms.AES(derive(key, b"message", salt)), modes.GCM(bytes(12)))
