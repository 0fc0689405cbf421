"""The commands that start islands: `run`, `compare`, `estimate` and `export`."""

import math
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import torch
from rich.console import Console
from rich.filesize import decimal

from diloco_recipes import models, network, runs
from diloco_recipes.config import read_key, read_key_to_train
from diloco_recipes.corpus import Corpus, load_data
from diloco_recipes.errors import InputError, StoppedError, blaming
from diloco_recipes.island import build_diloco, train_island
from diloco_recipes.launch import Job, OnStep, Stop, launch, noting_signals
from diloco_recipes.outputs import Checkpoints, export_model, weights_digest
from diloco_recipes.records import Arm, Site, Summary, read_records, summarise
from diloco_recipes.report import Cells, Run, held_out_shortage, write_report
from diloco_recipes.schema import Config, SiteConfig, WandbConfig, arms_of
from diloco_recipes.sites import SiteData
from diloco_recipes.sources import find_data, load_function
from diloco_sparse import Bucket, FormatError, MismatchError, StoreError
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import Store
from diloco_sparse.store import SetupError

_CLAIMED = "the folder is claimed"
_SYNC_SHARE = 0.05
_RELAY_GROWTH = 0.52
"""A relayed sum has more entries than one update. This fits the runs of 8 and 16 islands."""


def run(config: Config, console: Console) -> None:
    """Train one arm: all its islands, or between sites only this machine's."""
    for setting, one in (("seeds", "seed"), ("compressors", "compressor")):
        if getattr(config, setting):
            raise InputError(f"{setting} is for compare; run takes one {one}")
    if network.under_torchrun(config) and os.environ["RANK"] != "0":
        # Rank 0 checks the input, downloads the model, claims the folder and reports errors.
        network.torchrun_store().wait([_CLAIMED])
        models.check_devices(config := runs.as_started(config), network.local_ranks(config))
        job = Job(config, load_data(config), read_key(config), runs.run_folder(config))
        launch(train_island, job, console)
    else:
        if aside := runs.make_way_for_fork(config):
            console.print(f"fork     this run is a fork, so the old folder has moved to {aside}")
        _train(runs.as_started(_named(config, "run")), "run", console)


def compare(config: Config, console: Console) -> None:
    """Train pooled, dense DiLoCo and each compressor, from one start and on the same batches."""
    if set(config.compressors or [config.compressor]) == {"dense"}:
        raise InputError("compressor=dense: that is the baseline; choose visible, pulse or topk")
    if config.between_sites:
        setting = "site.lighthouse" if config.site.bucket is None else "site.bucket"
        raise InputError(f"{setting}: compare trains on this machine; use run between sites")
    config = runs.as_started(_named(config, "compare"))
    # BF16 hides small updates, which would flatter a sparse arm. A stored run keeps its choice.
    if config.compute == "auto" and runs.started_with(config).get("compute") != "auto":
        config.compute = "fp32"
    _train(config, "compare", console)


def _named(config: Config, command: str) -> Config:
    # The agents of a wandb sweep may start their runs in the same second.
    trial = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    name = config.name or f"{command}-{trial or time.strftime('%Y%m%d-%H%M%S')}"
    return replace(config, name=name)


def prepare(config: Config, command: str, console: Console) -> Job:
    """Run all checks, the quick ones first, and print the plan."""
    ranks, compares = network.local_ranks(config), command == "compare"
    runs.check_folder(config, command)
    models.check_devices(config, ranks)
    key = read_key_to_train(config)
    if config.site.bucket is not None:
        try:
            Bucket(config.site.bucket, read_only=True).check(key or NO_KEY)
        except (SetupError, FormatError, MismatchError) as error:
            raise InputError(f"site.bucket: {error}") from None
        except StoreError:
            pass  # A store that is only down is waited for later.
    elif not network.has_torchft():
        if config.site.lighthouse is not None:
            raise InputError(network.NO_TORCHFT)
        if config.ranks > 1 and config.parallel == "ddp" and config.fragments > 1:
            raise InputError(f"parallel=ddp takes only one fragment, as {network.NO_TORCHFT}")
    find_data(config)
    if config.rl.reward is not None:
        load_function("rl.reward", config.rl.reward)
    size = models.check_model(config)
    if config.publish is not None:
        with blaming("publish"):  # Uploads run in the background, and would fail much later.
            Store(config.publish, key).manifests()
    corpus = load_data(config, for_verdict=compares)
    runs.check_room(arms_of(config) if compares else [config], size)
    for label, text in _plan(config, corpus):
        console.print(f"{label:<8} {text}")
    if compares and (shortage := held_out_shortage(corpus.held_out_size, config)):
        console.print(f"note     {shortage}", style="yellow")
    index = config.island_names.index(config.local_islands[0])
    return Job(config, corpus, key, runs.run_folder(config), index=index)


