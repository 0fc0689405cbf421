"""The surplus, from which a compressor chooses, and the error feedback that keeps the rest.

    surplus = update + residual
    residual = surplus - sent

The surplus is never stored whole: kernels compute it as they go.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from diloco_sparse import rule
from diloco_sparse.compress.chunks import Chunk, Param, Sample, kernels_for, sample, sweep
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Pending, Selected, Selection, Terms, selection_to_host
from diloco_sparse.wire.payload import Block

T = TypeVar("T")

_SPARE_CAPACITY = 1024


class NonFinite(Exception):
    """A tensor holds NaN, infinity or an absurd value. The message is the tensor's name."""


class Delta(NamedTuple):
    """The FP32 values that an island sent for a chunk. They approximate `anchor - local`."""

    positions: device.Ints | None
    """Distinct positions, in any order. None means every weight of the chunk."""
    values: device.Floats


WeightedDeltas = Sequence[tuple[Delta, float]]


def add(total: Tensor, deltas: WeightedDeltas, sign: int = 1) -> Tensor:
    """Add each delta times its weight to `total`, in place and in order."""
    for delta, weight in deltas:
        positions = None if delta.positions is None else device.put(delta.positions, total.device)
        values = device.put(delta.values, total.device)
        kernels_for(total).accumulate(total, positions, values, sign * weight)
    return total


class Transfer(NamedTuple):
    """What one round moves into and out of a chunk's residual, beside the island's own movement."""

    absorbed: WeightedDeltas
    """What other islands handed to this one to pass on, in a relayed round."""
    sent: WeightedDeltas


@dataclass(frozen=True)
class Preparation:
    """What `rule.py` does to one round's movement. By default that is nothing.

    The update is never stored. It is computed for a chunk whenever a pass needs it.
    """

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
        by_name = dict(rates), dict(stretches), dict(decays)
        return cls(*by_name, row_weights.cpu(), float(fraction), statistics)

    def followed(self, name: str, movement: float, sync_every: int) -> float:
        """The movement by which a tensor's step size is chosen, given its RMS movement."""
        longest = rule.longest_movement(self.rates.get(name, math.inf), sync_every)
        stretch = self.stretches.get(name, 1.0)
        return math.sqrt(stretch) * min(movement / self.step_fraction, longest)

    def apply(self, chunk: Chunk, local: Tensor) -> Tensor:
        """The weights that lie as far from the anchor as the update does, given the local ones."""
        if chunk.name not in self.stretches:
            is_whole = self.step_fraction == 1
            return local if is_whole else chunk.anchor.lerp(local, 1 / self.step_fraction)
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


