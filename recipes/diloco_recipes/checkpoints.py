"""An island's checkpoints, which are written atomically and verified before they are loaded.

A checkpoint is a folder named by a rising number. It holds `manifest.json`, with the format's
version and the XXH3-128 of the other files. With one rank that is `state.pt`, which loads with
`weights_only=True`. With several they are torch.distributed.checkpoint's. A checkpoint for
which the disk had no room is in the temporary folder, and a symbolic link takes its place.
"""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from diloco_recipes.errors import system_cause, writing
from diloco_recipes.tokens import Cursor
from diloco_sparse import DiLoCoError, FormatError, MismatchError, SparseDiLoCo, StoreError
from diloco_sparse.atomic import replacing
from diloco_sparse.ranks import RankGroup

# Learning rates, dropout and batches are functions of the step, unless the data is streamed.


@dataclass
class TrainProgress:
    """How far the training loop has come."""

    step: int = 0
    """How many inner steps have been taken."""
    tokens: int = 0
    """How many tokens the island has trained on since the last round."""
    in_round: bool = False
    """Whether the last step began a round but is missing from the optimizer's `inner_steps`.

    Only checkpoints of release 1 set this.
    """


@dataclass(frozen=True)
class TrainState:
    """The objects that are saved and loaded together. Frozen weights are left out."""

    model: nn.Module
    inner: dict[str, torch.optim.Optimizer]
    """The inner optimizers, by their keys in the state."""
    diloco: SparseDiLoCo
    progress: TrainProgress
    ranks: RankGroup
    cursors: Sequence[Cursor] = ()
    """The place in a stream: the island's own, or in pooled training that of each island."""

    def state_dict(self) -> dict[str, Any]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        return {
            "model": {name: t for name, t in self.model.state_dict().items() if name not in frozen},
            **{key: optimizer.state_dict() for key, optimizer in self.inner.items()},
            "diloco": self.diloco.state_dict(),
            "position": asdict(self.progress),
            **{key: cursor.state_dict() for key, cursor in self._cursors_by_key().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | saved["model"])
        for key, optimizer in self.inner.items():
            optimizer.load_state_dict(saved[key])
            for state in optimizer.state.values():  # These are still mapped from the file.
                state.update({name: tensor.clone() for name, tensor in state.items()})
        self.diloco.load_state_dict(saved["diloco"])
        vars(self.progress).update(saved["position"])
        for key, cursor in self._cursors_by_key().items():
            cursor.load_state_dict(saved[key])

    def _cursors_by_key(self) -> dict[str, Cursor]:
        """Of the values that ranks save under one key, a distributed checkpoint keeps one."""
        own, size = self.ranks.rank, self.ranks.size
        return {f"stream of rank {n * size + own}": each for n, each in enumerate(self.cursors)}


VERSION = 1
KEEP = 2
_ONE_RANK = RankGroup()
_TEMPORARY_PREFIX = "diloco-sparse-checkpoint-"

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int
    xxh3_128: str = ""
    final: bool = False
    """Whether all rounds were finished, so that only the export remains."""


def save_checkpoint(
    folder: Path, state: dict[str, Any], ranks: RankGroup = _ONE_RANK, *, final: bool = False
) -> Path:
    """Adds a checkpoint, and then drops all but the newest `KEEP`. Every rank calls this.

    If it cannot be written, every rank raises `StoreError`, and nothing of it is left.
    """
    partial = folder / "partial"  # All ranks write here, so the name is fixed.

    def begin() -> None:
        for unfinished in (partial, *folder.glob(".*.partial-*")):  # From a save that was killed.
            shutil.rmtree(unfinished, ignore_errors=True)
        partial.mkdir(parents=True)

    try:
        _on_first_rank(begin, folder, ranks)
        if ranks.size == 1:
            # Pass a file object: given a path, torch writes in C++ and loses the errno.
            with writing(partial / "state.pt"), (partial / "state.pt").open("wb") as file:
                torch.save(state, file)
        else:
            _on_all_ranks(save, state, partial, ranks)
        return folder / _on_first_rank(lambda: _commit(partial, final), folder, ranks)
    finally:
        if ranks.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)


def save_making_room(folder: Path, state: dict[str, Any], ranks: RankGroup, *, final: bool) -> None:
    """Saves a checkpoint, if need be in place of all but the newest. Every rank calls this."""
    try:
        save_checkpoint(folder, state, ranks, final=final)
    except StoreError as error:
        # The disk may be full whatever the error says: a distributed checkpoint loses the errno.
        if not drop_older_checkpoints(folder, ranks):
            raise
        logger.warning("%s; trying again without the older checkpoint", error)
        save_checkpoint(folder, state, ranks, final=final)


def save_checkpoint_elsewhere(
    folder: Path, state: dict[str, Any], ranks: RankGroup, *, final: bool
) -> tuple[Path, bool]:
    """Saves `folder`'s next checkpoint in the temporary folder. Every rank calls this.

    Returns its path, and whether `folder` had room for a link to it.
    """
    spare = Path(
        _on_first_rank(lambda: tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX), "to $TMPDIR", ranks)
    )
    try:
        first = save_checkpoint(spare, state, ranks, final=final)
    except StoreError:
        shutil.rmtree(spare, ignore_errors=True)
        raise
    saved = Path(_on_first_rank(lambda: first.rename(spare / _next_name(folder)), spare, ranks))
    try:
        _on_first_rank(lambda: (folder / saved.name).symlink_to(saved), folder, ranks)
    except StoreError:
        return saved, False
    with suppress(StoreError):
        _on_first_rank(lambda: _keep_newest(folder, 1), folder, ranks)
    return saved, True


