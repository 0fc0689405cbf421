"""How long a round stops a GPU, by phase, beside the time that the memory bus alone would take.

The model and the noise are those of round.py. Two islands meet in a plain Gloo group, so torchft
is not needed. They take a GPU each if there are two. An arm is a compressor, with `+resident` to
keep its state on the GPU.
"""

import argparse
import os
import tempfile
import time

import testbed
import torch
import torch.distributed as dist
from round import TIMING, build_model, measure, timing

RESIDENT_BYTES, STREAMED_BYTES = 44, 32
"""For each weight, in both passes: through the GPU's memory, or over the bus to the host."""


def rate(source, device):
    """Bytes a second that a plain copy reads."""
    target = source.to(device, copy=True)
    target[0].item()
    started = time.perf_counter()
    for _ in range(10):
        target.copy_(source, non_blocking=True)
    target[0].item()
    return 10 * source.nbytes / (time.perf_counter() - started)


def island(index, address, barrier, arm, options):
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(index % torch.cuda.device_count())
    dist.init_process_group("gloo", address, rank=index, world_size=2)
    model = build_model(options.millions).to(options.device)
    before = torch.cuda.memory_allocated() if on_gpu else 0
    result = measure(dist.group.WORLD, model, index, barrier, arm, options.rounds, 0)
    result["memory"] = torch.cuda.max_memory_allocated() - before if on_gpu else 0
    if "resident" in arm:  # A copy on the device moves each byte twice.
        floor = RESIDENT_BYTES / 2 / rate(torch.ones(2**26, device=options.device), options.device)
    else:
        floor = STREAMED_BYTES / rate(torch.ones(2**26, pin_memory=on_gpu), options.device)
    return result | {"floor": floor * result["weights"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=["dense", "visible", "visible+resident"])
    parser.add_argument("--millions", type=float, default=135, help="of weights")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    rows, first = [], None
    for arm in options.arms:
        with tempfile.TemporaryDirectory() as folder:
            results = testbed.run_processes(island, 2, f"file://{folder}/store", arm, options)
        result = max(results, key=lambda result: result["stall"])
        first = first or result["stall"]
        rows.append(
            [
                *timing(arm, result, first),
                f"{1000 * result['floor']:,.1f}",
                f"{result['memory'] / result['weights']:.2f}",
            ]
        )
    print(torch.cuda.get_device_name() if options.device == "cuda" else "No GPU")
    testbed.print_table([*TIMING, "Floor, ms", "Extra GPU bytes a weight"], rows)


if __name__ == "__main__":
    main()
