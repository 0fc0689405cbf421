"""Carries a heal: a manifest, then raw tensors, in messages of a bounded size."""

import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire import envelope
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, concatenate, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.pytree import Spec

_PART = 2**24
MAX_MESSAGE = 2**26


class Package(NamedTuple):
    """Tensors by path, and a small message that says what they are."""

    contents: bytes
    tensors: dict[str, Tensor]


class _Manifest(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    nonce: bytes
    contents: bytes
    specs: list[Spec]


def send(package: Package, message_id: MessageId, key: bytes | None) -> Iterator[Bytes]:
    """The messages of a package, each sealed when it is asked for."""
    specs = [Spec.of(path, tensor) for path, tensor in package.tensors.items()]
    manifest = pack(_Manifest(secrets.token_bytes(16), package.contents, specs))
    yield envelope.wrap(manifest, message_id, key)
    for number, views in enumerate(_parts(package.tensors.values()), 1):
        yield envelope.wrap(concatenate(views), _part_id(manifest, message_id, number), key)


def receive(
    messages: Iterator[Bytes], message_id: MessageId, key: bytes | None, limit: int
) -> Package:
    """Read one package of at most `limit` bytes, whole or not at all."""

    def read(message_id: MessageId) -> Bytes:
        message = next(messages, None)
        if message is None:
            raise FormatError(f"the heal from {message_id.sender!r} is cut short")
        return envelope.expect(message, message_id, key)

    body = read(message_id)
    manifest = unpack(body, _Manifest, "heal manifest")
    if sum(spec.nbytes for spec in manifest.specs) > limit:
        # Trying again would not help, and would keep the other islands from their rounds.
        raise MismatchError(f"the heal from {message_id.sender!r} is past the limit, {limit} bytes")
    tensors = {spec.path: spec.empty() for spec in manifest.specs}
    for number, views in enumerate(_parts(tensors.values()), 1):
        data = read(_part_id(body.tobytes(), message_id, number))
        if len(data) != sum(map(len, views)):
            raise FormatError(f"part {number} of the heal has the wrong length")
        for view in views:
            view[:], data = data[: len(view)], data[len(view) :]
    return Package(manifest.contents, tensors)


def _part_id(manifest: bytes, message_id: MessageId, number: int) -> MessageId:
    """The id of a part. It names the manifest, whose nonce keeps the part out of other heals."""
    return msgspec.structs.replace(message_id, base=digest(manifest), part=number)


def _parts(tensors: Iterable[Tensor]) -> Iterator[list[Bytes]]:
    """The tensors' bytes, cut and packed into parts of one size."""
    views: list[Bytes] = []
    room = _PART
    for tensor in tensors:
        data = tensor_bytes(tensor)
        while len(data):
            views.append(data[:room])
            data, room = data[room:], room - len(views[-1])
            if not room:
                yield views
                views, room = [], _PART
    if views:
        yield views
