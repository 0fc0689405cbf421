"""Checks `SparseDiLoCo`'s arguments. Each error names the argument and what it should be."""

import re
import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from diloco_sparse.bucket.settings import Bucket
from diloco_sparse.compress.chunks import Param
from diloco_sparse.compress.sampling import sample
from diloco_sparse.compress.settings import require_number
from diloco_sparse.exchange.process_group import ProcessGroupCoordinator, rank_group_of
from diloco_sparse.keys import KeySource, require_key
from diloco_sparse.optimizer.bucket.transport import BucketTransport
from diloco_sparse.optimizer.collective.transport import CollectiveTransport
from diloco_sparse.optimizer.fragment.ownership import island_ranks
from diloco_sparse.optimizer.loop.step_plan import MAX_STEPS
from diloco_sparse.optimizer.protocol.quorum import MAX_WEIGHT, MIN_WEIGHT
from diloco_sparse.optimizer.protocol.transport import Transport
from diloco_sparse.ranks import RankGroup

_MAX_NAME = 128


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


def outer_optimizers(
    given: Any, fragments: int, inners: Sequence[Optimizer]
) -> list[Optimizer] | None:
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


def backup_device(given: Any) -> torch.device:
    try:
        return torch.empty(0, device=given or "cpu").device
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


def weight(given: Any) -> float:
    value = given.item() if hasattr(given, "item") else given
    if value != 0:
        require_number("weight, unless it is 0,", value, MIN_WEIGHT, MAX_WEIGHT)
    return float(value)


def count(argument: str, given: Any, least: int) -> int:
    if not isinstance(given, Integral) or not least <= int(given) <= MAX_STEPS:
        raise ValueError(f"{argument} must be a whole number from {least} to 2^40, not {given!r}")
    return int(given)


def require_visible_steps(params: Sequence[Param], ranks: RankGroup) -> None:
    """Refuse 16-bit matrices on which most of a round's inner steps have had no effect."""
    narrow = [p for p in params if p.parameter.itemsize < 4 and p.anchor.ndim > 1 and p.chunks]
    own = [float((each.movement != 0).mean()) for each in sample(narrow).values()]
    moved = [share for shares in ranks.all_gather(own, list[float]) for share in shares if share]
    if moved and (share := np.median(moved)) < 0.5:
        raise ValueError(
            f"only {share:.0%} of the 16-bit weights moved in a round: the inner steps round "
            "away. Keep the parameters in FP32, and use autocast"
        )


def transport(manager: Any, fragments: Sequence[nn.Module], delay: int) -> Transport:
    torchft = sys.modules.get("torchft")  # Whoever has a Manager has imported it.
    if torchft is not None and isinstance(manager, torchft.Manager):
        from diloco_sparse.exchange.torchft import ManagerCoordinator

        return CollectiveTransport(ManagerCoordinator(manager, overlap=delay > 0))
    if isinstance(manager, dist.ProcessGroup):
        ranks = island_ranks(fragments)
        return CollectiveTransport(ProcessGroupCoordinator(manager, ranks, overlap=delay > 0))
    if isinstance(manager, Bucket):
        group = manager.island_group
        ranks = island_ranks(fragments) if group is None else dist.get_process_group_ranks(group)
        return BucketTransport(manager, rank_group_of(ranks))
    raise ValueError(
        "manager must be a Bucket, a torchft Manager or a process group such as "
        f"torch.distributed.group.WORLD, not {type(manager).__name__}"
    )
