"""Size and time of a patch between two real, consecutive AdamW steps, beside other layouts.

The total is the publisher's coding + transfer + the follower's; the transfer is computed from the
size.
"""

import argparse
import statistics
import time
from collections import deque

import testbed
import torch
from patch_layouts import PEERS
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from diloco_recipes.corpus import Batch, load_corpus
from diloco_recipes.schema import DataConfig
from diloco_recipes.sites import DataShare
from diloco_sparse.patches.codec import Decoder, Encoder
from diloco_sparse.patches.format import Patch
from diloco_sparse.patches.tensors import Weights

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]


class Ours:
    """The calls that `Publisher` and `Follower` make for a patch, without the store."""

    size = len

    @staticmethod
    def publish(mirror, new):
        return b"".join(Encoder(mirror, Weights.of(new), mirror).frames(None))

    @staticmethod
    def follow(tensors, patch):
        Decoder(Patch(patch, None), Weights.of(tensors)).verify(check_base=False).write()


def last_two_steps(name, lr, options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    corpus = load_corpus(DataConfig(options.train), AutoTokenizer.from_pretrained(name))
    optimizer, versions = torch.optim.AdamW(model.parameters(), lr, fused=True), []
    for step in range(options.steps):
        batch = Batch.of(corpus.train[DataShare(0, 1).indices(corpus.count, step, 1, seed=0)])
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            loss = model(**batch._asdict()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= options.steps - 2:
            versions.append({key: p.detach().bfloat16() for key, p in model.named_parameters()})
    return versions


def time_layouts(old, new, repeats, clock):
    """Each layout's size and median times. They take turns, so that noise strikes all alike."""
    layouts = {"ours": Ours} | PEERS
    times, sizes = {name: [] for name in layouts}, {}
    copy, target = ({key: torch.empty_like(old[key]) for key in old} for _ in range(2))
    mirror = Weights.of(copy)
    for _ in range(repeats + 1):
        for name, layout in layouts.items():
            deque(Encoder(None, Weights.of(old), mirror).frames(None), maxlen=0)
            for key, tensor in target.items():
                tensor.copy_(old[key])
            start = clock()
            patch = layout.publish(mirror, new)
            middle = clock()
            layout.follow(target, patch)
            times[name].append((middle - start, clock() - middle))
            sizes[name] = layout.size(patch)
            assert all(
                torch.equal(side[key].view(torch.int16), new[key].view(torch.int16))
                for side in (copy, target)
                for key in new
            )
    return {
        name: (sizes[name], *map(statistics.median, zip(*times[name][1:], strict=True)))
        for name in layouts
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--lrs", type=float, nargs="+", default=[1e-6, 3e-6, 1e-5, 2e-5])
    parser.add_argument("--train", help="a .txt or .jsonl file; by default Python's documentation")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--mbit", type=float, default=400)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is loaded")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    options = parser.parse_args()
    disable_progress_bar()
    clock = time.process_time if options.cpu_time else time.perf_counter
    rows = []
    for model in options.models:
        for lr in options.lrs:
            old, new = last_two_steps(model, lr, options)
            changed = sum((old[key] != new[key]).sum().item() for key in old)
            share = changed / sum(tensor.numel() for tensor in old.values())
            cells = [
                f"{size / changed:.2f} B; {1e3 * create:.0f} + {size / options.mbit / 125:.0f} + "
                f"{1e3 * apply:.0f} = {1e3 * (create + apply) + size / options.mbit / 125:.0f}"
                for size, create, apply in time_layouts(old, new, options.repeats, clock).values()
            ]
            rows.append([model.rpartition("/")[2], f"{lr:g}", f"{share:.2%}", *cells])
    print(
        f"{torch.get_num_threads()} threads; bytes a changed weight; create + transfer + apply, ms"
    )
    testbed.print_table(["Model", "lr", "Changed", "ours", *PEERS], rows)


if __name__ == "__main__":
    main()
