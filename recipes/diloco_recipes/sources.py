"""Finds the data that a setting names, and reads its rows, a few at a time.

`datasets` opens, decompresses and decodes the files. JSON and CSV come from it as lines, because
its own parsers guess a type for each column: `007` would be a number, and `2024-01-02` a time.
"""

import csv
import glob
import importlib
import itertools
import json
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import cached_assets_path

from diloco_recipes.config import SHIPPED
from diloco_recipes.errors import InputError, blaming
from diloco_recipes.schema import Config, DataConfig

FORMATS = ".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_SUFFIXES = re.compile(r"(\.\w+)(\.(gz|bz2|xz|zst|zip))?$")
_MAX_DEPTH = 100  # Templates and pickle recurse into a row, with a limited stack.
_BATCH = 64  # Rows in memory at once. Each may be a whole book.
_SEPARATORS, _TITLE_LINES = "\0,;\t|", 20
IsHeader = Callable[[list[str]], bool]
Row = tuple[str, dict[str, Any]]
"""A row's file and number, for messages, and its values."""


class Source(NamedTuple):
    label: str
    parts: list[Any]
    """Files, or datasets or functions that give one, in the order in which they are read."""

    @property
    def files(self) -> list[Path]:
        return [part for part in self.parts if isinstance(part, Path)]


def find_source(config: DataConfig, *, held_out: bool = False) -> Source | None:
    """Resolve a setting, which downloads a dataset from the Hub unless that is streamed."""
    key, given, split = "data.train", config.train, config.split
    if held_out:
        key, split = "data.held_out", config.held_out_split
        given = config.held_out or (config.train if split else None)
    names, parts = [given] if isinstance(given, str) else given or [], []
    for name in names:
        with blaming(f"{key}={name}"):
            parts += _parts(name, config, split)
    same_split = given == config.train and (split or "train") == (config.split or "train")
    if held_out and same_split and not all(Path(name).expanduser().is_file() for name in names):
        raise InputError(f"{key}={given}: that is the training data; add data.held_out_split")
    return Source(", ".join(names), parts) if names else None


def find_data(config: Config) -> list[Source]:
    """The run's sources. Prompts that come from a function have none."""
    settings = {False: config.data.train, True: config.data.held_out}
    named = [k for k, v in settings.items() if not (config.rl.reward and names_a_function(v))]
    return list(filter(None, (find_source(config.data, held_out=each) for each in named)))


def _parts(name: str, config: DataConfig, split: str | None) -> list[Any]:
    import datasets

    path = Path(name).expanduser()
    is_pattern = not path.exists() and set("*?[") & set(name)
    if split and (path.is_file() or is_pattern or (path / "state.json").exists()):
        raise InputError(f"it has no splits, and so none named {split}")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(str(path))
        return [_choose(saved, split) if isinstance(saved, dict) else saved]
    if path.exists() or is_pattern:
        found = glob.glob(str(path), recursive=True) if is_pattern else [path]  # noqa: PTH207
        paths = map(Path, _files_of_split(path, split) if path.is_dir() else found)
        if not (files := sorted({each for each in paths if format_of(each) and each.is_file()})):
            raise InputError(f"found no file that ends in one of {' '.join(FORMATS)}")
        return files
    if format_of(path) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError("no such file")
    with blaming("no such file or folder, and the Hub's dataset cannot be read"):
        options = {"split": split or "train", "streaming": config.streaming}
        dataset = datasets.load_dataset(name, config.config, **options)
    # A stream's files are parts, so that an island fetches only its own. Each call of `shard` goes
    # through all the files, so it is made only when its file is read.
    count = dataset.num_shards if config.streaming else 1
    return [dataset] if count == 1 else [partial(dataset.shard, count, n) for n in range(count)]


