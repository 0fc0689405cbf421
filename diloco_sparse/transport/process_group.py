"""The transport over a plain torch.distributed process group."""

import atexit
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from diloco_sparse.errors import ExchangeError
from diloco_sparse.ranks import TIMEOUT, RankGroup, new_gloo_group
from diloco_sparse.store import start_daemon
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.collective import Collective
from diloco_sparse.wire.communicator import Communicator

_MIN_SILENCE = 60.0
"""A peer may be silent in an exchange this long even if `max_wait` is less: giving up is final."""
_TAG = 0x0D110C0
"""The barrier's messages are tagged, so a pending one never mixes with the user's collectives."""
_NO_TIMEOUT = timedelta(days=365)
_POLL, _GRACE = 0.1, 1.0


class ProcessGroupTransport(Collective):
    """Islands in a process group. Its members never change, so a failed exchange is final."""

    def __init__(
        self, backend: dist.ProcessGroup, island: Sequence[int], overlap: bool = False
    ) -> None:
        """`island` lists the global ranks that make up this island, if it has several."""
        if len(island) > 1 and len({*island} & {*dist.get_process_group_ranks(backend)}) > 1:
            raise ValueError("the process group must hold one rank of each island, not several")
        super().__init__(RankGroup.of(island))
        self.name = str(backend.rank())
        if not is_gloo(backend) or (overlap and backend is dist.group.WORLD):
            # Overlap would break the order of collectives in a group that others use, and under
            # NCCL across all groups. Its watchdog also ends a process that waits for an island.
            backend = new_gloo_group(dist.get_process_group_ranks(backend))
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


class RollCall:
    """A barrier that outlasts the group's timeout, and that `Deadline` can end.

    Gloo cannot cancel a message, so one from a member who has given up still arrives. The barrier
    therefore runs in passes. In each, a member says whether it waited through the previous pass.
    When all say so, all were waiting a moment ago, and the exchange can begin.
    """

    def __init__(self, backend: Any, ranks: RankGroup) -> None:
        self._backend, self._ranks = backend, ranks
        self._pending: _Pass | None = None

    def wait(self, deadline: Deadline) -> None:
        """Return when every member is in this call, or raise `WaitTimeoutError`."""
        waited_through_last = False
        while True:
            resumed = self._pending is not None
            current = self._pending = self._pending or _Pass(self._backend, waited_through_last)
            with self._ranks.failing_together():
                # If this pass is the last, the others expect this island. So it lingers.
                wait([current.outcome], _GRACE if waited_through_last else 0)
                while not wait([current.outcome], _POLL).done:
                    deadline.check(f"rank {current.awaited} of the process group")
            error = current.outcome.exception()
            if failure := max(self._ranks.all_gather(str(error or ""), str)):
                raise ExchangeError(f"the exchange failed: {failure}") from error
            self._pending = None
            if current.outcome.result():
                return
            waited_through_last = not resumed


class _Pass:
    """One pass of the barrier: a thread sends a flag to every peer and receives one from each."""

    def __init__(self, backend: Any, flag: bool) -> None:
        self._backend, self.awaited = backend, backend.rank()
        atexit.register(self._abandon)
        self.outcome = start_daemon(partial(self._run, flag), "diloco-sparse-roll")

    def _run(self, flag: bool) -> bool:
        """Whether every member's flag was set."""
        backend, rank = self._backend, self._backend.rank()
        try:
            flags = [torch.tensor([flag], device="cpu") for _ in range(backend.size())]
            works = []
            for peer in range(backend.size()):
                if peer != rank:
                    works.append((peer, backend.recv([flags[peer]], peer, _TAG)))
                    works.append((peer, backend.send([flags[rank]], peer, _TAG)))
            for self.awaited, work in works:
                work.wait(_NO_TIMEOUT)
            return all(flags)
        finally:
            atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        """End the wait before Python exits: a thread that woke later would abort the process."""
        close_connections(self._backend)
        wait([self.outcome], _GRACE)


def close_connections(backend: Any) -> None:
    """Make everything that is pending on a Gloo group fail. The group cannot be used again."""
    # Gloo's `abort` does nothing, but a timeout closes all connections. Nobody sends this tag.
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            unanswered = backend.recv([torch.empty(1, device="cpu")], peer, _TAG + 1)
            unanswered.wait(timedelta(milliseconds=1))
