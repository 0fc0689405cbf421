"""Waits for the members of a fixed Gloo group, in a way that can be given up and resumed."""

import atexit
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from diloco_sparse.errors import ExchangeError
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import RankGroup

_TAG = 0x0D110C0
"""The barrier's messages are tagged, so a pending one never mixes with the user's collectives."""
_NO_TIMEOUT = timedelta(days=365)
_POLL, _GRACE = 0.1, 1.0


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
            with self._ranks.giving_up_together():
                # This pass may be the last, and then the others expect this island, so delay giving
                # up.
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
        self._backend, self._flag = backend, flag
        self.awaited = backend.rank()
        self.outcome: Future[bool] = Future()
        """Whether every member's flag was set."""
        self._thread = threading.Thread(target=self._run, name="diloco-sparse-roll", daemon=True)
        atexit.register(self._abandon)
        self._thread.start()

    def _run(self) -> None:
        backend, rank = self._backend, self._backend.rank()
        try:
            flags = [torch.tensor([self._flag], device="cpu") for _ in range(backend.size())]
            works = []
            for peer in range(backend.size()):
                if peer != rank:
                    works.append((peer, backend.recv([flags[peer]], peer, _TAG)))
                    works.append((peer, backend.send([flags[rank]], peer, _TAG)))
            for peer, work in works:
                self.awaited = peer
                work.wait(_NO_TIMEOUT)
            self.outcome.set_result(all(flags))
        except Exception as error:
            self.outcome.set_exception(error)
        finally:
            atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        """End the wait before Python exits: a thread that woke later would abort the process."""
        close_connections(self._backend)
        self._thread.join(_GRACE)


def close_connections(backend: Any) -> None:
    """Make everything that is pending on a Gloo group fail. The group cannot be used again."""
    # Gloo's `abort` does nothing, but a timeout closes all connections. Nobody sends this tag.
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            unanswered = backend.recv([torch.empty(1, device="cpu")], peer, _TAG + 1)
            unanswered.wait(timedelta(milliseconds=1))
