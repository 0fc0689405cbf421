"""The transport for a `Bucket`."""

from functools import partial

from diloco_sparse.bucket.formats import Record
from diloco_sparse.bucket.settings import Bucket
from diloco_sparse.exchange.communicator import Traffic
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.optimizer.bucket.catch_up import CatchUp
from diloco_sparse.optimizer.bucket.meeting import Meeting
from diloco_sparse.optimizer.bucket.session import Lockstep, Session
from diloco_sparse.optimizer.bucket.snapshots import Snapshots
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.transport import Attempt, Bid, Transport
from diloco_sparse.optimizer.report import HealKind, Stopwatch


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
