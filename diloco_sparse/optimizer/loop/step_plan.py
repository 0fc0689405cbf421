"""Spreads an island's planned steps over the run, so that its data counts until the end.

The run is as long as the plan that needs the most rounds. An island with a shorter plan lets each
step count as more than one, and sits out the rounds that a single step leaps over. Positions are
in counted steps from the start of the run: round `r` is due at `r * period`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from diloco_sparse.errors import FormatError

MAX_STEPS = 2**40


class Outlook(NamedTuple):
    """What an island tells the others of its plan."""

    steps: int
    """The inner steps that it has still to take after the round."""
    period: int
    """The most that it takes in one round."""
    batch_size: int

    @property
    def is_valid(self) -> bool:
        return self.steps >= 0 and min(self.period, self.batch_size) > 0 and max(self) <= MAX_STEPS


class StepPlan(msgspec.Struct, array_like=True):
    """An island's plan, and what it knows of the others'. It has no effect without steps `left`."""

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

    @property
    def target(self) -> int:
        """The count that is due. Without a margin, a sum of thirds could fall short of a round."""
        return int(self.reached + 1e-6)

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

    def save(self) -> tuple[Any, ...]:
        return tuple(msgspec.to_builtins(self))

    @classmethod
    def load(cls, saved: Any) -> "StepPlan":
        try:
            return msgspec.convert(saved, cls)
        except msgspec.ValidationError as error:
            raise FormatError(f"the state's plan of steps is malformed: {error}") from None
