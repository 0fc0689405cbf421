"""How the ranks of an island divide the work of a round.

Each rank keeps state for its own part of the model, and exchanges it with the same rank of every
other island. Under FSDP2 that part is the rank's shards. Under DDP, where all hold everything, each
tensor is given to one rank, which passes the result to the others.
"""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import PrefixStore

from diloco_sparse import naming, shards
from diloco_sparse.exchange.team import TIMEOUT, Team, gloo_group
from diloco_sparse.wire.buffers import digest, tensor_bytes


def island_ranks(modules: Sequence[nn.Module]) -> list[int]:
    """The global ranks that hold this model together, as far as it shows."""
    found = {
        rank
        for module in modules
        for parameter in module.parameters()
        if shards.is_sharded(parameter)
        for rank in shards.ranks(parameter)
    }
    group = _ddp_group(modules)
    if not found and group is not None and group.size() > 1:
        return list(dist.get_process_group_ranks(group))
    return sorted(found)


def require_team(size: int, *, at_least: int) -> None:
    """Ranks that passed for islands would average unlike shards, or fill a quorum by themselves."""
    if size < at_least:
        raise ValueError(
            f"{at_least} ranks train this model together, so they are one island: give each a "
            f"torchft Manager with its rank, world_size={at_least} and the island's replica_id, "
            "as build_manager does when it is given island_group"
        )


class Ranks:
    def __init__(self, team: Team, modules: Sequence[nn.Module]) -> None:
        require_team(team.size, at_least=len(island_ranks(modules)))
        self.team, self._modules = team, modules
        self._fsdp = shards.fsdp_modules(modules)
        self._owners: dict[Tensor, int] = {}
        """Empty unless the ranks are replicas."""
        parameters = [p for module in modules for p in naming.parameters(module)]
        if team.size > 1 and self._are_replicas(parameters):
            self._group = _fastest_group(team, modules)
            loads = [0] * team.size
            for parameter in sorted(dict.fromkeys(parameters), key=lambda p: -p.numel()):
                self._owners[parameter] = owner = loads.index(min(loads))
                loads[owner] += parameter.numel() * parameter.requires_grad

    @property
    def replicas(self) -> bool:
        return bool(self._owners)

    def owns(self, tensor: Tensor) -> bool:
        """Buffers go to rank 0, whose values DDP gives to the others anyway."""
        return not self.replicas or self._owners.get(tensor, 0) == self.team.rank

    def borrowed(self) -> list[Tensor]:
        """What `refresh` of a round may overwrite on this rank."""
        return [tensor for tensor in self._tensors(None, frozen=False) if not self.owns(tensor)]

    def reshard(self) -> None:
        for module in self._fsdp:
            module.reshard()

    def refresh(self, fragment: int | None = None, *, frozen: bool = False) -> None:
        """Have every rank compute with what the owners wrote, in one fragment or in all."""
        self.reshard()
        if not self.replicas:
            return
        for tensor in self._tensors(fragment, frozen=frozen):
            packed = tensor.detach().contiguous()
            self._group.broadcast(packed, self._owners.get(tensor, 0)).wait()
            if not tensor.is_contiguous():
                tensor.detach().copy_(packed)

    def _tensors(self, fragment: int | None, *, frozen: bool) -> list[Tensor]:
        if not self.replicas:
            return []
        modules = self._modules if fragment is None else [self._modules[fragment]]
        tensors = dict.fromkeys(t for module in modules for t in naming.tensors(module).values())
        return [t for t in tensors if frozen or t.requires_grad or t not in self._owners]

    def _are_replicas(self, parameters: Sequence[Tensor]) -> bool:
        """Judged by the bits, since the fragments may be modules inside DDP's wrapper."""
        plain = not any(map(shards.is_sharded, parameters))
        mine = digest(*(digest(tensor_bytes(p)) for p in parameters)) if plain else b""
        return set(self.team.gather(mine, bytes)) == {mine} and plain


def _fastest_group(team: Team, modules: Sequence[nn.Module]) -> dist.ProcessGroup:
    """Of those that number the ranks as the team does; not its own, which a round's thread uses."""
    for group in (_ddp_group(modules), dist.group.WORLD):
        if group is not None and (group.rank(), group.size()) == (team.rank, team.size):
            return group
    assert team.backend is not None
    store = PrefixStore("replicas", team.backend.get_group_store())
    return gloo_group(store, team.rank, team.size, TIMEOUT)


def _ddp_group(modules: Sequence[nn.Module]) -> dist.ProcessGroup | None:
    wrappers = (m for module in modules for m in module.modules())
    ddp = next((m for m in wrappers if isinstance(m, nn.parallel.DistributedDataParallel)), None)
    return None if ddp is None else ddp.process_group
