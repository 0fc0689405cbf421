"""Finds what to sync in the user's modules, and builds the fragments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import naming, shards
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.optimizer.fragment.buffers import Buffer
from diloco_sparse.optimizer.fragment.fragment import Fragment
from diloco_sparse.optimizer.fragment.outer import Outer
from diloco_sparse.optimizer.fragment.ownership import Ownership
from diloco_sparse.optimizer.fragment.plan import Budget
from diloco_sparse.optimizer.fragment.storage import Storage

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Layout(NamedTuple):
    """One rank's view of the model."""

    fragments: list[Fragment]
    frozen: dict[str, Tensor]
    """The parameters that this rank owns and that are not trained."""
    borrowed: dict[str, Tensor]
    """The trainable parameters that another rank of the island syncs."""


def build_fragments(
    modules: Sequence[nn.Module],
    optimizers: Sequence[Optimizer] | None,
    compressor: Compressor,
    storage: Storage,
    ownership: Ownership,
) -> Layout:
    """Make one fragment of each module, with its outer optimizer or else the library's own step.

    A tensor that several modules share belongs to the first. With several fragments, names begin
    with the fragment's index, as in `1/weight`.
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
        for attribute, name in naming.buffers(module).items():
            if attribute not in seen and ownership.owns(getattr(*attribute)):
                seen.add(attribute)
                buffers[index].append(Buffer(prefix + name, *attribute))

    trainable = [parameter for parameter in homes if parameter.requires_grad]
    if not trainable:
        raise ValueError("model_fragments have no trainable parameter")
    precisions = compressor.precisions([aliases[parameter] for parameter in trainable])
    params: list[list[Param]] = [[] for _ in modules]
    whole_sizes: list[list[int]] = [[] for _ in modules]
    last_chunks, ranks = dict[int, Chunk](), ownership.ranks
    for parameter, precision in zip(trainable, precisions, strict=True):
        name, home = aliases[parameter][0], homes[parameter]
        _check(name, parameter)
        if ownership.owns(parameter):
            param = Param(
                name,
                parameter,
                storage.zeros(shards.local(parameter).shape),
                precision,
                rank=ranks.rank,
                number=len(whole_sizes[home]),
                previous=last_chunks.get(home),
            )
            params[home].append(param)
            if param.chunks:
                last_chunks[home] = param.chunks[-1]
        whole_sizes[home].append(parameter.numel())

    outers = _outers(optimizers, params, storage)
    fragments = [
        Fragment(params[index], buffers[index], outers[index], compressor, whole_sizes[index])
        for index in range(len(modules))
    ]
    if (limit := compressor.byte_limit) is not None:
        for fragment in fragments:
            fragment.budget = Budget.of_rank(limit, fragment.size, fragment.least_payload, ranks)
    frozen: dict[str, Tensor] = {
        aliases[p][0]: p for p in homes if not p.requires_grad and ownership.owns(p)
    }
    borrowed: dict[str, Tensor] = {aliases[p][0]: p for p in trainable if not ownership.owns(p)}
    return Layout(fragments, frozen, borrowed)


def _outers(
    optimizers: Sequence[Optimizer] | None, params: Sequence[list[Param]], storage: Storage
) -> list[Outer]:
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
