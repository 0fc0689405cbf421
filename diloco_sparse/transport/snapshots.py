"""Copies of the shared state in a bucket, which bound its size and the time to catch up."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, takewhile
from tempfile import SpooledTemporaryFile
from threading import Event, Thread
from typing import IO

import numpy as np
from tenacity import retry, retry_if_exception_type, wait_exponential

from diloco_sparse.errors import StoreError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import at_once
from diloco_sparse.transport.base import Replica
from diloco_sparse.transport.bucket_log import SNAPSHOTS, Log, Snapshot, StoredRecord, place_of
from diloco_sparse.transport.quorum import tag
from diloco_sparse.transport.roster import FIRST_PAUSE, LONGEST_PAUSE, Lockstep, Roster
from diloco_sparse.wire import envelope, pytree
from diloco_sparse.wire.primitives import Bytes, as_bytes, deflate, inflate, pack

FILES = "files"
_KEPT, _ROUNDS_AFTER_FAILURE, _AT_ONCE = 2, 16, 4
_UPDATES_PER_SNAPSHOT, _LEAST_BYTES = 32, 2**26
"""A snapshot is due once the updates since the last have this many bytes a weight, or in all."""
_PIECES = envelope.MessageId("snapshot", 0, 0, "snapshot", b"")
"""This frame has no key: each piece is sealed as an object, under the snapshot's random token."""


def download(log: Log, snapshot: Snapshot, steps: Lockstep, rank: int) -> Iterator[Bytes]:
    """The pieces of a rank's part of a snapshot. The first can be had without the others."""
    paths = (snapshot.path(rank, n) for n in range(sum(snapshot.pieces[rank : rank + 1])))

    def fetch(path: str) -> Bytes:
        stored = log.download(path, pytree.MAX_PIECE, steps.outwait)
        return _from_planes(stored) if snapshot.is_deflated else stored

    pieces = chain(map(fetch, islice(paths, 1)), at_once(fetch, paths, _AT_ONCE))
    return envelope.expect_pieces(pieces, _PIECES, None)


def upload(log: Log, replica: Replica, total_bytes: int) -> None:
    """Store the state of an island of one rank, and delete all that came before it."""
    head, round = next(pieces := replica.write(None)), replica.standing().round
    new = Snapshot(round, secrets.token_hex(8), (pytree.count_pieces(head),), total_bytes, True)
    for number, piece in enumerate(envelope.wrap_pieces(chain([head], pieces), _PIECES, None)):
        log.upload(new.path(0, number), _as_planes(piece))
    log.upload(SNAPSHOTS, pack([new]))
    log.store.prune("snapshots", lambda path: place_of(path)[0] >= 0 and new.token not in path)
    for folder in "offers", "updates":
        log.store.prune(folder, lambda path: 0 <= place_of(path)[0] < round)