def _plan(config: Config, corpus: Corpus) -> Iterator[tuple[str, str]]:
    yield "model", config.model + ", with random weights" * config.from_scratch
    source = config.data.train or "the Python language reference"
    size = "a stream of" if corpus.count is None else f"{corpus.count:,}"
    items = "prompts" if config.rl.reward else f"sequences of {config.data.seq_len} tokens"
    yield "data", f"{source}: {size} {items}, and {len(corpus.held_out):,} held out"
    ranks = f" of {config.ranks} {config.parallel.upper()} ranks" * (config.ranks > 1)
    islands = f"{len(config.island_names)} islands{ranks}"
    yield "plan", f"{islands}, {config.rounds} rounds of {config.sync_every} steps"
    if sgd := config.outer_settings():
        yield "outer", f"SGD, with a rate of {sgd['lr']:g} and momentum {sgd['momentum']:g}"
    yield "compute", _describe_compute(config)
    yield "output", str(runs.run_folder(config))


def _describe_compute(config: Config) -> str:
    device = models.pick_device(config, 0)
    if models.uses_bf16(config, device):
        return f"BF16 autocast on {models.hardware(device)}, with FP32 weights"
    lacks_bf16 = config.compute == "auto" and device.type != "mps"
    return f"FP32 on {models.hardware(device)}" + ", which has no BF16 instructions" * lacks_bf16


def _train(config: Config, command: str, console: Console) -> None:
    """Train each arm that a stopped command has not finished, and report on them all."""
    job, arms = prepare(config, command, console), list[Arm]()
    with runs.claim_folder(config, command, job.corpus) as folder, noting_signals() as stop:
        if network.under_torchrun(config):
            network.torchrun_store().set(_CLAIMED, "")
        plan = runs.arm_folders(config, folder) if command == "compare" else [(config, folder)]
        for arm, place in plan:
            done = runs.read_json(place / "summary.json", Summary)
            name = arm.arm + f", seed {arm.seed}" * bool(arm.seeds)
            console.print(f"\n{name}" + ": already trained" * bool(done), style="bold")
            pooled = (each for each in arms if (each.compressor, each.seed) == ("pooled", arm.seed))
            curve = {point.step: point.held_out for each in pooled for point in each.curve}
            own = replace(job, config=arm, run_folder=place, pooled_curve=curve)
            try:
                arms += done.arms if done else [_train_arm(own, console, stop)]
            except StoppedError:
                how = f"to resume, give the command the recipe {folder / 'config.yaml'}"
                raise StoppedError(f"stopped; {how}") from None
        _report(config, arms, console)


def _train_arm(job: Job, console: Console, stop: Stop) -> Arm:
    config, corpus = job.config, job.corpus
    digests = launch(train_island, job, console, stop)
    console.print(f"model    {job.run_folder / 'model'}")  # Say so now, as the disk may be full.
    console.print(f"digest   {', '.join(sorted(set(digests.values())))}")
    arm = summarise(config, job.run_folder)
    arm.digests, arm.held_out_size = digests, corpus.held_out_size
    arm.compute = _describe_compute(config)
    if config.between_sites:
        sites, items, held_out = SiteData(job), corpus.count or 0, corpus.checksums().held_out
        arm.site = Site(items, sites.share.size(items), held_out, sites.other_held_out)
    runs.write_json(job.run_folder / "summary.json", Summary(arms=[arm]))
    for name in digests:
        saved = Checkpoints(job.run_folder / "islands" / name / "checkpoints")
        if config.keep_checkpoint:
            saved.drop_older()
        else:
            saved.remove()
    return arm


def _report(config: Config, arms: list[Arm], console: Console) -> None:
    folder = runs.run_folder(config)
    page, plot = folder / "report.html", folder / f"{config.metric}.png"
    write_report([Run(str(config.name), config, arms)], page, plot, console)
    runs.write_json(folder / "summary.json", Summary(arms=arms))
    if (site := arms[0].site) and site.other_held_out:
        differs = f"the held-out data differs at {', '.join(site.other_held_out)}"
        cure = "for one result, give every site the same data.held_out"
        console.print(f"note     {differs}, so each site's result is its own; {cure}")
    if any(folder.glob(offline := "*/" * (len(arms) > 1) + "islands/*/wandb/offline-run-*")):
        command = f"wandb login && wandb sync {shlex.quote(str(folder))}/{offline}"
        console.print(f"wandb    offline; to upload: {command}")


