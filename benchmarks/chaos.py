"""Trains islands through a seeded schedule of faults, with no operator but a restart loop.

Each island is a process in its own network namespace, and a round needs a majority. An arm is
`torchft`, or a compressor with any of `+overlap`, `+fragments` and `+bucket`, which puts an S3
server in place of the lighthouse. `+sgd` puts an outer SGD in place of the own outer step. With
`+calm` no fault strikes it, which gives the loss to compare with. The exit status is 1 if one of
ours hangs, crashes, ends diverged or non-finite, counts an update twice, or admits an intruder.
"""

import argparse
import ctypes
import json
import math
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import chaos_island
import testbed
from flaky_s3 import Faults, FlakyS3
from testbed import shell
from torchft.coordination import LighthouseServer

NAMES = "abcdefgh"
HUB = "10.77.0.1"
INTRUDERS = ["foreign island", "wrong newcomer"]
"""One more island, which must be refused. Stock torchft has nothing to refuse it by."""
KINDS = ["kill -9", "SIGSTOP", "partition", "lighthouse restart", "rejoin from nothing"]
KINDS += ["NaN", "garbage", *INTRUDERS]
STORE_FAULTS = {
    "store outage": Faults(down=True),
    "lost answers": Faults(lost_answers=0.3),
    "throttling and lag": Faults(throttled=0.3, lag=0.2),
}
BUCKET_KINDS = [kind for kind in KINDS if "lighthouse" not in kind] + [*STORE_FAULTS, "all killed"]
HANG_SECONDS = 90
NEW_NET, NEW_UTS = 0x40000000, 0x04000000


class Fault(NamedTuple):
    round: int
    kind: str
    island: int
    offset: float
    """Seconds after the round, so that faults strike every phase."""
    seconds: float


def schedule(seed, rounds, count, islands, possible):
    rng = random.Random(seed)
    kinds = [possible[i % len(possible)] for i in range(count)]
    rng.shuffle(kinds)
    return [
        Fault(
            rounds * i // (count + 1),
            kind,
            rng.randrange(islands),
            rng.random() / 8,
            rng.uniform(0.3, 4),
        )
        for i, kind in enumerate(kinds, 1)
    ]


