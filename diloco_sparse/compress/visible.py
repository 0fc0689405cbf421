"""`Visible`, the default compressor. `rule.py` has its arithmetic and the reasons for it.

A weight whose dither is near 0 or 1 needs only a small surplus to send a step. So such weights send
far more often than the rest, and with a predictable sign. The receiver knows the dither. Listing
the entries by dither, not by position, turns that knowledge into short gaps and runs of one sign.

Dither belongs to the whole tensor, so a chunk may begin `lead` weights into a group, and end
within one. A weight's *key* is its rank by the top byte of its dither and then by position, among
all weights of the groups that its chunk touches.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import ClassVar

import numpy as np
from numpy import int32, uint32

from diloco_sparse import rule
from diloco_sparse.compress import base
from diloco_sparse.compress.base import Assignment, Blocks, Deltas, Encoded, State
from diloco_sparse.compress.chunks import Chunk, Param, kernels_for, seed_of
from diloco_sparse.compress.surplus import Delta, Surplus
from diloco_sparse.errors import require_number
from diloco_sparse.kernels.device import Ints, kernel, parallel_map, put
from diloco_sparse.kernels.reference import GROUP, MAX_VALUE, STRIDE, Selected, Selection, Terms
from diloco_sparse.rule import StepSize
from diloco_sparse.wire.payload import Block

_Steps = dict[Chunk, float]

_INVERSE_STRIDE = pow(STRIDE, -1, GROUP)
_IDLE_STEP, _MIN_STEP = 2.0**-20, 2.0**-100
"""The step size of a tensor that is zero and has not been seen to move, and the least of any."""
_AIM, _CALM = 0.9, 2 / 3
"""The share of `max_bytes` that a change of step sizes aims at, and below which they may fall."""
_BURST = 0.2
"""The bytes for each weight that halving a step size sends at once, at most."""


@dataclass(frozen=True)
class Visible(base.PrecisionAware):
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
    def version_1(self) -> base.Reader:
        return _Version1()

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        """A tensor's state is its `StepSize`, and the steps that a budget holds for its chunks."""
        samples = {param: sample for param, sample in surplus.samples.items() if param.chunks}
        cosines = [sample.undoing for sample in samples.values()]
        undoing = rule.undoing(cosines, [param.anchor.numel() for param in samples])
        sizes, least, steps = {}, _Steps(), _Steps()
        for param in samples:
            *size, raised = state.get(param.name, (*StepSize(), ()))
            sizes[param] = _next_step_size(StepSize(*size), surplus, param, undoing)
            least |= dict.fromkeys(param.chunks, self.step_scale * sizes[param].held or _IDLE_STEP)
            steps |= {c: max(least[c], step) for c, step in zip(param.chunks, raised, strict=False)}
        quantizer = _Quantizer(surplus, assignment)
        if assignment.max_bytes is None:
            steps, blocks = least, quantizer.quantize(least)
        else:
            steps, blocks = quantizer.refine(*quantizer.fit(least | steps), least)
        following: dict[str, object] = {}
        for param, step_size in sizes.items():
            is_raised = any(steps[chunk] > least[chunk] for chunk in param.chunks)
            following[param.name] = *step_size, tuple(steps[c] for c in param.chunks if is_raised)
        return blocks, following

    def relay(self, surplus: Surplus, assignment: Assignment, state: State) -> Blocks:
        """A step that is raised here is not held, as it depends on what the others sent."""
        steps = _Steps()
        for param in (param for param in surplus.params if param.chunks):
            held, *_, raised = state[param.name]
            own = raised or [self.step_scale * held or _IDLE_STEP] * len(param.chunks)
            steps |= zip(param.chunks, own, strict=True)
        return _Quantizer(surplus, assignment).fit({c: steps[c] for c in surplus.chunks})[1]

    def read_state(self, stored: State) -> State:
        state: dict[str, object] = {}
        for name, entry in stored.items():
            if isinstance(entry, int):  # Up to version 2, the state has the step size's logarithm.
                state[name] = *StepSize(2.0**entry / self.step_scale), ()
            elif entry is not None:
                held, path, rounds, raised = entry
                state[name] = float(held), float(path), int(rounds), tuple(map(float, raised))
        return state

    def coarseness(self, state: State) -> float:
        ratios = (max(raised) / held for held, *_, raised in state.values() if raised and held)
        return max(ratios, default=self.step_scale)

    def key_limits(self, chunks: Iterable[Chunk]) -> list[int]:
        return [chunk.groups * GROUP for chunk in chunks]

    def accepts(self, blocks: Blocks) -> bool:
        return all(len(block.floats) == 1 for block in blocks.values())

    def decode(self, blocks: Blocks, slot: int) -> Deltas:
        def delta_of(chunk: Chunk) -> Delta:
            keys, levels, (step,), _ = blocks[chunk]
            positions = to_positions(keys, _phases(chunk, slot), chunk.lead)
            if chunk.groups * GROUP > chunk.size:  # Some keys stand for weights outside the chunk.
                inside = (positions >= 0) & (positions < chunk.size)
                positions, levels = positions[inside], levels[inside]
            return Delta(positions, levels.astype(np.float32) * step)

        return dict(zip(blocks, parallel_map(delta_of, list(blocks)), strict=True))


