"""Creates a run's folder, or reopens it for the same settings. It never overwrites a run.

A stored run goes on as it was started, whatever the defaults are today. A setting in `_INHERITED`
that the user leaves unset takes its value from the run's folder, or else from the run's bucket.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import msgspec
from filelock import FileLock, Timeout

from diloco_recipes.config import as_recipe, read_key
from diloco_recipes.corpus import Checksums, Corpus, Prompts
from diloco_recipes.errors import InputError, writing
from diloco_recipes.schema import Config, arms_of, flatten
from diloco_recipes.tokens import Stream
from diloco_sparse import DiLoCoError, MismatchError, naming
from diloco_sparse.atomic import replacing
from diloco_sparse.bucket.formats import settings_path
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.wire.primitives import digest

T = TypeVar("T")

VERSION = 2
"""In version 1, every run had SGD as its outer optimizer."""
_ABSENT = FileNotFoundError, NotADirectoryError
"""Any other error in reading a file says nothing of what it holds, and is raised."""

# The settings that a resume may change. Most of them depend on the machines and the links.
_MAY_CHANGE = (
    "name",  # It differs only if the folder has been moved.
    "output",
    "keep_checkpoint",
    "activation_checkpointing",
    "reject_outliers",
    "weight",
    "max_staleness",
    "site.",
    "wandb.",
    "device",
    "backup_device",
    "publish",
    "lora.publish",
    "compute",
    "max_wait",
    "visible.max_bytes",
    "visible.step_scale",
    "rl.workers",
    "rl.timeout",
    "rl.train_prompts",
    "rl.rollout_prompts",
    "key_file",
    "eval_every",
    "checkpoint_every",
)
_INHERITED = (
    *("outer.optimizer", "outer.lr", "outer.momentum"),
    *("weight", "data.held_out_sequences", "text_only"),
)

WEIGHTS = "setting weight"
"""The label under which islands compare `weight`, if they have left it unset.

Buckets store this label and the text under it, so neither may be reworded.
"""


class _Manifest(msgspec.Struct):
    """The contents of run.json. Only `version` is certain to exist in other releases."""

    version: int
    command: str = ""
    settings: dict[str, Any] = {}


class _Data(msgspec.Struct):
    """The contents of data.json, by which a resume knows the data that the run began with."""

    VERSION: ClassVar = 1
    version: int
    checksums: Checksums
    files: list[tuple[int, str]]
    """For each file of a stream, its size and a digest. At most a gigabyte is read in all."""

    @classmethod
    def of(cls, data: Corpus | Prompts) -> "_Data":
        files = data.train.source.files if isinstance(data.train, Stream) else []
        marks = []
        for path in files:
            with path.open("rb") as file:
                marks.append((path.stat().st_size, digest(file.read(2**30 // len(files))).hex()))
        return cls(cls.VERSION, data.checksums(), marks)


def run_folder(config: Config) -> Path:
    """The run's folder. Each site has its own, so sites can share a file system."""
    return Path(config.output, str(config.name), config.site.island or "").expanduser()


def arm_folders(config: Config, folder: Path) -> list[tuple[Config, Path]]:
    """The settings and the folder of each arm of a comparison."""
    suffix = "-seed-{}" if config.seeds else ""
    return [(arm, folder / (arm.arm + suffix.format(arm.seed))) for arm in arms_of(config)]


def started_with(config: Config) -> dict[str, Any]:
    """The settings of the run in the folder, by dotted key. Without such a run there are none."""
    manifest = _read_manifest(run_folder(config))
    return {} if manifest is None else manifest.settings


def _read_manifest(folder: Path) -> _Manifest | None:
    with suppress(*_ABSENT, ValueError, RecursionError, msgspec.ValidationError):
        manifest = msgspec.convert(json.loads((folder / "run.json").read_bytes()), _Manifest)
        if manifest.version == 1:
            manifest.version, manifest.settings["outer.optimizer"] = VERSION, "sgd"
        manifest.settings.setdefault("text_only", True)
        return manifest
    return None


