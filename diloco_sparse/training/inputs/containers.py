"""Reads the rows of a file or a dataset, a few at a time.

`datasets` opens, decompresses and decodes the files. JSON and CSV come from it as lines, because
its own parsers guess a type for each column: `007` would be a number, and `2024-01-02` a time.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.inputs.cache import cache_folder

FORMATS = ".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"
_COMPRESSIONS = ".gz", ".bz2", ".xz", ".zst", ".zip"
_MAX_DEPTH = 100
"""How deeply a row may nest. Templates and pickle recurse into it, with a limited stack."""
_TOO_DEEP = f"the row is nested more than {_MAX_DEPTH} levels deep"
_MAX_DOCUMENT = 2**30
"""The most characters of a JSON document, which unlike JSON Lines is parsed whole."""
_BATCH = 64
"""Rows in memory at once. Each may be a whole book."""
_SEPARATORS, _TITLE_LINES = ",;\t|", 20


class Row(NamedTuple):
    place: str
    """The file and the line or the row, for messages."""
    values: dict[str, Any]


def format_of(path: Path) -> str | None:
    """The file's suffix before that of any compression, if it is one of `FORMATS`."""
    suffix = (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    return suffix if suffix in FORMATS else None


def is_plain_text(part: Any) -> bool:
    return isinstance(part, Path) and format_of(part) == ".txt"


def read_rows(part: Any, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """The rows of a part of a `Source`. `is_header` tells a CSV file's header from its title."""
    if not isinstance(part, Path):
        return _dataset_rows("the dataset", lambda: part)
    if format_of(part) == ".parquet":
        from datasets.io.parquet import ParquetDatasetReader

        return _dataset_rows(part, lambda: _stream(ParquetDatasetReader, part, batch_size=_BATCH))
    if format_of(part) in (".csv", ".tsv"):
        return _table_rows(part, read_lines(part), is_header)
    return json_rows(part, read_lines(part))


def read_lines(path: Path) -> Iterator[str]:
    """A text file's lines, with `\\n` for every line ending, and no byte-order marks."""
    from datasets.io.text import TextDatasetReader

    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding not in ("utf-16", "utf-32"):  # Without a mark, nothing is guessed.
        encoding = "utf-8-sig"
    try:
        dataset = _stream(TextDatasetReader, path, encoding=encoding, keep_linebreaks=True)
        for batch in dataset.with_format("arrow").iter(
            8 * _BATCH if is_plain_text(path) else _BATCH
        ):
            for line in batch["text"].to_pylist():
                if "\0" in line:
                    raise InputError(f"{path}: holds NUL bytes; save the file as UTF-8 text")
                yield line.removeprefix("\ufeff")  # Files joined with `cat` have several marks.
    except UnicodeDecodeError:
        lenient = _stream(TextDatasetReader, path, encoding=encoding, encoding_errors="replace")
        lines = enumerate((row["text"] for row in lenient), 1)
        number = next((number for number, line in lines if "\ufffd" in line), "?")
        raise InputError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read: {one_line(error)[:300]}") from None


def json_rows(label: object, lines: Iterable[str]) -> Iterator[Row]:
    """The objects of JSON Lines, or of one JSON document that is spread over the lines."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    head = list(itertools.islice(numbered, 2))
    if head and _is_document(head[0][1], alone=len(head) == 1):
        yield from _document_rows(label, *head[0], itertools.chain(head[1:], numbered))
        return
    for number, line in itertools.chain(head, numbered):
        place = f"{label}, line {number}"
        row = _row(place, _parse(line, place, "each line must hold one whole object"))
        if not row.values or any(value is not None for value in row.values.values()):
            yield row


def _is_document(first_line: str, *, alone: bool) -> bool:
    if re.match(r'\s*\{\s*"(data|rows)"\s*:\s*\[', first_line):
        return alone or first_line.count("[") > first_line.count("]")
    return bool(re.match(r"\s*(\[|\{\s*$)", first_line))


def _document_rows(
    label: object, number: int, first: str, rest: Iterator[tuple[int, str]]
) -> Iterator[Row]:
    lines, size = [first], len(first)
    for _, line in rest:
        lines.append(line)
        if (size := size + len(line)) > _MAX_DOCUMENT:
            raise InputError(f"{label}: too large for one JSON document; save it as JSON Lines")
    hint = "a file holds one array of rows, or one row on each line"
    document = _parse("".join(lines), f"{label}, from line {number}", hint)
    if isinstance(document, dict):
        document = document.get("data", document.get("rows", [document]))
    for index, values in enumerate(document if isinstance(document, list) else [document], 1):
        yield _row(f"{label}, row {index}", values)


def _parse(text: str, place: str, hint: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise InputError(f"{place}: {_TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 10].strip()
        raise InputError(f"{place}: not JSON ({error.msg}, near {near!r}); {hint}") from None
    except ValueError as error:
        raise InputError(f"{place}: {one_line(error)}") from None


def _row(place: str, values: Any) -> Row:
    if not isinstance(values, dict):
        raise InputError(f"{place}: each row must be one object, in curly brackets")
    level: list[Any] = [values]
    for _ in range(_MAX_DEPTH):
        inner = (v for item in level for v in (item.values() if type(item) is dict else item))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return Row(place, values)
    raise InputError(f"{place}: {_TOO_DEEP}")


def _table_rows(
    path: Path, lines: Iterator[str], is_header: Callable[[list[str]], bool]
) -> Iterator[Row]:
    """The rows of a CSV file, as text. An empty cell has no value."""
    head = list(itertools.islice(lines, _TITLE_LINES))
    csv.field_size_limit(_MAX_DOCUMENT)
    skipped, separator, names = _find_header(path, head, is_header)
    body = itertools.chain(head[skipped:], lines)
    spaced = f"{separator} " in head[skipped - 1]
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", skipped + reader.line_num + 1
            if any(cells[len(names) :]):
                raise InputError(
                    f"{place}: has {len(cells)} cells, and the header has {len(names)}; "
                    f"put quotes around a cell that holds {separator!r}"
                )
            if separator == "\t" and _are_several_rows(cells):
                raise InputError(f"{place}: a quote here joins several rows; save it as quoted CSV")
            if any(map(str.strip, cells)) and _names(cells) != names:
                yield Row(place, {n: c or None for n, c in zip(names, cells, strict=False) if n})
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not CSV ({error}); check its quotes") from None


def _are_several_rows(cells: list[str]) -> bool:
    """Whether each of a record's lines is a whole row, as in a TSV file that has no quoting."""
    lines = "\t".join(cells).split("\n")
    return min(len(lines), len(cells)) > 1 and all(
        line.count("\t") == len(cells) - 1 for line in lines
    )


def _find_header(
    path: Path, head: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and the columns' names."""
    separators = "\t" if format_of(path) == ".tsv" else _SEPARATORS
    found = []
    for number, line in enumerate(head, 1):
        # A header of one column fits any separator, so the title above it may tell.
        for separator in sorted(separators, key=lambda each: each not in "".join(head[:number])):
            if is_header(names := _names(next(csv.reader([line], delimiter=separator), []))):
                found.append((number, separator, names))
    if found:  # A title may be one word that is also a column's name.
        number, separator, names = max(found, key=lambda header: len(header[2]))
        if twice := {name for name in names if name and names.count(name) > 1}:
            raise InputError(f"{path}, line {number}: two columns are named {min(twice)}")
        return number, separator, names
    first = next((line.strip() for line in head if line.strip()), "")
    raise InputError(
        f"{path}: found no header with known columns, and it begins with {first[:80]!r}; "
        "name the columns, as in data.columns='{text: body}'"
    )


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().strip('"') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _stream(reader: Any, path: Path, **options: Any) -> Any:
    from datasets.data_files import DataFilesList

    files = DataFilesList([str(path.absolute())], [()])  # A plain string would be a pattern.
    return reader(files, cache_dir=str(cache_folder()), streaming=True, **options).read()


def _dataset_rows(label: object, open_dataset: Callable[[], Any]) -> Iterator[Row]:
    try:
        batches = open_dataset().iter(_BATCH)
        rows = (
            dict(zip(b, row, strict=True)) for b in batches for row in zip(*b.values(), strict=True)
        )
        for number, values in enumerate(rows, 1):
            if any(value is not None for value in values.values()):
                yield Row(f"{label}, row {number}", {k: _no_nulls(v) for k, v in values.items()})
    except Exception as error:
        raise InputError(f"{label} cannot be read: {one_line(error)[:300]}") from None


def _no_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {key: _no_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_no_nulls, value)) if isinstance(value, list) else value
