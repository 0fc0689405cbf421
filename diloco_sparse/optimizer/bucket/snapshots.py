"""Copies of the shared state in the bucket, which bound its size and the time to catch up."""

import os
import secrets
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event, Thread
from typing import IO, Any

from tenacity import retry, retry_if_exception_type, wait_exponential

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Snapshot, piece_path
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.optimizer.bucket.closing import expected_among, regulars_among
from diloco_sparse.optimizer.bucket.session import LONGEST_PAUSE, Lockstep, Session
from diloco_sparse.optimizer.protocol import state_transfer
from diloco_sparse.optimizer.protocol.state_transfer import Package
from diloco_sparse.store import at_once
from diloco_sparse.wire import pytree
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, digest

_KEPT, _ROUNDS_AFTER_FAILURE, _AT_ONCE = 2, 16, 4
_PAUSES = wait_exponential(0.005, LONGEST_PAUSE)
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
        path = piece_path(snapshot, rank, number)
        if (body := objects.download(path, state_transfer.MAX_MESSAGE, steps.outwait)) is None:
            raise FormatError(f"{objects.describe(path)} is missing")
        return body

    limit = _BYTES_PER_WEIGHT * session.island.shared.size + _SLACK
    pieces = at_once(piece, range(sum(snapshot.pieces[rank : rank + 1])), _AT_ONCE)
    package = state_transfer.receive(pieces, _CONTENTS, None, limit)
    state: Mapping[str, Any] = pytree.unflatten(package.contents, package.tensors)
    return state


class Snapshots:
    """Takes a snapshot when one is due and it is this island's turn, and uploads it meanwhile."""

    def __init__(self, session: Session) -> None:
        self._session, self._island = session, session.island
        self._newest: Snapshot | None = None
        self._upload, self._cancelled = Thread(), Event()
        self._failed_at: int | None = None

    def serve(self, steps: Lockstep) -> None:
        """Call this on all ranks, while the shared state stands still."""
        if steps.first(self._is_due, bool):
            self._take()

    def flush(self, steps: Lockstep) -> None:
        while any(steps.each(self._upload.is_alive, bool)):
            steps.wait("the upload of a snapshot")

    def cancel(self) -> None:
        self._cancelled.set()

    def _is_due(self) -> bool:
        session, live = self._session, self._session.roster.live().values()
        round, cramped = self._island.shared.round, {seat.name for seat in live if seat.lacks_room}
        if self._failed_at is not None:
            cramped.add(self._island.name)
        members = regulars_among(live, session) or expected_among(live, session)
        keeper = min(members - cramped or members)
        resting = self._failed_at is not None and round < self._failed_at + _ROUNDS_AFTER_FAILURE
        busy = resting or self._upload.is_alive()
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
            token = digest(self._island.name.encode()).hex()[:8] + secrets.token_hex(8)
            gathered = ranks.all_gather((token, len(sizes)), tuple[str, int])
            tokens, pieces = zip(*gathered, strict=True)
            self._failed_at = None if all(pieces) else shared.round
            session.roster.note(lacks_room=not all(pieces))
            if not all(pieces):
                return
            total_bytes = session.previous.total_bytes if session.previous else 0
            snapshot = Snapshot(shared.round, tokens[0], pieces, total_bytes)
            stack.pop_all()
        self._cancelled = Event()
        upload = partial(self._send, snapshot, spool, sizes, self._cancelled)
        self._upload = Thread(target=upload, name="diloco-sparse-snapshot", daemon=True)
        self._upload.start()

    def _send(self, new: Snapshot, spool: IO[bytes], sizes: list[int], cancelled: Event) -> None:
        """Upload this rank's part. The first rank then announces the snapshot."""
        objects, rank = self._session.objects, self._island.ranks.rank

        @retry(retry=retry_if_exception_type((StoreError, FileNotFoundError)), wait=_PAUSES)
        def persist(task: Callable[..., object], *arguments: object) -> None:
            if not cancelled.is_set():
                task(*arguments)

        def put(number: int) -> None:
            piece = os.pread(spool.fileno(), sizes[number], sum(sizes[:number]))
            objects.upload(piece_path(new, rank, number), piece)

        with suppress(StoreError):  # An island's tokens begin alike. It may have died in an upload.
            own, whole = f"-{new.token[:8]}", [each.token for each in (new, *read_index(objects))]
            objects.store.prune("snapshots", lambda p: own in p and all(t not in p for t in whole))
        with spool:
            list(at_once(partial(persist, put), range(len(sizes) - 1), _AT_ONCE))
            persist(put, len(sizes) - 1)  # The last tells the first rank that all are there.
        if rank == 0:
            for other, count in list(enumerate(new.pieces))[1:]:
                persist(objects.store.size, piece_path(new, other, count - 1))
            persist(_announce, objects, new)


def _announce(objects: RunObjects, new: Snapshot) -> None:
    """List a snapshot. Delete older ones, and the updates from before the oldest that is kept."""
    others = [each for each in read_index(objects) if each.round != new.round]
    kept = sorted([new, *others], key=lambda each: -each.round)[:_KEPT]
    objects.write(formats.SNAPSHOTS, kept)

    def is_before(round: int, path: str) -> bool:
        own = formats.round_of(path)
        return own is not None and own < round and all(each.token not in path for each in kept)

    with suppress(StoreError):  # The next snapshot prunes what is left.
        objects.store.prune("snapshots", partial(is_before, kept[0].round))
        for folder in formats.PRUNED if len(kept) == _KEPT else ():
            objects.store.prune(folder, partial(is_before, kept[-1].round))
