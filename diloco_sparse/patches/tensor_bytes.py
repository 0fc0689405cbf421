"""One interface to the bytes of a tensor, whether it is on the host, on a GPU or in a file."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import device
from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.patch_cpu import Words
from diloco_sparse.patches.schema import DTYPE_NAMES, Chunk, Hashes, Layout, Schema
from diloco_sparse.wire.primitives import Bytes, tensor_bytes


class TensorBytes(ABC):
    """One tensor's bytes in row-major order, which are read and written a chunk at a time."""

    layout: Layout

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Return a range of bytes. It may be a view, so the caller must not change it."""

    @abstractmethod
    def write(self, start: int, data: Bytes) -> None: ...

    def scatter(self, chunk: Chunk, positions: Ints, values: Words) -> None:
        """Replace some of a chunk's 16-bit words."""
        data = self.read(chunk.start, chunk.stop).copy()
        cpu.scatter(cpu.as_words(data), positions, values)
        self.write(chunk.start, data)


class TorchBytes(TensorBytes):
    """The bytes of a torch tensor with any strides and device. Reads convert it to `cast`."""

    def __init__(self, name: str, tensor: object, cast: torch.dtype | None = None) -> None:
        if not isinstance(tensor, Tensor) or shards.is_sharded(tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor")
        self.tensor, self.dtype = tensor.detach(), cast or tensor.dtype
        if str(self.dtype) not in DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"{name!r} is a kind of tensor that safetensors cannot hold")
        dtype, shape = DTYPE_NAMES[str(self.dtype)], tuple(tensor.shape)
        self.layout = Layout(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)
        viewable = tensor.is_cpu and tensor.is_contiguous() and self.dtype == tensor.dtype
        self._bytes = tensor_bytes(tensor) if viewable else None

    def read(self, start: int, stop: int) -> Bytes:
        if self._bytes is not None:
            return self._bytes[start:stop]
        return tensor_bytes(self.part(start, stop))

    def write(self, start: int, data: Bytes) -> None:
        if self._bytes is not None:
            self._bytes[start : start + len(data)] = data
        else:
            self.put(start, self._upload(data.copy()))

    def scatter(self, chunk: Chunk, positions: Ints, values: Words) -> None:
        if self._bytes is not None:
            cpu.scatter(cpu.as_words(self._bytes[chunk.start : chunk.stop]), positions, values)
            return
        part = self.part(chunk.start, chunk.stop).clone()
        words = part[: len(part) // 2 * 2].view(torch.int16)
        words[self._upload(positions)] = self._upload(values.view(np.int16))
        self.put(chunk.start, part)

    def part(self, start: int, stop: int) -> Tensor:
        """Like `read`, but on the tensor's device and at an even address."""
        elements, index = self._elements(start // self.dtype.itemsize, stop // self.dtype.itemsize)
        part = elements[index].view(self.tensor.dtype).to(self.dtype).view(torch.uint8)
        return part.clone() if part.storage_offset() % 2 or part.data_ptr() % 2 else part

    def put(self, start: int, part: Tensor) -> None:
        """Like `write`, but from the tensor's device."""
        size = self.tensor.itemsize
        with torch.inference_mode(self.tensor.is_inference()):
            elements, index = self._elements(start // size, (start + len(part)) // size)
            elements[index] = part.view(elements.dtype)

    def _elements(self, first: int, last: int) -> tuple[Tensor, slice | tuple[Tensor, ...]]:
        """View the tensor as integers, which copy bit for bit, and index a range of them."""
        integers = self.tensor.view(getattr(torch, f"int{8 * self.tensor.itemsize}"))
        if integers.is_contiguous():
            return integers.as_strided((integers.numel(),), (1,)), slice(first, last)
        # `torch.unravel_index` would wait for a GPU.
        flat, shape = torch.arange(first, last, device=integers.device), integers.shape
        return integers, tuple(flat // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return device.upload(torch.from_numpy(array), self.tensor.device)


class FileBytes(TensorBytes):
    """A tensor's bytes in an open file. They are read and not mapped, so they take no memory."""

    def __init__(self, layout: Layout, file: Any, offset: int) -> None:
        self.layout, self._file, self._offset = layout, file, offset

    def read(self, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        if os.preadv(self._file.fileno(), [data.data], self._offset + start) != len(data):
            raise FormatError("a weights file shrank while it was being read")
        return data

    def write(self, start: int, data: Bytes) -> None:
        while len(data):
            written = os.pwrite(self._file.fileno(), data.data, self._offset + start)
            start, data = start + written, data[written:]


Weights = Mapping[str, TensorBytes]


def wrap_tensors(tensors: Mapping[str, Tensor]) -> dict[str, TorchBytes]:
    if not isinstance(tensors, Mapping):
        raise ValueError(
            f"expected named tensors, as in a state_dict, not {type(tensors).__name__}"
        )
    return {name: TorchBytes(name, tensor) for name, tensor in tensors.items()}


def allocate(schema: Schema) -> dict[str, TorchBytes]:
    return wrap_tensors({name: layout.empty() for name, layout in schema.items()})


def find_ties(weights: Weights) -> dict[str, str]:
    """Map the name of each tied tensor to the first name of the same tensor."""
    firsts: dict[object, str] = {}
    found = {}
    for name, weight in weights.items():
        if isinstance(weight, TorchBytes) and weight.tensor.numel():
            tensor = weight.tensor
            identity = tensor.device, tensor.data_ptr(), tensor.stride(), weight.layout
            if firsts.setdefault(identity, name) != name:
                found[name] = firsts[identity]
    return found


def find_overlaps(weights: Weights) -> set[str]:
    """The names of tensors that are not tied, but may overlap another or themselves in memory."""
    tied, found, extents = find_ties(weights), set(), []
    for name, weight in weights.items():
        if name in tied or not isinstance(weight, TorchBytes) or not weight.tensor.numel():
            continue
        tensor, start = weight.tensor, weight.tensor.data_ptr()
        extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        extents.append((start, start + extent * tensor.itemsize, name))
        if extent < tensor.numel():
            found.add(name)
    furthest, owner = 0, ""
    for start, stop, name in sorted(extents):
        if start < furthest:
            found |= {owner, name}
        furthest, owner = max((furthest, owner), (stop, name))
    return found


def require_tied(weights: Weights, hashes: Hashes) -> None:
    """Raise if the new weights, given by their hashes, differ between tensors that are tied."""
    tied = find_ties(weights)
    for chunk, found in hashes.items():
        if (name := tied.get(chunk.name)) and found != hashes[chunk._replace(name=name)]:
            raise MismatchError(f"{chunk.name!r} and {name!r} are tied here, but not in the patch")


def schema_of(weights: Weights) -> Schema:
    return {name: weights[name].layout for name in sorted(weights)}
