"""Whether steps that come late are worth keeping. From the repository's root:

    python -m benchmarks.simulation.staleness TEXT

Four islands pre-train the small GPT with dense updates. Either the last one's update comes some
rounds late, each time, or all send theirs some steps early. The table has the held-out loss.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.simulation.model import CONTEXT, Gpt

ISLANDS, ROUNDS, STEPS, BATCH, HELD_OUT = 4, 40, 20, 4, 60_000
OUTER_LR, MOMENTUM = 0.7, 0.6
CASES = {
    "1 round late": {"late": 1},
    "4 rounds late": {"late": 4},
    "12 rounds late": {"late": 12},
    "An overlap of 2 steps in 20": {"overlap": 2},
    "An overlap of 10 steps in 20": {"overlap": 10},
}


def schedule(step, steps):
    """A linear warm-up over a twentieth of the run, within a cosine decay to zero."""
    return min(20 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)


def train(text, lr, seed, keep, late=0, overlap=0):
    vocabulary, tokens = torch.tensor(list(text)).unique(return_inverse=True)
    windows = tokens[:-HELD_OUT].unfold(0, CONTEXT + 1, 1)
    model, generator = Gpt(len(vocabulary)), torch.Generator().manual_seed(seed)
    anchor = model.initial(generator)[None]
    momentum = torch.zeros_like(anchor)
    weights = anchor.repeat(ISLANDS, 1).requires_grad_()
    inner = torch.optim.AdamW([weights], betas=(0.9, 0.99), fused=True)

    for round in range(ROUNDS):
        for step in range(STEPS):
            inner.param_groups[0]["lr"] = lr * schedule(round * STEPS + step, ROUNDS * STEPS)
            chosen = torch.randint(len(windows), (ISLANDS, BATCH), generator=generator)
            inner.zero_grad()
            model.loss(weights, windows[chosen]).backward()
            weights.grad /= weights.grad.norm(dim=1, keepdim=True).clamp(min=1)
            inner.step()
            if step + 1 == STEPS - overlap:
                snapshot = weights.detach().clone()
        with torch.no_grad():
            sent, waited = anchor - snapshot, round % (late + 1)
            if waited == 0:
                on_its_way = sent[-1:]
            arrives = waited == late and (keep or not late)
            mean = (torch.cat([sent[:-1], on_its_way]) if arrives else sent[:-1]).mean(0)
            momentum = MOMENTUM * momentum + mean
            anchor = anchor - OUTER_LR * (mean + MOMENTUM * momentum)
            weights.copy_(anchor + keep * (weights - snapshot))
    with torch.no_grad():
        held_out = tokens[-HELD_OUT:].unfold(0, CONTEXT + 1, CONTEXT + 1)
        return float(model.loss(anchor, held_out[None]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=8e-3, help="the inner learning rate")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    text, lr, seeds = args.text.read_bytes(), args.lr, range(args.seeds)

    print("| Case | Dropped | Kept | Kept against dropped, by seed |\n|---|---|---|---|")
    absent = None  # Once its work is dropped, it does not matter how late an island was.
    for label, case in CASES.items():
        dropped = ("late" in case and absent) or [train(text, lr, s, False, **case) for s in seeds]
        absent = dropped if "late" in case else absent
        kept = [train(text, lr, seed, True, **case) for seed in seeds]
        gaps = ", ".join(f"{a / b - 1:+.1%}" for a, b in zip(kept, dropped, strict=True))
        print(f"| {label} | {fmean(dropped):.4f} | {fmean(kept):.4f} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
