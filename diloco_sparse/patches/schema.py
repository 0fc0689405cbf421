"""The names, dtypes and shapes of a set of tensors, and how they are cut into chunks."""

import math
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire.primitives import Shape, digest, pack

CHUNK, SECTION = 2**20, 2**24
"""Sizes in bytes. A chunk fits the cache, and the chunks of a section share Huffman tables."""

# For each dtype's name in safetensors: its name in torch, and its width in bits.
_TYPES: dict[str, tuple[str | None, int]] = {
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
DTYPE_NAMES = {f"torch.{theirs}": name for name, (theirs, _) in _TYPES.items()}


class Layout(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A tensor's dtype and shape, as safetensors states them."""

    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    @property
    def bits(self) -> int:
        if self.dtype not in _TYPES:
            raise FormatError(f"unknown dtype {self.dtype!r}")
        return _TYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8

    def empty(self) -> Tensor:
        name = _TYPES[self.dtype][0]
        if name is None or not hasattr(torch, name):
            raise MismatchError(f"torch {torch.__version__} has no dtype for {self.dtype}")
        shape = (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape
        return torch.empty(shape, dtype=getattr(torch, name), device="cpu")


class Chunk(NamedTuple):
    """A range of the bytes of one tensor."""

    name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Schema = dict[str, Layout]
"""The layout of each tensor, in the order of their names."""
Hashes = dict[Chunk, bytes]


def require_same(here: Schema, there: Schema, ours: str, theirs: str) -> None:
    """Raise `MismatchError` if two schemas differ. `ours` and `theirs` name them for the user."""
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            raise MismatchError(
                f"tensor {name!r} is {here.get(name, 'absent')} in {ours}, "
                f"but {there.get(name, 'absent')} in {theirs}"
            )


def sections_of(schema: Schema) -> list[list[Chunk]]:
    """Cut the tensors into chunks, and group consecutive chunks into sections."""
    sections: list[list[Chunk]] = []
    room = 0
    for name, layout in schema.items():
        size = layout.nbytes
        for start in range(0, size, CHUNK):
            chunk = Chunk(name, start, min(start + CHUNK, size))
            if room < chunk.size:
                sections.append([])
                room = SECTION
            sections[-1].append(chunk)
            room -= chunk.size
    return sections


def combine_hashes(schema: Schema, hashes: Hashes) -> bytes:
    """The digest of a set of tensors, from the hashes of all their chunks."""
    return digest(pack(schema), *(hashes[chunk] for chunk in sorted(hashes)))
