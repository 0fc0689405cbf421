"""How weights leave a run: published after each round, and saved at the end."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash
from torch import nn

from diloco_sparse import DiLoCoError, Publisher, SparseDiLoCo, shards
from diloco_sparse.patches.store import Store
from diloco_sparse.training.errors import InputError
from diloco_sparse.training.job import Job
from diloco_sparse.training.lora import merge_adapters
from diloco_sparse.training.model import build_model, load_tokenizer


def check_store(url: str, key: bytes | None) -> None:
    """Uploads run behind training, so a store that is out of reach would show only at the end."""
    try:
        Store(url, key, None).manifests()
    except DiLoCoError as error:
        raise InputError(f"publish: {error}") from None


@contextmanager
def publishing(job: Job, diloco: SparseDiLoCo, model: nn.Module) -> Iterator[Publisher | None]:
    """Publishes each round in the block, if the run does, and then waits for the uploads."""
    if job.store is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as files:
        load_tokenizer(job.config.model).save_pretrained(files)
        publisher = Publisher(job.store, files=files, key=job.key)
    diloco.publish_to(publisher, model)
    with publisher:
        yield publisher


def weights_digest(model: nn.Module) -> str:
    """Every rank calls this."""
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(shards.whole(parameter).cpu().contiguous().numpy().data)
    return digest.hexdigest()


def export_model(job: Job, model: Any) -> None:
    """Every rank calls this, and the first writes a Hugging Face folder. It uses the model up."""
    if any(map(shards.is_sharded, model.parameters())):
        sharded, model = model, build_model(job.config) if job.rank == 0 else None
        targets = {} if model is None else model.state_dict()
        for name, tensor in sharded.state_dict().items():
            whole = shards.whole(tensor)
            if targets:
                targets[name].copy_(whole)
    if job.rank != 0:
        return
    partial, final = job.run_folder / "model.partial", job.run_folder / "model"
    if job.config.lora.rank is not None:
        model = merge_adapters(model, keep_in=partial / "adapter")
    model.save_pretrained(partial)
    load_tokenizer(job.config.model).save_pretrained(partial)
    # One can be there if this same run was killed after it had exported.
    shutil.rmtree(final, ignore_errors=True)
    partial.rename(final)
