"""Named tensors as chunks of bytes, whether they lie on the host, on a GPU or in a file."""

import math
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import FormatError, MismatchError, StoreError
from diloco_sparse.kernels import device, patch_cpu
from diloco_sparse.wire.primitives import Bytes, Shape, digest, pack, tensor_bytes

CHUNK, SECTION = 2**20, 2**24
"""Sizes in bytes. A chunk fits the cache, and the chunks of a section share Huffman tables."""
DTYPES = {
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
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), ("", 6)),
}
"""For each dtype's name in safetensors: its name in torch, if any, and its width in bits."""
_DTYPE_NAMES = {f"torch.{theirs}": name for name, (theirs, _) in DTYPES.items()}


class Layout(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A tensor's dtype and shape, as safetensors states them."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def nbytes(self) -> int:
        if self.dtype not in DTYPES:
            raise FormatError(f"unknown dtype {self.dtype!r}")
        return math.prod(self.shape) * DTYPES[self.dtype][1] // 8

    def empty(self) -> Tensor:
        if (dtype := getattr(torch, DTYPES[self.dtype][0], None)) is None:
            raise MismatchError(f"torch {torch.__version__} has no dtype for {self.dtype}")
        shape = (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape
        return torch.empty(shape, dtype=dtype, device="cpu")


class Chunk(NamedTuple):
    """A range of the bytes of one tensor."""

    name: str
    start: int
    size: int


class SparseWrite(NamedTuple):
    """New values for some of a chunk's 16-bit words."""

    positions: device.Ints
    values: patch_cpu.Words

    def into(self, data: Bytes) -> Bytes:
        patch_cpu.scatter(patch_cpu.as_words(data), self.positions, self.values)
        return data


Tensors = dict[str, Tensor]
Model = torch.nn.Module | Mapping[str, Tensor]
Schema = dict[str, Layout]
"""The layout of each tensor, in the order of their names."""
Hashes = dict[Chunk, bytes]


class TorchBytes:
    """The bytes of a torch tensor with any strides and device. Reads convert it to `cast`."""

    def __init__(self, name: str, tensor: object, cast: torch.dtype | None = None) -> None:
        if not isinstance(tensor, Tensor) or shards.is_sharded(tensor):
            raise ValueError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor")
        self.tensor, self._dtype = tensor.detach(), cast or tensor.dtype
        dtype, shape = _DTYPE_NAMES.get(str(self._dtype)), tuple(tensor.shape)
        if dtype is None or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"{name!r} is a kind of tensor that safetensors cannot hold")
        self.layout = Layout(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)
        self.gpu = tensor.device if device.has_triton(tensor.device) else None
        """The tensor's device, if the Triton kernels work there."""
        viewable = tensor.is_cpu and tensor.is_contiguous() and self._dtype == tensor.dtype
        self._bytes = tensor_bytes(tensor) if viewable else None

    def read(self, chunk: Chunk) -> Bytes:
        """A chunk's bytes in row-major order. They may be a view, so do not change them."""
        if self._bytes is None:
            return tensor_bytes(self.part(chunk))
        return self._bytes[chunk.start : chunk.start + chunk.size]

    def write(self, chunk: Chunk, edit: SparseWrite | Bytes) -> None:
        if isinstance(edit, SparseWrite) and self._bytes is not None:
            edit.into(self.read(chunk))
        elif isinstance(edit, SparseWrite):
            part = self.part(chunk).clone()
            words = part[: len(part) // 2 * 2].view(torch.int16)
            values = device.put(edit.values.view(np.int16), part.device)
            words[device.put(edit.positions, part.device)] = values
            self.put(chunk, part)
        elif self._bytes is not None:
            self.read(chunk)[:] = edit
        else:
            self.put(chunk, device.put(edit.copy(), self.tensor.device))

    def part(self, chunk: Chunk) -> Tensor:
        """Like `read`, but on the tensor's device and at an even address."""
        elements, index = self._elements(chunk)
        part = elements[index].view(self.tensor.dtype).to(self._dtype).view(torch.uint8)
        return part.clone() if part.storage_offset() % 2 or part.data_ptr() % 2 else part

    def put(self, chunk: Chunk, part: Tensor) -> None:
        """Like `write`, but from the tensor's device."""
        with torch.inference_mode(self.tensor.is_inference()):
            elements, index = self._elements(chunk)
            elements[index] = part.view(elements.dtype)

    def _elements(self, chunk: Chunk) -> tuple[Tensor, slice | tuple[Tensor, ...]]:
        """View the tensor as integers, which copy bit for bit, and index a chunk of them."""
        first, last = (at // self._dtype.itemsize for at in (chunk.start, chunk.start + chunk.size))
        integers = self.tensor.view(getattr(torch, f"int{8 * self.tensor.itemsize}"))
        if integers.is_contiguous():
            return integers.as_strided((integers.numel(),), (1,)), slice(first, last)
        # `torch.unravel_index` would wait for a GPU.
        flat, shape = torch.arange(first, last, device=integers.device), integers.shape
        return integers, tuple(flat // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape))


class FileBytes:
    """The same for a tensor in an open file. It is read and not mapped, so it takes no memory."""

    gpu = None

    def __init__(self, layout: Layout, fileno: Callable[[], int], offset: int) -> None:
        self.layout, self._fileno, self._offset = layout, fileno, offset

    def read(self, chunk: Chunk) -> Bytes:
        data = np.empty(chunk.size, np.uint8)
        if os.preadv(self._fileno(), [data.data], self._offset + chunk.start) != len(data):
            raise FormatError("a weights file shrank while it was being read")
        return data

    def write(self, chunk: Chunk, edit: SparseWrite | Bytes) -> None:
        data = edit.into(self.read(chunk)) if isinstance(edit, SparseWrite) else edit
        end = self._offset + chunk.start + chunk.size
        while len(data):
            data = data[os.pwrite(self._fileno(), data.data, end - len(data)) :]


class Weights(dict[str, TorchBytes | FileBytes]):
    """Named tensors, which are read and written a chunk at a time."""

    hashes: Hashes | None = None
    """The hashes of all chunks, which a publisher's copy has while it holds one whole version."""

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        if not isinstance(tensors, Mapping):
            raise ValueError(f"expected a state_dict's named tensors, not {type(tensors).__name__}")
        return cls({name: TorchBytes(name, tensor) for name, tensor in tensors.items()})

    @classmethod
    def empty(cls, schema: Schema) -> Self:
        return cls.of({name: layout.empty() for name, layout in schema.items()})

    def schema(self) -> Schema:
        return {name: self[name].layout for name in sorted(self)}

    def tensors(self) -> Tensors:
        return {name: each.tensor for name, each in self.items() if isinstance(each, TorchBytes)}

    def reader(self, chunks: Iterable[Chunk]) -> Callable[[Chunk], Bytes]:
        """A function that reads any chunk. Those of `chunks` that are on a GPU are fetched now."""
        parts = {c: cast(TorchBytes, self[c.name]).part(c) for c in chunks if self[c.name].gpu}
        copies = dict(zip(parts, device.fetch([*parts.values()]), strict=True))
        return lambda at: copies[at].numpy() if at in copies else self[at.name].read(at)

    def wait(self) -> None:
        """Wait for the writes on GPUs, after which any stream may read them."""
        device.wait(weight.gpu for weight in self.values() if weight.gpu)

    def ties(self) -> dict[str, str]:
        """Map the name of each tied tensor to the first name of the same tensor."""
        firsts, found = dict[object, str](), {}
        for name, tensor in self.tensors().items():
            identity = tensor.device, tensor.data_ptr(), tensor.stride(), self[name].layout
            if tensor.numel() and firsts.setdefault(identity, name) != name:
                found[name] = firsts[identity]
        return found

    def overlaps(self) -> set[str]:
        """The names of tensors that are not tied, but may overlap another or themselves."""
        tied, found, extents = self.ties(), set(), []
        for name, tensor in self.tensors().items():
            extent = 1 + sum((n - 1) * tensor.stride(axis) for axis, n in enumerate(tensor.shape))
            if name not in tied and tensor.numel():
                extents.append((tensor.data_ptr(), extent * tensor.itemsize, name))
                found |= {name} if extent < tensor.numel() else set()
        furthest, owner = 0, ""
        for start, size, name in sorted(extents):
            if start < furthest:
                found |= {owner, name}
            furthest, owner = max((furthest, owner), (start + size, name))
        return found

    def require_tied(self, hashes: Hashes) -> None:
        """Raise if new weights, given by their hashes, differ between tensors that are tied."""
        tied = self.ties()
        for chunk, found in hashes.items():
            if (name := tied.get(chunk.name)) and found != hashes[chunk._replace(name=name)]:
                raise MismatchError(f"{chunk.name!r} and {name!r} are tied here, but not as sent")


def require_same(here: Schema, there: Schema, ours: str, theirs: str) -> None:
    """Raise `MismatchError` if two schemas differ. `ours` and `theirs` name them for the user."""
    for name in sorted(here.keys() | there.keys()):
        if (own := here.get(name, "absent")) != (other := there.get(name, "absent")):
            raise MismatchError(f"tensor {name!r} is {own} in {ours}, but {other} in {theirs}")


def sections_of(schema: Schema) -> list[list[Chunk]]:
    """Cut the tensors into chunks, and group consecutive chunks into sections."""
    sections, room = list[list[Chunk]](), 0
    for name, layout in schema.items():
        for start in range(0, size := layout.nbytes, CHUNK):
            chunk = Chunk(name, start, min(CHUNK, size - start))
            if room < chunk.size:
                sections.append([])
                room = SECTION
            sections[-1].append(chunk)
            room -= chunk.size
    return sections


def combine_hashes(schema: Schema, hashes: Hashes) -> bytes:
    """The digest of a set of tensors, from the hashes of all their chunks."""
    return digest(pack(schema), *(hashes[chunk] for chunk in sorted(hashes)))


def spool(pieces: Iterable[memoryview]) -> memoryview:
    """Map a temporary file of these bytes. It has no name, so even a kill leaves nothing behind."""
    with writing_to(None), tempfile.TemporaryFile() as file:
        file.writelines(pieces)
        file.flush()
        if not file.tell():  # An empty file cannot be mapped.
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


@contextmanager
def writing_to(folder: os.PathLike[str] | None) -> Iterator[None]:
    """Raise `StoreError` for an `OSError` from writing in a folder. None is the temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # It is not the system's, but a store's for a missing object.
            raise
        where = folder or f"the temporary folder {tempfile.tempdir or 'of the system'}"
        advice = "" if folder else "; make room, or set TMPDIR to another"
        raise StoreError(f"cannot write to {where}: {error.strerror}{advice}") from error
