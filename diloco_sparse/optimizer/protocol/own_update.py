"""This island's update for the round under way, which lasts from one attempt to the next."""

from diloco_sparse.compress.surplus import NonFinite
from diloco_sparse.optimizer.fragment.fragment import LocalWeights
from diloco_sparse.optimizer.fragment.movement import Movement
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.quorum import Quorum, describe_outlier
from diloco_sparse.optimizer.report import Stopwatch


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
