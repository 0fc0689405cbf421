"""Every kernel in plain torch. The library has those that it needs for odd tensors."""

import numpy as np
import torch

from diloco_sparse.kernels import device
from diloco_sparse.kernels import table as tables
from diloco_sparse.kernels.reference import _of, _parts, land, row_means, sample, surplus, take
from diloco_sparse.kernels.table import GROUP

__all__ = ["land", "row_means", "sample", "surplus", "take"]


def read(table, weights, out):
    for row, values, _ in _parts(table, weights):
        _of(out, row).copy_(values)


def quantize(table, values, inverses, shift):
    """The levels `floor(value * inverse + dither)` that are not zero, in the order of their keys.

    Returns how many each chunk has, their keys, and the levels.
    """
    keys, levels = [], []
    for row in table.rows:
        dithers = dither(row, shift).to(values.device)
        padded = torch.zeros_like(dithers)
        padded[row.lead :][: row.size] = _of(values, row)
        ranked = (padded * inverses[row.number] + dithers).floor()
        ranked = ranked[(dithers * GROUP).floor().argsort(stable=True)].cpu()
        keys.append(ranked.nonzero()[:, 0].int())
        levels.append(ranked[keys[-1]].clamp(-tables.MAX_LEVEL, tables.MAX_LEVEL).int())
    return [torch.tensor(list(map(len, keys))).int(), torch.cat(keys), torch.cat(levels)]


def dither(row, shift):
    """The dither in [0, 1) of each weight in the groups that a chunk touches."""
    x = torch.arange(-(-(row.lead + row.size) // GROUP), device="cpu") + row.seed & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF  # MurmurHash3's finaliser.
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    lanes = torch.arange(GROUP, device="cpu") * tables.STRIDE << 24
    fractions = (x ^ x >> 16)[:, None] + shift + lanes & 0xFFFFFFFF
    return (fractions >> 8).flatten().float() * 2.0**-24


def part(ragged, row):
    return ragged.flat[ragged.offsets[row.number] : ragged.offsets[row.number + 1]]


def stage(table, deltas, where):
    return deltas


def add(table, target, terms):
    for row, (deltas, weight) in ((row, term) for row in table.rows for term in terms):
        values = part(deltas.values, row).astype(np.float32) * deltas.scales[row.number]
        at = part(deltas.positions, row)
        at = at if len(at) else np.arange(len(values))
        if deltas.shift >= 0:
            by_key = (dither(row, deltas.shift) * GROUP).floor().argsort(stable=True)
            at = by_key.numpy()[at] - row.lead
        inside = (at >= 0) & (at < row.size)
        at, values = (device.put(each[inside], target.device) for each in (at, values))
        _of(target, row)[at] += values * weight


def step(table, anchor, terms, sgd, *model):
    """Take the outer step on the sum of the terms, and return the new anchor's `checksum`."""
    add(table, total := torch.zeros_like(anchor), terms)
    total /= total.new_tensor(sgd.divisor)  # By a Python number, CUDA multiplies by its reciprocal.
    for row, buffer, _ in _parts(table, sgd.momenta):
        (_, momentum, nesterov), direction = sgd.settings[row.tensor], _of(total, row)
        buffer.copy_(buffer * momentum + direction)
        direction.copy_(direction + buffer * momentum if nesterov else buffer)
    for row in table.rows:
        _of(anchor, row).sub_(_of(total, row) * sgd.settings[row.tensor, 0])
    if model:
        land(table, anchor, *model, 0.0)
    return checksum(table, anchor)


def checksum(table, anchor):
    """For each chunk the sum, in 32 bits, of a one-to-one hash of each weight's bits and position.

    Unlike a running hash, a sum can be taken in any order. One changed weight always changes it.
    """
    sums, (first, second) = [], tables.MIXERS
    for row in table.rows:
        positions = row.first + torch.arange(row.size, dtype=torch.int32, device=anchor.device)
        x = _of(anchor, row).view(torch.int32) + positions * first
        x = (x ^ x >> 16 & 0xFFFF) * second
        x = (x ^ x >> 15 & 0x1FFFF) * first
        sums.append((x ^ x >> 16 & 0xFFFF).sum().int())
    return torch.stack(sums)
