"""The private state of `Visible`: each tensor's step size, its scales, and the rate control."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from diloco_sparse.compress.base import Encoder, Encoding, Request, SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.sampling import Sample
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.policy import Policy
from diloco_sparse.compress.visible.rate_control import Exponents, RateController, crossing_rate
from diloco_sparse.compress.visible.sensitivity import Scales
from diloco_sparse.kernels.scales import MAX_HALVINGS
from diloco_sparse.wire.payload import MAX_EXPONENT, MIN_EXPONENT, Block
from diloco_sparse.wire.pytree import check_tensors

_IDLE_STEP = 2.0**-20
"""The least first step of a tensor that has not been seen to move."""
_LEAST_FEEDBACK = 0.5
"""With this factor on the residual, the hysteresis is a whole step."""


class _Choices(NamedTuple):
    wanted: dict[str, int]
    """The exponent that the rule asks for, by the tensor's name."""
    used: Exponents
    """The exponent that each chunk was given. It is larger where `max_bytes` called for that."""
    hysteresis: dict[str, float]


class VisibleEncoder(Encoder):
    """Chooses a step size for each tensor, and quantizes the surplus with it."""

    def __init__(
        self, params: Sequence[Param], policy: Callable[[Param, int], Policy], shrinks: bool
    ) -> None:
        """`policy` gives a tensor's policy for a round.

        `shrinks` says whether the residual shrinks with a falling step size. The residual is mostly
        rounding noise, which the inner steps have already corrected. Sent in a burst it would be a
        new error, and cost a bit for each weight: too much for a budget.
        """
        self._names = [param.name for param in params]
        self._policy, self._shrinks = policy, shrinks
        self._scales = Scales(params)
        self._exponents: dict[str, int] = {}
        """The exponent in each tensor's last accepted update."""
        self._overrides: dict[str, dict[int, int]] = {}
        """The larger exponents that rate control holds, by tensor and by the chunk's index."""

    def observe(self, params: Sequence[Param], turn: int, squares: SquaredGradients) -> None:
        self._scales.update(params, turn, squares, sent=self._exponents)

    def encode(self, request: Request) -> Encoding:
        samples = {p: sample for p, sample in request.surplus.samples.items() if p.chunks}
        by_name, hysteresis = {}, {}
        for param, sample in samples.items():
            policy = self._policy(param, request.turn)
            aim, hysteresis[param.name] = _aim_and_hysteresis(param, sample, policy)
            by_name[param.name] = self._exponent(param, sample, aim, policy.hold)
        wanted = {chunk: by_name[chunk.name] for chunk in request.chunks}
        quantize = partial(self._quantize, request, hysteresis)
        if (limit := request.assignment.max_bytes) is None:
            used, blocks = wanted, quantize(wanted)
        else:
            held = {c: max(e, self._override(c, default=e)) for c, e in wanted.items()}
            control = RateController(held, quantize(held), wanted, limit, quantize, request.size_of)
            rates = {
                param.name: crossing_rate(sample.movement_rms, hysteresis[param.name])
                for param, sample in samples.items()
            }
            control.refine(request.turn, rates if self._shrinks else None)
            control.coarsen()
            used, blocks = control.exponents, control.blocks
        shrinkage = {chunk: self._shrinkage(chunk, exponent) for chunk, exponent in used.items()}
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

    def undo(self) -> None:
        if self._shrinks:  # The residual now holds real movement, which must not shrink.
            self._exponents, self._overrides = {}, {}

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

    def _exponent(self, param: Param, sample: Sample, aim: float, hold: float) -> int:
        """The base-2 logarithm of a tensor's step size."""
        held = self._exponents.get(param.name)
        if not (0 < sample.movement_rms < math.inf and 0 < aim < math.inf):
            if held is not None:
                return held
            aim = aim if _IDLE_STEP < aim < math.inf else _IDLE_STEP
        # A new step moves every threshold and sets off a burst of sends, so a near one is held.
        if held is not None and abs(math.log2(aim) - held) <= hold:
            return held
        return min(max(round(math.log2(aim)), MIN_EXPONENT), MAX_EXPONENT)

    def _override(self, chunk: Chunk, default: int) -> int:
        return self._overrides.get(chunk.name, {}).get(chunk.index, default)

    def _shrinkage(self, chunk: Chunk, exponent: int) -> float:
        """The share of a chunk's old residual that is kept, if it is sent with this exponent."""
        if not self._shrinks or quantizer.is_small(chunk.shape):
            return 1.0
        last = self._override(chunk, default=self._exponents.get(chunk.name, exponent))
        return 2.0 ** min(exponent - last, 0)

    def _feedback(self, chunk: Chunk, exponent: int, hysteresis: float) -> float:
        """The factor on the residual in the surplus that is quantized.

        Leaving out a little of the residual gives hysteresis. New movement counts in full.
        """
        factor = max(_LEAST_FEEDBACK, 1 - hysteresis / 2.0**exponent)
        return factor * self._shrinkage(chunk, exponent)

    def _quantize(
        self, request: Request, hysteresis: Mapping[str, float], exponents: Exponents
    ) -> dict[Chunk, Block]:
        slot, owned, shift, _ = request.assignment

        def options(chunk: Chunk) -> quantizer.Options:
            exponent = exponents[chunk] + (shift if chunk.index in owned else 0)
            return quantizer.Options(min(exponent, MAX_EXPONENT), self._scales.of(chunk), slot)

        chosen = {chunk: options(chunk) for chunk in exponents}
        return request.surplus.compress(
            list(chosen),
            lambda chunk, terms: quantizer.quantize(chunk, terms, chosen[chunk]),
            lambda chunk, selection: quantizer.to_block(chunk, selection, chosen[chunk]),
            {c: self._feedback(c, exponents[c], hysteresis[c.name]) for c in chosen},
        )


def _aim_and_hysteresis(param: Param, sample: Sample, policy: Policy) -> tuple[float, float]:
    """A tensor's ideal step size, and how far a weight must come back to be sent again.

    Hysteresis fades where the spacing sets the step size. There it would save few bytes, and would
    keep the weights from coming back after the outer momentum has carried them too far.
    """
    if quantizer.is_small(param.anchor.shape):
        return sample.movement_rms, 0.0
    visible = policy.spacings * quantizer.spacing(param.chunks[0]) * sample.anchor_rms
    by_movement = policy.displacements * sample.movement_rms
    aim = max(visible, by_movement)
    fade = by_movement / aim if 0 < aim < math.inf else 0.0
    return aim, fade * policy.hysteresis * by_movement if fade else 0.0


def _read_exponents(saved: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, dict[int, int]]]:
    exponents = {name: exponent for name, exponent in saved["steps"] if exponent is not None}
    return exponents, {name: dict(pairs) for name, pairs in saved.get("budgeted", ())}
