"""The thread that turns a publisher's versions into publications, in order."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from diloco_sparse.errors import MismatchError, StoreError
from diloco_sparse.patches.sync import ownership
from diloco_sparse.patches.sync.publications import VERSION, Manifest, Publication, Store

logger = logging.getLogger("diloco_sparse")

_PAUSES = (0.2, 1.0, 3.0)
"""Seconds before each retry. obstore has its own, for single requests."""


class Version(NamedTuple):
    """One version of the weights, whose files wait on the local disk to be uploaded."""

    step: int
    digest: bytes
    files: dict[bytes | None, Path]
    """Patches by the digest of their base, and under None a snapshot."""
    size: int
    run: str | None

    def discard(self) -> None:
        for path in self.files.values():
            path.unlink(missing_ok=True)


class Uploader:
    """Uploads a queue of versions. One that fails stays queued until the next `wake`."""

    def __init__(self, store: Store, keep: int, resubmit_snapshot: Callable[[], None]) -> None:
        """`resubmit_snapshot` must replace the queue with a snapshot of the newest weights."""
        self._store, self._keep, self._resubmit_snapshot = store, keep, resubmit_snapshot
        self._changed = threading.Condition()
        self._queue: deque[Version] = deque()
        self._current: Version | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._last_seen: int | None = None
        """Publications up to this number are already known, so an older step may follow them."""
        self._run_id: str | None = None
        """The run of the newest version. It also applies to queued versions that name none."""
        self.last: Publication | None = None
        self.refused = False
        """Whether the store refused the last version tried, because its run or key differs."""

    @property
    def backlog(self) -> int:
        """The size of the queued versions in bytes."""
        with self._changed:
            return sum(version.size for version in self._queue)

    def submit(self, version: Version, *, replace: bool = False) -> None:
        with self._changed:
            self._drop(lambda _: replace)
            self._queue.append(version)
            self._run_id = version.run
            self.wake()

    def wake(self) -> None:
        """Start uploading the queue, unless that is under way."""
        with self._changed:
            if self._queue and self._thread is None:
                self._error = None
                # Not a daemon: a program that ends without `flush` still delivers what waits.
                self._thread = threading.Thread(
                    target=self._run, name="diloco-sparse-upload", daemon=False
                )
                self._thread.start()

    def flush(self) -> None:
        """Wait until the queue is empty, or raise the error that stopped the uploads."""
        with self._changed:
            self.wake()
            self._changed.wait_for(lambda: self._thread is None)
            if self._error is not None:
                raise self._error

    def _drop(self, unwanted: Callable[[Version], bool]) -> None:
        with self._changed:
            for version in list(filter(unwanted, self._queue)):
                self._queue.remove(version)
                if version is not self._current:
                    version.discard()

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._queue or self._error is not None:
                    self._thread = self._current = None
                    self._changed.notify_all()
                    return
                version = self._current = self._queue[0]
                tried_as = version.run or self._run_id
            try:
                self._retry(version._replace(run=tried_as))
            except Exception as error:
                logger.error("step %d is not published yet: %s", version.step, error)
                with self._changed:
                    if version.run is None and self._run_id != tried_as:
                        continue  # The run was named meanwhile, so the answer may differ now.
                    self._error = error
                    self.refused = isinstance(error, MismatchError)
                continue
            with self._changed:
                self.refused = False
                if self._queue and self._queue[0] is version:
                    self._queue.popleft()
            version.discard()

    def _retry(self, version: Version) -> None:
        for pause in (*_PAUSES, None):
            try:
                while not self._publish(version):
                    pass
                return
            except (StoreError, FileNotFoundError) as error:
                if pause is None:
                    raise StoreError(str(error)) from None
                time.sleep(pause)

    def _publish(self, version: Version) -> bool:
        """Publish a version, or return False if another publisher took its number first."""
        manifests = self._store.manifests()
        newest = max(manifests, default=0)
        head = manifests.get(newest)
        head = head if isinstance(head, Manifest) else None
        self._last_seen = newest if self._last_seen is None else self._last_seen
        readable = [manifest for manifest in manifests.values() if isinstance(manifest, Manifest)]
        copies = [manifest for manifest in readable if manifest.digest == version.digest]
        if version.run is None and copies and self._store.owner() is not None:
            # A resumed trainer may publish its starting weights before it names its run.
            self.last = copies[-1].publication
            return True
        ownership.require_owner(self._store, version.run)
        # With no run named, only the publisher's last publication tells which history is its own.
        own = self.last if version.run is None and not copies else None
        if head is not None and head.publication != self.last:
            if (head.step, head.digest) == (version.step, version.digest):
                self.last = head.publication  # Another island published it, or an earlier try did.
                return True
            overtaken = head.number > self._last_seen and head.step > version.step
            has_yielded_before = own is not None and self._last_seen > own.number
            if overtaken and not has_yielded_before:
                # Drop only the versions that are queued now. If later ones also have older steps,
                # the trainer has rolled back on purpose.
                logger.warning("step %d is dropped: another publisher is further on", version.step)
                self._last_seen = head.number
                self._drop(lambda waiting: waiting.step < head.step)
                return True
        if own is not None:
            ownership.require_one_history(self._store, readable, own, version.step)
        files = {
            base: path
            for base, path in version.files.items()
            if base is None or (head is not None and base == head.digest)
        }
        if not files:  # The store does not end with what this patch builds on.
            self._resubmit_snapshot()
            return True

        items = tuple(self._store.upload(newest + 1, path, base) for base, path in files.items())
        manifest = Manifest(VERSION, newest + 1, version.step, version.digest, items)
        if not self._store.claim(manifest):
            for item in items:
                self._store.delete(item.path)
            return False
        self.last = manifest.publication

        if None in files:
            self._prune([*readable, manifest])
        return True

    def _prune(self, manifests: list[Manifest]) -> None:
        snapshots = [
            manifest.number
            for manifest in manifests
            if any(item.base is None for item in manifest.items)
        ]
        try:
            self._store.prune(before=snapshots[-self._keep :][0])
        except StoreError as error:
            logger.warning("old publications could not be deleted: %s", error)
