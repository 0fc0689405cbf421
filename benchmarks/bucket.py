"""Measures a round through a bucket for 2 to 16 islands, and estimates its cost at 7B weights.

    python benchmarks/bucket.py

The islands are threads, and the store is the server of flaky_s3.py, with a delay for each request.
Noise stands in for training, and the islands reach a round up to `--spread` seconds apart.
"""

import argparse
import math
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import testbed
import torch
from flaky_s3 import Faults, FlakyS3

from diloco_sparse import Bucket, SparseDiLoCo

WEIGHTS, DAY, RANGE, PART = 7e9, 86_400, 2**22, 2**23
SAVINGS = {"fine-tuning": 1300, "pre-training": 55}
"""How many times smaller than FP32 an update is, about as in docs/results.md."""


def measure(count, args):
    """The median stall, and for one island and round: requests by kind, bytes and the update."""
    counts = []

    def island(index):
        model = torch.nn.ParameterDict({"w": torch.full((512, 512), 0.02)})
        inner, reports = torch.optim.SGD(model.parameters(), 1e-4), []
        # With so long a lease, no heartbeat is counted. The estimate adds them.
        options = {"min_islands": count, "lease": 3600, "store_options": server.options()}
        parts = Bucket("s3://bucket/run", **options), [model], inner
        outer, name = testbed.nesterov(model.parameters()), f"island-{index}"
        with SparseDiLoCo(
            *parts, outer, 1, name=name, key="none", on_round=reports.append
        ) as diloco:
            diloco.catch_up()
            for _ in range(2 + args.rounds):
                model["w"].grad = torch.randn(512, 512)
                barrier.wait()
                time.sleep(random.uniform(0, args.spread))
                inner.step()
            barrier.wait()
        return reports[2:]

    with FlakyS3() as server, ThreadPoolExecutor(count) as pool:
        server.faults = Faults(latency=args.latency_ms / 1000)
        barrier = threading.Barrier(count, lambda: counts.append(Counter(server.requests)), 120)
        reports = [report for each in pool.map(island, range(count)) for report in each]
    requests = {kind: n / len(reports) for kind, n in (counts[-1] - counts[2]).items()}
    sizes = [(r.bytes_sent, r.bytes_received, r.payload_bytes) for r in reports]
    stall = statistics.median(report.blocked_seconds for report in reports)
    return stall, Counter(requests), *map(statistics.fmean, zip(*sizes, strict=True))


def dollars_a_day(count, requests, update, args):
    """For the whole run: its requests, and its downloads if every site pays for egress."""
    rounds, beats = DAY / args.round_seconds, DAY / (Bucket.lease / 4)
    puts = rounds * (requests["PUT"] + math.ceil(update / PART) + 1) + beats
    gets = rounds * (requests["GET"] + (count - 1) * math.ceil(update / RANGE))
    gets += beats * (count + 1)
    egress = rounds * (count - 1) * update / 1e9 * args.egress
    return count * (puts * args.put + gets * args.get) / 1e6, count * egress


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--islands", type=int, nargs="+", default=[2, 4, 8, 16])
    add("--rounds", type=int, default=8)
    add("--latency-ms", type=float, default=40)
    add("--spread", type=float, default=0.5)
    add("--round-seconds", type=float, default=300, help="for the estimate")
    add("--put", type=float, default=5, help="dollars for a million")
    add("--get", type=float, default=0.4, help="dollars for a million")
    add("--egress", type=float, default=0.09, help="dollars a GB")
    args = parser.parse_args()
    testbed.isolate()
    torch.set_num_threads(1)
    SparseDiLoCo.warm_up()

    measured, estimated = [], []
    for count in args.islands:
        stall, requests, sent, received, update = measure(count, args)
        counted = [f"{requests[kind]:.1f}" for kind in ("PUT", "GET", "LIST")]
        ratios = f"{sent / update:.2f}", f"{received / update:.2f}"
        measured.append([count, f"{stall:.2f}", *counted, f"{update / 1e3:.1f}", *ratios])
        costs = [dollars_a_day(count, requests, 4 * WEIGHTS / s, args) for s in SAVINGS.values()]
        estimated.append([count, *(f"${a:,.2f} + ${b:,.0f}" for a, b in costs)])
    header = "Islands", "Stall, s", "PUT", "GET", "LIST", "Update, kB", "Sent", "Received"
    testbed.print_table(header, measured)
    print("\nAn estimate for 7B weights, in dollars a day for requests + egress:\n")
    testbed.print_table(["Islands", *SAVINGS], estimated)


if __name__ == "__main__":
    main()
