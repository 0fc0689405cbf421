"""Exports the model at the end of a run."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from diloco_sparse import StoreError, shards
from diloco_sparse.atomic import replacing
from diloco_sparse.training.config.errors import writing
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.lora import merge_adapters, save_adapters
from diloco_sparse.training.inputs.model import build_model, build_tokenizer
from diloco_sparse.training.runtime.job import Job


def weights_digest(model: nn.Module) -> str:
    """The digest of the model's unsharded parameters. Every rank calls this."""
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(shards.whole(parameter).cpu().contiguous().numpy().data)
    return digest.hexdigest()


def export_model(job: Job, model: Any, folder: Path) -> None:
    """Write a Hugging Face folder from rank 0. Every rank calls this, and it consumes the model.

    If it cannot be written there, it is written to the temporary one, and the error says so.
    """
    if any(map(shards.is_sharded, model.parameters())):
        sharded = model
        model = build_model(job.config) if job.rank == 0 else None
        targets = {} if model is None else model.state_dict()
        for name, tensor in sharded.state_dict().items():
            whole = shards.whole(tensor)
            if targets:
                targets[name].copy_(whole)
    if job.rank != 0:
        return
    export = _Export(job.config, model)
    try:
        export.write(folder)
    except StoreError as error:
        if (spare := export.write_to_temporary_folder()) is None:
            raise
        raise StoreError(f"{error}; the trained model is in {spare}") from error


class _Export:
    """A model that can be written to a second folder if the first fails."""

    def __init__(self, config: Config, model: Any) -> None:
        self._model, self._tokenizer = model, build_tokenizer(config)
        self._unmerged = config.lora.rank is not None
        self._adapter_files: dict[str, bytes] = {}
        """The adapter's files, kept for a second try because merging removes the adapters."""

    def write(self, folder: Path) -> None:
        """Writes the folder whole or not at all."""
        with writing(folder), replacing(folder) as partial:
            partial.mkdir(parents=True)
            self._write_adapters(partial / "adapter")
            self._model.save_pretrained(partial)
            self._tokenizer.save_pretrained(partial)
            # The folder exists if this same run was killed after it had exported.
            shutil.rmtree(folder, ignore_errors=True)

    def write_to_temporary_folder(self) -> Path | None:
        """Write to the temporary folder and return the path, or None if that fails too."""
        with suppress(OSError):
            spare = Path(tempfile.mkdtemp(prefix="diloco-sparse-model-"))
            try:
                self.write(spare / "model")
                return spare / "model"
            except StoreError:
                spare.rmdir()
        return None

    def _write_adapters(self, folder: Path) -> None:
        if self._unmerged:
            save_adapters(self._model, folder)
            self._adapter_files = {path.name: path.read_bytes() for path in folder.iterdir()}
            self._model, self._unmerged = merge_adapters(self._model), False
        elif self._adapter_files:
            folder.mkdir(parents=True)
            for name, content in self._adapter_files.items():
                (folder / name).write_bytes(content)
