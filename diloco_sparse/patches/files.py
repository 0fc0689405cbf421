"""Patches between checkpoints on disk. An output appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec import apply, create
from diloco_sparse.patches.codec.container import Files, Patch
from diloco_sparse.patches.tensors import safetensors_file as checkpoint
from diloco_sparse.patches.tensors import tensor_bytes as slabs
from diloco_sparse.wire.byte_arrays import digest


def open_patch(file: Path | BinaryIO, key: bytes | None) -> Patch:
    """Map a patch. Its sections are paged in as they are read."""
    try:
        data = np.asarray(np.memmap(file, np.uint8, "c"))
    except ValueError:
        raise FormatError("this is not a diloco_sparse patch: it is empty") from None
    return Patch(data, key)


def create_file(old: Path, new: Path, output: Path, key: bytes | None) -> list[str]:
    """Write the patch from `old` to `new`. Returns what lies in `new` and is not covered.

    Beside the weights it carries the safetensors headers and the small files that differ.
    """
    with ExitStack() as stack:
        before, after = checkpoint.read(old, stack), checkpoint.read(new, stack)
        (theirs, _), (ours, skipped) = _contents(old, before), _contents(new, after)
        files: Files = {
            name: (digest(data),) if theirs.get(name) == data else data
            for name, data in ours.items()
        }
        draft = stack.enter_context(_drafting(output))
        with draft.open("wb") as file:
            create.write(before.slabs, after.slabs, file.write, key=key, files=files)
    return skipped


def apply_file(old: Path, patch_path: Path, output: Path, key: bytes | None) -> None:
    """Write the result of a patch: a folder if `old` is one, and else a file."""
    patch = open_patch(patch_path, key)
    with _drafting(output) as draft, ExitStack() as stack:
        base = checkpoint.read(old, stack)
        slabs.require_same(slabs.table_of(base.slabs), patch.table, str(old), "the patch")
        own = _contents(old, base)[0]
        files = {name: _resolve(name, data, own) for name, data in patch.files.items()} or own
        headers = {name: data for name, data in files.items() if name.endswith(checkpoint.SUFFIX)}
        folder = draft.with_name("folder")
        folder.mkdir()
        for name in files.keys() - headers.keys():
            (folder / checkpoint.checked_name(name)).write_bytes(files[name])
        result = checkpoint.create(folder, headers, patch.table, stack)
        apply.rebuild(patch, base.slabs, result.slabs)
        lone = not old.is_dir() and len(files) == 1
        (folder / next(iter(files)) if lone else folder).rename(draft)


def inspect_file(path: Path, key: bytes | None) -> dict[str, str]:
    """Verify all that can be without the base, and return facts for a person to read."""
    patch = open_patch(path, key)
    for index in range(len(patch.sections)):
        patch.body(index)
    words = max(patch.nbytes // 2, 1)
    cost = f", {patch.size / patch.changed:.2f} for each change" if patch.changed else ""
    carried = [repr(name) for name, data in patch.files.items() if isinstance(data, bytes)]
    return {
        "base": patch.base.hex() if patch.base else "none: this is a snapshot",
        "result": patch.result.hex(),
        "tensors": f"{len(patch.table):,}, of {patch.nbytes:,} bytes",
        "changed": f"{patch.changed:,} 16-bit words, {patch.changed / words:.3%}",
        "size": f"{patch.size:,} bytes{cost}",
        "files": ", ".join(carried) or "none",
    }


def _resolve(name: str, data: bytes | tuple[bytes], own: dict[str, bytes]) -> bytes:
    if isinstance(data, bytes):
        return data
    # A header may differ in its metadata. The tensors have digests of their own.
    if name not in own or (digest(own[name]) != data[0] and not name.endswith(checkpoint.SUFFIX)):
        raise MismatchError(f"wrong base: its {name!r} is missing, or not the patch's")
    return own[name]


def _contents(path: Path, opened: checkpoint.Checkpoint) -> tuple[dict[str, bytes], list[str]]:
    files, skipped = checkpoint.small_files(path) if path.is_dir() else ({}, [])
    return files | opened.headers, skipped


@contextmanager
def _drafting(output: Path) -> Iterator[Path]:
    if output.exists() or output.is_symlink():
        raise FileExistsError(f"{output} already exists")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent}")
    folder = Path(tempfile.mkdtemp(prefix=".draft-", dir=output.parent))
    try:
        yield folder / "draft"
        (folder / "draft").rename(output)
    finally:
        shutil.rmtree(folder)
