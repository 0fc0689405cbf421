"""The transport over the user's torchft `Manager`, whose private attributes it relies on.

The Manager keeps finding quorums, rebuilding its process group and taking votes. Its healing is
turned off, because it compares step numbers only, unpickles, and opens a port. Islands heal each
other over the process group instead, by digest.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torchft import Manager
from torchft.checkpointing import CheckpointTransport, HTTPTransport
from torchft.manager import REPLICA_ID_KEY
from torchft.process_group import (
    ProcessGroup,
    ProcessGroupGloo,
    ProcessGroupWrapper,
    create_store_client,
)

from diloco_sparse.errors import DiLoCoError, MismatchError, WaitTimeoutError
from diloco_sparse.ranks import TIMEOUT, RankGroup, gloo_group
from diloco_sparse.store import start_daemon
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.collective import Collective
from diloco_sparse.transport.departures import Roster, StandIns
from diloco_sparse.transport.quorum import listed
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import digest, pack

# The Manager keeps finding quorums, rebuilding its process group and taking votes. Its healing is
# turned off, because it compares step numbers only, unpickles, and opens a port. Islands heal each
# other over the process group instead, by digest.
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
        self._device = _device_of(manager._pg)
        if overlap and self._device != "cpu":
            raise ValueError(
                "fragment_sync_delay needs a Manager built with torchft.ProcessGroupGloo: on "
                f"{manager._pg.getBackendName()}, a round that runs behind training can deadlock "
                "with the model's own collectives"
            )
        self.name = manager._replica_id or None
        self._manager = manager
        self._group_id: int | None = None
        self._last_wait = 0.0
        if not isinstance(manager._client, _Client):
            manager._client = _Client(manager._client, _stand_ins(manager))
            _limit_connecting(manager._pg)
            stock = manager._checkpoint_transport
            manager._checkpoint_transport = NoTransport(on_shutdown=manager._client.leave)
            stock.shutdown()
            if isinstance(stock, HTTPTransport):
                stock._server.server_close()
        self._client: _Client = manager._client
        super().__init__(self._form_rank_group())

    def first_round(self) -> int:
        return max(int(self._manager.current_step()), 0)

    def join(self, round: int, deadline: Deadline) -> Communicator:
        manager = self._manager
        if self._client.refused:
            raise MismatchError("the other islands have refused this Manager; build a new one")
        manager._step = round
        needed = manager._min_replica_size
        others = listed(self._known - {self.name}) or "other islands"
        cause = f"the lighthouse or {others} (a round needs {needed})"
        self._client.poll = lambda: deadline.check(cause)
        allowed = manager._quorum_timeout.total_seconds()
        longest, waited = max(_LONGEST_REQUEST, allowed), 0.0
        timeout = min(max(_FIRST_REQUEST, 2 * self._last_wait), allowed)
        while True:
            started = time.monotonic()
            with self.ranks.failing_together():
                quorum = self._request(timeout, deadline)
                enough = quorum is not None and quorum.replica_world_size >= needed
                if quorum is not None and not enough:
                    present = {replica.rpartition(":")[0] for replica in quorum.replica_ids}
                    absent = listed(self._known - present) or "more islands"
                    cause = (
                        f"{absent} ({quorum.replica_world_size} of the {needed} needed are here)"
                    )
                if not enough:
                    deadline.check(cause)
            # Every rank must have the same quorum, and make its requests at the same times.
            mine = (quorum.quorum_id if enough else None, time.monotonic() - started)
            ids, times = zip(*self.ranks.all_gather(mine, tuple[int | None, float]), strict=True)
            waited += max(times)
            if enough and len(set(ids)) == 1:
                break
            if max(times) > timeout / 2:
                timeout = min(2 * timeout, longest)
            time.sleep(max(_POLL - max(times), 0))

        self._last_wait = min(waited, longest / 2)
        self._client.keep_stand_ins()
        self.spare = not manager.is_participating()
        if quorum.quorum_id != self._group_id:
            self._group_id, self._communicator = quorum.quorum_id, self._new_communicator(quorum)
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
        committed = all(self.ranks.all_gather(committed, bool))
        if not committed:
            # Closing the sockets spares the peers that still wait on them a timeout.
            _disconnect(manager._pg)
            manager._quorum_id, self._group_id = -1, None
            self._remove(refused)
        return committed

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

    def _remove(self, refused: Sequence[int]) -> None:
        """Keep the next quorum from waiting for the refused members, or leave if this is one."""
        dismissed = {rank for ranks in self.ranks.all_gather(refused, list[int]) for rank in ranks}
        if self._communicator.rank not in dismissed:
            self._client.announce(dismissed)
            return
        self._client.refused = True
        self._client.leave()
        if self._manager._manager is not None:
            self._manager._manager.shutdown()  # Its heartbeats would make the lighthouse wait.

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

    def _form_rank_group(self) -> RankGroup:
        manager = self._manager
        store, rank, size = manager._store, manager._group_rank, manager._group_world_size
        if size == 1:
            return RankGroup()
        prefix = "diloco_sparse/" + store.get(REPLICA_ID_KEY).decode()
        prefix += f"/{(store.add(prefix, 1) - 1) // size}"  # The store may outlive a rank group.
        host = getattr(manager._pg, "_host", None)  # That of `build_manager`.
        return RankGroup(gloo_group(PrefixStore(prefix, store), rank, size, TIMEOUT, host))

    def _new_communicator(self, quorum: Any) -> Communicator:
        backend, failure = self._manager._pg, self._manager.errored()
        if failure is not None:
            backend = _Unconnected(failure.original_exception)
        seconds = _timeout_of(backend, self._manager._timeout)
        return Communicator(
            backend, quorum.replica_rank, quorum.replica_world_size, self._device, seconds
        )


def _stand_ins(manager: Manager) -> StandIns | None:
    """Make the `StandIns` of an island's first rank, if the lighthouse's address is known."""
    known = getattr(manager._pg, "lighthouse", None) or os.environ.get("TORCHFT_LIGHTHOUSE")
    return StandIns(known) if known and manager._group_rank == 0 else None


class _Unconnected:
    """Takes the place of a group that did not connect, so that the attempt names the cause."""

    def __init__(self, cause: Exception) -> None:
        self._cause = cause

    def alltoall_base(self, *_: object) -> None:
        raise self._cause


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

    def __init__(self, client: Any, stand_ins: StandIns | None) -> None:
        self._client, self._stand_ins = client, stand_ins
        self._roster: Roster | None = None
        """The roster of the last quorum, until this island leaves."""
        self.refused = False
        self.poll = lambda: None
        self.quorum: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def keep_stand_ins(self) -> None:
        """Keep the next quorum from waiting for islands that had left before the last one."""
        if self._stand_ins is not None and self._roster is not None:
            self._stand_ins.renew(self._roster)

    def announce(self, ranks: Collection[int]) -> None:
        """Keep the next quorum from waiting for these members of the last one."""
        roster = self._roster
        if self._stand_ins and roster and 0 < len(ranks) < len(roster.present):
            self._stand_ins.announce(roster, [roster.present[rank] for rank in ranks])

    def leave(self) -> None:
        if self._roster is not None:
            self.announce([self.quorum.replica_rank])
            self._roster = None

    def _quorum(self, **request: Any) -> Any:
        reply = start_daemon(lambda: self._client._quorum(**request), "diloco-sparse-quorum")
        while not wait([reply], _POLL).done:
            self.poll()
        real = reply.result()
        roster, own_id = Roster(real.replica_ids), real.replica_ids[real.replica_rank]
        if not roster.valid or own_id not in roster.present:
            raise RuntimeError("the quorum has stand-ins in place of islands that are needed")
        fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
        self.quorum = quorum = SimpleNamespace(**fields)
        self._roster = roster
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

    def _create_pg(self, store: Any, rank: int, world_size: int) -> dist.ProcessGroup:
        return gloo_group(store, rank, world_size, self._limit, self._host)


def _innermost(group: Any) -> Any:
    """The group that owns the connections, inside any of torchft's wrappers."""
    while isinstance(group, ProcessGroupWrapper) and isinstance(group._pg, ProcessGroup):
        group = group._pg
    return group


def _device_of(group: Any) -> str:
    """The type of device whose tensors the group moves."""
    backend = _innermost(group).getBackendName()
    if backend.startswith("torchcomms"):
        raise ValueError(
            f"the Manager's process group, {backend}, cannot send messages of unequal sizes; "
            "build the Manager with torchft.ProcessGroupGloo"
        )
    if "xccl" in backend:
        return "xpu"
    return "cuda" if "ccl" in backend else "cpu"


def _timeout_of(group: Any, default: timedelta) -> float:
    """The seconds that one collective may take."""
    timeout = getattr(_innermost(group), "_timeout", default)
    return timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)


def _disconnect(group: Any) -> None:
    """Close the group's connections until it is configured again."""
    with suppress(RuntimeError):
        _innermost(group).abort()  # A wrapper's own `abort` would discard the group inside it.


def _limit_connecting(group: Any) -> None:
    """Have a Gloo group give up connecting after its timeout. Gloo itself waits five times that."""
    gloo = _innermost(group)
    if isinstance(gloo, ProcessGroupGloo) and type(gloo).configure is ProcessGroupGloo.configure:
        gloo.configure = partial(_configure, gloo)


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
