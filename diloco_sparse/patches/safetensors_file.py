"""Reads and writes safetensors files and Hugging Face folders, a chunk at a time.

The safetensors library hands out whole tensors, in torch's dtypes only, and cannot write a file
piece by piece. The format is a JSON header before raw bytes, so that is read here.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from diloco_sparse.errors import FormatError
from diloco_sparse.patches.schema import Layout, Schema, require_same
from diloco_sparse.patches.tensor_bytes import FileBytes, schema_of

SUFFIX, INDEX = ".safetensors", "model.safetensors.index.json"
SINGLE = "model.safetensors"
_MAX_HEADER = 10**8
# One visible path component that means the same on every system.
_NAME = r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,254}"
PLAIN_PATH = re.compile(f"{_NAME}(/{_NAME})*")
_WEIGHTS = (SUFFIX, ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".h5", ".msgpack", ".onnx", ".gguf")
_IN_A_STORE = re.compile(r"(.*/)?(data|versions)/\d{12}[^/.]*")

_Offset = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Offset, ...]
    data_offsets: tuple[_Offset, _Offset]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint(NamedTuple):
    """The tensors of some open safetensors files."""

    weights: dict[str, FileBytes]
    headers: dict[str, bytes]
    """The header of each file, by its name. A lone file counts as `model.safetensors`."""


def checked_name(name: str) -> str:
    """Refuse a file name from outside that could lead out of its folder."""
    if not PLAIN_PATH.fullmatch(name):
        raise FormatError(f"{name!r} is not a plain file name")
    return name


def shards(folder: Path) -> list[str]:
    """The names of a folder's weight files, as transformers would choose them."""
    if (folder / SINGLE).is_file():
        return [SINGLE]
    if not (folder / INDEX).is_file():
        return sorted(path.name for path in folder.glob(f"[!.]*{SUFFIX}"))
    try:
        index = msgspec.convert(json.loads((folder / INDEX).read_bytes()), _Index)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{folder / INDEX} is malformed: {error}") from None
    return sorted(set(map(checked_name, index.weight_map.values())))


def read(path: Path, stack: ExitStack) -> Checkpoint:
    """Open a file or a folder, which stays open until the stack closes."""
    paths = {name: path / name for name in shards(path)} if path.is_dir() else {SINGLE: path}
    if not paths:
        raise FormatError(f"{path} holds no {SUFFIX} file")
    checkpoint = Checkpoint({}, {})
    for name, where in paths.items():
        file = stack.enter_context(where.open("rb"))
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if length > min(size - 8, _MAX_HEADER):
            raise FormatError(f"{where} is not a safetensors file")
        if _add(checkpoint, name, file.read(length), file, str(where)) != size:
            raise FormatError(f"{where} is cut short, or longer than its header says")
    return checkpoint


def create(
    folder: Path, headers: Mapping[str, bytes], schema: Schema, stack: ExitStack
) -> Checkpoint:
    """Create files for the caller to fill in. Their headers must describe `schema`."""
    checkpoint = Checkpoint({}, {})
    for name, header in headers.items():
        file = stack.enter_context(place(folder, name).open("x+b", buffering=0))
        file.write(len(header).to_bytes(8, "little") + header)
        _add(checkpoint, name, header, file, name)
        stack.callback(os.fsync, file.fileno())
    require_same(schema_of(checkpoint.weights), schema, "the files' headers", "the weights")
    return checkpoint


def header_for(schema: Schema) -> bytes:
    """The header of one file that holds these tensors, each aligned to its elements."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in sorted(schema, key=lambda name: -schema[name].bits):
        layout = schema[name]
        entries[name] = _Entry(layout.dtype, layout.shape, (end, end := end + layout.nbytes))
    header = msgspec.json.encode(entries)
    return header + b" " * (-len(header) % 8)


def names_in(folder: Path) -> Iterator[str]:
    """The paths of a folder's visible files, with those of its subfolders."""
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            yield from (f"{path.name}/{name}" for name in names_in(path))
        elif path.is_file():
            yield path.name


def holds_weights(name: str) -> bool:
    """Whether a file is named as weights are, in any format or in a store, or as their index."""
    return name.removesuffix(".index.json").endswith(_WEIGHTS) or bool(_IN_A_STORE.fullmatch(name))


def place(folder: Path, name: str) -> Path:
    """The path for a file whose name comes from outside. Its subfolders are made."""
    (folder / checked_name(name)).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _add(checkpoint: Checkpoint, name: str, header: bytes, file: BinaryIO, where: str) -> int:
    """Add one file's tensors, and return the size that the file must have."""
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {key: msgspec.json.decode(value, type=_Entry) for key, value in raw.items()}
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{where} has a malformed safetensors header: {error}") from None
    start, end = 8 + len(header), 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        layout = Layout(entry.dtype, entry.shape)
        if key in checkpoint.weights or entry.data_offsets != (end, end + layout.nbytes):
            raise FormatError(f"{where}: tensor {key!r} is repeated, or has the wrong offsets")
        checkpoint.weights[key] = FileBytes(layout, file, start + end)
        end += layout.nbytes
    checkpoint.headers[name] = header
    return start + end
