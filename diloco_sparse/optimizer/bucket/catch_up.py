"""Brings an island to the end of the bucket's log, by its records and its snapshots."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Record, Snapshot
from diloco_sparse.errors import FormatError, MismatchError, WaitTimeoutError
from diloco_sparse.optimizer.bucket import snapshots
from diloco_sparse.optimizer.bucket.session import Lockstep, Session
from diloco_sparse.optimizer.bucket.updates import Updates
from diloco_sparse.optimizer.protocol.island import OwnUpdate
from diloco_sparse.optimizer.report import HealKind
from diloco_sparse.optimizer.state.ledger import Entry, Ledger

logger = logging.getLogger("diloco_sparse")

_LONGEST_REPLAY = 64
"""An island that is further behind a snapshot loads that, even if the log would do."""


class CatchUp:
    """One catch-up, which all ranks of the island run together. No other island waits for it."""

    def __init__(self, session: Session, steps: Lockstep, own: OwnUpdate | None) -> None:
        self._session, self._steps, self._own = session, steps, own
        self._island, self._shared = session.island, session.island.shared
        self._start = self._shared.round
        self._refused: dict[str, int] = {}
        """The rounds of the snapshots that could not be loaded, by token."""
        self.kind: HealKind | None = None

    def run(self) -> None:
        try:
            self._follow_log()
        except (MismatchError, FormatError, WaitTimeoutError):  # All ranks raise these together.
            self._resume_training()
            raise
        self._resume_training()

    def _follow_log(self) -> None:
        session, steps = self._session, self._steps
        obstacle = None
        while True:
            try:
                sitting, record = steps.first(self._next_record, tuple[int, Record | None])
                if record is None:
                    break
                if self.kind is not None or not self._load_snapshot(_LONGEST_REPLAY):
                    self._replay(record)
                steps.note_progress()
            except FormatError as error:
                if not self._load_snapshot(0):
                    self._wait_for_snapshot(str(error), repeated=obstacle == str(error))
                obstacle = str(error)
        if sitting > session.ends_seen:
            self._drop_steps_from_before_the_end(sitting - 1)
        session.ends_seen = sitting
        if self._own is None:
            session.roster.note(since=self._shared.round)
        session.roster.say(round=self._shared.round, urgent=self.kind is not None)

    def _drop_steps_from_before_the_end(self, sitting: int) -> None:
        """If the others have finished without this island, no round will take its steps."""
        island, path = self._island, formats.record_path(self._shared.round, sitting)
        island.late_work.discard()
        mark = self._steps.first(partial(self._session.objects.read, path, Record), Record | None)
        absent = mark is not None and all(offer.name != island.name for offer in mark.offers)
        if absent and self.kind is None and island.private.progress.unsent:
            logger.warning("%r drops its last steps: the others have finished", island.name)
            with island.guard.changing():
                island.model.restart()
                island.private.progress.steps = 0
            island.model.watch.note_versions()

    def _next_record(self) -> tuple[int, Record | None]:
        if (round := self._shared.round) < self._session.first_round:
            raise FormatError(f"the log begins after round {self._session.first_round}")
        try:
            return self._session.objects.record(round)
        except FormatError as error:
            self._session.objects.warn(f"{error}; it is not applied")
            raise

    def _replay(self, record: Record) -> None:
        """Take a record's round, or raise `FormatError` and change nothing."""
        island, shared, session = self._island, self._shared, self._session
        if record.base != session.state_digest():
            if any(island.ranks.all_gather(shared.reloaded, bool)):
                raise MismatchError(
                    f"{island.name!r} loaded weights after round {shared.round} that the other "
                    "islands do not have; load the same weights on every island"
                )
            if not session.bucket.read_only and self._steps.first(self._is_over, bool):
                session.roster.leave()  # Or another such island would expect a snapshot of it.
                raise MismatchError(
                    f"{session.objects.store.name} holds a finished run that began with other "
                    "weights. Resume it from a checkpoint, or give a new run a path of its own"
                )
            raise FormatError(f"round {shared.round + 1} builds on other weights than these")
        source = Updates(session, self._steps)
        quorum = source.quorum(record)
        for flaws in self._steps.each(lambda: source.fetch(record.taken), dict[str, str]):
            if flaws:
                raise FormatError("; ".join(flaws.values()))
        updates, contributions = source.terms(record, quorum)
        taken = {o.name: Entry(o.slot, o.parts[island.ranks.rank].id) for o in record.taken}
        shared.fragment.make_room()
        with island.guard.changing():
            self._prepare("replay", shared.ledger | taken)
            assert quorum.outer_settings is not None
            shared.fragment.outer.adopt(quorum.outer_settings)
            shared.commit(updates, contributions)
        session.advance(record, shared.round)
        if self._own is not None and quorum.paces:  # It may be too slow ever to be a member.
            pace = max(island.ranks.all_gather(self._own.pace, float))
            island.balance.follow(
                island.name, {**quorum.paces, **({island.name: pace} if pace else {})}
            )

    def _load_snapshot(self, ahead: int) -> bool:
        """Load the newest sound snapshot that is over `ahead` rounds ahead, if there is one."""
        session, shared, steps = self._session, self._shared, self._steps
        for snapshot in steps.first(lambda: snapshots.read_index(session.objects), list[Snapshot]):
            if snapshot.round <= shared.round + ahead or snapshot.token in self._refused:
                continue
            try:
                state, ledger = self._checked(snapshot)
            except FormatError as error:
                session.objects.warn(f"the snapshot of round {snapshot.round} is not used: {error}")
                self._refused[snapshot.token] = snapshot.round
                continue
            with self._island.guard.changing():
                self._prepare("copy", ledger)
                shared.load(state, ledger)
                self._island.private.undo_to = None
            session.find_place(steps)
            return True
        return False

    def _checked(self, snapshot: Snapshot) -> tuple[Mapping[str, Any], Ledger]:
        """Download a snapshot, and raise `FormatError` on all ranks if any cannot use it."""
        found = []

        def download() -> None:
            state = snapshots.download(self._session, snapshot, self._steps)
            try:
                found.append((state, self._shared.check(state)))
                if state["round"] != snapshot.round:
                    raise ValueError(f"it holds round {state['round']}")
            except (AttributeError, LookupError, MismatchError, TypeError, ValueError) as error:
                raise FormatError(f"it is malformed: {error!r}") from None

        self._steps.each(download, None)
        return found[0]

    def _wait_for_snapshot(self, obstacle: str, *, repeated: bool) -> None:
        """Ask the others for a snapshot. An object that only lags is there at the second look."""
        session = self._session
        if session.bucket.read_only and repeated:
            raise FormatError(f"{obstacle}, and no snapshot leads past that")
        newest = max(reversed(self._refused), key=self._refused.__getitem__, default="")
        session.roster.say(
            round=self._shared.round, needs_snapshot=True, refused=newest, urgent=True
        )
        self._steps.wait(f"a snapshot from another island, because {obstacle}")

    def _is_over(self) -> bool:
        """Whether there is no snapshot, and no island to write one because all have finished."""
        objects, live = self._session.objects, self._session.roster.live().values()
        if snapshots.read_index(objects) or not all(seat.needs_snapshot for seat in live):
            return False
        log = map(objects.record, count(self._shared.round))
        return next(ends for ends, record in log if record is None) > 0

    def _prepare(self, kind: HealKind, ledger: Ledger) -> None:
        """Make the private state ready for a move to the shared state that has this ledger."""
        island, sent = self._island, []
        if self.kind is None:
            if kind == "replay" or self._shared.ledger:  # Else it trained from other weights.
                island.late_work.set_aside()
            if self._own is not None:
                sent = self._own.may_be_taken
                self._own.withdraw()
        island.private.reconcile(self._shared, ledger, sent)
        self.kind = "copy" if "copy" in (kind, self.kind) else "replay"

    def _resume_training(self) -> None:
        """Give the model the newest shared weights, and on top of them its own late steps."""
        if self.kind is None:
            return
        island, behind = self._island, self._shared.round - self._start
        with island.guard.changing():
            island.model.restart()
            island.late_work.restore()
            island.private.missed += behind
            if not island.private.progress.unsent:
                island.private.progress.steps = 0
        island.model.watch.note_versions()
        logger.warning("%r was %d rounds behind: it took a %s", island.name, behind, self.kind)
