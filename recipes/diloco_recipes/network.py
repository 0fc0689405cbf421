"""How ranks and islands meet: torchrun, process groups, the lighthouse and the bucket."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from tenacity import Retrying, stop_after_delay, wait_fixed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from diloco_recipes.errors import HOW_TO_INSTALL, InputError, blaming
from diloco_recipes.schema import Address, Config, join_address, split_address
from diloco_sparse import Bucket, WaitTimeoutError, build_manager
from diloco_sparse.ranks import TIMEOUT, RankGroup

if TYPE_CHECKING:  # The `lighthouse` command works without the packages that a job needs.
    from diloco_recipes.launch import Job

NO_TORCHFT = f"torchft is not installed: {HOW_TO_INSTALL.format('torchft')} (Linux x86-64 only)"
JOIN_TIMEOUT, HEARTBEAT_TIMEOUT, CONNECT_TIMEOUT = 300, 10, 5

logger = logging.getLogger(__name__)


class Groups(NamedTuple):
    """The process groups that one rank belongs to."""

    ranks: RankGroup  # The island's ranks over Gloo, for small control messages.
    compute: dist.ProcessGroup | None = None  # The same for weights and gradients: NCCL on GPUs.
    across: dist.ProcessGroup | None = None  # This rank of every local island, without torchft.


def has_torchft() -> bool:
    return find_spec("torchft") is not None


def under_torchrun(config: Config) -> bool:
    """Whether torchrun has started this command, which it does once for each rank."""
    if not dist.is_torchelastic_launched():
        return False
    if not config.between_sites:
        how = "with `run`, site.island and site.bucket or site.lighthouse"
        local = "local islands start their own ranks, with ranks=N"
        raise InputError(f"torchrun starts one site's island, {how}; {local}")
    if (started := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise InputError(f"ranks={config.ranks}, but torchrun started {started}; make them equal")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InputError("torchrun must share its store: use --rdzv-backend=static or c10d")
    return True


def local_ranks(config: Config) -> int:
    """How many of an island's ranks are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun(config) else config.ranks


def torchrun_store() -> Store:
    """The store outlives a restart, so its keys begin with the restart count."""
    store, *_ = next(rendezvous("env://", timeout=TIMEOUT))
    return PrefixStore(f"diloco_sparse/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def form_groups(job: "Job", device: torch.device) -> Groups:
    """Create the groups. An island that may fail alone is a world of its own."""
    ranks, own_world = job.config.ranks, job.lighthouse is not None or job.config.between_sites
    if own_world and ranks == 1:
        return Groups(RankGroup())
    islands, index = (1, 0) if own_world else (len(job.config.island_names), job.index)
    if job.rendezvous is None:
        store = torchrun_store()
    else:  # All ranks are on this machine, so use loopback. A Manager picks its own address.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = FileStore(f"{job.rendezvous}/{job.name if own_world else 'all'}", islands * ranks)
    backend = "nccl" if device.type == "cuda" and ranks > 1 else "gloo"
    grid = torch.arange(islands * ranks).view(islands, ranks)
    dist.init_process_group(backend, None, TIMEOUT, grid.numel(), index * ranks + job.rank, store)

    def subgroup(members: torch.Tensor, backend: str, timeout: timedelta = TIMEOUT) -> Any:
        return dist.new_subgroups_by_enumeration(members.tolist(), timeout, backend)[0]

    across = None if own_world else subgroup(grid.T, "gloo", timedelta(seconds=job.config.max_wait))
    if ranks == 1:
        return Groups(RankGroup(), across=across)
    compute = dist.group.WORLD if own_world else subgroup(grid, backend)
    return Groups(RankGroup(subgroup(grid, "gloo")), compute, across)


@contextmanager
def serve_lighthouse(
    address: str, min_islands: int, join: float = JOIN_TIMEOUT, heartbeat: float = HEARTBEAT_TIMEOUT
) -> Iterator[str]:
    """Run a lighthouse that listens on `address` only, with these timeouts, and yield its URL."""
    if not has_torchft():
        raise InputError(NO_TORCHFT)
    from torchft.coordination import LighthouseServer

    host, port = split_address(address)
    seconds = {"join_timeout_ms": join, "heartbeat_timeout_ms": heartbeat}
    timeouts = {name: round(1000 * each) for name, each in seconds.items()}
    with blaming(f"cannot listen on {address}"):
        server = LighthouseServer(join_address(host, port), min_islands, **timeouts)
    try:
        # `address()` gives the machine's name, not the bound address, so use only its port.
        yield f"http://{join_address(host, split_address(server.address())[1])}"
    finally:
        server.shutdown()


def dial(address: Address, patience: float = 0) -> socket.socket:
    """Connect to a port, and keep trying for `patience` seconds while nothing listens there."""
    retrying = Retrying(stop=stop_after_delay(patience), wait=wait_fixed(0.2), reraise=True)
    return retrying(socket.create_connection, address, CONNECT_TIMEOUT)


def connect(job: "Job", groups: Groups, stack: ExitStack) -> Any:
    """This rank's Bucket, or its torchft Manager until `stack` closes, or its process group."""
    config, site = job.config, job.config.site
    island: Any = {"min_islands": config.min_islands, "island_group": groups.ranks.backend}
    if site.bucket is not None:
        timing: Any = {"grace": site.grace, "lease": site.lease}
        bucket = Bucket(site.bucket, snapshot_every=site.snapshot_every, **timing, **island)
        bucket.note(rounds=config.rounds, fragments=config.fragments)
        return bucket
    if (lighthouse := site.lighthouse or job.lighthouse) is None:
        return groups.across
    address, where = split_address(lighthouse), dict[str, Any](host="127.0.0.1")
    if site.lighthouse is not None:  # A Manager needs it, and sites start in any order.
        logger.info(cause := f"waiting for the lighthouse at {lighthouse}")
        try:
            dial(address, config.max_wait).close()
        except OSError as error:
            raise WaitTimeoutError(f"gave up after max_wait, {cause}: {error}") from None
        where = {"host": site.host, "port": site.port, "store_port": site.store_port}
    lighthouse = join_address(*address)
    manager = build_manager(job.name, lighthouse, timeout=site.timeout, **where, **island)
    stack.callback(manager.shutdown, wait=False)
    return manager
