"""Parses and formats HOST:PORT addresses."""

import ipaddress
import socket
from urllib.parse import urlsplit

from diloco_sparse.training.config.errors import InputError

LIGHTHOUSE_PORT = 29510


def split_address(address: str, default_port: int = LIGHTHOUSE_PORT) -> tuple[str, int]:
    """Parse `host`, `host:port`, `[::1]:port` or `http://host:port`."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        if parts.hostname and parts.scheme in ("", "http") and parts.path in ("", "/"):
            parts.hostname.encode("idna")  # Sockets would raise a UnicodeError for this later.
            return parts.hostname, default_port if parts.port is None else parts.port
    except ValueError:
        pass
    raise InputError(f"{address}: expected HOST:PORT, such as 10.0.0.4:{default_port}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether a host resolves, and only to loopback addresses."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
