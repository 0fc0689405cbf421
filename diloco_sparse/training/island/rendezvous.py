"""Connects the ranks of an island, and the islands by a bucket, a lighthouse or a process group."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tenacity import Retrying, retry_if_exception_type, wait_fixed
from torch._C._distributed_c10d import FileStore, Store

from diloco_sparse import Bucket, build_manager
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import TIMEOUT, RankGroup
from diloco_sparse.training.config.address import join_address, split_address
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.runtime.job import Job
from diloco_sparse.training.runtime.lighthouse import has_torchft, serve_lighthouse


class Groups(NamedTuple):
    """The process groups that one rank belongs to."""

    ranks: RankGroup
    """The island's ranks over Gloo, for small control messages."""
    compute: dist.ProcessGroup | None = None
    """The island's ranks, if there are several, for weights and gradients. It is NCCL on GPUs."""
    across: dist.ProcessGroup | None = None
    """The ranks with this number in every island. Only local islands without torchft use it."""


@contextmanager
def lighthouse_url(config: Config) -> Iterator[str | None]:
    """Yield the remote lighthouse's URL, that of a new local one, or None if there is none."""
    if config.site.lighthouse is not None:
        yield f"http://{join_address(*split_address(config.site.lighthouse))}"
    elif config.site.bucket is None and has_torchft():
        with serve_lighthouse("127.0.0.1:0", config.min_islands) as url:
            yield url
    else:
        yield None


def form_groups(job: Job, device: torch.device) -> Groups:
    """Create the groups. An island that may fail alone is a world of its own."""
    ranks, own_world = job.config.ranks, job.lighthouse is not None or job.config.between_sites
    if isinstance(job.rendezvous, Path):
        # All ranks are on this machine, so use loopback. A Manager picks its own address.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if own_world and ranks == 1:
        return Groups(RankGroup())

    islands, index = (1, 0) if own_world else (len(job.config.island_names), job.index)
    store: Store
    if isinstance(job.rendezvous, Path):
        store = FileStore(str(job.rendezvous / (job.name if own_world else "all")), islands * ranks)
    else:
        store = job.rendezvous.store(TIMEOUT)
    compute_backend = "nccl" if device.type == "cuda" and ranks > 1 else "gloo"
    dist.init_process_group(
        compute_backend, None, TIMEOUT, islands * ranks, rank=index * ranks + job.rank, store=store
    )

    def subgroup(members: torch.Tensor, backend: str, timeout: timedelta = TIMEOUT) -> Any:
        return dist.new_subgroups_by_enumeration(members.tolist(), timeout, backend)[0]

    grid = torch.arange(islands * ranks).view(islands, ranks)
    across = None if own_world else subgroup(grid.T, "gloo", timedelta(seconds=job.config.max_wait))
    if ranks == 1:
        return Groups(RankGroup(), across=across)
    island = RankGroup(subgroup(grid, "gloo"))
    compute = dist.group.WORLD if own_world else subgroup(grid, compute_backend)
    return Groups(island, compute, across)


@contextmanager
def connect(job: Job, groups: Groups) -> Iterator[Any]:
    """Yield this rank's Bucket or torchft Manager, or else its process group."""
    config, site = job.config, job.config.site
    if site.bucket is not None:
        bucket = Bucket(
            site.bucket,
            min_islands=config.min_islands,
            grace=site.grace,
            lease=site.lease,
            snapshot_every=site.snapshot_every,
            island_group=groups.ranks.backend,
        )
        bucket.note(rounds=config.rounds, fragments=config.fragments)
        yield bucket
        return
    if job.lighthouse is None:
        yield groups.across
        return
    where: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "store_port": 0}
    if site.lighthouse is not None:
        _await_lighthouse(site.lighthouse, Deadline(job.name, 1, config.max_wait))
        where = {"host": site.host, "port": site.port, "store_port": site.store_port}
    manager = build_manager(
        job.name,
        job.lighthouse,
        min_islands=config.min_islands,
        island_group=groups.ranks.backend,
        timeout=site.timeout,
        **where,
    )
    try:
        yield manager
    finally:
        manager.shutdown(wait=False)


def _await_lighthouse(address: str, deadline: Deadline) -> None:
    """Wait until the lighthouse listens. A Manager needs it, and sites start in any order."""
    deadline.start()
    retrying = Retrying(
        retry=retry_if_exception_type(OSError),
        wait=wait_fixed(0.5),
        after=lambda _: deadline.check(f"the lighthouse at {address}"),
    )
    retrying(socket.create_connection, split_address(address), timeout=5).close()
