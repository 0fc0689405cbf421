"""MessagePack with a schema, in which all headers and small messages are written."""

from typing import Annotated, TypeVar

import msgspec

from diloco_sparse.errors import FormatError
from diloco_sparse.wire.byte_arrays import BytesLike, as_bytes

T = TypeVar("T")

Shape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**48)], ...], msgspec.Meta(max_length=64)
]
"""A tensor's shape, within the limits of a header."""


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def unpack(buffer: BytesLike, kind: type[T], what: str) -> T:
    """Decode MessagePack that must have the type `kind`."""
    data = as_bytes(buffer).data
    try:
        # The first pass allocates nothing, and proves that no list claims more items than it has.
        msgspec.msgpack.decode(data, type=msgspec.Raw)
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"malformed {what}: {error}") from None
