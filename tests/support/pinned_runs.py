"""Short runs whose every bit is fixed on any machine, because the gradients are dictated."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from diloco_sparse import SparseDiLoCo, Visible, shards
from tests.support.islands import nesterov

SHAPES = [(300, 128), (65, 67), (100,), (96, 64), (7,), (128, 80)]
RANK_RUNS = [("fsdp", None), ("fsdp", 4000), ("hsdp", None), ("ddp", None)]


def pattern(label, scale, shape):
    raw = np.frombuffer(hashlib.shake_128(label.encode()).digest(4 * int(np.prod(shape))), "<i4")
    return torch.from_numpy(((raw >> 8) * (scale / 2**23)).astype(np.float32)).view(shape)


def build_model(label="start", shapes=SHAPES):
    tensors = [pattern(f"{label} {index}", 2**-4, shape) for index, shape in enumerate(shapes)]
    parts = [nn.ParameterDict({"a": a, "b": b}) for a, b in zip(*2 * [iter(tensors)], strict=True)]
    parts[0].register_buffer("seen", torch.zeros(3))
    return nn.ModuleList(parts)


def gradient(island, step, index, shape):
    """Noise, a drift that all islands share, one loud column, and a pace that rises and falls."""
    noise = pattern(f"noise {island} {step} {index}", 2**-12, shape)
    values = (noise + pattern(f"drift {index}", 2**-14, shape)) * 2.0 ** (step // 4 % 3)
    values[..., 5] *= 32
    return values


def train(peers, island, model, parts, steps=17, outer=nesterov, **options):
    """Returns the digest of the weights after each step, and of the final state."""
    inner, digest = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False), hashlib.sha256()

    def note(tensors):
        for tensor in tensors:
            digest.update(shards.local(tensor).float().contiguous().numpy().tobytes())

    outer = outer and outer(model.parameters())
    with SparseDiLoCo(peers, parts, inner, outer, 2 * len(parts), **options) as diloco:
        for step in range(steps):
            for index, parameter in enumerate(model.parameters()):
                values = gradient(island, step, index, parameter.shape).to(parameter.dtype)
                if shards.is_sharded(parameter):
                    values = distribute_tensor(values, parameter.device_mesh, parameter.placements)
                parameter.grad = values
            for buffer in model.buffers():
                buffer += island + 1
            inner.step()
            note(model.state_dict().values())
        diloco.finish()
    state = diloco.state_dict()
    state = next(
        (part for key, part in state.items() if isinstance(part, dict) and "name" in part), state
    )
    note([*state["anchor"].values(), *state["residual"].values()])
    return digest.hexdigest()


def combined(digests):
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def with_ranks(index, folder):
    """One of four processes: two islands of two ranks."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("islands", "ranks", "one"))
    digests = []
    for layout, max_bytes in RANK_RUNS:
        model = nn.Sequential(*build_model())
        if layout == "ddp":
            model = nn.parallel.DistributedDataParallel(
                model, process_group=mesh.get_group("ranks")
            )
        else:
            fully_shard(model, mesh=mesh["ranks"] if layout == "fsdp" else mesh["ranks", "one"])
        rule = Visible(max_bytes=max_bytes)
        digests.append(
            train(mesh.get_group("islands"), index // 2, model, [model], compressor=rule)
        )
    Path(folder, f"{index}.json").write_text(json.dumps(digests))
    dist.barrier()
    os._exit(0)
