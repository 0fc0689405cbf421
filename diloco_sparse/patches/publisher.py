"""`Publisher`, which writes a trainer's weights to a store."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.keys import KeySource, require_key
from diloco_sparse.patches import create, model_files
from diloco_sparse.patches.checkpoint import Converter
from diloco_sparse.patches.container import Tail, followers_key
from diloco_sparse.patches.disk import Scratch, allocate_on_disk, gather_to_disk
from diloco_sparse.patches.publications import PENDING, RUN, Publication, Store
from diloco_sparse.patches.schema import Hashes, Schema
from diloco_sparse.patches.tensor_bytes import Weights, allocate, schema_of
from diloco_sparse.patches.uploader import Objects, Uploader, Version

logger = logging.getLogger("diloco_sparse")

_MIN_BACKLOG, _MAX_QUEUED = 2**28, 256
"""A snapshot replaces the queue past both this size and four models, or past so many open files."""


class Publisher:
    """Writes versions of the weights to a folder or a bucket, as patches and now and then whole.

    It keeps one copy of the published weights: on the host, or for a sharded model on disk.

    Args:
        url: A folder, or a URL such as `s3://bucket/run`, `az://container/run` or `gs://bucket/run`.
        dtype: What FP32 and FP64 masters are cast to. None publishes every tensor as it is.
            `torch.float8_e4m3fn` gives a block-scaled FP8 checkpoint, with the rest in BF16.
        keep_dtype: Glob patterns of tensors that are not cast. Nor are a module's buffers.
        merge_adapters: Whether a peft model is published with its LoRA adapter merged in. By
            default the adapter is published alone.
        snapshot_every: Every so many versions also get a snapshot, for followers to start from.
        keep_snapshots: How many snapshots are kept, with the patches that follow them.
        files: A folder whose files, all but weights, are published too. Unless it has a tokenizer,
            a transformers model goes with the one that lies where it was loaded from.
        key: The islands' key, as for `SparseDiLoCo`. Everything is sealed for their followers.
            A remote store needs a key, or the word "none".
        store_options: Passed to `obstore.store.from_url`.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = torch.bfloat16,
        keep_dtype: Sequence[str] = (),
        merge_adapters: bool = False,
        snapshot_every: int = 20,
        keep_snapshots: int = 2,
        files: str | os.PathLike[str] | None = None,
        key: KeySource = None,
        store_options: Mapping[str, Any] | None = None,
    ) -> None:
        for name, count in (("snapshot_every", snapshot_every), ("keep_snapshots", keep_snapshots)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}")
        patterns = [keep_dtype] if isinstance(keep_dtype, str) else keep_dtype
        self._converter = Converter(dtype, patterns, merge_adapters)
        self._snapshot_every = snapshot_every
        self._given = self._files = model_files.read(Path(files).expanduser()) if files else {}
        self._store = store = Store(url, None, store_options)
        if (secret := require_key(key, store.name)) is not None:
            store.key = followers_key(secret)
            if any(secret.hex().encode() in data for data in self._given.values()):
                raise ValueError(f"{files} holds the islands' key, which must not be published")
        self._uploader = Uploader(store, keep_snapshots, self._resubmit_snapshot)
        self._lock = threading.Lock()
        """Guards `_copy`, of which the uploader's thread may ask for a snapshot."""
        self._copy: Weights = {}
        self._hashes = Hashes()
        self._step = self._since_snapshot = 0
        self._run: str | None = None
        self._spool_error: str | None = None
        """Why the newest weights could not be spooled, that is written to a temporary file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.flush()

    def publish(
        self,
        weights: nn.Module | Mapping[str, Tensor],
        step: int | None = None,
        *,
        run: str | None = None,
    ) -> None:
        """Take the weights as they are now, and upload them behind training.

        A transformers or peft model is published as it would save itself, and tied tensors under
        their first name. `step` is for the followers' information; by default it counts the calls.
        With a sharded model every rank calls this.

        `run` is the id of the run that the weights belong to; by default, the last one given, or
        else a random one. A store belongs to its first run, so name a run that may be restarted.

        Raises:
            MismatchError: The store has refused an earlier version, and still does.
            StoreError: The temporary folder is full. The next call, or `flush`, recovers.
        """
        if run not in (None, PENDING) and not (isinstance(run, str) and RUN.fullmatch(run)):
            raise ValueError(f"run must be 1 to 128 letters, digits, '.', '_' or '-', not {run!r}")
        if step is not None and not 0 <= int(step) < 2**63:
            raise ValueError(f"step must be from 0 to 2^63 - 1, not {step}")
        refused = self._uploader.refused
        try:
            self._take(weights, step, run)
        except StoreError as error:
            self._spool_error = str(error)
            raise
        finally:  # Also after a failure, as the disk may be full of versions whose upload failed.
            self._uploader.wake()
        if refused:  # Raise the refusal now, or the trainer would learn of it only at its end.
            self._uploader.wake().result()

    def flush(self) -> Publication | None:
        """Wait until all is uploaded, and return the last publication.

        Raises `StoreError` if the retries fail, and `MismatchError` if the store belongs to another
        run. Nothing is lost: the next call tries again.
        """
        self._uploader.wake().result()
        if self._spool_error is not None:
            self._resubmit_snapshot()
            self._uploader.wake().result()
        if self._spool_error is not None:
            raise StoreError(f"the last weights must be published again: {self._spool_error}")
        return self._uploader.last

    def newest(self, run: str) -> Publication | None:
        """The store's newest publication, or None unless a new follower could get it for `run`."""
        return self._uploader.newest(run)

    def keep_exact(self, parameters: Iterable[Tensor]) -> None:
        """Publish these parameters without a cast, as `keep_dtype` does by name."""
        self._converter.exact.update(parameters)

    def _take(
        self, weights: nn.Module | Mapping[str, Tensor], step: int | None, run: str | None
    ) -> None:
        files = self._files  # Named tensors keep the config of a module published before them.
        if isinstance(weights, nn.Module):
            files = self._given = model_files.with_tokenizer(self._given, weights)
        checkpoint = self._converter(weights, files)
        self._files = checkpoint.files
        if not any(map(shards.is_sharded, checkpoint.sources.values())):
            layers = map(checkpoint.convert, checkpoint.layers())
            self._publish({n: t for layer in layers for n, t in layer.items()}, step, run, allocate)
            return
        try:
            whole = gather_to_disk(checkpoint)
        except StoreError:
            with self._lock:
                self._drop_copy()  # Otherwise `flush` would publish it as the newest weights.
            raise
        if whole is not None:
            self._publish(whole, step, run, allocate_on_disk)

    def _publish(
        self, new: Weights, step: int | None, run: str | None, allocate: Callable[[Schema], Weights]
    ) -> None:
        with self._lock:
            self._run = run or self._run
            self._step = self._step + 1 if step is None else int(step)
            schema = schema_of(new)
            nbytes = sum(layout.nbytes for layout in schema.values())
            queued = [len(data) for each in self._uploader.queue for data in each.objects.values()]
            behind = sum(queued) > max(4 * nbytes, _MIN_BACKLOG) or len(queued) > _MAX_QUEUED
            objects: Objects = {}
            if behind:
                logger.warning("uploads lag, so step %d replaces those that wait", self._step)
            if schema != schema_of(self._copy):
                self._drop_copy()
                self._copy = allocate(schema)
            elif not behind and self._spool_error is None:
                patch, tail = self._write(self._copy, new)
                objects[tail.base] = patch
                self._since_snapshot += 1
            try:
                if not objects or self._since_snapshot >= self._snapshot_every:
                    objects[None], tail = self._write(None, self._copy if objects else new)
            except StoreError as error:
                if not objects:
                    raise
                logger.warning("step %d goes without its snapshot: %s", self._step, error)
            self._submit(objects, tail, replace=behind)

    def _resubmit_snapshot(self) -> None:
        """Replace the queued versions with a snapshot of the newest weights."""
        with self._lock:
            if self._copy:  # Without one, the next version will be a snapshot anyway.
                snapshot, tail = self._write(None, self._copy)
                self._submit({None: snapshot}, tail, replace=True)

    def _write(self, old: Weights | None, new: Weights) -> tuple[memoryview, Tail]:
        """Spool a patch or a snapshot, and bring the copy up to date, even if the disk is full."""
        mirror = None if new is self._copy else create.Mirror(self._copy, self._hashes)
        try:
            file = Scratch()
            tail = create.write(old, new, file.append, key=self._store.key, mirror=mirror)
        except BaseException:
            if mirror is not None:
                self._drop_copy()  # It may be half old and half new.
            raise
        return file.contents(), tail

    def _drop_copy(self) -> None:
        self._copy, self._hashes = {}, Hashes()

    def _submit(self, objects: Objects, tail: Tail, *, replace: bool) -> None:
        if None in objects:
            self._since_snapshot = 0
        self._spool_error = None
        version = Version(self._step, tail.result, objects, self._run, self._files)
        self._uploader.submit(version, replace=replace)
