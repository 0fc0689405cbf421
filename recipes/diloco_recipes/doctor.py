"""`doctor`: checks a site before a long run, and suggests a cure for each failure.

With `--peer`, each doctor listens on the ports that its island will use, and on an ephemeral one,
as Gloo does. It sends each peer its `_Card` and some noise to time, and takes nothing in.
"""

import os
import secrets
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from timeit import timeit
from typing import Literal, NamedTuple

import msgspec

from diloco_recipes.config import read_key, read_key_to_train
from diloco_recipes.corpus import HELD_OUT, checksum
from diloco_recipes.errors import InputError, how_to_install, one_line
from diloco_recipes.network import dial
from diloco_recipes.runs import as_started, file_digest
from diloco_recipes.schema import Config, flatten, is_loopback, join_address, split_address
from diloco_recipes.sources import find_data
from diloco_sparse import Bucket, DiLoCoError, address_facing
from diloco_sparse.keys import NO_KEY, fingerprint
from diloco_sparse.store import ObjectStore

_NOISE_BYTES, _SLOW_MBITS = 2**22, 5
_SHARED_SETTINGS = (
    *("islands", "ranks", "parallel", "rounds", "compressor", "weight", "name", "seed", "outer."),
    *("lora.rank", "lora.alpha", "lora.targets", "fragments", "fragment_sync_delay"),
    *("reject_outliers", "balance_steps", "site.min_islands", "data.seq_len"),
)
_DATA = "the data's checksum"
_MAY_DIFFER = {
    _DATA: "if each site has its own data, give all one data.held_out; if not, copy it again",
    "seed": "make it the same, unless each site has its own data",
}


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    topic: str
    text: str
    cure: str = ""


class _Card(msgspec.Struct):
    """What a site tells its peers about itself. None of it is secret."""

    island: str
    shared: dict[str, str]
    """What every site must agree on."""
    ports: dict[str, int] = {}


def examine(config: Config, peers: Sequence[str], wait: float) -> Iterator[Finding]:
    """Check this site, and its bucket or the path to each of `peers`, where `doctor` also runs."""
    if (site := config.site).island is None:
        raise InputError("doctor checks a site: give its recipe a site.bucket or site.lighthouse")
    if site.bucket is not None and peers:
        raise InputError("--peer: sites that meet in a bucket need no link to one another")
    addresses = [split_address(peer, site.port) for peer in peers]
    card = _Card(site.island, _shared_settings(as_started(config)))
    yield (key := _check_key(config, card.shared))
    yield _check_data(config, card.shared)
    if site.lighthouse is not None:
        yield _check_versions(card.shared)
        yield _check_lighthouse(*split_address(site.lighthouse))
        if 2 * config.min_islands <= len(config.island_names):
            text = f"{config.min_islands} of {len(config.island_names)} islands is not a majority"
            yield Finding("warn", "quorum", text, "raise site.min_islands, or two halves can fork")
        with ExitStack() as stack:
            yield from _check_network(config, card, addresses, wait, stack)
    elif key.verdict != "FAIL":
        yield from _check_bucket(str(site.bucket), site.island, read_key(config) or NO_KEY)


def _shared_settings(config: Config) -> dict[str, str]:
    settings = flatten(config) | {f"outer.{k}": v for k, v in config.resolved()["outer"].items()}
    shared = {k: v for k, v in settings.items() if k.startswith(_SHARED_SETTINGS)}
    shared |= {k: v for k, v in settings.items() if k.startswith(config.compressor)}
    shared["model"] = Path(config.model).name  # Its folder may be anywhere.
    shared["site.min_islands"] = config.min_islands
    shared["data.held_out_sequences"] = config.data.held_out_sequences or HELD_OUT
    return {key: str(value) for key, value in shared.items()}


def _check_key(config: Config, shared: dict[str, str]) -> Finding:
    try:
        key = read_key_to_train(config)
    except InputError as error:
        cure = "run `diloco-sparse keygen run.key` once, copy it to every site, and set key_file"
        return Finding("FAIL", "key", str(error), cure)
    shared["the key"] = fingerprint(key)
    path = key and config.key_file and Path(config.key_file).expanduser()
    if path and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return Finding("warn", "key", "other users can read the file", f"chmod 600 {path}")
    return Finding("ok", "key", f"fingerprint {fingerprint(key)}")


