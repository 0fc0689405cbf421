"""Checks a site before a long run, and suggests a fix for each failure."""

import errno
import hashlib
import os
import secrets
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from diloco_recipes import probe
from diloco_recipes.config import read_key, read_key_to_train
from diloco_recipes.corpus import HELD_OUT
from diloco_recipes.errors import InputError, how_to_install, one_line
from diloco_recipes.island import NO_TORCHFT, has_torchft
from diloco_recipes.runs import as_started
from diloco_recipes.schema import Config, flatten, is_loopback, join_address, split_address
from diloco_recipes.sources import find_data
from diloco_sparse import DiLoCoError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.exchange.manager import address_facing
from diloco_sparse.keys import fingerprint
from diloco_sparse.status import is_beating
from diloco_sparse.store import ObjectStore
from diloco_sparse.wire.envelope import VERSION

_TRIAL_BYTES = 2**22
CONNECT_SECONDS = 5.0
SLOW_BITS_PER_SECOND = 5e6
_DATA = "the data's checksum"
_SHARED_SETTINGS = (
    *("islands", "ranks", "parallel", "rounds", "compressor", "weight", "lora.rank", "lora.alpha"),
    *("lora.targets", "fragments", "fragment_sync_delay", "name", "reject_outliers"),
    "balance_steps",
)


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    topic: str
    text: str
    cure: str = ""


def examine(config: Config, peers: Sequence[str], wait: float) -> Iterator[Finding]:
    """Check this site, and its bucket or the path to each of `peers`, where `doctor` also runs."""
    site = config.site
    if site.island is None:
        raise InputError(
            "doctor checks a site: give it the site's recipe, with site.bucket or site.lighthouse"
        )
    if site.bucket is not None and peers:
        raise InputError("--peer: sites that meet in a bucket need no link to one another")
    addresses = [split_address(peer, site.port) for peer in peers]
    shared = _shared_settings(as_started(config))
    if site.bucket is None:
        yield _check_versions(shared)
    yield (key := _check_key(config, shared))
    yield _check_data(config, shared)
    if site.lighthouse is None:
        if key.verdict != "FAIL":
            yield from _check_bucket(str(site.bucket), site.island, read_key(config))
        return
    lighthouse = split_address(site.lighthouse)
    yield _check_lighthouse(*lighthouse)
    if 2 * config.min_islands <= len(config.island_names):
        text = f"{config.min_islands} of {len(config.island_names)} islands is not a majority"
        yield Finding("warn", "quorum", text, "raise site.min_islands, or two halves can fork")

    try:
        host = site.host or address_facing(*lighthouse)
    except ValueError as error:
        yield Finding("FAIL", "address", str(error), "check site.lighthouse, the VPN and routes")
        return
    yield (address := _check_address(host, lighthouse[0]))
    if address.verdict == "FAIL":
        return
    ports = {"site.port": site.port, "site.store_port": site.store_port}
    findings = [_check_port(host, key, port) for key, port in ports.items()]
    yield from findings
    if any(finding.verdict == "FAIL" for finding in findings):
        return
    if not addresses:
        cure = "run doctor at every site at once, with --peer HOST for each of the others"
        yield Finding("warn", "peers", "no link to another site was tested", cure)
        return

    info = probe.SiteInfo(site.island, shared, ports | {"an ephemeral port": 0})
    with probe.answer_probes(host, info) as done:
        deadline = time.monotonic() + wait
        names = [site.island]
        for peer in addresses:
            yield from _check_peer(*peer, info, names, deadline)
        # Keep serving: the peers that answered may still be testing their side of the link.
        deadline = time.monotonic() + wait
        for _ in names[1:]:
            done.acquire(timeout=max(deadline - time.monotonic(), 0))


def _shared_settings(config: Config) -> dict[str, str]:
    """The settings that all sites must agree on, as text."""
    settings = flatten(config)
    shared = {key: settings[key] for key in _SHARED_SETTINGS}
    shared |= {key: value for key, value in settings.items() if key.startswith(config.compressor)}
    outer = config.resolved()["outer"]
    shared |= {f"outer.{key}": outer[key] for key in ("lr", "momentum")}
    # Compare only the model's name, as its folder may be anywhere.
    shared |= {"model": Path(config.model).name, "site.min_islands": config.min_islands}
    # Sites that read the same file must cut it into the same sequences.
    shared["data.seq_len"] = config.data.seq_len
    shared["data.held_out_sequences"] = config.data.held_out_sequences or HELD_OUT
    return {key: str(value) for key, value in shared.items()}


