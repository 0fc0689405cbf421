"""How long a round stops training, by phase, and its peak memory, beside stock torchft.

Two islands hold the matrices of a SmolLM2-like model. In place of training, each inner step adds
fresh noise, as small as that of fine-tuning at a low rate. With `+busy` it is as large as at
pooled training's best rate, and with `+quiet` a drop-in sends about 0.01 bit a weight.

An arm is `torchft` or a compressor, under an outer SGD with momentum. `+own` takes the own outer
step, `+key` seals, `+host` keeps the state off a GPU, and `+overlap` adds a delay. Two arms are no
DiLoCo: `floor` only makes the two passes over memory that a round with momentum needs, and `loop`
adds noise to each tensor in a Python loop.
"""

import argparse
import itertools
import os
import statistics
import time

import numba
import numpy as np
import testbed
import torch
from torch import nn

from diloco_sparse import SparseDiLoCo

WARM_UP = 2
PACES = {"busy": (8, 2, 25), "quiet": (2, 1, 1 / 16), "": (2, 1, 1)}
"""The steps of a round, the delay under `+overlap`, and the factor on the noise."""
TINY = 5000 * [(16,), (8, 8), (32,), (4, 16)]
WIDTH, SIZE = 576, 0.15
NOISE = 1.3e-5 * torch.randn(2**20, generator=torch.Generator().manual_seed(0))
LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]


def build_model(millions):
    layers = round(30 * millions / 135)
    shapes = [(round(49152 * millions / 135), WIDTH), *(LAYER + 2 * [(WIDTH,)]) * layers]
    generator, shapes = torch.Generator().manual_seed(0), shapes if millions else TINY
    return nn.ParameterList(torch.empty(s).normal_(0, SIZE, generator=generator) for s in shapes)


class Jitter(torch.optim.Optimizer):
    """Moves every weight, and allocates nothing. The pause stands for the work of a real step."""

    def __init__(self, parameters, seed, scale, barrier):
        super().__init__(parameters, {})
        self.generator = torch.Generator().manual_seed(seed)
        self.pause, self.barrier = 0, barrier
        self.noise = scale * NOISE.to(self.param_groups[0]["params"][0].device)
        for parameter in self.param_groups[0]["params"]:  # As much to read as Adam's would be.
            self.state[parameter]["exp_avg_sq"] = parameter.detach()

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            for part in parameter.detach().view(-1).split(2**19):
                start = int(torch.randint(2**19, (), generator=self.generator))
                part += self.noise[start : start + len(part)]
        self.noise[0].item()  # Waits for a GPU.
        time.sleep(self.pause)
        self.barrier.wait()
        self.ended = time.perf_counter()  # What follows is the work of DiLoCo's hook.


@numba.njit(fastmath=True)
def read_three(first, second, third):
    total = np.float32(0)
    for i in range(len(first)):
        total += first[i] + second[i] + third[i]
    return total


@numba.njit
def rewrite_four(first, second, third, fourth):
    for i in range(len(first)):
        first[i], second[i], third[i], fourth[i] = second[i], third[i], fourth[i], first[i]


def floor(model):
    """Bare loops with the memory traffic of propose and commit, on one thread."""
    weights = [parameter.detach().view(-1).numpy() for parameter in model]
    ends = np.cumsum([len(local) for local in weights])
    state = [np.split(np.ones(ends[-1], np.float32), ends[:-1]) for _ in range(3)]

    def passes():
        for arrays in zip(weights, *state[:2], strict=True):
            read_three(*arrays)
        for arrays in zip(weights, *state, strict=True):
            rewrite_four(*arrays)

    return passes


def floor_on_gpu(model):
    """About the same traffic, by torch's kernels for lists of tensors."""
    weights = [parameter.detach() for parameter in model]
    anchors, residuals, momenta = ([each.clone() for each in weights] for _ in range(3))

    def passes():
        torch._foreach_norm([*weights, *anchors, *residuals])
        torch._foreach_mul_([*weights, *anchors, *residuals, *momenta], 1.0)

    return passes


def loop(model):
    weights = [parameter.detach() for parameter in model]
    return lambda: [each.add_(torch.randn_like(each), alpha=1e-5) for each in weights]


