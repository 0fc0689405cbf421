"""`run` and `compare`: check everything, train each arm, and report."""

import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from diloco_sparse.exchange.team import TIMEOUT
from diloco_sparse.training.address import is_loopback, split_address
from diloco_sparse.training.config import Config
from diloco_sparse.training.data import Corpus, load_corpus
from diloco_sparse.training.display import results_tables, show_progress
from diloco_sparse.training.errors import InputError, StoppedError
from diloco_sparse.training.export import check_store
from diloco_sparse.training.folder import check_folder, claim_folder, run_folder
from diloco_sparse.training.job import Job
from diloco_sparse.training.keyfile import read_key
from diloco_sparse.training.launch import Signals, noting_signals, run_islands
from diloco_sparse.training.lighthouse import NO_TORCHFT, has_torchft
from diloco_sparse.training.meeting import meeting_point
from diloco_sparse.training.model import (
    check_devices,
    check_model,
    load_tokenizer,
    pick_device,
    uses_bf16,
)
from diloco_sparse.training.plot import plot_curves
from diloco_sparse.training.rl.functions import load_function, names_a_function
from diloco_sparse.training.rl.prompts import Prompts, load_prompts
from diloco_sparse.training.summary import Arm, read_summary, summarise, write_summary
from diloco_sparse.training.torchrun import Torchrun, find_torchrun

_CLAIMED = "the folder is claimed"


def run(config: Config, console: Console) -> list[Arm]:
    """Trains one arm: all its islands, or under `site.lighthouse` the one that this machine is."""
    config, torchrun = _named(config, "run"), find_torchrun(config)
    if torchrun is not None and torchrun.rank > 0:
        _follow_first_rank(config, torchrun)
        return []
    corpus, key = _prepare(config, "run", console)
    with claim_folder(config, "run") as folder, noting_signals() as signals:
        if torchrun is not None:
            torchrun.store(TIMEOUT).set(_CLAIMED, "")
        arms = [_train_arm(config, corpus, key, folder, console, signals)]
        _report(config, arms, folder, folder / "model", console)
    return arms


def _follow_first_rank(config: Config, torchrun: Torchrun) -> None:
    """It checks the input, downloads the model and claims the folder, and says so if it cannot."""
    torchrun.store(TIMEOUT).wait([_CLAIMED])
    check_devices(config, torchrun.local_ranks)
    corpus, key = _load_corpus(config), read_key(config)
    with noting_signals() as signals, _jobs(config, corpus, key, run_folder(config)) as jobs:
        run_islands(jobs, lambda *_: None, signals)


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
                publish = None if compressor == "dense" else config.publish
                settings = replace(config, compressor=compressor, publish=publish)
                arms.append(
                    _train_arm(settings, corpus, key, folder / compressor, console, signals)
                )
        _report(config, arms, folder, folder / config.compressor / "model", console)
    return arms


def _named(config: Config, command: str) -> Config:
    return replace(config, name=config.name or time.strftime(f"{command}-%Y%m%d-%H%M%S"))


def _prepare(
    config: Config, command: str, console: Console
) -> tuple[Corpus | Prompts, bytes | None]:
    """Finds what is wrong before anything is written, with the quick checks first."""
    torchrun = find_torchrun(config)
    check_folder(config, command)
    check_devices(config, torchrun.local_ranks if torchrun else config.ranks)
    if config.ranks > 1 and config.parallel == "ddp" and config.fragments > 1 and not has_torchft():
        raise InputError(f"parallel=ddp with several fragments needs torchft, and {NO_TORCHFT}")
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
        if path is None or (config.rl.reward and names_a_function(path)):
            continue
        if not Path(path).expanduser().is_file():
            raise InputError(f"data.{name}={path}: no such file")
    if config.rl.reward is not None:
        load_function("rl.reward", config.rl.reward)

    corpus = _load_corpus(config)
    check_model(config)
    if config.publish is not None:
        check_store(config.publish, key)
    console.print(f"model    {config.model}")
    items = "prompts" if config.rl.reward else f"sequences of {config.data.seq_len} tokens"
    console.print(
        f"data     {config.data.train or 'the Python language reference'}: {len(corpus.train):,} "
        f"{items}, and {len(corpus.held_out):,} held out"
    )
    if config.rl.reward is not None:
        console.print(f"reward   {config.rl.reward}, on groups of {config.rl.group_size} answers")
    islands = f"{len(config.island_names)} islands"
    if config.ranks > 1:
        islands += f" of {config.ranks} {config.parallel.upper()} ranks"
    console.print(f"plan     {islands}, {config.rounds} rounds of {config.sync_every} steps")
    console.print(f"compute  {_compute(config)}")
    if not has_torchft():
        console.print("network  a Gloo process group, since torchft is not installed")
    console.print(f"output   {run_folder(config)}")
    return corpus, key


def _load_corpus(config: Config) -> Corpus | Prompts:
    tokenizer, islands = load_tokenizer(config.model), len(config.island_names)
    load = load_prompts if config.rl.reward else load_corpus
    return load(config.data, tokenizer, islands=islands, seed=config.seed)


def _compute(config: Config) -> str:
    device = pick_device(config, 0)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if uses_bf16(config, device):
        return f"BF16 autocast on {hardware}, with FP32 weights"
    why = ", which has no BF16 instructions" if config.compute == "auto" else ""
    return f"FP32 on {hardware}{why}"


def _train_arm(
    config: Config,
    corpus: Corpus | Prompts,
    key: bytes | None,
    folder: Path,
    console: Console,
    signals: Signals,
) -> Arm:
    console.print(f"\n{config.compressor}", style="bold")
    with _jobs(config, corpus, key, folder) as jobs, show_progress(console, jobs) as on_event:
        try:
            results = run_islands(jobs, on_event, signals)
        except StoppedError:
            raise StoppedError(
                f"stopped; to resume, run the same command with name={config.name}"
            ) from None
    firsts = [job for job in jobs if job.rank == 0]
    digests = [result.digest for job, result in zip(jobs, results, strict=True) if job.rank == 0]
    arm = summarise(firsts, digests, _compute(config))
    write_summary(folder, [arm])
    for job in firsts:
        shutil.rmtree(job.folder / "checkpoints", ignore_errors=True)
    return arm


@contextmanager
def _jobs(
    config: Config, corpus: Corpus | Prompts, key: bytes | None, folder: Path
) -> Iterator[list[Job]]:
    """One for each rank that this command starts, with the places at which they meet."""
    names, torchrun = config.island_names, find_torchrun(config)
    ranks = [torchrun.rank] if torchrun else range(config.ranks)
    here = [(names.index(name), rank) for name in config.local_islands for rank in ranks]
    with meeting_point(config) as lighthouse, tempfile.TemporaryDirectory() as stores:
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


def _report(config: Config, arms: list[Arm], folder: Path, model: Path, console: Console) -> None:
    data = Path(config.data.train).name if config.data.train else "the Python language reference"
    title = f"{Path(config.model).name} on {data}, {len(config.island_names)} islands"
    plot = folder / f"{config.figure}.png"
    plot_curves(arms, title, plot)
    write_summary(folder, arms)
    console.print(*results_tables(arms))
    console.print(f"plot     {plot}")
    console.print(f"model    {model}")
    offline = ("*/" if len(arms) > 1 else "") + "islands/*/wandb/offline-run-*"
    if any(folder.glob(offline)):
        command = f"wandb login && wandb sync {shlex.quote(str(folder))}/{offline}"
        console.print(f"wandb    offline; to upload: {command}")
    console.print(f"digest   {', '.join(sorted(set(arms[-1].digests.values())))}")
