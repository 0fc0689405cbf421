"""The ranks of one island: how they agree, and how they divide the work of a round.

Each rank keeps state for its own part of the model. Under FSDP2 that part is its shards. A tensor
of which several ranks hold a copy, as under DDP, HSDP and tensor parallelism, is owned by one of
them, which passes the result of a round to the others.
"""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import PrefixStore

from diloco_sparse import errors, naming, shards
from diloco_sparse.errors import ExchangeError, FormatError, MismatchError, StoreError
from diloco_sparse.wire.communicator import NOTHING, Communicator
from diloco_sparse.wire.primitives import Bytes, concatenate, digest, pack, tensor_bytes, unpack

T = TypeVar("T")

TIMEOUT = timedelta(days=7)
"""It is long, as a rank may wait for another's heal. A rank that dies is noticed by its sockets."""
_LIMIT = 2**32
_SHARED_ERRORS = ExchangeError, FormatError, errors.WaitTimeoutError, StoreError, MismatchError
"""A later one is graver."""
_Hop = tuple[dist.ProcessGroup, int]
"""The group and the source of one broadcast on the way from a tensor's owner to its copies."""


class RankGroup:
    """An island's ranks, on a Gloo group of their own so as not to mix with DDP's collectives."""

    def __init__(self, backend: dist.ProcessGroup | None = None) -> None:
        self.backend = backend
        self.rank, self.size = (backend.rank(), backend.size()) if backend else (0, 1)
        self._link = Communicator(backend, self.rank, self.size, "cpu", TIMEOUT.total_seconds())

    @classmethod
    def of(cls, ranks: Sequence[int]) -> "RankGroup":
        """A new group for the global ranks of an island. All of them make this call."""
        return cls(new_gloo_group(ranks) if len(ranks) > 1 else None)

    def another(self) -> "RankGroup":
        """The same ranks on a new group, for another thread. All of them make this call."""
        assert self.backend is not None
        prefix = self.all_gather(secrets.token_hex(8), str)[0]
        store = PrefixStore(prefix, self.backend.get_group_store())
        return RankGroup(gloo_group(store, self.rank, self.size, TIMEOUT, None))

    def to_first(self, messages: Iterator[Bytes]) -> Iterator[Bytes]:
        """Yield the messages of all ranks on the first. It ends when no rank has any left."""
        yield from messages if self.rank == 0 else ()
        while arrived := self._link.all_to_all({0: next(messages, NOTHING)}, 2**62):
            yield from filter(len, arrived.values())

    def all_gather(self, value: T, kind: Any) -> list[T]:
        """Return every rank's value, which must have the type `kind`."""
        if self.size == 1:
            return [value]
        try:
            messages = self._link.all_gather(concatenate([pack(value)]), _LIMIT)
        except ExchangeError as error:
            # Trying again cannot help, so this is not an ExchangeError.
            raise errors.DiLoCoError(f"another rank of this island is gone: {error}") from None
        return [unpack(message, kind, "message from a rank") for message in messages]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If this block raises one of this package's errors on any rank, it does so on all."""
        own = None
        try:
            yield
        except _SHARED_ERRORS as error:
            own = error
        if (worst := self.worst(own)) is not None:
            raise worst

    def worst(self, own: Exception | None) -> Exception | None:
        """The gravest of the ranks' errors, if any has one."""
        grade = max(i if isinstance(own, kind) else -1 for i, kind in enumerate(_SHARED_ERRORS))
        worst, text = max(self.all_gather((grade, str(own)), tuple[int, str]))
        return own if worst == grade else _SHARED_ERRORS[worst](f"on another rank: {text}")


def new_gloo_group(ranks: Sequence[int]) -> Any:
    """A new group of these global ranks. All of them make this call, and no others."""
    return dist.new_group(list(ranks), TIMEOUT, "gloo", use_local_synchronization=True)


def gloo_group(store: Any, rank: int, size: int, timeout: timedelta, host: str | None) -> Any:
    """Create a Gloo group outside torch.distributed's registry, optionally on a given address."""
    gloo: Any = dist.ProcessGroupGloo
    options: Any = timeout
    if host is not None:
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = timeout, 2
    backend = gloo(store, rank, size, options)
    kind, group = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group


def island_ranks(modules: Sequence[nn.Module]) -> list[int]:
    """The global ranks that hold this model together, as far as it shows."""
    sharded = (p for module in modules for p in module.parameters() if shards.is_sharded(p))
    found = {rank for parameter in sharded for rank in shards.ranks(parameter)}
    group = _ddp_group(modules)
    if not found and group is not None and group.size() > 1:
        return list(dist.get_process_group_ranks(group))
    return sorted(found)


