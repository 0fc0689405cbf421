"""What torchrun and the lighthouse's address would set up for a rank, on loopback."""

import os
from functools import partialmethod

import torch.distributed as dist
import torchft


def join(lighthouse, rank=0, size=1, port=0):
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    os.environ.update(
        dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(store.port),
        OMP_NUM_THREADS="1",
        TORCHFT_LIGHTHOUSE=f"http://{lighthouse}",
    )
    torchft.Manager.__init__ = partialmethod(torchft.Manager.__init__, hostname="127.0.0.1")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return store
