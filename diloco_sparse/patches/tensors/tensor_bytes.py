"""Named tensors as runs of bytes, wherever they lie, cut into chunks and sections."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.arrays import Ints
from diloco_sparse.kernels.patch import cpu as words
from diloco_sparse.kernels.patch.cpu import Words
from diloco_sparse.wire.byte_arrays import Bytes, digest, tensor_bytes
from diloco_sparse.wire.headers import Shape, pack

CHUNK, SECTION = 2**20, 2**24
"""In bytes. A chunk stays in cache while it is worked on; a section shares its Huffman tables."""

_TYPES: dict[str, tuple[str | None, int]] = {  # safetensors' name: torch's, and the bits.
    "BOOL": ("bool", 8),
    **{f"{k[0].upper()}{n}": (f"{k}{n}", n) for k in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": (f"float{n}", n) for n in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": (None, 6),
    "F6_E3M2": (None, 6),
}
_NAMES = {f"torch.{theirs}": name for name, (theirs, _) in _TYPES.items()}


class Layout(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A tensor's dtype and shape, as safetensors states them."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        if self.dtype not in _TYPES:
            raise FormatError(f"unknown dtype {self.dtype!r}")
        return math.prod(self.shape) * _TYPES[self.dtype][1] // 8

    def empty(self) -> Tensor:
        name = _TYPES[self.dtype][0]
        if name is None or not hasattr(torch, name):
            raise MismatchError(f"torch {torch.__version__} has no dtype for {self.dtype}")
        shape = (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape
        return torch.empty(shape, dtype=getattr(torch, name), device="cpu")


class Chunk(NamedTuple):
    name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Slab(ABC):
    """One tensor's bytes, in row-major order. Spans are whole chunks."""

    layout: Layout

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Possibly a view, so not to be changed."""

    @abstractmethod
    def write(self, start: int, data: Bytes) -> None: ...

    def scatter(self, chunk: Chunk, positions: Ints, values: Words) -> None:
        """Replace some of a chunk's 16-bit words."""
        data = self.read(chunk.start, chunk.stop).copy()
        words.scatter(words.of(data), positions, values)
        self.write(chunk.start, data)


class TensorSlab(Slab):
    """A tensor of any layout on any device. With `cast` it reads as that dtype."""

    def __init__(self, name: str, tensor: object, cast: torch.dtype | None = None) -> None:
        if not isinstance(tensor, Tensor) or shards.is_sharded(tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor")
        self.tensor, self.dtype = tensor.detach(), cast or tensor.dtype
        if str(self.dtype) not in _NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"{name!r} is a kind of tensor that safetensors cannot hold")
        dtype, shape = _NAMES[str(self.dtype)], tuple(tensor.shape)
        self.layout = Layout(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)
        direct = tensor.is_cpu and tensor.is_contiguous() and self.dtype == tensor.dtype
        self._bytes = tensor_bytes(tensor) if direct else None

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
            words.scatter(words.of(self._bytes[chunk.start : chunk.stop]), positions, values)
            return
        part = self.part(chunk.start, chunk.stop).clone()
        own = part[: len(part) & -2].view(torch.int16)
        own[self._upload(positions)] = self._upload(values.view(np.int16))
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
        """The tensor as integers, which no operation refuses or alters, and the index of a span."""
        integers = self.tensor.view(getattr(torch, f"int{8 * self.tensor.itemsize}"))
        if integers.is_contiguous():
            return integers.as_strided((integers.numel(),), (1,)), slice(first, last)
        # `torch.unravel_index` would wait for a GPU.
        flat, shape = torch.arange(first, last, device=integers.device), integers.shape
        return integers, tuple(flat // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return device.upload(torch.from_numpy(array), self.tensor.device)


class FileSlab(Slab):
    """A span of an open file. It is read and not mapped, so it takes no memory."""

    def __init__(self, layout: Layout, descriptor: int, offset: int) -> None:
        self.layout, self._descriptor, self._offset = layout, descriptor, offset

    def read(self, start: int, stop: int) -> Bytes:
        data = np.empty(stop - start, np.uint8)
        if os.preadv(self._descriptor, [data.data], self._offset + start) != len(data):
            raise FormatError("a weights file shrank while it was being read")
        return data

    def write(self, start: int, data: Bytes) -> None:
        while len(data):
            written = os.pwrite(self._descriptor, data.data, self._offset + start)
            start, data = start + written, data[written:]


Slabs = Mapping[str, Slab]
Table = dict[str, Layout]
Hashes = dict[Chunk, bytes]


def of_tensors(tensors: Mapping[str, Tensor]) -> dict[str, TensorSlab]:
    if not isinstance(tensors, Mapping):
        raise ValueError(
            f"expected named tensors, as in a state_dict, not {type(tensors).__name__}"
        )
    return {name: TensorSlab(name, tensor) for name, tensor in tensors.items()}


def allocate(table: Table) -> dict[str, TensorSlab]:
    return of_tensors({name: layout.empty() for name, layout in table.items()})


def ties(slabs: Slabs) -> dict[str, str]:
    """Each name that is another name for an earlier tensor, with that tensor's name."""
    firsts: dict[object, str] = {}
    found = {}
    for name, slab in slabs.items():
        if isinstance(slab, TensorSlab) and slab.tensor.numel():
            tensor = slab.tensor
            identity = tensor.device, tensor.data_ptr(), tensor.stride(), slab.layout
            if firsts.setdefault(identity, name) != name:
                found[name] = firsts[identity]
    return found


def overlapping(slabs: Slabs) -> set[str]:
    """The tensors that may share some memory, with another or with themselves, without a tie."""
    tied, found, extents = ties(slabs), set(), []
    for name, slab in slabs.items():
        if isinstance(slab, TensorSlab) and (tensor := slab.tensor).numel() and name not in tied:
            reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.data_ptr()
            extents.append((start, start + reach * tensor.itemsize, name))
            if reach < tensor.numel():
                found.add(name)
    furthest, owner = 0, ""
    for start, stop, name in sorted(extents):
        if start < furthest:
            found |= {owner, name}
        furthest, owner = max((furthest, owner), (stop, name))
    return found


def require_tied(slabs: Slabs, hashes: Hashes) -> None:
    """Refuse new weights, with these hashes, that differ where `slabs` share their memory."""
    tied = ties(slabs)
    for chunk, found in hashes.items():
        if (name := tied.get(chunk.name)) and found != hashes[chunk._replace(name=name)]:
            raise MismatchError(f"{chunk.name!r} and {name!r} are tied here, but not in the patch")


def table_of(slabs: Slabs) -> Table:
    return {name: slabs[name].layout for name in sorted(slabs)}


def require_same(here: Table, there: Table, ours: str, theirs: str) -> None:
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            raise MismatchError(
                f"tensor {name!r} is {here.get(name, 'absent')} in {ours}, "
                f"but {there.get(name, 'absent')} in {theirs}"
            )


def sections(table: Table) -> list[list[Chunk]]:
    cut: list[list[Chunk]] = []
    room = 0
    for name, layout in table.items():
        size = layout.nbytes
        for start in range(0, size, CHUNK):
            chunk = Chunk(name, start, min(start + CHUNK, size))
            if room < chunk.size:
                cut.append([])
                room = SECTION
            cut[-1].append(chunk)
            room -= chunk.size
    return cut


def combine(table: Table, hashes: Hashes) -> bytes:
    """The digest of a set of tensors, from the hashes of all their chunks."""
    return digest(pack(table), *(hashes[chunk] for chunk in sorted(hashes)))
