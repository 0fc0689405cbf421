"""`Visible`, the default compressor. `rule.py` has its arithmetic and the reasons for it.

A weight whose dither is near 0 or 1 needs only a small surplus to send a step. So such weights send
far more often than the rest, and with a predictable sign. The receiver knows the dither. Listing
the entries by dither, not by position, turns that knowledge into short gaps and runs of one sign.

Dither belongs to the whole tensor, so a chunk may begin `lead` weights into a group, and end
within one. A weight's *key* is its rank by the top byte of its dither and then by position, among
all weights of the groups that its chunk touches.
"""

from dataclasses import KW_ONLY, dataclass
from functools import cache, lru_cache
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from diloco_sparse import rule, shards
from diloco_sparse.compress import base
from diloco_sparse.compress.base import Assignment, Encoded, State
from diloco_sparse.compress.chunks import Chunk, Layout, seed_of
from diloco_sparse.compress.surplus import Surplus
from diloco_sparse.errors import require_number
from diloco_sparse.kernels import cpu, device
from diloco_sparse.kernels.device import Floats, Ints
from diloco_sparse.kernels.table import GROUP, MAX_VALUE, Deltas, Ragged, Row, Table
from diloco_sparse.rule import StepSize
from diloco_sparse.wire.payload import Block, Blocks

_Steps = NDArray[np.float64]
"""A step size for each chunk."""

