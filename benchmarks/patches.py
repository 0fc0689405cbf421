"""Size and time of a patch between two real, consecutive AdamW steps, beside other layouts.

The total is the publisher's coding + transfer + the follower's; the transfer is computed from the
size. With `--times N` it measures instead the memory that `create_patch` and `apply_patch` take for
N copies of the model.
"""

import argparse
import statistics
import time

import testbed
import torch
from patch_layouts import PEERS
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from diloco_recipes.corpus import load_corpus
from diloco_recipes.schema import DataConfig
from diloco_sparse import apply_patch, create_patch
from diloco_sparse.patches import create
from diloco_sparse.patches.apply import VerifiedPatch
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.tensor_bytes import wrap_tensors

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]


class Ours:
    """The calls that `Publisher` and `Follower` make for a patch, without the store."""

    size = len

    @staticmethod
    def publish(mirror, new):
        frames = []
        create.write(mirror.weights, wrap_tensors(new), frames.append, mirror=mirror)
        return b"".join(frames)

    @staticmethod
    def follow(tensors, patch):
        opened, target = Patch(patch, None), wrap_tensors(tensors)
        VerifiedPatch(opened, target, float("inf"), check_base=False).write()


def last_two_steps(name, lr, options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    corpus = load_corpus(DataConfig(options.train), AutoTokenizer.from_pretrained(name))
    optimizer, versions = torch.optim.AdamW(model.parameters(), lr, fused=True), []
    for step in range(options.steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            loss = model(**corpus.batch(0, 1, step)._asdict()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step >= options.steps - 2:
            versions.append({key: p.detach().bfloat16() for key, p in model.named_parameters()})
    return versions


def time_layouts(old, new, repeats):
    """Each layout's size and median times. They take turns, so that noise strikes all alike."""
    layouts = {"ours": Ours} | PEERS
    times, sizes = {name: [] for name in layouts}, {}
    copy, target = ({key: torch.empty_like(old[key]) for key in old} for _ in range(2))
    mirror = create.Mirror(wrap_tensors(copy), {})
    for _ in range(repeats + 1):
        for name, layout in layouts.items():
            create.write(None, wrap_tensors(old), lambda _: None, mirror=mirror)
            for key, tensor in target.items():
                tensor.copy_(old[key])
            start = time.perf_counter()
            patch = layout.publish(mirror, new)
            middle = time.perf_counter()
            layout.follow(target, patch)
            times[name].append((middle - start, time.perf_counter() - middle))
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


def measure_memory(old, new, times):
    apply_patch({key: tensor.clone() for key, tensor in old.items()}, create_patch(old, new))
    rows = []
    for count in (1, times):
        before, after = (
            {f"{i}.{key}": tensor.clone() for i in range(count) for key, tensor in side.items()}
            for side in (old, new)
        )
        with testbed.peak_memory() as creating:
            patch = create_patch(before, after)
        with testbed.peak_memory() as applying:
            apply_patch(before, patch)
        sizes = [tensor.nbytes for tensor in before.values()]
        figures = sum(sizes), max(sizes), len(patch), creating(), applying()
        rows.append([f"{figure / 1e6:,.0f}" for figure in figures])
    testbed.print_table(["Weights, MB", "Largest tensor", "Patch", "To create", "To apply"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--lrs", type=float, nargs="+", default=[1e-6, 3e-6, 1e-5, 2e-5])
    parser.add_argument("--train", help="a .txt or .jsonl file; by default Python's documentation")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--mbit", type=float, default=400)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--times", type=int)
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    options = parser.parse_args()
    disable_progress_bar()
    if options.times:
        measure_memory(*last_two_steps(options.models[0], options.lrs[-1], options), options.times)
        return

    rows = []
    for model in options.models:
        for lr in options.lrs:
            old, new = last_two_steps(model, lr, options)
            changed = sum((old[key] != new[key]).sum().item() for key in old)
            share = changed / sum(tensor.numel() for tensor in old.values())
            cells = [
                f"{size / changed:.2f} B; {1e3 * create:.0f} + {size / options.mbit / 125:.0f} + "
                f"{1e3 * apply:.0f} = {1e3 * (create + apply) + size / options.mbit / 125:.0f}"
                for size, create, apply in time_layouts(old, new, options.repeats).values()
            ]
            rows.append([model.rpartition("/")[2], f"{lr:g}", f"{share:.2%}", *cells])
    print(
        f"{torch.get_num_threads()} threads; bytes a changed weight; create + transfer + apply, ms"
    )
    testbed.print_table(["Model", "lr", "Changed", "ours", *PEERS], rows)


if __name__ == "__main__":
    main()
