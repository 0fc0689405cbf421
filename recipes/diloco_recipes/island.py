"""Builds the optimizers that a run's settings describe: the inner ones, and `SparseDiLoCo`."""

import os
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from tenacity import Retrying, retry_if_exception_type, wait_fixed
from torch import nn
from torch._C._distributed_c10d import FileStore, Store
from torch.optim import Optimizer

from diloco_recipes.checkpoints import TrainProgress
from diloco_recipes.errors import InputError, how_to_install, one_line
from diloco_recipes.job import Job
from diloco_recipes.model import split_model, trainable
from diloco_recipes.runs import WEIGHTS
from diloco_recipes.schema import Config, InnerConfig, join_address, split_address
from diloco_recipes.sites import SiteData
from diloco_sparse import Bucket, SparseDiLoCo, build_manager, naming
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.ranks import TIMEOUT, RankGroup

NO_TORCHFT = f"torchft is not installed: {how_to_install('torchft')} (Linux x86-64 only)"
JOIN_TIMEOUT, HEARTBEAT_TIMEOUT = 300, 10


def has_torchft() -> bool:
    return find_spec("torchft") is not None


@contextmanager
def serve_lighthouse(
    address: str,
    min_islands: int,
    *,
    join_timeout: float = JOIN_TIMEOUT,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
) -> Iterator[str]:
    """Runs a lighthouse that listens on `address` only, and yields its URL."""
    if not has_torchft():
        raise InputError(NO_TORCHFT)
    from torchft.coordination import LighthouseServer

    host, port = split_address(address)
    try:
        server = LighthouseServer(
            bind=join_address(host, port),
            min_replicas=min_islands,
            join_timeout_ms=round(1000 * join_timeout),
            heartbeat_timeout_ms=round(1000 * heartbeat_timeout),
        )
    except RuntimeError as error:
        raise InputError(f"cannot listen on {address}: {one_line(error)}") from None
    try:
        # `address()` gives the machine's name, not the bound address, so use only its port.
        yield f"http://{join_address(host, split_address(server.address())[1])}"
    finally:
        server.shutdown()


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


def build_inner(model: nn.Module, config: InnerConfig) -> dict[str, Optimizer]:
    """The optimizers that share a model's weights, by their keys in a checkpoint.

    Their state is allocated at once, because a distributed checkpoint loads only in place.
    """
    matrices = _hidden_matrices(model) if config.optimizer == "muon" else []
    taken = set(matrices)
    others = [parameter for parameter in trainable(model) if parameter not in taken]
    optimizers = {"inner": _adamw(others, config)} if others else {}
    return optimizers | ({"muon": _muon(matrices, config)} if matrices else {})


def _hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """What Muon is meant for: every matrix but the embeddings and the head.

    A single row or column is a vector, and torch's Muon fails on one that is sharded.
    """
    ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends.append(cast(Any, model).get_output_embeddings())
    excluded = {parameter for module in ends if module for parameter in module.parameters()}
    matrices = [p for p in trainable(model) if p.ndim == 2 and min(p.shape) > 1]
    return [matrix for matrix in matrices if matrix not in excluded]


def _adamw(parameters: list[nn.Parameter], config: InnerConfig) -> Optimizer:
    first, second = config.betas
    adamw = torch.optim.AdamW(
        parameters, config.lr, (first, second), weight_decay=config.weight_decay, fused=True
    )
    for parameter in parameters:
        adamw.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adamw


def _muon(parameters: list[nn.Parameter], config: InnerConfig) -> Optimizer:
    """Its steps are scaled to the size of AdamW's, so that one learning rate suits both."""
    muon = torch.optim.Muon(
        parameters, config.lr, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"
    )
    for parameter in parameters:
        muon.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return muon


def build_diloco(
    job: Job, peers: Any, model: nn.Module, inner: Iterable[Optimizer], **options: Any
) -> SparseDiLoCo:
    """`model` is inside its DDP wrapper, if it has one. `options` go to `SparseDiLoCo`."""
    config = job.config
    fragments = split_model(model, config.fragments)
    sgd = config.outer_settings()
    outer = None if sgd is None else [torch.optim.SGD(trainable(f), **sgd) for f in fragments]
    diloco = SparseDiLoCo(
        peers,
        fragments,
        list(inner),
        outer,
        job.steps_per_round,
        fragment_sync_delay=config.fragment_sync_delay,
        fragment_update_alpha=config.fragment_update_alpha,
        compressor=config.rule(config.compressor),
        name=job.name,
        key=job.key or config.key_file,  # Without a key, that may be the word "none".
        max_wait=config.max_wait,
        reject_outliers=config.reject_outliers,
        balance_steps=config.balance_steps,
        max_staleness=config.max_staleness,
        **options,
    )
    diloco.require_same({"run's name": str(config.name)} | naming.settings(model))
    return diloco


class Weight:
    """A function that gives the island's weight, under any setting but `weight=equal`."""

    def __init__(self, job: Job, site_data: SiteData, progress: TrainProgress) -> None:
        self._job, self._site_data, self._progress = job, site_data, progress
        self.steps = 0
        """The steps that this process has taken since the last round."""

    def __call__(self) -> float:
        """By default a corpus counts by its size, which the islands that have it divide."""
        job, config = self._job, self._job.config
        if config.weight == "tokens":
            return self._progress.tokens
        sharers = len(self._site_data.share.sharers)
        size = (job.corpus.count or 1) * (1 if config.rl.reward else config.data.seq_len)
        # A slow island counts for less only if others make up for it with the same data.
        if config.balance_steps and sharers > 1:
            return size / sharers * max(self.steps, 1) / (job.period - config.fragment_sync_delay)
        return size / sharers


def weight_to_agree_on(job: Job) -> dict[str, str]:
    """What sites must have in common for the default weights to be in proportion."""
    if job.config.weight is not None or not job.config.between_sites:
        return {}
    if job.corpus.count is not None:
        return {WEIGHTS: "by the size of the data"}
    stream = job.corpus.checksums().train
    cure = "unless all sites read this stream, turn data.streaming off or give all weight=equal"
    return {WEIGHTS: f"by the size of the stream {stream}, which is unknown ({cure})"}
