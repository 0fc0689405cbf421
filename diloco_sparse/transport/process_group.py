"""The transport over a plain torch.distributed process group."""

import atexit
from collections.abc import Sequence
from concurrent.futures import Future, wait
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

    def __init__(self, backend: Any, island: Sequence[int], overlap: bool = False) -> None:
        """`island` lists the global ranks that make up this island, if it has several."""
        if len(island) > 1 and len({*island} & {*dist.get_process_group_ranks(backend)}) > 1:
            raise ValueError("the process group must hold one rank of each island, not several")
        super().__init__(RankGroup.of(island))
        self.name, cpu = str(backend.rank()), torch.device("cpu")
        kind = backend._get_backend(cpu).name() if cpu in backend._device_types else ""
        if kind.lower() != "gloo" or (overlap and backend is dist.group.WORLD):
            # Overlap would break the order of collectives in a group that others use, and under
            # NCCL across all groups. Its watchdog also ends a process that waits for an island.
            backend = new_gloo_group(dist.get_process_group_ranks(backend))
        self._backend, rank = backend, backend.rank()
        self._others, self._awaited = [peer for peer in range(backend.size()) if peer != rank], rank
        self._pending: Future[bool] | None = None
        """The pass of the roll call that is under way. It outlives a wait that was given up."""
        self._communicator = Communicator(backend, rank, backend.size(), "cpu", _MIN_SILENCE)

    def join(self, round: int, deadline: Deadline) -> Communicator:
        if self._others:
            self._call_roll(deadline)
        silence = min(max(deadline.limit, _MIN_SILENCE), TIMEOUT.total_seconds())
        self._communicator.wait_for = partial(self._wait_at_most, silence)
        return self._communicator

    def _call_roll(self, deadline: Deadline) -> None:
        """A barrier that outlasts the group's timeout, and that the deadline can end.

        Gloo cannot cancel a message, so one from a member who has given up still arrives. The
        barrier therefore runs in passes. In each, a member says whether it waited through the last.
        When all say so, all were waiting a moment ago, and the exchange can begin.
        """
        waited_through_last = False
        while True:
            resumed = self._pending is not None
            start = partial(self._swap_flags, waited_through_last)
            current = self._pending = self._pending or start_daemon(start, "diloco-sparse-roll")
            with self.ranks.failing_together():
                # If this pass is the last, the others expect this island. So it lingers.
                wait([current], _GRACE if waited_through_last else 0)
                while not wait([current], _POLL).done:
                    deadline.check(f"rank {self._awaited} of the process group")
            if failure := max(self.ranks.all_gather(str(current.exception() or ""), str)):
                raise ExchangeError(f"the exchange failed: {failure}") from current.exception()
            self._pending = None
            if current.result():
                return
            waited_through_last = not resumed

    def _swap_flags(self, flag: bool) -> bool:
        """One pass: send a flag to every peer, and return whether all members' flags are set."""
        backend, rank, works = self._backend, self._backend.rank(), []
        atexit.register(self._abandon)
        try:
            flags = [torch.tensor([flag], device="cpu") for _ in range(backend.size())]
            for peer in self._others:
                works.append((peer, backend.recv([flags[peer]], peer, _TAG)))
                works.append((peer, backend.send([flags[rank]], peer, _TAG)))
            for self._awaited, work in works:
                work.wait(_NO_TIMEOUT)
            return all(flags)
        finally:
            atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        """End the wait before Python exits: a thread that woke later would abort the process."""
        self._close_connections()
        wait([self._pending] if self._pending else [], _GRACE)

    def _wait_at_most(self, seconds: float, work: dist.Work) -> None:
        try:
            work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            if work.is_completed():
                raise
            self._close_connections()  # A pending collective would keep the process from exiting.
            raise TimeoutError(f"a peer has been silent for {seconds:g} s") from None

    def _close_connections(self) -> None:
        """Make everything that is pending on the group fail. It cannot be used again."""
        # Gloo's `abort` does nothing, but a timeout closes all connections. Nobody sends this tag.
        for peer in self._others:
            with suppress(RuntimeError):
                unanswered = self._backend.recv([torch.empty(1, device="cpu")], peer, _TAG + 1)
                unanswered.wait(timedelta(milliseconds=1))
