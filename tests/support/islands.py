"""Islands for tests: threads on real Gloo sockets, with or without a real lighthouse."""

import socket
import threading
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from diloco_sparse import SparseDiLoCo

COMPRESSORS = ["visible", "pulse", "dense", "topk"]
_seeding = threading.Lock()


def together(*jobs, timeout=120):
    """Run each job on a thread, and return their results or raise the first error."""
    futures = [Future() for _ in jobs]

    def run(job, future):
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    for pair in zip(jobs, futures, strict=True):
        threading.Thread(target=run, args=pair, daemon=True).start()
    done, _ = wait(futures, timeout, FIRST_EXCEPTION)
    for future in done:
        future.result()
    return [future.result(0) for future in futures]


def exit_codes(processes):
    for process in processes:
        process.join(120)
        if process.exitcode is None:
            break
    return [process.exitcode for process in processes]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def gloo(store, rank, size, timeout=60):
    group = dist.ProcessGroup(store, rank, size)
    kind = dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, backend)
    return group


def in_group(size, island, timeout=60):
    """Call `island(group, rank)` for each rank of a plain process group."""
    store = dist.HashStore()
    groups = together(*(lambda r=r: gloo(store, r, size, timeout) for r in range(size)))
    return together(*(lambda r=r: island(groups[r], r) for r in range(size)))


def alone():
    return gloo(dist.HashStore(), 0, 1)


class Cluster:
    """A lighthouse, and stock Managers as a user builds them."""

    def __init__(self, min_replicas, join_timeout):
        self.torchft = pytest.importorskip("torchft")
        self.min_replicas, self.join_timeout, self.port = min_replicas, join_timeout, 0
        self._kept = []
        self.start_lighthouse()

    def start_lighthouse(self):
        from torchft.coordination import LighthouseServer

        self.lighthouse = LighthouseServer(
            bind=f"127.0.0.1:{self.port}",
            min_replicas=self.min_replicas,
            join_timeout_ms=int(1000 * self.join_timeout),
            quorum_tick_ms=10,
            heartbeat_timeout_ms=1000,
        )
        self.port = int(self.lighthouse.address().rpartition(":")[2])

    def manager(self, name, timeout=10, **options):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        defaults = {
            "load_state_dict": None,
            "state_dict": None,
            "min_replica_size": self.min_replicas,
            "use_async_quorum": False,
            "timeout": timedelta(seconds=timeout),
        }
        manager = self.torchft.Manager(
            pg=self.torchft.ProcessGroupGloo(timedelta(seconds=timeout)),
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{self.port}",
            replica_id=name,
            hostname="127.0.0.1",
            **defaults | options,
        )
        manager.lighthouse_port = self.port
        self._kept.append((manager, store))
        return manager

    def managers(self, names, **options):
        return [self.manager(name, **options) for name in names]

    def close(self):
        for manager, _ in self._kept:
            manager.shutdown(wait=False)
        self.lighthouse.shutdown()


@contextmanager
def cluster(min_replicas, join_timeout=20):
    made = Cluster(min_replicas, join_timeout)
    try:
        yield made
    finally:
        made.close()


def seeded(build, seed=0):
    with _seeding:
        torch.manual_seed(seed)
        return build()


def mlp(seed=0, width=80):
    def build():
        layers = nn.Linear(64, width), nn.Linear(width, width), nn.Linear(width, 4)
        return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])

    return seeded(build, seed)


def nesterov(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True)


def slower(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.5, nesterov=True)


def rescheduled(parameters):
    optimizer = nesterov(parameters)
    optimizer.param_groups[0]["lr"] = 0.1
    return optimizer


def loss_on(model, seed, size=16):
    x = torch.randn(size, 64, generator=torch.Generator().manual_seed(seed))
    return (model(x.to(next(model.parameters()).dtype)).float() - x[:, :4].sin()).square().mean()


class Site:
    """One island of a small regression, with its own data. By default under the own outer step."""

    def __init__(
        self,
        manager,
        index,
        *,
        model=None,
        fragments=1,
        lr=1e-3,
        outer=None,
        sync_every=None,
        wrapper=SparseDiLoCo,
        **options,
    ):
        self.manager, self.index, self.steps, self.reports = manager, index, 0, []
        self.model = model = mlp() if model is None else model
        parts = [model] if fragments == 1 else list(model[::2])
        self.inner = torch.optim.AdamW(model.parameters(), lr=lr)
        self.outers = outer and [outer(part.parameters()) for part in parts]
        if wrapper is SparseDiLoCo:
            options.setdefault("on_round", self.reports.append)
        self.diloco = wrapper(
            manager, parts, self.inner, self.outers, sync_every or 3 * fragments, **options
        )
        self.diloco.__enter__()

    def train(self, steps):
        for _ in range(steps):
            self.inner.zero_grad()
            loss_on(self.model, 1000 * self.index + self.steps).backward()
            self.steps += 1
            self.inner.step()
        return self

    def finish(self):
        self.diloco.finish()
        return self

    def weights(self):
        return flat(self.model.parameters())

    def saved(self, key):
        return flat(self.diloco.state_dict()[key].values())

    def committed(self):
        return [report for report in self.reports if report.committed]


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def same_bits(first, *others):
    def raw(tensor):
        return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)

    return all(o.dtype == first.dtype and torch.equal(raw(first), raw(o)) for o in others)


def noise(seed, scale, shape=(128, 128)):
    return scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def plain_mean(parameters):
    return torch.optim.SGD(parameters, lr=1.0)


class Pushed:
    """One tensor whose pseudo-gradient the test dictates. By default the anchor takes the mean.

    `outer=None` is the own outer step.
    """

    def __init__(self, manager, start, outer=plain_mean, inner=plain_mean, sync_every=1, **options):
        self.manager, self.reports = manager, []
        self.model = nn.ParameterDict({"w": nn.Parameter(start.clone())})
        self.inner = inner(self.model.parameters())
        outer = outer and outer(self.model.parameters())
        arguments = manager, [self.model], self.inner, outer, sync_every
        self.diloco = SparseDiLoCo(*arguments, on_round=self.reports.append, **options).__enter__()

    def push(self, *moves):
        for move in moves:
            self.model["w"].grad = move.clone()
            self.inner.step()
        return self

    @property
    def anchor(self):
        return self.diloco.state_dict()["anchor"]["w"].clone()

    @property
    def residual(self):
        return self.diloco.state_dict()["residual"].get("w", torch.zeros(())).clone()

    @property
    def step_size(self):
        return step_sizes(self.diloco)[0]


def step_sizes(diloco):
    """The step size that `visible` uses for each tensor."""
    scale = diloco.settings["compressor_settings"].get("step_scale", 1)
    return [max([scale * held, *raised]) for _, (held, *_, raised) in diloco.state_dict()["steps"]]
