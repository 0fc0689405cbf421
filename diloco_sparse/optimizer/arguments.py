"""Checks `SparseDiLoCo`'s arguments, and makes fragments and a transport of them.

Each error names the argument and what it should be.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import naming, shards
from diloco_sparse.compress.base import Compressor
from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.kernels.device import Storage
from diloco_sparse.keys import KeySource, require_key
from diloco_sparse.optimizer.buffers import Buffer
from diloco_sparse.optimizer.fragment import Budget, Fragment, Members
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.state import SharedState
from diloco_sparse.ranks import Ownership, RankGroup, island_ranks
from diloco_sparse.transport.base import Transport
from diloco_sparse.transport.bucket import Bucket
from diloco_sparse.transport.bucket_rounds import BucketTransport
from diloco_sparse.transport.process_group import ProcessGroupTransport

_Optimizers = list[Optimizer] | None
_StorageFor = Callable[[list[Tensor], int], Storage]
_MAX_NAME = 128
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def modules(fragments: Any) -> list[nn.Module]:
    listed = isinstance(fragments, list | tuple | nn.ModuleList) and len(fragments)
    if not listed or not all(isinstance(fragment, nn.Module) for fragment in fragments):
        raise ValueError("model_fragments must be a list of modules, such as [model]")
    return list(fragments)


def period(sync_every: Any, fragments: int, delay: Any) -> int:
    """The number of inner steps from one round to the next."""
    if not isinstance(sync_every, Integral) or int(sync_every) < 1 or sync_every % fragments:
        raise ValueError(
            f"sync_every must be a positive multiple of the number of fragments, {fragments}, "
            f"not {sync_every!r}"
        )
    steps = int(sync_every) // fragments
    if not isinstance(delay, Integral) or not 0 <= int(delay) < steps:
        raise ValueError(
            f"fragment_sync_delay must be a whole number from 0 to {steps - 1}, less than the "
            f"steps between rounds, not {delay!r}"
        )
    return steps


def optimizers(argument: str, given: Any) -> list[Optimizer]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(optimizer, Optimizer) for optimizer in listed):
        raise ValueError(f"{argument} must be a torch optimizer or a list of them")
    return listed


def outer_optimizers(given: Any, fragments: int, inners: Sequence[Optimizer]) -> _Optimizers:
    """The outer optimizer of each fragment, or None for the library's own outer step."""
    if given is None:
        return None
    outers = optimizers("outer_optimizer", given)
    if isinstance(given, Optimizer):
        outers *= fragments
    if len(outers) != fragments:
        raise ValueError(f"there are {len(outers)} outer optimizers for {fragments} fragments")
    if any(outer in inners for outer in outers):
        raise ValueError("the inner and the outer optimizer must be different objects")
    return outers


def backup_device(given: Any) -> torch.device | None:
    try:
        return None if given is None else torch.empty(0, device=given).device
    except (AssertionError, RuntimeError, TypeError) as error:  # Without CUDA, torch asserts.
        cause = str(error).partition("\n")[0]
        raise ValueError(f"backup_device {given!r} cannot be used: {cause}") from None


def name(given: Any) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= _MAX_NAME or not given.isprintable():
        raise ValueError(f"name must be 1 to {_MAX_NAME} printable characters, not {given!r}")
    return given


def key(given: KeySource, manager: Any) -> bytes | None:
    """The shared key. Without one, a remote bucket is only read."""
    writes = isinstance(manager, Bucket) and not manager.read_only
    return require_key(given, re.sub("://.*", "://...", str(manager.url)) if writes else None)


