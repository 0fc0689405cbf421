"""FP8 patches between real, consecutive AdamW steps, beside whole-tensor XOR + zstd-1.

Both code the checkpoint that `Publisher` writes, whose scales are held. The losses are those of the
last version's codes and of a fresh quantization, both computed in FP32.
"""

import argparse
import copy
import tempfile

import testbed
import torch
import zstandard
from transformers import AutoModelForCausalLM, AutoTokenizer

from diloco_recipes.corpus import load_corpus
from diloco_recipes.schema import DataConfig
from diloco_sparse import Follower, Publisher, create_patch
from diloco_sparse.wire.primitives import tensor_bytes

FP8 = torch.float8_e4m3fn


def xor_size(old, new):
    pairs = ((tensor_bytes(old[name]), tensor_bytes(new[name])) for name in new)
    return sum(len(zstandard.compress((a ^ b).data, 1)) for a, b in pairs)


def fresh(weight, block):
    """The usual quantization, in which each block's largest weight becomes 448."""
    blocks = weight.unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return ((blocks / scales).to(FP8).float() * scales).view_as(weight)


@torch.no_grad()
def losses(model, served, corpus):
    held, requantized = copy.deepcopy(model).eval(), copy.deepcopy(model).eval()
    for name, master in model.named_parameters():
        value = other = served[name].float()
        if (scales := served.get(f"{name}_scale_inv")) is not None:
            block = len(master) // len(scales)
            value = value * scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
            other = fresh(master, block)
        held.get_parameter(name).copy_(value)
        requantized.get_parameter(name).copy_(other)
    batches = list(corpus.held_out_batches())
    return [
        sum(each(**batch._asdict()).loss.item() for batch in batches) / len(batches)
        for each in (held, requantized)
    ]


def measure(options, lr, store):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    corpus = load_corpus(DataConfig(options.train), AutoTokenizer.from_pretrained(options.model))
    optimizer, served = torch.optim.AdamW(model.parameters(), lr, fused=True), {}
    publisher = Publisher(store, dtype=FP8)
    follower = Follower(store, lambda changes: served.update((c.name, c.tensor) for c in changes))
    for step in range(options.steps):
        model(**corpus.batch(0, 1, step)._asdict()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (0, options.steps - 2, options.steps - 1):
            old = copy.deepcopy(served)
            publisher.publish(model)
            publisher.flush()
            follower.update()
    codes = [{n: t for n, t in side.items() if t.dtype == FP8} for side in (old, served)]
    changed = sum((tensor_bytes(codes[0][n]) != tensor_bytes(t)).sum() for n, t in codes[1].items())
    cells = [f"{lr:g}", f"{changed / sum(t.numel() for t in codes[1].values()):.3%}"]
    for pair in (codes, (old, served)):
        ours, theirs = len(create_patch(*pair)), xor_size(*pair)
        cells.append(f"{ours / 1e3:,.0f} and {theirs / 1e3:,.0f}: {theirs / ours:.2f}x")
    return [*cells, "{:.4f} and {:.4f}".format(*losses(model, served, corpus))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lrs", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4])
    parser.add_argument("--train", help="data as for the commands; by default Python's reference")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    rows = []
    for lr in options.lrs:
        with tempfile.TemporaryDirectory() as store:
            rows.append(measure(options, lr, store))
    header = "FP8 tensors: ours and XOR, kB", "Whole checkpoint", "Loss: held and fresh scales"
    testbed.print_table(["lr", "Codes changed", *header], rows)


if __name__ == "__main__":
    main()
