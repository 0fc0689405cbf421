"""Checks, before training starts, that the disks have room for what a run will write."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import ModelSize
from diloco_sparse.training.records.run_dir import run_folder

_FP32, _BF16 = 4, 2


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
