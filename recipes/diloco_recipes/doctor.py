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
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from timeit import timeit
from typing import BinaryIO

import msgspec
from rich.console import Console

from diloco_recipes.config import read_key_to_train
from diloco_recipes.corpus import HELD_OUT, checksum
from diloco_recipes.errors import HOW_TO_INSTALL, InputError, one_line
from diloco_recipes.network import dial
from diloco_recipes.runs import as_started, file_digest
from diloco_recipes.schema import Address, Config, flatten, is_loopback, split_address
from diloco_recipes.sources import find_data
from diloco_sparse import Bucket, DiLoCoError, address_facing
from diloco_sparse.keys import NO_KEY, fingerprint
from diloco_sparse.store import ObjectStore

_NOISE_BYTES, _SLOW_MBITS = 2**22, 5
_STYLES = {"ok": None, "warn": "yellow", "FAIL": "red"}
_SHARED_SETTINGS = ["islands", "ranks", "parallel", "rounds", "compressor", "weight", "name"]
_SHARED_SETTINGS += ["seed", "outer.", "lora.rank", "lora.alpha", "lora.targets", "data.seq_len"]
_SHARED_SETTINGS += ["fragments", "fragment_sync_delay", "reject_outliers", "balance_steps"]
_MAY_DIFFER = {
    "the data's checksum": "copy it again, or if each site has its own give all one data.held_out",
    "seed": "make it the same, unless each site has its own data",
}


class _Card(msgspec.Struct):
    """A site's name, what every site must agree on, and its other ports. None of it is secret."""

    island: str
    shared: dict[str, str]
    ports: list[int] = []


