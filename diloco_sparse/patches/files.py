"""Checkpoints on disk, as safetensors files or Hugging Face folders, and patches between them.

The safetensors library hands out whole tensors, in torch's dtypes only, and cannot write a file
piece by piece. The format is a JSON header before raw bytes, so that is read here.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec import Decoder, Encoder
from diloco_sparse.patches.format import Attached, Patch
from diloco_sparse.patches.tensors import DTYPES, FileBytes, Layout, Schema, Weights, require_same
from diloco_sparse.store import replacing
from diloco_sparse.wire.primitives import Shape, digest

CONFIG, SINGLE, ADAPTER_CONFIG = "config.json", "model.safetensors", "adapter_config.json"
_SUFFIX, _INDEX, _MAX_HEADER = ".safetensors", "model.safetensors.index.json", 10**8
_NAME = r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,254}"
"""One visible path component that means the same on every system."""
_PLAIN_PATH = re.compile(f"{_NAME}(/{_NAME})*")
WEIGHTS = re.compile(
    r"(?s).*\.(safetensors|bin|pth?|ckpt|distcp|h5|msgpack|onnx|gguf)(\.index\.json)?"
    r"|(.*/)?(data|versions)/\d{12}[^/.]*"
)
"""The names of weights in any format, of their index, and of the objects in a store."""

Files = dict[str, bytes]
"""The contents of files, by their paths within a model's folder."""


class _Entry(msgspec.Struct):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def _shards(folder: Path) -> list[str]:
    """The names of a folder's weight files, as transformers would choose them."""
    if (folder / SINGLE).is_file():
        return [SINGLE]
    if not (folder / _INDEX).is_file():
        return sorted(path.name for path in folder.glob(f"[!.]*{_SUFFIX}"))
    try:
        names = msgspec.json.decode((folder / _INDEX).read_bytes())["weight_map"]
        return sorted(set(map(_checked, msgspec.convert(names, dict[str, str]).values())))
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{folder / _INDEX} is malformed: {error!r}") from None


def open_weights(path: Path, stack: ExitStack) -> tuple[Weights, Files]:
    """Open a file or a folder until the stack closes. Also return each file's header."""
    paths = {name: path / name for name in _shards(path)} if path.is_dir() else {SINGLE: path}
    weights, headers = Weights(), Files()
    for name, where in paths.items():
        file = stack.enter_context(where.open("rb"))
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if length > min(size - 8, _MAX_HEADER):
            raise FormatError(f"{where} is not a safetensors file")
        headers[name] = file.read(length)
        if _add_tensors(weights, headers[name], file) != size:
            raise FormatError(f"{where} is cut short, or longer than its header says")
    return weights, headers


def create_weights(headers: Mapping[Path, bytes], stack: ExitStack) -> Weights:
    """Create files for the caller to fill in. They are flushed when the stack closes."""
    weights = Weights()
    for path, header in headers.items():
        file = stack.enter_context(path.open("x+b", buffering=0))
        file.write(len(header).to_bytes(8, "little") + header)
        _add_tensors(weights, header, file)
        stack.callback(os.fsync, file.fileno())
    return weights


def header_for(schema: Schema) -> bytes:
    """The header of one file that holds these tensors, each aligned to its elements."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, layout in sorted(schema.items(), key=lambda item: -DTYPES[item[1].dtype][1]):
        entries[name] = _Entry(layout.dtype, layout.shape, (end, end := end + layout.nbytes))
    header = msgspec.json.encode(entries)
    return header + b" " * (-len(header) % 8)


def _add_tensors(weights: Weights, header: bytes, file: BinaryIO) -> int:
    """Add one file's tensors, and return the size that the file must have."""
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        entries = {key: msgspec.json.decode(value, type=_Entry) for key, value in raw.items()}
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{file.name} has a malformed safetensors header: {error}") from None
    start, end = 8 + len(header), 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        layout = Layout(entry.dtype, entry.shape)
        if key in weights or entry.data_offsets != (end, end + layout.nbytes):
            raise FormatError(f"{file.name}: tensor {key!r} is repeated, or has the wrong offsets")
        weights[key] = FileBytes(layout, file.fileno, start + end)
        end += layout.nbytes
    return start + end


