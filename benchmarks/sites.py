"""Runs the commands of docs/guides/sites.md, as written, with each site in a network namespace.

    sudo .venv/bin/python benchmarks/sites.py [KEY=VALUE ...]

It needs Linux, root, iproute2, Debian's vde-switch and vde-wirefilter, and the model in the cache:
the namespaces reach nothing but one another. Any settings are added to `doctor` and `run`.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

GUIDE = Path(__file__).parents[1] / "docs" / "guides" / "sites.md"
SITES = {"aws-east": "10.0.1.10", "aws-west": "10.0.2.10", "azure": "10.0.3.10"}
LIMIT_SECONDS = 1800


@dataclass(frozen=True)
class Site:
    name: str
    namespace: str
    folder: Path

    def start(self, stack: ExitStack, command: str) -> subprocess.Popen:
        """Runs a line of the guide here, with its output in <command>.log."""
        peers = " ".join(f"--peer {ip}" for name, ip in SITES.items() if name != self.name)
        environment = os.environ | {
            "ISLAND": self.name,
            "PEERS": peers,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // len(SITES), 1)),
            "WANDB_MODE": "offline",
        }
        with self.log(command).open("w") as log:
            options = {"cwd": self.folder, "env": environment, "stdout": log, "stderr": log}
            return spawn(stack, self.namespace, "sh", "-c", f"exec {command}", **options)

    def log(self, command: str) -> Path:
        return self.folder / f"{command.split()[1]}.log"

    def bytes_on_the_wire(self) -> int:
        (link,) = json.loads(call(f"ip -n {self.namespace} -j -s link show eth0"))
        return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def call(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def spawn(stack: ExitStack, namespace: str, *command: str, **options) -> subprocess.Popen:
    """Starts a process that ends with the stack. Its input stays open, as the vde tools need."""
    options = {"stdout": subprocess.DEVNULL, "stdin": subprocess.PIPE} | options
    process = subprocess.Popen(["ip", "netns", "exec", namespace, *command], **options)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def add_namespace(stack: ExitStack, role: str) -> str:
    name = f"diloco-{os.getpid()}-{role}"
    call(f"ip netns add {name}")
    stack.callback(call, f"ip netns delete {name}")
    call(f"ip -n {name} link set lo up")
    return name


@contextmanager
def network(folder: Path, mbit: float, delay_ms: float) -> Iterator[list[Site]]:
    """Each site's link: eth0 - tbf - bridge - tap - wirefilter - tap - the shared bridge."""
    with ExitStack() as stack:
        hub = add_namespace(stack, "hub")
        call(f"ip -n {hub} link add wan up type bridge")
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sites = []
        for i, (name, address) in enumerate(SITES.items()):
            site = add_namespace(stack, name)
            call(f"ip -n {hub} link add site{i} up type bridge")
            call(f"ip -n {hub} link add veth{i} type veth peer name eth0 netns {site}")
            call(f"ip -n {hub} link set veth{i} master site{i} up")
            call(f"ip -n {site} address add {address}/16 dev eth0")
            # One segment at a time, so that the counters include every packet's headers.
            call(f"ip -n {site} link set eth0 gso_max_segs 1 up")
            for namespace, device in ((site, "eth0"), (hub, f"veth{i}")):
                shape = f"tbf rate {mbit}mbit burst 64kb latency 200ms"
                call(f"tc -n {namespace} qdisc add dev {device} root {shape}")
            for tap, bridge in ((f"near{i}", f"site{i}"), (f"far{i}", "wan")):
                call(f"ip -n {hub} tuntap add {tap} mode tap")
                call(f"ip -n {hub} link set {tap} master {bridge} txqueuelen 10000 up")
            switch = sockets / name
            spawn(stack, hub, "vde_switch", "--hub", "--tap", f"near{i}", "--sock", str(switch))
            deadline = time.monotonic() + 30
            while not (switch / "ctl").exists():
                if time.monotonic() > deadline:
                    sys.exit("vde_switch did not start")
                time.sleep(0.05)
            # A packet crosses two sites' links, so each adds half the delay.
            wire = ("-v", f"{switch}:tap://far{i}", "-d", str(delay_ms / 2))
            spawn(stack, hub, "wirefilter", *wire, stderr=subprocess.DEVNULL)
            (folder / name).mkdir(parents=True)
            sites.append(Site(name, site, folder / name))
        yield sites


def everywhere(stack: ExitStack, sites: list[Site], command: str) -> None:
    print(f"\n$ {command}", flush=True)
    processes = [site.start(stack, command) for site in sites]
    codes = [process.wait(LIMIT_SECONDS) for process in processes]
    for site, code in zip(sites, codes, strict=True):
        if code or site is sites[-1]:
            print(f"--- {site.name}\n{site.log(command).read_text()}", flush=True)
    if any(codes):
        sys.exit(f"exit codes {codes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--mbit", type=float, default=50, help="each link's rate, each way")
    parser.add_argument("--delay-ms", type=float, default=80, help="one way, between two sites")
    args = parser.parse_args()
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc", "vde_switch", "wirefilter"))):
        sys.exit("this needs root, and: apt-get install iproute2 vde-switch vde-wirefilter")

    keygen, lighthouse, doctor, run = re.findall(r"^ *(diloco-sparse .*)", GUIDE.read_text(), re.M)
    extra = f" {shlex.join(args.settings)}".rstrip()
    folder = Path("runs", time.strftime("sites-%Y%m%d-%H%M%S")).absolute()
    with network(folder, args.mbit, args.delay_ms) as sites, ExitStack() as stack:
        first, *others = sites
        everywhere(stack, [first], keygen)
        for site in others:
            shutil.copy(first.folder / "run.key", site.folder)
        print(f"$ {lighthouse}")
        server = first.start(stack, lighthouse)
        while server.poll() is None and not first.log(lighthouse).read_text():
            time.sleep(0.1)
        everywhere(stack, sites, doctor + extra)
        before, started = [site.bytes_on_the_wire() for site in sites], time.monotonic()
        everywhere(stack, sites, run + extra)
        seconds = time.monotonic() - started
        counted = [site.bytes_on_the_wire() - b for site, b in zip(sites, before, strict=True)]

    print(f"{'site':<10}{'loss':>18}{'reported':>12}{'kernel':>12}{'dense':>12}{'sync':>8}  digest")
    digests = set()
    for site, kernel in zip(sites, counted, strict=True):
        (summary,) = site.folder.glob("runs/*/*/summary.json")
        (arm,) = json.loads(summary.read_text())["arms"]
        loss = " -> ".join(f"{arm['curve'][at]['held_out_loss']:.4f}" for at in (0, -1))
        sizes = (arm["bytes_moved"], kernel, arm["dense_bytes"])
        megabytes = "".join(f"{size / 1e6:>9,.1f} MB" for size in sizes)
        digests.add(digest := arm["digests"][site.name])
        print(f"{site.name:<10}{loss:>18}{megabytes}{arm['sync_seconds']:>6.1f} s  {digest}")
    print(f"{seconds:.0f} s in all; the output is in {folder}")
    if len(digests) > 1:
        sys.exit("the sites ended with different weights")


if __name__ == "__main__":
    main()
