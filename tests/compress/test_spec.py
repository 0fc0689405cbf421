"""The product gives the bits of the default rule as `spec.py` writes it."""

import pytest
import torch

from diloco_sparse import Visible
from diloco_sparse.compress.visible import quantizer, spec
from diloco_sparse.kernels import reference
from tests.support.islands import FIXED, Pushed, in_group, noise, same_bits

SHAPE = (72, 60)
"""Rows this short take no scales, and a tensor this small is its own sample."""
RULES = {"adaptive": (Visible(), (5, 0.1, 0.2)), "fixed": (FIXED, (24, 0, 0))}
"""Each rule's first displacements, their growth in a round of one step, and its hysteresis."""


def dither_of(site, slot):
    (chunk,) = site.diloco._shared.fragment.chunks
    phases = torch.from_numpy(quantizer.dither_phases(chunk, slot))
    return reference.dither(phases, chunk.size).view(SHAPE)


@pytest.mark.parametrize("pace", [2e-5, 1.4e-3], ids=["fine-tuning", "pre-training"])
@pytest.mark.parametrize("name", RULES)
def test_two_islands_follow_the_specification(name, pace):
    rule, (displacements, growth, hysteresis) = RULES[name]
    start = noise(0, 0.03, SHAPE)
    start[1, 0] = 2.0  # Its own spacing is larger than the tensor's step.
    moves = [[noise(10 * step + rank + 1, pace, SHAPE) for step in range(6)] for rank in range(2)]
    sites = in_group(
        2, lambda group, rank: Pushed(group, start, compressor=rule).push(*moves[rank])
    )

    anchor, residuals = start.clone(), [torch.zeros(SHAPE)] * 2
    for step in range(6):
        sent = [torch.empty(0)] * 2
        for rank, site in enumerate(sites):
            local, dither = anchor - moves[rank][step], dither_of(site, slot=rank)
            sent[rank], residuals[rank] = spec.visible(
                anchor, local, residuals[rank], dither, 8, displacements + growth * step, hysteresis
            )
        anchor = anchor - (sent[0] + sent[1]) / 2

    assert not same_bits(anchor, start)
    for site, residual in zip(sites, residuals, strict=True):
        assert same_bits(site.anchor, anchor) and same_bits(site.residual, residual)
