"""Measures `balance_steps`: one of four islands is three times slower, and all steps jitter.

    python benchmarks/balance.py TEXT [--transport bucket|torchft] [--seeds 3]

Each island pre-trains a small byte-level Llama, and sleeps until a step has taken its drawn time.
So four islands fit on two cores. The baseline is four equal islands on as many tokens in all.
"""

import argparse
import math
import random
import time
from pathlib import Path
from statistics import fmean

import testbed
import torch
from flaky_s3 import Faults, FlakyS3
from transformers import LlamaConfig, LlamaForCausalLM

from diloco_sparse import Bucket, SparseDiLoCo

SLOWNESS, STEP_SECONDS, JITTER = (1, 1, 1, 3), 0.08, 0.2
ROUNDS, STEPS, OVERLAP, LR, CONTEXT, HELD_OUT = 40, 30, 9, 4e-3, 32, 60_000
SETTLING = 2
"""An island's speed is known only after its first round, so these are not timed."""


def island(index, where, barrier, text, seed, steps, uneven):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    tokens = torch.tensor(list(text.read_bytes()))
    windows = tokens[:-HELD_OUT].unfold(0, CONTEXT, 1)
    torch.manual_seed(100 * seed + index)
    inner = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    name, count, reports, taken = f"island-{index}", len(SLOWNESS), [], 0
    if isinstance(where, dict):
        peers = Bucket(f"s3://bucket/{seed}-{uneven}", min_islands=count, store_options=where)
    else:
        peers = testbed.stock_manager(name, where, min_replica_size=count)
    options = {
        "key": "none",
        "max_staleness": 4 * isinstance(where, dict),
        "balance_steps": uneven,
        "fragment_sync_delay": round(OVERLAP * steps / STEPS),
    }
    SparseDiLoCo.warm_up()
    barrier.wait()
    with SparseDiLoCo(
        peers, [model], inner, None, steps, name=name, on_round=reports.append, **options
    ) as diloco:
        timed_from = None
        while diloco.round < ROUNDS:
            started = time.perf_counter()
            timed_from = timed_from or (diloco.round >= SETTLING and started)
            done = (diloco.round * steps + diloco.inner_steps) / (ROUNDS * steps)
            inner.param_groups[0]["lr"] = LR * min(20 * done, (1 + math.cos(math.pi * done)) / 2)
            batch = windows[torch.randint(len(windows), (4,))]
            inner.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            seconds = STEP_SECONDS * SLOWNESS[index] * random.uniform(1 - JITTER, 1 + JITTER)
            time.sleep(max(uneven * seconds - (time.perf_counter() - started), 0))
            inner.step()
            taken += 1
        blocked = sum(report.blocked_seconds for report in reports if report.round > SETTLING)
        computing = 1 - blocked / (time.perf_counter() - timed_from)
        diloco.finish()
    with torch.no_grad():
        held_out = tokens[-HELD_OUT:].view(-1, CONTEXT)
        return taken, computing, model(input_ids=held_out, labels=held_out).loss.item()


def train(transport, *arguments):
    """Each island's steps, share of time spent computing, and final loss."""
    if transport == "torchft":
        return zip(*testbed.run_islands(island, len(SLOWNESS), *arguments), strict=True)
    with FlakyS3() as server:
        server.faults = Faults(latency=0.04)
        results = testbed.run_processes(island, len(SLOWNESS), server.options(), *arguments)
    return zip(*results, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--transport", choices=["bucket", "torchft"], default="bucket")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    testbed.isolate()
    rows = []
    for seed in range(args.seeds):
        steps, computing, (loss, *_) = train(args.transport, args.text, seed, STEPS, True)
        even = round(fmean(steps) / ROUNDS)
        equal, _, (baseline, *_) = train(args.transport, args.text, seed, even, False)
        shares = ", ".join(f"{share:.1%}" for share in computing)
        losses = f"{loss:.4f}", f"{baseline:.4f}", f"{loss / baseline - 1:+.1%}"
        rows.append([seed, shares, f"{sum(steps):,} and {sum(equal):,}", *losses])
    header = ["Seed", "Time computing", "Steps", "Loss", "Equal islands' loss", "Gap"]
    testbed.print_table(header, rows)


if __name__ == "__main__":
    main()
