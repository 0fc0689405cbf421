"""The surplus: an island's update, plus the residual that error feedback kept.

It is what a compressor chooses from. It is never stored whole: kernels compute it as they go.
The update is `anchor - local`, once a `Preparation` has been applied to the local weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.chunks import Chunk, Param, is_plain, kernels_for, sweep
from diloco_sparse.compress.delta import WeightedDeltas, add
from diloco_sparse.compress.feedback import ErrorFeedback
from diloco_sparse.compress.preparation import Preparation
from diloco_sparse.compress.sampling import Sample, sample
from diloco_sparse.kernels import device
from diloco_sparse.kernels.device import parallel_map
from diloco_sparse.kernels.reference import Pending, Selection
from diloco_sparse.wire.payload import Block

_SPARE_CAPACITY = 1024


class NonFinite(Exception):
    """A tensor holds NaN, infinity or an absurd value. The message is the tensor's name."""


class Terms(NamedTuple):
    """The terms of one chunk's surplus, as flat FP32 tensors on one device."""

    anchor: Tensor
    local: Tensor
    residual: Tensor
    """Empty if there is none."""
    decay: float
    capacity: int
    """How many selected entries a GPU kernel should make room for."""

    def surplus(self) -> Tensor:
        """A new tensor that holds `(anchor - local) + decay * residual`."""
        if not len(self.residual):
            return self.anchor - self.local
        surplus = self.residual.clone()
        kernels_for(surplus).carry(self.anchor, self.local, surplus, self.decay)
        return surplus


@dataclass(frozen=True)
class Surplus:
    """The surplus of one fragment on one rank."""

    params: Sequence[Param]
    weights: Mapping[str, Tensor]
    """The local weights by name."""
    preparation: Preparation
    feedback: ErrorFeedback
    counts: dict[Chunk, int]
    """How many entries each chunk had when it was last selected from, in this or a past round."""
    absorbed: Callable[[Chunk], WeightedDeltas] = lambda _: []
    """What other islands have handed over for a chunk, in a relayed round."""
    _peaks: dict[Chunk, int] = field(default_factory=dict)

    @cached_property
    def samples(self) -> dict[Param, Sample]:
        return sample(self.params, self.weights, self.feedback.residuals)

    def compress(
        self,
        chunks: Sequence[Chunk],
        select: Callable[[Chunk, Terms], Pending[Selection | None]],
        to_block: Callable[[Chunk, Selection], Block],
    ) -> dict[Chunk, Block]:
        """Run `select` on each chunk where its weights are, and then `to_block` on the host."""
        blocks: dict[Chunk, Block] = {}

        def start(chunk: Chunk) -> Pending[Selection | None]:
            chunk = chunk.near(self.weights[chunk.name])
            return select(chunk, self._terms(chunk))

        def finish(started: tuple[Chunk, Pending[Selection | None]]) -> None:
            chunk, pending = started
            if (selection := pending()) is None:
                raise NonFinite(chunk.name)
            self.counts[chunk] = selection.values.numel() + selection.missed
            if not selection.missed:
                self._peaks[chunk] = _peak(selection)
                blocks[chunk] = to_block(chunk, selection)

        # A second sweep takes the chunks whose selection outgrew its capacity on a GPU.
        while left := [chunk for chunk in chunks if chunk not in blocks]:
            pending = sweep(start, left, self.weights.values())
            parallel_map(finish, list(zip(left, pending, strict=True)))
        return {chunk: blocks[chunk] for chunk in chunks}

    def peak_movements(self) -> list[float]:
        """How far the island moved the weight with the largest selected entry of each chunk."""
        movements, ends = [], []
        for chunk in (chunk for param in self.params for chunk in param.chunks):
            peak, weights = self._peaks.get(chunk, 0), self.weights[chunk.name]
            if is_plain(weights) and chunk.anchor.is_cpu:
                local = weights.numpy().item(chunk.span.start + peak)
                movements.append(chunk.anchor.numpy().item(peak) - local)
            else:
                ends += [chunk.anchor[peak], weights.reshape(-1)[chunk.span.start + peak]]
        ends = device.fetch(ends)
        pairs = zip(ends[::2], ends[1::2], strict=True)
        return movements + [anchor.to(local.dtype).item() - local.item() for anchor, local in pairs]

    def _terms(self, chunk: Chunk) -> Terms:
        local = self.preparation.apply(chunk, chunk.read(self.weights[chunk.name]))
        residual = self.feedback.read(chunk)
        residual = local[:0] if residual is None else device.upload(residual, local.device)
        decay = self.feedback.decay
        if absorbed := self.absorbed(chunk):  # Like the movement, this enters whole.
            kept = residual * decay if len(residual) else torch.zeros_like(local)
            residual, decay = add(kept, absorbed), 1.0
        expected = self.counts.get(chunk, chunk.size // 64)
        capacity = min(2 * expected + _SPARE_CAPACITY, chunk.size)
        return Terms(chunk.anchor, local, residual, decay, capacity)


def _peak(selection: Selection) -> int:
    """The position of the largest entry, or any position if there is none."""
    if not len(values := selection.values.numpy()):
        return 0
    entry = max(values.argmax(), values.argmin(), key=lambda entry: abs(values.item(entry)))
    positions = selection.positions.numpy()
    return int(positions[entry] if len(positions) else entry)
