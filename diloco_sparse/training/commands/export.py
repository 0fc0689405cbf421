"""`export`: writes the newest shared weights in a bucket as a Hugging Face folder."""

import logging
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Console

from diloco_sparse.training.commands.status import open_run
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.keyfile import read_key
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import NO_DATA
from diloco_sparse.training.inputs.model import check_model
from diloco_sparse.training.island.reader import export_newest
from diloco_sparse.training.launch.jobs import local_jobs
from diloco_sparse.training.launch.supervisor import noting_signals, run_islands
from diloco_sparse.training.records.stored_run import WEIGHTS, bucket_settings, from_bucket, inherit
from diloco_sparse.training.runtime.job import Event, Job, LogEvent


def export(config: Config, output: Path, console: Console) -> None:
    """Each of the run's ranks is a process here, because each has its own part of the log."""
    if config.site.bucket is None:
        raise InputError("export reads a bucket: give it the run's settings, with site.bucket")
    if output.exists():
        raise InputError(f"{output} exists, and is never overwritten")
    key = read_key(config)
    open_run(config.site.bucket, key)
    agreed = bucket_settings(config)
    config = inherit(config, from_bucket(agreed))
    check_model(config)

    def show(_: Job, event: Event) -> None:
        if isinstance(event, LogEvent) and "rounds behind" not in event.text:
            console.print(event.text, style="yellow" if event.level >= logging.WARNING else None)

    logs = Path(tempfile.mkdtemp(prefix="diloco-sparse-export-"))  # It is kept after a failure.
    weights = {label: text for label, text in agreed.items() if label == WEIGHTS}
    main = partial(export_newest, output.absolute(), weights)
    with noting_signals() as signals, local_jobs(config, NO_DATA, key, logs) as jobs:
        results = run_islands([replace(job, main=main) for job in jobs], show, signals)
    shutil.rmtree(logs)
    console.print(f"model    {output}")
    console.print(f"digest   {results[0].digest}")
