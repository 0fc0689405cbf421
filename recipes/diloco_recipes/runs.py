"""Creates a run's folder, or reopens it for the same settings and data. It never overwrites a run.

A stored run goes on as it was started, whatever the defaults are today.
"""

import copy
import hashlib
import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash
from filelock import FileLock, Timeout
from rich.filesize import decimal

from diloco_recipes.config import as_recipe, read_key
from diloco_recipes.corpus import Checksums, Corpus, Stream
from diloco_recipes.errors import InputError, writing
from diloco_recipes.models import ModelSize
from diloco_recipes.schema import Config, arms_of, flatten
from diloco_sparse import Bucket, DiLoCoError, FormatError, MismatchError, StoreError, naming
from diloco_sparse.history import History
from diloco_sparse.keys import NO_KEY
from diloco_sparse.store import replacing

MAY_CHANGE: tuple[str, ...] = "name", "output", "key_file", "site.", "wandb."
MAY_CHANGE += "device", "backup_device", "compute", "activation_checkpointing"
MAY_CHANGE += "eval_every", "checkpoint_every", "keep_checkpoint", "publish", "lora.publish"
MAY_CHANGE += "weight", "max_wait", "max_staleness", "reject_outliers"
MAY_CHANGE += "visible.max_bytes", "visible.step_scale"
MAY_CHANGE += "rl.workers", "rl.timeout", "rl.train_prompts", "rl.rollout_prompts"
"""The settings that a resume may change. Most of them depend on the machines and the links."""
_INHERITED: tuple[str, ...] = "outer.", "weight", "data.held_out_sequences", "text_only"
_INHERITED += "lora.fp32_base", "fragment_sync_delay"
"""If one of these is unset, it is taken from the run's folder, or else from the run's bucket."""
WEIGHTS = "setting weight"
"""The label under which sites compare an unset `weight`. Buckets store it and the text under it."""
BASE = "setting lora.fp32_base"
"""The label that sites have if they hold a frozen model in BF16."""
NAME = "run's name"
_FP32, _BF16 = 4, 2

T = TypeVar("T", bound=msgspec.Struct)


class _Manifest(msgspec.Struct):
    """The contents of run.json. In version 1, every run had SGD as its outer optimizer."""

    version: int = 2
    command: str = ""
    settings: dict[str, Any] = {}


class _Data(msgspec.Struct):
    """The contents of data.json, by which a resume knows the data that the run began with."""

    version: int = 2
    checksums: Checksums | None = None
    files: list[tuple[int, str]] = []
    """Each streamed file's size and digest. Version 1 read at most a gigabyte of them in all."""

    @classmethod
    def of(cls, data: Corpus, version: int = 2) -> "_Data":
        paths = data.train.source.files if isinstance(data.train, Stream) else []
        limit = 2**30 // len(paths) if paths and version == 1 else None
        files = [(path.stat().st_size, file_digest(path, limit)) for path in paths]
        return cls(version, data.checksums(), files)


def file_digest(path: Path, limit: int | None = None) -> str:
    """The XXH3-128 of a file, or of its first `limit` bytes."""
    with path.open("rb") as file:
        if limit is not None:
            return xxhash.xxh3_128_hexdigest(file.read(limit))
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def read_json(path: Path, kind: type[T]) -> T | None:
    """Read a versioned file, or None if it is missing or damaged. Any read error is raised."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, msgspec.ValidationError):
        saved = json.loads(path.read_bytes())
        if isinstance(saved, dict) and isinstance(saved.get("version"), int):
            if saved["version"] > msgspec.to_builtins(kind())["version"]:
                raise MismatchError(f"{path} has format {saved['version']}, of a later release")
            return msgspec.convert(saved, kind)
    return None


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(msgspec.to_builtins(value), indent=2))


def write_whole(path: Path, text: str) -> None:
    with writing(path), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def run_folder(config: Config) -> Path:
    """The run's folder. Each site has its own, so sites can share a file system."""
    return Path(config.output, str(config.name), config.site.island or "").expanduser()


