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
    """Weights that wait on the local disk to be published."""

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
    """A version that cannot be uploaded stays queued, and is tried again at the next `wake`."""

    def __init__(self, store: Store, keep: int, start_over: Callable[[], None]) -> None:
        """`start_over` must `submit` a snapshot of the newest weights, as a replacement."""
        self._store, self._keep, self._start_over = store, keep, start_over
        self._changed = threading.Condition()
        self._queue: deque[Version] = deque()
        self._current: Version | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._known: int | None = None
        """What was published up to this number is no news, and may be superseded."""
        self._run_id: str | None = None
        """The run of the newest version. Earlier versions that name none count as its too."""
        self.last: Publication | None = None
        self.refused = False
        """Whether the store has turned down the last version tried, as another run's or key's."""

    @property
    def backlog(self) -> int:
        """In bytes."""
        with self._changed:
            return sum(version.size for version in self._queue)

    def submit(self, version: Version, *, replace: bool = False) -> None:
        with self._changed:
            self._drop(lambda _: replace)
            self._queue.append(version)
            self._run_id = version.run
            self.wake()

    def wake(self) -> None:
        """Start to upload what waits, unless that is under way."""
        with self._changed:
            if self._queue and self._thread is None:
                self._error = None
                # Not a daemon: a program that ends without `flush` still delivers what waits.
                self._thread = threading.Thread(
                    target=self._run, name="diloco-sparse-upload", daemon=False
                )
                self._thread.start()

    def flush(self) -> None:
        """Wait until the queue is empty, or raise what keeps it from that."""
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
        """False if another publisher took the number first."""
        manifests = self._store.manifests()
        newest = max(manifests, default=0)
        head = manifests.get(newest)
        head = head if isinstance(head, Manifest) else None
        self._known = newest if self._known is None else self._known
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
                self.last = head.publication  # Another island's, or ours with its answer lost.
                return True
            overtaken = head.number > self._known and head.step > version.step
            has_yielded_before = own is not None and self._known > own.number
            if overtaken and not has_yielded_before:
                # Only what already waits is stale. Later versions mean a rollback on purpose.
                logger.warning("step %d is dropped: another publisher is further on", version.step)
                self._known = head.number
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
            self._start_over()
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
