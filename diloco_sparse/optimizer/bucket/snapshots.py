"""Copies of the shared state in the bucket, which bound its size and the time to catch up."""

import itertools
import logging
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Snapshot
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.optimizer.bucket.closing import expected_among, regulars_among
from diloco_sparse.optimizer.bucket.lockstep import Lockstep, Pauses
from diloco_sparse.optimizer.bucket.session import Session
from diloco_sparse.optimizer.protocol import state_transfer
from diloco_sparse.optimizer.protocol.state_transfer import Package
from diloco_sparse.wire import pytree
from diloco_sparse.wire.byte_arrays import Bytes
from diloco_sparse.wire.envelope import MessageId

logger = logging.getLogger("diloco_sparse")

_KEPT, _ROUNDS_AFTER_FAILURE = 2, 16
_UPDATES_PER_SNAPSHOT, _LEAST_BYTES = 32, 2**26
"""A snapshot is due once the updates since the last have this many bytes a weight, or in all."""
_BYTES_PER_WEIGHT, _SLACK = 64, 2**30
"""The limit on a snapshot's size. The anchor and the outer momentum take 8 bytes a weight."""
_CONTENTS = MessageId("snapshot", 0, 0, "snapshot", b"")
"""Each piece is sealed as an object, under a path with the snapshot's random token."""


def read_index(objects: RunObjects) -> list[Snapshot]:
    """The whole snapshots, the newest first."""
    return objects.read_sound([formats.SNAPSHOTS], list[Snapshot])[0] or []


def download(session: Session, snapshot: Snapshot, steps: Lockstep) -> Mapping[str, Any]:
    """This rank's part of a snapshot, as `SharedState.state_dict` gave it."""
    objects, rank = session.objects, session.island.ranks.rank

    def piece(number: int) -> Bytes:
        path = formats.piece_path(snapshot, rank, number)
        body = steps.outwait(lambda: objects.download(path, state_transfer.MAX_MESSAGE))
        if body is None:
            raise FormatError(f"{objects.describe(path)} is missing")
        return body

    limit = _BYTES_PER_WEIGHT * session.island.shared.size + _SLACK
    package = state_transfer.receive(map(piece, itertools.count()), _CONTENTS, None, limit)
    state: Mapping[str, Any] = pytree.unflatten(package.contents, package.tensors)
    return state


class Snapshots:
    """Takes a snapshot when one is due and it is this island's turn, and uploads it meanwhile."""

    def __init__(self, session: Session) -> None:
        self._session, self._island = session, session.island
        self._newest: Snapshot | None = None
        self._upload: _Upload | None = None
        self._failed_at: int | None = None

    def serve(self, steps: Lockstep) -> None:
        """Call this on all ranks, while the shared state stands still."""
        if steps.first(self._is_due, bool):
            self._take()

    def flush(self, steps: Lockstep) -> None:
        while any(steps.each(self._is_uploading, bool)):
            steps.wait("the upload of a snapshot")

    def cancel(self) -> None:
        if self._upload is not None:
            self._upload.cancelled.set()

    def _is_uploading(self) -> bool:
        return self._upload is not None and self._upload.is_alive()

    def _is_due(self) -> bool:
        session, live = self._session, self._session.roster.live().values()
        round, failed = self._island.shared.round, self._failed_at is not None
        cramped = {seat.name for seat in live if seat.lacks_room} | (
            {self._island.name} if failed else set()
        )
        members = regulars_among(live, session) or expected_among(live, session)
        keeper = min(members - cramped or members)
        resting = self._failed_at is not None and round < self._failed_at + _ROUNDS_AFTER_FAILURE
        busy = resting or self._is_uploading()
        if keeper != self._island.name or busy or not self._is_needed():
            return False
        self._newest = next(iter(read_index(session.objects)), None)  # It may be newer by now.
        return self._is_needed()

    def _is_needed(self) -> bool:
        session, newest, round = self._session, self._newest, self._island.shared.round
        for seat in session.roster.live().values():
            if seat.needs_snapshot and seat.round < round:
                refused = newest is not None and seat.refused_snapshot == newest.token
                if newest is None or newest.round <= seat.round or refused:
                    return True
        # A state that was only loaded could be of a fork, and pruning relies on snapshots.
        if (previous := session.previous) is None or not self._island.private.active:
            return False
        since = newest.round if newest else session.first_round
        grown = previous.total_bytes - (newest.total_bytes if newest else 0)
        weights = self._island.shared.size * self._island.ranks.size
        return (
            since < previous.replay_from
            or round - since >= session.bucket.snapshot_every
            or grown >= max(_UPDATES_PER_SNAPSHOT * weights, _LEAST_BYTES)
        )

    def _take(self) -> None:
        """Copy the state to a temporary file, from which a thread uploads it."""
        session, shared, ranks = self._session, self._island.shared, self._island.ranks
        package = Package(*pytree.flatten(shared.state_dict(), "shared"))
        with ExitStack() as stack:
            try:
                spool = stack.enter_context(tempfile.TemporaryFile())
                sizes = [spool.write(m.data) for m in state_transfer.send(package, _CONTENTS, None)]
                spool.seek(0)
            except OSError as error:
                session.objects.warn(f"no snapshot could be written to $TMPDIR: {error}")
                sizes = []
            tokens, pieces = zip(
                *ranks.all_gather((secrets.token_hex(8), len(sizes)), tuple[str, int]), strict=True
            )
            self._failed_at = None if all(pieces) else shared.round
            session.roster.note(lacks_room=not all(pieces))
            if not all(pieces):
                return
            total_bytes = session.previous.total_bytes if session.previous else 0
            snapshot = Snapshot(shared.round, tokens[0], pieces, total_bytes)
            self._upload = _Upload(session.objects, snapshot, ranks.rank, spool, sizes)
            stack.pop_all()
        self._upload.start()


