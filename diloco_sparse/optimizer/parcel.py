"""Carries a heal: a manifest, then raw tensors, in messages of a bounded size."""

import secrets
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire import envelope
from diloco_sparse.wire.buffers import Bytes, concatenate, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.envelope import Place
from diloco_sparse.wire.tree import Spec

_PART = 2**24
MAX_MESSAGE = 2**26


class Parcel(NamedTuple):
    note: bytes
    tensors: dict[str, Tensor]


class _Manifest(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    nonce: bytes
    note: bytes
    specs: list[Spec]


def send(parcel: Parcel, place: Place, key: bytes | None) -> Iterator[Bytes]:
    """The messages of a parcel, each sealed when it is asked for."""
    specs = [Spec.of(path, tensor) for path, tensor in parcel.tensors.items()]
    manifest = pack(_Manifest(secrets.token_bytes(16), parcel.note, specs))
    yield envelope.wrap(manifest, place, key)
    for number, views in enumerate(_parts(parcel.tensors.values()), 1):
        yield envelope.wrap(concatenate(views), _after(manifest, place, number), key)


def receive(messages: Iterator[Bytes], place: Place, key: bytes | None, limit: int) -> Parcel:
    """Read one parcel of at most `limit` bytes, whole or not at all."""

    def read(place: Place) -> Bytes:
        message = next(messages, None)
        if message is None:
            raise FormatError(f"the heal from {place.sender!r} is cut short")
        return envelope.expect(message, place, key)

    body = read(place)
    manifest = unpack(body, _Manifest, "heal manifest")
    if sum(spec.nbytes for spec in manifest.specs) > limit:
        # Trying again would not help, and would keep the other islands from their rounds.
        raise MismatchError(f"the heal from {place.sender!r} is past the limit, {limit} bytes")
    tensors = {spec.path: spec.empty() for spec in manifest.specs}
    for number, views in enumerate(_parts(tensors.values()), 1):
        data = read(_after(body.tobytes(), place, number))
        if len(data) != sum(map(len, views)):
            raise FormatError(f"part {number} of the heal has the wrong length")
        for view in views:
            view[:], data = data[: len(view)], data[len(view) :]
    return Parcel(manifest.note, tensors)


def _after(manifest: bytes, place: Place, number: int) -> Place:
    """Binding a part to its manifest, which holds a nonce, keeps it out of any other heal."""
    return msgspec.structs.replace(place, base=digest(manifest), part=number)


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
