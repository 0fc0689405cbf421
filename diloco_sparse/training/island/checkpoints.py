"""An island's checkpoints: written whole or not at all, and checked before they are trusted.

A checkpoint is a folder named by a rising number. It holds `manifest.json`, with the format's
version and the XXH3-128 of the other files. With one rank that is `state.pt`, which loads with
`weights_only=True`. With several they are torch.distributed.checkpoint's. One that did not fit
lies in the temporary folder, and a symbolic link takes its place.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from diloco_sparse.errors import FormatError, MismatchError, StoreError
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import system_cause, writing

VERSION = 1
KEEP = 2
_ALONE = RankGroup()
_ELSEWHERE = "diloco-sparse-checkpoint-"

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int
    xxh3_128: str = ""
    final: bool = False
    """The islands had finished the last round together, so only the export is left."""


def save_checkpoint(
    folder: Path, state: dict[str, Any], team: RankGroup = _ALONE, *, final: bool = False
) -> Path:
    """Adds a checkpoint, and then drops all but the newest `KEEP`. Every rank calls this.

    If it cannot be written, every rank raises `StoreError`, and nothing of it is left.
    """
    partial = folder / "partial"

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)

    try:
        _on_first_rank(begin, folder, team)
        if team.size == 1:
            # Given a path, torch would write in C++, and lose the reason for a failure.
            with writing(partial / "state.pt"), (partial / "state.pt").open("wb") as file:
                torch.save(state, file)
        else:
            _together(save, state, partial, team)
        return folder / _on_first_rank(lambda: _seal(partial, final), folder, team)
    finally:
        if team.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def save_checkpoint_elsewhere(
    folder: Path, state: dict[str, Any], team: RankGroup, *, final: bool
) -> tuple[Path, bool]:
    """Saves `folder`'s next checkpoint in the temporary folder. Every rank calls this.

    Returns where it lies, and whether `folder` had room for a link to it.
    """
    spare = Path(_on_first_rank(lambda: tempfile.mkdtemp(prefix=_ELSEWHERE), "to $TMPDIR", team))
    try:
        first = save_checkpoint(spare, state, team, final=final)
    except StoreError:
        shutil.rmtree(spare, ignore_errors=True)
        raise
    saved = Path(_on_first_rank(lambda: first.rename(spare / _next_name(folder)), spare, team))
    try:
        _on_first_rank(lambda: (folder / saved.name).symlink_to(saved), folder, team)
    except StoreError:
        return saved, False
    return saved, True


def drop_older_checkpoints(folder: Path, team: RankGroup) -> bool:
    """Keeps only the newest, and says whether there were others. Every rank calls this."""
    older = _newest_first(folder)[1:] if team.rank == 0 else []

    def drop() -> None:
        for path in older:
            _remove(path)

    _on_first_rank(drop, folder, team)
    return any(team.all_gather(bool(older), bool))


def remove_checkpoints(folder: Path) -> None:
    for path in _newest_first(folder):
        with suppress(OSError):
            _remove(path)
    shutil.rmtree(folder, ignore_errors=True)


def newest_is_final(folder: Path, team: RankGroup) -> bool:
    """Whether the checkpoint that `load_checkpoint` has just read was saved as final."""
    newest = _newest_first(folder)[:1] if team.rank == 0 else []
    return any(team.all_gather(any(_manifest(path).final for path in newest), bool))


def load_checkpoint(
    folder: Path, team: RankGroup = _ALONE, template: Callable[[], dict[str, Any]] = dict
) -> dict[str, Any] | None:
    """The newest sound checkpoint, or None if none was ever saved. Every rank calls this.

    Several ranks read it into what `template` returns, which must be shaped like what they saved.
    """
    if not (name := team.all_gather(_newest_sound(folder) if team.rank == 0 else "", str)[0]):
        return None
    state: dict[str, Any]
    if team.size == 1:
        state = torch.load(folder / name / "state.pt", map_location="cpu", weights_only=True)
    else:
        _together(load, state := template(), folder / name, team)
    return state


def _together(
    action: Callable[..., object], state: dict[str, Any], path: Path, team: RankGroup
) -> None:
    try:
        action(state, checkpoint_id=path, process_group=team.backend)
    except CheckpointException as error:  # It is no Exception, and its text holds tracebacks.
        rank, (cause, _) = min(error.failures.items())
        raise StoreError(f"checkpoint {path}, rank {rank}: {system_cause(cause)}") from error


def _on_first_rank(action: Callable[[], object], path: object, team: RankGroup) -> str:
    """Every rank gets the action's result as text, or raises its failure to write `path`."""
    result = failure = ""
    if team.rank == 0:
        try:
            with writing(path):
                result = str(action())
        except StoreError as error:
            failure = str(error)
    result, failure = team.all_gather((result, failure), tuple[str, str])[0]
    if failure:
        raise StoreError(failure)
    return result


def _seal(partial: Path, final: bool) -> str:
    """Puts a checkpoint in force, and returns its name."""
    folder = partial.parent
    earlier = _newest_first(folder)
    manifest = _Manifest(VERSION, _digest(partial), final)
    (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    for path in (*partial.iterdir(), partial):
        _flush(path)
    saved = partial.rename(folder / _next_name(folder))
    _flush(folder)
    for path in earlier[KEEP - 1 :]:
        _remove(path)
    return saved.name


def _next_name(folder: Path) -> str:
    earlier = _newest_first(folder)
    return f"{int(earlier[0].name) + 1 if earlier else 1:06d}"


def _remove(checkpoint: Path) -> None:
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
        return
    if (spare := checkpoint.readlink().parent).name.startswith(_ELSEWHERE):
        shutil.rmtree(spare, ignore_errors=True)
    checkpoint.unlink()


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
            _remove(newer)
        return path.name
    if damaged:
        raise FormatError(
            f"every checkpoint in {folder} is damaged; delete that folder to start this island "
            "afresh, and it will catch up with any that are running"
        )
    return ""


def _manifest(path: Path) -> _Manifest:
    return msgspec.json.decode((path / "manifest.json").read_bytes(), type=_Manifest)


def _verify(path: Path) -> None:
    # Once the temporary folder has been cleared, anyone can make a folder of that name.
    spare = path.readlink().parent if path.is_symlink() else path
    if spare.name.startswith(_ELSEWHERE) and spare.lstat().st_uid != os.getuid():
        raise FormatError(f"{spare} belongs to another user")
    manifest = _manifest(path)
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
