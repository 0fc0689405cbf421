"""The numbers by which `Visible` chooses its step sizes, under the adaptive and the fixed rule.

Only the sender knows them, so all blocks are decoded alike. benchmarks/simulation measures what
each is worth.
"""

from typing import NamedTuple

_FINEST, _COARSEST = 4.5, 10.0
"""The range of the adaptive rule's `displacements`."""
_LONG_ROUND, _POWER = 32, 0.6
"""In rounds of fewer inner steps than this, `displacements` grows with this power."""
_HYSTERESIS = 0.2
"""The adaptive rule's hysteresis, as a share of its `displacements`."""
_RAMP = 10
"""The rounds over which hysteresis sets in, for each displacement beyond the finest."""


class Policy(NamedTuple):
    """With only `spacings` and `displacements`, this is the fixed rule."""

    spacings: float
    """The least step size, in spacings of a tensor's typical weight."""
    displacements: float
    """The least step size, in RMS movements of a round."""
    hysteresis: float = 0.0
    """A weight that was just sent must come back this many RMS movements to be sent again."""
    hold: float = 1.0
    """A step size is kept until its aim is more than this many octaves away."""
    shrinks: bool = False
    """Whether the residual shrinks with a falling step size.

    The residual is mostly rounding noise, which the inner steps have already corrected. Sent in a
    burst it would be a new error, and cost a bit for each weight: too much for a budget.
    """
    ramp: int = 0
    """The hysteresis rises from zero over this many rounds.

    It delays a weight that moves steadily. In short rounds that lag is a round or two, which would
    be much of a short run's progress.
    """

    def hysteresis_at(self, turn: int) -> float:
        return self.hysteresis * (turn / self.ramp if turn < self.ramp else 1)

    def under_muon(self) -> "Policy":
        """The policy for a matrix that Muon trains, where the same noise costs more loss."""
        return self._replace(displacements=self.displacements / 2, hysteresis=self.hysteresis / 2)


def adaptive(spacings: float, sync_every: int, scale: float) -> Policy:
    """The default policy, for rounds of `sync_every` inner steps.

    The loss that noise adds grows with the step size itself. Weights move less in a short round, so
    there a step may span more movements.
    """
    unscaled = min(_FINEST * max(_LONG_ROUND / sync_every, 1) ** _POWER, _COARSEST)
    displacements, ramp = scale * unscaled, int(_RAMP * (unscaled - _FINEST))
    hysteresis = _HYSTERESIS * displacements
    return Policy(scale * spacings, displacements, hysteresis, hold=0.7, shrinks=True, ramp=ramp)
