"""A run's sequences, and how they are divided among the islands.

Unless the corpus is streamed, a batch is a pure function of the seed, the step, the island and
which others have the same data. No loader has state to save, two runs see the same tokens in the
same order, and an island that skips ahead stays in its own share.
"""

import hashlib
import json
import math
import os
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from diloco_recipes.errors import InputError
from diloco_recipes.rows import (
    IGNORED,
    Sequences,
    cut,
    in_groups,
    python_reference,
    read_examples,
    shuffled,
    tokenize,
    with_labels,
)
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import Source, find_source
from diloco_recipes.stream import Stream
from diloco_recipes.template import stop_tokens
from diloco_sparse.atomic import replacing

_VERSION = 2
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


def pack(source: Source | None, config: DataConfig, tokenizer: Any) -> Packed:
    """A source's sequences, shuffled so that the first few are a fair sample of it."""
    data = source.fingerprint() if source else python_reference().text
    settings = _VERSION, config.seq_len, config.mask_prompts, config.columns
    tokenizer("")  # The first call sets the backend's padding and truncation.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    chat = tokenizer.chat_template and (tokenizer.chat_template, stop_tokens(tokenizer))
    causes = data, settings, type(tokenizer).__name__, rules, chat, tokenizer.special_tokens_map
    key = xxhash.xxh3_128_hexdigest(json.dumps(causes).encode())
    try:
        path = cached_assets_path("diloco_sparse") / f"{key}.tokens"
        with FileLock(path.with_suffix(".lock")):  # Sites on one machine may start together.
            if not path.exists():
                with replacing(path) as partial, partial.open("wb") as file:
                    _write(source, config, tokenizer, file)
    except OSError as error:
        raise InputError(
            f"cannot keep the tokenized data ({error}). "
            "Set HF_ASSETS_CACHE to another folder, or use data.streaming=true"
        ) from None
    return Packed(path, config.seq_len)


@lru_cache(maxsize=4)
def _write(source: Source | None, config: DataConfig, tokenizer: Any, out: IO[bytes]) -> None:
    label, parts = (source.label, source.parts) if source else ("the default text", ())
    read = (e for part in parts for e in read_examples(part, tokenizer, config.columns))
    examples, length = read if source else [python_reference()], config.seq_len
    with tempfile.TemporaryFile(dir=Path(out.name).parent) as spool:
        ends = array("q", [0])  # Where each row's tokens end in the spool, in bytes.
        for group in tqdm(in_groups(examples), "tokenize", unit=" batches", delay=3):
            tokenized = tokenize(group, tokenizer, config.mask_prompts)
            for example, tokens in zip(group, tokenized, strict=True):
                spool.write(tokens.data)
                ends.extend([spool.tell()] * example.last)
        if not (size := spool.tell()):
            raise InputError(f"{label}: holds no text")
        if len(ends) == 2:  # One long text is shuffled by sequence.
            ends = array("q", range(0, size + 1, _TOKEN_BYTES * length))
        spool.flush()
        # Rows are shuffled before packing, so that a held-out row is held out whole.
        left = np.empty(0, np.int32)
        for row in tqdm(shuffled(len(ends) - 1), "shuffle", unit_scale=True, delay=3):
            for start in range(ends[row], end := ends[row + 1], _AT_ONCE):
                piece = os.pread(spool.fileno(), min(end - start, _AT_ONCE), start)
                rows, left = cut(np.concatenate([left, np.frombuffer(piece, np.int32)]), length)
                out.write(rows.data)
    if not out.tell():
        raise InputError(
            f"{label}: too short; its {size // _TOKEN_BYTES} tokens fill no sequence "
            f"of data.seq_len={length} that has something to predict"
        )


HELD_OUT = 8
"""How many sequences or prompts a run holds out by default."""
ENOUGH_TOKENS = 8000
"""How many held-out tokens a verdict needs. In the demo they give a gap to within 0.5%."""


class Batch(NamedTuple):
    input_ids: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def of(cls, sequences: Sequences) -> "Batch":
        return cls(*torch.from_numpy(sequences).long().transpose(0, 1).contiguous())

    @property
    def targets(self) -> int:
        """How many tokens the loss is a mean over."""
        return int((self.labels[:, 1:] != IGNORED).sum())


