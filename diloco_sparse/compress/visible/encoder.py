"""The private state of `Visible`: each tensor's step size, its scales, and the rate control."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diloco_sparse.compress.base import Encoder, Encoding, Request, SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.rate_control import Exponents, RateController
from diloco_sparse.compress.visible.sensitivity import Scales
from diloco_sparse.kernels.arrays import Floats
from diloco_sparse.kernels.scales import MAX_HALVINGS
from diloco_sparse.wire.payload import MAX_EXPONENT, MIN_EXPONENT, Block
from diloco_sparse.wire.pytree import check_tensors

_IDLE_STEP = 2.0**-20
"""The least first step of a tensor that has not been seen to move."""
_LEAST_FEEDBACK = 0.5
"""With this factor on the residual, the hysteresis is a whole step."""


class Sizes(NamedTuple):
    """The RMS of a tensor's anchor, and of its movement in this round."""

    anchor: float
    movement: float


class _Choices(NamedTuple):
    wanted: dict[str, int]
    """The exponent that the rule asks for, by the tensor's name."""
    used: Exponents
    """The exponent that each chunk was given. It is larger where `max_bytes` called for that."""
    hysteresis: dict[str, float]


class VisibleEncoder(Encoder):
    """The fixed rule: chooses a step size for each tensor, and quantizes the surplus with it."""

    hold = 1.0
    """A step size is kept until its aim is more than this many octaves away."""

    def __init__(self, params: Sequence[Param], spacings: float, displacements: float) -> None:
        self._names = [param.name for param in params]
        self.spacings, self.displacements = spacings, displacements
        self._scales = Scales(params)
        self._exponents: dict[str, int] = {}
        """The exponent in each tensor's last accepted update."""
        self._overrides: dict[str, dict[int, int]] = {}
        """The larger exponents that rate control holds, by tensor and by the chunk's index."""

    def observe(self, params: Sequence[Param], turn: int, squares: SquaredGradients) -> None:
        self._scales.update(params, turn, squares, sent=self._exponents)

    def encode(self, request: Request) -> Encoding:
        sizes = {
            param: Sizes(_rms(sample.anchor), _rms(sample.movement))
            for param, sample in request.surplus.samples.items()
            if param.chunks
        }
        hysteresis = {p.name: self.hysteresis(p, each, request.turn) for p, each in sizes.items()}
        by_name = {
            param.name: self._exponent(param.name, aim, sizes[param].movement)
            for param, aim in self.aims(sizes, request.turn).items()
        }
        wanted = {chunk: by_name[chunk.name] for chunk in request.chunks}
        quantize = partial(self._quantize, request, hysteresis)
        if (limit := request.assignment.max_bytes) is None:
            used, blocks = wanted, quantize(wanted)
        else:
            held = {c: max(e, self._override(c, default=e)) for c, e in wanted.items()}
            control = RateController(held, quantize(held), wanted, limit, quantize, request.size_of)
            control.refine(request.turn)
            control.coarsen()
            used, blocks = control.exponents, control.blocks
        shrinkage = {chunk: self.shrinkage(chunk, exponent) for chunk, exponent in used.items()}
        return Encoding(blocks, _Choices(by_name, used, hysteresis), shrinkage)

    def relay(self, request: Request, first: Encoding) -> Mapping[Chunk, Block]:
        used = {chunk: first.choices.used[chunk] for chunk in request.chunks}
        quantize = partial(self._quantize, request, first.choices.hysteresis)
        if (limit := request.assignment.max_bytes) is None:
            return quantize(used)
        # These steps are not held for the next round, as they depend on what the others sent.
        control = RateController(dict(used), quantize(used), used, limit, quantize, request.size_of)
        control.coarsen()
        return control.blocks

    def accept(self, encoding: Encoding) -> None:
        wanted, used, _ = encoding.choices
        self._exponents |= wanted
        self._overrides |= {name: {} for name in wanted}
        for chunk, exponent in used.items():
            if exponent > wanted[chunk.name]:
                self._overrides[chunk.name][chunk.index] = exponent

    def reset(self, params: Iterable[Param]) -> None:
        for param in params:
            self._exponents.pop(param.name, None)
            self._overrides.pop(param.name, None)
            if param.name in self._scales.halvings:
                self._scales.halvings[param.name].zero_()

    def state_dict(self) -> dict[str, Any]:
        overrides = ((name, self._overrides.get(name)) for name in self._names)
        return {
            "steps": tuple((name, self._exponents.get(name)) for name in self._names),
            "budgeted": tuple((name, tuple(held.items())) for name, held in overrides if held),
            "marks": dict(self._scales.halvings),
        }

    def check(self, saved: Mapping[str, Any]) -> None:
        _read_exponents(saved)
        # Another compressor's state has no scales. They are then found again from the gradients.
        if marks := saved.get("marks"):
            own = self._scales.halvings
            check_tensors("marks", {name: marks[name] for name in own.keys() & marks.keys()}, own)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._exponents, self._overrides = _read_exponents(saved)
        if marks := saved.get("marks"):
            for name, halvings in self._scales.halvings.items():
                halvings.copy_(marks[name].clamp(0, MAX_HALVINGS))

    def aims(self, sizes: Mapping[Param, Sizes], turn: int) -> dict[Param, float]:
        """The ideal step size of each tensor in a fragment."""
        return {param: self.aim(param, each, self.displacements) for param, each in sizes.items()}

    def aim(self, param: Param, sizes: Sizes, displacements: float) -> float:
        if quantizer.is_small(param.anchor.shape):
            return sizes.movement
        visible = self.spacings * quantizer.spacing(param.chunks[0]) * sizes.anchor
        return max(visible, displacements * sizes.movement)

    def hysteresis(self, param: Param, sizes: Sizes, turn: int) -> float:
        """How far a weight that was just sent must come back before it is sent again."""
        return 0.0

    def shrinkage(self, chunk: Chunk, exponent: int) -> float:
        """The share of a chunk's old residual that is kept, if it is sent with this exponent."""
        return 1.0

    def last_exponent(self, chunk: Chunk, default: int) -> int:
        """The exponent that a chunk had in its last accepted update."""
        return self._override(chunk, self._exponents.get(chunk.name, default))

    def _override(self, chunk: Chunk, default: int) -> int:
        return self._overrides.get(chunk.name, {}).get(chunk.index, default)

    def _exponent(self, name: str, aim: float, movement: float) -> int:
        """The base-2 logarithm of a tensor's step size."""
        held = self._exponents.get(name)
        if not (0 < movement < math.inf and 0 < aim < math.inf):
            if held is not None:
                return held
            aim = aim if _IDLE_STEP < aim < math.inf else _IDLE_STEP
        # A new step moves every threshold and sets off a burst of sends, so a near one is held.
        if held is not None and abs(math.log2(aim) - held) <= self.hold:
            return held
        return min(max(round(math.log2(aim)), MIN_EXPONENT), MAX_EXPONENT)

    def _quantize(
        self, request: Request, hysteresis: Mapping[str, float], exponents: Exponents
    ) -> dict[Chunk, Block]:
        slot, owned, shift, _ = request.assignment

        def options(chunk: Chunk) -> quantizer.Options:
            exponent = exponents[chunk] + (shift if chunk.index in owned else 0)
            return quantizer.Options(min(exponent, MAX_EXPONENT), self._scales.of(chunk), slot)

        def feedback(chunk: Chunk) -> float:
            """Leaving out a little of the residual gives hysteresis. New movement has no lag."""
            exponent = exponents[chunk]
            factor = max(1 - hysteresis[chunk.name] / 2.0**exponent, _LEAST_FEEDBACK)
            return factor * self.shrinkage(chunk, exponent)

        chosen = {chunk: options(chunk) for chunk in exponents}
        return request.surplus.compress(
            list(chosen),
            lambda chunk, terms: quantizer.quantize(chunk, terms, chosen[chunk]),
            lambda chunk, selection: quantizer.to_block(chunk, selection, chosen[chunk]),
            {chunk: feedback(chunk) for chunk in chosen},
        )


def _read_exponents(saved: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, dict[int, int]]]:
    exponents = {name: exponent for name, exponent, *_ in saved["steps"] if exponent is not None}
    return exponents, {name: dict(pairs) for name, pairs in saved.get("budgeted", ())}


def _rms(values: Floats) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))