class Doctor:
    def __init__(self, config: Config, console: Console) -> None:
        if config.site.island is None:
            raise InputError("doctor checks a site: give it site.bucket or site.lighthouse")
        self._config, self._console, self._failed = config, console, False
        self._card = _Card(config.site.island, _shared_settings(as_started(config)))
        self._names = [config.site.island]

    def examine(self, peers: Sequence[str], wait: float) -> bool:
        """Check this site, and its bucket or its link to each peer. Returns whether all passed."""
        site, shared = self._config.site, self._card.shared
        if site.bucket is not None and peers:
            raise InputError("--peer: sites that meet in a bucket need no link to one another")
        addresses = [split_address(peer, site.port) for peer in peers]
        with self._checking("data", "copy the data to this site, or correct the path"):
            files = [path for source in find_data(self._config) for path in source.files]
            shared["the data's checksum"] = checksum("".join(map(file_digest, files)).encode())
            self._say("ok", "data", f"{len(files)} local files")
        cure = "run `diloco-sparse keygen run.key` once, copy it to every site, and set key_file"
        with self._checking("key", cure):
            shared["the key"] = fingerprint(key := read_key_to_train(self._config))
            self._say("ok", "key", f"fingerprint {shared['the key']}")
            path = key and self._config.key_file and Path(self._config.key_file).expanduser()
            if path and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
                self._say("warn", "key", "other users can read the file", f"chmod 600 {path}")
            if site.bucket is not None:
                self._check_bucket(site.bucket, key or NO_KEY)
        if site.lighthouse is not None:
            self._check_lighthouse(site.lighthouse)
            self._check_links(split_address(site.lighthouse), addresses, wait)
        return not self._failed

    def _say(self, verdict: str, topic: str, text: str, cure: str = "") -> None:
        self._console.print(f"{verdict:<5} {topic:<11} {text}", style=_STYLES[verdict])
        if verdict != "ok":
            self._console.print(f"{'':<17} cure: {cure}")
        self._failed |= verdict == "FAIL"

    @contextmanager
    def _checking(self, topic: str, cure: str) -> Iterator[None]:
        """An error ends the block, and is reported as a failure with this cure."""
        try:
            yield
        except (DiLoCoError, ImportError, OSError, ValueError, msgspec.DecodeError) as error:
            self._say("FAIL", topic, one_line(error), cure)

    def _check_bucket(self, url: str, key: bytes | str) -> None:
        """Make every kind of request that a run does, and time them."""
        cure = "check site.bucket and its key, and that this site may get, put, list and delete"
        with self._checking("bucket", cure), ExitStack() as stack:
            (bucket := Bucket(url, read_only=True)).check(key)
            store, noise = ObjectStore(url), memoryview(os.urandom(_NOISE_BYTES))
            self._say("ok", "bucket", f"{store.name} honours create-only puts")
            stack.callback(store.delete, path := f"doctor/{secrets.token_hex(8)}")
            up = 8e-6 * len(noise) / timeit(lambda: store.upload(path, noise), number=1)
            down = 8e-6 * len(noise) / timeit(lambda: store.fetch(path, len(noise)), number=1)
            delay = 1000 * timeit(lambda: store.listing("doctor"), number=1)
            self._say("ok", "link", f"{up:,.0f} Mbit/s up, {down:,.0f} down, {delay:.0f} ms a call")
            running = [site.name for site in bucket.sites(key) if site.is_beating]
            if (name := self._card.island) in running:
                self._say("FAIL", "run", f"{name} is running", "give each site its own site.island")
            else:
                self._say("ok", "run", f"{len(running)} sites are running")

    def _check_lighthouse(self, address: str) -> None:
        with self._checking("versions", HOW_TO_INSTALL.format("torchft")):
            import_module("torchft")
            # Gloo's handshake changes between releases of torch, but not between builds of one.
            names = "diloco-sparse", "torchft", "torch"
            self._card.shared |= {name: ".".join(version(name).split(".")[:2]) for name in names}
            self._say("ok", "versions", ", ".join(f"{name} {version(name)}" for name in names))
        cure = f"run `diloco-sparse lighthouse {address} --min-islands N` there, and open that port"
        with self._checking("lighthouse", cure), dial(split_address(address)) as link:
            link.sendall(b"GET / HTTP/1.0\r\n\r\n")
            if b"lighthouse" not in link.makefile("rb").read(2**16).lower():
                raise ValueError(f"{address} is not a lighthouse")
            self._say("ok", "lighthouse", f"{address} answers")
        if 2 * (least := self._config.min_islands) <= len(self._config.island_names):
            cure = "raise site.min_islands, or two halves can fork"
            self._say("warn", "quorum", f"{least} of the islands is not a majority", cure)

    def _check_links(self, lighthouse: Address, peers: list[Address], wait: float) -> None:
        site, deadline = self._config.site, time.monotonic() + wait
        address = "set site.host to this machine's private address, as NAT does not work"
        cure = f"{address}; free the port, or change site.port or site.store_port"
        with self._checking("ports", cure), ExitStack() as stack:
            host = site.host or address_facing(*lighthouse)
            family = socket.getaddrinfo(host, None)[0][0]
            addresses = ((host, port) for port in (site.port, site.store_port, 0))
            servers = (socket.create_server(each, family=family) for each in addresses)
            door, *others = map(stack.enter_context, servers)
            self._card.ports = [listener.getsockname()[1] for listener in others]
            self._say("ok", "ports", f"{site.port} and {site.store_port} are free at {host}")
            if is_loopback(host):
                verdict = "warn" if is_loopback(lighthouse[0]) else "FAIL"
                self._say(verdict, "address", f"no other machine can reach {host}", address)
            if not peers:
                cure = "run doctor at every site at once, with --peer HOST for each of the others"
                self._say("warn", "peers", "no link to another site was tested", cure)
            door.settimeout(wait)
            for _ in peers:
                stack.enter_context(ThreadPoolExecutor()).submit(self._greet, door, wait)
            for host, port in peers:
                cure = f"run doctor there at the same time, and open TCP port {port} to this site"
                with (
                    self._checking(host, cure),
                    dial((host, port), deadline - time.monotonic()) as link,
                    link.makefile("rb") as stream,
                ):
                    self._check_peer(host, stream)

    def _greet(self, door: socket.socket, wait: float) -> None:
        """Answer one peer, and keep the ports open until it hangs up."""
        with door.accept()[0] as link:
            link.settimeout(wait)
            link.sendall(msgspec.json.encode(self._card) + b"\n" + os.urandom(_NOISE_BYTES))
            link.recv(1)

    def _check_peer(self, host: str, stream: BinaryIO) -> None:
        ours, theirs = self._card.shared, msgspec.json.decode(stream.readline(2**20), type=_Card)
        if (peer := theirs.island) in self._names:
            self._say("FAIL", peer, f"a second site is {peer}", "give each its own site.island")
        self._names.append(peer)
        for key in (key for key in ours if theirs.shared.get(key, ours[key]) != ours[key]):
            text = f"{key} is {theirs.shared[key]} there, and {ours[key]} here"
            cure = _MAY_DIFFER.get(key, f"make {key} the same at every site")
            self._say("warn" if key in _MAY_DIFFER else "FAIL", peer, text, cure)
        with self._checking(peer, "small packets pass and large ones do not: lower the MTU"):
            start = time.perf_counter()
            if len(stream.read(_NOISE_BYTES)) < _NOISE_BYTES:
                raise OSError("the transfer broke off")
            mbits = 8e-6 * _NOISE_BYTES / (time.perf_counter() - start)
            verdict, cure = "warn" if mbits < _SLOW_MBITS else "ok", "raise site.timeout"
            self._say(verdict, peer, f"{mbits:,.1f} Mbit/s from it", cure)
        for port, what in zip(theirs.ports, ("site.store_port", "all high ports"), strict=True):
            with self._checking(peer, f"open {what} there to this site; it tried {port}"):
                dial((host, port)).close()


def _shared_settings(config: Config) -> dict[str, str]:
    settings = flatten(config) | {f"outer.{k}": v for k, v in config.resolved()["outer"].items()}
    settings = {k: v for k, v in settings.items() if k.startswith((*_SHARED_SETTINGS, config.arm))}
    settings["model"] = Path(config.model).name  # Its folder may be anywhere.
    settings["lora.fp32_base"] = bool(config.lora.rank and config.lora.fp32_base)
    settings |= {"site.min_islands": config.min_islands, "fragment_sync_delay": config.delay}
    settings["data.held_out_sequences"] = config.data.held_out_sequences or HELD_OUT
    return {key: str(value) for key, value in settings.items()}
