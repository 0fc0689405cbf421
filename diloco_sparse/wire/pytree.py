"""Nested state, such as a `state_dict`, as a skeleton and raw tensors, without pickle."""

import math
import os
import secrets
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire.primitives import Bytes, Shape, as_bytes, concatenate, pack, unpack

_PIECE, MAX_PIECE = 2**24, 2**26
"""The bytes of a piece that is written, and the most of one that is read."""
_LEAST_FILE = 2**20
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (OrderedDict, Counter, dict)}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set)}
_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.q", "torch.bits"))
}


class Spec(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The path, dtype and shape of one tensor in a nested state."""

    path: str
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, path: str, tensor: Tensor) -> "Spec":
        return cls(path, str(tensor.dtype), tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        if self.dtype not in _DTYPES or math.prod(filter(None, self.shape)) >= 2**48:
            raise FormatError(f"{self.path!r} has an impossible dtype or shape")
        return _DTYPES[self.dtype].itemsize * math.prod(self.shape)

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device="cpu")

    def mapped(self) -> tuple[Tensor, Tensor]:
        """Room in a temporary file, or else in memory: a view to fill, and a copy-on-write one."""
        if self.nbytes >= _LEAST_FILE and hasattr(os, "posix_fallocate"):
            with suppress(OSError), NamedTemporaryFile() as file:
                os.posix_fallocate(file.fileno(), 0, self.nbytes)  # Or a full disk is a SIGBUS.
                size, dtype = math.prod(self.shape), _DTYPES[self.dtype]
                shared = torch.from_file(file.name, True, size, dtype=dtype).view(self.shape)
                return shared, torch.from_file(file.name, False, size, dtype=dtype).view(self.shape)
        return (tensor := self.empty()), tensor


class _Manifest(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    nonce: bytes
    skeleton: bytes
    specs: list[Spec]


def flatten(tree: object, path: str = "") -> tuple[bytes, dict[str, Tensor]]:
    """Split state into a skeleton and its tensors by path. An unsupported type is a TypeError."""
    tensors: dict[str, Tensor] = {}

    def walk(node: Any, path: str) -> object:
        if isinstance(node, np.generic):
            node = node.item()
        if node is None or type(node) in (bool, float, str, bytes):
            return node
        if type(node) is int:  # Random generators hold integers of more than 64 bits.
            return node if abs(node) < 2**63 else ["int", hex(node)]
        if isinstance(node, np.ndarray):
            tensors[path] = torch.from_numpy(node.copy())
            return ["array", path]
        if shards.is_sharded(node):
            tensors[path] = shards.local(node)
            return ["shard", [path, shards.describe(node)]]
        is_plain = type(node) in (Tensor, torch.nn.Parameter) and node.layout == torch.strided
        if is_plain and str(node.dtype) in _DTYPES:
            tensors[path] = node.detach()
            return ["tensor", path]
        if isinstance(node, torch.dtype):
            return ["dtype", str(node)]
        if isinstance(node, dict):
            kind = type(node).__name__ if type(node).__name__ in _MAPPINGS else "dict"
            return [kind, [[walk(k, path), walk(v, f"{path}[{k!r}]")] for k, v in node.items()]]
        for kind, base in _SEQUENCES.items():
            if isinstance(node, base):
                return [kind, [walk(item, f"{path}[{i}]") for i, item in enumerate(node)]]
        raise TypeError(f"{path} has the type {type(node).__name__}, which only pickle can carry")

    return pack(walk(tree, path)), tensors


def unflatten(skeleton: bytes, tensors: dict[str, Any], templates: Iterable[Tensor] = ()) -> Any:
    """Undo `flatten`. A sharded tensor needs a template with the same shape and sharding."""
    shardings = {shards.describe(template): template for template in templates}

    def build(node: Any) -> object:
        if not isinstance(node, list):
            return node
        kind, content = node
        match kind:
            case "int":
                return int(content, 16)
            case "array":
                return tensors[content].numpy()
            case "tensor":
                return tensors[content]
            case "shard":
                return shards.like(shardings[content[1]], tensors[content[0]])
            case "dtype":
                return _DTYPES[content]
            case _ if kind in _MAPPINGS:
                return _MAPPINGS[kind]({build(key): build(value) for key, value in content})
        return _SEQUENCES[kind](map(build, content))

    try:
        return build(unpack(skeleton, object, "state"))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"malformed state: {error!r}") from None


def to_pieces(skeleton: bytes, tensors: Mapping[str, Tensor]) -> Iterator[Bytes]:
    """A manifest, and then the tensors' bytes in pieces of one size."""
    specs = [Spec.of(path, tensor) for path, tensor in tensors.items()]
    yield as_bytes(pack(_Manifest(secrets.token_bytes(16), skeleton, specs)))
    yield from (concatenate(v.cpu().numpy() for v in views) for views in _views(tensors.values()))


def count_pieces(first: Bytes) -> int:
    """How many pieces there are in all, as the first one tells."""
    return 1 + math.ceil(sum(s.nbytes for s in unpack(first, _Manifest, "manifest").specs) / _PIECE)


def outline(first: Bytes) -> Any:
    """The state as the first piece tells it, with a `Spec` in place of each tensor."""
    manifest = unpack(first, _Manifest, "manifest")
    return unflatten(manifest.skeleton, {spec.path: spec for spec in manifest.specs})


def from_pieces(pieces: Iterator[Bytes], limit: int) -> tuple[bytes, dict[str, Tensor]]:
    """Undo `to_pieces`, for tensors of at most `limit` bytes in all."""
    manifest = unpack(next(pieces, b""), _Manifest, "manifest of a state")
    if sum(spec.nbytes for spec in manifest.specs) > limit:
        # Trying again would not help, and would keep the other islands from their rounds.
        raise MismatchError(f"another island's state is past the limit, {limit} bytes")
    rooms = {spec.path: spec.mapped() for spec in manifest.specs}
    for number, views in enumerate(_views(room for room, _ in rooms.values()), 1):
        if (data := next(pieces, None)) is None or len(data) != sum(map(len, views)):
            raise FormatError(f"piece {number} of a state is missing or has the wrong length")
        for view in views:
            view.numpy()[:], data = data[: len(view)], data[len(view) :]
    # An optimizer may keep what it loads, and its steps must not be written to the disk.
    return manifest.skeleton, {path: private for path, (_, private) in rooms.items()}


def check_tensors(what: str, given: Mapping[str, Any], expected: Mapping[str, Tensor]) -> None:
    """Refuse saved tensors with an unknown name, a missing name or another shape."""
    for name in given:
        if name not in expected:
            raise MismatchError(f"{what} {name!r} is unknown to this model")
    for name, tensor in expected.items():
        if name not in given:
            raise MismatchError(f"{what} {name!r} is missing")
        if not torch.is_tensor(given[name]) or given[name].shape != tensor.shape:
            found = list(getattr(given[name], "shape", ()))
            raise MismatchError(f"{what} {name!r} has shape {found}, not {list(tensor.shape)}")


def _views(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The tensors' bytes where they lie, cut and packed into pieces of one size."""
    views, room = list[Tensor](), _PIECE
    for tensor in tensors:
        data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        while len(data):
            views.append(data[:room])
            data, room = data[room:], room - len(views[-1])
            if not room:
                yield views
                views, room = [], _PIECE
    if views:
        yield views
