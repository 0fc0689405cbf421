"""Publishes a run's weights after each round.

A store belongs to the id of the run that first published there. That id is in the checkpoints, so
islands that were all killed before their first agree on a new one, which the store would refuse.
So an island also saves its first id in `identity.json`, in its folder.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor, nn

from diloco_recipes.errors import InputError, writing
from diloco_recipes.job import Halt, Job
from diloco_recipes.model import build_tokenizer
from diloco_recipes.runs import read_versioned, write_whole
from diloco_sparse import DiLoCoError, Publication, Publisher, SparseDiLoCo, StoreError, shards
from diloco_sparse.atomic import replacing
from diloco_sparse.patches import PENDING, Store, saved_form


def weights_digest(model: nn.Module) -> str:
    """The digest of the model's unsharded parameters. Every rank calls this."""
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(shards.whole(parameter).cpu().contiguous().numpy().data)
    return digest.hexdigest()


def export_model(job: Job, model: nn.Module, folder: Path) -> None:
    """Write a Hugging Face folder from rank 0. Every rank calls this.

    If it cannot be written there, it is written to the temporary one, and the error says so.
    """
    parts = {"model.safetensors": saved_form(model, merge_adapters=True, keep=job.rank == 0)}
    if job.config.lora.rank is not None:
        parts["adapter/adapter_model.safetensors"] = saved_form(
            model, merge_adapters=False, keep=job.rank == 0
        )
    if job.rank != 0:
        return
    try:
        _write(job, parts, folder)
    except StoreError as error:
        with suppress(OSError, StoreError):
            spare = Path(tempfile.mkdtemp(prefix="diloco-sparse-model-"), "model")
            _write(job, parts, spare)
            error.args = (f"{error}; the trained model is in {spare}",)
        raise


def _write(
    job: Job, parts: dict[str, tuple[dict[str, bytes], dict[str, Tensor]]], folder: Path
) -> None:
    """Write the folder whole or not at all."""
    with writing(folder), replacing(folder) as partial:
        for path, (files, tensors) in parts.items():
            (weights := partial / path).parent.mkdir(parents=True)
            save_file(tensors, weights, {"format": "pt"})
            for name, content in files.items():
                weights.with_name(name).write_bytes(content)
        build_tokenizer(job.config).save_pretrained(partial)
        # The folder exists if this same run was killed after it had exported.
        shutil.rmtree(folder, ignore_errors=True)


VERSION = 1
_FILE = "identity.json"


def check_store(url: str, key: bytes | None) -> None:
    """Check that the store can be read now, as background uploads would fail much later."""
    try:
        Store(url, key).manifests()
    except DiLoCoError as error:
        raise InputError(f"publish: {error}") from None


class _IslandPublisher(Publisher):
    """A publisher that uses the run's first id, and defers errors to the end of the step.

    An upload fails on a single rank in the middle of a round, where the other ranks cannot be told.
    """

    def __init__(self, job: Job, diloco: SparseDiLoCo, halt: Halt, files: str) -> None:
        assert job.store is not None
        dtype = torch.float8_e4m3fn if job.config.publish_dtype == "fp8" else torch.bfloat16
        merge = job.config.lora.publish == "merged"
        key = job.key or job.config.key_file  # Without a key, that may be the word "none".
        super().__init__(job.store, dtype=dtype, merge_adapters=merge, files=files, key=key)
        self._job, self._diloco, self._halt = job, diloco, halt
        self._earlier_claim = earlier_claim(job, job.store)

    def publish(self, weights: Any, step: int | None = None, *, run: str | None = None) -> None:
        with self._halt.deferring():
            remember_run(self._job, self._diloco.run_id)  # Save the id before it claims the store.
        with self._halt.deferring():
            super().publish(
                weights, step, run=self._earlier_claim or self._diloco.run_id or PENDING
            )

    def newest(self, run: str) -> Publication | None:
        return super().newest(self._earlier_claim or run)

    def flush(self) -> Publication | None:
        with self._halt.deferring():
            return super().flush()
        return None


@contextmanager
def publishing(
    job: Job, diloco: SparseDiLoCo, model: nn.Module, halt: Halt
) -> Iterator[Publisher | None]:
    """Publish each round of the block, if the run has a store, and then wait for the uploads."""
    if job.store is None:
        yield None
        return
    with tempfile.TemporaryDirectory() as files:
        tokenizer = build_tokenizer(job.config)
        with writing(files):
            tokenizer.save_pretrained(files)
        publisher = _IslandPublisher(job, diloco, halt, files)
    diloco.publish_to(publisher, model)
    with publisher:
        yield publisher


class _Identity(msgspec.Struct):
    version: int
    run_id: str = ""


def remember_run(job: Job, run_id: str | None) -> None:
    """Save the run's id, unless the island has saved one before."""
    path = job.folder / _FILE
    if job.rank == 0 and run_id is not None and not path.exists():
        write_whole(path, msgspec.json.encode(_Identity(VERSION, run_id)).decode())


def earlier_claim(job: Job, store: str) -> str | None:
    """The saved id, if an earlier start of this run claimed the store with it."""
    saved = read_versioned(job.folder / _FILE, _Identity, VERSION)
    if saved is None or Store(store, job.key).owner() != saved.run_id:
        return None
    return saved.run_id
