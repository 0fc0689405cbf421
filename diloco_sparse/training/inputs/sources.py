"""Finds the data that a setting names: files, a saved dataset, or a dataset on the Hub."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.config.schema import Config, DataConfig
from diloco_sparse.training.inputs.containers import FORMATS, format_of
from diloco_sparse.training.inputs.user_code import names_a_function

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Source:
    """The data of `data.train` or of `data.held_out`."""

    label: str
    """The setting's value, for messages."""
    parts: tuple[Any, ...]
    """Files, or objects of `datasets`, in the order in which they are read."""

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
    sources = []
    for held_out, given in enumerate((config.data.train, config.data.held_out)):
        if not (config.rl.reward and isinstance(given, str) and names_a_function(given)):
            sources.append(find_source(config.data, held_out=bool(held_out)))
    return list(filter(None, sources))


def _parts(name: str, config: DataConfig, split: str | None) -> list[Any]:
    path = Path(name).expanduser()
    is_pattern = not path.exists() and set("*?[") & set(name)
    if split and (path.is_file() or is_pattern or (path / "state.json").exists()):
        raise InputError(f"it has no splits, and so none named {split}")
    if path.is_file():
        if format_of(path) is None:
            raise InputError(f"expected a file that ends in one of {' '.join(FORMATS)}")
        return [path]
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _shards(_saved(path, split), config)
    if path.is_dir():
        return _data_files(_files_of_split(path, split), "the folder holds")
    if is_pattern:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
        return _data_files(map(Path, matches), "the pattern matches")
    if format_of(path) or not _HUB_NAME.fullmatch(name):
        raise InputError("no such file")
    return _shards(_from_the_hub(name, config, split), config)


def _data_files(paths: Iterator[Path], subject: str) -> list[Path]:
    if not (files := sorted({path for path in paths if format_of(path) and path.is_file()})):
        raise InputError(f"{subject} no file that ends in one of {' '.join(FORMATS)}")
    return files


def _files_of_split(folder: Path, split: str | None) -> Iterator[Path]:
    """A folder's files. As on the Hub, names such as `train` and `test` divide it into splits."""
    from datasets.data_files import DataFilesList, get_data_patterns

    def data_in(patterns: list[str]) -> set[Path]:
        files = map(Path, DataFilesList.from_patterns(patterns, base))
        return {f for f in files if format_of(f) and f.stem.upper() not in ("README", "LICENSE")}

    base = glob.escape(str(folder.absolute()))
    try:
        splits = {name: data_in(patterns) for name, patterns in get_data_patterns(base).items()}
    except FileNotFoundError:
        return iter(())
    if not split and (left_out := data_in(["**"]).difference(*splits.values())):
        raise InputError(
            f"its files' names give it the splits {', '.join(map(str, splits))}, and "
            f"{min(left_out).name} is in none; give a glob, or name the split"
        )
    files: set[Path] = _choose(splits, split)
    return iter(files)


def _saved(folder: Path, split: str | None) -> Any:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise InputError(f"the saved dataset cannot be read: {one_line(error)[:300]}") from None
    return _choose(saved, split) if isinstance(saved, dict) else saved


def _choose(splits: dict[str, Any], split: str | None) -> Any:
    """The named split, or by default the only one or `train`."""
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"it has no split {split}, only {', '.join(map(str, splits))}")
    return splits[split]


def _from_the_hub(name: str, config: DataConfig, split: str | None) -> Any:
    import datasets

    try:
        options = {"split": split or "train", "streaming": config.streaming}
        return datasets.load_dataset(name, config.config, **options)
    except Exception as error:
        cause = one_line(error)[:300]
        raise InputError(f"no such file or folder, and the Hub does not give it: {cause}") from None


def _shards(dataset: Any, config: DataConfig) -> list[Any]:
    """A streamed dataset's files one by one, so that an island fetches only its own."""
    count = getattr(dataset, "num_shards", 1) if config.streaming else 1
    return [dataset] if count == 1 else [dataset.shard(count, index) for index in range(count)]


def _stamp(path: Path) -> object:
    """A file's size and time, and a hash of its start, as two quick writes may have one time."""
    with path.open("rb") as file:
        start, status = xxhash.xxh3_64_hexdigest(file.read(2**20)), os.fstat(file.fileno())
    return format_of(path), status.st_size, status.st_mtime_ns, start