def enter(holder, log, main, *arguments):
    """An island's entry point: move into the namespace that `holder` keeps alive."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.setns(os.open(f"/proc/{holder}/ns/net", os.O_RDONLY), NEW_NET) or libc.unshare(NEW_UTS):
        raise OSError(ctypes.get_errno(), "cannot enter the island's namespace")
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    main(*arguments)


def serve_lighthouse(quorum):
    _server = LighthouseServer(
        bind=f"{HUB}:29510", min_replicas=quorum, join_timeout_ms=2000, heartbeat_timeout_ms=1000
    )
    signal.pause()


def build_network(stack, islands):
    """Returns, for each island, the id of a process in its namespace."""
    shell("ip link add hub type bridge")
    shell(f"ip address add {HUB}/24 dev hub")
    shell("ip link set hub address 02:00:00:00:00:01 up")
    holders = []
    for index in range(islands):
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=PIPE, stdout=PIPE
        )
        stack.enter_context(holder).stdout.readline()
        holders.append(holder.pid)
        shell(f"ip link add port{index} type veth peer name eth0 netns {holder.pid}")
        shell(f"ip link set port{index} master hub up")
        for command in (
            f"address add {host(index)}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            shell(f"nsenter -t {holder.pid} -n ip {command}")
    return holders


def host(index):
    return f"10.77.0.{10 + index}"


class Run:
    """One arm's processes, and the faults that can strike them."""

    def __init__(self, arm, holders, folder):
        """The last of the `holders` is for intruders."""
        self.arm, self.folder = arm, folder
        *holders, self.spare_holder = holders
        self.holders, self.intruders = holders, []
        self.names = NAMES[: len(holders)]
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["chaos_island", "torch._dynamo"])
        self.periods = self.context.RawArray("i", len(holders))
        self.settled = self.context.RawArray("i", len(holders))
        self.islands, self.crashes, self.rows = {}, 0, []
        self.mends = {}
        """For each island, or the server, that is under a fault: when and how that ends."""
        self.logs = [(folder / f"{name}.jsonl").open("w+") for name in self.names]
        self.unread = dict.fromkeys(self.names, "")
        self.store = self.lighthouse = None
        if "+bucket" in arm:
            self.store = FlakyS3(HUB).__enter__()
            self.meeting = self.store.options()
        else:
            self.start_lighthouse()
            self.meeting = f"http://{HUB}:29510"
        for index in range(len(holders)):
            self.start(index)

    def start_lighthouse(self):
        quorum = chaos_island.majority(len(self.names))
        self.lighthouse = self.context.Process(target=serve_lighthouse, args=[quorum])
        self.lighthouse.start()

    def start(self, index):
        island = index, NAMES[index], host(index), self.meeting, self.folder
        arguments = chaos_island.main, *island, self.periods, self.settled, self.arm
        self.islands[index] = self.spawn(self.holders[index], NAMES[index], *arguments)

    def spawn(self, holder, name, *arguments):
        log = self.folder / f"{name}.log"
        process = self.context.Process(target=enter, args=(holder, log, *arguments))
        process.start()
        return process

    def intrude(self, kind):
        """Start an intruder, unless the last one is still there."""
        if any(process.is_alive() for process in self.intruders):
            return False
        count, variant = len(self.names), len(self.intruders)
        where = "intruder", host(count), self.meeting
        arguments = chaos_island.intrude, kind, *where, count, self.arm, variant
        self.intruders.append(self.spawn(self.spare_holder, "intruder", *arguments))
        return True

    def strike(self, fault):
        """Begin a fault, unless its target is still under another."""
        if fault.kind in INTRUDERS:
            return self.intrude(fault.kind)
        if fault.kind == "all killed":
            return self.kill_all(fault)
        index, name = fault.island, NAMES[fault.island]
        target = "server" if fault.kind in ("lighthouse restart", *STORE_FAULTS) else index
        process = self.islands[index]
        if target in self.mends or not process.is_alive():
            return False
        time.sleep(fault.offset)
        if fault.kind in ("NaN", "garbage"):
            (self.folder / f"{name}.{fault.kind}").touch()
            return True
        if fault.kind == "SIGSTOP":
            os.kill(process.pid, signal.SIGSTOP)
            mend = os.kill, process.pid, signal.SIGCONT
        elif fault.kind == "partition":
            shell(f"ip link set port{index} nomaster")
            mend = shell, f"ip link set port{index} master hub"
        elif fault.kind in STORE_FAULTS:
            self.store.faults = STORE_FAULTS[fault.kind]
            mend = setattr, self.store, "faults", Faults()
        elif fault.kind == "lighthouse restart":
            self.lighthouse.kill()
            self.lighthouse.join()
            mend = (self.start_lighthouse,)
        else:
            process.kill()
            process.join()
            if fault.kind == "rejoin from nothing":
                (self.folder / f"{name}.pt").unlink(missing_ok=True)
            mend = self.start, index
        self.mends[target] = time.time() + fault.seconds, mend
        return True

    def kill_all(self, fault):
        """Kill every island at once. Half of the time, all their disks are lost too."""
        if self.mends.keys() & self.islands.keys():
            return False
        time.sleep(fault.offset)
        for process in self.islands.values():
            process.kill()
        for index, process in self.islands.items():
            process.join()
            if fault.island % 2:
                (self.folder / f"{NAMES[index]}.pt").unlink(missing_ok=True)
            self.mends[index] = time.time() + fault.seconds, (self.start, index)
        return True

    def tend(self):
        """End the faults that are over, restart what crashed, and read the islands' logs."""
        for target, (end, (mend, *arguments)) in list(self.mends.items()):
            if time.time() >= end:
                del self.mends[target]
                mend(*arguments)
        for index, process in self.islands.items():
            if process.exitcode and index not in self.mends:
                self.crashes += 1
                self.start(index)
        for name, log in zip(self.names, self.logs, strict=True):
            # A line may be half written: for now, or for good if its island was killed.
            *lines, self.unread[name] = (self.unread[name] + log.read()).split("\n")
            self.rows += [json.loads(line[line.rindex("{") :]) | {"name": name} for line in lines]

    def close(self):
        for process in filter(None, (*self.islands.values(), *self.intruders, self.lighthouse)):
            process.kill()
            process.join()
        if self.store:
            self.store.__exit__()
        for index in self.islands:
            shell(f"ip link set port{index} master hub")


def endure(run, faults, rounds):
    """Returns the faults that struck, with their times, and whether the run hung."""
    struck, waiting, last = [], list(faults), run.folder / "last-round"
    began = time.time()
    while run.mends or any(process.exitcode != 0 for process in run.islands.values()):
        run.tend()
        latest = {row["name"]: row for row in run.rows}
        front = max((row["round"] for row in latest.values()), default=0)
        if waiting and front >= waiting[0].round and run.strike(waiting[0]):
            struck.append((time.time(), waiting.pop(0)))
        everyone_back = sum(row["round"] > front - 2 for row in latest.values()) == len(run.names)
        intruding = any(process.is_alive() for process in run.intruders)
        if not (waiting or run.mends or intruding or last.exists()) and everyone_back:
            (draft := last.with_suffix(".draft")).write_text(str(max(rounds, front + 20)))
            draft.replace(last)
        if time.time() - (run.rows[-1]["time"] if run.rows else began) > HANG_SECONDS:
            return struck, True
        time.sleep(0.01)
    run.tend()
    return struck, False