def _check_data(config: Config, shared: dict[str, str]) -> Finding:
    try:
        files = [path for source in find_data(config) for path in source.files]
    except InputError as error:
        return Finding("FAIL", "data", str(error), "copy the data here, or correct the path")
    shared[_DATA] = checksum("".join(map(file_digest, files)).encode()) if files else "none"
    return Finding("ok", "data", f"checksum {shared[_DATA]}" if files else "no file is needed")


def _check_versions(shared: dict[str, str]) -> Finding:
    try:
        import_module("torchft")
    except ImportError as error:
        text = f"torchft does not import: {one_line(error)}"
        return Finding("FAIL", "versions", text, how_to_install("torchft"))
    # Gloo's handshake changes between releases of torch, but not between its CPU and GPU builds.
    names = "diloco-sparse", "torchft", "torch"
    shared |= {name: ".".join(version(name).split(".")[:2]) for name in names}
    return Finding("ok", "versions", ", ".join(f"{name} {version(name)}" for name in names))


def _check_lighthouse(host: str, port: int) -> Finding:
    address, page = join_address(host, port), b""
    try:
        with dial((host, port)) as connection, suppress(OSError):
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            page = connection.makefile("rb").read(2**16)
    except OSError as error:
        cure = (
            f"on that machine, run `diloco-sparse lighthouse {address} --min-islands N`, and allow "
            f"TCP port {port} from this site; check its name and the routes"
        )
        return Finding("FAIL", "lighthouse", f"{address}: {one_line(error)}", cure)
    if b"lighthouse" not in page.lower():
        return Finding("FAIL", "lighthouse", f"{address} is not a lighthouse", "check the port")
    return Finding("ok", "lighthouse", f"{address} answers")


def _check_network(
    config: Config, card: _Card, peers: list[tuple[str, int]], wait: float, stack: ExitStack
) -> Iterator[Finding]:
    site, lighthouse = config.site, split_address(str(config.site.lighthouse))
    cure = "set site.host to this machine's private address; islands cannot talk through NAT"
    try:
        host = site.host or address_facing(*lighthouse)
        family = socket.getaddrinfo(host, None)[0][0]
        listeners = {"an ephemeral port": socket.create_server((host, 0), family=family)}
    except (OSError, ValueError) as error:
        yield Finding("FAIL", "address", one_line(error), f"check the VPN and routes, or {cure}")
        return
    stack.enter_context(listeners["an ephemeral port"])
    if is_loopback(host):
        verdict: Literal["warn", "FAIL"] = "warn" if is_loopback(lighthouse[0]) else "FAIL"
        yield Finding(verdict, "address", f"no other machine can reach {host}", cure)
    else:
        yield Finding("ok", "address", f"peers will reach this island at {host}")
    for key, port in (("site.port", site.port), ("site.store_port", site.store_port)):
        try:
            listeners[key] = stack.enter_context(socket.create_server((host, port), family=family))
        except OSError as error:
            yield Finding("FAIL", "port", one_line(error), f"free that port, or change {key}")
            return
        yield Finding("ok", "port", f"{port} is free ({key})")
    if not peers:
        cure = "run doctor at every site at once, with --peer HOST for each of the others"
        yield Finding("warn", "peers", "no link to another site was tested", cure)
    (door := listeners.pop("site.port")).settimeout(wait)
    card.ports = {key: listener.getsockname()[1] for key, listener in listeners.items()}
    deadline, names = time.monotonic() + wait, [card.island]
    for _ in peers:
        stack.enter_context(ThreadPoolExecutor()).submit(_greet, door, card, wait)
    for peer in peers:
        yield from _check_peer(*peer, card, names, deadline)


