"""One rank of the island of two in test_golden.py."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from diloco_sparse import Bucket, SparseDiLoCo
from tests.support.golden import START, fingerprint, result_of
from tests.support.islands import flat, nesterov, same_bits
from tests.support.pinned_runs import pattern

SMALL = {"columns": (70, 11), "lone": (1,), "rows": (129, 67), "vector": (301,)}
"""The second rank's shards are shorter or empty, and begin within a group of the dither."""
SHAPES = SMALL | {"wide": (2051, 1023)}
"""The first rank has two chunks of the last."""


def movement(name):
    return pattern(name, 2**-12, SHAPES[name])


def step(model, inner, movements):
    for parameter, values in zip(model.parameters(), movements, strict=True):
        parameter.grad = distribute_tensor(values, parameter.device_mesh, parameter.placements)
    inner.step()


def whole(model):
    return [parameter.detach().full_tensor() for parameter in model.parameters()]


def go_on_from_version_1(mesh, url):
    def island(name, outer):
        model = nn.Module()
        model.w, model.b = map(nn.Parameter, (torch.cat([START, -START[1:]]), torch.ones(1)))
        inner = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), 1.0, foreach=False)
        outer = outer and outer(model.parameters())
        bucket = Bucket(url, min_islands=1)
        return model, inner, SparseDiLoCo(bucket, [model], inner, outer, 1, name=name)

    model, inner, diloco = island("rome", None)
    with diloco:
        diloco.catch_up()
        assert fingerprint(*whole(model)) == result_of("bucket-v1-fsdp")
        step(model, inner, [movement("rows"), movement("lone")])
        assert diloco.round == 4 and diloco.settings["outer"]["momentum"] == "0.9"
    later, _, diloco = island("oslo", nesterov)
    with diloco:
        diloco.catch_up()
    assert same_bits(flat(whole(later)), flat(whole(model)))


def take_one_round(mesh, url, shapes):
    model = nn.ParameterDict(
        {
            name: distribute_tensor(torch.zeros(shape), mesh, [Shard(int(name == "columns"))])
            for name, shape in shapes.items()
        }
    )
    inner = torch.optim.SGD(model.parameters(), 1.0, foreach=False)
    with SparseDiLoCo(Bucket(url, min_islands=1), [model], inner, None, 1, name="paris"):
        step(model, inner, map(movement, shapes))
    return whole(model)


def run(index, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    go_on_from_version_1(mesh, Path(folder, "old"))
    torch.save(take_one_round(mesh, Path(folder, "new"), SHAPES), Path(folder, f"weights-{index}"))
    dist.barrier()
    os._exit(0)
