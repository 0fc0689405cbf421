"""`run` and `compare`: check everything, train each arm, and report."""

import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from diloco_sparse import StoreError
from diloco_sparse.exchange.rank_group import TIMEOUT
from diloco_sparse.training.commands.preflight import describe_compute, load_data, prepare
from diloco_sparse.training.commands.report import Run, write_report
from diloco_sparse.training.config.errors import InputError, StoppedError
from diloco_sparse.training.config.keyfile import read_key
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import Corpus
from diloco_sparse.training.inputs.model import check_devices
from diloco_sparse.training.inputs.prompts import Prompts
from diloco_sparse.training.island.checkpoints import drop_older_checkpoints, remove_checkpoints
from diloco_sparse.training.launch.supervisor import (
    Signals,
    local_jobs,
    noting_signals,
    run_islands,
)
from diloco_sparse.training.records.run_dir import (
    arm_folders,
    as_started,
    claim_folder,
    run_folder,
    started_with,
)
from diloco_sparse.training.records.summary import Arm, finished, read_summary, write_summary
from diloco_sparse.training.runtime.job import (
    Event,
    Job,
    LogEvent,
    Stepped,
    Torchrun,
    find_torchrun,
)

_CLAIMED = "the folder is claimed"


def run(config: Config, console: Console) -> None:
    """Train one arm: all its islands, or between sites only this machine's."""
    for setting, one in (("seeds", "seed"), ("compressors", "compressor")):
        if getattr(config, setting):
            raise InputError(f"{setting} is for compare; run takes one {one}")
    config, torchrun = _named(config, "run"), find_torchrun(config)
    if torchrun is not None and torchrun.rank > 0:
        _follow_first_rank(config, torchrun)
        return
    config = as_started(config)
    corpus, key = prepare(config, "run", console)
    with claim_folder(config, "run", corpus) as folder, noting_signals() as signals:
        if torchrun is not None:
            torchrun.store(TIMEOUT).set(_CLAIMED, "")
        arms = [train_arm(config, corpus, key, folder, console, signals)]
        _report(config, arms, folder, folder / "model", console)


def _follow_first_rank(config: Config, torchrun: Torchrun) -> None:
    """Train as a rank other than 0 under torchrun.

    Wait for rank 0, which checks the input, downloads the model, claims the folder and reports
    errors.
    """
    torchrun.store(TIMEOUT).wait([_CLAIMED])
    config = as_started(config)
    check_devices(config, torchrun.local_ranks)
    corpus, key = load_data(config), read_key(config)
    with noting_signals() as signals, local_jobs(config, corpus, key, run_folder(config)) as jobs:
        run_islands(jobs, lambda *_: None, signals)


def compare(config: Config, console: Console) -> None:
    """Train pooled, dense DiLoCo and each compressor, from one start and on the same batches."""
    if set(config.compressors or [config.compressor]) == {"dense"}:
        raise InputError("compressor=dense: that is the baseline; choose visible, pulse or topk")
    if config.between_sites:
        setting = "site.lighthouse" if config.site.bucket is None else "site.bucket"
        raise InputError(f"{setting}: compare trains on this machine; use run between sites")
    config = as_started(_named(config, "compare"))
    # BF16 hides small updates, which would flatter a sparse arm. A stored run keeps its choice.
    if config.compute == "auto" and started_with(config).get("compute") != "auto":
        config.compute = "fp32"
    corpus, key = prepare(config, "compare", console)
    with claim_folder(config, "compare", corpus) as folder, noting_signals() as signals:
        arms: list[Arm] = []
        for settings, place in arm_folders(config, folder):
            if (place / "summary.json").exists():
                console.print(f"\n{_arm_name(settings)}: already trained", style="bold")
                arms += read_summary(place)
            else:
                seeded = corpus.reseeded(settings.seed)
                pooled = [a for a in arms if (a.compressor, a.seed) == ("pooled", settings.seed)]
                arms.append(train_arm(settings, seeded, key, place, console, signals, *pooled))
        _report(config, arms, folder, place / "model", console)