class Snapshots:
    """Takes a snapshot when one is due and it is this island's turn. All ranks call it together."""

    def __init__(self, replica: Replica, roster: Roster, ranks: RankGroup, every: int) -> None:
        self._replica, self._roster, self._ranks, self._every = replica, roster, ranks, every
        self._log, self.upload, self.cancelled = roster.log, Thread(), Event()
        self._newest: Snapshot | None = None
        self._resting_until = 0
        """The round before which it does not try again, after a snapshot did not fit its disk."""

    def is_busy(self) -> bool:
        """Whether any rank is still at a snapshot. If one has failed, all give up."""
        own = self.upload.is_alive(), self._resting_until
        busy, rests = zip(*self._ranks.all_gather(own, tuple[bool, int]), strict=True)
        self._roster.says["lacks_room"] = any(rests)
        if any(rests):
            self._resting_until = max(rests)
            self.cancelled.set()
        return any(busy)

    def _is_due(self, keepers: set[str], previous: StoredRecord | None, first_round: int) -> bool:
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
            # Without a first one, nobody could export or fork from the bucket alone.
            return not newest or is_old or since < previous.replay_from

        cramped = {seat.name for seat in live if seat.lacks_room}
        cramped |= {name} if self._resting_until else set()
        keeper, is_rested = min(keepers - cramped or keepers), standing.round >= self._resting_until
        if not (keeper == name and is_rested and (asking or is_stale(self._newest))):
            return False
        # By now it may be newer, or gone.
        self._newest = new = next(iter(self._log.snapshots()), None)
        served = (new and new.round > s.round and new.token != s.refused_snapshot for s in asking)
        return is_stale(new) or not all(served)

    def serve(self, keepers: set[str], previous: StoredRecord | None, first_round: int) -> None:
        """If one is due, have a thread copy the state to a file, and another upload that."""
        replica, ranks, is_due = self._replica, self._ranks, False
        if not self.is_busy() and ranks.rank == 0:
            with suppress(StoreError):
                is_due = self._is_due(keepers, previous, first_round)
        if not any(ranks.all_gather(is_due, bool)):
            return
        head, round = next(pieces := replica.write(None)), replica.standing().round
        own = tag(replica.name).hex() + secrets.token_hex(8), pytree.count_pieces(head)
        tokens, counts = zip(*ranks.all_gather(own, tuple[str, int]), strict=True)
        new = Snapshot(round, tokens[0], counts, previous.total_bytes if previous else 0, True)
        self._resting_until, self.cancelled = 0, Event()
        framed = envelope.wrap_pieces(chain([head], pieces), _PIECES, None)
        wanted = takewhile(lambda _: not self.cancelled.is_set(), framed)
        spool = SpooledTemporaryFile(1)  # It opens at the first write.  # noqa: SIM115
        write = partial(list[int], (spool.write(piece.data) for piece in wanted))
        written = replica.start_aside(write, "diloco-sparse-spool", holds=True)
        send = partial(self._send, new, spool, written.result)
        self.upload = Thread(target=send, name="diloco-sparse-snapshot", daemon=True)
        self.upload.start()

    def _send(self, new: Snapshot, spool: IO[bytes], written: Callable[[], list[int]]) -> None:
        """Upload this rank's part. The first rank then announces the snapshot."""
        log, rank = self._log, self._ranks.rank
        pauses = wait_exponential(FIRST_PAUSE, LONGEST_PAUSE)

        @retry(retry=retry_if_exception_type((StoreError, FileNotFoundError)), wait=pauses)
        def persist(task: Callable[..., object], *arguments: object) -> None:
            if not self.cancelled.is_set():
                task(*arguments)

        def put(number: int) -> None:
            piece = os.pread(spool.fileno(), sizes[number], sum(sizes[:number]))
            log.upload(new.path(rank, number), _as_planes(as_bytes(piece)))

        with suppress(StoreError):  # An island's tokens begin alike. It may have died in an upload.
            own, whole = f"-{new.token[:8]}", [each.token for each in (new, *log.snapshots())]
            log.store.prune("snapshots", lambda p: own in p and all(t not in p for t in whole))
        try:
            with spool:
                sizes = written()
                spool.flush()
                list(at_once(partial(persist, put), range(len(sizes) - 1), _AT_ONCE))
                persist(put, len(sizes) - 1)  # The last tells the first rank that all are there.
            if rank == 0:
                for other, count in list(enumerate(new.pieces))[1:]:
                    persist(log.store.size, new.path(other, count - 1))
                persist(log.upload, FILES, pack(self._replica.files))
                persist(_announce, log, new)
        except Exception as error:  # The other ranks learn of it in `is_busy`.
            log.warn(f"no snapshot could be taken by way of $TMPDIR: {error}")
            self._resting_until = new.round + _ROUNDS_AFTER_FAILURE


def _as_planes(piece: Bytes) -> bytes:
    """Byte-shuffle and deflate FP32 data. Weights that began in 16 bits have zero low bytes."""
    return deflate(np.concatenate([piece[byte::4] for byte in range(4)]))


def _from_planes(stored: Bytes) -> Bytes:
    piece = np.empty_like(planes := inflate(stored, pytree.MAX_PIECE, exact=False))
    piece[::4], piece[1::4], piece[2::4], piece[3::4] = np.array_split(planes, 4)
    return piece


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