def _files_of_split(folder: Path, split: str | None) -> Any:
    """The Hub's rules name the splits. `load_dataset` would skip all but the commonest format."""
    from datasets.data_files import DataFilesList, get_data_patterns

    def data_in(patterns: list[str]) -> set[Path]:
        files = map(Path, DataFilesList.from_patterns(patterns, base))
        return {f for f in files if format_of(f) and f.stem.upper() not in ("README", "LICENSE")}

    base = glob.escape(str(folder.absolute()))
    splits = {str(name): data_in(patterns) for name, patterns in get_data_patterns(base).items()}
    if not split and (left_out := data_in(["**"]).difference(*splits.values())):
        stray = f"{min(left_out).name} is in none of its splits ({', '.join(splits)})"
        raise InputError(f"{stray}; give a glob, or name the split")
    return _choose(splits, split)


def _choose(splits: dict[str, Any], split: str | None) -> Any:
    if (split := split or (next(iter(splits)) if len(splits) == 1 else "train")) not in splits:
        raise InputError(f"it has no split {split}, only {', '.join(splits)}")
    return splits[split]


def names_a_function(name: object) -> bool:
    return isinstance(name, str) and ":" in name and name.rpartition(":")[2].isidentifier()


def load_function(key: str, source: str) -> Any:
    """Import a function. A file may import its neighbours, and a module may be in `.`."""
    where, _, name = source.rpartition(":")
    places = [folder / Path(where).expanduser() for folder in (Path(), *SHIPPED)]
    path = next(filter(Path.is_file, places), places[0]) if where.endswith(".py") else None
    with blaming(f"{key}={source}"):
        if not names_a_function(source):
            raise InputError("expected file.py:function or module:function")
        if (folder := str((path.parent if path else Path()).resolve())) not in sys.path:
            sys.path.append(folder)
        found = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
        if not callable(found.get(name)):
            raise InputError(f"{where} has no function {name}")
    return found[name]


def format_of(part: Any) -> str | None:
    """A file's suffix before that of any compression, if it is one of `FORMATS`."""
    found = isinstance(part, Path) and _SUFFIXES.search(part.name.lower())
    return found[1] if found and found[1] in FORMATS else None


def read_rows(part: Any, is_header: IsHeader) -> Iterator[Row]:
    """The rows of a part of a `Source`. `is_header` tells a CSV file's header from its title."""
    if (kind := format_of(part)) in (".csv", ".tsv"):
        rows = _table_rows(part, is_header)
    elif kind in (".jsonl", ".ndjson"):
        rows = json_rows(part, read_lines(part))
    else:
        rows = _document_rows(part) if kind == ".json" else _dataset_rows(part)
    return ((place, row) for place, row in rows if any(cell is not None for cell in row.values()))


def read_lines(path: Path) -> Iterator[str]:
    """A text file's lines, with `\\n` for every line ending, and no byte-order marks."""
    from datasets.io.text import TextDatasetReader

    with blaming(f"{path} cannot be read"):
        text = _stream(TextDatasetReader, path, encoding="utf-8-sig", keep_linebreaks=True)
        batches = text.with_format("arrow").iter(_BATCH * (8 if format_of(path) == ".txt" else 1))
        try:
            for line in (line for batch in batches for line in batch["text"].to_pylist()):
                if "\0" in line:
                    raise InputError("it holds NUL bytes; save the file as UTF-8 text")
                yield line.removeprefix("\ufeff")  # Files joined with `cat` have several marks.
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 30, 0) : error.end + 10]
            raise InputError(f"not UTF-8 text near {near!r}; save the file as UTF-8") from None


