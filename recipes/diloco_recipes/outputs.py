"""What an island gives to the world: its weights after each round, and the model at the end."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from safetensors.torch import save_file
from torch import nn

from diloco_recipes.errors import writing
from diloco_recipes.job import Halt, Job
from diloco_recipes.model import build_tokenizer
from diloco_recipes.runs import read_json, write_json
from diloco_sparse import Publication, Publisher, SparseDiLoCo, StoreError, shards
from diloco_sparse.atomic import replacing
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import PENDING, Store, saved_form


class _Identity(msgspec.Struct):
    """A store belongs to the id of the run that first published there, which identity.json keeps.

    Islands that were all killed before their first checkpoint agree on a new id.
    """

    version: int = 1
    run_id: str = ""


class IslandPublisher(Publisher):
    """A publisher that uses the run's first id, and defers errors to the end of the step.

    An upload fails on a single rank in the middle of a round, where the other ranks cannot be told.
    """

    def __init__(self, job: Job, diloco: SparseDiLoCo, halt: Halt) -> None:
        url, key, merge = str(job.store), job.key or NO_KEY, job.config.lora.publish == "merged"
        dtype = torch.float8_e4m3fn if job.config.publish_dtype == "fp8" else torch.bfloat16
        with tempfile.TemporaryDirectory() as files:
            with writing(files):
                build_tokenizer(job.config).save_pretrained(files)
            super().__init__(url, dtype=dtype, merge_adapters=merge, files=files, key=key)
        self._job, self._diloco, self._halt = job, diloco, halt
        saved = (read_json(job.folder / "identity.json", _Identity) or _Identity()).run_id
        self._earlier_id = saved if saved and Store(url, job.key).owner() == saved else None

    def publish(self, weights: Any, step: int | None = None, *, run: str | None = None) -> None:
        with self._halt.deferring():
            remember_run(self._job, self._diloco.run_id)  # Save the id before it claims the store.
        with self._halt.deferring():
            super().publish(weights, step, run=self._earlier_id or self._diloco.run_id or PENDING)

    def newest(self, run: str) -> Publication | None:
        return super().newest(self._earlier_id or run)

    def flush(self) -> Publication | None:
        with self._halt.deferring():
            return super().flush()
        return None


def remember_run(job: Job, run_id: str | None) -> None:
    """Save the run's id, unless the island has saved one before."""
    path = job.folder / "identity.json"
    if job.rank == 0 and run_id is not None and not path.exists():
        write_json(path, _Identity(run_id=run_id))


def weights_digest(model: nn.Module) -> str:
    """The digest of the model's unsharded parameters. Every rank calls this."""
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(shards.whole(parameter).cpu().contiguous().numpy().data)
    return digest.hexdigest()


def export_model(job: Job, model: nn.Module, folder: Path) -> None:
    """Write a Hugging Face folder from rank 0, whole or not at all. Every rank calls this.

    If it cannot be written there, it is written to the temporary one, and the error says so.
    """
    parts = {"model.safetensors": saved_form(model, merge_adapters=True, keep=job.rank == 0)}
    if job.config.lora.rank is not None:
        adapter = saved_form(model, merge_adapters=False, keep=job.rank == 0)
        parts["adapter/adapter_model.safetensors"] = adapter

    def write(folder: Path) -> None:
        with writing(folder), replacing(folder) as partial:
            for path, (files, tensors) in parts.items():
                (weights := partial / path).parent.mkdir(parents=True)
                save_file(tensors, weights, {"format": "pt"})
                for name, content in files.items():
                    weights.with_name(name).write_bytes(content)
            build_tokenizer(job.config).save_pretrained(partial)
            # The folder exists if this same run was killed after it had exported.
            shutil.rmtree(folder, ignore_errors=True)

    try:
        if job.rank == 0:
            write(folder)
    except StoreError as error:
        with suppress(OSError, StoreError):
            write(spare := Path(tempfile.mkdtemp(prefix="diloco-sparse-model-"), "model"))
            error.args = (f"{error}; the trained model is in {spare}",)
        raise
