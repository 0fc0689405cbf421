"""`Publisher`, which spools a trainer's weights to temporary files, and uploads them in order."""

import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from diloco_sparse.errors import DiLoCoError, MismatchError, StoreError, logger, require_count
from diloco_sparse.keys import KeySource, followers_key, require_key
from diloco_sparse.patches import publications
from diloco_sparse.patches.codec import Encoder
from diloco_sparse.patches.convert import Converter, Deferred, Layers
from diloco_sparse.patches.files import Files, read_files
from diloco_sparse.patches.publications import PENDING, VERSION, Manifest, Publication, Store
from diloco_sparse.patches.tensors import Model, Weights, spool
from diloco_sparse.store import Location, Options

_RUN = re.compile(r"[\w.-]{1,128}", re.ASCII)
_MIN_BACKLOG, _MAX_QUEUED = 2**28, 256
"""A snapshot replaces the queue past both this size and four models, or past so many open files."""
_PAUSES = (0.2, 1.0, 3.0)
"""Seconds before each retry of an upload. obstore has its own, for single requests."""

Objects = dict[bytes | None, memoryview]
"""Mapped temporary files: patches by the digest of their base, and under None a snapshot."""


class _Version(NamedTuple):
    """One version of the weights, which waits to be uploaded."""

    step: int
    digest: bytes
    objects: Objects
    run: str
    files: Files