class ErrorFeedback:
    """The residuals of one rank's parameters. No other object writes to them.

    `decay` multiplies the residual in each round. If it is None, no residual is kept.
    """

    def __init__(
        self, params: Sequence[Param], decay: float | None, zeros: Callable[[torch.Size], Tensor]
    ) -> None:
        self.decay = 1.0 if decay is None else decay
        kept = [] if decay is None else params
        self.residuals = {param.name: zeros(param.anchor.shape) for param in kept}
        self.views = {c: self.residuals[p.name].view(-1)[c.span] for p in kept for c in p.chunks}
        self._squares: dict[Chunk, Pending[float]] = {}
        self.last_transfers: dict[Chunk, Transfer] = {}
        """Those of the last accepted update, which can still be undone."""

    def norm(self, chunks: Iterable[Chunk] | None = None) -> float:
        """The L2 norm of what is held back for these chunks, or for all."""
        chunks = self._squares if chunks is None else chunks
        return math.sqrt(sum(self._squares[chunk]() for chunk in chunks if chunk in self._squares))

    @contextmanager
    def accepting(self, chunk: Chunk, terms: Terms, transfer: Transfer) -> Iterator[Terms]:
        """Set a chunk's residual to `surplus - sent`, in place.

        The caller's kernel must `carry` the terms that this yields, which it can do in one pass
        with the outer step. The anchor must not have moved yet.
        """
        surplus = device.upload(self.views[chunk], terms.local.device)
        yield terms._replace(residual=surplus, decay=self.decay)
        residual = add(add(surplus, transfer.absorbed), transfer.sent, -1)
        device.write_back(self.views[chunk], residual)
        self._squares[chunk] = kernels_for(residual).sum_of_squares(residual)
        self.last_transfers[chunk] = transfer

    def undo(self) -> None:
        """Take back the last update, because the history that took it has been abandoned."""
        for chunk, (absorbed, sent) in self.last_transfers.items():
            add(add(self.views[chunk], absorbed, -1), sent)
        self.load({})

    def load(self, residuals: Mapping[str, Tensor]) -> None:
        """Replace the residuals that have these names."""
        for name in residuals.keys() & self.residuals.keys():
            self.residuals[name].copy_(residuals[name])
        views, self.last_transfers = self.views, {}
        squares = sweep(lambda c: kernels_for(views[c]).sum_of_squares(views[c]), list(views))
        self._squares = dict(zip(views, squares, strict=True))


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

    params: Sequence[Param]
    chunks: Sequence[Chunk]
    """The chunks to compress: all of the fragment's, or those that the island relays."""
    weights: Mapping[str, Tensor]
    """The local weights by name."""
    preparation: Preparation
    feedback: ErrorFeedback
    loop: InnerLoop
    gains: Mapping[str, float]
    """By how much the outer optimizer multiplies an update of each tensor, over all rounds."""
    size_of: Callable[[Mapping[Chunk, Block]], int]
    """Gives the size in bytes of an update with these blocks."""
    counts: dict[Chunk, int]
    """How many entries each chunk had when it was last selected from, in this or a past round."""
    absorbed: Mapping[Chunk, WeightedDeltas] = field(default_factory=dict)
    """What other islands have handed over, in a relayed round."""
    _peaks: dict[Chunk, int] = field(default_factory=dict)

    @cached_property
    def samples(self) -> dict[Param, Sample]:
        return sample(self.params, self.weights, self.feedback.residuals)

    def values(self) -> dict[Chunk, device.Floats]:
        """The whole surplus, on the host. `select` spares a GPU that copy."""

        def everything(_: Chunk, terms: Terms) -> Selected:
            surplus = terms.surplus()
            return selection_to_host(surplus, surplus[:0], surplus)

        return self.select(everything, lambda _, selection: selection.values.numpy())

    def select(
        self,
        kernel: Callable[[Chunk, Terms], Selected],
        convert: Callable[[Chunk, Selection], T],
        chunks: Sequence[Chunk] | None = None,
    ) -> dict[Chunk, T]:
        """Run `kernel` on each chunk where its weights are, and then `convert` on the host."""
        chunks, results = self.chunks if chunks is None else chunks, dict[Chunk, T]()

        def start(chunk: Chunk) -> Selected:
            chunk = chunk.near(self.weights[chunk.name])
            return kernel(chunk, self._terms(chunk))

        def finish(started: tuple[Chunk, Selected]) -> None:
            chunk, pending = started
            if (selection := pending()) is None:
                raise NonFinite(chunk.name)
            self.counts[chunk] = selection.values.numel() + selection.missed
            if not selection.missed:
                self._peaks[chunk] = _peak(selection)
                results[chunk] = convert(chunk, selection)

        # A second sweep takes the chunks whose selection outgrew its capacity on a GPU.
        while left := [chunk for chunk in chunks if chunk not in results]:
            pending = sweep(start, left, self.weights.values())
            device.parallel_map(finish, list(zip(left, pending, strict=True)))
        return {chunk: results[chunk] for chunk in chunks}

    def peak_movements(self) -> list[float]:
        """How far the island moved the weight with the largest selected entry of each chunk."""
        ends = []
        for chunk in self.chunks:
            peak, weights = self._peaks.get(chunk, 0), self.weights[chunk.name].reshape(-1)
            ends += [chunk.anchor[peak], weights[chunk.span.start + peak]]
        ends = device.fetch(ends)
        pairs = zip(ends[::2], ends[1::2], strict=True)
        return [anchor.to(local.dtype).item() - local.item() for anchor, local in pairs]

    def _terms(self, chunk: Chunk) -> Terms:
        local = self.preparation.apply(chunk, chunk.read(self.weights[chunk.name]))
        residual = self.feedback.views.get(chunk)
        residual = local[:0] if residual is None else device.upload(residual, local.device)
        decay = self.feedback.decay
        if absorbed := self.absorbed.get(chunk):  # Like the movement, this enters whole.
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
