"""An island's checkpoints: written whole or not at all, and checked before they are trusted.

A checkpoint is a folder named by a rising number. It holds `manifest.json`, with the format's
version and the XXH3-128 of the other files. With one rank that is `state.pt`, which loads with
`weights_only=True`. With several they are torch.distributed.checkpoint's.
"""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.team import Team
from diloco_sparse.training.errors import one_line

VERSION = 1
KEEP = 2
_ALONE = Team()

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int
    xxh3_128: str = ""


def save_checkpoint(folder: Path, state: dict[str, Any], team: Team = _ALONE) -> Path:
    """Adds a checkpoint, and then drops all but the newest `KEEP`. Every rank calls this."""
    partial = folder / "partial"
    if team.rank == 0:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    team.gather(None, None)
    if team.size == 1:
        torch.save(state, partial / "state.pt")
    else:
        _together(save, state, partial, team)
    return folder / team.gather(_seal(partial) if team.rank == 0 else "", str)[0]


def load_checkpoint(
    folder: Path, team: Team = _ALONE, template: Callable[[], dict[str, Any]] = dict
) -> dict[str, Any] | None:
    """The newest sound checkpoint, or None if none was ever saved. Every rank calls this.

    Several ranks read it into what `template` returns, which must be shaped like what they saved.
    """
    if not (name := team.gather(_newest_sound(folder) if team.rank == 0 else "", str)[0]):
        return None
    state: dict[str, Any]
    if team.size == 1:
        state = torch.load(folder / name / "state.pt", map_location="cpu", weights_only=True)
    else:
        _together(load, state := template(), folder / name, team)
    return state


def _together(action: Callable[..., object], state: dict[str, Any], path: Path, team: Team) -> None:
    try:
        action(state, checkpoint_id=path, process_group=team.backend)
    except CheckpointException as error:  # It is no Exception, and its text holds tracebacks.
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"checkpoint {path}, rank {rank}: {one_line(cause)}") from error


def _seal(partial: Path) -> str:
    """Puts a checkpoint in force, and returns its name."""
    folder = partial.parent
    earlier = _newest_first(folder)
    manifest = _Manifest(VERSION, _digest(partial))
    (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    for path in (*partial.iterdir(), partial):
        _flush(path)
    saved = partial.rename(folder / f"{int(earlier[0].name) + 1 if earlier else 1:06d}")
    _flush(folder)
    for path in earlier[KEEP - 1 :]:
        shutil.rmtree(path)
    return saved.name


def _newest_sound(folder: Path) -> str:
    damaged = []
    for path in _newest_first(folder):
        try:
            _verify(path)
        except (OSError, msgspec.DecodeError, FormatError) as error:
            logger.warning("checkpoint %s is damaged (%s); trying the one before", path, error)
            damaged.append(path)
            continue
        # Left in place, they would push this one out at the next save.
        for newer in damaged:
            shutil.rmtree(newer)
        return path.name
    if damaged:
        raise FormatError(
            f"every checkpoint in {folder} is damaged; delete that folder to start this island "
            "afresh, and it will catch up with any that are running"
        )
    return ""


def _verify(path: Path) -> None:
    manifest = msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Manifest)
    if manifest.version != VERSION:
        raise MismatchError(
            f"checkpoint {path} has format {manifest.version}, and this release reads {VERSION}; "
            "resume it with the release that wrote it"
        )
    if _digest(path) != manifest.xxh3_128:
        raise FormatError("its checksum does not match")


def _newest_first(folder: Path) -> list[Path]:
    numbered = (path for path in folder.glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def _digest(checkpoint: Path) -> str:
    digest = xxhash.xxh3_128()
    for pattern in ("state.pt", ".metadata", "*.distcp"):
        for path in sorted(checkpoint.glob(pattern)):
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
