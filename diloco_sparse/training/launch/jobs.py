"""Divides a run into the jobs of this machine's processes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import Corpus
from diloco_sparse.training.inputs.prompts import Prompts
from diloco_sparse.training.island.rendezvous import lighthouse_url
from diloco_sparse.training.runtime.job import Job
from diloco_sparse.training.runtime.torchrun import find_torchrun


@contextmanager
def local_jobs(
    config: Config, corpus: Corpus | Prompts, key: bytes | None, folder: Path
) -> Iterator[list[Job]]:
    """Yield a job for each rank that this command starts, while their rendezvous exists."""
    names, torchrun = config.island_names, find_torchrun(config)
    ranks = [torchrun.rank] if torchrun else range(config.ranks)
    here = [(names.index(name), rank) for name in config.local_islands for rank in ranks]
    with lighthouse_url(config) as lighthouse, tempfile.TemporaryDirectory() as stores:
        yield [
            Job(
                config=config,
                corpus=corpus,
                index=index,
                rank=rank,
                slot=torchrun.local_rank if torchrun else slot,
                threads=max(torch.get_num_threads() // len(here), 1),
                lighthouse=lighthouse,
                rendezvous=torchrun or Path(stores),
                run_folder=folder,
                key=key,
            )
            for slot, (index, rank) in enumerate(here)
        ]
