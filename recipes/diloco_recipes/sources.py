"""Finds the data that a setting names: files, a saved dataset, or a dataset on the Hub."""

import glob
import importlib
import re
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from diloco_recipes.config import SHIPPED
from diloco_recipes.errors import InputError, with_type
from diloco_recipes.files import FORMATS, format_of, reading
from diloco_recipes.schema import Config, DataConfig


def names_a_function(source: str) -> bool:
    return ":" in source and source.rpartition(":")[2].isidentifier()


def load_function(key: str, source: str) -> Callable[..., Any]:
    """Import a function. A file may import its neighbours, and a module may be in `.`."""
    if not names_a_function(source):
        raise InputError(f"{key}={source}: expected file.py:function or module:function")
    where, _, name = source.rpartition(":")
    path = None
    if where.endswith(".py"):
        places = (folder / Path(where).expanduser() for folder in (Path(), *SHIPPED))
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise InputError(f"{key}={source}: no such file")
    if (folder := str((path.parent if path else Path()).resolve())) not in sys.path:
        sys.path.append(folder)
    try:
        found = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}={source}: importing it raised {with_type(error)}") from None
    if not callable(function := found.get(name)):
        raise InputError(f"{key}={source}: {where} has no function {name}")
    return function  # type: ignore[no-any-return]


_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    """The data of `data.train` or of `data.held_out`."""

    label: str
    """The setting's value, for messages."""
    parts: tuple[Any, ...]
    """Files, or datasets or functions that give one, in the order in which they are read."""

    @property
    def files(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]

    def fingerprint(self) -> list[object]:
        """Values that change whenever the rows do."""
        return [_stamp(p) if isinstance(p, Path) else p._fingerprint for p in self.parts]


def find_source(config: DataConfig, *, held_out: bool = False) -> Source | None:
    """Resolve a setting, which downloads a dataset from the Hub unless that is streamed."""
    key, given, split = "data.train", config.train, config.split
    if held_out:
        key, given, split = "data.held_out", config.held_out, config.held_out_split
        given = given or (config.train if split else None)
    if not given:
        return None
    names, parts = [given] if isinstance(given, str) else given, list[Any]()
    for name in names:
        try:
            parts += _parts(name, config, split)
        except InputError as error:
            raise InputError(f"{key}={name}: {error}") from None
    same_split = given == config.train and (split or "train") == (config.split or "train")
    if held_out and same_split and not all(Path(name).expanduser().is_file() for name in names):
        raise InputError(f"{key}={given}: that is the training data; add data.held_out_split")
    return Source(", ".join(names), tuple(parts))


def find_data(config: Config) -> list[Source]:
    """The run's sources. Prompts that come from a function have none."""
    settings = {False: config.data.train, True: config.data.held_out}
    named = [k for k, v in settings.items() if not (config.rl.reward and names_a_function(str(v)))]
    return list(filter(None, (find_source(config.data, held_out=each) for each in named)))


def _parts(name: str, config: DataConfig, split: str | None) -> list[Any]:
    import datasets

    path = Path(name).expanduser()
    is_pattern = not path.exists() and set("*?[") & set(name)
    if split and (path.is_file() or is_pattern or (path / "state.json").exists()):
        raise InputError(f"it has no splits, and so none named {split}")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        with reading("the saved dataset"):
            saved = datasets.load_from_disk(str(path))
        return [_choose(saved, split) if isinstance(saved, dict) else saved]
    if path.exists() or is_pattern:
        found = glob.glob(str(path), recursive=True) if is_pattern else [path]  # noqa: PTH207
        paths = map(Path, _files_of_split(path, split) if path.is_dir() else found)
        if not (files := sorted({each for each in paths if format_of(each) and each.is_file()})):
            raise InputError(f"found no file that ends in one of {' '.join(FORMATS)}")
        return files
    if format_of(path) or not _HUB_NAME.fullmatch(name):
        raise InputError("no such file")
    with reading("no such file or folder, and the Hub's dataset"):
        options = {"split": split or "train", "streaming": config.streaming}
        dataset = datasets.load_dataset(name, config.config, **options)
    # A stream's files are parts, so that an island fetches only its own. Each call of `shard` goes
    # through all the files, so it is made only when its file is read.
    count = dataset.num_shards if config.streaming else 1
    return [dataset] if count == 1 else [partial(dataset.shard, count, n) for n in range(count)]


def _files_of_split(folder: Path, split: str | None) -> Any:
    """A folder's files. As on the Hub, names such as `train` and `test` divide it into splits."""
    from datasets.data_files import DataFilesList, get_data_patterns

    def data_in(patterns: list[str]) -> set[Path]:
        files = map(Path, DataFilesList.from_patterns(patterns, base))
        return {f for f in files if format_of(f) and f.stem.upper() not in ("README", "LICENSE")}

    base = glob.escape(str(folder.absolute()))
    with reading("the folder"):
        splits = {name: data_in(patterns) for name, patterns in get_data_patterns(base).items()}
    if not split and (left_out := data_in(["**"]).difference(*splits.values())):
        raise InputError(
            f"its files' names give it the splits {', '.join(map(str, splits))}, and "
            f"{min(left_out).name} is in none; give a glob, or name the split"
        )
    return _choose(splits, split)


def _choose(splits: dict[str, Any], split: str | None) -> Any:
    """The named split, or by default the only one or `train`."""
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"it has no split {split}, only {', '.join(map(str, splits))}")
    return splits[split]


def _stamp(path: Path) -> object:
    """A file's size and time, and a hash of its start, as two quick writes may have one time."""
    with path.open("rb") as file:
        start, status = xxhash.xxh3_64_hexdigest(file.read(2**20)), path.stat()
    return format_of(path), status.st_size, status.st_mtime_ns, start
