"""One rank of an island as its rounds see it, and its update for the round under way."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from diloco_sparse.compress.surplus import NonFinite
from diloco_sparse.optimizer.fragment.fragment import LocalWeights
from diloco_sparse.optimizer.fragment.movement import Movement
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.loop.balance import Balance
from diloco_sparse.optimizer.loop.late_work import LateWork
from diloco_sparse.optimizer.loop.live_model import LiveModel
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.quorum import Quorum, Seniority, describe_outlier
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.optimizer.state.guard import Guard
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire.envelope import MessageId


@dataclass(frozen=True, kw_only=True)
class Island:
    """The objects and the settings that last from round to round."""

    shared: SharedState
    private: PrivateState
    model: LiveModel
    late_work: LateWork
    balance: Balance
    ranks: RankGroup
    guard: Guard = field(default_factory=Guard)
    key: bytes | None
    fixed_config: dict[str, str]
    """The settings that must be the same on every island, as text by label."""
    period: int
    """The number of inner steps from one round to the next."""
    max_wait: float
    reject_outliers: bool

    @property
    def name(self) -> str:
        return self.private.name

    @property
    def seniority(self) -> Seniority:
        if not self.shared.ledger:
            return Seniority.FRESH
        return Seniority.ACTIVE if self.private.active else Seniority.RESTORED

    def follow_plans(self, outlooks: Mapping[str, Outlook]) -> None:
        """Spread this island's steps by the plans that the islands have after the last round."""
        others = {name: each for name, each in outlooks.items() if name != self.name}
        position = self.shared.round * self.period
        self.balance.plan.follow(others, position, self.period, len(self.shared.fragments))

    def message_id(self, purpose: str, part: int = 0) -> MessageId:
        """The id of a message from this island, which binds it to this round and this state."""
        shared = self.shared
        index = shared.fragment_index
        return MessageId(purpose, shared.round, index, self.name, shared.digest(), part)


class OwnUpdate:
    """The weights that the update is made from, its proposal, and why it was withdrawn, if it was.

    `local` is None if the island has nothing to send. `weight` is the update's weight in the mean.
    """

    def __init__(self, island: Island, local: LocalWeights | None, weight: float) -> None:
        self._island, self.local, self.weight = island, local, weight
        self.pace = island.balance.pace()
        self.proposal: Proposal | None = None
        self.sent: dict[tuple[str, ...], Proposal] = {}
        """What went out to each set of contributors. Some of them may have committed it."""
        self.movement = Movement()
        """How far the whole island moved, over all its ranks."""
        self.nonfinite_tensor = self.outlier_cause = ""
        self.model_was_reset = False
        """Whether this rank's model was given the shared weights, unknown to the other ranks."""
        self._recovered = False

    def propose(self, clock: Stopwatch, participants: Participants | None = None) -> None:
        """Make the proposal, unless there is one that suits a round with these participants.

        Before the handshake they are not known, so those of the last round are assumed.
        """
        if self.local is None:
            return
        name, shared, private = self._island.name, self._island.shared, self._island.private
        if participants is None:
            last = private.participants
            participants = last._replace(weights={name: self.weight, **last.weights})
        assignment = shared.fragment.assignment(shared.plan(participants), name)
        if self.proposal is not None and self.proposal.assignment == assignment:
            return
        try:
            self.proposal = private.proposer.propose(shared.fragment, self.local, assignment, clock)
        except NonFinite as error:
            self.withdraw(nonfinite_tensor=str(error)[:1024])

    def withdraw(self, *, nonfinite_tensor: str = "", outlier_cause: str = "") -> None:
        """Sit this round out. With a cause, `reset_model_if_bad` will act."""
        self.local = self.proposal = None
        self.nonfinite_tensor = nonfinite_tensor or self.nonfinite_tensor
        self.outlier_cause = outlier_cause or self.outlier_cause

    def withdraw_if_outlier(self, quorum: Quorum) -> None:
        if (ratio := quorum.outliers.get(self._island.name)) is not None:
            self.withdraw(outlier_cause=describe_outlier(ratio))

    @property
    def may_be_taken(self) -> list[Proposal]:
        """The proposals that other islands may have committed.

        After a restart, the one that was made again may be the one that went out before.
        """
        return [*self.sent.values(), *([self.proposal] if self.proposal else [])]

    def drop_for_heal(self) -> None:
        """Drop the update, because a heal is replacing the weights that it was made against."""
        self.withdraw()
        self.sent, self.model_was_reset = {}, True

    def reset_model_if_bad(self) -> None:
        """Reset a model whose update was bad. Call this only between inner steps."""
        if self._recovered or not (self.nonfinite_tensor or self.outlier_cause):
            return
        self._recovered = self.model_was_reset = True
        self._island.model.recover()
        if self.outlier_cause:
            self._island.model.inner.reset()
