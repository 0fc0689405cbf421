"""A `Link` over the user's torchft `Manager`. The only file that touches its private attributes.

The Manager keeps finding quorums, rebuilding its process group and taking votes. Its healing is
turned off, because it compares step numbers only, unpickles, and opens a port. Islands heal each
other over the process group instead, by digest.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing import CheckpointTransport, HTTPTransport
from torchft.manager import REPLICA_ID_KEY

from diloco_sparse.errors import WaitTimeoutError
from diloco_sparse.exchange.group import Group
from diloco_sparse.exchange.link import Link
from diloco_sparse.exchange.patience import Patience
from diloco_sparse.exchange.team import TIMEOUT, Team, gloo_group
from diloco_sparse.wire.buffers import digest, pack

# The Manager does not notice that a lighthouse died under its request, so requests must expire.
# They lengthen until they outlast a lighthouse's join timeout, which each new request restarts.
# A quorum that forms between two requests costs a failed attempt, so the first one outlasts the
# last round's wait, and the next follows it at once.
_FIRST_REQUEST, _LONGEST_REQUEST = 5.0, 120.0
_POLL = 0.1
_COUNTERS = "diloco_sparse.manager"


class ManagerLink(Link):
    """Islands come and go, and a failed attempt can be tried again."""

    survives_faults = True

    def __init__(self, manager: Manager) -> None:
        if manager._use_async_quorum:
            raise ValueError("SparseDiLoCo needs a Manager built with use_async_quorum=False")
        self.name = manager._replica_id or None
        self._manager = manager
        self._known: set[str] = set()
        self._group_id: int | None = None
        self._last_wait = 0.0
        if not isinstance(manager._client, _Client):
            manager._client = _Client(manager._client)
            stock, manager._checkpoint_transport = manager._checkpoint_transport, NoTransport()
            stock.shutdown()
            if isinstance(stock, HTTPTransport):
                stock._server.server_close()
        self._client: _Client = manager._client
        self.team = self._form_team()

    def first_round(self) -> int:
        return max(int(self._manager.current_step()), 0)

    def join(self, round: int, patience: Patience) -> Group:
        manager = self._manager
        manager._step = round
        needed = manager._min_replica_size
        others = ", ".join(map(repr, sorted(self._known - {self.name}))) or "other islands"
        cause = f"the lighthouse or {others} (a round needs {needed})"
        self._client.poll = lambda: patience.check(cause)
        allowed = manager._quorum_timeout.total_seconds()
        longest, waited = max(_LONGEST_REQUEST, allowed), 0.0
        timeout = min(max(_FIRST_REQUEST, 2 * self._last_wait), allowed)
        while True:
            started = time.monotonic()
            with self.team.giving_up_together():
                quorum = self._request(timeout, patience)
                enough = quorum is not None and quorum.replica_world_size >= needed
                if quorum is not None and not enough:
                    present = {replica.rpartition(":")[0] for replica in quorum.replica_ids}
                    absent = ", ".join(map(repr, sorted(self._known - present))) or "more islands"
                    cause = (
                        f"{absent} ({quorum.replica_world_size} of the {needed} needed are here)"
                    )
                if not enough:
                    patience.check(cause)
            # Every rank must have the same quorum, and make its requests at the same times.
            mine = quorum.quorum_id if enough else None, time.monotonic() - started
            ids, times = zip(*self.team.gather(mine, tuple[int | None, float]), strict=True)
            waited += max(times)
            if enough and len(set(ids)) == 1:
                break
            if max(times) > timeout / 2:
                timeout = min(2 * timeout, longest)
            time.sleep(max(_POLL - max(times), 0))

        self._last_wait = min(waited, longest / 2)
        self.spare = not manager.is_participating()
        if quorum.quorum_id != self._group_id:
            self._group_id, self._group = quorum.quorum_id, self._new_group(quorum)
        return self._group

    def met(self, names: Sequence[str]) -> None:
        self._known.update(names)

    def vote(self, error: Exception | None) -> bool:
        manager = self._manager
        if error is not None:
            manager.report_error(error)
        try:
            committed = bool(manager.should_commit())
        except (TimeoutError, RuntimeError):
            if manager._max_retries is not None and manager._commit_failures > manager._max_retries:
                raise
            manager._commit_failures += 1  # The count makes the lighthouse issue a new quorum.
            committed = False
        # The Manager's answer can reach one rank and time out on another.
        if not (committed := all(self.team.gather(committed, bool))):
            # Closing the sockets spares the peers that still wait on them a timeout.
            with suppress(RuntimeError):
                manager._pg.abort()
            manager._quorum_id, self._group_id = -1, None
        return committed

    def user_state(self) -> dict[str, Any]:
        state = {key: save() for key, save in self._manager._user_state_dicts.items()}
        return state | {_COUNTERS: self._manager.state_dict()}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        loaders = self._manager._load_state_dict_fns | {_COUNTERS: self._manager.load_state_dict}
        for key, load in loaders.items():
            if key in state:
                load(state[key])

    def _request(self, timeout: float, patience: Patience) -> Any:
        """The next quorum, or None if the request expired or the lighthouse was not reached."""
        manager = self._manager
        try:
            manager.start_quorum(timeout=timedelta(seconds=timeout))
        except (TimeoutError, RuntimeError):
            return None
        except BaseException as error:
            patience.interrupted |= not isinstance(error, WaitTimeoutError)
            raise
        finally:
            future = manager._quorum_future
            if future is not None and (not future.done() or future.exception() is not None):
                manager._quorum_future = None  # Otherwise it raises the same exception for ever.
        return self._client.quorum

    def _form_team(self) -> Team:
        manager = self._manager
        store, rank, size = manager._store, manager._group_rank, manager._group_world_size
        if size == 1:
            return Team()
        prefix = "diloco_sparse/" + store.get(REPLICA_ID_KEY).decode()
        prefix += f"/{(store.add(prefix, 1) - 1) // size}"  # The store may outlive a team.
        return Team(gloo_group(PrefixStore(prefix, store), rank, size, TIMEOUT))

    def _new_group(self, quorum: Any) -> Group:
        backend = self._manager._pg
        device = "cuda" if "nccl" in backend.getBackendName() else "cpu"
        timeout = getattr(backend, "_timeout", self._manager._timeout)
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        return Group(backend, quorum.replica_rank, quorum.replica_world_size, device, seconds)


class BoundGloo(ProcessGroupGloo):  # type: ignore[misc]
    """Gloo on a given address. Left alone it takes what the host's name resolves to."""

    def __init__(self, host: str, timeout: timedelta, store: Any) -> None:
        super().__init__(timeout)
        self._host, self._limit = host, timeout
        self._island_store = store  # It must live as long as the Manager, which holds this group.

    def _create_pg(self, store: Any, rank: int, world_size: int) -> dist.ProcessGroup:
        return gloo_group(store, rank, world_size, self._limit, self._host)


