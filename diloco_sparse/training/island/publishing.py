"""Publishes a run's weights after each round.

A store belongs to the id of the run that first published there. That id is in the checkpoints, so
islands that were all killed before their first agree on a new one, which the store would refuse.
So an island also saves its first id in `identity.json`, in its folder.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
from torch import nn

from diloco_sparse import DiLoCoError, Publication, Publisher, SparseDiLoCo
from diloco_sparse.patches.sync.publications import PENDING, Store
from diloco_sparse.training.config.errors import InputError, writing
from diloco_sparse.training.inputs.model import build_tokenizer
from diloco_sparse.training.records.run_dir import read_versioned, write_whole
from diloco_sparse.training.runtime.halt import Halt
from diloco_sparse.training.runtime.job import Job

VERSION = 1
_FILE = "identity.json"


def check_store(url: str, key: bytes | None) -> None:
    """Check that the store can be read now, as background uploads would fail much later."""
    try:
        Store(url, key, None).manifests()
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
    if saved is None or Store(store, job.key, None).owner() != saved.run_id:
        return None
    return saved.run_id