_IDLE_STEP, _MIN_STEP = 2.0**-20, 2.0**-100
"""The step size of a tensor that is zero and has not been seen to move, and the least of any."""
_AIM, _CALM = 0.9, 2 / 3
"""The share of `max_bytes` that a change of step sizes aims at, and below which they may fall."""
_UNMOVED = *StepSize(), ()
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
        scale = require_number("step_scale", self.step_scale, 0.001, 1000)
        object.__setattr__(self, "step_scale", scale)
        if (limit := self.max_bytes) is not None:
            object.__setattr__(self, "max_bytes", int(require_number("max_bytes", limit, 1)))

    @property
    def byte_limit(self) -> int | None:
        return self.max_bytes

    @property
    def version_1(self) -> base.Reader:
        return _Version1()

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        """A tensor's state is its `StepSize`, and the steps that a budget holds for its chunks."""
        entries = [state.get(name, _UNMOVED) for name in surplus.layout.names]
        *sizes, raised = ([entry[i] for entry in entries] for i in range(len(_UNMOVED)))
        columns = (column.tolist() for column in _next(StepSize(*map(np.array, sizes)), surplus))
        following = dict(zip(surplus.layout.names, zip(*columns, raised, strict=True), strict=True))
        (least, steps), quantizer = self._steps(surplus, following), _Quantizer(surplus, assignment)
        if assignment.max_bytes is None:
            steps, blocks = least, quantizer.quantize(least)
        else:
            steps, blocks = quantizer.refine(*quantizer.fit(steps), least)
        following |= {name: (*entry[:-1], ()) for name, entry in following.items() if entry[-1]}
        for tensor in np.unique((tensors := surplus.layout.table.records["tensor"])[steps > least]):
            name = surplus.layout.names[tensor]
            following[name] = *following[name][:-1], tuple(steps[tensors == tensor].tolist())
        return blocks, following

    def relay(self, surplus: Surplus, assignment: Assignment, state: State) -> Blocks:
        """A step that is raised here is not held, as it depends on what the others sent."""
        return _Quantizer(surplus, assignment).fit(self._steps(surplus, state)[1])[1]

    def _steps(self, surplus: Surplus, state: State) -> tuple[_Steps, _Steps]:
        """The step sizes by the rule, and with those that a budget has raised."""
        entries = [state[name] for name in surplus.layout.names]
        tensors = surplus.layout.table.records["tensor"]
        least = np.array([self.step_scale * entry[0] or _IDLE_STEP for entry in entries])[tensors]
        steps = least.copy()
        for tensor, (_, _, _, raised) in enumerate(entries):
            if raised and len(chunks := np.flatnonzero(tensors == tensor)) == len(raised):
                steps[chunks] = np.maximum(least[chunks], raised)
        return least, steps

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

    def key_limits(self, layout: Layout) -> list[int]:
        return [-(-(row.lead + row.size) // GROUP) * GROUP for row in layout.table.rows]

    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        return np.array_equal(blocks.floats.sizes, blocks.filled)

    def decode(self, blocks: Blocks, layout: Layout, slot: int) -> Deltas:
        steps = np.zeros(len(layout.chunks), np.float32)
        steps[blocks.filled] = blocks.floats.flat
        return Deltas(blocks.keys, blocks.levels, steps, slot_shift(slot))


def _next(sizes: StepSize, surplus: Surplus) -> StepSize:
    """Each tensor's next step size. An outer optimizer's gain multiplies noise, so it is finer."""
    samples, layout, loop, gains = surplus.samples, surplus.layout, surplus.loop, surplus.gains
    is_sound = samples.movement_rms + samples.anchor_rms <= MAX_VALUE  # Or the update is refused.
    moved, weights = np.where(is_sound, [samples.movement_rms, samples.anchor_rms], 0)
    pairs = [_span_and_least(p.whole_shape, loop.sync_every, p.precision) for p in layout.params]
    span, least = np.array(pairs).reshape(-1, 2).T
    # What a round keeps of the local weights comes back as movement, with its rounding.
    span = span / gains ** (2 / 3) * max(1 - loop.alpha, 0.1) ** 2
    if loop.muon:  # The same noise costs Muon more loss than it costs Adam.
        span /= [1 + (param.parameter in loop.muon) for param in layout.params]
    sizes = sizes.refined(moved, rule.undoing(samples.undoing.tolist(), samples.sizes.tolist()))
    followed = surplus.preparation.followed(layout.names, moved, loop.sync_every)
    return sizes.after(followed, weights / gains, span, least)


@lru_cache(maxsize=4096)
def _span_and_least(shape: torch.Size, sync_every: int, precision: str) -> tuple[float, float]:
    spacing = 2.0 ** -base.MANTISSA_BITS[precision]
    return rule.span(shape, sync_every), rule.least_step(shape, spacing)


class _Quantizer:
    """Quantizes one surplus, with step sizes that a byte budget may change."""

    def __init__(self, surplus: Surplus, assignment: Assignment) -> None:
        self._surplus, self._size_of, self._assignment = surplus, surplus.size_of, assignment

    def quantize(self, steps: _Steps) -> Blocks:
        (slot, owned, coarser, _), surplus = self._assignment, self._surplus
        layout, numbers = surplus.layout, np.arange(len(steps))
        steps = steps * np.where(np.isin(numbers, list(owned)), coarser, 1)
        sent = steps.clip(_MIN_STEP, MAX_VALUE).astype(np.float32)
        exact = np.isin(numbers, list(surplus.wanted)) / sent.astype(np.float64)
        inverses, shift = device.put(exact.astype(np.float32), layout.device), slot_shift(slot)
        found = surplus.map(lambda *batch: layout.kernels.quantize(*batch, inverses, shift))
        joined = device.fetch([torch.cat(each) for each in zip(*found, strict=True)])
        counts, keys, levels = [each.numpy() for each in joined] or 3 * [Block().keys]
        floats = Ragged.sized(sent[counts > 0], counts > 0)
        return Blocks(Ragged.sized(keys, counts), Ragged.sized(levels, counts), floats)

    def fit(self, steps: _Steps) -> tuple[_Steps, Blocks]:
        """Raise all step sizes together until the update fits. That sets off no burst of sends."""
        if (limit := self._assignment.max_bytes) is None:
            return steps, self.quantize(steps)
        bare = self._size_of(Blocks.of([Block()] * len(steps)))
        while True:
            size = self._size_of(blocks := self.quantize(steps))
            if size <= max(limit, bare) or (steps >= MAX_VALUE).all():
                return steps, blocks
            steps = steps * max((size - bare) / max(_AIM * (limit - bare), 1), 1 / _AIM)

    def refine(self, steps: _Steps, blocks: Blocks, least: _Steps) -> tuple[_Steps, Blocks]:
        """Halve the steps that a budget has raised, the coarsest first, while their bursts fit."""
        limit = self._assignment.max_bytes or 0
        if (steps == least).all() or (size := self._size_of(blocks)) > _CALM * limit:
            return steps, blocks
        finer, spare, chunks = steps.copy(), _AIM * limit - size, self._surplus.layout.chunks
        for number in np.argsort(least / steps, kind="stable"):
            if steps[number] > least[number] and _BURST * chunks[number].size <= spare:
                finer[number] = max(steps[number] / 2, least[number])
                spare -= _BURST * chunks[number].size
        trial = self.quantize(finer)
        return (finer, trial) if self._size_of(trial) <= limit else (steps, blocks)


@cache
def slot_shift(slot: int) -> int:
    """Reversed bits shift the dither of slots 0, 1, 2, 3 by 0, 1/2, 1/4, 3/4 of a step.

    When islands move a weight alike, their thresholds interleave, and the mean is rounded to a
    fraction of the step.
    """
    return int(f"{slot:032b}"[::-1], 2)


class _Version1(base.Reader):
    """Reads the updates of format version 1, which stored buckets hold.

    A step is a power of two, raised to its weight's spacing, and halved up to four times by row and
    by column. The numbers of halvings are entries after the weights'.
    """

    def key_limits(self, layout: Layout) -> list[int]:
        return [chunk.size + self._scales(chunk) for chunk in layout.chunks]

    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        halvings = (b.levels[b.keys >= c.size] for c, b in zip(layout.chunks, blocks, strict=True))
        is_plain = not len(blocks.floats.flat)
        return is_plain and all(np.isin(each, (1, 2, 3, 4)).all() for each in halvings)

    def decode(self, blocks: Blocks, layout: Layout, slot: int) -> Deltas:
        pairs = zip(layout.chunks, blocks, strict=True)
        return Deltas.of(self._delta(chunk, block, slot, layout.rank) for chunk, block in pairs)

    def _delta(self, chunk: Chunk, block: Block, slot: int, rank: int) -> tuple[Ints, Floats]:
        param, count = chunk.param, np.searchsorted(block.keys, chunk.size)
        label = f"{param.name}@{rank}" if shards.is_sharded(param.parameter) else param.name
        whole = Row(0, 0, 0, 0, chunk.size // GROUP * GROUP, seed=seed_of(f"{label}:{chunk.begin}"))
        positions = block.keys[:count].copy()  # The keys of a last, short group are positions.
        grouped = np.array([0, np.searchsorted(positions, whole.size)])
        cpu.to_positions(Table([whole]).records, block.keys, grouped, slot_shift(slot), positions)

        halvings = np.zeros(self._scales(chunk), np.int32)
        halvings[block.keys[count:] - chunk.size] = block.levels[count:]
        levels = block.levels[:count].astype(np.float32)
        if len(halvings):
            rows, columns = np.divmod(positions, width := param.shape[-1])
            levels = np.ldexp(levels, -halvings[rows] - halvings[columns - width])

        weights = chunk.anchor[device.put(positions, chunk.anchor.device)].numpy(force=True)
        leading = (weights.view(np.int32) & 0x7F800000).view(np.float32)  # Only the exponent.
        spacing = 2.0 ** -base.MANTISSA_BITS["fp32" if self._is_small(chunk) else param.precision]
        return positions, levels * np.maximum(leading * spacing, 2.0**block.exponent)

    def _scales(self, chunk: Chunk) -> int:
        width = 0 if self._is_small(chunk) else chunk.param.shape[-1]
        return chunk.size // width + width if 64 <= width <= 60_000 else 0

    def _is_small(self, chunk: Chunk) -> bool:
        return len(chunk.param.shape) < 2 or chunk.param.size < 4096