def json_rows(label: object, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _row(place := f"{label}, line {number}", _parse(place, line))


def _document_rows(path: Path) -> Iterator[Row]:
    if isinstance(document := _parse(path, "".join(read_lines(path))), dict):
        document = document.get("data", document.get("rows", [document]))
    for number, values in enumerate(document if isinstance(document, list) else [document], 1):
        yield _row(f"{path}, row {number}", values)


def _parse(place: object, text: str) -> Any:
    with blaming(f"{place}: not JSON (.json holds one array of rows, and .jsonl a row a line)"):
        return json.loads(text, strict=False)


def _row(place: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise InputError(f"{place}: each row must be one object, in curly brackets")
    level: list[Any] = [values]
    for _ in range(_MAX_DEPTH):
        inner = (v for item in level for v in (item.values() if type(item) is dict else item))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return place, values
    raise InputError(f"{place}: the row is nested more than {_MAX_DEPTH} levels deep")


def _table_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    """The rows of a CSV file, as text. An empty cell has no value."""
    csv.field_size_limit(2**30)
    head = list(itertools.islice(lines := read_lines(path), _TITLE_LINES))
    title, separator = _find_header(path, head, is_header)
    body, spaced = itertools.chain(head[title:], lines), f"{separator} " in head[title]
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = title + 1
    try:
        names = _names(next(reader))
        if twice := {name for name in names if name and names.count(name) > 1}:
            raise csv.Error(f"two columns are named {min(twice)}")
        line = title + reader.line_num + 1
        for cells in reader:
            if any(cells[len(names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
            if len(names) > 1 and _names(cells) == names:
                raise csv.Error("it repeats the header")
            tabs = [part.count("\t") for part in "\t".join(cells).split("\n")]
            if separator == "\t" and len(tabs) > 1 and set(tabs) == {len(names) - 1} != {0}:
                raise csv.Error("a quote here joins several rows")
            values = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
            yield f"{path}, line {line}", values if any(map(str.strip, cells)) else {}
            line = title + reader.line_num + 1
    except csv.Error as error:
        rule = "a table has one header, and quotes around each cell with a separator or a quote"
        raise InputError(f"{path}, line {line}: {error}; {rule}") from None


def _find_header(path: Path, head: list[str], is_header: IsHeader) -> tuple[int, str]:
    """How many lines precede the first record that has known columns, and its separator."""
    for title in (n for n in range(len(head)) if "".join(head[:n]).count('"') % 2 == 0):
        # Lines above that are as wide as this one are rows, under a header that is unknown.
        tables = (csv.reader(head[: title + 1], delimiter=each) for each in _SEPARATORS)
        widths = ([len(_names(cells)) for cells in table][-3:] for table in tables)
        is_row = any(last == [max(*last, 2)] * 3 for last in widths)
        # A table of one column has no separator, unless a spreadsheet padded its title with one.
        for separator in sorted(_SEPARATORS, key=lambda s: f"{s}\n" not in "".join(head[:title])):
            names = _names(next(csv.reader(head[title:], delimiter=separator)))
            is_title = len(names) == 1 and _is_table(head[title + 1 :], is_header)
            if is_header(names) and not (is_title or is_row):
                return title, separator
    first = next((line.strip() for line in head if line.strip()), "")
    problem = f"found no header with known columns, and it begins with {first[:80]!r}"
    raise InputError(f"{path}: {problem}; name the columns, as in data.columns='{{text: body}}'")


def _is_table(lines: list[str], is_header: IsHeader) -> bool:
    """Whether the lines are a known header and rows as wide, so that a name above is a title."""
    tables = ([*filter(any, csv.reader(lines, delimiter=each))] for each in _SEPARATORS)
    even = (rows for rows in tables if len({*map(len, rows[:-1])}) == 1)  # The last may be cut.
    return any(len(rows[0]) == len(rows[1]) > 1 and is_header(_names(rows[0])) for rows in even)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().strip('"') for cell in cells]
    return names[: max((number for number, name in enumerate(names, 1) if name), default=0)]


def _dataset_rows(part: Any) -> Iterator[Row]:
    from datasets.io.parquet import ParquetDatasetReader

    label = part if isinstance(part, Path) else "the dataset"
    with blaming(f"{label} cannot be read"):
        if isinstance(part, Path):
            part = _stream(ParquetDatasetReader, part, batch_size=_BATCH)
        for number, values in enumerate(part() if callable(part) else part, 1):
            yield f"{label}, row {number}", {key: _no_nulls(cell) for key, cell in values.items()}


def _no_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _no_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_no_nulls, value)) if isinstance(value, list) else value


def _stream(reader: Any, path: Path, **options: Any) -> Any:
    from datasets.data_files import DataFilesList

    files = DataFilesList([str(path.absolute())], [()])  # A plain string would be a pattern.
    cache = cached_assets_path("diloco_sparse")
    return reader(files, cache_dir=str(cache), streaming=True, **options).read()
