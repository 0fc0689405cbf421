"""A torchft `Manager` with settings that suit a wide-area link."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from torch._C._distributed_c10d import TCPStore

if TYPE_CHECKING:
    from torchft import Manager


def build_manager(
    name: str,
    lighthouse: str,
    *,
    min_islands: int,
    host: str | None = None,
    port: int = 0,
    store_port: int = 0,
    timeout: float = 30.0,
    state_dict: Callable[[], Any] | None = None,
    load_state_dict: Callable[[Any], None] | None = None,
) -> "Manager":
    """Build the Manager of a one-process island, with its store and its Gloo group.

    Call its `shutdown()` when training has ended.

    Args:
        name: The island's lasting name.
        lighthouse: The lighthouse's `host:port`.
        min_islands: How many islands a round needs. A majority keeps forks one round deep.
        host: The address at which peers reach this island. By default, the one that faces the
            lighthouse. The store and Gloo listen on it alone.
        port: The Manager's port; 0 takes a free one.
        store_port: The store's port; 0 takes a free one.
        timeout: Seconds after which a silent peer is given up on. It need not cover a transfer or
            the inner steps. It is also how long the lighthouse is tried for at the start.
        state_dict: Returns what else a full heal should copy, such as the inner optimizer's state.
        load_state_dict: Loads that.
    """
    try:
        from torchft import Manager

        from diloco_sparse.exchange.torchft import BoundGloo, NoTransport
    except ImportError as error:
        raise ImportError(
            f"build_manager needs the extra diloco-sparse[torchft], on Linux x86-64: {error}"
        ) from error

    if min_islands < 1 or not timeout > 0:
        raise ValueError(f"min_islands and timeout must be positive, not {min_islands}, {timeout}")
    url = urlsplit(lighthouse if "://" in lighthouse else f"http://{lighthouse}")
    if not url.hostname or not url.port:
        raise ValueError(f"lighthouse must be host:port, not {lighthouse!r}")
    if (state_dict is None) != (load_state_dict is None):
        raise ValueError("give both state_dict and load_state_dict, or neither")
    host = host or _address_facing(url.hostname, url.port)
    limit = timedelta(seconds=timeout)
    store = _listen(host, store_port, limit)
    return Manager(
        pg=BoundGloo(host, limit, store),
        load_state_dict=load_state_dict,
        state_dict=state_dict,
        min_replica_size=min_islands,
        use_async_quorum=False,
        timeout=limit,
        connect_timeout=limit,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=url.geturl(),
        replica_id=name,
        port=port,
        hostname=f"[{host}]" if ":" in host else host,
        heartbeat_interval=timedelta(seconds=min(timeout / 20, 0.5)),
        checkpoint_transport=NoTransport(),
    )


def _address_facing(host: str, port: int) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    try:
        routes = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(routes, key=lambda route: route[0])  # IPv4 first.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ValueError(f"no route to the lighthouse at {host!r}: {error}") from None


def _listen(host: str, port: int, timeout: timedelta) -> TCPStore:
    """Start the island's store on one address; by itself it would listen on all."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ValueError(f"cannot listen on {host!r}, port {port}: {reason}") from None
    port = listener.getsockname()[1]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