def read_files(folder: Path, wanted: Callable[[str], object] = bool) -> Files:
    """A folder's visible files, but for its weights, which are older than any that are sent."""
    names = (name for name in _names_in(folder) if wanted(name) and not WEIGHTS.fullmatch(name))
    return {_checked(name): (folder / name).read_bytes() for name in names}


def place(folder: Path, name: str) -> Path:
    """The path for a file whose name comes from outside. Its subfolders are made."""
    (folder / _checked(name)).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _checked(name: str) -> str:
    if not _PLAIN_PATH.fullmatch(name):  # It could lead out of its folder.
        raise FormatError(f"{name!r} is not a plain file name")
    return name


def _names_in(folder: Path) -> Iterator[str]:
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if path.is_dir():
            yield from (f"{path.name}/{name}" for name in _names_in(path))
        elif path.is_file():
            yield path.name


def open_patch(file: Path, key: bytes | None) -> Patch:
    """Open a patch by mapping its file, so that its sections are paged in as they are read."""
    return Patch(np.memmap(file, np.uint8, "c") if file.stat().st_size else b"", key)


def create_file(old: Path, new: Path, output: Path, key: bytes | None) -> list[str]:
    """Write the patch from `old` to `new`, and return the names of the files it leaves out.

    Beside the weights it carries the safetensors headers and the other files that differ.
    """
    with ExitStack() as stack:
        (before, theirs), (after, ours) = _open_all(old, stack), _open_all(new, stack)
        files: Attached = {n: (digest(d),) if theirs.get(n) == d else d for n, d in ours.items()}
        with stack.enter_context(_creating(output)).open("wb") as file:
            file.writelines(Encoder(before, after).frames(key, files))
    return sorted({*_names_in(new)} - ours.keys()) if new.is_dir() else []


def apply_file(old: Path, patch: Patch, output: Path) -> None:
    """Write the result of a patch, whole or not at all: a folder if `old` is one, else a file."""
    with _creating(output) as partial, ExitStack() as stack:
        base, own = _open_all(old, stack)
        decoder, headers = Decoder(patch, base), {}
        files = {name: _resolve(name, data, own) for name, data in patch.files.items()} or own
        for name, data in files.items():
            path = place(partial, name) if old.is_dir() or len(files) > 1 else partial
            if name.endswith(_SUFFIX):
                headers[path] = data
            else:
                path.write_bytes(data)
        result = create_weights(headers, stack)
        require_same(result.schema(), patch.schema, "the files' headers", "the weights")
        decoder.rebuild(result)


def _open_all(path: Path, stack: ExitStack) -> tuple[Weights, Files]:
    """A checkpoint's weights, and all that a patch can carry beside them."""
    weights, headers = open_weights(path, stack)
    if not headers:
        raise FormatError(f"{path} holds no {_SUFFIX} file")
    files = read_files(path, _PLAIN_PATH.fullmatch) if path.is_dir() else {}
    if (path / _INDEX).is_file():
        files[_INDEX] = (path / _INDEX).read_bytes()
    return weights, dict(sorted(files.items())) | headers


def _resolve(name: str, data: bytes | tuple[bytes], own: Files) -> bytes:
    """The contents of one of the result's files, from the patch or else from the base."""
    if isinstance(data, bytes):
        return data
    # A header may differ in its metadata. The tensors have digests of their own.
    if name not in own or (digest(own[name]) != data[0] and not name.endswith(_SUFFIX)):
        raise MismatchError(f"wrong base: its {name!r} is missing, or not the patch's")
    return own[name]


def _creating(output: Path) -> AbstractContextManager[Path]:
    if output.exists() or output.is_symlink():
        raise FileExistsError(f"{output} already exists")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent}")
    return replacing(output, sole_writer=False)
