"""Finds what to sync in the user's modules, and builds the fragments."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import naming
from diloco_sparse.compress import Compressor
from diloco_sparse.optimizer.budget import Budget, framing
from diloco_sparse.optimizer.buffers import Buffer
from diloco_sparse.optimizer.fragment import Fragment
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.ranks import Ranks
from diloco_sparse.optimizer.storage import Storage
from diloco_sparse.optimizer.weight import Weight

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def build_fragments(
    modules: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    compressor: Compressor,
    storage: Storage,
    ranks: Ranks,
) -> tuple[list[Fragment], dict[str, Tensor], dict[str, Tensor]]:
    """Returns this rank's part of the fragments, its frozen parameters by name, and the trainable
    parameters that another rank syncs.

    A tensor that several fragments share belongs to the first. With several fragments, names
    begin with the fragment's index, as in `1/weight`.
    """
    prefixes = [f"{index}/" if len(modules) > 1 else "" for index in range(len(modules))]
    homes: dict[nn.Parameter, int] = {}
    aliases: dict[nn.Parameter, list[str]] = {}
    buffers: list[list[Buffer]] = [[] for _ in modules]
    seen: set[tuple[nn.Module, str]] = set()
    for index, (module, prefix) in enumerate(zip(modules, prefixes, strict=True)):
        for parameter, names in naming.parameters(module).items():
            homes.setdefault(parameter, index)
            aliases.setdefault(parameter, []).extend([*(prefix + n for n in names), *names])
        for place, name in naming.buffers(module).items():
            if place not in seen and ranks.owns(getattr(*place)):
                seen.add(place)
                buffers[index].append(Buffer(prefix + name, *place))

    trainable = [parameter for parameter in homes if parameter.requires_grad]
    if not trainable:
        raise ValueError("model_fragments have no trainable parameter")
    precisions = compressor.precisions([aliases[parameter] for parameter in trainable])
    weights: list[list[Weight]] = [[] for _ in modules]
    indices = [itertools.count() for _ in modules]
    for parameter, precision in zip(trainable, precisions, strict=True):
        name = aliases[parameter][0]
        _check(name, parameter)
        if ranks.owns(parameter):
            home, rank = homes[parameter], ranks.team.rank
            weights[home].append(
                Weight(name, parameter, precision, storage, compressor, rank, indices[home])
            )

    stepped: dict[Optimizer, list[Weight]] = {}
    for optimizer, own in zip(optimizers, weights, strict=True):
        stepped.setdefault(optimizer, []).extend(own)
    outers = {optimizer: Outer(optimizer, own, storage) for optimizer, own in stepped.items()}
    fragments = [
        Fragment(weights[index], buffers[index], outers[optimizer], compressor)
        for index, optimizer in enumerate(optimizers)
    ]
    if compressor.ceiling is not None:
        _share_out(compressor.ceiling, fragments, ranks)
    frozen = [p for p in homes if not p.requires_grad and ranks.owns(p)]
    borrowed = [p for p in trainable if not ranks.owns(p)]
    return fragments, {aliases[p][0]: p for p in frozen}, {aliases[p][0]: p for p in borrowed}


def _share_out(ceiling: int, fragments: Sequence[Fragment], ranks: Ranks) -> None:
    """Each rank gets the least that it can do with, and of the rest as much as it has weights."""
    for fragment in fragments:
        needs = fragment.least_payload + framing("")
        sizes, floors = zip(
            *ranks.team.gather((fragment.size, needs), tuple[int, int]), strict=True
        )
        if ceiling < sum(floors):
            raise ValueError(
                f"max_bytes must be at least {sum(floors)} for this model, not {ceiling}"
            )
        total = needs + (ceiling - sum(floors)) * fragment.size // max(sum(sizes), 1)
        fragment.budget = Budget(total, fragment.least_payload)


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
