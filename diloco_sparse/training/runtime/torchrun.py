"""Support for torchrun, which starts the `run` command once for each of an island's ranks.

Each command launches one rank. That of rank 0 also manages the run's folder, and prints.
"""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import Config


@dataclass(frozen=True)
class Torchrun:
    """What torchrun's environment variables say about this process."""

    rank: int
    local_rank: int
    local_ranks: int
    """How many ranks this machine has."""
    store_address: tuple[str, int]
    attempt: str
    """The restart count. It prefixes the keys, because the store outlives a restart."""

    def store(self, timeout: timedelta) -> Store:
        store = TCPStore(*self.store_address, is_master=False, timeout=timeout)
        return PrefixStore(f"diloco_sparse/{self.attempt}", store)


def find_torchrun(config: Config) -> Torchrun | None:
    """Read torchrun's environment, or return None if torchrun did not start this command."""
    if not dist.is_torchelastic_launched():
        return None
    if not config.between_sites:
        raise InputError(
            "torchrun starts one site's island, with `run`, site.island and site.bucket or "
            "site.lighthouse; local islands start their own ranks, with ranks=N"
        )
    if (started := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise InputError(f"ranks={config.ranks}, but torchrun started {started}; make them equal")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InputError("torchrun must share its store: use --rdzv-backend=static or c10d")
    return Torchrun(
        rank=int(os.environ["RANK"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_ranks=int(os.environ["LOCAL_WORLD_SIZE"]),
        store_address=(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])),
        attempt=os.environ["TORCHELASTIC_RESTART_COUNT"],
    )
