"""Runs each kernel on awkward numbers. What comes back can be compared between the backends."""

import math
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.kernels import device
from diloco_sparse.kernels.table import Deltas, Ragged, Sgd, Shaping, Table, Tensors
from tests.support import plain_kernels
from tests.support.islands import noise, same_bits

AWKWARD = [0.0, -0.0, 1e-45, -1e-40, 2.0**-126, 2.0**-14, 2.0**-24, 1.00390625, 1.01171875, 65504.0]
SHAPES = [(), (1,), (63,), (257,), (4699,), (70, 67), (130, 64), (3, 150), (150, 5), (9, 2, 3, 3)]
shapes = st.lists(st.sampled_from(SHAPES), min_size=1, max_size=3)
seeds = st.integers(0, 2**32 - 1)
leads = st.sampled_from([0, 1, 64, 255])
steps = st.builds(math.ldexp, st.just(1.0) | st.floats(1, 2, width=32), st.integers(-100, 2))
movements = st.sampled_from([0, 1e-42, 1e-8, 1e-6, 1e-3, 1e3])
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def weights(size, seed, movement):
    """An anchor of many magnitudes, with ties, signed zeros and subnormals; local; residual."""
    values = noise(seed, 1, (4, size))
    anchor = values[0] * 10 ** (values[1] - 2).clamp(max=1)
    anchor[::3] = torch.tensor(AWKWARD).repeat(size)[: len(anchor[::3])]
    moved = movement * values[2] * (torch.arange(size) % 7 > 0)
    return anchor, anchor + moved, movement * values[3] * (torch.arange(size) % 2)


class Case:
    """Some tensors and their state. A GPU holds BF16 as it is, and all else as FP32."""

    def __init__(self, where, shapes, seed, movement, dtype=torch.float32):
        empty = (nn.Parameter(torch.empty(shape)) for shape in shapes)
        params = [Param(f"{seed} {i}", each, i, "bf16") for i, each in enumerate(empty)]
        layout = self.layout = Layout(params, 0, partial(torch.zeros, device=where))
        self.table, self.where, self.seed = layout.table, torch.device(where), seed
        anchor, local, residual = weights(self.table.size, seed, movement)
        self.anchor, self.residual, self.out = (
            anchor.to(where),
            residual.to(where),
            0 * anchor.to(where),
        )
        self.stored = dtype if dtype is torch.bfloat16 and where == "cuda" else torch.float32
        local = local.clamp(-6e4, 6e4).to(dtype)
        self.local = [p.view(local).to(where, self.stored, copy=True) for p in params]
        self.weights = Tensors(self.local, [dtype] * len(params))

    def parts(self, flat):
        """Flat state without the gaps between its tensors."""
        return torch.cat([flat[param.span] for param in self.layout.params])

    def deltas(self, seed, largest):
        """Levels, or without `largest` floats. Some lie outside their chunks, or are dense."""
        rng, positions, values = np.random.default_rng([self.seed, seed]), [], []
        for row in self.table.rows:
            positions.append(rng.permutation(np.int32(range(-3, row.size + 3)))[: row.size // 3])
            if not largest and row.number % 2:
                positions[-1] = positions[-1][:0]
            size = len(positions[-1]) or row.size * (not largest)
            values.append(
                rng.integers(-largest, largest + 1, size) if largest else rng.normal(size=size)
            )
        values = Ragged.of([v.astype("i4" if largest else "f4") for v in values], np.int8)
        return Deltas(
            Ragged.of(positions, np.int32), values, rng.random(len(positions), np.float32)
        )


def surplus(kernels, case, stretch=0.0, has_residual=True):
    stretches = torch.tensor([[stretch, 0.01 * (stretch > 0)]] * len(case.local))
    rows = noise(1, 0.2, (int(case.table.records["height"].sum()),)).exp()
    shaping = Shaping(case.weights, stretches.to(case.where), rows.to(case.where), 1.25, 0.95)
    operands = case.anchor, case.residual if has_residual else None, shaping
    peaks = kernels.surplus(case.table, *operands, case.out)
    return peaks, case.parts(case.out)


def estimates(kernels, case):
    means = case.anchor.new_zeros(int(case.table.records["height"].sum()))
    kernels.row_means(case.table, Tensors([case.local[0], None, *case.local[2:]]), means)
    rows, taken = case.table.rows, torch.zeros_like(means)
    positions = torch.cat([row.size - 1 - torch.arange(row.height) for row in rows])
    kernels.take(case.table, case.weights, positions.to(case.where), taken)
    sums = kernels.sample(case.layout.samples, case.anchor, case.weights, case.residual)
    return sums, means, taken


def quantize(kernels, case, step, lead=0):
    table = Table([row._replace(lead=lead) for row in case.table.rows])
    inverses = torch.tensor([1 / step, 0, 3 / step]).to(case.where)
    found = device.fetch(kernels.quantize(table, case.residual, inverses, case.seed))
    keys, levels = (Ragged.sized(each.numpy(), found[0].numpy()) for each in found[1:])
    deltas = Deltas(keys, levels, np.ones(len(table.rows), np.float32), case.seed)
    kernels.add(table, case.out, [(kernels.stage(table, deltas, case.where), 1.0)])
    return *found, case.out


def commit(kernels, case, largest, momentum, overlap, alpha):
    deltas = (
        kernels.stage(case.table, case.deltas(*e), case.where) for e in enumerate([largest, 2])
    )
    terms = list(zip(deltas, [0.3, -3.0], strict=True))
    kernels.add(case.table, case.residual, terms)
    getattr(kernels, "read", plain_kernels.read)(case.table, case.weights, case.out)
    case.out *= 0.5
    settings = torch.tensor([[0.7, 0.9, 1], [1.0, 0.0, 0], [0.3, 0.5, 0]]).to(case.where)
    momenta = [t.float() / 8 if momentum and i != 1 else None for i, t in enumerate(case.local)]
    model, sgd = (case.weights, case.out if overlap else None), Sgd(settings, Tensors(momenta), 3.0)
    sums = kernels.step(case.table, case.anchor, terms, sgd, *(() if alpha else model))
    assert torch.equal(sums, kernels.checksum(case.table, case.anchor))
    if alpha:
        kernels.land(case.table, case.anchor, *model, alpha)
    state = map(case.parts, (case.anchor, case.residual, case.out))
    live = (tensor.to(case.weights.dtypes[0]) for tensor in case.local)
    return sums, *state, *live, *(each for each in momenta if each is not None)


def both(run, kernels, where, given, *arguments):
    """Pairs of what a backend gives, and what plain torch gives on the host."""
    fast = device.fetch(run(kernels, Case(where, *given), *arguments))
    return list(zip(fast, run(plain_kernels, Case("cpu", *given), *arguments), strict=True))


def agrees(*arguments):
    return all(same_bits(*pair) for pair in both(*arguments))


def is_close(tolerance, *arguments):
    def error(fast, plain):
        return (fast - plain).abs().max() - tolerance * plain.abs().max()

    return all(error(*pair) <= 1e-30 for pair in both(*arguments))


def peak(kernels, where, value, position, stretch):
    case = Case(where, [(70, 67)], 0, 1e-3)
    case.local[0].view(-1)[position] = value
    return device.fetch(surplus(kernels, case, stretch))[0][0, 1]
