"""`export`: writes the newest shared weights in a bucket as a Hugging Face folder."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from diloco_recipes.config import read_key
from diloco_recipes.corpus import NO_DATA
from diloco_recipes.errors import InputError
from diloco_recipes.island import build_diloco, form_groups
from diloco_recipes.job import Event, Finished, Job, LogEvent
from diloco_recipes.launch import local_jobs, noting_signals, run_islands
from diloco_recipes.model import (
    build_model,
    check_model,
    distribute_model,
    trainable,
)
from diloco_recipes.outputs import export_model, weights_digest
from diloco_recipes.runs import WEIGHTS, bucket_settings, from_bucket, inherit
from diloco_recipes.schema import Config
from diloco_sparse import Bucket
from diloco_sparse.status import open_run

logger = logging.getLogger(__name__)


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
    main = partial(_export_newest, output.absolute(), weights)
    with noting_signals() as signals, local_jobs(config, NO_DATA, key, logs) as jobs:
        results = run_islands([replace(job, main=main) for job in jobs], show, signals)
    shutil.rmtree(logs)
    console.print(f"model    {output}")
    console.print(f"digest   {results[0].digest}")


def _export_newest(
    output: Path, agreed: dict[str, str], job: Job, _: Callable[[Event], None]
) -> Finished:
    """An island that trains nothing. `agreed` has the settings that depend on the run's data."""
    config, device = job.config, torch.device("cpu")
    groups, model = form_groups(job, device), build_model(config)
    forward = distribute_model(model, config, device, groups.compute)
    bucket = Bucket(str(config.site.bucket), island_group=groups.ranks.backend, read_only=True)
    diloco = build_diloco(job, bucket, forward, [torch.optim.SGD(trainable(model))])
    diloco.require_same(agreed)
    diloco.catch_up()
    logger.info(
        "round    %d of %d", min(diloco.round // config.fragments, config.rounds), config.rounds
    )
    digest = weights_digest(model)
    export_model(job, model, output)
    return Finished(digest)
