"""What the benchmarks share: a network namespace of their own, and islands in processes."""

import ctypes
import logging
import multiprocessing
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

os.environ.setdefault("RUST_LOG", "error")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
import torch.distributed as dist

logging.getLogger("torchft.manager").setLevel(logging.CRITICAL)
_stores = []


def isolated():
    return "DILOCO_BENCHMARK_ISOLATED" in os.environ


def isolate(mbit=None):
    """Start this program again in a new network namespace, where the counters count only it."""
    if not isolated():
        os.environ |= {"DILOCO_BENCHMARK_ISOLATED": "1", "GLOO_SOCKET_IFNAME": "lo"}
        os.environ["HF_HUB_OFFLINE"] = "1"
        user = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", *user, "--net", sys.executable, *sys.argv])
    shell("ip link set lo up")
    if mbit:
        shell(f"tc qdisc add dev lo root tbf rate {mbit}mbit burst 128kb latency 200ms")


def shell(command):
    subprocess.run(command.split(), check=True)


def loopback_bytes():
    """The kernel's count of all that has crossed the loopback device, headers included."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)


@contextmanager
def peak_memory():
    """Yields a function that gives, afterwards, how far the resident set rose in the block."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed memory would be used again, uncounted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read("VmRSS")
    yield lambda: peak - before
    peak = read("VmHWM")


def stock_manager(name, lighthouse, host="127.0.0.1", timeout=600.0, **options):
    """A Manager as torchft's own examples build it, for stock `DiLoCo` and for ours alike."""
    from torchft import Manager, ProcessGroupGloo

    limit = timedelta(seconds=timeout)
    _stores.append(store := dist.TCPStore(host, 0, is_master=True, wait_for_workers=False))
    defaults = {"load_state_dict": None, "state_dict": None, "quorum_timeout": limit}
    defaults["min_replica_size"] = 2
    return Manager(
        pg=ProcessGroupGloo(limit),
        use_async_quorum=False,
        timeout=limit,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=name,
        hostname=host,
        init_sync=False,  # It would make stock islands copy equal weights, and repeat an update.
        **defaults | options,
    )


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


def run_islands(island, count, *arguments):
    """Call `island(index, lighthouse, barrier, *arguments)` in processes; return the results."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(
        bind="127.0.0.1:0", min_replicas=2, join_timeout_ms=600_000, heartbeat_timeout_ms=5000
    )
    try:
        address = "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2]
        return run_processes(island, count, address, *arguments)
    finally:
        lighthouse.shutdown()


def run_processes(island, count, address, *arguments):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(count), context.Queue()
    processes = [
        context.Process(
            target=_main, args=(results, count, island, i, address, barrier, *arguments)
        )
        for i in range(count)
    ]
    try:
        for process in processes:
            process.start()
        collected = {}
        while len(collected) < count:
            if any(process.exitcode for process in processes):
                sys.exit("an island crashed")
            collected.update([results.get()] if not results.empty() else [])
            time.sleep(0.1)
        return [collected[index] for index in range(count)]
    finally:
        for process in processes:
            process.kill()


def _main(results, count, island, index, *arguments):
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // count, 1))
    results.put((index, island(index, *arguments)))
    time.sleep(3600)  # Peers may still be reading from this process's sockets.


def print_table(header, rows):
    """As Markdown, ready for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