def _check_versions(shared: dict[str, str]) -> Finding:
    if not has_torchft():
        return Finding("FAIL", "versions", *NO_TORCHFT.split(": "))
    try:
        import torchft  # noqa: F401
    except ImportError as error:
        cure = f"{how_to_install('torchft')}, which picks versions that work together"
        return Finding("FAIL", "versions", f"torchft does not import: {one_line(error)}", cure)
    # Gloo's handshake changes between releases of torch, but not between its CPU and GPU builds.
    torch = ".".join(version("torch").split(".")[:2])
    versions = {"wire format": str(VERSION), "torchft": version("torchft"), "torch": torch}
    shared |= versions
    listed = ", ".join(f"{name} {number}" for name, number in versions.items())
    return Finding("ok", "versions", f"diloco-sparse {version('diloco-sparse')}, {listed}")


def _check_key(config: Config, shared: dict[str, str]) -> Finding:
    make_one = "run `diloco-sparse keygen run.key` once, copy it to every site, and set key_file"
    try:
        key = read_key_to_train(config)
    except InputError as error:
        return Finding("FAIL", "key", str(error), make_one)
    shared["the key"] = fingerprint(key)
    path = key and config.key_file and Path(config.key_file).expanduser()
    if path and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return Finding("warn", "key", "other users can read the file", f"chmod 600 {path}")
    return Finding("ok", "key", f"fingerprint {fingerprint(key)}")


def _check_data(config: Config, shared: dict[str, str]) -> Finding:
    try:
        files = [source.files for source in find_data(config)]
    except InputError as error:
        return Finding(
            "FAIL", "data", str(error), "copy the data to this site, or correct the path"
        )
    checksums = []
    for paths in filter(None, files):
        digest = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda digest=digest: digest)  # type: ignore[misc]
        checksums.append(digest.hexdigest()[:12])
    shared |= {_DATA: " and ".join(checksums) or "none", "seed": str(config.seed)}
    return Finding(
        "ok", "data", f"SHA-256 begins {shared[_DATA]}" if checksums else "no file is needed"
    )


def _check_lighthouse(host: str, port: int) -> Finding:
    address = join_address(host, port)
    try:
        seconds = probe.round_trip_seconds(host, port, CONNECT_SECONDS)
    except socket.gaierror:
        return Finding("FAIL", "lighthouse", f"{host} does not resolve", "use its IP address")
    except ConnectionRefusedError:
        cure = f"on that machine, run `diloco-sparse lighthouse {address} --min-islands N`"
        return Finding("FAIL", "lighthouse", f"nothing listens at {address}", cure)
    except OSError as error:
        cure = f"allow TCP port {port} from this site in that machine's firewall; check the routes"
        return Finding("FAIL", "lighthouse", f"{address}: {one_line(error)}", cure)
    with suppress(OSError):
        if b"lighthouse" in probe.fetch(host, port, "/", CONNECT_SECONDS).lower():
            return Finding("ok", "lighthouse", f"{address} answers in {1000 * seconds:.0f} ms")
    return Finding("FAIL", "lighthouse", f"{address} is not a lighthouse", "check the port")


def _bind(host: str, port: int) -> None:
    socket.create_server((host, port), family=socket.getaddrinfo(host, None)[0][0]).close()


def _check_address(host: str, lighthouse: str) -> Finding:
    cure = "set site.host to this machine's private address; islands cannot talk through NAT"
    try:
        _bind(host, 0)
    except OSError:
        return Finding("FAIL", "address", f"{host} is not an address of this machine", cure)
    if not is_loopback(host):
        return Finding("ok", "address", f"peers will reach this island at {host}")
    verdict: Literal["warn", "FAIL"] = "warn" if is_loopback(lighthouse) else "FAIL"
    return Finding(verdict, "address", f"no other machine can reach {host}", cure)


def _check_port(host: str, key: str, port: int) -> Finding:
    try:
        _bind(host, port)
    except OSError as error:
        first = "stop the program that holds it" if error.errno == errno.EADDRINUSE else "be root"
        return Finding("FAIL", "port", f"{port}: {error.strerror}", f"{first}, or change {key}")
    return Finding("ok", "port", f"{port} is free ({key})")


