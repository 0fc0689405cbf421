"""Collectives among the ranks of one island, which must all take the same decisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from diloco_sparse.errors import DiLoCoError, ExchangeError, WaitTimeoutError
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import concatenate, pack, unpack

T = TypeVar("T")

TIMEOUT = timedelta(days=7)
"""It is long, as a rank may wait for another's heal. A rank that dies is noticed by its sockets."""
_LIMIT = 2**20


class RankGroup:
    """An island's ranks, on a Gloo group of their own so as not to mix with DDP's collectives."""

    def __init__(self, backend: dist.ProcessGroup | None = None) -> None:
        self.backend = backend
        self.rank, self.size = (backend.rank(), backend.size()) if backend else (0, 1)
        self._communicator = Communicator(
            backend, self.rank, self.size, "cpu", TIMEOUT.total_seconds()
        )

    def all_gather(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value, which must have the type `kind`."""
        if self.size == 1:
            return [value]
        try:
            messages = self._communicator.all_gather(concatenate([pack(value)]), _LIMIT)
        except ExchangeError as error:
            # Trying again cannot help, so this is not an ExchangeError.
            raise DiLoCoError(f"another rank of this island is gone: {error}") from None
        return [unpack(message, kind, "message from a rank") for message in messages]

    @contextmanager
    def giving_up_together(self) -> Iterator[None]:
        """If any rank's wait runs out in this block, every rank raises `WaitTimeoutError`."""
        reason = ""
        try:
            yield
        except WaitTimeoutError as error:
            reason = str(error)
        if reason := max(self.all_gather(reason, str)):
            raise WaitTimeoutError(reason)


def gloo_group(
    store: Any, rank: int, size: int, timeout: timedelta, host: str | None = None
) -> dist.ProcessGroup:
    """Create a Gloo group outside torch.distributed's registry, optionally on a given address."""
    gloo: Any = dist.ProcessGroupGloo
    if host is None:
        backend = gloo(store, rank, size, timeout)
    else:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = timeout, 2
        backend = gloo(store, rank, size, options)
    kind, group = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group