class NoTransport(CheckpointTransport):  # type: ignore[misc]
    """Takes the place of the Manager's heal transport, which `_Client` leaves idle."""

    def metadata(self) -> str:
        return "diloco_sparse"

    def send_checkpoint(self, *_: object, **__: object) -> None:
        raise RuntimeError("this Manager heals through SparseDiLoCo")

    recv_checkpoint = send_checkpoint


class _Client:
    """Stands between the Manager and its server, to make waits interruptible and edit quorums."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.poll = lambda: None
        self.quorum: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _quorum(self, **request: Any) -> Any:
        reply: Future[Any] = Future()

        def ask() -> None:
            try:
                reply.set_result(self._client._quorum(**request))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=ask, name="diloco-sparse-quorum", daemon=True).start()
        while not wait([reply], _POLL).done:
            self.poll()
        real = reply.result()
        fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
        self.quorum = quorum = SimpleNamespace(**fields)
        quorum.heal, quorum.recover_dst_replica_ranks = False, []
        # A restarted lighthouse counts from 1 again. Under a bare id, an island would keep a stale
        # group, or read its peers' old addresses from the store.
        quorum.quorum_id = int.from_bytes(digest(pack([real.quorum_id, real.replica_ids]))[:6])
        quorum.store_address += f"/{real.max_step}"
        return quorum