def _greet(listener: socket.socket, card: _Card, wait: float) -> None:
    """Answer one peer, and keep the ports open until it hangs up."""
    with listener.accept()[0] as connection:
        connection.settimeout(wait)
        connection.sendall(msgspec.json.encode(card) + b"\n" + os.urandom(_NOISE_BYTES))
        connection.recv(1)


def _check_peer(
    host: str, port: int, ours: _Card, names: list[str], deadline: float
) -> Iterator[Finding]:
    """Compare settings with a peer and test the link. Adds the peer to `names` if it answers."""
    # Each stage says what a failure in it would mean.
    problem = f"no doctor answers on port {port}"
    cure = f"run doctor there at the same time, and allow TCP port {port} from this site"
    try:
        with dial((host, port), deadline - time.monotonic()) as link, link.makefile("rb") as stream:
            theirs = msgspec.json.decode(stream.readline(2**20), type=_Card)
            problem, cure = "a transfer stalled", "large packets are lost: lower the tunnel's MTU"
            start, received = time.perf_counter(), len(stream.read(_NOISE_BYTES))
            mbits = 8e-6 * received / (time.perf_counter() - start)
            yield from _compare(ours, theirs, names)
            for key, number in theirs.ports.items():
                what = f"TCP port {number}" if key.startswith("site.") else "every high TCP port"
                problem, cure = f"cannot reach port {number}", f"allow {what} in its firewall"
                start = time.perf_counter()
                dial((host, number)).close()
            delay = time.perf_counter() - start
    except (OSError, msgspec.DecodeError) as error:
        yield Finding("FAIL", host, f"{problem}: {one_line(error)}", cure)
        return
    text = f"{mbits:,.1f} Mbit/s from it, {1000 * delay:.0f} ms round trip"
    if mbits < _SLOW_MBITS:
        yield Finding("warn", theirs.island, text, "raise site.timeout, and sync_every")
    else:
        yield Finding("ok", theirs.island, text)


def _compare(ours: _Card, theirs: _Card, names: list[str]) -> Iterator[Finding]:
    if (peer := theirs.island) in names:
        yield Finding("FAIL", peer, f"a second site is {peer}", "give each its own site.island")
    names.append(peer)
    different = [key for key, own in ours.shared.items() if theirs.shared.get(key, own) != own]
    for key in different:
        text = f"{key} is {theirs.shared[key]} there, and {ours.shared[key]} here"
        cure = _MAY_DIFFER.get(key, f"make {key} the same at every site")
        yield Finding("warn" if key in _MAY_DIFFER else "FAIL", peer, text, cure)
    if not different:
        yield Finding("ok", peer, "has the same versions, key, data and settings")


def _check_bucket(url: str, island: str, key: bytes | str) -> Iterator[Finding]:
    """Make every kind of request that a run does, and time them."""
    bucket, path = Bucket(url, read_only=True), f"doctor/{secrets.token_hex(8)}"
    try:
        bucket.check(key)
        store, noise, sites = ObjectStore(url), os.urandom(_NOISE_BYTES), bucket.sites(key)
        yield Finding("ok", "bucket", f"{store.name} honours create-only puts")
        try:
            up = timeit(lambda: store.upload(path, memoryview(noise)), number=1)
            down = timeit(lambda: store.fetch(path, len(noise)), number=1)
            delay = timeit(lambda: store.listing("doctor"), number=1)
        finally:
            store.delete(path)
    except (DiLoCoError, FileNotFoundError) as error:
        cure = "check site.bucket and its key, and that this site may get, put, list and delete"
        yield Finding("FAIL", "bucket", str(error), cure)
        return
    speeds = f"{8e-6 * len(noise) / up:,.0f} Mbit/s up, {8e-6 * len(noise) / down:,.0f} down"
    yield Finding("ok", "link", f"{speeds}, and {1000 * delay:.0f} ms for a request")
    if island in (running := [site.name for site in sites if site.is_beating]):
        yield Finding("FAIL", "run", f"{island} is running", "give each site its own site.island")
    else:
        round = max((site.round for site in sites), default=0)
        yield Finding("ok", "run", f"at round {round}, with {len(running)} sites running")
