"""Exports the model at the end of a run, as it would be published in full precision."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash
from safetensors.torch import save_file
from torch import Tensor, nn

from diloco_sparse import StoreError, shards
from diloco_sparse.atomic import replacing
from diloco_sparse.patches.models.checkpoint import Converter, Files
from diloco_sparse.patches.tensors.tensor_bytes import find_ties, wrap_tensors
from diloco_sparse.training.config.errors import writing
from diloco_sparse.training.inputs.model import build_tokenizer
from diloco_sparse.training.runtime.job import Job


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
    parts = {"model.safetensors": _gather(job, model, merge=True)}
    if job.config.lora.rank is not None:
        parts["adapter/adapter_model.safetensors"] = _gather(job, model, merge=False)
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


def _gather(job: Job, model: nn.Module, *, merge: bool) -> tuple[Files, dict[str, Tensor]]:
    checkpoint, tensors = Converter(None, (), merge)(model, {}), dict[str, Tensor]()
    for layer in checkpoint.layers():
        converted = checkpoint.convert(layer) if job.rank == 0 else {}
        tensors |= {name: each.tensor.cpu().contiguous() for name, each in converted.items()}
    ties = find_ties(wrap_tensors(tensors))  # safetensors refuses tensors that share memory.
    return checkpoint.files, tensors | {name: tensors[name].clone() for name in ties}


def _write(job: Job, parts: dict[str, tuple[Files, dict[str, Tensor]]], folder: Path) -> None:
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
