"""Rounds through a `Bucket`: an island offers its update, and closes the round or finds it closed.

The store is outwaited, so no attempt fails and none is repeated.
"""

import time
from collections.abc import Collection, Mapping
from functools import partial

from msgspec import Struct

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Behind, Bid, Deadline, Ended, Outcome, Replica, Transport
from diloco_sparse.transport.bucket import Bucket, Session
from diloco_sparse.transport.bucket_log import (
    Log,
    MaybeRecord,
    Offer,
    Seat,
    StoredRecord,
    offer_path,
    record_path,
    update_path,
)
from diloco_sparse.transport.quorum import (
    Conflict,
    Outlook,
    Participants,
    Quorum,
    Stage,
    admit,
    assign_slots,
    comparable,
    listed,
    read_outer,
)
from diloco_sparse.transport.roster import LONGEST_PAUSE, Lockstep, StoreClock
from diloco_sparse.transport.snapshots import Snapshots
from diloco_sparse.wire.primitives import digest, pack

_GRACES_AT_THE_END = 10
"""An island that the others finish without loses its last steps, so it is given longer."""


class BucketTransport(Transport):
    """Islands that never reach one another."""

    has_log = True

    def __init__(self, bucket: Bucket, ranks: RankGroup) -> None:
        super().__init__(ranks)
        self._bucket, self._steps_taken = bucket, 0
        self._joined: tuple[Session, Snapshots] | None = None
        self._decided: StoredRecord | None = None

    def decide(self, replica: Replica, bid: Bid, deadline: Deadline) -> Outcome:
        if self._bucket.read_only:
            raise RuntimeError("an island whose Bucket is read_only cannot take part in a round")
        with replica.clock("join"):
            meeting = _Meeting(*self._enter(replica, deadline), bid)
        outcome, self._decided = meeting.run()
        return outcome

    def vote(self, result: Outcome | Exception) -> bool:
        if self._joined and self._decided and not isinstance(result, Exception):
            self._joined[0].advance(self._decided, self._joined[0].round + 1)
            self._joined[0].at_end = time.monotonic()
        self._decided = None
        return True

    def catch_up(self, replica: Replica, deadline: Deadline) -> bool:
        session, _, steps = self._enter(replica, deadline)
        return session.catch_up(steps)

    def read_plans(self, replica: Replica, deadline: Deadline) -> dict[str, Outlook]:
        """Wait for as many islands as a round needs, and read the plans in their heartbeats."""
        (session, _, steps), outlooks = self._enter(replica, deadline), {}
        needed = 0 if self._bucket.read_only else self._bucket.min_islands or 1
        session.roster.says["outlook"] = replica.standing().outlook

        def look() -> list[Seat]:
            session.roster.look()
            return list(session.roster.live().values())

        while len(seats := steps.first(look, list[Seat])) + 1 < needed:
            steps.wait(f"more islands ({len(seats) + 1} of the {needed} needed are here)")
        for seat in seats:
            if seat.outlook and (said := Outlook(*seat.outlook)).is_valid:
                since = (session.round - seat.round) * said.period
                outlooks[seat.name] = said._replace(steps=max(said.steps - since, 0))
        return outlooks

    def note_step(self) -> None:
        self._steps_taken += 1
        if self._joined:
            self._joined[0].roster.says["steps"] = self._steps_taken

    def flush(self, deadline: Deadline) -> None:
        steps = Lockstep(self.ranks, deadline, self._bucket.lease)
        while self._joined and any(steps.each(self._joined[1].upload.is_alive, bool)):
            steps.wait("the upload of a snapshot")

    def leave(self) -> None:
        if self._joined:
            self._joined[1].cancelled.set()
            self._joined[0].roster.leave()

    def _enter(self, replica: Replica, deadline: Deadline) -> tuple[Session, Snapshots, Lockstep]:
        bucket = self._bucket
        if self._joined is None:
            log = Log(bucket.url, replica.key, bucket.store_options, replica.name)
            session, log.traffic = Session(bucket, replica, log), self.traffic
            self._joined = (
                session,
                Snapshots(log, session.roster, self.ranks, bucket.snapshot_every),
            )
        self._joined[0].enter(steps := Lockstep(self.ranks, deadline, bucket.lease))
        return *self._joined, steps


