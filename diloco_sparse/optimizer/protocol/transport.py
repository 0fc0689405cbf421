"""The interface through which a round reaches the other islands, and what an attempt gives."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.fragment.fragment import Contribution
from diloco_sparse.optimizer.fragment.movement import Movement
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Hello, Quorum
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.report import HealKind, RoundReport, Stopwatch
from diloco_sparse.optimizer.state.replay_log import Update
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire.communicator import Traffic


@dataclass
class Attempt:
    """One attempt's results, which are filled in as far as it gets."""

    clock: Stopwatch = field(default_factory=Stopwatch)
    traffic: Traffic = field(default_factory=Traffic)
    met: bool = False
    """Whether it got as far as the other islands, who may then commit the round."""
    quorum: Quorum | None = None
    healed: HealKind | None = None
    all_done: bool = False
    """Whether every island has finished, so that there is no round to take."""
    missed: bool = False
    """Whether the round has closed without this island, which has to catch up."""
    proposal: Proposal | None = None
    """This island's update, if it is among `updates`."""
    updates: list[Update] = field(default_factory=list)
    contributions: list[Contribution] = field(default_factory=list)
    """The decoded `updates`."""
    error: Exception | None = None
    committed: bool = False
    blocked_since: float = 0.0
    """When training began to wait for this attempt, by `time.perf_counter`."""

    def report(self, island: Island, own: OwnUpdate) -> RoundReport:
        """The report for `on_round`, once the attempt has been committed or has failed."""
        shared = island.shared
        number = shared.round if self.committed else shared.round + 1
        index = (number - 1) % len(shared.fragments)
        fragment = shared.fragments[index]
        islands = len(self.quorum.members) if self.quorum else 0
        dense = sum(p.anchor.numel() * p.parameter.element_size() for p in fragment.params)
        # In a relayed round, this is the island's own update before it took in the others'.
        proposal = own.proposal if self.proposal else None
        sat_out = own.outlier_cause or None
        if own.nonfinite_tensor:
            sat_out = f"non-finite values in {own.nonfinite_tensor!r}"
        moved = proposal.movement if proposal and self.committed else Movement()
        held_back = island.private.feedback.norm_of(fragment.chunks)
        return RoundReport(
            round=number,
            fragment=index,
            committed=self.committed,
            islands=islands,
            contributors=tuple(u.island for u in self.updates) if self.committed else (),
            introductions={
                m.name: m.hello.batches
                for m in (self.quorum.members if self.quorum else ())
                if m.hello.batches
            },
            density=fragment.density(proposal.sent) if proposal else 0.0,
            payload_bytes=len(proposal.body) if proposal else 0,
            bytes_sent=self.traffic.sent,
            bytes_received=self.traffic.received,
            dense_bytes=4 * dense * (islands - 1) // islands if islands else 0,
            residual_norm=island.private.feedback.norm,
            error_to_movement=held_back / moved.norm if moved.norm else 0.0,
            error_to_weights=held_back / moved.weights_norm if moved.weights_norm else 0.0,
            seconds=self.clock.seconds,
            blocked_seconds=time.perf_counter() - self.blocked_since,
            healed=self.healed,
            error=str(self.error) if self.error else sat_out,
        )


class Bid(NamedTuple):
    """What an island brings to an attempt at a round."""

    own: OwnUpdate
    hello: Hello
    config: SharedConfig


class Transport(ABC):
    """Settles which islands are in a round, and moves their updates.

    All ranks of an island make each call together.
    """

    name: str | None = None
    """The island's name, if the transport knows one."""
    ranks: RankGroup
    """The ranks of this island."""
    healing = False
    """Whether the states that the user registered are being saved or loaded for a heal."""

    @abstractmethod
    def exchange(self, island: Island, bid: Bid, deadline: Deadline, attempt: Attempt) -> None:
        """Fill in `attempt` as far as the vote, or raise. This may run behind training."""

    def vote(self, attempt: Attempt) -> None:
        """End an attempt. If it must not commit, it has an `error` afterwards."""
        return

    def can_retry(self, error: Exception) -> bool:
        """Whether another attempt may succeed after this error."""
        return False

    def catch_up(self, island: Island, own: OwnUpdate | None, deadline: Deadline) -> None:
        """Take the rounds that have closed without this island, if that needs no other island."""
        return

    def read_plans(self, island: Island, deadline: Deadline) -> dict[str, Outlook] | None:
        """The other islands' plans, or None if only a handshake can tell them."""
        return None

    def check(self, island: Island) -> None:
        """Refuse, before the first round, what would make a later heal fail."""
        return

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def flush(self, deadline: Deadline) -> None:
        """Wait for what the transport is still sending in the background."""
        return

    def leave(self) -> None:
        """Tell the others not to wait for this island, until it next calls the transport."""
        return
