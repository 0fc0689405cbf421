"""How two `doctor` commands test the path between their sites.

Each answers HTTP on the ports that its island will use, and on one ephemeral port, as Gloo does.
It gives out its `SiteInfo` and a few megabytes of noise, and takes nothing in.
"""

import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

VERSION = 1
NOISE_BYTES = 16 * 2**20
_PAGE_LIMIT = 2**20


class SiteInfo(msgspec.Struct):
    """What a site tells its peers about itself. None of it is secret."""

    island: str
    shared: dict[str, str]
    """What every site must agree on, by name."""
    ports: dict[str, int] = {}
    version: int = VERSION


@contextmanager
def answer_probes(host: str, info: SiteInfo) -> Iterator[threading.Semaphore]:
    """Serve on `info.ports`, filling in any that is 0. The semaphore counts finished peers."""
    done = threading.Semaphore(0)
    noise = os.urandom(NOISE_BYTES)

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            body = noise if self.path == "/noise" else msgspec.json.encode(info)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            if self.path == "/done":
                done.release()

        def log_message(self, format: str, *args: Any) -> None:
            """Nothing is logged."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.getaddrinfo(host, None)[0][0]
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: Any, client_address: Any) -> None:
            """Ignore errors, as a peer hangs up once it has timed enough of the noise."""

    with ExitStack() as stack:
        servers = [stack.enter_context(Server((host, p), Handler)) for p in info.ports.values()]
        info.ports = {n: s.server_address[1] for n, s in zip(info.ports, servers, strict=True)}
        for server in servers:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
        yield done


def fetch(host: str, port: int, path: str, timeout: float) -> bytes:
    """Fetch the first megabyte of a page. Any failure is an `OSError`."""
    with _get(host, port, path, timeout) as response:
        return bytes(response.read(_PAGE_LIMIT))


def round_trip_seconds(host: str, port: int, timeout: float) -> float:
    """The quickest of three TCP handshakes."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with socket.create_connection((host, port), timeout):
            times.append(time.perf_counter() - start)
    return min(times)


def bits_per_second(host: str, port: int, timeout: float) -> float:
    """The speed of one TCP stream from the peer, over at most five seconds."""
    with _get(host, port, "/noise", timeout) as response:
        start, received = time.perf_counter(), 0
        while time.perf_counter() < start + 5 and (chunk := response.read1(2**16)):
            received += len(chunk)
        return 8 * received / (time.perf_counter() - start)


@contextmanager
def _get(host: str, port: int, path: str, timeout: float) -> Iterator[Any]:
    # urllib would use any proxy that the environment names, and islands do not.
    with closing(HTTPConnection(host, port, timeout=timeout)) as connection:
        try:
            connection.request("GET", path)
            if (response := connection.getresponse()).status != 200:
                raise OSError(f"HTTP status {response.status}")
            yield response
        except HTTPException as error:
            raise OSError("the answer is not HTTP") from error