class _Meeting:
    """An attempt at a round, which all ranks of the island make together."""

    def __init__(self, session: Session, snapshots: Snapshots, steps: Lockstep, bid: Bid) -> None:
        self._session, self._snapshots, self._steps, self._bid = session, snapshots, steps, bid
        self._log, self._clock = session.log, session.replica.clock
        self._closing = _Closing(session, bid.spare_seconds)
        self._posted: Offer | None = None
        self._make_offer({})

    def run(self) -> tuple[Outcome, StoredRecord | None]:
        """The outcome, and the stored form of its record if the island can take that."""
        session, steps, own = self._session, self._steps, self._bid.member
        try:
            record = self._await_record()
            if record is not None and record.all_done and own.hello.stage is Stage.DONE:
                return Ended(Quorum()), None
            if record is None or record.all_done or not self._is_in(record):
                return Behind(), None
            if not steps.patiently(lambda: not self._fetch(record.taken), "the round's updates"):
                return Behind(), None
            self._serve_snapshot()
            return session.as_record(record, steps.ranks.rank), record
        except FormatError as error:  # The record is bad or gone. Only a snapshot leads past it.
            self._log.warn(f"{error}; it is not applied")
            return Behind(), None

    def _await_record(self) -> StoredRecord | None:
        """The round's record, or a mark that ends the island's `finish`. None means catch up."""
        session = self._session
        while session.round >= session.first_round:
            if not (record := self._read_record() or self._poll()):
                continue
            if not record.all_done:
                return record
            session.sitting += 1
            self._posted, self._closing = None, _Closing(session, self._bid.spare_seconds)
            if self._ends_with(record):
                if self._bid.member.hello.stage is not Stage.DONE:
                    session.sitting -= 1  # It meets the mark again, once it has dropped its steps.
                return record
        return None

    def _read_record(self) -> StoredRecord | None:
        path = record_path(self._session.round, self._session.sitting)
        with self._clock("join"):
            return self._steps.first(partial(self._log.read, path, StoredRecord), MaybeRecord)

    def _is_in(self, record: StoredRecord) -> bool:
        """Whether the record has this island's offer. That of an earlier process may equal it."""
        own = self._offer.name, self._offer.base, self._offer.parts
        return any((offer.name, offer.base, offer.parts) == own for offer in record.offers)

    def _ends_with(self, mark: StoredRecord) -> bool:
        """Whether this island's `finish` ends at a mark that all had finished.

        A latecomer's does too, unless the others have gone on training since.
        """
        stage, session = self._bid.member.hello.stage, self._session
        if stage is Stage.TRAINING or mark.base != self._offer.base:
            return False
        if self._offer.name in mark.names:
            return stage is Stage.DONE
        if stage is Stage.FINISHING and session.sitting <= session.ends_seen:
            return False
        return self._steps.first(lambda: len(self._closing.collect(self._offer)) == 1, bool)

    def _poll(self) -> StoredRecord | None:
        """Offer, read the other offers, and close the round if that is due. Else wait a moment."""
        steps, log = self._steps, self._log
        path = record_path(self._session.round, self._session.sitting)
        if self._posted != self._offer:
            with self._clock("exchange"):
                self._post()
        with self._clock("join"):
            offers = steps.first(lambda: self._closing.collect(self._offer), list[Offer])
        flaws = self._fetch(offers)
        verdict = steps.first(lambda: self._closing.decide(flaws), _Verdict)
        if self._offer.parts and self._slot_among(verdict.contributors) != self._offer.slot:
            self._make_offer(verdict.contributors)
            return None
        with self._clock("join"):
            if verdict.is_overtaken:
                if record := steps.patiently(self._read_record, "the record of a closed round"):
                    return record
                raise FormatError(f"{log.describe(path)} is missing")
            if verdict.record and steps.first(lambda: log.create(path, verdict.record), bool):
                return verdict.record
            self._serve_snapshot()
            steps.wait("; ".join([verdict.waiting_for or "the round's record", *flaws.values()]))
        return None

    def _make_offer(self, contributors: Mapping[str, float]) -> None:
        """Make an update with the dither of this island's slot among these contributors."""
        own, ranks, parts = self._bid.member, self._steps.ranks, []
        if own.hello.weight:
            # An update is uploaded once, so a budget is divided as if there were one peer.
            weights = {**contributors, own.name: own.hello.weight}
            self._update = self._bid.propose(Participants(weights, members=2))
            part = self._session.add_own(self._update)
            parts = ranks.all_gather(part, type(part))
        fixed, _ = comparable([own.terms.fixed, {}])  # The model's settings were compared on entry.
        settings = ranks.all_gather(digest(pack(sorted(fixed.items()))), bytes)
        first_ranks = max(self._session.roster.seat, 0), own.terms.outer
        seat, outer = ranks.all_gather(first_ranks, tuple[int, bytes])[0]
        self._offer = Offer(
            name=own.name,
            seat=seat,
            base=self._session.base(self._steps),
            seniority=int(own.seniority),
            hello=pack(own.hello),
            settings=digest(*settings)[:8],
            outer=outer,
            slot=self._slot_among(contributors),
            parts=tuple(parts),
        )

    def _slot_among(self, contributors: Collection[str]) -> int:
        name, known = self._bid.member.name, self._session.replica.standing().slots
        return assign_slots(known, {*contributors, name})[name]

    def _post(self) -> None:
        """Upload every rank's update, and only then the offer that names them."""
        session, steps, offer = self._session, self._steps, self._offer

        def announce() -> None:
            self._log.upload(offer_path(session.round, session.sitting, offer.seat), pack(offer))
            if session.round == session.first_round:  # Who started with this one may be unseen yet.
                session.roster.look()

        if offer.parts and offer.parts not in session.offered:
            path = update_path(session.round, offer.parts[steps.ranks.rank])
            steps.each(lambda: self._log.upload(path, self._update.body), None)
            session.offered.add(offer.parts)
        steps.first(announce, None)
        self._posted = offer
        steps.note_progress()

    def _fetch(self, offers: list[Offer]) -> dict[str, str]:
        with self._clock("exchange"):
            flaws = self._session.fetch(self._steps, offers)
        for flaw in flaws.values():
            if not flaw.endswith("is missing"):  # That one may only lag.
                self._log.warn(f"{flaw}; it is not applied")
        return flaws

    def _serve_snapshot(self) -> None:
        """The shared state stands still meanwhile, even if training goes on."""
        session, snapshots = self._session, self._snapshots
        members = self._closing.regulars() or self._closing.expected()
        place = session.replica, members, session.previous, session.first_round
        if self._steps.first(lambda: snapshots.is_due(*place), bool):
            snapshots.take(session.replica, session.previous)