def measure(manager, model, index, barrier, arm, rounds, pause):
    kind, *flags = arm.split("+")
    steps, delay, scale = next(pace for flag, pace in PACES.items() if flag in (*flags, ""))
    inner, reports = Jitter(model.parameters(), index, scale, barrier), []
    outer = None if "own" in flags else testbed.nesterov(model.parameters())
    arguments = manager, [model], inner, outer, steps
    delay *= "overlap" in flags
    if kind == "torchft":
        from torchft.local_sgd import DiLoCo

        diloco = DiLoCo(*arguments, fragment_sync_delay=delay)
    elif kind in ("floor", "loop"):
        work = (loop if kind == "loop" else floor if model[0].is_cpu else floor_on_gpu)(model)
        count = itertools.count(1)
        diloco = inner.register_step_post_hook(lambda *_: None if next(count) % steps else work())
    else:
        key = bytes(32) if "key" in flags else None
        options = {"compressor": kind, "key": key, "on_round": reports.append}
        options["backup_device"] = "cpu" if "host" in flags else None
        diloco = SparseDiLoCo(*arguments, fragment_sync_delay=delay, **options)
    stalls, counters = [], []
    with diloco:
        for _ in range(WARM_UP + rounds):
            stalls.append(0.0)
            for step in range(steps):
                inner.pause = pause * (step >= steps - delay)  # Only these steps hide anything.
                inner.step()
                inner.noise[0].item()
                stalls[-1] += time.perf_counter() - inner.ended
            barrier.wait()
            counters.append(testbed.loopback_bytes())
    return {
        "stall": statistics.median(stalls[WARM_UP:]),
        "phases": [report.seconds for report in reports[WARM_UP:][:rounds]],
        "wire": (counters[-1] - counters[WARM_UP - 1]) / rounds,
        "weights": (weights := sum(parameter.numel() for parameter in model.parameters())),
        "bits": 8 * reports[WARM_UP].payload_bytes / weights
        if reports
        else 32 * (kind == "torchft"),
    }


def island(index, lighthouse, barrier, arm, millions, rounds, pause):
    manager = testbed.stock_manager(f"island{index}", lighthouse)
    # A toy model first: what loading the code costs does not depend on the model's size.
    toy = nn.ParameterList([torch.ones(64, 64)])
    with testbed.peak_memory() as fixed:
        measure(manager, toy, index, barrier, arm, 1, 0)
    manager._load_state_dict_fns.clear()  # Stock DiLoCo cannot register twice.
    manager._user_state_dicts.clear()
    model = build_model(millions)
    with testbed.peak_memory() as peak:
        result = measure(manager, model, index, barrier, arm, rounds, pause)
    return result | {"memory": peak(), "fixed": fixed()}


ARMS = ["torchft", "visible+own+busy", "visible+own+busy+overlap", "visible", "visible+quiet"]
MILLIONS = "of weights, or 0 for 20,000 tiny tensors"
TIMING = ["Arm", "Stall, ms", "Speed-up", "Phases, ms"]


def timing(arm, result, baseline):
    """The cells under `TIMING`, with the median of each phase that takes any time."""
    stall, phases = result["stall"], result["phases"]
    medians = {phase: statistics.median(p[phase] for p in phases) for phase in (phases or [{}])[0]}
    spent = ", ".join(f"{k} {1000 * v:.0f}" for k, v in medians.items() if v >= 0.0005)
    return [f"`{arm}`", f"{1000 * stall:,.0f}", f"{baseline / stall:.2f}x", spent]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=ARMS)
    parser.add_argument("--millions", type=float, nargs="+", default=[135], help=MILLIONS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mbit", type=int, help="the rate of one link that both islands share")
    parser.add_argument("--pause", type=float, default=1, help="seconds that an inner step takes")
    options = parser.parse_args()
    testbed.isolate(options.mbit)

    rows = []
    for millions in options.millions:
        first = None
        for arm in options.arms:
            results = testbed.run_islands(island, 2, arm, millions, options.rounds, options.pause)
            result = max(results, key=lambda result: result["stall"])
            first = first or result["stall"]
            rows.append(
                [
                    f"{result['weights'] / 1e6:.1f}M",
                    *timing(arm, result, first),
                    f"{result['bits']:.3g}",
                    f"{result['wire'] / 1e6:,.2f}",
                    f"{max(r['memory'] for r in results) / result['weights']:.1f}",
                    f"{result['fixed'] / 1e6:.0f}",
                ]
            )
    print(f"{len(os.sched_getaffinity(0))} cores; medians of {options.rounds} rounds")
    costs = "Bits a weight", "Wire, MB", "Extra bytes a weight", "Fixed MB"
    testbed.print_table(["Weights", *TIMING, *costs], rows)


if __name__ == "__main__":
    main()
