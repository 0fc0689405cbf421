"""The product gives the bits of the default rule as `spec.py` writes it."""

import pytest
import torch

from diloco_sparse.compress.visible import quantizer, spec
from diloco_sparse.kernels import reference
from tests.support.islands import Pushed, in_group, noise, same_bits

SHAPE = (1024, 60)
"""Rows this short take no scales."""


def dither_of(site, slot):
    (chunk,) = site.diloco._shared.fragment.chunks
    phases = torch.from_numpy(quantizer.dither_phases(chunk, slot))
    return reference.dither(phases, chunk.size).view(SHAPE)


@pytest.mark.parametrize("pace", [2e-5, 6e-4], ids=["fine-tuning", "pre-training"])
def test_two_islands_follow_the_specification(pace):
    start = noise(0, 0.03, SHAPE)
    start[1, :8] = 2.0  # Their own spacing is at least as large as the tensor's step.
    moves = [[noise(10 * step + rank + 1, pace, SHAPE) for step in range(6)] for rank in range(2)]
    sites = in_group(2, lambda group, rank: Pushed(group, start).push(*moves[rank]))

    anchor, residuals = start.clone(), [torch.zeros(SHAPE)] * 2
    for step in range(6):
        sent = [torch.empty(0)] * 2
        for rank, site in enumerate(sites):
            local, dither = anchor - moves[rank][step], dither_of(site, slot=rank)
            sent[rank], residuals[rank] = spec.visible(anchor, local, residuals[rank], dither)
        anchor = anchor - (sent[0] + sent[1]) / 2

    assert not same_bits(anchor, start)
    for site, residual in zip(sites, residuals, strict=True):
        assert same_bits(site.anchor, anchor) and same_bits(site.residual, residual)