def arm_folders(config: Config, folder: Path) -> list[tuple[Config, Path]]:
    """The settings and the folder of each arm of a comparison."""
    suffix = "-seed-{}" if config.seeds else ""
    return [(arm, folder / (arm.arm + suffix.format(arm.seed))) for arm in arms_of(config)]


def started_with(config: Config) -> dict[str, Any]:
    """The `command` and the settings of the run in the folder, by dotted key, if there is one."""
    if (manifest := read_json(run_folder(config) / "run.json", _Manifest)) is None:
        return {}
    older = {"outer.optimizer": "sgd"} if manifest.version == 1 else {}
    missing = {"text_only": True, "lora.fp32_base": True}  # What runs did before these keys.
    return {"command": manifest.command} | missing | manifest.settings | older


def bucket_settings(config: Config) -> dict[str, Any]:
    """A bucket that cannot be read has none. It will refuse an island whose settings differ."""
    agreed = {}
    with suppress(DiLoCoError, InputError):
        if config.site.bucket is not None:
            agreed = Bucket(config.site.bucket, read_only=True).settings(read_key(config) or NO_KEY)
    return agreed_settings(agreed)


def agreed_settings(agreed: dict[str, str]) -> dict[str, Any]:
    """The settings, by dotted key, that follow from what a bucket's islands have agreed on."""
    stored: dict[str, Any] = {}
    if agreed and WEIGHTS not in agreed:
        stored["weight"] = "equal"
    if agreed and BASE not in agreed:
        stored["lora.fp32_base"] = True
    if agreed and not any(label.startswith(naming.SETTING) for label in agreed):  # Before 0.4.
        stored["text_only"] = True
    for label in ("outer optimizer's", "outer optimizer 0's"):
        if agreed.get(f"{label} class") == "SGD":
            stored["outer.optimizer"] = "sgd"
            for name in ("lr", "momentum"):
                with suppress(KeyError, ValueError):
                    stored[f"outer.{name}"] = float(agreed[f"{label} {name}"])
    return stored


def as_started(config: Config, stored: dict[str, Any] | None = None) -> Config:
    """The settings under which a run goes on. Those of a new run are returned as they are."""
    stored = (started_with(config) or bucket_settings(config)) if stored is None else stored
    config = copy.deepcopy(config)
    for key, value in flatten(config).items():
        if key.startswith(_INHERITED) and value is None:
            section, _, name = key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, stored.get(key))
    return config


def check_folder(config: Config, command: str) -> None:
    """Refuse a folder that holds anything but a run that these settings can go on with."""
    folder, way_out = run_folder(config), "choose another name=..., or delete the folder"
    if not folder.exists() or (folder.is_dir() and {*folder.iterdir()} <= {folder / "lock"}):
        return
    if not (stored := started_with(config)):
        raise InputError(f"{folder} holds something that is not a run; {way_out}")
    extends = command == "run" and config.rounds > stored.get("rounds", config.rounds)
    if (folder / "summary.json").exists():
        kept = stored["command"] == "run" and any(folder.glob("islands/*/checkpoints/[0-9]*"))
        if not extends:
            more = "raise rounds to train on, " * kept
            raise InputError(f"{folder} holds a finished run; {more}{way_out}")
        if not kept:
            how = f"with new optimizers, choose another name=..., and model={folder / 'model'}"
            raise InputError(f"{folder} kept no checkpoint to go on from. To train its model {how}")
    if stored["command"] != command:
        raise InputError(f"{folder} was started by `{stored['command']}`; {way_out}")
    stored = flatten(Config()) | stored
    for key, value in flatten(config).items():
        grows = extends if key == "rounds" else _adds_sites(config, key, stored[key])
        if key in ("ranks", "parallel"):  # Each rank has its own place in a stream.
            grows = config.site.bucket is not None and not config.data.streaming
        if value != stored[key] and not (grows or key.startswith(MAY_CHANGE)):
            problem = f"{folder} was started with {key}={stored[key]}, not {value}"
            raise InputError(f"{problem}; resume it with that value, or {way_out}")


def _adds_sites(config: Config, key: str, before: Any) -> bool:
    """Whether a setting that has an entry for each site has only gained further ones."""
    if not config.between_sites or key not in ("islands", "sync_every"):
        return False
    if isinstance(now := getattr(config, key), list):
        return isinstance(before, list) and now[: len(before)] == before
    return key == "islands" and isinstance(before, int) and now > before


