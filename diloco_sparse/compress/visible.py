"""`Visible`, the default compressor. `rule.py` has its arithmetic and the reasons for it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from diloco_sparse import rule
from diloco_sparse.compress import version1
from diloco_sparse.compress.base import Encoder, Encoding, InnerLoop, Reader, Request
from diloco_sparse.compress.chunks import Chunk, Param, kernels_for
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.sampling import Sample
from diloco_sparse.compress.settings import MANTISSA_BITS, PrecisionAware, require_number
from diloco_sparse.compress.surplus import Terms
from diloco_sparse.kernels import dither
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.reference import GROUP, MAX_VALUE, Pending, Selection
from diloco_sparse.rule import StepSize
from diloco_sparse.wire.payload import Block

_IDLE_STEP, _MIN_STEP = 2.0**-20, 2.0**-100
"""The step size of a tensor that is zero and has not been seen to move, and the least of any."""
_AIM, _CALM = 0.9, 2 / 3
"""The share of `max_bytes` that a change of step sizes aims at, and below which they may fall."""
_BURST = 0.2
"""The bytes for each weight that halving a step size sends at once, at most."""


@dataclass(frozen=True)
class Visible(PrecisionAware):
    """Dithered quantization with error feedback: send `floor(surplus / step + dither) * step`.

    Each tensor's step size is a multiple of its typical movement in a round, and is large enough
    for the forward pass to see. A larger step size sends fewer bytes and more noise.

    Attributes:
        precision: The format that the forward pass reads: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
        max_bytes: The most that an island sends in a round, to all its peers together. Steps are
            made larger as far as that takes.
        step_scale: A factor on the step sizes.
    """

    _: KW_ONLY
    max_bytes: int | None = None
    step_scale: float = 1.0
    relayed_from: ClassVar[float] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("step_scale", self.step_scale, 0.001, 1000)
        object.__setattr__(self, "step_scale", float(self.step_scale))
        if self.max_bytes is not None:
            require_number("max_bytes", self.max_bytes, 1)
            object.__setattr__(self, "max_bytes", int(self.max_bytes))

    @property
    def byte_limit(self) -> int | None:
        return self.max_bytes

    @property
    def version_1(self) -> Reader:
        return version1.VisibleReader()

    def encoder(self, params: Sequence[Param], loop: InnerLoop) -> Encoder:
        return _VisibleEncoder(self.step_scale, loop)

    def key_limit(self, chunk: Chunk) -> int:
        return chunk.groups * GROUP

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        return len(block.floats) == 1

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        positions = dither.to_positions(block.keys, _phases(chunk, slot), chunk.lead)
        values = block.levels.astype(np.float32) * block.floats[0]
        if self.key_limit(chunk) > chunk.size:  # Some keys stand for weights outside the chunk.
            inside = (positions >= 0) & (positions < chunk.size)
            positions, values = positions[inside], values[inside]
        return Delta(chunk.to_device(positions), chunk.to_device(values))

    def count(self, chunk: Chunk, block: Block) -> int:
        return len(block.keys)


_Steps = dict[Chunk, float]


class _Held(NamedTuple):
    """A tensor's step size before `step_scale`, and those that a budget holds for its chunks."""

    size: StepSize = StepSize()
    raised: tuple[float, ...] = ()


