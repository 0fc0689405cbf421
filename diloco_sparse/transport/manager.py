"""A torchft `Manager` with settings that suit a wide-area link."""

import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from diloco_sparse.ranks import RankGroup

if TYPE_CHECKING:
    from torchft import Manager


def build_manager(
    name: str,
    lighthouse: str,
    *,
    min_islands: int,
    island_group: dist.ProcessGroup | None = None,
    host: str | None = None,
    port: int = 0,
    store_port: int = 0,
    timeout: float = 30.0,
    state_dict: Callable[[], Any] | None = None,
    load_state_dict: Callable[[Any], None] | None = None,
) -> "Manager":
    """Build the Manager of an island, or of one of its ranks, with its store and its Gloo group.

    Call its `shutdown()` when training has ended.

    Args:
        name: The island's name, which must stay the same across restarts.
        lighthouse: The lighthouse's `host:port`.
        min_islands: How many islands a round needs. A majority keeps forks one round deep.
        island_group: The island's ranks, if it has several, such as `dist.group.WORLD` under
            torchrun. All of them make this call, and the first serves both ports.
        host: The address at which peers reach this machine. By default, the one that faces the
            lighthouse. The Manager, the store and Gloo listen on it alone.
        port: The Manager's port; 0 takes a free one.
        store_port: The store's port; 0 takes a free one.
        timeout: Seconds after which a silent peer is given up on. It need not cover a transfer or
            the inner steps. It is also how long the lighthouse is tried for at the start.
        state_dict: Returns what else a full heal should copy, such as the inner optimizer's state.
        load_state_dict: Loads that.
    """
    try:
        _import_torchft_quietly()
        import torchft.manager

        from diloco_sparse.transport import torchft as ours
    except ImportError as error:
        cure = "build_manager needs the extra diloco-sparse[torchft], on Linux x86-64"
        raise ImportError(f"{cure}: {error}") from error

    ours.require_supported_torchft()
    if min_islands < 1 or not timeout > 0:
        raise ValueError(f"min_islands and timeout must be positive, not {min_islands}, {timeout}")
    url = urlsplit(lighthouse if "://" in lighthouse else f"http://{lighthouse}")
    if not url.hostname or not url.port:
        raise ValueError(f"lighthouse must be host:port, not {lighthouse!r}")
    if (state_dict is None) != (load_state_dict is None):
        raise ValueError("give both state_dict and load_state_dict, or neither")
    host = host or address_facing(url.hostname, url.port)
    limit, ranks = timedelta(seconds=timeout), _rank_group(island_group)
    store, failure = None, ""
    try:
        store = _listen(host, store_port, limit) if ranks.rank == 0 else None
    except ValueError as error:
        failure = str(error)
    own = host, store.port if store else 0, failure
    store_host, store_port, failure = ranks.all_gather(own, tuple[str, int, str])[0]
    if failure:
        raise ValueError(failure)
    torchft.manager.ManagerServer = _serve_manager
    return torchft.Manager(
        pg=ours.BoundGloo(host, limit, store, url.geturl()),
        load_state_dict=load_state_dict,
        state_dict=state_dict,
        min_replica_size=min_islands,
        use_async_quorum=False,
        timeout=limit,
        connect_timeout=limit,
        rank=ranks.rank,
        world_size=ranks.size,
        store_addr=store_host,
        store_port=store_port,
        lighthouse_addr=url.geturl(),
        replica_id=name,
        port=port,
        hostname=_OnlyHost(f"[{host}]" if ":" in host else host),
        heartbeat_interval=timedelta(seconds=min(timeout / 20, 0.5)),
        checkpoint_transport=ours.NoTransport(),
    )


class _OnlyHost(str):
    """The `hostname` of a Manager that is to listen on no other address."""


def _serve_manager(*, hostname: str, bind: str, **options: Any) -> Any:
    """Start a Manager's server. torchft has no setting for its address, and binds all of them."""
    from torchft.coordination import ManagerServer

    bind = bind.replace("[::]", hostname) if isinstance(hostname, _OnlyHost) else bind
    return ManagerServer(hostname=hostname, bind=bind, **options)


def _import_torchft_quietly() -> None:
    """Import torchft with its 20 log lines a round turned off, unless the user chose a level."""
    if "RUST_LOG" not in os.environ:
        os.environ["RUST_LOG"] = "warn"  # torchft reads it once, at the import.
        try:
            import torchft  # noqa: F401
        finally:
            del os.environ["RUST_LOG"]
    logger = logging.getLogger("torchft.manager")
    if logger.level == logging.NOTSET:
        logger.addFilter(_concerns_gloo)


def _concerns_gloo(record: logging.LogRecord) -> bool:
    """False for the warning that every new quorum brings where torch has no NCCL."""
    return "NCCL flight recorder" not in record.getMessage()


def _rank_group(group: dist.ProcessGroup | None) -> RankGroup:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"island_group must be a process group with this rank, not {group!r}")
    if group is not None and torch.device("cpu") not in group._device_types:  # NCCL alone.
        return RankGroup.of(dist.get_process_group_ranks(group))
    return RankGroup(group)


def address_facing(host: str, port: int) -> str:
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
    """Start the island's store on one address. By default a TCPStore listens on all of them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise ValueError(f"cannot listen on {host!r}, port {port}: {reason}") from None
    port = listener.getsockname()[1]
    serve = partial(TCPStore, is_master=True, wait_for_workers=False)
    return serve(host, port, timeout=timeout, master_listen_fd=listener.detach())