def estimate(
    config: Config, rounds: int, price: float, step_seconds: float | None, console: Console
) -> None:
    """Train a few rounds on this machine, and work out what the real run needs."""
    update, dense, seconds = _trial(config, min(rounds, config.rounds), console)
    seconds = step_seconds * config.steps_per_round(0) if step_seconds else seconds
    sites, allowed = max(len(config.island_names), 2), seconds * _SYNC_SHARE / (1 - _SYNC_SHARE)

    def column(compressor: str, size: float) -> dict[str, str]:
        sent, received = (size * share for share in _traffic(config, compressor))
        both, billed = round(sent + received), round(received * sites * config.rounds)
        # Through a bucket the download follows the upload. Between peers the two overlap.
        mbits = 8e-6 * (both if config.site.bucket else max(sent, received)) / allowed
        return {
            "bytes a round, for each site": decimal(both),
            f"link for sync under {_SYNC_SHARE:.0%} of the time": f"{mbits:,.1f} Mbit/s",
            f"bytes in {config.rounds} rounds, for each site": decimal(both * config.rounds),
            f"egress of all {sites} sites": decimal(billed),
            f"its cost at ${price:g} a GB": f"${billed / 1e9 * price:,.2f}",
        }

    baseline, sparse = column("dense", dense), column(config.compressor, update)
    rows = [(label, baseline[label], sparse[label]) for label in baseline]
    console.print(Cells(["an estimate", "dense", config.compressor], rows))
    route = "through a bucket, without its snapshots" if config.site.bucket else "from site to site"
    console.print(f"Bytes are sent plus received, {route}.")
    whose = "" if step_seconds else ", as here; --step-seconds gives your sites' speed"
    console.print(f"The link is for rounds of {seconds:,.1f} s without overlap{whose}.")


def _trial(config: Config, rounds: int, console: Console) -> tuple[float, float, float]:
    """Train two islands through the run's schedule, pressed into fewer rounds.

    Returns the bytes of a round's update and of a dense one, and the seconds of its inner steps.
    """
    trial = replace(config, islands=2, sync_every=config.steps_per_round(0), balance_steps=False)
    trial.rounds = trial.eval_every = trial.checkpoint_every = rounds
    trial.site, trial.wandb, trial.publish = SiteConfig(), WandbConfig(mode="disabled"), None
    warmup = math.ceil(config.inner.warmup_rounds * rounds / config.rounds)
    trial.inner = replace(config.inner, warmup_rounds=warmup)
    # The real run's cap is shared between all that a site sends in a round.
    cap = config.visible.max_bytes and config.visible.max_bytes / _traffic(config, "visible")[0]
    trial.visible = replace(config.visible, max_bytes=cap)
    with tempfile.TemporaryDirectory(prefix="diloco-sparse-estimate-") as output:
        trial.output, trial.name, trial.keep_checkpoint = output, "estimate", False
        job = prepare(trial, "run", console)
        launch(train_island, job, console)
        records = read_records(job.folder)
    reports = [report for report in records.reports if report.contributors]
    sent = [config.fragments * report.bytes_sent for report in reports]
    # The step size is held, so the bytes follow the pace. Under a decaying rate each of the trial's
    # rounds stands for a stretch of the run. Under a constant one, the rest is like its later ones.
    later = fmean(sent[len(sent) // 3 :] if config.inner.schedule == "constant" else sent)
    update = (rounds * fmean(sent) + (config.rounds - rounds) * later) / config.rounds
    dense = sum(report.dense_bytes for report in reports[: config.fragments]) / 2
    figures = [training.metrics for training in records.trainings]
    return update, dense, median(f["round_seconds"] * (1 - f["sync_share"]) for f in figures)


def _traffic(config: Config, compressor: str) -> tuple[float, float]:
    """What a site sends and receives in a round, in updates."""
    sites = max(len(config.island_names), 2)
    if config.site.bucket is not None:
        return 1, sites - 1
    if sites < config.rule(compressor).relayed_from:
        return sites - 1, sites - 1
    summed = 1 if compressor == "dense" else _RELAY_GROWTH * math.log2(sites)
    each_way = (sites - 1) / sites * (1 + summed)
    return each_way, each_way


def export_by_ranks(job: Job, agreed: dict[str, str], until: int, console: Console) -> str:
    """For a run that pairs its sites' ranks. Each has its own part of the log, and a process."""
    models.check_model(job.config)
    logs = Path(tempfile.mkdtemp(prefix="diloco-sparse-export-"))  # It is kept after a failure.
    main = partial(_export, job.run_folder.absolute(), agreed.get(runs.WEIGHTS), until)
    (digest,) = launch(main, replace(job, run_folder=logs), console).values()
    shutil.rmtree(logs)
    return digest


def _export(output: Path, weights: str | None, until: int, job: Job, _: OnStep) -> str:
    """An island that trains nothing. `weights` is the one agreed setting that needs the data."""
    config, device = job.config, torch.device("cpu")
    module, wrapped = models.place_model(config, device, groups := network.form_groups(job, device))
    url, ranks = str(config.site.bucket), groups.ranks.backend
    bucket = Bucket(url, island_group=ranks, read_only=True, until=until)
    diloco = build_diloco(job, bucket, wrapped, [torch.optim.SGD(models.trainable(module))])
    diloco.require_same({runs.WEIGHTS: weights} if weights else {})
    diloco.catch_up()
    digest = weights_digest(module)
    export_model(job, module, output)
    return digest
