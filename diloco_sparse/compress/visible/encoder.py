"""The private state of `Visible`: each tensor's step size, its scales, and the rate control."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diloco_sparse.compress.base import Encoder, Encoding, Request, SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.sampling import Sample
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.rate_control import Exponents, RateController
from diloco_sparse.compress.visible.sensitivity import Scales
from diloco_sparse.kernels.arrays import Floats
from diloco_sparse.kernels.scales import MAX_HALVINGS
from diloco_sparse.wire.payload import MAX_EXPONENT, MIN_EXPONENT, Block
from diloco_sparse.wire.pytree import check_tensors

_IDLE_STEP = 2.0**-20
"""The least first step of a tensor that has not been seen to move."""


class _Choices(NamedTuple):
    wanted: dict[str, int]
    """The exponent that the rule asks for, by the tensor's name."""
    used: Exponents
    """The exponent that each chunk was given. It is larger where `max_bytes` called for that."""


class VisibleEncoder(Encoder):
    """Chooses a step size for each tensor, and quantizes the surplus with it."""

    def __init__(self, params: Sequence[Param], spacings: float, displacements: float) -> None:
        self._names = [param.name for param in params]
        self._spacings, self._displacements = spacings, displacements
        self._scales = Scales(params)
        self._exponents: dict[str, int] = {}
        """The exponent in each tensor's last accepted update."""
        self._overrides: dict[str, dict[int, int]] = {}
        """The larger exponents that rate control holds, by tensor and by the chunk's index."""

    def observe(self, params: Sequence[Param], turn: int, squares: SquaredGradients) -> None:
        self._scales.update(params, turn, squares, sent=self._exponents)

    def encode(self, request: Request) -> Encoding:
        by_name = {
            param.name: self._exponent(param.chunks[0], sample)
            for param, sample in request.surplus.samples.items()
            if param.chunks
        }
        wanted = {chunk: by_name[chunk.name] for chunk in request.chunks}
        if request.assignment.max_bytes is None:
            return Encoding(self._quantize(request, wanted), _Choices(by_name, wanted))
        held = {
            chunk: max(exponent, self._overrides.get(chunk.name, {}).get(chunk.index, exponent))
            for chunk, exponent in wanted.items()
        }
        control = self._rate_controller(request, held, wanted)
        control.refine(request.turn)
        control.coarsen()
        return Encoding(control.blocks, _Choices(by_name, control.exponents))

    def relay(self, request: Request, first: Encoding) -> Mapping[Chunk, Block]:
        exponents = {chunk: first.choices.used[chunk] for chunk in request.chunks}
        if request.assignment.max_bytes is None:
            return self._quantize(request, exponents)
        # These steps are not held for the next round, as they depend on what the others sent.
        control = self._rate_controller(request, dict(exponents), exponents)
        control.coarsen()
        return control.blocks

    def accept(self, encoding: Encoding) -> None:
        wanted, used = encoding.choices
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

    def _exponent(self, chunk: Chunk, sample: Sample) -> int:
        """The base-2 logarithm of the step size for the tensor that `chunk` belongs to."""
        size, movement = _rms(sample.anchor), _rms(sample.movement)
        aim = max(self._spacings * quantizer.spacing(chunk) * size, self._displacements * movement)
        if quantizer.is_small(chunk.shape):
            aim = movement
        held = self._exponents.get(chunk.name)
        if not (0 < movement < math.inf and 0 < aim < math.inf):
            if held is not None:
                return held
            aim = aim if _IDLE_STEP < aim < math.inf else _IDLE_STEP
        # A new step moves every threshold and sets off a burst of sends, so a near one is held.
        if held is not None and abs(math.log2(aim) - held) <= 1:
            return held
        return min(max(round(math.log2(aim)), MIN_EXPONENT), MAX_EXPONENT)

    def _rate_controller(
        self, request: Request, exponents: Exponents, wanted: Exponents
    ) -> RateController:
        quantize, limit = partial(self._quantize, request), request.assignment.max_bytes
        assert limit is not None
        blocks = quantize(exponents)
        return RateController(exponents, blocks, wanted, limit, quantize, request.size_of)

    def _quantize(self, request: Request, exponents: Exponents) -> dict[Chunk, Block]:
        slot, owned, shift, _ = request.assignment

        def options(chunk: Chunk) -> quantizer.Options:
            exponent = exponents[chunk] + (shift if chunk.index in owned else 0)
            return quantizer.Options(min(exponent, MAX_EXPONENT), self._scales.of(chunk), slot)

        chosen = {chunk: options(chunk) for chunk in exponents}
        return request.surplus.compress(
            list(chosen),
            lambda chunk, terms: quantizer.quantize(chunk, terms, chosen[chunk]),
            lambda chunk, selection: quantizer.to_block(chunk, selection, chosen[chunk]),
        )


def _read_exponents(saved: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, dict[int, int]]]:
    exponents = {name: exponent for name, exponent in saved["steps"] if exponent is not None}
    return exponents, {name: dict(pairs) for name, pairs in saved.get("budgeted", ())}


def _rms(values: Floats) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))
