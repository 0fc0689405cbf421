"""The trainer's side."""

import itertools
import json
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from diloco_sparse import naming, shards
from diloco_sparse.patches import checkpoint, create, slabs
from diloco_sparse.patches.container import Files, Tail, followers_key
from diloco_sparse.patches.gather import gather_to_disk, on_disk
from diloco_sparse.patches.slabs import Slabs, Table, TensorSlab
from diloco_sparse.patches.store import Publication, Store
from diloco_sparse.patches.uploader import Uploader, Version
from diloco_sparse.wire.keys import KeySource, load_key

logger = logging.getLogger("diloco_sparse")

_MIN_BACKLOG = 2**28


class Publisher:
    """Writes versions of the weights to a folder or a bucket, as patches and now and then whole.

    It keeps one copy of the published weights: on the host, or for a sharded model on disk.

    Args:
        url: A folder, or a URL such as `s3://bucket/run`, `az://container/run` or `gs://bucket/run`.
        dtype: What FP32 and FP64 masters are cast to. None publishes every tensor as it is.
        keep_dtype: Glob patterns of tensors that are not cast. Nor are a module's buffers.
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
        self._dtype, self._snapshot_every = dtype, snapshot_every
        self._keep_dtype = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
        self._files = {} if files is None else checkpoint.small_files(Path(files).expanduser())[0]
        self._files.pop(checkpoint.INDEX, None)
        self._key = (secret := load_key(key)) and followers_key(secret)
        store = Store(url, self._key, store_options)
        self._uploader = Uploader(store, keep_snapshots, self._start_over)
        self._spool = tempfile.TemporaryDirectory(prefix="diloco-sparse-")
        self._names = itertools.count()
        self._lock = threading.Lock()
        """Guards the copy, which the uploader may need a snapshot of."""
        self._copy: Slabs = {}
        self._files_open = ExitStack()
        weakref.finalize(self, self._files_open.close)
        self._step = self._since_snapshot = 0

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

        Of tensors that are tied, the first name is published. `step` is for the followers'
        information; by default it counts the calls. With a sharded model every rank calls this.
        """
        exact: set[str] = set()
        if isinstance(weights, nn.Module):
            shards.reshard([weights])
            self._files = self._files | _configs(weights, self._dtype)
            weights = naming.tensors(weights)
            exact = {name for name, t in weights.items() if not isinstance(t, nn.Parameter)}
        sharded = isinstance(weights, Mapping) and any(map(shards.is_sharded, weights.values()))
        if not sharded:
            self._publish(self._cast(weights, exact), step, slabs.allocate)
            return
        parts = self._cast({name: shards.local(t) for name, t in weights.items()}, exact)
        with ExitStack() as stack:
            if (whole := gather_to_disk(weights, parts, stack)) is not None:
                self._publish(whole, step, lambda table: on_disk(table, self._files_open))

    def flush(self) -> Publication | None:
        """Wait until all is uploaded, and return the last publication.

        Raises `StoreError` if the retries fail. Nothing is lost: the next call tries again.
        """
        self._uploader.flush()
        return self._uploader.last

    def _publish(self, new: Slabs, step: int | None, allocate: Callable[[Table], Slabs]) -> None:
        if step is not None and not 0 <= int(step) < 2**63:
            raise ValueError(f"step must be from 0 to 2^63 - 1, not {step}")
        with self._lock:
            self._step = self._step + 1 if step is None else int(step)
            table = slabs.table_of(new)
            behind = self._uploader.backlog > max(
                4 * sum(t.nbytes for t in table.values()), _MIN_BACKLOG
            )
            files: dict[bytes | None, Path] = {}
            if behind:
                logger.warning(
                    "uploads lag, so step %d replaces the versions that wait", self._step
                )
            if table != slabs.table_of(self._copy):
                self._copy = allocate(table)
            elif not behind:
                path, tail = self._write(self._copy, new)
                files[tail.base] = path
                self._since_snapshot += 1
            if not files or self._since_snapshot >= self._snapshot_every:
                files[None], tail = self._write(None, self._copy if files else new)
            self._submit(files, tail, replace=behind)

    def _start_over(self) -> None:
        with self._lock:
            if self._copy:  # Without one, the next version will be a snapshot anyway.
                path, tail = self._write(None, self._copy)
                self._submit({None: path}, tail, replace=True)

    def _write(self, old: Slabs | None, new: Slabs) -> tuple[Path, Tail]:
        """Spool a patch or a snapshot, and bring the copy up to date."""
        path = Path(self._spool.name, str(next(self._names)))
        files: Files = dict(self._files) if old is None else {}
        mirror = None if new is self._copy else self._copy
        try:
            with path.open("wb") as file:
                tail = create.write(old, new, file.write, key=self._key, files=files, mirror=mirror)
        except BaseException:
            path.unlink(missing_ok=True)
            self._copy = {}  # It may be half old and half new.
            raise
        return path, tail

    def _submit(self, files: dict[bytes | None, Path], tail: Tail, *, replace: bool) -> None:
        if None in files:
            self._since_snapshot = 0
        size = sum(path.stat().st_size for path in files.values())
        self._uploader.submit(Version(self._step, tail.result, files, size), replace=replace)

    def _cast(self, tensors: Mapping[str, Tensor], exact: set[str]) -> dict[str, TensorSlab]:
        plain = slabs.of_tensors(tensors)
        if not plain:
            raise ValueError("there are no tensors to publish")
        for pattern in self._keep_dtype:
            if not (matches := {name for name in plain if fnmatchcase(name, pattern)}):
                raise ValueError(f"keep_dtype: {pattern!r} matches no tensor")
            exact = exact | matches
        ties, cast = slabs.ties(plain), {}
        for name, tensor in tensors.items():
            if name not in ties:
                narrow = tensor.dtype in (torch.float32, torch.float64) and name not in exact
                dtype = self._dtype if narrow and self._dtype else tensor.dtype
                cast[name] = TensorSlab(name, tensor, dtype)
        return cast


def _configs(model: nn.Module, dtype: torch.dtype | None) -> dict[str, bytes]:
    """What makes a followed folder loadable, if this is a transformers model."""
    outermost = (module for prefix, module in naming.modules(model) if not prefix)
    owner = next((module for module in outermost if hasattr(module, "save_pretrained")), None)
    files = {}
    for name in ("config", "generation_config"):
        if hasattr(config := getattr(owner, name, None), "to_json_string"):
            values = json.loads(config.to_json_string())  # type: ignore[union-attr]
            if name == "config":
                values["architectures"] = values.get("architectures") or [type(owner).__name__]
                if dtype is not None and values.get("dtype") in (None, "float32", "float64"):
                    values["dtype"] = str(dtype).removeprefix("torch.")
            files[f"{name}.json"] = json.dumps(values, indent=2).encode()
    return files