def _check_peer(
    host: str, port: int, ours: probe.SiteInfo, names: list[str], deadline: float
) -> Iterator[Finding]:
    """Compare settings with a peer and test the link. Adds the peer to `names` if it answers."""
    try:
        theirs = _await_info(host, port, deadline)
    except (OSError, msgspec.DecodeError) as error:
        cure = f"run doctor there at the same time, and allow TCP port {port} from this site"
        yield Finding("FAIL", host, f"no doctor answers on port {port}: {one_line(error)}", cure)
        return
    peer = theirs.island
    if peer in names:
        yield Finding("FAIL", host, f"a second site is {peer}", "give each its own site.island")
    names.append(peer)

    different = [
        key for key, value in ours.shared.items() if theirs.shared.get(key, value) != value
    ]
    for key in different:
        text = f"{key} is {theirs.shared[key]} there, and {ours.shared[key]} here"
        if key == _DATA:
            cure = (
                "if each site has its own data, give all one data.held_out; if not, copy it again"
            )
            yield Finding("warn", peer, text, cure)
        elif key == "seed":
            yield Finding("warn", peer, text, "make it the same, unless each site has its own data")
        else:
            yield Finding("FAIL", peer, text, f"make {key} the same at every site")
    if not different:
        yield Finding("ok", peer, "has the same versions, key, data and settings")

    for name, number in theirs.ports.items():
        try:
            probe.fetch(host, number, "/card", CONNECT_SECONDS)
        except OSError as error:
            what = f"TCP port {number}" if name.startswith("site.") else "every high TCP port"
            cure = f"in that site's firewall, allow {what} from this site"
            yield Finding("FAIL", peer, f"cannot reach {name}, {number}: {one_line(error)}", cure)
    yield _check_link(host, port, peer)
    with suppress(OSError):
        probe.fetch(host, port, "/done", CONNECT_SECONDS)


def _await_info(host: str, port: int, deadline: float) -> probe.SiteInfo:
    retrying = Retrying(
        retry=retry_if_exception_type(OSError),
        stop=stop_after_delay(deadline - time.monotonic()),
        wait=wait_fixed(0.2),
        reraise=True,
    )
    card = retrying(probe.fetch, host, port, "/card", CONNECT_SECONDS)
    return msgspec.json.decode(card, type=probe.SiteInfo)


def _check_link(host: str, port: int, peer: str) -> Finding:
    try:
        delay = probe.round_trip_seconds(host, port, CONNECT_SECONDS)
        speed = probe.bits_per_second(host, port, CONNECT_SECONDS)
    except OSError as error:
        cure = "small packets pass and large ones do not: lower the MTU of the tunnel"
        return Finding("FAIL", peer, f"a transfer stalled: {one_line(error)}", cure)
    text = f"{speed / 1e6:,.1f} Mbit/s from it, {1000 * delay:.0f} ms round trip"
    if speed < SLOW_BITS_PER_SECOND:
        return Finding("warn", peer, text, "raise site.timeout, and sync_every")
    return Finding("ok", peer, text)


def _check_bucket(url: str, island: str, key: bytes | None) -> Iterator[Finding]:
    try:
        objects = RunObjects(url, key)
        objects.require_create_only_puts()
        yield Finding("ok", "bucket", f"{objects.store.name} honours create-only puts")
        yield _check_transfers(objects.store)
    except (DiLoCoError, FileNotFoundError) as error:
        cure = "check site.bucket, and that this site may get, put, list and delete under it"
        yield Finding("FAIL", "bucket", str(error), cure)
        return
    try:
        yield _check_run(objects, island)
    except DiLoCoError as error:
        yield Finding("FAIL", "run", str(error), "use the run's key, or a new path for a new run")


def _check_transfers(store: ObjectStore) -> Finding:
    """Make every kind of request that a run does, and time them."""
    path, data, times = f"doctor/{secrets.token_hex(8)}", os.urandom(_TRIAL_BYTES), []
    try:
        for request in (
            lambda: store.upload(path, memoryview(data)),
            lambda: store.fetch(path, len(data)),
            lambda: store.listing("doctor"),
        ):
            started = time.perf_counter()
            request()
            times.append(time.perf_counter() - started)
    finally:
        store.delete(path)
    up, down = (8e-6 * len(data) / seconds for seconds in times[:2])
    text = f"{up:,.0f} Mbit/s up, {down:,.0f} down, and {1000 * times[2]:.0f} ms for a request"
    return Finding("ok", "link", text)


def _check_run(objects: RunObjects, island: str) -> Finding:
    if objects.manifest() is None:
        return Finding("ok", "run", "none yet; the first site starts it")
    seats = list(filter(None, read_seats(objects)))
    running = sorted(seat.name for seat in seats if is_beating(seat))
    if island in running:
        return Finding("FAIL", "run", f"{island} is running", "give each site its own site.island")
    round = max((seat.round for seat in seats), default=0)
    return Finding("ok", "run", f"at round {round}, with {len(running)} sites running")
