"""Checks all that a run needs before it writes anything, and says what it will do."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.filesize import decimal

from diloco_sparse import FormatError, MismatchError, StoreError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.store.objects import SetupError
from diloco_sparse.training.commands.verdict import held_out_shortage
from diloco_sparse.training.config.arms import arms_of
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.keyfile import read_key_to_train
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import Corpus, load_corpus
from diloco_sparse.training.inputs.model import (
    ModelSize,
    build_tokenizer,
    check_devices,
    check_model,
    pick_device,
    uses_bf16,
)
from diloco_sparse.training.inputs.prompts import Prompts, load_prompts
from diloco_sparse.training.inputs.sources import find_data
from diloco_sparse.training.inputs.user_code import load_function
from diloco_sparse.training.island.publishing import check_store
from diloco_sparse.training.records.run_dir import check_folder, run_folder
from diloco_sparse.training.runtime.job import find_torchrun
from diloco_sparse.training.runtime.lighthouse import NO_TORCHFT, has_torchft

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
