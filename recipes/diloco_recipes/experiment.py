"""`run` and `compare`: check everything, train each arm, and report."""

import logging
import os
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from diloco_recipes.checkpoints import drop_older_checkpoints, remove_checkpoints
from diloco_recipes.config import read_key, read_key_to_train
from diloco_recipes.corpus import Corpus, Prompts, load_corpus, load_prompts
from diloco_recipes.errors import InputError, StoppedError
from diloco_recipes.island import NO_TORCHFT, has_torchft
from diloco_recipes.job import (
    Event,
    Job,
    LogEvent,
    Stepped,
    Torchrun,
    find_torchrun,
)
from diloco_recipes.launch import (
    Signals,
    local_jobs,
    noting_signals,
    run_islands,
)
from diloco_recipes.model import (
    ModelSize,
    build_tokenizer,
    check_devices,
    check_model,
    pick_device,
    uses_bf16,
)
from diloco_recipes.outputs import check_store
from diloco_recipes.report import Run, write_report
from diloco_recipes.runs import (
    arm_folders,
    as_started,
    check_folder,
    claim_folder,
    run_folder,
    started_with,
)
from diloco_recipes.schema import Config, arms_of
from diloco_recipes.sources import find_data, load_function
from diloco_recipes.summary import Arm, finished, read_summary, write_summary
from diloco_recipes.verdict import held_out_shortage
from diloco_sparse import FormatError, MismatchError, StoreError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.ranks import TIMEOUT
from diloco_sparse.store import SetupError

_FP32, _BF16 = 4, 2


def prepare(
    config: Config, command: str, console: Console
) -> tuple[Corpus | Prompts, bytes | None]:
    """Run all checks, the quick ones first, and print the plan. Returns the data and the key."""
    torchrun = find_torchrun(config)
    check_folder(config, command)
    check_devices(config, torchrun.local_ranks if torchrun else config.ranks)
    on_process_group = config.site.bucket is None and not has_torchft()
    if config.ranks > 1 and config.parallel == "ddp" and config.fragments > 1 and on_process_group:
        raise InputError(f"parallel=ddp with several fragments needs torchft, and {NO_TORCHFT}")
    key = read_key_to_train(config)
    if config.site.lighthouse is not None and not has_torchft():
        raise InputError(NO_TORCHFT)
    if config.site.bucket is not None:
        _check_bucket(config.site.bucket, key)
    find_data(config)
    if config.rl.reward is not None:
        load_function("rl.reward", config.rl.reward)

    size = check_model(config)
    compares = command == "compare"
    if config.publish is not None:
        check_store(config.publish, key)
    corpus = load_data(config, for_verdict=compares)
    check_room(arms_of(config) if compares else [config], size)
    _print_plan(config, corpus, console)
    if compares and (shortage := held_out_shortage(corpus.held_out_size, config)):
        console.print(f"note     {shortage}", style="yellow")
    return corpus, key


def _check_bucket(url: str, key: bytes | None) -> None:
    """Refuse a wrong URL, login or key now. A store that is only down is waited for later."""
    try:
        objects = RunObjects(url, key)
        objects.require_create_only_puts()
        objects.manifest()
    except (SetupError, FormatError, MismatchError) as error:
        raise InputError(f"site.bucket: {error}") from None
    except StoreError:
        pass


def load_data(config: Config, *, for_verdict: bool = False) -> Corpus | Prompts:
    tokenizer, islands = build_tokenizer(config), len(config.island_names)
    load = load_prompts if config.rl.reward else load_corpus
    return load(config.data, tokenizer, islands=islands, seed=config.seed, for_verdict=for_verdict)


def describe_compute(config: Config) -> str:
    device = pick_device(config, 0)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if uses_bf16(config, device):
        return f"BF16 autocast on {hardware}, with FP32 weights"
    why = ", which has no BF16 instructions" if config.compute == "auto" else ""
    return f"FP32 on {hardware}{why}"


