"""`estimate`: trains a few rounds on this machine, and works out what the real run needs."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from rich.console import Console
from rich.filesize import decimal

from diloco_recipes.experiment import prepare, train_arm
from diloco_recipes.launch import noting_signals
from diloco_recipes.metrics import read_records
from diloco_recipes.report import Cells
from diloco_recipes.schema import Config, SiteConfig, WandbConfig

_ROUNDS, _SYNC_SHARE = 10, 0.05
_RELAY_GROWTH = 0.52
"""A relayed sum has more entries than one update. This fits the runs of 8 and 16 islands."""


class Trial(NamedTuple):
    """What one of two islands did in a round, as a mean over the real run."""

    update: float
    """The bytes that it sent."""
    dense: float
    seconds: float
    """The time that its inner steps took."""


def estimate(
    config: Config, rounds: int | None, price: float, step_seconds: float | None, console: Console
) -> None:
    trial = measure(config, rounds, console)
    sites = max(len(config.island_names), 2)
    seconds = step_seconds * config.steps_per_round(0) if step_seconds else trial.seconds
    allowed = seconds * _SYNC_SHARE / (1 - _SYNC_SHARE)
    columns = []
    for compressor, size in (("dense", trial.dense), (config.compressor, trial.update)):
        sent, received = (size * share for share in traffic(config, compressor))
        billed = received * sites * config.rounds
        # Through a bucket the download follows the upload. Between peers the two overlap.
        in_turn = sent + received if config.site.bucket else max(sent, received)
        columns.append(
            [
                decimal(round(sent + received)),
                f"{8e-6 * in_turn / allowed:,.1f} Mbit/s",
                decimal(round((sent + received) * config.rounds)),
                decimal(round(billed)),
                f"${billed / 1e9 * price:,.2f}",
            ]
        )
    labels = [
        "bytes a round, for each site",
        f"link for sync under {_SYNC_SHARE:.0%} of the time",
        f"bytes in {config.rounds} rounds, for each site",
        f"egress of all {sites} sites",
        f"its cost at ${price:g} a GB",
    ]
    rows = [list(row) for row in zip(labels, *columns, strict=True)]
    console.print(Cells(["an estimate", "dense", config.compressor], rows))
    route = "through a bucket" if config.site.bucket else "from site to site"
    console.print(f"Bytes are sent plus received, {route}.")
    whose = "" if step_seconds else ", as here; --step-seconds gives your sites' speed"
    console.print(f"The link is for rounds of {seconds:,.1f} s without overlap{whose}.")
    but = ", less those of `site`" if config.between_sites else ""
    console.print(f"To see the effect on the loss, run `compare` with these settings{but}.")


def measure(config: Config, rounds: int | None, console: Console) -> Trial:
    """Train two islands through the run's schedule, pressed into fewer rounds."""
    rounds = min(rounds or _ROUNDS, config.rounds)
    # The real run's cap is shared between all that a site sends in a round.
    cap = config.visible.max_bytes and config.visible.max_bytes / traffic(config, "visible")[0]
    with tempfile.TemporaryDirectory(prefix="diloco-sparse-estimate-") as output:
        trial = replace(
            config,
            name="estimate",
            output=output,
            islands=2,
            rounds=rounds,
            sync_every=config.steps_per_round(0),
            seeds=[],
            compressors=[],
            balance_steps=False,
            eval_every=rounds,
            checkpoint_every=rounds,
            keep_checkpoint=False,
            publish=None,
            inner=replace(
                config.inner,
                warmup_rounds=math.ceil(config.inner.warmup_rounds * rounds / config.rounds),
            ),
            visible=replace(config.visible, max_bytes=cap),
            site=SiteConfig(),
            wandb=WandbConfig(mode="disabled"),
        )
        corpus, key = prepare(trial, "run", console)
        with noting_signals() as signals:
            train_arm(trial, corpus, key, Path(output), console, signals, resumable=False)
        records = read_records(Path(output, "islands", "island-0"))
    reports = [report for report in records.reports if report.contributors]
    sent = [config.fragments * report.bytes_sent for report in reports]
    # The step size is held, so the bytes follow the pace. Under a decaying rate each of the trial's
    # rounds stands for a stretch of the run. Under a constant one, the rest is like its later ones.
    later = fmean(sent[len(sent) // 3 :] if config.inner.schedule == "constant" else sent)
    update = (rounds * fmean(sent) + (config.rounds - rounds) * later) / config.rounds
    dense = config.fragments * fmean(r.dense_bytes for r in reports[: config.fragments]) / 2
    figures = [training.metrics for training in records.trainings]
    return Trial(update, dense, median(f["round_seconds"] * (1 - f["sync_share"]) for f in figures))


def traffic(config: Config, compressor: str) -> tuple[float, float]:
    """What a site sends and receives in a round, in updates."""
    sites = max(len(config.island_names), 2)
    if config.site.bucket is not None:
        return 1, sites - 1
    if sites < config.rule(compressor).relayed_from:
        return sites - 1, sites - 1
    summed = 1 if compressor == "dense" else _RELAY_GROWTH * math.log2(sites)
    each_way = (sites - 1) / sites * (1 + summed)
    return each_way, each_way
