"""What messages are made of: arrays of bytes, their digest, MessagePack, and Huffman coding."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import torch
import xxhash
import zstandard
from numpy.typing import NDArray

from diloco_sparse.errors import FormatError
from diloco_sparse.kernels.device import cores

T = TypeVar("T")
Bytes = NDArray[np.uint8]
"""An array of bytes. It slices without copying, and numpy backs large ones with huge pages."""
BytesLike = bytes | memoryview | NDArray[Any]
_Length = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
Shape = Annotated[tuple[_Length, ...], msgspec.Meta(max_length=64)]
"""A tensor's shape, within the limits of a header."""


def as_bytes(buffer: BytesLike) -> Bytes:
    return np.frombuffer(buffer, np.uint8)


def concatenate(buffers: Iterable[BytesLike]) -> Bytes:
    return np.concatenate([as_bytes(b""), *map(as_bytes, buffers)])


def tensor_bytes(tensor: torch.Tensor) -> Bytes:
    """A tensor's elements in row-major order; a view if it is contiguous and on the host."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


def digest(*buffers: BytesLike) -> bytes:
    """XXH3-128 of the concatenated buffers. It detects corruption, but not forgery."""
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
        # The first pass allocates nothing, and proves that no list claims more items than it has.
        msgspec.msgpack.decode(data, type=msgspec.Raw)
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"malformed {what}: {error}") from None


# The symbols have no repeats worth finding, so these settings leave little but Huffman coding.
_PARAMETERS = {"strategy": zstandard.STRATEGY_FAST, "min_match": 7, "hash_log": 6, "window_log": 17}
_THREADED = 2**23
"""From this size on, zstd works in jobs. Its bytes are then the same on any number of threads."""


def deflate(symbols: Bytes) -> bytes:
    threads = cores() if len(symbols) >= _THREADED else 0
    parameters = zstandard.ZstdCompressionParameters(**_PARAMETERS, threads=threads)
    return zstandard.ZstdCompressor(compression_params=parameters).compress(symbols.data)


def inflate(frame: BytesLike, size: int, *, exact: bool = True) -> Bytes:
    """Decompress a frame, after checking that it holds `size` bytes (at most, unless `exact`)."""
    data = as_bytes(frame).data
    try:
        claimed = zstandard.frame_content_size(data)
        if claimed != size and (exact or not 0 <= claimed < size):
            raise FormatError(f"the symbols do not match their index: {claimed} bytes, not {size}")
        content = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise FormatError(f"a compressed frame is damaged: {error}") from None
    return np.frombuffer(content, np.uint8)