class Publisher(AbstractContextManager["Publisher"]):
    """Writes versions of the weights to a folder or a bucket, as patches and now and then whole.

    It keeps one copy of the published weights, on the host: for a sharded model, the first rank's.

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
        url: Location,
        *,
        dtype: torch.dtype | None = torch.bfloat16,
        keep_dtype: Sequence[str] = (),
        merge_adapters: bool = False,
        snapshot_every: int = 20,
        keep_snapshots: int = 2,
        files: Location | None = None,
        key: KeySource = None,
        store_options: Options = None,
    ) -> None:
        self._snapshot_every = require_count("snapshot_every", snapshot_every, 1)
        self._keep, self._since_snapshot = require_count("keep_snapshots", keep_snapshots, 1), 0
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}")
        given = read_files(Path(files).expanduser()) if files else {}
        self.store = store = Store(url, None, store_options)
        if (secret := require_key(key, store.name)) is not None:
            store.key = followers_key(secret)
            if any(secret.hex().encode() in data for data in given.values()):
                raise ValueError(f"{files} holds the islands' key, which must not be published")
        self.converter = Converter(dtype, keep_dtype, merge_adapters, given)

        self._lock = threading.Lock()
        """Guards the newest version, of which the uploading thread may need a snapshot."""
        self._copy, self._files, self._step = Weights(), Files(), 0
        self._run = self._unnamed_run = f"unnamed-{secrets.token_hex(8)}"
        self._unspooled = False
        """Whether the newest weights could not be spooled, that is written to a temporary file."""
        self.taking: list[Future[None]] = []
        """The last version, if another thread takes it. The next call raises its error."""

        self._queue, self._queue_lock = list[_Version](), threading.Lock()
        # Python joins its thread, so a program that ends without `flush` still delivers what waits.
        self._thread = ThreadPoolExecutor(1, "diloco-sparse-upload")
        self._draining: Future[None] | None = None
        self._last: Publication | None = None
        self._last_seen: int | None = None
        """Publications up to this number are already known, so an older step may follow them."""
        self._refused = False
        """Whether the store refused the last version tried, because its run or key differs."""

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.flush()

    def publish(
        self, weights: Model | Deferred, step: int | None = None, *, run: str | None = None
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
        if run not in (None, PENDING) and not (isinstance(run, str) and _RUN.fullmatch(run)):
            raise ValueError(f"run must be 1 to 128 letters, digits, '.', '_' or '-', not {run!r}")
        if step is not None and not 0 <= int(step) < 2**63:
            raise ValueError(f"step must be from 0 to 2^63 - 1, not {step}")
        wait(self.taking)
        take = partial(self._take, *self.converter(weights), step, run)
        refused, earlier, self.taking = self._refused, self.taking, []
        if isinstance(weights, Deferred):
            self.taking = [weights.start(take)]
            self.taking[0].add_done_callback(Future.result)  # This logs an error at once.
        else:
            take()
        if earlier:  # This comes last, as other ranks wait for this one in the conversion.
            earlier[0].result()
        if refused:  # Raise the refusal now, or the trainer would learn of it only at its end.
            self._wake().result()

    def flush(self) -> Publication | None:
        """Wait until all is uploaded, and return the last publication.

        Raises `StoreError` if the retries fail, and `MismatchError` if the store belongs to another
        run. Nothing is lost: the next call tries again.
        """
        if wait(self.taking).done:
            self.taking.pop().result()
        self._wake().result()
        if self._unspooled:
            self._respool()
            self._wake().result()
        return self._last

    def finish(self, last: Publication | None = None) -> None:
        """Tell followers that the run has ended with `last`, or else with what `flush` returns."""
        if last := last or self.flush():
            self.store.end_with(last)

    def newest(self, run: str) -> Publication | None:
        """The store's newest publication, or None unless a new follower could get it for `run`."""
        self._last_seen = self._last_seen or 0
        with suppress(DiLoCoError, FileNotFoundError):
            listed = self.store.manifests()
            self._last_seen = max(listed, default=0)
            if run == PENDING or self.store.owner(listed) in (None, run):
                return head.publication if (head := self.store.head(listed)) else None
        return None

    def _take(self, layers: Layers, files: Files, step: int | None, run: str | None) -> None:
        new = Weights(item for layer in layers for item in layer.items())
        with self._lock:
            self._files, self._run = files, run or self._run
            self._step = self._step + 1 if step is None else int(step)
            nbytes = sum(weight.layout.nbytes for weight in new.values())
            queued = [len(data) for each in self._queue for data in each.objects.values()]
            if lags := sum(queued) > max(4 * nbytes, _MIN_BACKLOG) or len(queued) > _MAX_QUEUED:
                logger.warning("uploads lag, so step %d replaces those that wait", self._step)
            try:
                if new:  # Only the first rank of a sharded model has them.
                    self._spool(new, replace=lags)
            finally:  # Also after a failure: the disk may be full of versions whose upload failed.
                self._wake()

    def _respool(self) -> None:
        """Replace the queued versions with a snapshot of the newest weights."""
        with self._lock:
            if self._copy.hashes is not None:  # Otherwise the next version is a snapshot anyway.
                self._spool(self._copy, replace=True)

    def _spool(self, new: Weights, *, replace: bool) -> None:
        """Queue a patch, a snapshot or both. What is to `replace` the queue is a snapshot."""
        objects: Objects = {}
        has_gap, self._unspooled = self._unspooled, True
        if new.schema() != self._copy.schema():
            self._copy = Weights()  # The old copy makes room first.
            self._copy = Weights.empty(new.schema())
        elif self._copy.hashes is not None and not (replace or has_gap):
            digest = self._write(self._copy, new, objects)
            self._since_snapshot += 1
        try:
            if not objects or self._since_snapshot >= self._snapshot_every:
                digest = self._write(None, self._copy if objects else new, objects)
                self._since_snapshot = 0
        except StoreError as error:
            if not objects:
                raise
            logger.warning("step %d goes without its snapshot: %s", self._step, error)
        self._unspooled = False
        version = _Version(self._step, digest, objects, self._run, self._files)
        with self._queue_lock:
            self._queue = [version] if replace else [*self._queue, version]

    def _write(self, old: Weights | None, new: Weights, objects: Objects) -> bytes:
        """Add an object, and return its result's digest."""
        encoder = Encoder(old, new, mirror=None if new is self._copy else self._copy)
        with closing(encoder.frames(self.store.key)) as frames:
            try:
                data = spool(frames)
            except StoreError:
                deque(frames, maxlen=0)  # The copy is still updated, for `flush` to send later.
                raise
        objects[encoder.tail.base] = data
        return encoder.tail.result

    def _wake(self) -> Future[None]:
        """Upload the queue. The future ends when it is empty, or with the error that stopped it."""
        if self._draining is None or self._draining.running() or self._draining.done():
            self._draining = self._thread.submit(self._drain)
        return self._draining

    def _drain(self) -> None:
        """This and all below run on the uploading thread. A version that fails stays queued."""
        pauses = [*_PAUSES]
        try:
            while self._queue:
                if not (failure := self._try_next()):
                    self._refused, pauses = False, [*_PAUSES]
                elif pauses:
                    time.sleep(pauses.pop(0))
                else:
                    raise StoreError(failure)
        except Exception as error:
            logger.error("the newest weights are not published yet: %s", error)
            self._refused = isinstance(error, MismatchError)
            raise

    def _try_next(self) -> str:
        """Return why the store failed, if it did. An exception would keep the version on disk."""
        try:
            if self._upload(version := self._queue[0]):
                self._drop(lambda waiting: waiting is version)
        except (StoreError, FileNotFoundError) as error:
            return str(error)
        return ""

    def _drop(self, unwanted: Callable[[_Version], bool]) -> None:
        with self._queue_lock:
            self._queue = [version for version in self._queue if not unwanted(version)]

    def _upload(self, version: _Version) -> bool:
        """Publish a version, or return False if another publisher took its number first."""
        listed = self.store.manifests()
        newest = max(listed, default=0)
        self._last_seen = newest if self._last_seen is None else self._last_seen
        if version.run == PENDING and self.store.owner(listed):
            return True
        self._require_owner(listed, version.run)
        head = self.store.head(listed)
        files = head.files if head else None
        same_files = (files and files.base) == publications.files_digest(version.files)
        if head is not None:
            if (head.step, head.digest) == (version.step, version.digest) and same_files:
                self._last = head.publication  # Another island published it, or an earlier try did.
                return True
            is_news = head.number > self._last_seen and head.publication != self._last
            if is_news and head.step > version.step:
                # Drop only the versions that are queued now. If later ones also have older steps,
                # the trainer has rolled back on purpose.
                logger.warning("step %d is dropped: another publisher is further on", version.step)
                self._last_seen = head.number
                self._drop(lambda waiting: waiting.step < head.step)
                return True
        bases = [base for base in version.objects if base in (None, head and head.digest)]
        if not bases:  # The store does not end with what this patch builds on.
            self._respool()
            return True

        # The numbers go on rising even if the store's objects have expired.
        number = max(newest, self._last.number if self._last else 0) + 1
        earlier, has_snapshot = publications.readable(listed), None in bases
        if has_snapshot:  # The store may have room for no more snapshots than are to be kept.
            self._prune(earlier, max(self._keep - 1, 1))
        items = [self.store.upload(number, version.objects[b], b, version.digest) for b in bases]
        if has_snapshot or not same_files:  # Pruning takes all that is older than a snapshot.
            files = self.store.upload_files(number, version.files) if version.files else None
        run = None if version.run == PENDING else version.run
        manifest = Manifest(VERSION, number, version.step, version.digest, tuple(items), run, files)
        if not self.store.claim(manifest):
            for item in items:
                self.store.objects.delete(item.path)
            return False
        self._last = manifest.publication
        if has_snapshot:
            self._prune([*earlier, manifest], self._keep)
        return True

    def _require_owner(self, listed: publications.Listing, run: str) -> None:
        """Raise unless the store is empty or this run's. Any named run may have one with no owner.

        A rival that passes this check at the same time loses the race for the next number.
        """
        owner, is_named = self.store.owner(listed), run != self._unnamed_run
        if owner != run and (owner or (listed and not is_named)):
            raise MismatchError(
                f"{self.store.name} belongs to another run: {owner or 'one with no name'}, and "
                f"these weights {f'are of run {run}' if is_named else 'name no run'}. Give each "
                "run a folder or a prefix of its own, or empty this one. If they do continue that "
                f"run, call publish(..., run={owner or 'NAME'!r})"
            )

    def _prune(self, manifests: list[Manifest], keep: int) -> None:
        try:
            self.store.prune(manifests, keep)
        except StoreError as error:
            logger.warning("old publications could not be deleted: %s", error)
