"""How an island finds the others. `Link` itself is a fixed process group."""

from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from diloco_sparse.exchange.group import Group
from diloco_sparse.exchange.patience import Patience
from diloco_sparse.exchange.roll_call import RollCall, close_connections
from diloco_sparse.exchange.team import TIMEOUT, Team

_MIN_SILENCE = 60.0
"""Giving up within an exchange is final, so a peer has this long even if `max_wait` is less."""


class Link:
    """Its members never change, so a failed exchange is final."""

    survives_faults = False
    spare = False
    """Whether this island is in the current group only to keep up, and must not contribute."""

    def __init__(self, backend: dist.ProcessGroup, island: Sequence[int]) -> None:
        """`island` lists the global ranks of this one's island, if it has several."""
        self.team = Team()
        if len(island) > 1:
            if len({*island} & {*dist.get_process_group_ranks(backend)}) > 1:
                raise ValueError("the process group must hold one rank of each island, not several")
            self.team = Team(_gloo_group_of(island))
        self.name: str | None = str(backend.rank())
        if not is_gloo(backend):
            # NCCL needs one order of collectives across all groups, which overlap would break.
            # Its watchdog would also end the process while it waits for a late island.
            backend = _gloo_group_of(dist.get_process_group_ranks(backend))
        self._backend = backend
        self._roll_call = RollCall(backend, self.team) if backend.size() > 1 else None
        self._group = Group(backend, backend.rank(), backend.size(), "cpu", _MIN_SILENCE)

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def join(self, round: int, patience: Patience) -> Group:
        """Wait for enough islands. Each call that returns is followed by one `vote`."""
        if self._roll_call is not None:
            self._roll_call.wait(patience)
        silence = min(max(patience.limit, _MIN_SILENCE), TIMEOUT.total_seconds())
        self._group.wait_for = partial(_wait_at_most, silence, self._backend)
        return self._group

    def met(self, names: Sequence[str]) -> None:
        """Learn who is in the current group, to say later who is missing."""

    def dismiss(self, ranks: Collection[int]) -> None:
        """Learn that the members with these ranks in the current group will not come back.

        Every member makes this call just before its vote, those who are dismissed too.
        A fixed process group cannot go on without a member, so here it does nothing.
        """

    def vote(self, error: Exception | None) -> bool:
        """End an attempt, and return whether it commits."""
        return error is None

    def user_state(self) -> dict[str, Any]:
        """What the user registered to travel in a heal, by key."""
        return {}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        """Hand over some of a donor's `user_state`."""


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
