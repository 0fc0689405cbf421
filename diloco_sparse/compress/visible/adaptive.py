"""The adaptive rule, which spends its bytes where training needs them.

It differs from the fixed rule in four ways. Only the sender knows of them, so blocks are decoded
alike. benchmarks/simulation measures what each is worth.

- A run starts with fine steps, and they grow as it proves to be long.
- Tensors with large gradients get finer steps than those with small ones.
- A weight that was just sent must come back some way before it is sent again.
- When a step size falls, the residual shrinks with it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from diloco_sparse.compress.base import SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.sampling import runs_of
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.encoder import Sizes, VisibleEncoder
from diloco_sparse.kernels import device

FIRST_DISPLACEMENTS = 4.5
"""The step size in a run's first rounds, in RMS movements of a round."""
_FIRST_ROUNDS, _GROWTH_POWER, _MOST_GROWTH = 40, 0.75, 3.5
"""After these rounds the step size grows with this power of the round, up to this factor."""
_SENSITIVITY, _MAX_FACTOR = 0.5, 4.0
"""A step size falls with this power of its effect on the loss, and by at most this factor."""
_HYSTERESIS = 0.2
"""The share of `displacements` that a weight must come back."""


class AdaptiveEncoder(VisibleEncoder):
    """The encoder of `Visible()`. Its `displacements` is that of the first rounds."""

    hold = 0.7

    def __init__(self, params: Sequence[Param], spacings: float, displacements: float) -> None:
        super().__init__(params, spacings, displacements)
        self._gradients: dict[str, float] = {}
        """The typical size of each matrix's gradient, by name."""

    def observe(self, params: Sequence[Param], turn: int, squares: SquaredGradients) -> None:
        super().observe(params, turn, squares)
        sampled = {}
        for param in params:
            self._gradients.pop(param.name, None)
            if quantizer.is_small(param.anchor.shape):
                continue
            if (squared := squares(param.parameter)) is not None:
                sampled[param.name] = runs_of(squared).float().sqrt().mean()
        sizes = device.fetch(list(sampled.values()))
        self._gradients |= dict(zip(sampled, map(float, sizes), strict=True))

    def reset(self, params: Iterable[Param]) -> None:
        super().reset(params := list(params))
        for param in params:
            self._gradients.pop(param.name, None)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        # A key of its own could not be loaded from older torch.distributed.checkpoint folders.
        steps = ((name, exponent, self._gradients.get(name)) for name, exponent in state["steps"])
        return state | {"steps": tuple(steps)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self._gradients = {name: more[0] for name, _, *more in saved["steps"] if more and more[0]}

    def aims(self, sizes: Mapping[Param, Sizes], turn: int) -> dict[Param, float]:
        displacements, factors = self._displacements(turn), self._factors(sizes)
        return {
            p: self.aim(p, each, displacements * factors.get(p, 1)) for p, each in sizes.items()
        }

    def hysteresis(self, param: Param, sizes: Sizes, turn: int) -> float:
        if quantizer.is_small(param.anchor.shape):
            return 0.0
        return _HYSTERESIS * self._displacements(turn) * sizes.movement

    def shrinkage(self, chunk: Chunk, exponent: int) -> float:
        """The residual shrinks with the step size.

        It is rounding noise with a mean of zero, and training has made up for it since. Sent in a
        burst, it would be a new error, and cost a bit for each weight: more than a budget allows.
        """
        if quantizer.is_small(chunk.shape):
            return 1.0
        return 2.0 ** min(exponent - self.last_exponent(chunk, default=exponent), 0)

    def _factors(self, sizes: Mapping[Param, Sizes]) -> dict[Param, float]:
        """Factors on `displacements`, which are below 1 where a movement changes the loss most."""
        effects = {p: each.movement * self._gradients.get(p.name, 0) for p, each in sizes.items()}
        logs = {p: math.log(effect) for p, effect in effects.items() if 0 < effect < math.inf}
        typical = fmean(logs.values(), [param.anchor.numel() for param in logs]) if logs else 0.0
        factors = {param: math.exp(_SENSITIVITY * (typical - log)) for param, log in logs.items()}
        return {p: min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR) for p, factor in factors.items()}

    def _displacements(self, turn: int) -> float:
        growth = max(turn / _FIRST_ROUNDS, 1) ** _GROWTH_POWER
        return self.displacements * min(growth, _MOST_GROWTH)