class _Verdict(Struct):
    """What follows from the offers so far."""

    contributors: dict[str, float]
    """The weights of those who would be averaged. They decide each newcomer's slot."""
    record: StoredRecord | None = None
    """The round's record, if this island may close it now."""
    waiting_for: str = ""
    is_overtaken: bool = False
    """Whether the run has gone past this round, though its record was not found."""


class _Closing:
    """The first rank's view of one round. Other islands' views may differ, and need not agree."""

    def __init__(self, session: Session, spare_seconds: float) -> None:
        self._session, self._roster, self._log = session, session.roster, session.log
        self._name, self._slots = session.replica.name, session.replica.standing().slots
        # An island with a short plan is early, which must not make the others late.
        self._grace, self._waited = session.bucket.grace + spare_seconds, list[StoreClock]()
        self._offers: dict[str, Offer] = {}
        self._doubtful: set[str] = set()
        """The islands whose offers could not be used, and so are read again."""

    def regulars(self) -> set[str]:
        """The members of the last round that are still there, which may include this island."""
        previous, live = self._session.previous, self._roster.live().values()
        there = {self._name, *(seat.name for seat in live if not seat.needs_snapshot)}
        return previous.names & there if previous else set()

    def expected(self) -> set[str]:
        """The islands that a round waits for: its regulars, and those that have caught up."""
        live, round = self._roster.live().values(), self._session.round
        level = {seat.name for seat in live if seat.round == round and not seat.needs_snapshot}
        return self.regulars() | level | {self._name}

    def collect(self, own: Offer) -> list[Offer]:
        """Read the live islands' offers, and return those that build on this island's state."""
        session, roster = self._session, self._roster
        last = {offer.seat for offer in session.previous.offers} if session.previous else set()
        if not self._offers and last - {roster.seat, *roster.live()}:
            roster.look()  # A member of the last round may have come since the roster was read.
        roster.require_own_name()
        self._offers = {n: o for n, o in self._offers.items() if n not in self._doubtful}
        self._offers[self._name] = own
        unread = {
            n: seat.name for n, seat in roster.live().items() if seat.name not in self._offers
        }
        paths = [offer_path(session.round, session.sitting, seat) for seat in unread]
        offers = self._log.read_sound(paths, Offer)
        for path, name, offer in zip(paths, unread.values(), offers, strict=True):
            if offer is not None and self._is_sound(offer, name, path):
                self._offers[name] = offer
        self._doubtful = {name for name, offer in self._offers.items() if offer.base != own.base}
        return [offer for offer in self._offers.values() if offer.base == own.base]

    def decide(self, flawed: Collection[str]) -> _Verdict:
        """Judge the offers, except those whose updates are `flawed`."""
        self._doubtful.update(flawed)
        sound = (offer for name, offer in self._offers.items() if name not in flawed)
        quorum = Quorum.of(offer.member(self._session.round) for offer in sound)
        contributors = dict(quorum.participants.weights)
        if self._name in (member.name for member in quorum.behind):
            return _Verdict({}, waiting_for=f"{quorum.up_to_date[0].name!r} to close the round")
        misplaced = self._misplaced(contributors)
        self._doubtful |= misplaced
        waiting_for = self._reason_to_wait(quorum, misplaced)
        if self._is_overtaken(thorough=not waiting_for):
            return _Verdict(contributors, is_overtaken=True)
        if waiting_for:
            return _Verdict(contributors, waiting_for=waiting_for)
        try:
            return _Verdict(contributors, self._draft(admit(quorum.members), misplaced))
        except Conflict as conflict:
            if self._name in (refused := [member.name for member in conflict.refused]):
                raise MismatchError(str(conflict)) from None
            self._log.warn(f"the run goes on without {listed(refused)}, because {conflict}")
            return self.decide([*flawed, *refused])

    def _is_sound(self, offer: Offer, name: str, path: str) -> bool:
        try:
            with self._log.naming(path):
                if offer.member(self._session.round).name != name:
                    raise FormatError(f"it is by {offer.name!r}, in the seat of {name!r}")
                read_outer(offer.outer)
        except FormatError as error:
            self._log.warn(f"{error}; it is ignored")
            return False
        return True

    def _is_overtaken(self, *, thorough: bool) -> bool:
        """Whether the round's record has been there and is gone. To write it would fork the run.

        The heartbeats tell that for free. Only after a wait that could have cost the island a
        round is it worth the requests to search the bucket.
        """
        session, bucket = self._session, self._session.bucket
        if any(seat.round > session.round for seat in self._roster.others()):
            return True
        is_recent = session.at_end and time.monotonic() - session.at_end < min(
            bucket.grace, bucket.lease
        )
        place = session.round, session.sitting
        return thorough and not is_recent and self._log.horizon(session.round) > place

    def _misplaced(self, contributors: Collection[str]) -> set[str]:
        """The newcomers that guessed their slots wrongly. Each offers again once it sees that."""
        placed: list[str] = []
        for name in sorted(contributors):
            if self._offers[name].slot == assign_slots(self._slots, [*placed, name])[name]:
                placed.append(name)
        return {*contributors} - {*placed}

    def _reason_to_wait(self, quorum: Quorum, misplaced: set[str]) -> str:
        """What the round still waits for, if anything."""
        bucket = self._session.bucket
        present = {member.name for member in quorum.members} - misplaced

        def absent(idle: float = float("inf")) -> set[str]:
            return {seat.name for seat in self._roster.live(idle).values()} - present

        if len(present) < (needed := bucket.min_islands or 1):
            names = listed(absent()) or "more islands"
            return f"{names} ({len(present)} of the {needed} needed are here)"
        if quorum.all_done:
            return listed(absent(_GRACES_AT_THE_END * bucket.grace + bucket.lease))
        # An island that came late for the last round must not close this one early.
        regulars = self.regulars()
        if not regulars & present and (working := regulars & absent(bucket.grace + bucket.lease)):
            return listed(working)
        self._waited = self._waited or [StoreClock(2 * LONGEST_PAUSE)]
        missing = self.expected() - present | misplaced
        return listed(missing) if self._waited[0].tick() < self._grace else ""

    def _draft(self, quorum: Quorum, misplaced: set[str]) -> StoredRecord:
        session, own, previous = self._session, self._offers[self._name], self._session.previous
        offers = tuple(self._offers[m.name] for m in quorum.up_to_date if m.name not in misplaced)
        taken = [offer for offer in offers if offer.name not in quorum.outliers]
        size = sum(part.size for offer in taken for part in offer.parts)
        # If two untrained islands have the same weights, a third can build or load them too.
        is_known = session.round > session.first_round or (
            len(quorum.members) > 1 and not self._slots
        )
        is_replayable = (
            is_known and not quorum.behind and not any(m.hello.reloaded for m in quorum.members)
        )
        return StoredRecord(
            base=own.base,
            offers=offers,
            outer=quorum.outer or own.outer,
            outliers=dict(quorum.outliers),
            all_done=quorum.all_done and not quorum.behind,
            total_bytes=size + (previous.total_bytes if previous else 0),
            replay_from=(previous.replay_from if previous else 0)
            if is_replayable
            else session.round + 1,
            time=time.time(),
        )
