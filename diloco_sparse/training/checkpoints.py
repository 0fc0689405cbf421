"""An island's checkpoints: written whole or not at all, and checked before they are trusted.

A checkpoint is a folder named by a rising number. It holds `state.pt`, which loads with
`weights_only=True`, and `manifest.json`, with the format's version and the state's XXH3-128.
"""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

from diloco_sparse.errors import FormatError, MismatchError

VERSION = 1
KEEP = 2

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int
    xxh3_128: str = ""


def save_checkpoint(folder: Path, state: dict[str, Any]) -> Path:
    """Adds a checkpoint, and then drops all but the newest `KEEP`."""
    earlier = _newest_first(folder)
    partial = folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    torch.save(state, partial / "state.pt")
    manifest = _Manifest(VERSION, _digest(partial / "state.pt"))
    (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    for path in (*partial.iterdir(), partial):
        _flush(path)
    saved = partial.rename(folder / f"{int(earlier[0].name) + 1 if earlier else 1:06d}")
    _flush(folder)
    for path in earlier[KEEP - 1 :]:
        shutil.rmtree(path)
    return saved


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest sound checkpoint, or None if none was ever saved."""
    damaged = []
    for path in _newest_first(folder):
        try:
            state = _read(path)
        except (OSError, msgspec.DecodeError, FormatError) as error:
            logger.warning("checkpoint %s is damaged (%s); trying the one before", path, error)
            damaged.append(path)
            continue
        # Left in place, they would push this one out at the next save.
        for newer in damaged:
            shutil.rmtree(newer)
        return state
    if damaged:
        raise FormatError(
            f"every checkpoint in {folder} is damaged; delete that folder to start this island "
            "afresh, and it will catch up with any that are running"
        )
    return None


def _read(path: Path) -> dict[str, Any]:
    manifest = msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Manifest)
    if manifest.version != VERSION:
        raise MismatchError(
            f"checkpoint {path} has format {manifest.version}, and this release reads {VERSION}; "
            "resume it with the release that wrote it"
        )
    if _digest(path / "state.pt") != manifest.xxh3_128:
        raise FormatError("its checksum does not match")
    state: dict[str, Any] = torch.load(path / "state.pt", map_location="cpu", weights_only=True)
    return state


def _newest_first(folder: Path) -> list[Path]:
    numbered = (path for path in folder.glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
