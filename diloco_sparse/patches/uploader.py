"""The thread that turns a publisher's versions into publications, in order."""

import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import tenacity

from diloco_sparse.errors import DiLoCoError, MismatchError, StoreError
from diloco_sparse.patches import publications
from diloco_sparse.patches.model_files import Files
from diloco_sparse.patches.publications import PENDING, Listing, Manifest, Publication, Store

logger = logging.getLogger("diloco_sparse")

_PAUSES = (0.2, 1.0, 3.0)
"""Seconds before each retry. obstore has its own, for single requests."""

Objects = dict[bytes | None, memoryview]
"""Mapped temporary files: patches by the digest of their base, and under None a snapshot."""


class Version(NamedTuple):
    """One version of the weights, which waits to be uploaded."""

    step: int
    digest: bytes
    objects: Objects
    run: str | None
    files: Files


class Uploader:
    """Uploads a queue of versions. One that fails stays queued until the next `wake`."""

    def __init__(self, store: Store, keep: int, resubmit_snapshot: Callable[[], None]) -> None:
        """`resubmit_snapshot` must replace the queue with a snapshot of the newest weights."""
        self._store, self._keep, self._resubmit_snapshot = store, keep, resubmit_snapshot
        self.queue: list[Version] = []
        self._lock = threading.Lock()
        # Python joins its thread, so a program that ends without `flush` still delivers what waits.
        self._thread = ThreadPoolExecutor(1, "diloco-sparse-upload")
        self._draining: Future[None] | None = None
        self._last_seen: int | None = None
        """Publications up to this number are already known, so an older step may follow them."""
        self._own_run = f"unnamed-{secrets.token_hex(8)}"
        """The id of the versions that name no run."""
        self.last: Publication | None = None
        self.refused = False
        """Whether the store refused the last version tried, because its run or key differs."""

    def submit(self, version: Version, *, replace: bool) -> None:
        with self._lock:
            self.queue = [version] if replace else [*self.queue, version]

    def wake(self) -> Future[None]:
        """Upload the queue. The future ends when it is empty, or with the error that stopped it."""
        if self._draining is None or self._draining.running() or self._draining.done():
            self._draining = self._thread.submit(self._drain)
        return self._draining

    def newest(self, run: str) -> Publication | None:
        """The newest publication, if the store answers, is this run's and can be followed."""
        self._last_seen = self._last_seen or 0
        with suppress(DiLoCoError, FileNotFoundError):
            listed = self._store.manifests()
            self._last_seen = max(listed, default=0)
            if run == PENDING or self._store.owner(listed) in (None, run):
                return head.publication if (head := self._store.head(listed)) else None
        return None

    def _drop(self, unwanted: Callable[[Version], bool]) -> None:
        with self._lock:
            self.queue = [version for version in self.queue if not unwanted(version)]

    def _drain(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
            stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            while self.queue:
                if failure := retrying(self._try_next):
                    raise StoreError(failure)
                self.refused = False
        except Exception as error:
            logger.error("the newest weights are not published yet: %s", error)
            self.refused = isinstance(error, MismatchError)
            raise

    def _try_next(self) -> str:
        """Return why the store failed, if it did. An exception would keep the version on disk."""
        try:
            if self._publish(version := self.queue[0]):
                self._drop(lambda waiting: waiting is version)
        except (StoreError, FileNotFoundError) as error:
            return str(error)
        return ""

    def _publish(self, version: Version) -> bool:
        """Publish a version, or return False if another publisher took its number first."""
        listed = self._store.manifests()
        newest = max(listed, default=0)
        self._last_seen = newest if self._last_seen is None else self._last_seen
        if version.run == PENDING and self._store.owner(listed):
            return True
        self._require_owner(listed, version.run)
        head = self._store.head(listed)
        files = head.files if head else None
        same_files = (files and files.base) == publications.files_digest(version.files)
        if head is not None:
            if (head.step, head.digest) == (version.step, version.digest) and same_files:
                self.last = head.publication  # Another island published it, or an earlier try did.
                return True
            is_news = head.number > self._last_seen and head.publication != self.last
            if is_news and head.step > version.step:
                # Drop only the versions that are queued now. If later ones also have older steps,
                # the trainer has rolled back on purpose.
                logger.warning("step %d is dropped: another publisher is further on", version.step)
                self._last_seen = head.number
                self._drop(lambda waiting: waiting.step < head.step)
                return True
        bases = [base for base in version.objects if base in (None, head and head.digest)]
        if not bases:  # The store does not end with what this patch builds on.
            self._resubmit_snapshot()
            return True

        # The numbers go on rising even if the store's objects have expired.
        number = max(newest, self.last.number if self.last else 0) + 1
        earlier, has_snapshot = publications.readable(listed), None in bases
        if has_snapshot:  # The store may have room for no more snapshots than are to be kept.
            self._prune(earlier, max(self._keep - 1, 1))
        items = [self._store.upload(number, version.objects[b], b, version.digest) for b in bases]
        if has_snapshot or not same_files:  # Pruning takes all that is older than a snapshot.
            files = self._store.upload_files(number, version.files) if version.files else None
        run = None if version.run == PENDING else version.run or self._own_run
        manifest = Manifest(
            publications.VERSION, number, version.step, version.digest, tuple(items), run, files
        )
        if not self._store.claim(manifest):
            for item in items:
                self._store.delete(item.path)
            return False
        self.last = manifest.publication
        if has_snapshot:
            self._prune([*earlier, manifest], self._keep)
        return True

    def _require_owner(self, listed: Listing, run: str | None) -> None:
        """Raise unless the store is empty or this run's. Any named run may have one with no owner.

        A rival that passes this check at the same time loses the race for the next number.
        """
        owner = self._store.owner(listed)
        if owner != (run or self._own_run) and (owner or (listed and not run)):
            raise MismatchError(
                f"{self._store.name} belongs to another run: {owner or 'one with no name'}, and "
                f"these weights {f'are of run {run}' if run else 'name no run'}. Give each run a "
                "folder or a prefix of its own, or empty this one. If they do continue that run, "
                f"call publish(..., run={owner or 'NAME'!r})"
            )

    def _prune(self, manifests: list[Manifest], keep: int) -> None:
        snapshots = [m.number for m in manifests if any(item.base is None for item in m.items)]
        try:
            if snapshots:
                self._store.prune(before=snapshots[-keep:][0])
        except StoreError as error:
            logger.warning("old publications could not be deleted: %s", error)
