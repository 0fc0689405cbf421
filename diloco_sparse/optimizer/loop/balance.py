"""Lets an island take fewer inner steps in a round, because it is slow or has planned fewer.

Its step simply counts as more than one. So rounds and overlap fall due at the same counts on
every island, and a schedule that follows the count stays aligned between them.
"""

import time
from collections.abc import Mapping

from diloco_sparse.optimizer.loop.step_plan import StepPlan

_MEMORY = 0.5
"""The weight of earlier rounds in the estimate of a step's time."""


class Balance:
    """Times an island's inner steps, and says how many of `sync_every` each stands for."""

    def __init__(self, enabled: bool, period: int, delay: int) -> None:
        self._enabled, self._period, self._delay = enabled, period, delay
        self.plan = StepPlan()
        self._stride = 1.0
        """How many steps of the fastest island take as long as one of this island's."""
        self._carry = 0.0
        """The fraction of a step that has been taken, and not yet counted."""
        self._resumed: float | None = None
        self._seconds, self._steps, self._step_seconds = 0.0, 0, 0.0

    @property
    def share(self) -> float:
        """The share of the full number of steps that the island takes."""
        return self.plan.share / self._stride

    @property
    def steps(self) -> float:
        """How many inner steps the island takes in a round."""
        return self._period / (self._stride * self.plan.stride)

    @property
    def spare_seconds(self) -> float:
        """How much earlier its plan brings the island to a round than all of the steps would."""
        return self._step_seconds * self._period * (1 - 1 / self.plan.stride)

    def count(self, steps: int, round: int, position: int) -> int:
        """What inner steps count for, if they follow `position` counted steps after `round`."""
        if self._resumed is not None:
            self._seconds += time.perf_counter() - self._resumed
            self._steps += steps
        if not self._enabled:
            self.plan.take(steps, round * self._period + position)
            return steps and max(self.owed(round, position), steps)
        self._carry += steps * self._stride
        counted = int(self._carry)
        if self._delay and position < self._period - self._delay:
            counted = min(counted, self._period - 1 - position)  # Leave a step to overlap with.
        self._carry = min(self._carry - counted, self._stride)
        return counted

    def owed(self, round: int, position: int) -> int:
        """How much further the plan's steps have led than the count, up to the next round."""
        return max(min(self.plan.target - round * self._period, self._period) - position, 0)

    def resume(self) -> None:
        """Start the clock again. Time that a round takes is no part of a step."""
        self._resumed = time.perf_counter()

    def pace(self) -> float:
        """The seconds that a round's full number of steps would take. 0 means unknown or off."""
        if self._steps:
            latest = self._seconds / self._steps
            earlier = self._step_seconds or latest
            self._step_seconds = _MEMORY * earlier + (1 - _MEMORY) * latest
            self._seconds, self._steps = 0.0, 0
        return self._step_seconds * self._period if self._enabled else 0.0

    def follow(self, name: str, paces: Mapping[str, float]) -> None:
        """Set the next round's steps by the paces that the islands gave in this one."""
        if name in paces:
            self._stride = min(paces[name] / min(paces.values()), self._period)
