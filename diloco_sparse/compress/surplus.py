"""The surplus, from which a compressor chooses, and the error feedback that keeps the rest.

    surplus = update + residual
    residual = surplus - sent

The host keeps the surplus in a spare buffer, which a commit makes the residual. A GPU has less room
and more speed, so it computes the surplus a batch at a time, and again for the commit.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from diloco_sparse import rule
from diloco_sparse.compress.chunks import Chunk, Layout
from diloco_sparse.kernels import device, reference
from diloco_sparse.kernels.table import MAX_VALUE, PRODUCTS, Shaping, Table, Tensors, Terms
from diloco_sparse.wire.payload import Block, Blocks

T = TypeVar("T")

_SAMPLED_FROM = 2**19


class NonFinite(Exception):
    """A tensor holds NaN, infinity or an absurd value. The message is the tensor's name."""


class Samples(NamedTuple):
    """Estimates for each parameter of a layout. Its movement is `anchor - local`."""

    sizes: NDArray[np.int64]
    anchor_rms: NDArray[np.float64]
    movement_rms: NDArray[np.float64]
    mean_product: NDArray[np.float64]
    """The mean of the anchor times the movement."""
    undoing: NDArray[np.float64]
    """The cosine between the movement and the residual."""
    folds: NDArray[np.float64]
    """Some sums over the whole fragment's movement."""

    @classmethod
    def of(cls, layout: Layout, weights: Tensors, residual: Tensor | None) -> Self:
        table, kernels = layout.samples, layout.kernels if layout.reaches(weights) else reference
        sums = device.fetch([kernels.sample(table, layout.anchor, weights, residual)])[0].numpy()
        rows = table.records
        aa, mm, am, rr, rm = sums[:, :PRODUCTS].T / (rows["height"] * rows["width"])
        with np.errstate(all="ignore"):  # What is not finite is refused later.
            undoing, folds = rm / np.where(rr * mm, np.sqrt(rr * mm), 1), sums[:, PRODUCTS:].sum(0)
        return cls(rows["size"], np.sqrt(aa), np.sqrt(mm), am, undoing, folds)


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

    def save(self) -> tuple[Any, ...]:
        """This preparation as tensors and plain values."""
        blocks = tuple(tuple(map(torch.from_numpy, block[:3])) for block in self.statistics)
        by_name = map(dict, (self.rates, self.stretches, self.decays))
        return *by_name, self.row_weights, self.step_fraction, blocks

    @classmethod
    def load(cls, saved: Any, layout: Layout) -> Self:
        rates, stretches, decays, row_weights, fraction, blocks = saved
        if stretches and len(row_weights) != layout.table.records["height"].sum():
            raise ValueError("the weights of the rows do not fit the model")
        statistics = tuple(Block(*(part.numpy(force=True) for part in each)) for each in blocks)
        by_name = dict(rates), dict(stretches), dict(decays)
        return cls(*by_name, row_weights.cpu(), float(fraction), statistics)

    def followed(self, names: Sequence[str], moved: Any, sync_every: int) -> Any:
        """The movements by which these tensors' step sizes are chosen, given their RMS ones."""
        rates = np.array([self.rates.get(name, math.inf) for name in names])
        capped = np.minimum(moved / self.step_fraction, rule.longest_movement(rates, sync_every))
        return np.sqrt([self.stretches.get(name, 1.0) for name in names]) * capped


class Residual:
    """What one rank holds back of a fragment. No other object writes to it.

    `decay` multiplies it in each round. If that is None, nothing is kept.
    """

    def __init__(self, layout: Layout, decay: float | None, zeros: Callable[[int], Tensor]) -> None:
        self.layout, self.decay, self.norm = layout, 1.0 if decay is None else decay, 0.0
        self.flat = None if decay is None else zeros(layout.length)
        self.spare = zeros(layout.length) if decay is not None and layout.anchor.is_cpu else None
        self.settled: tuple[Terms, float] | None = None
        """The transfer that has made the spare the next residual, and that one's norm."""
        self.last: Terms = ()
        """The transfer of the last accepted update, which can still be undone."""

    def settle(self, surplus: "Surplus", transfer: Terms) -> None:
        """Do all of `accept` that changes nothing yet, which can then run behind training."""
        if self.spare is not None and (self.settled is None or self.settled[0] != transfer):
            try:
                self.settled = transfer, self._add(self.spare, transfer, surplus.whole)
            finally:  # Even if it was cut short, the spare no longer holds the surplus.
                surplus.kept.clear()

    def accept(self, surplus: "Surplus", transfer: Terms) -> None:
        """Become the surplus plus a round's transfer. The anchor must not have moved yet."""
        if (flat := self.flat) is None:
            return
        self.settle(surplus, transfer)
        if self.settled is not None:
            self.flat, self.spare, self.norm = self.spare, flat, self.settled[1]
        else:
            self.norm = self._add(flat, transfer, lambda b: surplus.compute(b, flat[b.span]))
        # Copies keep nothing staged.
        self.settled, self.last = None, [(replace(deltas), weight) for deltas, weight in transfer]

    def undo(self) -> None:
        """Take back the last update, because the history that took it has been abandoned."""
        self.changed([(self.layout.stage(deltas), -weight) for deltas, weight in self.last])

    def changed(self, transfer: Terms = ()) -> None:
        """Learn that the residual was written to, and add a transfer to it."""
        self.settled, self.last = None, ()
        if self.flat is not None:
            self.norm = self._add(self.flat, transfer, lambda _: None)

    def _add(self, flat: Tensor, transfer: Terms, first: Callable[[Table], object]) -> float:
        def work(batch: Table) -> Any:
            first(batch)
            self.layout.kernels.add(batch, part := flat[batch.span], transfer)
            # Only reports need the norm, so that of a large batch is estimated.
            runs = part.unfold(0, 256, 16411) if batch.size >= _SAMPLED_FROM else part
            return torch.linalg.vector_norm(runs) * math.sqrt(batch.size / runs.numel())

        return math.hypot(*map(float, device.fetch(self.layout.sweep(work, in_place=True))))


