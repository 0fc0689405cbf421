"""The transport over the user's torchft `Manager`, whose private attributes it relies on.

The Manager keeps finding quorums, rebuilding its process group and taking votes. Its healing is
turned off, because it compares step numbers only, unpickles, and opens a port. Islands heal each
other over the process group instead, by digest.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any

from torch._C._distributed_c10d import PrefixStore
from torchft import Manager, process_group
from torchft.checkpointing import CheckpointTransport, HTTPTransport
from torchft.manager import REPLICA_ID_KEY
from torchft.process_group import ProcessGroup, ProcessGroupGloo, ProcessGroupWrapper

from diloco_sparse.errors import DiLoCoError, MismatchError, WaitTimeoutError
from diloco_sparse.ranks import TIMEOUT, RankGroup, gloo_group
from diloco_sparse.store import start_daemon
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.collective import Collective
from diloco_sparse.transport.departures import Roster, StandIns
from diloco_sparse.transport.quorum import listed
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import digest, pack

# The Manager does not notice if the lighthouse dies during a request, so requests must expire. Each
# new request restarts the lighthouse's join timeout, so they get longer until one outlasts it. A
# quorum that forms between two requests costs a failed attempt. So the first request lasts longer
# than the last round waited, and each later one follows without a pause.
_FIRST_REQUEST, _LONGEST_REQUEST = 5.0, 120.0
_POLL = 0.1
_COUNTERS = "diloco_sparse.manager"


def require_supported_torchft() -> None:
    """Refuse a torchft whose private parts are not those that this package relies on."""
    version = next((found.version for found in metadata.distributions(name="torchft")), None)
    if not hasattr(ProcessGroupGloo, "configure"):
        raise DiLoCoError(
            "this torchft is a nightly or a later release, whose islands meet on a random port "
            "under the host's name, which fails between sites. Uninstall it, and install "
            "'torchft>=0.2,<0.3'"
        )
    if version is not None and not version.startswith("0.2."):
        raise DiLoCoError(f"torchft {version} is not supported: install 'torchft>=0.2,<0.3'")


class TorchftTransport(Collective):
    """Islands found by a lighthouse. They come and go, and a failed attempt can be made again."""

    survives_faults = True

    def __init__(self, manager: Manager, *, overlap: bool = False) -> None:
        require_supported_torchft()
        if manager._use_async_quorum:
            raise ValueError("SparseDiLoCo needs a Manager built with use_async_quorum=False")
        self._group = group = _innermost(manager._pg)
        self._device = _device_of(backend := group.getBackendName())
        if overlap and self._device != "cpu":
            raise ValueError(
                "fragment_sync_delay needs a Manager built with torchft.ProcessGroupGloo: on "
                f"{backend}, a round behind training can deadlock with the model's own collectives"
            )
        self.name, self._manager, self._last_wait = manager._replica_id or None, manager, 0.0
        self._group_id: int | None = None
        if not isinstance(manager._client, _Client):
            _take_over(manager, group)
        self._client: _Client = manager._client
        super().__init__(_rank_group(manager))

    def first_round(self) -> int:
        return max(int(self._manager.current_step()), 0)

    def join(self, round: int, deadline: Deadline) -> Communicator:
        manager, client = self._manager, self._client
        if client.refused:
            raise MismatchError("the other islands have refused this Manager; build a new one")
        manager._step = round
        quorum = self._await_quorum(deadline)
        client.stand_ins.renew(quorum.roster)
        self.spare, error = not manager.is_participating(), manager.errored()
        self.failure = error and error.original_exception
        if quorum.quorum_id != self._group_id:
            timeout = getattr(self._group, "_timeout", manager._timeout)
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            rank, size = quorum.replica_rank, quorum.replica_world_size
            self._communicator = Communicator(manager._pg, rank, size, self._device, seconds)
            self._group_id = quorum.quorum_id
        return self._communicator

    def commit(self, error: Exception | None, refused: Sequence[int]) -> bool:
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
        if all(self.ranks.all_gather(committed, bool)):
            return True
        with suppress(RuntimeError):  # Closed sockets spare the waiting peers a timeout.
            self._group.abort()  # A wrapper's own `abort` would discard the group inside it.
        manager._quorum_id, self._group_id = -1, None
        # The next quorum must not wait for the refused members, nor the lighthouse for this one.
        dismissed = {rank for ranks in self.ranks.all_gather(refused, list[int]) for rank in ranks}
        if self._communicator.rank in dismissed:
            self._client.refused = True
            self._client.leave()
            if manager._manager is not None:
                manager._manager.shutdown()
        elif quorum := self._client.quorum:
            self._client.stand_ins.announce(quorum.roster, dismissed)
        return False

    def user_state(self) -> dict[str, Any]:
        with self._healing():
            state = {key: save() for key, save in self._manager._user_state_dicts.items()}
        return state | {_COUNTERS: self._manager.state_dict()}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        loaders = self._manager._load_state_dict_fns | {_COUNTERS: self._manager.load_state_dict}
        with self._healing():
            for key in filter(state.__contains__, loaders):
                loaders[key](state[key])

    @contextmanager
    def _healing(self) -> Iterator[None]:
        self.healing = True
        try:
            yield
        finally:
            self.healing = False

    def _await_quorum(self, deadline: Deadline) -> Any:
        """Every rank must get the same quorum, and so makes its requests at the same times."""
        needed, allowed = self._manager._min_replica_size, self._manager._quorum_timeout
        others = listed(self._known - {self.name}) or "other islands"
        cause = f"the lighthouse or {others} (a round needs {needed})"
        self._client.poll = lambda: deadline.check(cause)
        longest, waited = max(_LONGEST_REQUEST, allowed.total_seconds()), 0.0
        timeout = min(max(_FIRST_REQUEST, 2 * self._last_wait), allowed.total_seconds())
        while True:
            started = time.monotonic()
            with self.ranks.failing_together():
                quorum = self._request(timeout, deadline)
                if quorum and (size := quorum.replica_world_size) < needed:
                    present = {replica.rpartition(":")[0] for replica in quorum.replica_ids}
                    absent = listed(self._known - present) or "more islands"
                    quorum, cause = None, f"{absent} ({size} of the {needed} needed are here)"
                if not quorum:
                    deadline.check(cause)
            mine = quorum and quorum.quorum_id, time.monotonic() - started
            ids, times = zip(*self.ranks.all_gather(mine, tuple[int | None, float]), strict=True)
            waited += max(times)
            if quorum and len(set(ids)) == 1:
                self._last_wait = min(waited, longest / 2)
                return quorum
            if max(times) > timeout / 2:
                timeout = min(2 * timeout, longest)
            time.sleep(max(_POLL - max(times), 0))

    def _request(self, timeout: float, deadline: Deadline) -> Any:
        """The next quorum, or None if the request expired or the lighthouse was not reached."""
        manager = self._manager
        try:
            manager.start_quorum(timeout=timedelta(seconds=timeout))
        except (TimeoutError, RuntimeError):
            return None
        except BaseException as error:
            deadline.interrupted |= not isinstance(error, WaitTimeoutError)
            raise
        finally:
            future = manager._quorum_future
            if future is not None and (not future.done() or future.exception() is not None):
                manager._quorum_future = None  # Otherwise it raises the same exception for ever.
        return self._client.quorum


def _take_over(manager: Manager, group: Any) -> None:
    """Edit a Manager's quorums, turn off its healing, and limit its group's time to connect."""
    known = getattr(manager._pg, "lighthouse", None) or os.environ.get("TORCHFT_LIGHTHOUSE")
    manager._client = _Client(manager._client, StandIns(None if manager._group_rank else known))
    stock = manager._checkpoint_transport
    manager._checkpoint_transport = NoTransport(on_shutdown=manager._client.leave)
    stock.shutdown()
    if isinstance(stock, HTTPTransport):
        stock._server.server_close()
    if isinstance(group, ProcessGroupGloo) and type(group).configure is ProcessGroupGloo.configure:
        group.configure = partial(_configure, group)


def _rank_group(manager: Manager) -> RankGroup:
    store, rank, size = manager._store, manager._group_rank, manager._group_world_size
    if size == 1:
        return RankGroup()
    prefix = "diloco_sparse/" + store.get(REPLICA_ID_KEY).decode()
    prefix += f"/{(store.add(prefix, 1) - 1) // size}"  # The store may outlive a rank group.
    host = getattr(manager._pg, "_host", None)  # That of `build_manager`.
    return RankGroup(gloo_group(PrefixStore(prefix, store), rank, size, TIMEOUT, host))


class NoTransport(CheckpointTransport):  # type: ignore[misc]
    """Takes the place of the Manager's heal transport, which `_Client` leaves idle.

    `Manager.shutdown` begins by shutting its transport down, which calls `on_shutdown`.
    """

    def __init__(self, on_shutdown: Callable[[], None] = lambda: None) -> None:
        self._on_shutdown = on_shutdown

    def shutdown(self, wait: bool = True) -> None:
        self._on_shutdown()

    def metadata(self) -> str:
        return "diloco_sparse"

    def send_checkpoint(self, *_: object, **__: object) -> None:
        raise RuntimeError("this Manager heals through SparseDiLoCo")

    recv_checkpoint = send_checkpoint


class _Client:
    """Wraps the Manager's client, to make its waits interruptible and to edit its quorums."""

    def __init__(self, client: Any, stand_ins: StandIns) -> None:
        self._client, self.stand_ins = client, stand_ins
        self.refused, self.poll = False, lambda: None
        self.quorum: Any = None
        """The last quorum, with its `roster`, until this island leaves."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def leave(self) -> None:
        quorum, self.quorum = self.quorum, None
        if quorum is not None:
            self.stand_ins.announce(quorum.roster, [quorum.replica_rank])

    def _quorum(self, **request: Any) -> Any:
        reply = start_daemon(lambda: self._client._quorum(**request), "diloco-sparse-quorum")
        while not wait([reply], _POLL).done:
            self.poll()
        real = reply.result()
        roster, own_id = Roster(real.replica_ids), real.replica_ids[real.replica_rank]
        if not roster.valid or own_id not in roster.present:
            raise RuntimeError("the quorum has stand-ins in place of islands that are needed")
        fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
        self.quorum = quorum = SimpleNamespace(**fields, roster=roster)
        quorum.replica_ids, quorum.replica_world_size = roster.present, len(roster.present)
        quorum.replica_rank = roster.present.index(own_id)
        quorum.heal, quorum.recover_dst_replica_ranks = False, []
        # A restarted lighthouse counts from 1 again, so the id also covers the members. Otherwise
        # an island would keep a stale group, or read its peers' old addresses from the store.
        quorum.quorum_id = int.from_bytes(digest(pack([real.quorum_id, real.replica_ids]))[:6])
        quorum.store_address += f"/{real.max_step}"
        return quorum


class BoundGloo(ProcessGroupGloo):  # type: ignore[misc]
    """Gloo on a given address. By default it takes whatever the host's name resolves to."""

    def __init__(self, host: str, timeout: timedelta, store: Any, lighthouse: str) -> None:
        super().__init__(timeout)
        self._host, self._limit = host, timeout
        self._island_store = store  # It must live as long as the Manager, which holds this group.
        self.lighthouse = lighthouse
        """The Manager's lighthouse, whose address the Manager itself does not keep."""

    def _create_pg(self, store: Any, rank: int, world_size: int) -> Any:
        return gloo_group(store, rank, world_size, self._limit, self._host)


