"""One simulated run."""

import math
from typing import NamedTuple

import torch

from benchmarks.simulation.model import CONTEXT, Gpt
from benchmarks.simulation.muon import Muon
from benchmarks.simulation.rules import Compressor

HELD_OUT, OUTER_LR = 60_000, 0.7


class Regime(NamedTuple):
    rounds: int
    steps: int
    momentum: float
    lr: float
    batch: int
    islands: int = 2
    muon: bool = False


def train(text, regime, rule, seed):
    """The final held-out loss, and how many times fewer bytes than dense. No rule means dense."""
    vocabulary, tokens = torch.tensor(list(text)).unique(return_inverse=True)
    windows = tokens[:-HELD_OUT].unfold(0, CONTEXT + 1, 1)
    model, generator = Gpt(len(vocabulary)), torch.Generator().manual_seed(seed)
    anchor = model.initial(generator)[None]
    momentum = torch.zeros_like(anchor)
    weights = anchor.repeat(regime.islands, 1).requires_grad_()
    inner = torch.optim.AdamW([weights], betas=(0.9, 0.99), fused=True)
    muon = regime.muon and Muon(model, weights)
    compressor = rule and Compressor(rule, model.shapes, regime.islands, regime.steps)

    for round in range(regime.rounds):
        start = weights.detach().clone()
        for step in range(round * regime.steps, (round + 1) * regime.steps):
            inner.param_groups[0]["lr"] = regime.lr * schedule(step, regime.rounds * regime.steps)
            chosen = torch.randint(
                len(windows), (regime.islands, regime.batch), generator=generator
            )
            inner.zero_grad()
            model.loss(weights, windows[chosen]).backward()
            weights.grad /= weights.grad.norm(dim=1, keepdim=True).clamp(min=1)
            if muon:
                muon.step(inner.param_groups[0]["lr"])
            inner.step()
        with torch.no_grad():
            sent = start - weights
            if compressor:
                parts = map(model.split, (anchor, sent))
                sent = torch.cat([each.flatten(1) for each in compressor.send(*parts).values()], 1)
            momentum = regime.momentum * momentum + sent.mean(0)
            anchor = anchor - OUTER_LR * (sent.mean(0) + regime.momentum * momentum)
            weights.copy_(anchor)
            if compressor and rule.view:
                for name, residual in compressor.residuals.items():
                    model.split(weights)[name].sub_(residual)

    with torch.no_grad():
        loss = model.loss(anchor, tokens[-HELD_OUT:].unfold(0, CONTEXT + 1, CONTEXT + 1)[None])
    dense_bits = 32 * weights.numel() * regime.rounds
    return float(loss), dense_bits / compressor.bits if compressor else 1.0


def schedule(step, steps):
    """A linear warm-up over a twentieth of the run, within a cosine decay to zero."""
    return min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