class Ownership:
    """Which rank of an island syncs each tensor, and how the result reaches its other copies."""

    def __init__(self, ranks: RankGroup, modules: Sequence[nn.Module]) -> None:
        together = island_ranks(modules)
        shards.require_one_island(ranks.size, len(together))
        self.ranks, self.modules = ranks, modules
        parameters = list(dict.fromkeys(p for m in modules for p in naming.parameters(m)))
        plain = [parameter for parameter in parameters if not shards.is_sharded(parameter)]
        self.replicas = ranks.size > 1 and self._all(len(plain) == len(parameters))
        """Whether every rank holds the whole model, as under DDP."""
        # Pipeline stages could hold equal tensors by chance, but no mesh of theirs has all ranks.
        one_model = ranks.size > 1 and (self.replicas or self._all(len(together) == ranks.size))
        copied = one_model and self._equal(plain) and bool(plain)
        self.replicas &= copied
        self._everyone = [_fastest_group(ranks, modules)] if copied else []
        self._routes: dict[Tensor, list[_Hop]] = {}
        """For each parameter of which other ranks hold copies, how its owner reaches them."""
        self._assign_owners([p for p in parameters if p.requires_grad or self.replicas])

    def owns(self, tensor: Tensor) -> bool:
        """Whether this rank syncs the tensor with the other islands."""
        return all(group.rank() == source for group, source in self._route(tensor))

    def borrowed(self) -> list[Tensor]:
        """The tensors that `refresh` may overwrite on this rank."""
        return [t for t in self._copies(None, frozen=False) if not self.owns(t)]

    def refresh(self, fragment: int | None = None, *, frozen: bool = False) -> None:
        """Broadcast the owners' tensors to their copies, in one fragment or in all."""
        shards.reshard(self.modules)
        for tensor in self._copies(fragment, frozen=frozen):
            part = shards.local(tensor)
            packed = part.contiguous()
            for group, source in self._route(tensor):
                group.broadcast(packed, source).wait()
            if not part.is_contiguous():
                part.copy_(packed)

    def _assign_owners(self, parameters: Sequence[Tensor]) -> None:
        """Give each tensor, the largest first, to the holder of a copy that owns the least."""
        loads: dict[tuple[dist.ProcessGroup, ...], list[int]] = {}
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            sharded = shards.is_sharded(parameter)
            if groups := tuple(shards.copy_groups(parameter) if sharded else self._everyone):
                sizes = [group.size() for group in groups]
                load = loads.setdefault(groups, [0] * math.prod(sizes))
                owner = load.index(min(load))
                load[owner] += parameter.numel() * parameter.requires_grad
                sources = map(int, np.unravel_index(owner, sizes))
                self._routes[parameter] = list(zip(groups, sources, strict=True))

    def _route(self, tensor: Tensor) -> list[_Hop]:
        """Under DDP, buffers go to rank 0, whose values DDP gives to the others anyway."""
        default = [(group, 0) for group in self._everyone if self.replicas]
        return self._routes.get(tensor, default)

    def _copies(self, fragment: int | None, *, frozen: bool) -> list[Tensor]:
        """The tensors of which several ranks hold a copy; the frozen parameters only if asked."""
        if not self._routes:
            return []
        modules = self.modules if fragment is None else [self.modules[fragment]]
        tensors = dict.fromkeys(t for module in modules for t in naming.tensors(module).values())
        moving = [t for t in tensors if frozen or t.requires_grad or t not in self._routes]
        return [tensor for tensor in moving if self._route(tensor)]

    def _all(self, condition: bool) -> bool:
        return all(self.ranks.all_gather(condition, bool))

    def _equal(self, parameters: Sequence[Tensor]) -> bool:
        """Whether all ranks hold the same bits. The fragments may lie inside DDP's wrapper."""
        mine = digest(*(digest(tensor_bytes(parameter)) for parameter in parameters))
        return set(self.ranks.all_gather(mine, bytes)) == {mine}


def _fastest_group(ranks: RankGroup, modules: Sequence[nn.Module]) -> Any:
    """Another group of the same ranks in the same order, as a round's thread may use `ranks`."""
    for group in (_ddp_group(modules), dist.group.WORLD):
        if group is not None and (group.rank(), group.size()) == (ranks.rank, ranks.size):
            return group
    return ranks.another().backend


def _ddp_group(modules: Sequence[nn.Module]) -> dist.ProcessGroup | None:
    wrappers = (m for module in modules for m in module.modules())
    ddp = next((m for m in wrappers if isinstance(m, nn.parallel.DistributedDataParallel)), None)
    return None if ddp is None else ddp.process_group
