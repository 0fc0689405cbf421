"""Held-out loss and bytes on the wire in real fine-tuning, beside stock torchft's `DiLoCo`.

Every arm starts from the same weights and sees the same batches. Bytes are the kernel's count for
all islands, from before the first step until after the last round, so they include TCP/IP headers
and the lighthouse's traffic, whose idle rate is measured first. The loss
is computed in FP32: BF16 would round away the small updates
of the dense arm, and flatter the sparse ones.

An arm is `torchft` or a compressor, with settings as in `visible:step_scale=2`.
With `--lose N`, an arm that ends in `+lose` drops one island's residual after round N, as when
that island dies for good and a new one takes its place. With `--rejoin N`, one island at last goes
back N rounds and heals twice: by a replay, and with the donor's log cleared by a copy.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import testbed
import torch
from huggingface_hub import snapshot_download
from torchft.local_sgd import DiLoCo
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import diloco_sparse
from diloco_recipes.corpus import load_corpus
from diloco_recipes.schema import DataConfig

ISLANDS, SYNC_EVERY, IDLE_SECONDS = 2, 8, 3


def compressor(arm):
    kind, _, settings = arm.removesuffix("+lose").partition(":")
    pairs = (setting.split("=") for setting in settings.split(",") if setting)
    name = next(name for name in diloco_sparse.__all__ if name.lower() == kind)
    return getattr(diloco_sparse, name)(**{key: json.loads(value) for key, value in pairs})


@torch.no_grad()
def held_out_loss(model, corpus, index):
    """This island's part of the sum, and of the count."""
    model.eval()
    batches = list(corpus.held_out_batches())[index::ISLANDS]
    total = sum(model(**batch._asdict()).loss.item() * batch.targets for batch in batches)
    model.train()
    return total, sum(batch.targets for batch in batches)


def island(index, lighthouse, barrier, arm, options):
    disable_progress_bar()
    torch.manual_seed(options.seed * ISLANDS + index)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    data = DataConfig(options.train, options.held_out, 48, 128, options.batch_size)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    corpus = load_corpus(data, tokenizer, islands=ISLANDS, seed=options.seed)
    start = held_out_loss(model, corpus, index)

    inner, reports = torch.optim.AdamW(model.parameters(), options.lr, fused=True), []
    manager = testbed.stock_manager(f"island{index}", lighthouse)
    arguments = manager, [model], inner, testbed.nesterov(model.parameters()), SYNC_EVERY
    if arm == "torchft":
        diloco = DiLoCo(*arguments)
    else:
        diloco = diloco_sparse.SparseDiLoCo(
            *arguments, compressor=compressor(arm), on_round=reports.append
        )
    barrier.wait()
    idle = testbed.loopback_bytes()
    time.sleep(IDLE_SECONDS)
    before, began = testbed.loopback_bytes(), time.monotonic()
    with diloco:
        for step in range(options.rounds * SYNC_EVERY):
            if arm.endswith("+lose") and index == 1 and step == options.lose * SYNC_EVERY:
                diloco.load_state_dict(diloco.state_dict() | {"name": "the island that died"})
            if options.rejoin and step == (options.rounds - options.rejoin) * SYNC_EVERY:
                earlier = copy.deepcopy(diloco.state_dict())
            with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
                loss = model(**corpus.batch(index, ISLANDS, step)._asdict()).loss
            loss.backward()
            inner.step()
            inner.zero_grad()
    barrier.wait()
    result = {
        "wire": testbed.loopback_bytes() - before,
        "heartbeats": (before - idle) / IDLE_SECONDS * (time.monotonic() - began),
        "reported": sum(report.bytes_sent for report in reports),
        "start": start,
        "end": held_out_loss(model, corpus, index),
    }
    for _ in range(2 if options.rejoin else 0):
        if index == 1:
            diloco.load_state_dict(earlier)
        with diloco:
            for _ in range(SYNC_EVERY):
                inner.step()
        if index == 1:
            print(f"a {reports[-1].healed}: {reports[-1].bytes_received / 1e6:,.1f} MB", flush=True)
        diloco._shared.replay_log.clear()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=["torchft", "visible"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train", help="a .txt or .jsonl file; by default Python's documentation")
    parser.add_argument("--held-out")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lose", type=int, default=6)
    parser.add_argument("--rejoin", type=int)
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    options = parser.parse_args()
    if not testbed.isolated() and not Path(options.model).exists():  # While there is a network.
        snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    testbed.isolate()

    rows, first = [], None
    for arm in options.arms:
        results = testbed.run_islands(island, ISLANDS, arm, options)
        start, end = (
            sum(r[key][0] for r in results) / sum(r[key][1] for r in results)
            for key in ("start", "end")
        )
        wire, reported = results[0]["wire"], sum(result["reported"] for result in results)
        first = first or (start - end, wire)
        rows.append(
            [
                f"`{arm}`",
                f"{start:.4f} to {end:.4f}",
                f"{(start - end) / first[0]:.1%}",
                f"{wire / 1e6:,.2f}",
                f"{first[1] / wire:,.0f}x",
                f"{reported / 1e6:,.2f}" if reported else "",
                f"{results[0]['heartbeats'] / 1e6:,.2f}",
            ]
        )
    header = ["Arm", "Held-out loss", "Fall kept", "Kernel's MB", "Fewer bytes", "Reported MB"]
    testbed.print_table([*header, "Heartbeats, MB"], rows)


if __name__ == "__main__":
    main()
