"""Copies of the shared state in a bucket, which bound its size and the time to catch up."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event, Thread
from typing import IO

from tenacity import retry, retry_if_exception_type, wait_exponential

from diloco_sparse.errors import StoreError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import at_once
from diloco_sparse.transport.base import Replica
from diloco_sparse.transport.bucket_log import SNAPSHOTS, Log, Snapshot, StoredRecord, place_of
from diloco_sparse.transport.quorum import tag
from diloco_sparse.transport.roster import FIRST_PAUSE, LONGEST_PAUSE, Lockstep, Roster
from diloco_sparse.wire import envelope, pytree
from diloco_sparse.wire.primitives import Bytes, pack

_KEPT, _ROUNDS_AFTER_FAILURE, _AT_ONCE = 2, 16, 4
_UPDATES_PER_SNAPSHOT, _LEAST_BYTES = 32, 2**26
"""A snapshot is due once the updates since the last have this many bytes a weight, or in all."""
_PIECES = envelope.MessageId("snapshot", 0, 0, "snapshot", b"")
"""This frame has no key: each piece is sealed as an object, under the snapshot's random token."""


def download(log: Log, snapshot: Snapshot, steps: Lockstep) -> Iterator[Bytes]:
    """The pieces of this rank's part of a snapshot."""
    rank = steps.ranks.rank
    paths = (snapshot.path(rank, n) for n in range(sum(snapshot.pieces[rank : rank + 1])))
    fetch = partial(log.download, limit=pytree.MAX_PIECE, outwait=steps.outwait)
    return envelope.expect_pieces(at_once(fetch, paths, _AT_ONCE), _PIECES, None)


class Snapshots:
    """Takes a snapshot when one is due and it is this island's turn, and uploads it meanwhile."""

    def __init__(self, replica: Replica, roster: Roster, ranks: RankGroup, every: int) -> None:
        self._replica, self._roster, self._ranks, self._every = replica, roster, ranks, every
        self._log, self.upload, self.cancelled = roster.log, Thread(), Event()
        self._newest: Snapshot | None = None
        self._resting_until = 0
        """The round before which it does not try again, after a snapshot did not fit its disk."""

    def is_due(self, keepers: set[str], previous: StoredRecord | None, first_round: int) -> bool:
        """Of the `keepers`, the one with the lowest name that has room takes the snapshots."""
        name, standing = self._replica.name, self._replica.standing()
        live = self._roster.live().values()
        asking = [seat for seat in live if seat.needs_snapshot and seat.round < standing.round]
        most = max(_UPDATES_PER_SNAPSHOT * standing.weights * self._ranks.size, _LEAST_BYTES)

        def is_stale(newest: Snapshot | None) -> bool:
            # A state that was only loaded could be of a fork, and pruning relies on snapshots.
            if previous is None or not standing.active:
                return False
            since, logged = (newest.round, newest.total_bytes) if newest else (first_round, 0)
            is_old = standing.round - since >= self._every or previous.total_bytes - logged >= most
            return is_old or since < previous.replay_from

        cramped = {seat.name for seat in live if seat.lacks_room}
        cramped |= {name} if self._resting_until else set()
        is_free = standing.round >= self._resting_until and not self.upload.is_alive()
        is_keeper = is_free and min(keepers - cramped or keepers) == name
        if not (is_keeper and (asking or is_stale(self._newest))):
            return False
        # By now it may be newer, or gone.
        self._newest = new = next(iter(self._log.snapshots()), None)
        served = (new and new.round > s.round and new.token != s.refused_snapshot for s in asking)
        return is_stale(new) or not all(served)

    def take(self, previous: StoredRecord | None) -> None:
        """Copy the state to a temporary file on all ranks, from which a thread uploads it."""
        replica, round = self._replica, self._replica.standing().round
        with ExitStack() as stack:
            try:
                spool = stack.enter_context(tempfile.TemporaryFile())
                pieces = envelope.wrap_pieces(replica.write(None), _PIECES, None)
                sizes = [spool.write(piece.data) for piece in pieces]
                spool.seek(0)
            except OSError as error:
                self._log.warn(f"no snapshot could be written to $TMPDIR: {error}")
                sizes = []
            own = tag(replica.name).hex() + secrets.token_hex(8), len(sizes)
            tokens, counts = zip(*self._ranks.all_gather(own, tuple[str, int]), strict=True)
            self._resting_until = 0 if all(counts) else round + _ROUNDS_AFTER_FAILURE
            self._roster.says["lacks_room"] = not all(counts)
            if not all(counts):
                return
            stack.pop_all()
        snapshot = Snapshot(round, tokens[0], counts, previous.total_bytes if previous else 0)
        self.cancelled = Event()
        send = partial(self._send, snapshot, spool, sizes, self.cancelled)
        self.upload = Thread(target=send, name="diloco-sparse-snapshot", daemon=True)
        self.upload.start()

    def _send(self, new: Snapshot, spool: IO[bytes], sizes: list[int], cancelled: Event) -> None:
        """Upload this rank's part. The first rank then announces the snapshot."""
        log, rank = self._log, self._ranks.rank
        pauses = wait_exponential(FIRST_PAUSE, LONGEST_PAUSE)

        @retry(retry=retry_if_exception_type((StoreError, FileNotFoundError)), wait=pauses)
        def persist(task: Callable[..., object], *arguments: object) -> None:
            if not cancelled.is_set():
                task(*arguments)

        def put(number: int) -> None:
            piece = os.pread(spool.fileno(), sizes[number], sum(sizes[:number]))
            log.upload(new.path(rank, number), piece)

        with suppress(StoreError):  # An island's tokens begin alike. It may have died in an upload.
            own, whole = f"-{new.token[:8]}", [each.token for each in (new, *log.snapshots())]
            log.store.prune("snapshots", lambda p: own in p and all(t not in p for t in whole))
        with spool:
            list(at_once(partial(persist, put), range(len(sizes) - 1), _AT_ONCE))
            persist(put, len(sizes) - 1)  # The last tells the first rank that all are there.
        if rank == 0:
            for other, count in list(enumerate(new.pieces))[1:]:
                persist(log.store.size, new.path(other, count - 1))
            persist(_announce, log, new)


def _announce(log: Log, new: Snapshot) -> None:
    """List a snapshot. Delete older ones, and the updates from before the oldest that is kept."""
    others = [each for each in log.snapshots() if each.round != new.round]
    kept = sorted([new, *others], key=lambda each: -each.round)[:_KEPT]
    log.upload(SNAPSHOTS, pack(kept))

    def is_before(round: int, path: str) -> bool:
        return 0 <= place_of(path)[0] < round and all(each.token not in path for each in kept)

    with suppress(StoreError):  # The next snapshot prunes what is left.
        log.store.prune("snapshots", partial(is_before, kept[0].round))
        for folder in ("offers", "updates") if len(kept) == _KEPT else ():
            log.store.prune(folder, partial(is_before, kept[-1].round))
