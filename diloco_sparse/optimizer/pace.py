"""Lets an island take fewer inner steps in a round, because it is slow or has planned fewer.

Its step simply counts as more than one. So rounds and overlap fall due at the same counts on
every island, and a schedule that follows the count stays aligned between them. Positions are in
counted steps from the start of the run: round `r` is due at `r * period`.
"""

import time
from collections.abc import Mapping

import msgspec

from diloco_sparse.transport.quorum import Outlook

_MEMORY = 0.5
"""The weight of earlier rounds in the estimate of a step's time."""


class StepPlan(msgspec.Struct, array_like=True):
    """Spreads an island's steps over the run, so that its data counts until the end.

    The run is as long as the plan that needs the most rounds. An island with a shorter plan sits
    out the rounds that a single step leaps over. A plan has no effect without steps `left`.
    """

    left: int = 0
    batch_size: int = 1
    met: bool = False
    """Whether the island has heard the others' plans."""
    ends: dict[str, int] = {}
    """Where each other island's plan ends. One that is away keeps its entry, as it may return."""
    reached: float = 0.0
    """The position to which the steps so far have led. The count follows, a round at a time."""
    share: float = 1.0
    """The island's steps in a round, over those of the island that takes the most."""
    batch_share: float = 1.0
    """Its batch size, over the largest."""
    stride: float = 1.0
    """What its last step counted for."""
    outlook: Outlook | None = None
    """What it says in the round under way, or said in the last."""

    def take(self, steps: int, position: int) -> None:
        """Take inner steps, each an equal part of the way from `position` to the run's end."""
        if steps and self.left:
            start = max(self.reached, position)
            self.stride = max((max(self.ends.values(), default=0) - start) / self.left, 1.0)
            self.reached = start + steps * self.stride
            self.left = max(self.left - steps, 0)
        elif steps:  # Steps beyond the plan fill whole rounds.
            self.share = self.stride = 1.0

    def announce(self, until_round: int, period: int) -> None:
        """Fix the `outlook` for a round that is `until_round` steps away."""
        if self.left or self.outlook:
            self.outlook = Outlook(max(self.left - until_round, 0), period, self.batch_size)

    def follow(
        self, others: Mapping[str, Outlook], position: int, period: int, fragments: int
    ) -> None:
        """Learn the plans of the other islands that are present, as they stand at `position`."""
        if not self.left:
            return
        self.met = True
        for name, other in others.items():
            self.ends[name] = position + other.steps * period // other.period
        rounds = max([self.left, *(end - position for end in self.ends.values())]) / period
        # An update holds at least one step, however many rounds the island sits out.
        fewest = rounds / fragments
        own = max(self.left, fewest)
        self.share = own / max([own, *(other.steps for other in others.values())])
        batch_sizes = [self.batch_size, *(other.batch_size for other in others.values())]
        self.batch_share = self.batch_size / max(batch_sizes)


class Balance:
    """Times an island's inner steps, and says how many of `sync_every` each stands for."""

    def __init__(self, enabled: bool, period: int, delay: int) -> None:
        self.enabled, self.period, self.delay = enabled, period, delay
        self.plan = StepPlan()
        self._stride = 1.0
        """How many steps of the fastest island take as long as one of this island's."""
        self._carry = 0.0
        """The fraction of a step that has been taken, and not yet counted."""
        self._resumed: float | None = None
        self._seconds, self._steps, self.step_seconds = 0.0, 0, 0.0

    @property
    def share(self) -> float:
        """The share of the full number of steps that the island takes."""
        return self.plan.share / self._stride

    @property
    def steps(self) -> float:
        """How many inner steps the island takes in a round."""
        return self.period / (self._stride * self.plan.stride)

    @property
    def spare_seconds(self) -> float:
        """How much earlier its plan brings the island to a round than all of the steps would."""
        return self.step_seconds * self.period * (1 - 1 / self.plan.stride)

    def count(self, steps: int, round: int, position: int) -> int:
        """What inner steps count for, if they follow `position` counted steps after `round`."""
        if self._resumed is not None:
            self._seconds += time.perf_counter() - self._resumed
            self._steps += steps
        if not self.enabled:
            self.plan.take(steps, round * self.period + position)
            return steps and max(self.owed(round, position), steps)
        self._carry += steps * self._stride
        counted = int(self._carry)
        if self.delay and position < self.period - self.delay:
            counted = min(counted, self.period - 1 - position)  # Leave a step to overlap with.
        self._carry = min(self._carry - counted, self._stride)
        return counted

    def owed(self, round: int, position: int) -> int:
        """How much further the plan's steps have led than the count, up to the next round."""
        due = int(self.plan.reached + 1e-6)  # Without a margin, a sum of thirds could fall short.
        return max(min(due - round * self.period, self.period) - position, 0)

    def resume(self) -> None:
        """Start the clock again. Time that a round takes is no part of a step."""
        self._resumed = time.perf_counter()

    def pace(self) -> float:
        """The seconds that a round's full number of steps would take. 0 means unknown or off."""
        if self._steps:
            latest = self._seconds / self._steps
            earlier = self.step_seconds or latest
            self.step_seconds = _MEMORY * earlier + (1 - _MEMORY) * latest
            self._seconds, self._steps = 0.0, 0
        return self.step_seconds * self.period if self.enabled else 0.0

    def follow(self, name: str, paces: Mapping[str, float]) -> None:
        """Set the next round's steps by the paces that the islands gave in this one."""
        if name in paces:
            self._stride = min(paces[name] / min(paces.values()), self.period)
