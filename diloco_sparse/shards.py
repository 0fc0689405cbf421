"""Helpers for DTensor and FSDP2. Neither is imported until it is used."""

from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor, cat, nn
from torch.distributed._composable_state import _module_state_mapping


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in (nn.Parameter, Tensor) and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return cast(Tensor, tensor.detach().to_local() if is_sharded(tensor) else tensor.detach())


def whole(tensor: Any) -> Tensor:
    """Gather a whole tensor. If it is sharded, every rank that holds it must call this."""
    return cast(Tensor, tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach())


def corner(tensor: Any) -> tuple[int, ...]:
    """The index in the whole tensor at which this rank's part begins."""
    if not is_sharded(tensor):
        return (0,) * int(tensor.ndim)
    (part,) = tensor.__create_chunk_list__()  # As torch.distributed.checkpoint asks.
    return tuple(part.offsets)


def cut(parts: list[Tensor], tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, given the copy or the rows that each of some ranks had."""
    rows = parts[0] if parts[0].shape == tensor.shape else cat(parts)
    box = zip(corner(tensor), local(tensor).shape, strict=True)
    return rows[tuple(slice(at, at + size) for at, size in box)]


def ranks(tensor: Any) -> list[int]:
    """The global ranks that hold a sharded tensor."""
    return list(tensor.device_mesh.mesh.flatten().tolist())


def require_one_island(ranks: int, together: int) -> None:
    """Ranks that passed for islands would average unlike shards, or fill a quorum by themselves."""
    if ranks < together:
        raise ValueError(
            f"{together} ranks train this model together, so they are one island: give each a "
            f"torchft Manager with its rank, world_size={together} and the island's replica_id, as "
            "build_manager does when given island_group, or give the Bucket an island_group"
        )


def copy_groups(tensor: Any) -> list[Any]:
    """The process group of each mesh dimension along which a sharded tensor is replicated."""
    copied = (axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate())
    return [group for group in map(tensor.device_mesh.get_group, copied) if group.size() > 1]


def describe(tensor: Any) -> str:
    """Describe a tensor's whole shape, and how it is sharded."""
    shape = str(list(tensor.shape))
    if not is_sharded(tensor):
        return shape
    return f"{shape} as {list(tensor.placements)} on {list(tensor.device_mesh.shape)} ranks"


def like(template: Any, part: Tensor) -> Tensor:
    """A DTensor that is sharded as `template` is, with `part` as this rank's shard."""
    from torch.distributed.tensor import DTensor

    whole = {"shape": template.shape, "stride": template.stride()}
    mesh, placements = template.device_mesh, template.placements
    return DTensor.from_local(part.to(template.device), mesh, placements, **whole)


def version(tensor: Any) -> int:
    """Autograd's count of the writes to a tensor, and to its shard if it has one."""
    return int(tensor._version + (tensor._local_tensor._version if is_sharded(tensor) else 0))


def reshard(models: Iterable[nn.Module]) -> None:
    """Drop the stale whole weights that FSDP2 keeps after an evaluation, in or around these."""
    own = {module for model in models for module in model.modules()}
    for module in list[Any](_module_state_mapping):
        if hasattr(module, "_get_fsdp_state") and not own.isdisjoint(module.modules()):
            module.reshard()