class _Upload(threading.Thread):
    """Uploads one rank's part. The first rank then announces the snapshot, and prunes."""

    def __init__(
        self, objects: RunObjects, snapshot: Snapshot, rank: int, spool: IO[bytes], sizes: list[int]
    ) -> None:
        super().__init__(name="diloco-sparse-snapshot", daemon=True)
        self._objects, self._snapshot, self._rank = objects, snapshot, rank
        self._spool, self._sizes = spool, sizes
        self.cancelled = threading.Event()

    def run(self) -> None:
        with self._spool:
            for task in self._tasks():
                pauses = Pauses()
                while not self.cancelled.is_set() and not self._succeeds(task):
                    pauses.sleep()
                if self.cancelled.is_set():
                    return

    def _tasks(self) -> Iterator[Callable[[], object]]:
        objects, snapshot = self._objects, self._snapshot
        for number, size in enumerate(self._sizes):
            path = formats.piece_path(snapshot, self._rank, number)
            yield partial(objects.upload, path, self._spool.read(size))
        if self._rank == 0:
            for rank, pieces in list(enumerate(snapshot.pieces))[1:]:
                yield partial(objects.store.size, formats.piece_path(snapshot, rank, pieces - 1))
            yield self._announce

    def _succeeds(self, task: Callable[[], object]) -> bool:
        try:
            task()
        except (StoreError, FileNotFoundError) as error:
            logger.debug("a snapshot waits: %s", error)
            return False
        return True

    def _announce(self) -> None:
        objects, new = self._objects, self._snapshot
        others = [each for each in read_index(objects) if each.round != new.round]
        kept = sorted([new, *others], key=lambda each: -each.round)[:_KEPT]
        objects.write(formats.SNAPSHOTS, kept)
        with suppress(StoreError):  # The next snapshot prunes what is left.
            _prune(objects, kept)


def _prune(objects: RunObjects, kept: list[Snapshot]) -> None:
    """Delete older snapshots, and the updates from before the oldest one that is kept."""

    def older(folder: str, round: int) -> list[str]:
        paths = (entry["path"] for entry in objects.store.listing(folder))
        return [p for p in paths if (own := formats.round_of(p)) is not None and own < round]

    stale = [p for p in older("snapshots", kept[0].round) if all(k.token not in p for k in kept)]
    if len(kept) == _KEPT:
        stale += [path for folder in formats.PRUNED for path in older(folder, kept[-1].round)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(objects.store.delete, stale))