def _next_step_size(size: StepSize, surplus: Surplus, param: Param, undoing: float) -> StepSize:
    """An outer optimizer's gain multiplies the rounding noise, and training's own noise too."""
    shape, gain, loop = param.parameter.shape, surplus.gains[param.name], surplus.loop
    sample, span = surplus.samples[param], rule.span(shape, loop.sync_every) / gain ** (2 / 3)
    # What a round keeps of the local weights comes back as movement, with its rounding.
    span *= max(1 - loop.alpha, 0.1) ** 2
    if param.parameter in loop.muon:
        span /= 2  # The same noise costs Muon more loss than it costs Adam.
    if not sample.movement_rms + sample.anchor_rms <= MAX_VALUE:
        return size  # The kernel will refuse the update.
    movement = surplus.preparation.followed(param.name, sample.movement_rms, loop.sync_every)
    least = rule.least_step(shape, 2.0 ** -base.MANTISSA_BITS[param.chunks[0].precision])
    size = size.refined(sample.movement_rms, undoing)
    return size.after(movement, sample.anchor_rms / gain, span, least)


class _Quantizer:
    """Quantizes one surplus, with step sizes that a byte budget may change."""

    def __init__(self, surplus: Surplus, assignment: Assignment) -> None:
        self._surplus, self._size_of, self._assignment = surplus, surplus.size_of, assignment

    def quantize(self, steps: _Steps) -> Blocks:
        slot, owned, coarser, _ = self._assignment

        def step_of(chunk: Chunk) -> np.float32:
            step = steps[chunk] * (coarser if chunk.index in owned else 1)
            return np.float32(min(max(step, _MIN_STEP), MAX_VALUE))

        def select(chunk: Chunk, terms: Terms) -> Selected:
            phases, step = put(_phases(chunk, slot), terms.anchor.device), float(step_of(chunk))
            selected: Selected = kernels_for(terms.anchor).quantize(terms, phases, chunk.lead, step)
            return selected

        def to_block(chunk: Chunk, selection: Selection) -> Block:
            positions, levels = selection.positions.numpy(), selection.values.numpy()
            if not len(positions):
                return Block()
            keys, levels = to_keys(positions, levels, _phases(chunk, slot), chunk.lead)
            return Block(keys, levels, np.full(1, step_of(chunk)))

        return self._surplus.select(select, to_block, list(steps))

    def fit(self, steps: _Steps) -> tuple[_Steps, Blocks]:
        """Raise all step sizes together until the update fits. That sets off no burst of sends."""
        if (limit := self._assignment.max_bytes) is None:
            return steps, self.quantize(steps)
        bare = self._size_of({})
        while True:
            size = self._size_of(blocks := self.quantize(steps))
            if size <= max(limit, bare) or min(steps.values()) >= MAX_VALUE:
                return steps, blocks
            factor = max((size - bare) / max(_AIM * (limit - bare), 1), 1 / _AIM)
            steps = {chunk: factor * step for chunk, step in steps.items()}

    def refine(self, steps: _Steps, blocks: Blocks, least: _Steps) -> tuple[_Steps, Blocks]:
        """Halve the steps that a budget has raised, the coarsest first, while their bursts fit."""
        limit = self._assignment.max_bytes or 0
        if steps == least or (size := self._size_of(blocks)) > _CALM * limit:
            return steps, blocks
        finer, spare = {}, _AIM * limit - size
        for chunk in sorted(steps, key=lambda chunk: least[chunk] / steps[chunk]):
            if steps[chunk] > least[chunk] and _BURST * chunk.size <= spare:
                finer[chunk] = max(steps[chunk] / 2, least[chunk])
                spare -= _BURST * chunk.size
        trial = {**blocks, **self.quantize(finer)}
        return (steps | finer, trial) if self._size_of(trial) <= limit else (steps, blocks)