@contextmanager
def claim_folder(config: Config, command: str, data: Corpus | None = None) -> Iterator[Path]:
    """Make or reopen the folder, for the same data, and keep other commands out of it."""
    with _lock(folder := run_folder(config)):
        check_folder(config, command)
        before, now = read_json(record := folder / "data.json", _Data), data and _Data.of(data)
        if data and before and before != (_Data.of(data, 1) if before.version == 1 else now):
            other = "other data, or another tokenizer or chat template"
            cure = f"restore that, choose another name=..., or delete {record} to go on with this"
            raise InputError(f"{folder} was started with {other}; {cure}")
        (folder / "summary.json").unlink(missing_ok=True)  # The run is being extended.
        write_json(folder / "run.json", _Manifest(command=command, settings=flatten(config)))
        write_whole(folder / "config.yaml", as_recipe(config))
        if now is not None:
            write_json(record, now)
        yield folder


def _lock(folder: Path) -> Any:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a command that is still running") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def make_way_for_fork(config: Config) -> Path | None:
    """Move aside a folder from before the bucket's fork, so that the site starts there anew."""
    folder, url, stored = run_folder(config), config.site.bucket, started_with(config)
    has_moved, manifest = stored.get("site.bucket") != url, None
    # At a new path the store must answer, and the key must fit. All else is reported later.
    with suppress(InputError, FormatError, *[StoreError, MismatchError] * (not has_moved)):
        manifest = History(url, read_key(config) or NO_KEY).manifest if stored and url else None
    if manifest is None or manifest.fork is None:
        return None
    ids = "".join(path.read_text() for path in folder.glob("islands/*/identity.json"))
    if manifest.run.hex() in ids or not (ids or has_moved):
        return None
    aside = run_folder(replace(config, name=f"{config.name}.before-{manifest.run.hex()}"))
    with _lock(folder):
        aside.parent.mkdir(exist_ok=True)
        return folder.rename(aside)


def check_room(arms: Sequence[Config], model: ModelSize) -> None:
    """Refuse a run that cannot fit, or that could not be saved if it were stopped."""
    config, folder = arms[-1], run_folder(arms[-1])
    # What a stopped run has already written is subtracted, as that room will be used again.
    models = len(arms) * _FP32 * model.weights - _size(folder, "**/model/*")
    held = _size(folder, "**/checkpoints/[0-9]*/*")
    # A checkpoint has each weight, its two moments, shared copy and residual, and any momentum.
    copies = 5 + any((arm.outer_settings() or {}).get("momentum") for arm in arms)
    each = len(config.local_islands) * copies * _FP32 * model.trained
    # A checkpoint is deleted only once the next is whole.
    count = 2 if held or config.rounds > config.checkpoint_every else 1
    needs = [(folder, models, "the trained model"), (folder, count * each - held, "checkpoints")]
    if config.publish is not None or config.rl.reward is not None:
        snapshot, store = _BF16 * model.weights, config.publish or str(folder / "store")
        needs.append((Path(tempfile.gettempdir()), snapshot, "staging a snapshot ($TMPDIR)"))
        if "://" not in store:
            path = Path(store).expanduser()
            needs.append((path, snapshot - _size(path, "**/*"), "a published snapshot"))
    disks = defaultdict[int, dict[str, int]](dict)
    for path, size, purpose in (need for need in needs if need[1] > 0):
        existing = next(each for each in (path, *path.absolute().parents) if each.exists())
        (disk := disks[existing.stat().st_dev])[f"{decimal(size)} in {path} for {purpose}"] = size
        total, _, free = shutil.disk_usage(existing)
        if total and sum(disk.values()) > free:  # Some network file systems report no size.
            has = f"the disk has {decimal(free)} free, and the run needs at least {', '.join(disk)}"
            raise InputError(f"too little room: {has}; free some space, or use another disk")


def _size(folder: Path, pattern: str) -> int:
    size = 0
    for path in folder.glob(pattern):
        with suppress(OSError):  # Another site may be pruning the store.
            size += path.stat().st_size if path.is_file() else 0
    return size
