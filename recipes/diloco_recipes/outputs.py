"""The weights that an island writes: its checkpoints, its publications and the final model.

A checkpoint is a folder named by a rising number. It holds `manifest.json`, with the format's
version and the XXH3-128 of the other files. With one rank that is `state.pt`, which loads with
`weights_only=True`. With several they are torch.distributed.checkpoint's. That would copy parts of
the state of `SparseDiLoCo`, so from version 2 on each rank has a `diloco-RANK.pt` for it. A
checkpoint that the disk had no room for is in the temporary folder, behind a symbolic link.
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
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from diloco_recipes.errors import system_cause, writing
from diloco_recipes.launch import Halt, Job
from diloco_recipes.models import build_tokenizer, is_narrow, widen_on_host
from diloco_recipes.runs import read_json, write_json
from diloco_sparse import FormatError, Publication, Publisher, SparseDiLoCo, StoreError, shards
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import PENDING, Store, place, saved_form
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import replacing

_KEEP, _OF_RANKS = 2, "diloco-*.pt"
_TEMPORARY_PREFIX = "diloco-sparse-checkpoint-"

State = dict[str, Any]

logger = logging.getLogger(__name__)


class _Manifest(msgspec.Struct):
    version: int = 2
    xxh3_128: str = ""
    final: bool = False  # Whether all rounds were finished, so that only the export remains.
    ranks: int = 0  # How many saved it, if that is known.


class _Identity(msgspec.Struct):
    """A store belongs to the id of the run that first published there, which identity.json keeps.

    Islands that were all killed before their first checkpoint agree on a new id.
    """

    version: int = 1
    run_id: str = ""


class Checkpoints:
    """Writes a folder's checkpoints atomically, and verifies them. All ranks call together."""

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

        Files are mapped, so their tensors must be copied for the files' room to be freed. Several
        ranks read the rest into what `template` returns, which is shaped like what they saved.
        """
        own = self._newest_intact() if self._ranks.rank == 0 else ""
        if not (name := self._ranks.all_gather(own, str)[0]):
            return None
        manifest = read_json((path := self._folder / name) / "manifest.json", _Manifest)
        size = 1 if (path / "state.pt").exists() else (manifest and manifest.ranks) or None
        own_files = {k: v for file in path.glob(_OF_RANKS) for k, v in _mapped(file).items()}
        if size == self._ranks.size == 1:
            state = _mapped(path / "state.pt")
        elif self._ranks.size > 1 and size in (None, self._ranks.size):
            state = _without_diloco(template()) if own_files else template()
            self._on_all_ranks(state_dict_loader.load, state, path)
        else:
            state = self._of_other_ranks(path, template())
        return {"diloco": own_files} | state | {"final": bool(manifest and manifest.final)}

    def _of_other_ranks(self, path: Path, template: State) -> State:
        """Each rank cuts its part out of the whole. `SparseDiLoCo` does so for its own state."""
        if not (whole := path / "state.pt").exists():
            self._on_first_rank(lambda: dcp_to_torch_save(path, self._folder / "whole.pt"))
            whole = self._folder / "whole.pt"
        state: State = (saved := _mapped(whole)) | _filled(_without_diloco(template), saved)
        self._ranks.all_gather(None, None)  # A mapping outlasts its file.
        self._on_first_rank(lambda: (self._folder / "whole.pt").unlink(missing_ok=True))
        return state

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
            manifest = _Manifest(xxh3_128=_digest(partial), final=final, ranks=self._ranks.size)
            (partial / "manifest.json").write_bytes(msgspec.json.encode(manifest))
            name = f"{max((int(path.name) for path in self._newest_first()), default=0) + 1:06d}"
            with replacing(place / name) as staged:
                partial.rename(staged)
            Checkpoints(place)._keep_newest(_KEEP)
            return name

        try:
            self._on_first_rank(begin, place)
            is_alone = self._ranks.size == 1
            path = partial / ("state.pt" if is_alone else f"diloco-{self._ranks.rank}.pt")
            # Pass a file object: given a path, torch writes in C++ and loses the errno.
            with self._ranks.failing_together(), writing(path), path.open("wb") as file:
                torch.save(state if is_alone else state["diloco"], file)
            if not is_alone:
                self._on_all_ranks(state_dict_saver.save, _without_diloco(state), partial)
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
            except (FileNotFoundError, FormatError) as error:
                logger.warning("checkpoint %s is damaged (%s); trying the one before", path, error)
                damaged.append(path)
            except OSError as error:
                raise StoreError(f"cannot read {path}: {system_cause(error)}") from error
            else:
                for newer in damaged:  # Or the next save would keep one of them, and drop this one.
                    newer.rename(self._folder / f"damaged-{newer.name}-{secrets.token_hex(4)}")
                return path.name
        if damaged:
            cure = "delete that folder to start this island afresh"
            cure += ", and it will catch up with any that are running"
            raise FormatError(f"every checkpoint in {self._folder} is damaged; {cure}")
        return ""


def _mapped(path: Path) -> State:
    return dict(torch.load(path, "cpu", weights_only=True, mmap=True))


def _without_diloco(state: State) -> State:
    return {key: part for key, part in state.items() if key != "diloco"}


def _filled(template: Any, whole: Any) -> Any:
    """A distributed checkpoint has its keys as text."""
    if isinstance(template, dict):
        return {k: _filled(v, whole[k if k in whole else str(k)]) for k, v in template.items()}
    if isinstance(template, torch.Tensor):
        shards.local(template).copy_(shards.cut([whole], template))
        return template
    return whole


def _remove(checkpoint: Path) -> None:
    if not checkpoint.is_symlink():
        shutil.rmtree(checkpoint)
        return
    if (spare := checkpoint.readlink().parent).name.startswith(_TEMPORARY_PREFIX):
        shutil.rmtree(spare, ignore_errors=True)
    checkpoint.unlink()


def _verify(checkpoint: Path) -> None:
    # Check the owner: after the temporary folder is cleared, anyone could reuse the name.
    spare = checkpoint.readlink().parent if checkpoint.is_symlink() else checkpoint
    if spare.name.startswith(_TEMPORARY_PREFIX) and spare.lstat().st_uid != os.getuid():
        raise FormatError(f"{spare} belongs to another user")
    manifest = read_json(checkpoint / "manifest.json", _Manifest)
    if manifest is None or manifest.xxh3_128 != _digest(checkpoint):
        raise FormatError("its checksum is missing or does not match")


def _digest(checkpoint: Path) -> str:
    digest: Any = xxhash.xxh3_128()
    for pattern in ("state.pt", ".metadata", "*.distcp", _OF_RANKS):
        for path in sorted(path for path in checkpoint.iterdir() if path.match(pattern)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    return str(digest.hexdigest())


class IslandPublisher(Publisher):
    """A publisher that uses the run's first id, and defers errors to the end of the step.

    An upload fails on a single rank in the middle of a round, where the other ranks cannot be told.
    """

    def __init__(self, job: Job, diloco: SparseDiLoCo, halt: Halt) -> None:
        url, key, merge = str(job.store), job.key or NO_KEY, job.config.lora.publish == "merged"
        dtype = torch.float8_e4m3fn if job.config.publish_dtype == "fp8" else torch.bfloat16
        with tempfile.TemporaryDirectory() as files:
            with writing(files):
                build_tokenizer(job.config).save_pretrained(files)
            super().__init__(url, dtype=dtype, merge_adapters=merge, files=files, key=key)
        self._job, self._diloco, self._halt = job, diloco, halt
        saved = (read_json(job.folder / "identity.json", _Identity) or _Identity()).run_id
        self._earlier_id = saved if saved and Store(url, job.key).owner() == saved else None

    def publish(self, weights: Any, step: int | None = None, *, run: str | None = None) -> None:
        with self._halt.deferring():
            remember_run(self._job, self._diloco.run_id)  # Save the id before it claims the store.
        with self._halt.deferring():
            super().publish(weights, step, run=self._earlier_id or self._diloco.run_id or PENDING)

    def newest(self, run: str) -> Publication | None:
        return super().newest(self._earlier_id or run)

    def finish(self, last: Publication | None = None) -> None:
        with self._halt.deferring():
            super().finish(last)

    def flush(self) -> Publication | None:
        with self._halt.deferring():
            return super().flush()
        return None


def remember_run(job: Job, run_id: str | None) -> None:
    """Save the run's id, unless the island has saved one before."""
    path = job.folder / "identity.json"
    if job.rank == 0 and run_id is not None and not path.exists():
        write_json(path, _Identity(run_id=run_id))


