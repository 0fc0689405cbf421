"""`run` and `compare`: check everything, train each arm, and report."""

import shlex
import shutil
import time
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from diloco_sparse.training.address import is_loopback, split_address
from diloco_sparse.training.config import Config
from diloco_sparse.training.data import Corpus, load_corpus
from diloco_sparse.training.display import results_table, show_progress
from diloco_sparse.training.errors import InputError, StoppedError
from diloco_sparse.training.folder import check_folder, claim_folder, run_folder
from diloco_sparse.training.job import Job
from diloco_sparse.training.keyfile import read_key
from diloco_sparse.training.launch import Signals, noting_signals, run_islands
from diloco_sparse.training.lighthouse import NO_TORCHFT, has_torchft
from diloco_sparse.training.meeting import meeting_point
from diloco_sparse.training.model import check_model, load_tokenizer, pick_device, uses_bf16
from diloco_sparse.training.plot import plot_losses
from diloco_sparse.training.summary import Arm, read_summary, summarise, write_summary


def run(config: Config, console: Console) -> list[Arm]:
    """Trains one arm: all its islands, or under `site.lighthouse` the one that this machine is."""
    config = _named(config, "run")
    corpus, key = _prepare(config, "run", console)
    with claim_folder(config, "run") as folder, noting_signals() as signals:
        arms = [_train_arm(config, corpus, key, folder, console, signals)]
        _report(config, arms, folder, folder / "model", console)
    return arms


def compare(config: Config, console: Console) -> list[Arm]:
    """Trains dense DiLoCo and then `config.compressor`, from one start and on one data order."""
    if config.compressor == "dense":
        raise InputError("compressor=dense: that is the baseline; choose visible, pulse or topk")
    if config.site.lighthouse is not None:
        raise InputError("site.lighthouse: compare trains on this machine; use run between sites")
    config = _named(config, "compare")
    corpus, key = _prepare(config, "compare", console)
    with claim_folder(config, "compare") as folder, noting_signals() as signals:
        arms = []
        for compressor in ("dense", config.compressor):
            if (folder / compressor / "summary.json").exists():
                console.print(f"\n{compressor}: already trained", style="bold")
                arms += read_summary(folder / compressor)
            else:
                settings = replace(config, compressor=compressor)
                arms.append(
                    _train_arm(settings, corpus, key, folder / compressor, console, signals)
                )
        _report(config, arms, folder, folder / config.compressor / "model", console)
    return arms


def _named(config: Config, command: str) -> Config:
    return replace(config, name=config.name or time.strftime(f"{command}-%Y%m%d-%H%M%S"))


def _prepare(config: Config, command: str, console: Console) -> tuple[Corpus, bytes | None]:
    """Finds what is wrong before anything is written, with the quick checks first."""
    check_folder(config, command)
    pick_device(config, 0)
    key = read_key(config)
    if (lighthouse := config.site.lighthouse) is not None:
        if not has_torchft():
            raise InputError(NO_TORCHFT)
        hosts = {split_address(lighthouse)[0], config.site.host or "localhost"}
        if key is None and not all(map(is_loopback, hosts)):
            console.print(
                "warning: with no key, anyone on the path between sites can read or change the "
                "weights. Make one with `diloco-sparse keygen`, and set key_file at every site",
                style="yellow",
            )
    for name, path in (("train", config.data.train), ("held_out", config.data.held_out)):
        if path is not None and not Path(path).expanduser().is_file():
            raise InputError(f"data.{name}={path}: no such file")

    islands = len(config.island_names)
    tokenizer = load_tokenizer(config.model)
    corpus = load_corpus(config.data, tokenizer, islands=islands, seed=config.seed)
    check_model(config)
    console.print(f"model    {config.model}")
    console.print(
        f"data     {config.data.train or 'the Python language reference'}: {len(corpus.train):,} "
        f"sequences of {config.data.seq_len} tokens, and {len(corpus.held_out):,} held out"
    )
    console.print(
        f"plan     {islands} islands, {config.rounds} rounds of {config.sync_every} steps"
    )
    console.print(f"compute  {_compute(config)}")
    if not has_torchft():
        console.print("network  a Gloo process group, since torchft is not installed")
    console.print(f"output   {run_folder(config)}")
    return corpus, key


def _compute(config: Config) -> str:
    device = pick_device(config, 0)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if uses_bf16(config, device):
        return f"BF16 autocast on {hardware}, with FP32 weights"
    why = ", which has no BF16 instructions" if config.compute == "auto" else ""
    return f"FP32 on {hardware}{why}"


def _train_arm(
    config: Config,
    corpus: Corpus,
    key: bytes | None,
    folder: Path,
    console: Console,
    signals: Signals,
) -> Arm:
    console.print(f"\n{config.compressor}", style="bold")
    names = config.island_names
    here = range(len(names)) if config.site.island is None else [names.index(config.site.island)]
    with meeting_point(config) as address:
        jobs = [
            Job(
                config=config,
                corpus=corpus,
                index=index,
                slot=slot,
                threads=max(torch.get_num_threads() // len(here), 1),
                meeting_point=address,
                run_folder=folder,
                key=key,
            )
            for slot, index in enumerate(here)
        ]
        try:
            with show_progress(console, jobs) as on_event:
                results = run_islands(jobs, on_event, signals)
        except StoppedError:
            raise StoppedError(
                f"stopped; to resume, run the same command with name={config.name}"
            ) from None
    arm = summarise(jobs, [result.digest for result in results], _compute(config))
    write_summary(folder, [arm])
    for job in jobs:
        shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
    return arm


def _report(config: Config, arms: list[Arm], folder: Path, model: Path, console: Console) -> None:
    data = Path(config.data.train).name if config.data.train else "the Python language reference"
    title = f"{Path(config.model).name} on {data}, {len(config.island_names)} islands"
    plot_losses(arms, title, folder / "loss.png")
    write_summary(folder, arms)
    console.print(results_table(arms))
    console.print(f"plot     {folder / 'loss.png'}")
    console.print(f"model    {model}")
    offline = ("*/" if len(arms) > 1 else "") + "islands/*/wandb/offline-run-*"
    if any(folder.glob(offline)):
        command = f"wandb login && wandb sync {shlex.quote(str(folder))}/{offline}"
        console.print(f"wandb    offline; to upload: {command}")
    console.print(f"digest   {', '.join(sorted(set(arms[-1].digests.values())))}")
