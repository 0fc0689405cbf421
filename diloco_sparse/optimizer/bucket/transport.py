"""The transport for a `Bucket`, in which an island offers its update and fetches the round's."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Offer, Part, Record
from diloco_sparse.bucket.settings import Bucket
from diloco_sparse.errors import FormatError
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.bucket.catch_up import CatchUp
from diloco_sparse.optimizer.bucket.closing import Closing, Verdict
from diloco_sparse.optimizer.bucket.session import Lockstep, Session
from diloco_sparse.optimizer.bucket.snapshots import Snapshots
from diloco_sparse.optimizer.bucket.updates import Updates
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Stage
from diloco_sparse.optimizer.protocol.shared_config import comparable
from diloco_sparse.optimizer.protocol.transport import Attempt, Bid, Transport
from diloco_sparse.optimizer.report import HealKind, Stopwatch
from diloco_sparse.optimizer.state.ledger import slots
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire.communicator import Traffic
from diloco_sparse.wire.primitives import digest, pack


class BucketTransport(Transport):
    """Islands that never reach one another. The store is outwaited, so no attempt is repeated."""

    def __init__(self, bucket: Bucket, ranks: RankGroup) -> None:
        self._bucket, self.ranks = bucket, ranks
        self._session: Session | None = None
        self._snapshots: Snapshots | None = None
        self._record: Record | None = None
        """The record that the last attempt is about to commit."""
        self._reported = Traffic()
        self._healed: HealKind | None = None
        self._healing = Stopwatch()
        """A catch-up has no report of its own, so these two go into the next."""

    def exchange(self, island: Island, bid: Bid, deadline: Deadline, attempt: Attempt) -> None:
        if self._bucket.read_only:
            raise RuntimeError("an island whose Bucket is read_only cannot take part in a round")
        self._record, steps = None, self._lockstep(deadline)
        with attempt.clock("join"):
            session, snapshots = self._enter(island, steps)
        serve = partial(snapshots.serve, steps)
        self._record = Meeting(session, steps, bid, attempt).run(while_waiting=serve)
        if self._record is not None:
            serve()

    def vote(self, attempt: Attempt) -> None:
        if (session := self._session) is None or attempt.all_done or attempt.missed:
            return
        if attempt.error is None and self._record is not None:
            session.advance(self._record, session.island.shared.round + 1)
        before, self._reported = self._reported, Traffic(**vars(session.objects.traffic))
        attempt.traffic = Traffic(
            self._reported.sent - before.sent, self._reported.received - before.received
        )
        attempt.healed, attempt.clock.seconds["heal"] = self._healed, self._healing.seconds["heal"]
        self._healed, self._healing = None, Stopwatch()

    def catch_up(self, island: Island, own: OwnUpdate | None, deadline: Deadline) -> None:
        steps = self._lockstep(deadline)
        catch_up = CatchUp(self._enter(island, steps)[0], steps, own)
        try:
            with self._healing("heal"):
                catch_up.run()
        finally:
            self._healed = catch_up.kind or self._healed

    def read_plans(self, island: Island, deadline: Deadline) -> dict[str, Outlook]:
        steps = self._lockstep(deadline)
        return {} if self._bucket.read_only else self._enter(island, steps)[0].read_plans(steps)

    def flush(self, deadline: Deadline) -> None:
        if self._snapshots is not None:
            self._snapshots.flush(self._lockstep(deadline))

    def leave(self) -> None:
        if self._session is not None and self._snapshots is not None:
            self._snapshots.cancel()
            self._session.roster.leave()

    def _lockstep(self, deadline: Deadline) -> Lockstep:
        return Lockstep(self.ranks, deadline, self._bucket.lease)

    def _enter(self, island: Island, steps: Lockstep) -> tuple[Session, Snapshots]:
        if self._session is None or self._snapshots is None:
            self._session = Session(self._bucket, island)
            self._snapshots = Snapshots(self._session)
        self._session.enter(steps)
        return self._session, self._snapshots


class Meeting:
    """An attempt at a round through a bucket. All ranks of the island run it together."""

    def __init__(self, session: Session, steps: Lockstep, bid: Bid, attempt: Attempt) -> None:
        self._session, self._steps, self._bid, self._attempt = session, steps, bid, attempt
        self._island, self._objects = session.island, session.objects
        self._round = session.island.shared.round
        self._updates, self._closing = Updates(session, steps), Closing(session)
        self._uploaded: set[Part] = set()
        self._posted: Offer | None = None
        self._offer = self._make_offer({})

    def run(self, while_waiting: Callable[[], None]) -> Record | None:
        """Fill in the attempt, and return the record if this island can commit it."""
        attempt = self._attempt
        try:
            record = self._await_record(while_waiting)
            attempt.met = True
            if record.all_done:
                attempt.all_done = self._bid.hello.stage is Stage.DONE
                attempt.missed = not attempt.all_done
                return None
            attempt.missed = not (self._is_member(record) and self._has_updates(record))
            if not attempt.missed:
                self._accept(record)
                return record
        except FormatError as error:  # The record itself is bad. Only a snapshot leads past it.
            self._objects.warn(f"{error}; it is not applied")
            attempt.met = attempt.missed = True
        return None

    def _await_record(self, while_waiting: Callable[[], None]) -> Record:
        session, steps = self._session, self._steps
        while True:
            with self._attempt.clock("join"):
                path = formats.record_path(self._round, session.sitting)
                record = steps.first(partial(self._objects.read, path, Record), Record | None)
            record = record or self._take_part(path, while_waiting)
            if record is None:
                continue
            if not record.all_done:
                return record
            session.sitting += 1
            self._posted, self._closing = None, Closing(session)
            if self._ends_with(record):
                if self._bid.hello.stage is not Stage.DONE:
                    session.sitting -= 1  # It meets the mark again, once it has dropped its steps.
                return record

    def _ends_with(self, mark: Record) -> bool:
        """Whether this island's `finish` ends at a mark that all had finished.

        A latecomer's does too, unless the others have gone on training since.
        """
        stage, session = self._bid.hello.stage, self._session
        if stage is Stage.TRAINING or mark.base != self._offer.base:
            return False
        if any(offer.name == self._island.name for offer in mark.offers):
            return stage is Stage.DONE
        if stage is Stage.FINISHING and session.sitting <= session.ends_seen:
            return False
        return self._steps.first(lambda: len(self._closing.collect(self._offer)) == 1, bool)

    def _take_part(self, path: str, while_waiting: Callable[[], None]) -> Record | None:
        """Poll once. Returns the record if this island has written it."""
        steps, clock = self._steps, self._attempt.clock
        if self._posted != self._offer:
            with clock("exchange"):
                self._post()
        with clock("join"):
            offers = steps.first(lambda: self._closing.collect(self._offer), list[Offer])
        flaws = self._fetch(offers)
        verdict = steps.first(lambda: self._closing.decide(flaws), Verdict)
        if self._offer.parts and self._slot_among(verdict.contributors) != self._offer.slot:
            self._offer = self._make_offer(verdict.contributors)
            return None
        with clock("join"):
            record = verdict.record
            if record and steps.first(lambda: self._objects.create(path, record), bool):
                return record
            while_waiting()
            steps.wait("; ".join([verdict.waiting_for or "the round's record", *flaws.values()]))
        return None

    def _make_offer(self, contributors: Mapping[str, float]) -> Offer:
        """An offer whose update has the dither of this island's slot among these contributors."""
        island, (own, hello, config), parts = self._island, self._bid, []
        if hello.weight:
            # An update is uploaded once, so a budget is divided as if there were one peer.
            weights = {**contributors, island.name: hello.weight}
            own.propose(self._attempt.clock, Participants(weights, members=2, connected=False))
            assert own.proposal is not None
            own.sent[tuple(weights)] = own.proposal
            parts = island.ranks.all_gather(self._updates.add_own(own.proposal), Part)
        fixed, _ = comparable([config.fixed, {}])  # The model's settings were compared on entry.
        settings = island.ranks.all_gather(digest(pack(sorted(fixed.items()))), bytes)
        seat, outer = island.ranks.all_gather(
            (max(self._session.roster.seat, 0), config.outer), tuple[int, bytes]
        )[0]
        return Offer(
            name=island.name,
            seat=seat,
            base=self._session.state_digest(),
            seniority=island.seniority.value,
            hello=hello.pack(),
            settings=digest(*settings)[:8],
            outer=outer,
            slot=self._slot_among(contributors),
            parts=tuple(parts),
        )

    def _slot_among(self, contributors: Mapping[str, Any]) -> int:
        name = self._island.name
        return slots(self._island.shared.ledger, {*contributors, name})[name]

    def _post(self) -> None:
        """Upload every rank's update, and only then the offer that names them."""
        session, offer, proposal = self._session, self._offer, self._bid.own.proposal

        def upload() -> None:
            if offer.parts and (part := offer.parts[self._island.ranks.rank]) not in self._uploaded:
                assert proposal is not None
                self._objects.upload(formats.update_path(self._round, part), proposal.body)
                self._uploaded.add(part)

        def announce() -> None:
            self._objects.write(formats.offer_path(self._round, session.sitting, offer.seat), offer)
            if self._round == session.first_round:  # Who started with this one may be unseen yet.
                session.roster.look()

        self._steps.each(upload, None)
        self._steps.first(announce, None)
        self._posted = offer
        self._steps.note_progress()

    def _fetch(self, offers: list[Offer]) -> dict[str, str]:
        """Download the offers' updates, and return the flaws that any rank found."""
        with self._attempt.clock("exchange"):
            found = self._steps.each(lambda: self._updates.fetch(offers), dict[str, str])
        return {name: flaw for flaws in found for name, flaw in flaws.items()}

    def _has_updates(self, record: Record) -> bool:
        """Fetch a record's updates. Their reads may lag, and a miss would cost unsent steps."""
        patient_until = time.monotonic() + self._session.bucket.lease
        while flaws := self._fetch(record.taken):
            if self._steps.first(lambda: time.monotonic() > patient_until, bool):
                return False
            self._steps.wait("; ".join(flaws.values()))
        return True

    def _is_member(self, record: Record) -> bool:
        """Whether the record has this island's offer. That of an earlier process may equal it."""
        own = self._offer
        return record.base == own.base and any(
            (offer.name, offer.parts) == (own.name, own.parts) for offer in record.offers
        )

    def _accept(self, record: Record) -> None:
        attempt, own = self._attempt, self._bid.own
        with attempt.clock("decode"):
            quorum = self._updates.quorum(record)
            attempt.updates, attempt.contributions = self._updates.terms(record, quorum)
        attempt.quorum = quorum
        quorum.log_who_sits_out()
        own.withdraw_if_outlier(quorum)
        if any(update.island == self._island.name for update in attempt.updates):
            attempt.proposal = own.proposal
