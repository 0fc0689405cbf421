"""The encoder of `Visible(adaptive=True)`, which spends its bytes where training needs them.

It differs from `VisibleEncoder` in four ways. Only the sender knows of them, so blocks are decoded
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

from diloco_sparse.compress.base import Encoding, Request, SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.sampling import runs_of
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.encoder import Sizes, VisibleEncoder
from diloco_sparse.compress.visible.rate_control import Exponents
from diloco_sparse.kernels import device

_FIRST_SHARE, _FIRST_ROUNDS, _GROWTH = 3 / 16, 20, 0.35
"""The share of `displacements` in a run's first rounds, and the power by which it then grows."""
_SENSITIVITY, _MAX_FACTOR = 0.25, 4.0
"""A step size falls with this power of its noise's cost in loss, and by at most this factor."""
_HYSTERESIS, _LEAST_FEEDBACK = 1.5, 0.5
"""How many RMS movements a weight must come back, and the least factor on the residual for that."""


class AdaptiveEncoder(VisibleEncoder):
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

    def encode(self, request: Request) -> Encoding:
        """Shrink the residual where the step size has fallen.

        The residual is rounding noise with a mean of zero, and training has made up for it since.
        Sent in a burst, it would cost a bit for each weight and be a new error.
        """
        encoding = super().encode(request)
        used: Exponents = encoding.choices.used
        return encoding._replace(shrinkage={c: self._shrinkage(c, used[c]) for c in used})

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
        share = min(_FIRST_SHARE * max(turn / _FIRST_ROUNDS, 1) ** _GROWTH, 1)
        aims = {p: self.aim(p, each, share * self.displacements) for p, each in sizes.items()}
        # Noise of one RMS movement adds this to the loss, for each weight and up to a constant.
        costs = {p: (self._gradients.get(p.name, 0) * sizes[p].movement) ** 2 for p in sizes}
        logs = {param: math.log(cost) for param, cost in costs.items() if 0 < cost < math.inf}
        typical = fmean(logs.values(), [param.anchor.numel() for param in logs]) if logs else 0.0
        for param, log in logs.items():
            factor = math.exp(_SENSITIVITY * (typical - log))
            aims[param] *= min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR)
        return aims

    def feedback(self, chunk: Chunk, exponent: int, movement: float) -> float:
        """Leaving out a little of the residual gives hysteresis, and new movement has no lag."""
        if quantizer.is_small(chunk.shape):
            return 1.0
        hysteresis = _HYSTERESIS * movement / 2.0**exponent
        return self._shrinkage(chunk, exponent) * max(_LEAST_FEEDBACK, 1 - hysteresis)

    def _shrinkage(self, chunk: Chunk, exponent: int) -> float:
        held = self.held(chunk)
        if held is None or quantizer.is_small(chunk.shape):
            return 1.0
        return 2.0 ** min(exponent - held, 0)