def transport(manager: Any, fragments: Sequence[nn.Module], delay: int) -> Transport:
    if isinstance(manager, Transport):
        return manager
    torchft = sys.modules.get("torchft")  # Whoever has a Manager has imported it.
    if torchft is not None and isinstance(manager, torchft.Manager):
        from diloco_sparse.transport.torchft import TorchftTransport

        return TorchftTransport(manager, overlap=delay > 0)
    if isinstance(manager, dist.ProcessGroup):
        return ProcessGroupTransport(manager, island_ranks(fragments), overlap=delay > 0)
    if isinstance(manager, Bucket):
        group = manager.island_group
        ranks = island_ranks(fragments) if group is None else dist.get_process_group_ranks(group)
        return BucketTransport(manager, RankGroup.of(ranks))
    raise ValueError(
        "manager must be a Bucket, a torchft Manager or a process group such as "
        f"torch.distributed.group.WORLD, not {type(manager).__name__}"
    )


def shared_state(
    ownership: Ownership, optimizers: _Optimizers, rule: Compressor, storage_for: _StorageFor
) -> SharedState:
    """Make one fragment of each module, with its outer optimizer or else the library's own step.

    A tensor that several modules share belongs to the first. With several fragments, names begin
    with the fragment's index, as in `1/weight`.
    """
    members = [Members([], [], [], []) for _ in ownership.modules]
    homes: dict[nn.Parameter, Members] = {}
    aliases: dict[nn.Parameter, list[str]] = {}
    seen: set[tuple[nn.Module, str]] = set()
    for index, (module, home) in enumerate(zip(ownership.modules, members, strict=True)):
        prefix = f"{index}/" if len(members) > 1 else ""
        for parameter, names in naming.parameters(module).items():
            homes.setdefault(parameter, home)
            aliases.setdefault(parameter, []).extend([*(prefix + n for n in names), *names])
        for attribute, name in naming.buffers(module).items():
            if attribute not in seen:
                seen.add(attribute)
                home.all_buffers.append(Buffer(prefix + name, *attribute))
        home.buffers.extend(each for each in home.all_buffers if ownership.owns(each.live))

    if not (trainable := [parameter for parameter in homes if parameter.requires_grad]):
        raise ValueError("model_fragments have no trainable parameter")
    precisions = rule.precisions([aliases[parameter] for parameter in trainable])
    for parameter, precision in zip(trainable, precisions, strict=True):
        name, home = aliases[parameter][0], homes[parameter]
        _check(name, parameter)
        home.all_params.append(param := Param(name, parameter, len(home.all_params), precision))
        if ownership.owns(parameter):
            home.params.append(param)

    owned = sum(param.size for each in members for param in each.params)
    storage = storage_for(list(map(shards.local, trainable)), owned)
    anchors = partial(storage.zeros, crosses_bus=True)
    layouts = [Layout(each.params, ownership.ranks.rank, anchors) for each in members]
    outers = _outers(optimizers, [each.params for each in members], storage)
    parts = zip(members, layouts, outers, strict=True)
    fragments = [Fragment(*each, rule, storage) for each in parts]
    for each in fragments:
        each.outer.make_room(each.layout)
        if (limit := rule.byte_limit) is not None:
            each.budget = Budget.of_rank(limit, each.size, each.least_payload, ownership.ranks)
    frozen = {aliases[p][0]: p for p in homes if not p.requires_grad}
    return SharedState(fragments, frozen, ownership.owns)


def _outers(optimizers: _Optimizers, params: list[list[Param]], storage: Storage) -> list[Outer]:
    """The outer step of each fragment. Several may share an optimizer."""
    if optimizers is None:
        return [Outer(None, own, storage) for own in params]
    stepped: dict[Optimizer, list[Param]] = {}
    for optimizer, own in zip(optimizers, params, strict=True):
        stepped.setdefault(optimizer, []).extend(own)
    outers = {optimizer: Outer(optimizer, own, storage) for optimizer, own in stepped.items()}
    return [outers[optimizer] for optimizer in optimizers]


def _check(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
        raise ValueError(f"parameter {name!r} has no values yet; materialise the model first")
    if getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False):
        raise ValueError(
            f"parameter {name!r} is managed by FullyShardedDataParallel (FSDP1), which is not "
            "supported; shard the model with torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    if parameter.dtype not in _DTYPES:
        raise ValueError(f"parameter {name!r} is {parameter.dtype}, which cannot be synced")
