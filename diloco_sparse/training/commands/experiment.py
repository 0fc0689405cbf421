"""`run` and `compare`: check everything, train each arm, and report."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from diloco_sparse import StoreError
from diloco_sparse.exchange.rank_group import TIMEOUT
from diloco_sparse.training.commands.display import results_tables, show_progress
from diloco_sparse.training.commands.plot import plot_curves
from diloco_sparse.training.commands.preflight import describe_compute, load_data, prepare
from diloco_sparse.training.commands.verdict import verdict
from diloco_sparse.training.config.errors import InputError, StoppedError
from diloco_sparse.training.config.keyfile import read_key
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import Corpus
from diloco_sparse.training.inputs.model import check_devices
from diloco_sparse.training.inputs.prompts import Prompts
from diloco_sparse.training.island.checkpoints import remove_checkpoints
from diloco_sparse.training.launch.jobs import local_jobs
from diloco_sparse.training.launch.supervisor import Signals, noting_signals, run_islands
from diloco_sparse.training.records.run_dir import claim_folder, run_folder
from diloco_sparse.training.records.site_data import held_out_warning
from diloco_sparse.training.records.summary import Arm, read_summary, summarise, write_summary
from diloco_sparse.training.runtime.torchrun import Torchrun, find_torchrun

_CLAIMED = "the folder is claimed"


def run(config: Config, console: Console) -> None:
    """Train one arm: all its islands, or between sites only this machine's."""
    config, torchrun = _named(config, "run"), find_torchrun(config)
    if torchrun is not None and torchrun.rank > 0:
        _follow_first_rank(config, torchrun)
        return
    corpus, key = prepare(config, "run", console)
    with claim_folder(config, "run") as folder, noting_signals() as signals:
        if torchrun is not None:
            torchrun.store(TIMEOUT).set(_CLAIMED, "")
        arms = [_train_arm(config, corpus, key, folder, console, signals)]
        _report(config, arms, folder, folder / "model", console)


def _follow_first_rank(config: Config, torchrun: Torchrun) -> None:
    """Train as a rank other than 0 under torchrun.

    Wait for rank 0, which checks the input, downloads the model, claims the folder and reports
    errors.
    """
    torchrun.store(TIMEOUT).wait([_CLAIMED])
    check_devices(config, torchrun.local_ranks)
    corpus, key = load_data(config), read_key(config)
    with noting_signals() as signals, local_jobs(config, corpus, key, run_folder(config)) as jobs:
        run_islands(jobs, lambda *_: None, signals)


def compare(config: Config, console: Console) -> None:
    """Trains dense DiLoCo and then `config.compressor`, from one start and on one data order."""
    if config.compressor == "dense":
        raise InputError("compressor=dense: that is the baseline; choose visible, pulse or topk")
    if config.between_sites:
        setting = "site.lighthouse" if config.site.bucket is None else "site.bucket"
        raise InputError(f"{setting}: compare trains on this machine; use run between sites")
    config = _named(config, "compare")
    corpus, key = prepare(config, "compare", console)
    with claim_folder(config, "compare") as folder, noting_signals() as signals:
        arms = []
        for compressor in ("dense", config.compressor):
            if (folder / compressor / "summary.json").exists():
                console.print(f"\n{compressor}: already trained", style="bold")
                arms += read_summary(folder / compressor)
            else:
                publish = None if compressor == "dense" else config.publish
                settings = replace(config, compressor=compressor, publish=publish)
                arms.append(
                    _train_arm(settings, corpus, key, folder / compressor, console, signals)
                )
        _report(config, arms, folder, folder / config.compressor / "model", console)


def _named(config: Config, command: str) -> Config:
    return replace(config, name=config.name or time.strftime(f"{command}-%Y%m%d-%H%M%S"))


def _train_arm(
    config: Config,
    corpus: Corpus | Prompts,
    key: bytes | None,
    folder: Path,
    console: Console,
    signals: Signals,
) -> Arm:
    console.print(f"\n{config.compressor}", style="bold")
    with local_jobs(config, corpus, key, folder) as jobs, show_progress(console, jobs) as on_event:
        try:
            results = run_islands(jobs, on_event, signals)
        except StoppedError:
            raise StoppedError(
                f"stopped; to resume, run the same command with name={config.name}"
            ) from None
    first_ranks = [job for job in jobs if job.rank == 0]
    digests = [result.digest for job, result in zip(jobs, results, strict=True) if job.rank == 0]
    arm = summarise(first_ranks, digests, describe_compute(config))
    with _pointing_to(folder / "model"):
        write_summary(folder, [arm])
    for job in first_ranks:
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
    data = Path(config.data.train).name if config.data.train else "the Python language reference"
    title = f"{Path(config.model).name} on {data}, {len(config.island_names)} islands"
    plot = folder / f"{config.metric}.png"
    with _pointing_to(model):
        plot_curves(arms, title, plot)
        write_summary(folder, arms)
    console.print(*results_tables(arms))
    if (site := arms[0].site) is not None:
        items = "prompts" if config.rl.reward else "sequences"
        console.print(f"share    {site.share:,} of this site's {site.items:,} {items}")
        if site.other_held_out:
            console.print(f"note     {held_out_warning(site.other_held_out)}", style="yellow")
    console.print(f"plot     {plot}")
    console.print(f"model    {model}")
    offline = ("*/" if len(arms) > 1 else "") + "islands/*/wandb/offline-run-*"
    if any(folder.glob(offline)):
        command = f"wandb login && wandb sync {shlex.quote(str(folder))}/{offline}"
        console.print(f"wandb    offline; to upload: {command}")
    console.print(f"digest   {', '.join(sorted(set(arms[-1].digests.values())))}")
    if len(arms) > 1:
        console.print(f"verdict  {verdict(arms[0], arms[1], config)}")