def check_folder(config: Config, command: str) -> None:
    """Refuses a folder that holds anything but a run that these settings can go on with."""
    folder = run_folder(config)
    way_out = "choose another name=..., or delete the folder"
    if not folder.exists() or (folder.is_dir() and {*folder.iterdir()} <= {folder / "lock"}):
        return
    if (manifest := _read_manifest(folder)) is None:
        raise InputError(f"{folder} holds something that is not a run; {way_out}")
    if manifest.version != VERSION:
        raise InputError(f"{folder} was written by another release of diloco-sparse; {way_out}")
    extends = command == "run" and config.rounds > manifest.settings.get("rounds", config.rounds)
    if (folder / "summary.json").exists():
        kept = manifest.command == "run" and any(folder.glob("islands/*/checkpoints/[0-9]*"))
        if not extends:
            more = "raise rounds to train on, " * kept
            raise InputError(f"{folder} holds a finished run; {more}{way_out}")
        if not kept:
            raise InputError(
                f"{folder} kept no checkpoint to go on from. To train its model with new "
                f"optimizers, choose another name=..., and model={folder / 'model'}"
            )
    if manifest.command != command:
        raise InputError(f"{folder} was started by `{manifest.command}`; {way_out}")
    defaults = flatten(Config())
    for key, value in flatten(config).items():
        before = manifest.settings.get(key, defaults[key])
        if key == "rounds" and extends:
            continue
        if config.between_sites and _adds_sites(key, before, value):
            continue
        if value != before and not key.startswith(_MAY_CHANGE):
            raise InputError(
                f"{folder} was started with {key}={before}, not {value}; "
                f"resume it with that value, or {way_out}"
            )


def _adds_sites(key: str, before: Any, now: Any) -> bool:
    """Whether a setting that has an entry for each island has only gained further ones."""
    if key not in ("islands", "sync_every") or type(before) is not type(now):
        return False
    if isinstance(now, list):
        return bool(now[: len(before)] == before)
    return key == "islands" and now > before


@contextmanager
def claim_folder(
    config: Config, command: str, data: Corpus | Prompts | None = None
) -> Iterator[Path]:
    """Makes or reopens the folder, for the same data, and keeps other commands out of it."""
    folder = run_folder(config)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a command that is still running") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    with held:
        check_folder(config, command)
        record = folder / "data.json"
        before, now = read_versioned(record, _Data, _Data.VERSION), data and _Data.of(data)
        if before and now and before != now:
            raise InputError(
                f"{folder} was started with other data, or another tokenizer or chat template; "
                f"restore that, choose another name=..., or delete {record} to go on with this"
            )
        (folder / "summary.json").unlink(missing_ok=True)  # The run is being extended.
        manifest = msgspec.to_builtins(_Manifest(VERSION, command, flatten(config)))
        write_whole(folder / "run.json", json.dumps(manifest, indent=2))
        write_whole(folder / "config.yaml", as_recipe(config))
        if now is not None:
            write_whole(record, msgspec.json.encode(now).decode())
        yield folder


def write_whole(path: Path, text: str) -> None:
    with writing(path), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_versioned(path: Path, kind: type[T], version: int) -> T | None:
    """Read a JSON file that has a `version`. Returns None if it is missing or damaged."""
    try:
        saved: Any = msgspec.json.decode(path.read_bytes(), type=kind)
    except (*_ABSENT, msgspec.DecodeError):
        return None
    require_version(path, saved.version, version)
    return cast(T, saved)


def require_version(path: Path, found: int, version: int) -> None:
    if found != version:
        raise MismatchError(f"{path} has format {found}; this release reads {version}")


def as_started(config: Config) -> Config:
    """The settings under which the run goes on. Those of a new run are returned as they are."""
    return inherit(config, started_with(config) or from_bucket(bucket_settings(config)))


def inherit(config: Config, stored: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for key, value in flatten(config).items():
        if key in _INHERITED and value is None:
            section, _, name = key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, stored.get(key))
    return config


def bucket_settings(config: Config) -> dict[str, str]:
    """What the islands in the run's bucket have agreed on, by label.

    It is empty if there is no such run, or if the bucket cannot be read. Later checks report that,
    and the bucket refuses an island whose settings differ.
    """
    with suppress(DiLoCoError, InputError):
        if config.site.bucket is not None:
            objects = RunObjects(config.site.bucket, read_key(config))
            if (manifest := objects.manifest()) and manifest.settings:
                return objects.read(settings_path(manifest.settings[0]), dict[str, str]) or {}
    return {}


def from_bucket(agreed: dict[str, str]) -> dict[str, Any]:
    """The settings, by dotted key, that follow from what a bucket's islands have agreed on."""
    if not agreed:
        return {}
    stored: dict[str, Any] = {} if WEIGHTS in agreed else {"weight": "equal"}
    if not any(label.startswith(naming.SETTING) for label in agreed):  # It is from before 0.4.
        stored["text_only"] = True
    for label in ("outer optimizer's", "outer optimizer 0's"):
        if agreed.get(f"{label} class") == "SGD":
            stored["outer.optimizer"] = "sgd"
            for name in ("lr", "momentum"):
                with suppress(KeyError, ValueError):
                    stored[f"outer.{name}"] = float(agreed[f"{label} {name}"])
    return stored