def _print_plan(config: Config, corpus: Corpus | Prompts, console: Console) -> None:
    console.print(f"model    {config.model}" + ", with random weights" * config.from_scratch)
    items = "prompts" if config.rl.reward else f"sequences of {config.data.seq_len} tokens"
    size = "a stream of" if corpus.count is None else f"{corpus.count:,}"
    console.print(
        f"data     {config.data.train or 'the Python language reference'}: {size} {items}, "
        f"and {len(corpus.held_out):,} held out"
    )
    if config.between_sites:
        console.print("share    all of it, divided only with sites that have the same")
    elif (count := len(config.island_names)) > 1:
        console.print(f"share    1/{count} of it for each island")
    if config.rl.reward is not None:
        console.print(f"reward   {config.rl.reward}, on groups of {config.rl.group_size} answers")
    islands = f"{len(config.island_names)} islands"
    if config.ranks > 1:
        islands += f" of {config.ranks} {config.parallel.upper()} ranks"
    console.print(f"plan     {islands}, {config.rounds} rounds of {config.sync_every} steps")
    if sgd := config.outer_settings():
        console.print(
            f"outer    SGD, with a rate of {sgd['lr']:g} and momentum {sgd['momentum']:g}"
        )
    console.print(f"compute  {describe_compute(config)}")
    if config.site.bucket is not None:
        console.print(f"bucket   {config.site.bucket}")
    elif not has_torchft():
        console.print("network  a Gloo process group, since torchft is not installed")
    console.print(f"output   {run_folder(config)}")


class _Need(NamedTuple):
    folder: Path
    size: int
    purpose: str


def check_room(arms: Sequence[Config], model: ModelSize) -> None:
    """Refuse a run that cannot fit, or that could not be saved if it were stopped."""
    disks = defaultdict[int, list[_Need]](list)
    for need in _needs(arms, model):
        if need.size > 0:
            disks[_nearest(need.folder).stat().st_dev].append(need)
    for needs in disks.values():
        total, _, free = shutil.disk_usage(_nearest(needs[0].folder))
        # Some network and FUSE file systems report no size.
        if total and sum(need.size for need in needs) > free:
            listed = ", ".join(f"{decimal(n.size)} in {n.folder} for {n.purpose}" for n in needs)
            raise InputError(
                f"too little room: the disk has {decimal(free)} free, and the run needs {listed}; "
                "free some space, or use another disk"
            )


def _needs(arms: Sequence[Config], model: ModelSize) -> Iterator[_Need]:
    config = arms[-1]
    folder = run_folder(config)
    # Subtract what a stopped run has already written, as that space will be reused.
    models = len(arms) * _FP32 * model.weights - _size(folder, "**/model/*")
    yield _Need(folder, models, "the trained model")

    each = max(map(_copies, arms)) * _FP32 * model.trained
    held = _size(folder, "**/checkpoints/[0-9]*/*")
    # A checkpoint is deleted only once the next is whole.
    count = 2 if held or config.rounds > config.checkpoint_every else 1
    yield _Need(folder, count * each - held, "checkpoints")

    if config.publish is not None or config.rl.reward is not None:
        snapshot = _BF16 * model.weights
        yield _Need(Path(tempfile.gettempdir()), snapshot, "staging a snapshot ($TMPDIR)")
        if "://" not in (store := config.publish or str(folder / "store")):
            path = Path(store).expanduser()
            yield _Need(path, snapshot - _size(path, "**/*"), "a published snapshot")


def _copies(config: Config) -> int:
    """How many values this machine's checkpoints hold for each trained weight.

    Each has the weight, AdamW's two moments and the shared weight. The library's own outer step
    adds the residual. SGD adds that only if it compresses, and its momentum if it has any.
    """
    sgd = config.outer_settings()
    more = 1 if sgd is None else (sgd["momentum"] > 0) + (config.compressor != "dense")
    return (4 + more) * len(config.local_islands)


def _nearest(folder: Path) -> Path:
    """The folder itself, or the closest one above it that exists."""
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _size(folder: Path, pattern: str) -> int:
    size = 0
    for path in folder.glob(pattern):
        with suppress(OSError):  # Another site may be pruning the store.
            size += path.stat().st_size if path.is_file() else 0
    return size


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