def _phases(chunk: Chunk, slot: int) -> Ints:
    return group_phases(chunk.groups, chunk.seed + chunk.start // GROUP, slot_shift(slot))


@cache
def slot_shift(slot: int) -> int:
    """Reversed bits shift the dither of slots 0, 1, 2, 3 by 0, 1/2, 1/4, 3/4 of a step.

    When islands move a weight alike, their thresholds interleave, and the mean is rounded to a
    fraction of the step.
    """
    return int(f"{slot:032b}"[::-1], 2)


@kernel
def group_phases(groups: int, seed: int, shift: int) -> Ints:
    """The dither of each group's first weight, in 2^-32: MurmurHash3's finaliser, plus `shift`."""
    hashes = np.empty(groups, int32)
    for group in range(groups):
        x = uint32(seed + group)
        x = uint32((x ^ x >> 16) * 0x85EBCA6B)
        x = uint32((x ^ x >> 13) * 0xC2B2AE35)
        hashes[group] = (x ^ x >> 16) + shift
    return hashes


@kernel
def to_keys(positions: Ints, levels: Ints, phases: Ints, lead: int) -> tuple[Ints, Ints]:
    """Counting-sort entries from rising positions into rising keys."""
    bands = np.empty(len(positions), np.uint8)
    cursors = np.zeros(GROUP + 1, int32)
    for entry in range(len(positions)):
        place = uint32(positions[entry] + lead)
        bands[entry] = (phases[place // GROUP] >> 24) + place * STRIDE
        cursors[bands[entry] + 1] += 1
    for band in range(GROUP):
        cursors[band + 1] += cursors[band]
    keys, ordered = np.empty_like(positions), np.empty_like(levels)
    for entry in range(len(positions)):
        band = bands[entry]
        at = uint32(cursors[band])
        keys[at] = band * len(phases) + uint32(positions[entry] + lead) // GROUP
        ordered[at] = levels[entry]
        cursors[band] += 1
    return keys, ordered


@kernel
def to_positions(keys: Ints, phases: Ints, lead: int) -> Ints:
    """The position that each key stands for. A damaged key's may lie outside the chunk."""
    positions = np.empty_like(keys)
    for entry, key in enumerate(keys):
        band, group = divmod(uint32(key), uint32(len(phases)))
        lane = (band - (phases[group] >> 24)) * _INVERSE_STRIDE % GROUP
        positions[entry] = group * GROUP + lane - lead
    return positions


class _Version1(base.Reader):
    """Reads the updates of format version 1, which stored buckets hold.

    A step is a power of two, raised to its weight's spacing, and halved up to four times by row and
    by column. The numbers of halvings are entries after the weights'.
    """

    def key_limits(self, chunks: Iterable[Chunk]) -> list[int]:
        return [chunk.size + self._scales(chunk) for chunk in chunks]

    def accepts(self, blocks: Blocks) -> bool:
        halvings = (block.levels[block.keys >= chunk.size] for chunk, block in blocks.items())
        is_plain = not any(len(block.floats) for block in blocks.values())
        return is_plain and all(np.isin(each, (1, 2, 3, 4)).all() for each in halvings)

    def decode(self, blocks: Blocks, slot: int) -> Deltas:
        return {chunk: self._delta(chunk, block, slot) for chunk, block in blocks.items()}

    def _delta(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        count, groups = np.searchsorted(block.keys, chunk.size), chunk.size // GROUP
        phases = group_phases(groups, seed_of(chunk.label), slot_shift(slot))
        positions = block.keys[:count].copy()
        grouped = positions < groups * GROUP  # The keys of a last, short group are positions.
        positions[grouped] = to_positions(positions[grouped], phases, 0)

        halvings = np.zeros(self._scales(chunk), np.int32)
        halvings[block.keys[count:] - chunk.size] = block.levels[count:]
        levels = block.levels[:count].astype(np.float32)
        if len(halvings):
            rows, columns = np.divmod(positions, width := chunk.shape[-1])
            levels = np.ldexp(levels, -halvings[rows] - halvings[columns - width])

        weights = chunk.anchor[put(positions, chunk.anchor.device)].numpy(force=True)
        leading = (weights.view(np.int32) & 0x7F800000).view(np.float32)  # Only the exponent.
        spacing = 2.0 ** -base.MANTISSA_BITS["fp32" if self._is_small(chunk) else chunk.precision]
        return Delta(positions, levels * np.maximum(leading * spacing, 2.0**block.exponent))

    def _scales(self, chunk: Chunk) -> int:
        is_scaled = not self._is_small(chunk) and 64 <= chunk.shape[-1] <= 60_000
        return chunk.size // chunk.shape[-1] + chunk.shape[-1] if is_scaled else 0

    def _is_small(self, chunk: Chunk) -> bool:
        return len(chunk.shape) < 2 or chunk.shape.numel() < 4096
