"""The memory and the start-up time of `diloco-sparse run` on a large corpus.

    python benchmarks/corpus.py TEXT [--gb 2]

The corpus is JSON Lines of random passages of TEXT, and the model a tiny one with GPT-2's
tokenizer. Memory is the peak of all the command's processes together, with their mapped files.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import testbed

MODEL = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 1}
SETTINGS = "model=model.json from_scratch=true tokenizer=distilbert/distilgpt2 rounds=2"


def write_corpus(path, text, size):
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            start = rng.randrange(len(text) - 4000)
            size -= file.write(
                json.dumps({"text": text[start : start + rng.randint(100, 4000)]}) + "\n"
            )


def run(folder, *settings):
    """The command's seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "diloco_sparse", "run", *SETTINGS.split(), *settings]
    environment = os.environ | {"HF_ASSETS_CACHE": str(folder), "WANDB_MODE": "disabled"}
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, cwd=folder, env=environment, stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.25)
    if process.returncode:
        sys.exit("the run failed")
    return f"{time.monotonic() - started:.0f}", f"{peak / 1e6:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--gb", type=float, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), args.text.read_text(encoding="utf-8")
        (folder / "model.json").write_text(json.dumps(MODEL))
        write_corpus(folder / "small.jsonl", text, 2e5)
        write_corpus(folder / "large.jsonl", text, args.gb * 1e9)
        run(folder, "data.train=small.jsonl")  # This compiles the kernels, if need be.
        rows = [
            ["0.2 MB", *run(folder, "data.train=small.jsonl")],
            [f"{args.gb:g} GB, first start", *run(folder, "data.train=large.jsonl")],
            [f"{args.gb:g} GB, second start", *run(folder, "data.train=large.jsonl")],
            [
                f"{args.gb:g} GB, streamed",
                *run(folder, "data.train=large.jsonl", "data.streaming=1"),
            ],
        ]
    testbed.print_table(["Corpus", "The whole run, s", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main()
