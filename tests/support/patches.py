"""Weights, folders and stores for the tests of patches."""

import json
from functools import cache

import torch
from safetensors.torch import save_file

from diloco_sparse.patches.publications import Store
from tests.support.islands import noise, same_bits


def step(seed, size=1e-5):
    """BF16 weights after some steps from a common start."""
    return clone(_step(seed, size))


@cache
def _step(seed, size):
    drift = sum(
        (noise(i, size, (300, 211)) for i in range(1, seed + 1)), noise(0, 0.05, (300, 211))
    )
    return {"w": drift.bfloat16(), "b": drift[0].half(), "count": torch.tensor(seed)}


def clone(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def identical(first, second):
    return first.keys() == second.keys() and all(same_bits(first[k], second[k]) for k in first)


def save_folder(folder, tensors, shards, **small):
    folder.mkdir()
    names = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(names.values()):
        part = {name: tensor for name, tensor in tensors.items() if names[name] == shard}
        save_file(part, folder / shard, metadata={"step": str(int(tensors["count"]))})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    for name, text in small.items():
        (folder / f"{name}.json").write_text(text)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def publish(publisher, *seeds, run="run"):
    for seed in seeds:
        publisher.publish(step(seed), seed, run=run)
    return publisher.flush()


def downloads(monkeypatch):
    """A list that grows by "patch" or "snapshot" with each download."""
    seen, download = [], Store.download

    def record(store, item):
        seen.append("patch" if item.base else "snapshot")
        return download(store, item)

    monkeypatch.setattr(Store, "download", record)
    return seen


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
