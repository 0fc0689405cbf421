"""Runs the commands of a guide to several sites, as written, with each in a network namespace.

    sudo .venv/bin/python benchmarks/sites.py [--vpn] [KEY=VALUE ...]

By default the sites follow docs/guides/sites.md. They reach moto's S3 server and not one another,
and their Python has no torchft. The same run is then made through torchft, to compare the weights.
With --vpn they follow docs/guides/vpn.md.

It needs Linux, root, iproute2, Debian's vde-switch and vde-wirefilter, and the model in the cache.
Any settings are added to the lines that take them.
"""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

GUIDES = Path(__file__).parents[1] / "docs" / "guides"
STORE = "10.0.0.1"
LOGIN = {
    "AWS_ENDPOINT_URL": f"http://{STORE}:5000",
    "AWS_ALLOW_HTTP": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
SITES = {"aws-east": "10.0.1.10", "aws-west": "10.0.2.10", "azure": "10.0.3.10"}
LIMIT_SECONDS, BIN = 1800, Path(sys.executable).parent


@dataclass(frozen=True)
class Site:
    name: str
    namespace: str
    folder: Path

    def start(self, stack: ExitStack, command: str, programs: Path = BIN) -> subprocess.Popen:
        """Runs a line of the guide here, with its output in <command>.log."""
        peers = " ".join(f"--peer {ip}" for name, ip in SITES.items() if name != self.name)
        environment = (
            os.environ
            | LOGIN
            | {
                "ISLAND": self.name,
                "PEERS": peers,
                "PATH": f"{programs}:{os.environ['PATH']}",
                "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // len(SITES), 1)),
                "WANDB_MODE": "offline",
                "HF_HUB_OFFLINE": "1",
            }
        )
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
def network(folder: Path, mbit: float, delay_ms: float, vpn: bool) -> Iterator[list[Site]]:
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
            if not vpn:  # Isolated ports reach only the bridge's own address.
                call(f"ip -n {hub} link set far{i} type bridge_slave isolated on")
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
        if not vpn:
            serve_bucket(stack, hub)
        yield sites


def serve_bucket(stack: ExitStack, hub: str) -> None:
    call(f"ip -n {hub} address add {STORE}/16 dev wan")
    spawn(stack, hub, str(BIN / "moto_server"), "-H", STORE, stderr=subprocess.DEVNULL)
    create = f"import http.client as h; c = h.HTTPConnection('{STORE}', 5000); "
    create += "c.request('PUT', '/bucket'); assert c.getresponse().status == 200"
    for _ in range(60):
        if not spawn(stack, hub, sys.executable, "-c", create, stderr=subprocess.DEVNULL).wait():
            return
        time.sleep(1)
    sys.exit("moto did not start")


def require_isolation(stack: ExitStack, sites: list[Site]) -> None:
    """A closed port of a site that can be reached would refuse the connection at once."""
    for site, other in itertools.permutations(sites, 2):
        probe = "import errno, socket; s = socket.socket(); s.settimeout(1); "
        probe += f"exit(s.connect_ex(('{SITES[other.name]}', 1)) == errno.ECONNREFUSED)"
        if spawn(stack, site.namespace, sys.executable, "-c", probe).wait():
            sys.exit(f"{site.name} can reach {other.name}")


def install_without_torchft(folder: Path) -> Path:
    """Make an environment that links to all of this one's packages but torchft."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("torchft"):
            (packages / package.name).symlink_to(package)
    command = folder / "bin" / "diloco-sparse"
    command.write_text(f'#!/bin/sh\nexec {folder}/bin/python -m diloco_sparse "$@"\n')
    command.chmod(0o755)
    return command.parent


def everywhere(stack: ExitStack, sites: list[Site], command: str, programs: Path = BIN) -> None:
    print(f"\n$ {command}", flush=True)
    processes = [site.start(stack, command, programs) for site in sites]
    codes = [process.wait(LIMIT_SECONDS) for process in processes]
    for site, code in zip(sites, codes, strict=True):
        if code or site is sites[-1]:
            print(f"--- {site.name}\n{site.log(command).read_text()}", flush=True)
    if any(codes):
        sys.exit(f"exit codes {codes}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--vpn", action="store_true")
    parser.add_argument("--mbit", type=float, default=50, help="each link's rate, each way")
    parser.add_argument("--delay-ms", type=float, default=80, help="a round trip to the store")
    args = parser.parse_args()
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc", "vde_switch", "wirefilter"))):
        sys.exit("this needs root, and: apt-get install iproute2 vde-switch vde-wirefilter")

    guide = (GUIDES / ("vpn.md" if args.vpn else "sites.md")).read_text()
    steps = guide.partition("## Steps")[2].partition("\n## ")[0]
    lines = {line.split()[1]: line for line in re.findall(r"^diloco-sparse .*", steps, re.M)}
    extra = f" {shlex.join(args.settings)}".rstrip()
    folder = Path("runs", time.strftime("sites-%Y%m%d-%H%M%S")).absolute()
    with network(folder, args.mbit, args.delay_ms, args.vpn) as sites, ExitStack() as stack:
        first, *others = sites
        programs = BIN if args.vpn else install_without_torchft(folder / "python")
        everywhere(stack, [first], lines["keygen"], programs)
        for site in others:
            shutil.copy(first.folder / "run.key", site.folder)
        if args.vpn:
            server = first.start(stack, lines["lighthouse"])
            while server.poll() is None and not first.log(lines["lighthouse"]).read_text():
                time.sleep(0.1)
        else:
            require_isolation(stack, sites)
        everywhere(stack, sites, lines["doctor"] + extra, programs)
        before, started = [site.bytes_on_the_wire() for site in sites], time.monotonic()
        everywhere(stack, sites, lines["run"] + extra, programs)
        seconds = time.monotonic() - started
        counted = [site.bytes_on_the_wire() - b for site, b in zip(sites, before, strict=True)]
        if not args.vpn:
            everywhere(stack, [first], lines["status"], programs)
            everywhere(stack, [first], lines["export"] + extra, programs)
            local = " site.bucket=null site.island=null name=torchft eval_every=1000"
            everywhere(stack, [first], lines["run"] + extra + local)

    print(f"{'site':<10}{'loss':>18}{'reported':>12}{'kernel':>12}{'dense':>12}{'sync':>8}  digest")
    logs = (log.read_text() for log in first.folder.glob("*.log"))
    digests = {digest for log in logs for digest in re.findall(r"^digest +(\w+)", log, re.M)}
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
        sys.exit(f"the weights differ: {digests}")
    if not args.vpn:
        print("the export, and the run through torchft, have the same digest")


if __name__ == "__main__":
    main()
