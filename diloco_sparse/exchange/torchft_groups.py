"""The process group of a torchft `Manager`, whatever its backend and its wrappers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torchft.process_group import (
    ProcessGroup,
    ProcessGroupGloo,
    ProcessGroupWrapper,
    create_store_client,
)

from diloco_sparse.ranks import gloo_group


class BoundGloo(ProcessGroupGloo):  # type: ignore[misc]
    """Gloo on a given address. By default it takes whatever the host's name resolves to."""

    def __init__(self, host: str, timeout: timedelta, store: Any, lighthouse: str) -> None:
        super().__init__(timeout)
        self._host, self._limit = host, timeout
        self._island_store = store  # It must live as long as the Manager, which holds this group.
        self.lighthouse = lighthouse
        """The Manager's lighthouse, whose address the Manager itself does not keep."""

    def _create_pg(self, store: Any, rank: int, world_size: int) -> dist.ProcessGroup:
        return gloo_group(store, rank, world_size, self._limit, self._host)


def innermost(group: Any) -> Any:
    """The group that owns the connections, inside any of torchft's wrappers."""
    while isinstance(group, ProcessGroupWrapper) and isinstance(group._pg, ProcessGroup):
        group = group._pg
    return group


def device_of(group: Any) -> str:
    """The type of device whose tensors the group moves."""
    backend = innermost(group).getBackendName()
    if backend.startswith("torchcomms"):
        raise ValueError(
            f"the Manager's process group, {backend}, cannot send messages of unequal sizes; "
            "build the Manager with torchft.ProcessGroupGloo"
        )
    if "xccl" in backend:
        return "xpu"
    return "cuda" if "ccl" in backend else "cpu"


def timeout_of(group: Any, default: timedelta) -> float:
    """The seconds that one collective may take."""
    timeout = getattr(innermost(group), "_timeout", default)
    return timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)


def disconnect(group: Any) -> None:
    """Close the group's connections until it is configured again."""
    with suppress(RuntimeError):
        innermost(group).abort()  # A wrapper's own `abort` would discard the group inside it.


def limit_connecting(group: Any) -> None:
    """Have a Gloo group give up connecting after its timeout. Gloo itself waits five times that."""
    gloo = innermost(group)
    if isinstance(gloo, ProcessGroupGloo) and type(gloo).configure is ProcessGroupGloo.configure:
        gloo.configure = partial(_configure, gloo)


def start_daemon(function: Callable[[], Any], name: str) -> Future[Any]:
    """Call a function on a thread that can be abandoned. Python would wait for an executor's."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def _configure(gloo: Any, address: str, replica_id: str, rank: int, size: int, *more: Any) -> None:
    """torchft's `configure`, with the connecting on a thread that can be abandoned."""
    gloo._replica_id, gloo._rank = replica_id, rank
    gloo._quorum_id, gloo._group_rank, gloo._group_world_size, gloo._global_ranks = more
    gloo.abort(errored=False)

    def connect() -> Any:
        return gloo._create_pg(create_store_client(address, gloo._timeout), rank, size)

    connected = start_daemon(connect, "diloco-sparse-connect")
    seconds = gloo._timeout.total_seconds()
    if not wait([connected], seconds).done:
        raise TimeoutError(f"not every island of the quorum connected within {seconds:g} s")
    gloo._pg = connected.result()