class _VisibleEncoder(Encoder):
    def __init__(self, scale: float, loop: InnerLoop) -> None:
        self._scale, self._loop = scale, loop
        self._held: dict[str, _Held] = {}

    @property
    def coarseness(self) -> float:
        raised = (
            max(each.raised) / each.size.held
            for each in self._held.values()
            if each.raised and each.size.held
        )
        return max(raised, default=self._scale)

    def encode(self, request: Request) -> Encoding:
        samples = {p: sample for p, sample in request.surplus.samples.items() if p.chunks}
        cosines = [sample.undoing for sample in samples.values()]
        undoing = rule.undoing(cosines, [param.anchor.numel() for param in samples])
        sizes = {p: self._step_size(request, p, each, undoing) for p, each in samples.items()}
        least = {
            c: self._scale * size.held or _IDLE_STEP for p, size in sizes.items() for c in p.chunks
        }
        if (limit := request.assignment.max_bytes) is None:
            used, blocks = least, _quantize(request, least)
        else:
            used = dict(least)
            for param in sizes:
                for chunk, step in zip(param.chunks, self._of(param).raised, strict=False):
                    used[chunk] = max(used[chunk], step)
            used, blocks = _refined(request, *_coarsened(request, used, limit), least, limit)
        held = {}
        for param, size in sizes.items():
            is_raised = any(used[chunk] > least[chunk] for chunk in param.chunks)
            held[param.name] = _Held(size, tuple(used[c] for c in param.chunks if is_raised))
        return Encoding(blocks, (held, used))

    def relay(self, request: Request, first: Encoding) -> Mapping[Chunk, Block]:
        # A step that is raised here is not held, as it depends on what the others sent.
        used = {chunk: first.choices[1][chunk] for chunk in request.chunks}
        limit = request.assignment.max_bytes
        return _quantize(request, used) if limit is None else _coarsened(request, used, limit)[1]

    def accept(self, encoding: Encoding) -> None:
        self._held |= encoding.choices[0]

    def reset(self, params: Iterable[Param]) -> None:
        for param in params:
            self._held.pop(param.name, None)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": tuple((n, (*size, raised)) for n, (size, raised) in self._held.items())}

    def check(self, saved: Mapping[str, Any]) -> None:
        _read_steps(saved, self._scale)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._held = _read_steps(saved, self._scale)

    def _of(self, param: Param) -> _Held:
        return self._held.get(param.name, _Held())

    def _step_size(
        self, request: Request, param: Param, sample: Sample, undoing: float
    ) -> StepSize:
        """An outer optimizer's gain multiplies the rounding noise, and training's own noise too."""
        shape, gain, loop = param.parameter.shape, request.gains[param.name], self._loop
        span = rule.span(shape, loop.sync_every) / gain ** (2 / 3)
        # What a round keeps of the local weights comes back as movement, with its rounding.
        span *= max(1 - loop.alpha, 0.1) ** 2
        if param.parameter in loop.muon:
            span /= 2  # The same noise costs Muon more loss than it costs Adam.
        if not sample.movement_rms + sample.anchor_rms <= MAX_VALUE:
            return self._of(param).size  # The kernel will refuse the update.
        movement = request.surplus.preparation.followed(
            param.name, sample.movement_rms, loop.sync_every
        )
        least = rule.least_step(shape, 2.0 ** -MANTISSA_BITS[param.chunks[0].precision])
        size = self._of(param).size.refined(sample.movement_rms, undoing)
        return size.after(movement, sample.anchor_rms / gain, span, least)


def _quantize(request: Request, steps: _Steps) -> dict[Chunk, Block]:
    slot, owned, coarser, _ = request.assignment

    def step_of(chunk: Chunk) -> np.float32:
        step = steps[chunk] * (coarser if chunk.index in owned else 1)
        return np.float32(min(max(step, _MIN_STEP), MAX_VALUE))

    def select(chunk: Chunk, terms: Terms) -> Pending[Selection | None]:
        phases, step = chunk.to_device(_phases(chunk, slot)), float(step_of(chunk))
        selection: Pending[Selection | None] = kernels_for(terms.anchor).quantize(
            terms.anchor, terms.local, terms.residual, phases, chunk.lead, step, terms.capacity
        )
        return selection

    def to_block(chunk: Chunk, selection: Selection) -> Block:
        positions, levels = selection.positions.numpy(), selection.values.numpy()
        if not len(positions):
            return Block()
        keys, levels = dither.to_keys(positions, levels, _phases(chunk, slot), chunk.lead)
        return Block(keys, levels, np.full(1, step_of(chunk)))

    return request.surplus.compress(list(steps), select, to_block)


def _phases(chunk: Chunk, slot: int) -> Ints:
    return dither.phases(chunk.groups, chunk.seed + chunk.start // GROUP, dither.shift(slot))


_Fitted = tuple[_Steps, dict[Chunk, Block]]


def _coarsened(request: Request, steps: _Steps, limit: int) -> _Fitted:
    """Raise all step sizes together until the update fits. That sets off no burst of sends."""
    bare = request.size_of({})
    while True:
        blocks = _quantize(request, steps)
        size = request.size_of(blocks)
        if size <= max(limit, bare) or min(steps.values()) >= MAX_VALUE:
            return steps, blocks
        factor = max((size - bare) / max(_AIM * (limit - bare), 1), 1 / _AIM)
        steps = {chunk: factor * step for chunk, step in steps.items()}


def _refined(
    request: Request, steps: _Steps, blocks: dict[Chunk, Block], least: _Steps, limit: int
) -> _Fitted:
    """Halve step sizes that a budget has raised, the coarsest first, as far as their bursts fit."""
    if steps == least or (size := request.size_of(blocks)) > _CALM * limit:
        return steps, blocks
    finer, spare = {}, _AIM * limit - size
    for chunk in sorted(steps, key=lambda chunk: least[chunk] / steps[chunk]):
        if steps[chunk] > least[chunk] and _BURST * chunk.size <= spare:
            finer[chunk] = max(steps[chunk] / 2, least[chunk])
            spare -= _BURST * chunk.size
    trial = blocks | _quantize(request, finer)
    return (steps | finer, trial) if request.size_of(trial) <= limit else (steps, blocks)


def _read_steps(saved: Mapping[str, Any], scale: float) -> dict[str, _Held]:
    held = {}
    for name, stored in saved["steps"]:
        if isinstance(stored, int):  # Up to version 2, the state has the step size's logarithm.
            held[name] = _Held(StepSize(2.0**stored / scale))
        elif stored is not None:
            step, path, rounds, raised = stored
            size = StepSize(float(step), float(path), int(rounds))
            held[name] = _Held(size, tuple(map(float, raised)))
    return held