def weights_digest(model: nn.Module) -> str:
    """The digest of the model's unsharded parameters. Every rank calls this."""
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(shards.whole(parameter).cpu().float().contiguous().numpy().data)
    return digest.hexdigest()


def export_model(job: Job, model: nn.Module, folder: Path, tokenizer_files: Any = ()) -> None:
    """Write a Hugging Face folder from rank 0, whole or not at all. Every rank calls this.

    If it cannot be written there, it is written to the temporary one, and the error says so.
    """
    if any(map(is_narrow, model.parameters())):  # A merge into BF16 would round the changes away.
        widen_on_host(model, keep=job.rank == 0)
        if job.rank > 0:
            return
    parts = {"model.safetensors": saved_form(model, merge_adapters=True, keep=job.rank == 0)}
    if job.config.lora.rank is not None:
        adapter = saved_form(model, merge_adapters=False, keep=job.rank == 0)
        parts["adapter/adapter_model.safetensors"] = adapter

    def write(folder: Path) -> None:
        with writing(folder), replacing(folder) as partial:
            for path, (files, tensors) in parts.items():
                (weights := partial / path).parent.mkdir(parents=True)
                save_file(tensors, weights, {"format": "pt"})
                for name, content in files.items():
                    weights.with_name(name).write_bytes(content)
            build_tokenizer(job.config).save_pretrained(partial)
            for name in tokenizer_files:
                place(partial, name).write_bytes(tokenizer_files[name])
            # The folder exists if this same run was killed after it had exported.
            shutil.rmtree(folder, ignore_errors=True)

    try:
        if job.rank == 0:
            write(folder)
    except StoreError as error:
        with suppress(OSError, StoreError):
            write(spare := Path(tempfile.mkdtemp(prefix="diloco-sparse-model-"), "model"))
            error.args = (f"{error}; the trained model is in {spare}",)
        raise