class InnerLoop(NamedTuple):
    """How an island trains between rounds."""

    sync_every: int
    muon: frozenset[nn.Parameter] = frozenset()
    """The parameters that Muon trains."""
    alpha: float = 0.0
    """The share of the local weights that is kept after a round."""


@dataclass(frozen=True)
class Surplus:
    """The surplus of one fragment on one rank."""

    layout: Layout
    weights: Tensors
    """The local weights."""
    preparation: Preparation
    residual: Residual
    loop: InnerLoop
    gains: NDArray[np.float64]
    """By how much the outer optimizer multiplies an update of each tensor, over all rounds."""
    size_of: Callable[[Blocks], int]
    """Gives the size in bytes of an update with these blocks."""
    wanted: Collection[int]
    """The numbers of the chunks to compress: all, or those that the island relays."""
    absorbed: Terms = ()
    """What other islands have handed over, in a relayed round."""
    kept: set[Table] = field(default_factory=set)
    """The batches whose surplus lies in the residual's spare."""
    peaks: dict[Table, float] = field(default_factory=dict)
    """For each batch so far, the sum of the squares of its chunks' largest movements."""

    @cached_property
    def samples(self) -> Samples:
        return Samples.of(self.layout, self.weights, self.residual.flat)

    def blocks(self, choose: Callable[[Chunk, Tensor], Block]) -> Blocks:
        """Make each chunk's block of its surplus, which is flat FP32 on the state's device."""

        def choose_all(batch: Table, values: Tensor) -> list[Block]:
            parts = ((row.number, values[row.offset :][: row.size]) for row in batch.rows)
            chunks = self.layout.chunks
            return [choose(chunks[n], part) if n in self.wanted else Block() for n, part in parts]

        return Blocks.of(chain(*self.map(choose_all)))

    def map(self, function: Callable[[Table, Tensor], T]) -> list[T]:
        """Call a function with each batch of chunks and its surplus, which it must not change."""

        def work(batch: Table) -> T:
            values = self.whole(batch)
            if self.absorbed:
                self.layout.kernels.add(batch, extra := torch.zeros_like(values), self.absorbed)
                values = extra.add_(values)
                if not values.abs().max() <= MAX_VALUE:
                    raise NonFinite(self.layout.names[batch.rows[0].tensor])
            return function(batch, values)

        return self.layout.sweep(work)

    def whole(self, batch: Table) -> Tensor:
        """A batch's own surplus, which has been found finite."""
        spare = self.residual.spare
        values = self.layout.anchor.new_zeros(batch.size) if spare is None else spare[batch.span]
        if batch not in self.kept:
            self.residual.settled = None
            movements, largest = device.fetch([self.compute(batch, values)])[0].double().numpy().T
            for nth in np.flatnonzero(largest > MAX_VALUE):
                raise NonFinite(self.layout.names[batch.rows[nth].tensor])
            self.peaks[batch] = float(movements @ movements)
            if spare is not None:
                self.kept.add(batch)
        return values

    def compute(self, batch: Table, out: Tensor) -> Tensor:
        anchor, flat = self.layout.anchor[batch.span], self.residual.flat
        operands = anchor, None if flat is None else flat[batch.span], self._shaping
        return cast(Tensor, self.layout.kernels.surplus(batch, *operands, out))

    @cached_property
    def _shaping(self) -> Shaping:
        given, layout = self.preparation, self.layout
        stretches = [given.stretches.get(name, 0) for name in layout.names]
        decays = np.sign(stretches) * [given.decays.get(name, 0) for name in layout.names]
        pairs = np.stack([stretches, decays], 1).astype(np.float32)
        rows = given.row_weights.float().numpy() if given.stretches else np.ones(1, np.float32)
        table, factors = (device.put(a, layout.device) for a in (pairs, rows))
        return Shaping(self.weights, table, factors, 1 / given.step_fraction, self.residual.decay)
