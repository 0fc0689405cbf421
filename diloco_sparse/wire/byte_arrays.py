"""Arrays of bytes: views of buffers and tensors, and their digest."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
"""An array of bytes. It slices without copying, and numpy backs large ones with huge pages."""
BytesLike = bytes | memoryview | NDArray[Any]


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
