"""Turns an island's movement into its update, under the library's own outer step.

The update is never stored. It is computed for one chunk at a time, whenever a pass needs it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from diloco_sparse import rule
from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.kernels import device
from diloco_sparse.wire.payload import Block


@dataclass(frozen=True)
class Preparation:
    """What `rule.py` does to one round's movement. By default that is nothing."""

    rates: Mapping[str, float] = field(default_factory=dict)
    """The inner learning rate by the tensor's name, where it is known."""
    stretches: Mapping[str, float] = field(default_factory=dict)
    """The stretch by the tensor's name, if the own outer step applies to it."""
    decays: Mapping[str, float] = field(default_factory=dict)
    """The share of each tensor that weight decay has taken in the round."""
    row_weights: Tensor = field(default_factory=lambda: torch.empty(0, device="cpu"))
    """A factor for each of the fragment's rows."""
    step_fraction: float = 1.0
    """The share of a round's steps that the island took. Its update stands for all of them."""
    statistics: tuple[Block, ...] = ()
    """What the island tells the others beside its update."""
    _mixers: dict[Chunk, Tensor] = field(default_factory=dict, init=False)

    def save(self) -> tuple[Any, ...]:
        """This preparation as tensors and plain values."""
        blocks = tuple(tuple(map(torch.from_numpy, block[:3])) for block in self.statistics)
        by_name = map(dict, (self.rates, self.stretches, self.decays))
        return *by_name, self.row_weights, self.step_fraction, blocks

    @classmethod
    def load(cls, saved: Any) -> Self:
        rates, stretches, decays, row_weights, fraction, blocks = saved
        statistics = tuple(Block(*(part.numpy(force=True) for part in each)) for each in blocks)
        return cls(
            dict(rates),
            dict(stretches),
            dict(decays),
            row_weights.cpu(),
            float(fraction),
            statistics,
        )

    def followed(self, name: str, movement: float, sync_every: int) -> float:
        """The movement by which a tensor's step size is chosen, given its RMS movement."""
        longest = rule.longest_movement(self.rates.get(name, math.inf), sync_every)
        return math.sqrt(self.stretches.get(name, 1.0)) * min(
            movement / self.step_fraction, longest
        )

    def apply(self, chunk: Chunk, local: Tensor) -> Tensor:
        """The weights that lie as far from the anchor as the update does, given the local ones."""
        if chunk.name not in self.stretches:
            return (
                local
                if self.step_fraction == 1
                else chunk.anchor.lerp(local, 1 / self.step_fraction)
            )
        decay = self.decays.get(chunk.name, 0.0)
        with torch.autocast(local.device.type, enabled=False):
            matrix = chunk.as_rows(torch.sub(local, chunk.anchor, alpha=1 - decay))
            learned = rule.as_blocks(matrix)
            if chunk not in self._mixers:
                weights = device.upload(self.row_weights[chunk.rows], local.device)
                mixers = rule.mixers(learned, self.stretches[chunk.name], weights)
                self._mixers[chunk] = mixers / self.step_fraction
            mixed = (self._mixers[chunk].to(local.device) @ learned).flatten(0, 1)[: len(matrix)]
        return chunk.from_rows(mixed).add_(chunk.anchor, alpha=1 - decay / self.step_fraction)
