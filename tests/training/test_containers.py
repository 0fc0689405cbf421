"""The same rows in every container, cached or streamed."""

import csv
import gzip
import io
import json
import lzma
import pickle
from pathlib import Path

import datasets
import numpy as np
import pytest
import zstandard

from diloco_recipes.config import load_config
from diloco_recipes.corpus import Cursor, load_corpus
from diloco_recipes.errors import InputError

ODD = ["007", "NA", "2024-01-02", 'a "quote", a; b\tand\n\na break', "café 東京"]
TURNS = [
    [{"role": "user", "content": text, "name": "x"}, {"role": "assistant", "content": "b"}]
    for text in ODD
]
KINDS = {
    "pairs": [{"prompt": text, "completion": other} for text in ["", *ODD] for other in ODD],
    "chats": [{"messages": turns} for turns in TURNS * 4],
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, **dialect):
    text = io.StringIO()
    cells = ([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)
    csv.writer(text, **dialect).writerows([list(rows[0]), *cells])
    return text.getvalue()


def parquet(rows):
    datasets.Dataset.from_list(rows).to_parquet(file := io.BytesIO())
    return file.getvalue()


FILES = {
    "d.json": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "wrapped.json": lambda rows: json.dumps({"data": rows}).encode(),
    "d.jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "d.jsonl.zst": lambda rows: zstandard.compress(lines(rows)),
    "d.parquet": parquet,
    "d.csv": lambda rows: table(rows).encode(),
    "d.csv.xz": lambda rows: lzma.compress(table(rows).encode("utf-8-sig")),
    "excel.csv": lambda rows: f"Export;\r\n;\r\n{table(rows, delimiter=';')};\r\n".encode(
        "utf-8-sig"
    ),
    "d.tsv": lambda rows: table(rows, delimiter="\t").encode(),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


@pytest.fixture
def load(tokenizer):
    def corpus(train, *settings):
        sizes = ["data.seq_len=8", "data.held_out_sequences=1", "data.mask_prompts=true"]
        return load_corpus(load_config([f"data.train={train}", *sizes, *settings]).data, tokenizer)

    return corpus


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_same_tokens(load, name, kind):
    write("clean.jsonl", lines(KINDS[kind]))
    write(name, FILES[name](KINDS[kind]))
    assert load(name).checksums() == load("clean.jsonl").checksums()


def test_globs_lists_folders_and_saved_datasets_do_too(load):
    rows, others = KINDS["pairs"], KINDS["pairs"][::-1]
    write("clean.jsonl", lines(rows))
    write("others.jsonl", lines(others))
    write("data/train-0.parquet", parquet(rows[:7]))
    write("data/train-1.jsonl", lines(rows[7:]))
    write("data/test.jsonl", lines(others))
    write("data/README.txt", b"Not data.")
    splits = {"train": rows, "test": others}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk("saved")
    expected = load("clean.jsonl", "data.held_out=others.jsonl").checksums()
    for train in ("data/train-*", "[data/train-0.parquet, data/train-1.jsonl]", "saved/train"):
        assert load(train, "data.held_out=others.jsonl").checksums() == expected
    for train in ("data", "saved"):
        assert load(train, "data.held_out_split=test").checksums() == expected
        with pytest.raises(InputError, match="no split dev, only train, test"):
            load(train, "data.split=dev")
    write("data/notes.txt", b"In no split.")
    for settings, cause in (
        (["nothing/*.csv"], "found no file that ends in"),
        (["data"], "notes.txt is in none"),
        (["clean.jsonl", "data.held_out_split=test"], "it has no splits"),
        (["saved", "data.held_out=saved"], "that is the training data"),
    ):
        with pytest.raises(InputError, match=cause):
            load(*settings)


def test_a_name_goes_to_the_hub_with_its_config_and_split(load, monkeypatch):
    """A folder with a dataset card stands in for the Hub's repository."""
    write("clean.jsonl", lines(KINDS["chats"]))
    write("repository/b.parquet", parquet(KINDS["chats"]))
    card = (
        "---\nconfigs:\n- config_name: b\n  data_files:\n  - {split: sft, path: b.parquet}\n---\n"
    )
    write("repository/README.md", card.encode())
    real, repositories = datasets.load_dataset, {"some/name": "repository"}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda n, *a, **k: real(repositories[n], *a, cache_dir="c", **k)
    )
    chosen = "data.config=b", "data.split=sft"
    for more in ([], ["data.streaming=true"]):
        assert (
            load("some/name", *chosen, *more).checksums() == load("clean.jsonl", *more).checksums()
        )
    with pytest.raises(
        InputError, match="the Hub's dataset cannot be read: BuilderConfig 'a' not found"
    ):
        load("some/name", "data.config=a")


def test_a_stream_from_the_hub_opens_a_file_only_to_read_it(load, monkeypatch):
    write("clean.jsonl", lines(KINDS["pairs"]))
    dataset = datasets.Dataset.from_list(KINDS["pairs"]).to_iterable_dataset(num_shards=30)
    opened, shard = [], type(dataset).shard
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    monkeypatch.setattr(type(dataset), "shard", lambda *a: opened.append(a[2]) or shard(*a))
    held_out = load("some/name", "data.streaming=true").held_out
    assert np.array_equal(held_out, load("clean.jsonl", "data.streaming=true").held_out)
    assert opened == [0, 1, 2]


def test_a_second_start_reads_the_cache_until_the_file_changes(load):
    write("d.jsonl", lines(KINDS["pairs"]))
    first = load("d.jsonl")
    written = first.train.path.stat().st_mtime_ns
    assert load("d.jsonl").train == first.train and first.train.path.stat().st_mtime_ns == written
    assert len(pickle.dumps(first)) < 1000  # A rank is sent the file's path, and maps it.
    write("d.jsonl", lines(KINDS["pairs"][::-1]))
    assert load("d.jsonl").checksums() != first.checksums()


@pytest.mark.parametrize("files", [1, 9])
def test_a_streams_shards_are_disjoint_and_its_place_survives(load, tokenizer, monkeypatch, files):
    monkeypatch.setattr("diloco_recipes.corpus.CHARACTERS_AT_ONCE", 50)
    texts = [f"@{number:05}@" for number in range(10_000, 10_090)]  # Each fills one sequence.
    for index in range(files):
        write(f"{index}.jsonl", lines({"text": text} for text in texts[index::files]))
    corpus = load("*.jsonl", "data.streaming=true")

    def read(cursor, count, number):
        sequences = cursor.take(count, number, 2)
        return [tokenizer.decode(row[0, :-1]) for row in sequences]

    def first_pass(number):
        cursor, seen = Cursor(corpus.train, 0), []
        while (text := read(cursor, 1, number)) and cursor.state_dict()["epoch"] == 0:
            seen += text
        return seen

    east, west = map(first_pass, range(2))
    assert sorted([tokenizer.decode(corpus.held_out[0, 0, :-1]), *east, *west]) == texts
    assert east != sorted(east)

    unbroken, resumed = Cursor(corpus.train, 0), Cursor(pickle.loads(pickle.dumps(corpus.train)), 0)
    read(unbroken, 19, 0)
    resumed.load_state_dict(unbroken.state_dict())
    assert read(resumed, 60, 0) == read(unbroken, 60, 0)
    other_seed = Cursor(corpus.train, seed=1).take(9, 0, 2)
    assert not np.array_equal(other_seed, Cursor(corpus.train, 0).take(9, 0, 2))


def test_a_stream_that_is_too_short_for_its_ranks_says_so(load):
    write("d.jsonl", lines([{"text": "@00000@"}] * 2))
    with pytest.raises(InputError, match="too short to stream to 2 ranks"):
        Cursor(load("d.jsonl", "data.streaming=true").train, 0).take(1, 0, 2)