class Checksums(NamedTuple):
    """Checksums of the tokenized data, for sites to compare."""

    train: str
    held_out: str


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class DataShare(NamedTuple):
    """An island's share of its data, which is cut into one shard for each of the run's islands.

    Shard i holds every `islands`-th item from the i-th on, and belongs to island i. The shards of
    islands that have other data are vacant, and the islands with this data divide them equally.
    """

    island: int
    islands: int
    vacant: tuple[int, ...] = ()
    """The islands that have other data, in rising order."""

    @property
    def sharers(self) -> list[int]:
        """The islands that have this data, this one included."""
        return [island for island in range(self.islands) if island not in self.vacant]

    def shard(self, count: int) -> range:
        return range(self.island, count, self.islands)

    def extra(self, count: int) -> range:
        """This island's part of the vacant shards, as indices among those shards' items."""
        total = sum(len(range(island, count, self.islands)) for island in self.vacant)
        return range(self.sharers.index(self.island), total, len(self.sharers))

    def size(self, count: int) -> int:
        return len(self.shard(count)) + len(self.extra(count))


@dataclass(frozen=True)
class Corpus:
    train: Packed | Stream | Sequences
    held_out: Sequences
    batch_size: int
    seed: int

    def batch(self, island: int, islands: int, step: int, vacant: tuple[int, ...] = ()) -> Batch:
        assert not isinstance(self.train, Stream)
        share = DataShare(island, islands, vacant)
        indices = batch_indices(len(self.train), share, step, self.batch_size, self.seed)
        return Batch.of(self.train[indices])

    def checksums(self) -> Checksums:
        assert not isinstance(self.train, np.ndarray)
        return Checksums(self.train.checksum()[:16], checksum(self.held_out.tobytes()))

    def reseeded(self, seed: int) -> "Corpus":
        train = replace(self.train, seed=seed) if isinstance(self.train, Stream) else self.train
        return replace(self, train=train, seed=seed)

    @property
    def count(self) -> int | None:
        """How many sequences there are to train on, unless they are streamed."""
        return None if isinstance(self.train, Stream) else len(self.train)

    @property
    def held_out_size(self) -> int:
        """How many tokens the held-out loss is a mean over."""
        return Batch.of(self.held_out).targets

    def held_out_batches(self) -> Iterator[Batch]:
        # Without activations to keep, several sequences fit where one training sequence did.
        size = 2 * self.batch_size
        for start in range(0, len(self.held_out), size):
            yield Batch.of(self.held_out[start : start + size])


NO_DATA = Corpus(np.empty((0, 2, 0), np.int32), np.empty((0, 2, 0), np.int32), 1, 0)


def batch_indices(count: int, share: DataShare, step: int, size: int, seed: int) -> list[int]:
    """The indices of the `size` items, out of `count`, that an island trains on at `step`.

    Each pass covers the island's own shard and then its part of the vacant ones, both shuffled
    anew. So its first batches do not depend on which shards turn out to be vacant.
    """
    shard, extra = share.shard(count), share.extra(count)

    def item(place: int) -> int:
        epoch, at = divmod(place, len(shard) + len(extra))
        if at < len(shard):
            return int(shard[shuffled(len(shard), seed, share.island, epoch)[at]])
        order = shuffled(len(extra), seed, share.island, epoch, 1)
        row, column = divmod(extra[order[at - len(shard)]], len(share.vacant))
        return int(row * share.islands + share.vacant[column])

    return [item(place) for place in range(step * size, (step + 1) * size)]


def most_to_hold_out(count: int) -> int:
    """How much of its training data a comparison may take for its verdict."""
    return max(count // 5, HELD_OUT)


def load_corpus(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    islands: int = 1,
    seed: int = 0,
    for_verdict: bool = False,
) -> Corpus:
    """Read and tokenize the data. The held-out part does not depend on the seed."""
    source, other = find_source(config), find_source(config, held_out=True)
    enough = math.ceil(ENOUGH_TOKENS / (config.seq_len - 1))
    count = config.held_out_sequences or (enough if for_verdict else HELD_OUT)
    if config.streaming:
        assert source is not None
        held_out, end = Stream(other or source, config, tokenizer, seed).head(count)
        stream = Stream(source, config, tokenizer, seed, (0, 0) if other else end)
        return Corpus(stream, held_out, config.batch_size, seed)
    train = pack(source, config, tokenizer)
    supply = pack(other, config, tokenizer) if other else train
    if for_verdict and config.held_out_sequences is None:
        limit = len(supply) if other else most_to_hold_out(len(train))
        # Masked prompts are no part of the loss.
        while count < limit and (found := Batch.of(supply[:count]).targets) < ENOUGH_TOKENS:
            count = math.ceil(count * ENOUGH_TOKENS / found)
        count = min(count, limit)
    held_out = supply[:count]
    train = train if other else replace(train, skipped=count)
    if len(train) < islands:
        raise InputError(
            f"{source.label if source else 'the default text'}: too short; after the held-out part "
            f"it has {len(train)} sequences of {config.seq_len} tokens for {islands} islands. "
            "Add text, or lower data.seq_len or data.held_out_sequences"
        )
    return Corpus(train, held_out, config.batch_size, seed)
