"""How long a round stops a GPU, by phase, and the GPU memory that it takes.

The model has Llama-8B's matrices, and the noise and the arms are those of round.py. Two islands
take a GPU each if there are two. They meet in a plain Gloo group, so only the arm `torchft` needs
torchft, and it is left out if that is missing.
"""

import argparse
import os
import tempfile
from importlib.util import find_spec

import round as benchmark
import testbed
import torch
import torch.distributed as dist
from torch import nn

LAYER = [*2 * [(4096, 4096), (1024, 4096), (14336, 4096)], (4096, 14336)]
ARMS = ["floor", *(f"visible+own+busy{more}" for more in ("", "+overlap", "+overlap+host"))]
SIZE = 0.02
"""The RMS of the weights, which the noise is scaled to."""


def island(index, address, barrier, arm, options):
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(index % torch.cuda.device_count())
    if arm.startswith("torchft"):
        peers = testbed.stock_manager(f"island{index}", address)
    else:
        dist.init_process_group("gloo", address, rank=index, world_size=2)
        peers = dist.group.WORLD
    torch.manual_seed(0)
    benchmark.NOISE *= SIZE / benchmark.SIZE
    shapes = [(rows // options.shrink, columns) for rows, columns in options.layers * LAYER]
    model = nn.ParameterList(SIZE * torch.randn(shape, device=options.device) for shape in shapes)
    before = torch.cuda.memory_allocated() if on_gpu else 0
    result = benchmark.measure(peers, model, index, barrier, arm, options.rounds, options.pause)
    return result | {"memory": torch.cuda.max_memory_allocated() - before if on_gpu else 0}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "arms", nargs="*", default=[*["torchft"] * bool(find_spec("torchft")), *ARMS]
    )
    parser.add_argument("--pause", type=float, default=0.09, help="seconds that a step takes")
    parser.add_argument("--layers", type=int, default=5, help="of 0.22B weights each")
    parser.add_argument("--shrink", type=int, default=1, help="divides the rows, for a trial")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    print(torch.cuda.get_device_name() if options.device == "cuda" else "No GPU")
    testbed.print_table([*benchmark.TIMING, "Bits a weight", "Extra GPU bytes a weight"], [])
    first = None
    for arm in options.arms:
        with tempfile.TemporaryDirectory() as folder:
            if arm.startswith("torchft"):
                results = testbed.run_islands(island, 2, arm, options)
            else:
                results = testbed.run_processes(island, 2, f"file://{folder}/store", arm, options)
        result = max(results, key=lambda result: result["stall"])
        first = first or result["stall"]
        bits, memory = result["bits"], result["memory"] / result["weights"]
        cells = *benchmark.timing(arm, result, first), f"{bits:.2f}", f"{memory:.2f}"
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
