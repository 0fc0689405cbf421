"""Byte arrays, and the digest and the header decoder that the formats share."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError

T = TypeVar("T")

Bytes = NDArray[np.uint8]
"""Slices without copying, and numpy backs large ones with huge pages."""
BytesLike = bytes | memoryview | NDArray[Any]
Shape = Annotated[
    tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**48)], ...], msgspec.Meta(max_length=64)
]
"""A tensor's, within the limits of a header."""


def as_bytes(buffer: BytesLike) -> Bytes:
    return np.frombuffer(buffer, np.uint8)


def concatenate(buffers: Iterable[BytesLike]) -> Bytes:
    return np.concatenate([as_bytes(b""), *map(as_bytes, buffers)])


def tensor_bytes(tensor: torch.Tensor) -> Bytes:
    """A tensor's elements in row-major order; a view if it is contiguous and on the host."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def digest(*buffers: BytesLike) -> bytes:
    """XXH3-128 of the buffers laid end to end. It finds accidents, not forgeries."""
    state = xxhash.xxh3_128()
    for buffer in buffers:
        state.update(buffer)  # type: ignore[arg-type]
    return state.digest()


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value)


def unpack(buffer: BytesLike, kind: type[T], what: str) -> T:
    """Decode MessagePack that must have the type `kind`."""
    data = as_bytes(buffer).data
    try:
        # Skimming first proves that each list has the items that it claims, before any is built.
        msgspec.msgpack.decode(data, type=msgspec.Raw)
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"malformed {what}: {error}") from None