def _named(config: Config, command: str) -> Config:
    """The agents of a wandb sweep may start their runs in the same second."""
    trial = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    name = config.name or f"{command}-{trial or time.strftime('%Y%m%d-%H%M%S')}"
    return replace(config, name=name)


def _arm_name(config: Config) -> str:
    return config.arm + (f", seed {config.seed}" if config.seeds else "")


def train_arm(
    config: Config,
    corpus: Corpus | Prompts,
    key: bytes | None,
    folder: Path,
    console: Console,
    signals: Signals,
    pooled: Arm | None = None,
    *,
    resumable: bool = True,
) -> Arm:
    console.print(f"\n{_arm_name(config)}", style="bold")
    with local_jobs(config, corpus, key, folder) as jobs, _show_progress(console, jobs) as on_event:
        curve = {point.step: point.held_out for point in pooled.curve} if pooled else {}
        try:
            results = run_islands([replace(j, pooled_curve=curve) for j in jobs], on_event, signals)
        except StoppedError:
            how = f"; to resume, give the command the recipe {run_folder(config) / 'config.yaml'}"
            raise StoppedError("stopped" + how * resumable) from None
    first_ranks = [job for job in jobs if job.rank == 0]
    digests = [result.digest for job, result in zip(jobs, results, strict=True) if job.rank == 0]
    arm = finished(first_ranks, digests, describe_compute(config))
    with _pointing_to(folder / "model"):
        write_summary(folder, [arm])
    for job in first_ranks:
        if config.keep_checkpoint:
            drop_older_checkpoints(job.checkpoints)
        else:
            remove_checkpoints(job.checkpoints)
    return arm


@contextmanager
def _pointing_to(model: Path) -> Iterator[None]:
    """Add the model's path to a write error, so that the run does not seem to be lost."""
    try:
        yield
    except StoreError as error:
        raise StoreError(f"{error}; the trained model is in {model}") from error


def _report(config: Config, arms: list[Arm], folder: Path, model: Path, console: Console) -> None:
    plot, page = folder / f"{config.metric}.png", folder / "report.html"
    with _pointing_to(model):
        verdicts = write_report([Run(str(config.name), config, arms)], page, plot, console)
        write_summary(folder, arms)
    if (site := arms[0].site) is not None:
        items = "prompts" if config.rl.reward else "sequences"
        if site.items:
            console.print(f"share    {site.share:,} of this site's {site.items:,} {items}")
        if site.other_held_out:
            console.print(
                f"note     the held-out data differs at {', '.join(site.other_held_out)}, so each "
                "site's result is its own; for one result, give every site the same data.held_out"
            )
    console.print(f"plot     {plot}")
    console.print(f"page     {page}")
    console.print(f"model    {model}")
    offline = ("*/" if len(arms) > 1 else "") + "islands/*/wandb/offline-run-*"
    if any(folder.glob(offline)):
        command = f"wandb login && wandb sync {shlex.quote(str(folder))}/{offline}"
        console.print(f"wandb    offline; to upload: {command}")
    console.print(f"digest   {', '.join(sorted(set(arms[-1].digests.values())))}")
    for verdict in verdicts:
        console.print(f"verdict  {verdict}")


@contextmanager
def _show_progress(console: Console, jobs: Sequence[Job]) -> Iterator[Callable[[Job, Event], None]]:
    """Yields a handler for events. It prints the first island's log, and everyone's warnings."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("steps {task.fields[note]}"),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    bars = {
        job.name: progress.add_task(
            job.name, total=job.config.rounds * job.steps_per_round, note=""
        )
        for job in jobs
        if job.rank == 0
    }

    def on_event(job: Job, event: Event) -> None:
        match event:
            case Stepped(step, metric) if job.rank == 0:
                note = "" if metric is None else f" {job.config.metric} {metric:.3f}"
                progress.update(bars[job.name], completed=step, note=note)
            case LogEvent(level, text) if level >= logging.WARNING:
                speaker = "" if repr(job.name) in text else f"{job.name}: "
                console.print(f"  {speaker}{text}", style="yellow")
            case LogEvent(_, text) if job.slot == 0:
                console.print(f"  {text}")

    with progress:
        yield on_event
