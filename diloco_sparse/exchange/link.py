"""How an island finds the others. `Link` itself is a fixed process group."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from diloco_sparse.exchange.group import Group
from diloco_sparse.exchange.patience import Patience
from diloco_sparse.exchange.team import TIMEOUT, Team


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
            options: Any = {
                "timeout": TIMEOUT,
                "backend": "gloo",
                "use_local_synchronization": True,
            }
            self.team = Team(dist.new_group(list(island), **options))
        rank = backend.rank()
        self.name: str | None = str(rank)
        device = "cuda" if backend.name().lower() == "nccl" else "cpu"
        self._group = Group(backend, rank, backend.size(), device, timeout=60.0)

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def join(self, round: int, patience: Patience) -> Group:
        """Wait for enough islands. Each call that returns is followed by one `vote`."""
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
