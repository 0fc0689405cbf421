"""What islands tell each other beside their updates, for the library's own outer step.

An island sends the changes in the levels of its rows' second moments, and the signs of a sample of
its movement. They shape only the next round's updates, so the shared weights never depend on how
a device rounds them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diloco_sparse import rule
from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.compress.surplus import Preparation
from diloco_sparse.errors import MismatchError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.table import DROPPED_BITS, Row, Table, Tensors
from diloco_sparse.wire.payload import Block

SIGNS, _ROWS_PER_BLOCK = 512, 2**20
"""The size of the sample, over all ranks, and the most rows in one block of changes."""
_ROUNDING = 2.0**-18
"""A movement below this share of its weight may be the rounding of weight decay."""
LEAST_BYTES = SIGNS // 3
"""A bound on the bytes of the signs, which are sent whatever the budget."""


class Training(NamedTuple):
    """How an island came by a round's movement."""

    name: str
    weight: float
    step_fraction: float
    """The share of a round's steps that it took."""
    decays: Mapping[str, float]
    second_moment: Callable[[nn.Parameter], Tensor | None]
    muon: frozenset[nn.Parameter]


class Statistics:
    """What the last round's contributors told. All islands hold the same.

    `sizes` has those of all the fragment's whole tensors.
    """

    def __init__(self, layout: Layout, sizes: Sequence[int]) -> None:
        self._layout, chunks = layout, layout.table.records
        self._heights = np.bincount(chunks["tensor"], chunks["height"]).astype(np.int64)
        """How many rows each parameter has."""
        self.rows = int(self._heights.sum())
        self._starts = range(0, self.rows, _ROWS_PER_BLOCK)
        self.sizes = [SIGNS, *(min(self.rows - start, _ROWS_PER_BLOCK) for start in self._starts)]
        """The keys of each block lie below these."""
        starts, total = np.cumsum([0, *sizes]), sum(sizes)
        # One weight from each of `SIGNS` equal parts of the fragment, at offsets that form no grid.
        thousandths = [1000 * k + 618 * k % 1000 for k in range(SIGNS)]
        whole = np.array([total * each // (1000 * SIGNS) for each in thousandths])
        ends, rows = np.searchsorted(whole, starts).tolist(), list[Row]()
        self._picked: list[tuple[int, Param, int]] = []
        """The key, the parameter and the position of each sign that this rank holds."""
        for row, param in zip(layout.samples.rows, layout.params, strict=True):
            if len(keys := np.arange(*ends[param.number : param.number + 2])):
                held, positions = param.find(whole[keys] - starts[param.number])
                rows.append(row._replace(row=len(self._picked), height=len(positions)))
                self._picked += zip(keys[held].tolist(), repeat(param), positions.tolist())
        self._sample = Table(rows)
        self.forget()

    def forget(self) -> None:
        self._told: dict[str, tuple[Tensor, float]] = {}
        """Each island's levels, and its weight in the last round's mean, by name."""
        self.pairs = 0.0, 0.0
        """The weighted sums of the products of two islands' signs, and of their magnitudes."""

    def prepare(
        self, training: Training, live: Tensors, agreement: float, most: int | None
    ) -> Preparation:
        """How this island's movement becomes its update. At most `most` levels are changed."""
        # Weights may all change together, so this island's too is that of the last round.
        others = [told for name, told in self._told.items() if name != training.name and told[1]]
        own = self._told.get(training.name, (None, 0.0))[1] or training.weight
        total = own + sum(weight for _, weight in others)
        # An island with few steps holds more of a pooled step than its weight in the mean says.
        stretch = rule.stretch(own / total / training.step_fraction, agreement)
        told = self._levels_of(training.name)
        weights, changes = torch.ones_like(told, dtype=torch.float32), torch.zeros_like(told)
        if measured := self._loudness(training):
            rows, loudness = measured
            shares = [(levels[rows], weight / total) for levels, weight in others]
            weights[rows] = rule.row_weights(loudness, shares)
            changes[rows] = rule.levels(loudness, told[rows]) - told[rows]
        if most is not None and changes.count_nonzero() > most:
            changes[changes.abs().argsort(descending=True, stable=True)[most:]] = 0
        blocks = [changes[start : start + _ROWS_PER_BLOCK] for start in self._starts]
        signs = _to_block(self._signs(live, training.decays))
        if training.step_fraction < 1:
            signs = signs._replace(floats=np.full(1, training.step_fraction, np.float32))
        # Muon's movement is flat already, and its steps do not grow as the noise falls.
        muon = training.muon
        stretched = [p.name for p in self._layout.params if not (muon and p.parameter in muon)]
        return Preparation(
            stretches=dict.fromkeys(stretched if others else (), stretch),
            decays=training.decays,
            row_weights=weights,
            step_fraction=training.step_fraction,
            statistics=(signs, *map(_to_block, blocks)),
        )

    def hear(self, contributors: Sequence[tuple[str, float, Sequence[Block]]]) -> None:
        """Take in a round: the name, the weight and the statistics of each contributor."""
        if not contributors:
            return
        told = {name: (levels, 0.0) for name, (levels, _) in self._told.items()}
        signed, unsigned, squares = np.zeros((3, SIGNS))
        for name, weight, blocks in contributors:
            levels = self._levels_of(name).numpy().astype(np.int32)
            for start, block in zip(self._starts, blocks[1:], strict=False):
                levels[start + block.keys] += block.levels
            levels = levels.clip(-rule.MAX_LOUDNESS, rule.MAX_LOUDNESS).astype(np.int8)
            told[name] = torch.from_numpy(levels), weight
            for block in blocks[:1]:
                signed[block.keys] += weight * np.sign(block.levels)
                unsigned[block.keys] += weight
                squares[block.keys] += weight * weight
        self._told = told
        self.pairs = math.fsum(signed**2 - squares), math.fsum(unsigned**2 - squares)

    def join(self, parts: Sequence[tuple[Sequence[Block], Any]]) -> list[Block]:
        """This rank's share of what another island's ranks tell, given each one's `Part.rows`."""
        signs, changes = np.zeros(SIGNS, np.int32), np.zeros(self.rows, np.int32)
        for (sample, *blocks), (here, there) in parts:
            told = np.zeros((len(blocks), _ROWS_PER_BLOCK), np.int32)
            for levels, block in zip(told, blocks, strict=True):
                levels[block.keys] = block.levels
            signs[sample.keys], changes[here] = sample.levels, told.ravel()[there]
        signs *= np.isin(np.arange(SIGNS), [key for key, *_ in self._picked])
        first, *rest = map(_to_block, [signs, *np.split(changes, self._starts[1:])])
        return [first._replace(floats=sample.floats), *rest]

    def cut(self, parts: Sequence[tuple[Any, Any]]) -> tuple[Any, ...]:
        """The same of their `state_dict`s. Of the pairs' sums, only the ratio counts."""
        pairs, told = np.zeros(2), dict[str, Any]()
        for (sums, contributors), (here, there) in parts:
            pairs += sums
            for name, levels, weight in contributors:
                new = name, torch.zeros(self.rows, dtype=torch.int8, device="cpu"), weight
                told.setdefault(name, new)[1][here] = levels[there]
        return pairs, tuple(told.values())

    def state_dict(self) -> tuple[Any, ...]:
        return self.pairs, tuple((name, *told) for name, told in self._told.items())

    def load_state_dict(self, saved: Any) -> None:
        self.pairs, self._told = self.read(saved)

    def read(self, saved: Any) -> tuple[tuple[float, float], dict[str, tuple[Tensor, float]]]:
        (products, magnitudes), contributors = saved
        if not math.isfinite(products + magnitudes):
            raise MismatchError("the statistics of the own outer step are not finite")
        told = {}
        for name, levels, weight in contributors:
            if levels.shape != (self.rows,) or not 0 <= weight < math.inf:
                raise MismatchError(f"the statistics of {name!r} do not fit this model")
            told[str(name)] = levels.to("cpu", torch.int8, copy=True), float(weight)
        return (float(products), float(magnitudes)), told

    def _levels_of(self, name: str) -> Tensor:
        told = self._told.get(name)
        return told[0] if told else torch.zeros(self.rows, dtype=torch.int8, device="cpu")

    def _loudness(self, training: Training) -> tuple[Tensor, Tensor] | None:
        """Which rows have second moments, and how large these are."""
        layout = self._layout
        moments = Tensors([training.second_moment(param.parameter) for param in layout.params])
        if not (known := np.array([each is not None for each in moments.tensors])).any():
            return None
        means = torch.zeros(self.rows, dtype=torch.float32, device=moments.device)
        moments.kernels.row_means(layout.table, moments, means)
        (means,) = device.fetch([means])
        rows = torch.from_numpy(known.repeat(self._heights))
        squares = means[rows].nan_to_num(0.0, 0.0).clamp(0, 1e30)
        sizes = layout.samples.records["size"]
        return rows, rule.loudness(squares, self._heights[known].tolist(), sizes[known].tolist())

    def _signs(self, live: Tensors, decays: Mapping[str, float]) -> Tensor:
        layout, signs = self._layout, torch.zeros(SIGNS, dtype=torch.int8, device="cpu")
        if not self._picked:
            return signs
        keys, params, positions = zip(*self._picked, strict=True)
        in_state = np.array([param.span.start for param in params]) + positions
        end = torch.zeros(len(keys), dtype=torch.float32, device=live.device)
        live.kernels.take(self._sample, live, device.put(np.array(positions), live.device), end)
        start, end = device.fetch([layout.anchor[device.put(in_state, layout.device)], end])
        for dtype in DROPPED_BITS:
            narrow = start.new_tensor([p.parameter.dtype == dtype for p in params]).bool()
            start = start.to(dtype).float().where(narrow, start)
        learned = start * start.new_tensor([1 - decays.get(p.name, 0.0) for p in params]) - end
        is_real = learned.abs() > _ROUNDING * start.abs()
        signs[list(keys)] = torch.where(is_real, learned.sign(), 0).char()
        return signs


def step_fraction(statistics: Sequence[Block]) -> float:
    """The share of a round's steps that an island says it took."""
    return float(statistics[0].floats[0]) if statistics and len(statistics[0].floats) else 1.0


def _to_block(values: Any) -> Block:
    keys = np.flatnonzero(values := np.asarray(values)).astype(np.int32)
    return Block(keys, values[keys].astype(np.int32))