def _innermost(group: Any) -> Any:
    """The group that owns the connections, inside any of torchft's wrappers."""
    while isinstance(group, ProcessGroupWrapper) and isinstance(group._pg, ProcessGroup):
        group = group._pg
    return group


def _device_of(backend: str) -> str:
    """The type of device whose tensors a backend moves."""
    if backend.startswith("torchcomms"):
        raise ValueError(
            f"the Manager's process group, {backend}, cannot send messages of unequal sizes; "
            "build the Manager with torchft.ProcessGroupGloo"
        )
    if "xccl" in backend:
        return "xpu"
    return "cuda" if "ccl" in backend else "cpu"


def _configure(gloo: Any, address: str, replica_id: str, rank: int, size: int, *more: Any) -> None:
    """torchft's `configure`, but it gives up after its timeout. Gloo waits five times that."""
    gloo._replica_id, gloo._rank = replica_id, rank
    gloo._quorum_id, gloo._group_rank, gloo._group_world_size, gloo._global_ranks = more
    gloo.abort(errored=False)

    def connect() -> Any:
        store = process_group.create_store_client(address, gloo._timeout)
        return gloo._create_pg(store, rank, size)

    connected = start_daemon(connect, "diloco-sparse-connect")
    seconds = gloo._timeout.total_seconds()
    if not wait([connected], seconds).done:
        raise TimeoutError(f"not every island of the quorum connected within {seconds:g} s")
    gloo._pg = connected.result()
