"""Runs torchft's lighthouse, which decides who takes part in each round."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from diloco_sparse.extras import how_to_install
from diloco_sparse.training.config.address import join_address, split_address
from diloco_sparse.training.config.errors import InputError, one_line

NO_TORCHFT = f"torchft is not installed: {how_to_install('torchft')} (Linux x86-64 only)"
JOIN_TIMEOUT, HEARTBEAT_TIMEOUT = 300, 10


def has_torchft() -> bool:
    return find_spec("torchft") is not None


@contextmanager
def serve_lighthouse(
    address: str,
    min_islands: int,
    *,
    join_timeout: float = JOIN_TIMEOUT,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
) -> Iterator[str]:
    """Runs a lighthouse that listens on `address` only, and yields its URL."""
    if not has_torchft():
        raise InputError(NO_TORCHFT)
    from torchft.coordination import LighthouseServer

    host, port = split_address(address)
    try:
        server = LighthouseServer(
            bind=join_address(host, port),
            min_replicas=min_islands,
            join_timeout_ms=round(1000 * join_timeout),
            heartbeat_timeout_ms=round(1000 * heartbeat_timeout),
        )
    except RuntimeError as error:
        raise InputError(f"cannot listen on {address}: {one_line(error)}") from None
    try:
        # `address()` gives the machine's name, not the bound address, so use only its port.
        yield f"http://{join_address(host, split_address(server.address())[1])}"
    finally:
        server.shutdown()
