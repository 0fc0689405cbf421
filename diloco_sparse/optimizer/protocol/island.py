"""One rank of an island, as its rounds see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.optimizer.loop.balance import Balance
from diloco_sparse.optimizer.loop.late_work import LateWork
from diloco_sparse.optimizer.loop.live_model import LiveModel
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.quorum import Seniority
from diloco_sparse.optimizer.state.guard import Guard
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState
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
