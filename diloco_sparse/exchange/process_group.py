"""A coordinator over a plain torch.distributed process group."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import TIMEOUT, RankGroup
from diloco_sparse.exchange.roll_call import RollCall, close_connections

_MIN_SILENCE = 60.0
"""A peer may be silent in an exchange this long even if `max_wait` is less: giving up is final."""


class ProcessGroupCoordinator(Coordinator):
    """Islands in a process group. Its members never change, so a failed exchange is final."""

    def __init__(
        self, backend: dist.ProcessGroup, island: Sequence[int], overlap: bool = False
    ) -> None:
        """`island` lists the global ranks that make up this island, if it has several."""
        if len(island) > 1 and len({*island} & {*dist.get_process_group_ranks(backend)}) > 1:
            raise ValueError("the process group must hold one rank of each island, not several")
        self.ranks = rank_group_of(island)
        self.name = str(backend.rank())
        if not is_gloo(backend) or (overlap and backend is dist.group.WORLD):
            # Overlap would break the order of collectives in a group that others use, and under
            # NCCL across all groups. Its watchdog also ends a process that waits for an island.
            backend = _gloo_group_of(dist.get_process_group_ranks(backend))
        self._backend = backend
        self._roll_call = RollCall(backend, self.ranks) if backend.size() > 1 else None
        self._communicator = Communicator(
            backend, backend.rank(), backend.size(), "cpu", _MIN_SILENCE
        )

    def join(self, round: int, deadline: Deadline) -> Communicator:
        if self._roll_call is not None:
            self._roll_call.wait(deadline)
        silence = min(max(deadline.limit, _MIN_SILENCE), TIMEOUT.total_seconds())
        self._communicator.wait_for = partial(_wait_at_most, silence, self._backend)
        return self._communicator

    def vote(self, error: Exception | None) -> bool:
        return error is None


def rank_group_of(island: Sequence[int]) -> RankGroup:
    """A new group for the global ranks of an island. All of them make this call."""
    return RankGroup(_gloo_group_of(island)) if len(island) > 1 else RankGroup()


def is_gloo(group: dist.ProcessGroup) -> bool:
    """Whether the group uses Gloo for tensors on the CPU, so that rounds can use it as it is."""
    cpu = torch.device("cpu")
    return cpu in group._device_types and group._get_backend(cpu).name().lower() == "gloo"


def _wait_at_most(seconds: float, backend: dist.ProcessGroup, work: dist.Work) -> None:
    try:
        work.wait(timedelta(seconds=seconds))
    except RuntimeError:
        if work.is_completed():
            raise
        close_connections(backend)  # A pending collective would keep the process from exiting.
        raise TimeoutError(f"a peer has been silent for {seconds:g} s") from None


def _gloo_group_of(ranks: Sequence[int]) -> Any:
    """A new group of these global ranks. All of them make this call, and no others."""
    return dist.new_group(list(ranks), TIMEOUT, "gloo", use_local_synchronization=True)