def drop_older_checkpoints(folder: Path, ranks: RankGroup = _ONE_RANK) -> bool:
    """Keeps only the newest sound one, and says if there were older. Every rank calls this."""

    def drop() -> int:
        return _keep_newest(folder, 1) if _newest_intact(folder) else 0

    return int(_on_first_rank(drop, folder, ranks)) > 0


def remove_checkpoints(folder: Path) -> None:
    for path in _newest_first(folder):
        with suppress(OSError):
            _remove(path)
    shutil.rmtree(folder, ignore_errors=True)


def load_checkpoint(
    folder: Path, ranks: RankGroup = _ONE_RANK, template: Callable[[], dict[str, Any]] = dict
) -> dict[str, Any] | None:
    """Load the newest intact checkpoint, or None if none was ever saved. Every rank calls this.

    One rank maps the file, so its tensors must be copied for the file's room to be freed.
    Several ranks read it into what `template` returns, which must be shaped like what they saved.
    The result's `final` says whether it was saved as final.
    """
    if not (name := ranks.all_gather(_newest_intact(folder) if ranks.rank == 0 else "", str)[0]):
        return None
    state: dict[str, Any]
    if ranks.size == 1:
        state = torch.load(folder / name / "state.pt", "cpu", weights_only=True, mmap=True)
    else:
        _on_all_ranks(load, state := template(), folder / name, ranks)
    return state | {"final": _manifest(folder / name).final}


def _on_all_ranks(
    action: Callable[..., object], state: dict[str, Any], path: Path, ranks: RankGroup
) -> None:
    try:
        action(state, checkpoint_id=path, process_group=ranks.backend)
    except CheckpointException as error:  # It is a BaseException, and its text holds tracebacks.
        rank, (cause, _) = min(error.failures.items())
        raise StoreError(f"checkpoint {path}, rank {rank}: {system_cause(cause)}") from error


def _on_first_rank(action: Callable[[], object], path: object, ranks: RankGroup) -> str:
    """Run a write to `path` on rank 0. Every rank returns its result as text, or raises."""
    result = failure = ""
    if ranks.rank == 0:
        try:
            with writing(path):
                result = str(action())
        except DiLoCoError as error:
            failure = str(error)
    result, failure = ranks.all_gather((result, failure), tuple[str, str])[0]
    if failure:
        raise StoreError(failure)
    return result


def _commit(partial: Path, final: bool) -> str:
    """Add the manifest, make the checkpoint the newest, drop old ones, and return its name."""
    folder = partial.parent
    manifest = _Manifest(VERSION, _digest(partial), final)
    (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    saved = folder / _next_name(folder)
    with replacing(saved) as staged:
        partial.rename(staged)
    _keep_newest(folder, KEEP)
    return saved.name


def _keep_newest(folder: Path, count: int) -> int:
    """Remove the other checkpoints, and return how many there were.

    The temporary folder may be cleared, so the newest checkpoint that is not there stays too.
    """
    saved = _newest_first(folder)
    lasting = next((path for path in saved if not path.is_symlink()), None)
    older = [path for path in saved[count:] if path != lasting]
    for path in older:
        _remove(path)
    return len(older)


def _next_name(folder: Path) -> str:
    earlier = _newest_first(folder)
    return f"{int(earlier[0].name) + 1 if earlier else 1:06d}"


def _remove(checkpoint: Path) -> None:
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
        return
    if (spare := checkpoint.readlink().parent).name.startswith(_TEMPORARY_PREFIX):
        shutil.rmtree(spare, ignore_errors=True)
    checkpoint.unlink()


def _newest_intact(folder: Path) -> str:
    """The name of the newest checkpoint that is sound. A read error is no damage, and is raised."""
    damaged = []
    for path in _newest_first(folder):
        try:
            _verify(path)
        except (FileNotFoundError, msgspec.DecodeError, FormatError) as error:
            logger.warning("checkpoint %s is damaged (%s); trying the one before", path, error)
            damaged.append(path)
            continue
        except OSError as error:
            raise StoreError(f"cannot read {path}: {system_cause(error)}") from error
        # Set the damaged ones aside, or the next save would keep one of them and drop this one.
        for newer in damaged:
            newer.rename(folder / f"damaged-{newer.name}-{secrets.token_hex(4)}")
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
    # Check the owner: after the temporary folder is cleared, anyone could reuse the name.
    spare = path.readlink().parent if path.is_symlink() else path
    if spare.name.startswith(_TEMPORARY_PREFIX) and spare.lstat().st_uid != os.getuid():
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
    # `glob` would take a folder that cannot be read for an empty one.
    listed = folder.iterdir() if folder.exists() else ()
    numbered = (path for path in listed if path.name.isdecimal())
    return sorted(numbered, key=lambda path: int(path.name), reverse=True)


def _digest(checkpoint: Path) -> str:
    digest = xxhash.xxh3_128()
    for pattern in ("state.pt", ".metadata", "*.distcp"):
        for path in sorted(path for path in checkpoint.iterdir() if path.match(pattern)):
            with path.open("rb") as file:
                while block := file.read(2**22):
                    digest.update(block)
    return digest.hexdigest()
