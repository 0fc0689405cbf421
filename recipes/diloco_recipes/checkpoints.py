"""An island's checkpoints, which are written atomically and verified before they are loaded.

A checkpoint is a folder named by a rising number. It holds `manifest.json`, with the format's
version and the XXH3-128 of the other files. With one rank that is `state.pt`, which loads with
`weights_only=True`. With several they are torch.distributed.checkpoint's. A checkpoint for
which the disk had no room is in the temporary folder, and a symbolic link takes its place.
"""

import hashlib
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException

from diloco_recipes.errors import system_cause, writing
from diloco_sparse import FormatError, MismatchError, StoreError
from diloco_sparse.atomic import replacing
from diloco_sparse.ranks import RankGroup

_VERSION, _KEEP = 1, 2
_TEMPORARY_PREFIX = "diloco-sparse-checkpoint-"

State = dict[str, Any]

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int
    xxh3_128: str = ""
    final: bool = False  # Whether all rounds were finished, so that only the export remains.


class Checkpoints:
    """The checkpoints in one folder. All ranks of an island call each method together."""

    def __init__(self, folder: Path, ranks: RankGroup | None = None) -> None:
        self._folder, self._ranks = folder, ranks or RankGroup()

    def save(self, state: State, *, final: bool = False) -> Path:
        """Add a checkpoint, if need be in place of all but the newest, or raise `StoreError`."""
        try:
            return self._write(state, final, self._folder)
        except StoreError as error:
            # The disk may be full whatever the error says: distributed checkpoints lose the errno.
            if not self.drop_older():
                raise
            logger.warning("%s; trying again without the older checkpoint", error)
            return self._write(state, final, self._folder)

    def save_elsewhere(self, state: State, *, final: bool = False) -> str:
        """Save the next checkpoint in the temporary folder, and say how a resume finds it."""
        spare = self._on_first_rank(lambda: tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX))
        try:
            saved = self._write(state, final, Path(spare))
        except StoreError:
            shutil.rmtree(spare, ignore_errors=True)
            raise
        advice = f"; to resume, move that folder into {self._folder}"
        with suppress(StoreError):
            self._on_first_rank(lambda: (self._folder / saved.name).symlink_to(saved))
            advice = ", where a resume will find it"
            self._on_first_rank(lambda: self._keep_newest(1))
        return f"the checkpoint is in {saved}{advice}"

    def load(self, template: Callable[[], State] = dict) -> State | None:
        """Load the newest intact checkpoint, with its `final`, or None if none was ever saved.

        One rank maps the file, so its tensors must be copied for the file's room to be freed.
        Several ranks read into what `template` returns, which must be shaped like what they saved.
        """
        own = self._newest_intact() if self._ranks.rank == 0 else ""
        if not (name := self._ranks.all_gather(own, str)[0]):
            return None
        path = self._folder / name
        if self._ranks.size == 1:
            state: State = torch.load(path / "state.pt", "cpu", weights_only=True, mmap=True)
        else:
            self._on_all_ranks(state_dict_loader.load, state := template(), path)
        return state | {"final": _manifest(path).final}

    def drop_older(self) -> bool:
        """Keep only the newest sound one, and return whether there were older ones."""
        return bool(self._on_first_rank(lambda: self._newest_intact() and self._keep_newest(1)))

    def remove(self) -> None:
        with suppress(OSError):
            self._keep_newest(0)  # This follows links into the temporary folder.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, state: State, final: bool, place: Path) -> Path:
        """Write the next checkpoint under `place`. After a failure nothing of it is left."""
        partial = place / "partial"  # All ranks write here, so the name is fixed.

        def begin() -> None:
            for unfinished in (partial, *place.glob(".*.partial-*")):  # Left by a killed save.
                shutil.rmtree(unfinished, ignore_errors=True)
            partial.mkdir(parents=True)

        def commit() -> str:
            manifest = _Manifest(_VERSION, _digest(partial), final)
            (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
            name = f"{max((int(path.name) for path in self._newest_first()), default=0) + 1:06d}"
            with replacing(place / name) as staged:
                partial.rename(staged)
            Checkpoints(place)._keep_newest(_KEEP)
            return name

        try:
            self._on_first_rank(begin, place)
            if self._ranks.size == 1:
                # Pass a file object: given a path, torch writes in C++ and loses the errno.
                with writing(partial / "state.pt"), (partial / "state.pt").open("wb") as file:
                    torch.save(state, file)
            else:
                self._on_all_ranks(state_dict_saver.save, state, partial)
            return Path(place, self._on_first_rank(commit, place))
        finally:
            if self._ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def _on_all_ranks(self, action: Callable[..., object], state: State, path: Path) -> None:
        try:
            action(state, checkpoint_id=path, process_group=self._ranks.backend)
        except CheckpointException as error:  # It is a BaseException, with tracebacks for text.
            rank, (cause, _) = min(error.failures.items())
            raise StoreError(f"checkpoint {path}, rank {rank}: {system_cause(cause)}") from error

    def _on_first_rank(self, action: Callable[[], object], place: Path | None = None) -> Any:
        """Run a write on rank 0. Every rank returns its result, or raises."""
        with self._ranks.failing_together(), writing(place or self._folder):
            result = action() if self._ranks.rank == 0 else None
        return self._ranks.all_gather(result, Any)[0]

    def _newest_first(self) -> list[Path]:
        # `glob` would take a folder that cannot be read for an empty one.
        listed = self._folder.iterdir() if self._folder.exists() else ()
        return sorted((p for p in listed if p.name.isdecimal()), key=lambda p: -int(p.name))

    def _keep_newest(self, count: int) -> int:
        """Remove the other checkpoints, and return how many there were."""
        saved = self._newest_first()
        # The temporary folder may be cleared, so the newest checkpoint that is not there stays too.
        lasting = next((path for path in saved if not path.is_symlink()), None)
        older = [path for path in saved[count:] if path != lasting]
        for path in older:
            _remove(path)
        return len(older)

    def _newest_intact(self) -> str:
        """The name of the newest sound checkpoint. A read error is no damage, and is raised."""
        damaged = []
        for path in self._newest_first():
            try:
                _verify(path)
            except (FileNotFoundError, msgspec.DecodeError, FormatError) as error:
                logger.warning("checkpoint %s is damaged (%s); trying the one before", path, error)
                damaged.append(path)
            except OSError as error:
                raise StoreError(f"cannot read {path}: {system_cause(error)}") from error
            else:
                for newer in damaged:  # Or the next save would keep one of them, and drop this one.
                    newer.rename(self._folder / f"damaged-{newer.name}-{secrets.token_hex(4)}")
                return path.name
        if damaged:
            raise FormatError(
                f"every checkpoint in {self._folder} is damaged; delete that folder to start this "
                "island afresh, and it will catch up with any that are running"
            )
        return ""


def _remove(checkpoint: Path) -> None:
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
        return
    if (spare := checkpoint.readlink().parent).name.startswith(_TEMPORARY_PREFIX):
        shutil.rmtree(spare, ignore_errors=True)
    checkpoint.unlink()


def _manifest(checkpoint: Path) -> _Manifest:
    return msgspec.json.decode((checkpoint / "manifest.json").read_bytes(), type=_Manifest)


def _verify(checkpoint: Path) -> None:
    # Check the owner: after the temporary folder is cleared, anyone could reuse the name.
    spare = checkpoint.readlink().parent if checkpoint.is_symlink() else checkpoint
    if spare.name.startswith(_TEMPORARY_PREFIX) and spare.lstat().st_uid != os.getuid():
        raise FormatError(f"{spare} belongs to another user")
    if (manifest := _manifest(checkpoint)).version != _VERSION:
        raise MismatchError(
            f"checkpoint {checkpoint} has format {manifest.version}, and this release reads "
            f"{_VERSION}; resume it with the release that wrote it"
        )
    if _digest(checkpoint) != manifest.xxh3_128:
        raise FormatError("its checksum does not match")


def _digest(checkpoint: Path) -> str:
    digest: Any = xxhash.xxh3_128()
    for pattern in ("state.pt", ".metadata", "*.distcp"):
        for path in sorted(path for path in checkpoint.iterdir() if path.match(pattern)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())
