"""The numbers by which `Visible` chooses its step sizes, under the adaptive and the fixed rule.

Only the sender knows them, so all blocks are decoded alike. benchmarks/simulation measures what
each is worth.
"""

from typing import NamedTuple

_FINEST, _COARSEST = 4.5, 10.0
"""The range of the adaptive rule's `displacements`."""
_LONG_ROUND, _POWER = 32, 0.6
"""In rounds of fewer inner steps than this, `displacements` grows with this power."""
_AT_FIRST, _GROWTH = 5.0, 0.1
"""The most `displacements` in the first round, and what each round adds to that limit."""
_HYSTERESIS = 0.2


class Policy(NamedTuple):
    """With only `spacings` and `displacements`, this is the fixed rule."""

    spacings: float
    """The least step size, in spacings of a tensor's typical weight."""
    displacements: float
    """The least step size, in RMS movements of a round."""
    hysteresis: float = 0.0
    """A weight that was just sent must come back this share of `displacements` to be sent again."""
    hold: float = 1.0
    """A step size is kept until its aim is more than this many octaves away."""

    def scaled(self, factor: float) -> "Policy":
        """The policy whose step sizes are `factor` times as large."""
        return self._replace(
            spacings=factor * self.spacings, displacements=factor * self.displacements
        )

    def under_muon(self) -> "Policy":
        """The policy for a matrix that Muon trains, where the same noise costs more loss."""
        return self._replace(displacements=self.displacements / 2)

    def for_adapter(self) -> "Policy":
        """The policy for a matrix of a LoRA adapter.

        A full matrix has many idle directions, in which most noise falls. An adapter has none.
        """
        return self.scaled(1 / 4)


def adaptive(spacings: float, sync_every: int, turn: int) -> Policy:
    """The default policy in round `turn`, if rounds have `sync_every` inner steps.

    The loss that noise adds grows with the step size itself. Weights move less in a short round, so
    there a step may span more movements. It grows to that slowly, because a coarse step lags, and
    the lag would be much of a short run's progress.
    """
    in_time = min(_FINEST * max(_LONG_ROUND / sync_every, 1) ** _POWER, _COARSEST)
    return Policy(spacings, min(in_time, _AT_FIRST + _GROWTH * turn), _HYSTERESIS, hold=0.7)
