"""A tokenized corpus on disk: shuffled, cut into sequences, cached, and mapped when it is used."""

import hashlib
import json
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from diloco_sparse.atomic import replacing
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import DataConfig
from diloco_sparse.training.inputs.cache import cache_folder
from diloco_sparse.training.inputs.formats import Example, python_reference, read_examples
from diloco_sparse.training.inputs.sources import Source
from diloco_sparse.training.inputs.tokens import (
    Sequences,
    Tokens,
    cut,
    in_groups,
    tokenize,
    with_labels,
)

_VERSION = 1
"""It is part of each file's name. Raise it when the same data would give other tokens."""
_AT_ONCE, _TOKEN_BYTES = 2**22, 4


@dataclass(frozen=True)
class Packed:
    """The sequences of a file of int32 tokens, from `skipped` on. It is indexed like an array."""

    path: Path
    length: int
    skipped: int = 0

    def __len__(self) -> int:
        return max(self.path.stat().st_size // (_TOKEN_BYTES * self.length) - self.skipped, 0)

    def __getitem__(self, index: Any) -> Sequences:
        # The mapping is not kept, so the pages that a long run has read do not stay in its memory.
        rows = np.memmap(self.path, np.int32, "r").reshape(-1, self.length)
        return with_labels(np.asarray(rows[self.skipped :][index]))

    def checksum(self) -> str:
        """The SHA-256 of the sequences as one array. It is kept beside them."""
        kept = self.path.with_suffix(f".{self.skipped}.sha256")
        if not kept.exists():
            digest, step = hashlib.sha256(), max(_AT_ONCE // self.length, 1)
            for start in range(0, len(self), step):
                digest.update(self[start : start + step].tobytes())
            with replacing(kept, sole_writer=False) as partial:
                partial.write_text(digest.hexdigest())
        return kept.read_text()


def pack(source: Source | None, config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Packed:
    """A source's sequences, shuffled so that the first few are a fair sample of it."""
    data = source.fingerprint() if source else python_reference().text
    settings = _VERSION, config.seq_len, config.mask_prompts, config.columns
    key = xxhash.xxh3_128_hexdigest(json.dumps([data, settings, _describe(tokenizer)]).encode())
    path = cache_folder() / f"{key}.tokens"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # Sites on one machine may start together.
            if not path.exists():
                with replacing(path) as partial, partial.open("wb") as file:
                    _write(source, config, tokenizer, file)
    except OSError as error:
        raise InputError(
            f"cannot keep the tokenized data in {path.parent}: {error.strerror}. "
            "Set HF_ASSETS_CACHE to another folder, or use data.streaming=true"
        ) from None
    return Packed(path, config.seq_len)


@lru_cache(maxsize=4)
def shuffled(count: int, *seeds: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so sites with different NumPy versions cut the same shards.
    return np.random.RandomState([0, *seeds]).permutation(count)


def _describe(tokenizer: Any) -> list[object]:
    """All that decides a tokenizer's output."""
    tokenizer("")  # The first call sets the backend's padding and truncation.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return [type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map]


def _write(
    source: Source | None, config: DataConfig, tokenizer: PreTrainedTokenizerBase, out: IO[bytes]
) -> None:
    label, length = source.label if source else "the default text", config.seq_len
    examples: Iterable[Example] = [python_reference()]
    if source is not None:
        parts = source.parts
        examples = (e for part in parts for e in read_examples(part, tokenizer, config.columns))
    with tempfile.TemporaryFile(dir=cache_folder()) as spool:
        ends = _spool(examples, source, config, tokenizer, spool)
        if len(ends) == 1:
            raise InputError(f"{label}: holds no text")
        if len(ends) == 2:  # One long text is shuffled by sequence.
            ends = np.arange(0, ends[-1] + 1, length)
            ends = ends[_leading_hidden(spool, ends) :]
        # Rows are shuffled before packing, so that a held-out row is held out whole.
        left: Tokens = np.empty(0, np.int32)
        for tokens in _in_random_order(spool, ends):
            rows, left = cut(np.concatenate([left, tokens]), length)
            out.write(rows.data)
        if not out.tell():
            raise InputError(
                f"{label}: too short; its {spool.tell() // _TOKEN_BYTES} tokens fill no sequence "
                f"of data.seq_len={length} that has something to predict"
            )


def _spool(
    examples: Iterable[Example],
    source: Source | None,
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    spool: IO[bytes],
) -> NDArray[np.int64]:
    """Write the tokens in the source's order. Returns 0, and where each example ends."""
    ends, count = array("q", [0]), 0
    plain = source and all(f.suffix in (".txt", ".jsonl", ".csv") for f in source.files)
    size = sum(file.stat().st_size for file in source.files) if source and plain else 0
    with tqdm(desc="tokenize", total=size or None, unit="B", unit_scale=True, delay=3) as progress:
        for group in in_groups(examples):
            tokenized = tokenize(group, tokenizer, config.mask_prompts)
            for example, tokens in zip(group, tokenized, strict=True):
                count += spool.write(tokens.data) // _TOKEN_BYTES
                ends.extend([count] * example.last)
            progress.update(sum(len(example.text) for example in group))
    spool.flush()
    return np.asarray(ends)


def _leading_hidden(spool: IO[bytes], ends: NDArray[np.int64]) -> int:
    """How many of a text's first sequences lie wholly in its prompt."""
    count = 0
    while count + 1 < len(ends) and _read(spool, ends[count + 1] - 1, ends[count + 1])[0] < 0:
        count += 1
    return count


def _in_random_order(spool: IO[bytes], ends: NDArray[np.int64]) -> Iterator[Tokens]:
    """The spool's pieces, shuffled, and joined into arrays of a bounded size."""
    pieces, size = [], 0
    for index in tqdm(shuffled(len(ends) - 1), "shuffle", unit_scale=True, delay=3):
        end = int(ends[index + 1])
        for start in range(ends[index], end, _AT_ONCE):
            pieces.append(_read(spool, start, min(start + _AT_ONCE, end)))
            if (size := size + len(pieces[-1])) >= _AT_ONCE:
                yield np.concatenate(pieces)
                pieces, size = [], 0
    if pieces:
        yield np.concatenate(pieces)


def _read(spool: IO[bytes], start: int, end: int) -> Tokens:
    data = os.pread(spool.fileno(), _TOKEN_BYTES * (end - start), _TOKEN_BYTES * start)
    return np.frombuffer(data, np.int32)