def judge(run, struck, hung):
    """Returns the figures of a run, and whether it passed."""
    rows = sorted(run.rows, key=lambda row: row["time"])
    first_seen, versions = {}, defaultdict(set)
    for row in rows:
        first_seen.setdefault(row["round"], row["time"])
        versions[row["round"]].add(row["weights"])
    forked = [len(versions[round]) > 1 for round in sorted(versions)]
    longest_fork = max(map(len, "".join("-x"[flag] for flag in forked).split("-")))
    finals = [row for row in rows if row.get("final")]
    identical = len(finals) == len(run.names) and len({row["weights"] for row in finals}) == 1
    twice = len({cell for row in rows for cell in row.get("twice", [])})
    poisoned = next((row["round"] for row in rows if not math.isfinite(row["loss"])), None)
    refused = sum(process.exitcode == chaos_island.REFUSED for process in run.intruders)
    last_losses = [row["loss"] for row in rows if row["round"] > max(first_seen) - 20]
    heals = Counter(row.get("healed") for row in rows)

    count = len(run.names)
    begun = {
        chaos_island.cell(p + 1, i, count) for i in range(count) for p in range(run.periods[i])
    }
    counted = set(finals[0]["counted"] if finals else ())
    sound = begun - {cell for row in rows for cell in row.get("spoilt", [])}

    # A fault's stall is the longest time without a new round that ends before the next fault.
    gaps = [(end, end - start) for start, end in pairwise(sorted(first_seen.values()))]
    stalls = defaultdict(list)
    for (begin, fault), (until, _) in pairwise([*struck, (math.inf, None)]):
        mine = [gap for end, gap in gaps if begin < end <= until]
        stalls[fault.kind].append(max(mine, default=0.0))
    figures = {
        "Rounds": max(first_seen),
        "Faults": len(struck),
        "Seconds": round(rows[-1]["time"] - rows[0]["time"]),
        "Hung": hung,
        "Crashes that no fault asked for": run.crashes,
        "Final weights identical": identical,
        "Longest fork, in rounds": longest_fork,
        "Updates counted twice": twice,
        "Periods of inner steps kept": f"{len(counted) / len(begun):.1%}",
        "Of those that were not killed or poisoned": f"{len(counted & sound) / len(sound):.1%}",
        "Shared weights non-finite from round": poisoned or "never",
        "Held-out loss": f"{rows[0]['loss']:.3f} to {statistics.mean(last_losses):.4f}",
        "Intruders refused": f"{refused} of {len(run.intruders)}",
        "Updates that sat out as outliers": sum(row.get("outlier", False) for row in rows),
        "Heals by replay, by copy": ""
        if run.arm == "torchft"
        else f"{heals['replay']}, {heals['copy']}",
    } | {
        f"Stall after {kind}, median and worst, s": (
            f"{statistics.median(stalls[kind]):.1f}, {max(stalls[kind]):.1f}"
        )
        for kind in dict.fromkeys(KINDS + BUCKET_KINDS)
        if stalls[kind]
    }
    admitted = len(run.intruders) - refused
    return figures, identical and not (hung or run.crashes or twice or poisoned or admitted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=["visible", "torchft"])
    parser.add_argument("--islands", type=int, default=3, choices=range(3, len(NAMES) + 1))
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=108)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder to keep the islands' logs in")
    options = parser.parse_args()
    testbed.isolate()

    columns, failed = [], False
    with ExitStack() as stack:
        holders = build_network(stack, options.islands + 1)
        root = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for arm in options.arms:
            (root / arm).mkdir(parents=True)
            run = Run(arm, holders, root / arm)
            try:
                kinds = BUCKET_KINDS if "+bucket" in arm else KINDS
                sizes = options.rounds, options.faults, options.islands
                faults = schedule(options.seed, *sizes, kinds)
                spared = kinds if "+calm" in arm else INTRUDERS if arm == "torchft" else []
                faults = [fault for fault in faults if fault.kind not in spared]
                figures, passed = judge(run, *endure(run, faults, options.rounds))
            finally:
                run.close()
            columns.append(figures)
            failed |= not passed and arm != "torchft"
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[label, *(column.get(label, "") for column in columns)] for label in labels]
    testbed.print_table(["", *(f"`{arm}`" for arm in options.arms)], rows)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
