"""Patches between checkpoints on disk. An output appears whole or not at all."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diloco_sparse.atomic import replacing
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches import apply, create, safetensors_file
from diloco_sparse.patches.container import Files, Patch
from diloco_sparse.patches.safetensors_file import INDEX, PLAIN_PATH, SUFFIX, holds_weights
from diloco_sparse.patches.schema import require_same
from diloco_sparse.patches.tensor_bytes import schema_of
from diloco_sparse.wire.primitives import digest


def open_patch(file: Path, key: bytes | None) -> Patch:
    """Open a patch by mapping its file, so that its sections are paged in as they are read."""
    try:
        data = np.asarray(np.memmap(file, np.uint8, "c"))
    except ValueError:
        raise FormatError("this is not a diloco_sparse patch: it is empty") from None
    return Patch(data, key)


def create_file(old: Path, new: Path, output: Path, key: bytes | None) -> list[str]:
    """Write the patch from `old` to `new`, and return the names of the files it leaves out.

    Beside the weights it carries the safetensors headers and the other files that differ.
    """
    with ExitStack() as stack:
        before, after = safetensors_file.read(old, stack), safetensors_file.read(new, stack)
        (theirs, _), (ours, skipped) = _contents(old, before), _contents(new, after)
        files: Files = {
            name: (digest(data),) if theirs.get(name) == data else data
            for name, data in ours.items()
        }
        _require_unused(output)
        with replacing(output, sole_writer=False) as partial, partial.open("wb") as file:
            create.write(before.weights, after.weights, file.write, key=key, files=files)
    return skipped


def apply_file(old: Path, patch_path: Path, output: Path, key: bytes | None) -> None:
    """Write the result of a patch: a folder if `old` is one, and else a file."""
    patch = open_patch(patch_path, key)
    _require_unused(output)
    with replacing(output, sole_writer=False) as partial, ExitStack() as stack:
        base = safetensors_file.read(old, stack)
        require_same(schema_of(base.weights), patch.schema, str(old), "the patch")
        own = _contents(old, base)[0]
        files = {name: _resolve(name, data, own) for name, data in patch.files.items()} or own
        headers = {name: data for name, data in files.items() if name.endswith(SUFFIX)}
        lone_file = not old.is_dir() and len(files) == 1
        folder = partial
        if lone_file:  # It is built in a folder too, and then moved out.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=output.parent)))
        for name in files.keys() - headers.keys():
            safetensors_file.place(folder, name).write_bytes(files[name])
        result = safetensors_file.create(folder, headers, patch.schema, stack)
        apply.rebuild(patch, base.weights, result.weights)
        if lone_file:
            (folder / next(iter(files))).rename(partial)


def inspect_file(path: Path, key: bytes | None) -> dict[str, str]:
    """Verify as much of a patch as is possible without its base, and describe it."""
    patch = open_patch(path, key)
    for index in range(len(patch.sections)):
        patch.body(index)
    words = max(patch.nbytes // 2, 1)
    cost = f", {patch.size / patch.changed:.2f} for each change" if patch.changed else ""
    carried = [repr(name) for name, data in patch.files.items() if isinstance(data, bytes)]
    return {
        "base": patch.base.hex() if patch.base else "none: this is a snapshot",
        "result": patch.result.hex(),
        "tensors": f"{len(patch.schema):,}, of {patch.nbytes:,} bytes",
        "changed": f"{patch.changed:,} 16-bit words, {patch.changed / words:.3%}",
        "size": f"{patch.size:,} bytes{cost}",
        "files": ", ".join(carried) or "none",
    }


def _resolve(name: str, data: bytes | tuple[bytes], own: dict[str, bytes]) -> bytes:
    """The contents of one of the result's files, from the patch or else from the base."""
    if isinstance(data, bytes):
        return data
    # A header may differ in its metadata. The tensors have digests of their own.
    if name not in own or (digest(own[name]) != data[0] and not name.endswith(SUFFIX)):
        raise MismatchError(f"wrong base: its {name!r} is missing, or not the patch's")
    return own[name]


def _contents(
    path: Path, opened: safetensors_file.Checkpoint
) -> tuple[dict[str, bytes], list[str]]:
    names = {*safetensors_file.names_in(path)} - opened.headers.keys() if path.is_dir() else set()
    skipped = {name for name in names if holds_weights(name) or not PLAIN_PATH.fullmatch(name)}
    skipped -= {INDEX}
    files = {name: (path / name).read_bytes() for name in sorted(names - skipped)}
    return files | opened.headers, sorted(skipped)


def _require_unused(output: Path) -> None:
    if output.exists() or output.is_symlink():
        raise FileExistsError(f"{output} already exists")
    if not output.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {output.parent}")
