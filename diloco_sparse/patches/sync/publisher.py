"""`Publisher`, which writes a trainer's weights to a store."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from diloco_sparse import shards
from diloco_sparse.errors import StoreError
from diloco_sparse.patches.codec import create
from diloco_sparse.patches.codec.container import Files, Tail, followers_key
from diloco_sparse.patches.models.checkpoint import Converter
from diloco_sparse.patches.sync.gather import allocate_on_disk, gather_to_disk
from diloco_sparse.patches.sync.publications import RUN, Publication, Store
from diloco_sparse.patches.sync.spool import Spool
from diloco_sparse.patches.sync.uploader import Uploader, Version
from diloco_sparse.patches.tensors import safetensors_file
from diloco_sparse.patches.tensors.schema import Hashes, Schema
from diloco_sparse.patches.tensors.tensor_bytes import (
    Weights,
    allocate,
    schema_of,
)
from diloco_sparse.wire.keys import KeySource, load_key

logger = logging.getLogger("diloco_sparse")

_MIN_BACKLOG = 2**28
"""A snapshot replaces the queued versions once they exceed both this size and four models."""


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
        files: A folder whose small files, such as the tokenizer's, travel with each snapshot.
        key: The islands' key, as for `SparseDiLoCo`. Everything is sealed for their followers.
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
        self._files = (
            {} if files is None else safetensors_file.small_files(Path(files).expanduser())[0]
        )
        self._files.pop(safetensors_file.INDEX, None)
        self._key = (secret := load_key(key)) and followers_key(secret)
        store = Store(url, self._key, store_options)
        self._uploader = Uploader(store, keep_snapshots, self._resubmit_snapshot)
        self._spool = Spool()
        self._lock = threading.Lock()
        """Guards `_copy`, of which the uploader's thread may ask for a snapshot."""
        self._copy: Weights = {}
        self._hashes = Hashes()
        self._files_open = ExitStack()
        weakref.finalize(self, self._files_open.close)
        self._step = self._since_snapshot = 0
        self._run: str | None = None
        self._spool_error: str | None = None
        """Why the newest weights could not be written to the spool, the folder of queued files."""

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

        `run` is the id of the run that the weights belong to; by default, the last one given. A
        store belongs to the first run that is named to it, and refuses every other.

        Raises:
            MismatchError: The store has refused an earlier version, and still does.
            StoreError: The temporary folder is full. The next call, or `flush`, recovers.
        """
        if run is not None and not (isinstance(run, str) and RUN.fullmatch(run)):
            raise ValueError(f"run must be 1 to 128 letters, digits, '.', '_' or '-', not {run!r}")
        if step is not None and not 0 <= int(step) < 2**63:
            raise ValueError(f"step must be from 0 to 2^63 - 1, not {step}")
        refused = self._uploader.refused
        try:
            self._take(weights, step, run)
        except StoreError as error:
            self._spool_error = str(error)
            # The spool may be full of versions whose upload failed, so retry them.
            self._uploader.wake()
            raise
        if refused:  # Raise the refusal now, or the trainer would learn of it only at its end.
            self._uploader.flush()

    def flush(self) -> Publication | None:
        """Wait until all is uploaded, and return the last publication.

        Raises `StoreError` if the retries fail, and `MismatchError` if the store belongs to another
        run. Nothing is lost: the next call tries again.
        """
        self._uploader.flush()
        if self._spool_error is not None:
            self._resubmit_snapshot()
            self._uploader.flush()
        if self._spool_error is not None:
            raise StoreError(f"the last weights must be published again: {self._spool_error}")
        return self._uploader.last

    def _take(
        self, weights: nn.Module | Mapping[str, Tensor], step: int | None, run: str | None
    ) -> None:
        checkpoint = self._converter(weights, self._files)
        self._files = checkpoint.files
        if not any(map(shards.is_sharded, checkpoint.sources.values())):
            layers = map(checkpoint.convert, checkpoint.layers())
            self._publish({n: t for layer in layers for n, t in layer.items()}, step, run, allocate)
            return
        with ExitStack() as stack:
            try:
                whole = gather_to_disk(checkpoint, stack)
            except StoreError:
                with self._lock:
                    self._drop_copy()  # Otherwise `flush` would publish it as the newest weights.
                raise
            if whole is not None:
                self._publish(
                    whole, step, run, lambda schema: allocate_on_disk(schema, self._files_open)
                )

    def _publish(
        self, new: Weights, step: int | None, run: str | None, allocate: Callable[[Schema], Weights]
    ) -> None:
        with self._lock:
            self._run = run or self._run
            self._step = self._step + 1 if step is None else int(step)
            schema = schema_of(new)
            nbytes = sum(layout.nbytes for layout in schema.values())
            behind = self._uploader.backlog > max(4 * nbytes, _MIN_BACKLOG)
            files: dict[bytes | None, Path] = {}
            if behind:
                logger.warning(
                    "uploads lag, so step %d replaces the versions that wait", self._step
                )
            if schema != schema_of(self._copy):
                self._drop_copy()
                self._copy = allocate(schema)
            elif not behind and self._spool_error is None:
                path, tail = self._write(self._copy, new)
                files[tail.base] = path
                self._since_snapshot += 1
            try:
                if not files or self._since_snapshot >= self._snapshot_every:
                    files[None], tail = self._write(None, self._copy if files else new)
            except StoreError as error:
                if not files:
                    raise
                logger.warning("step %d goes without its snapshot: %s", self._step, error)
            self._submit(files, tail, replace=behind)

    def _resubmit_snapshot(self) -> None:
        """Replace the queued versions with a snapshot of the newest weights."""
        with self._lock:
            if self._copy:  # Without one, the next version will be a snapshot anyway.
                path, tail = self._write(None, self._copy)
                self._submit({None: path}, tail, replace=True)

    def _write(self, old: Weights | None, new: Weights) -> tuple[Path, Tail]:
        """Spool a patch or a snapshot, and bring the copy up to date, even if the spool is full."""
        files: Files = dict(self._files) if old is None else {}
        mirror = None if new is self._copy else create.Mirror(self._copy, self._hashes)
        with self._spool.writing() as (path, emit):
            try:
                return path, create.write(old, new, emit, key=self._key, files=files, mirror=mirror)
            except BaseException:
                if mirror is not None:
                    self._drop_copy()  # It may be half old and half new.
                raise

    def _drop_copy(self) -> None:
        self._copy, self._hashes = {}, Hashes()
        self._files_open.close()

    def _submit(self, files: dict[bytes | None, Path], tail: Tail, *, replace: bool) -> None:
        if None in files:
            self._since_snapshot = 0
        size = sum(path.stat().st_size for path in files.values())
        self._spool_error = None
        version = Version(self._step, tail.result, files, size, self._run)
        self._uploader.submit(version, replace=replace)
