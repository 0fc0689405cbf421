"""Packs examples into sequences, and divides them among the islands.

A batch is a pure function of the seed, the step, the island and which others have the same data.
No loader has state to save, two runs see the same tokens in the same order, and an island that
skips ahead stays in its own share.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import DataConfig
from diloco_sparse.training.inputs.formats import Example, python_reference, read_examples

IGNORED = -100
"""The label that Hugging Face models leave out of the loss."""

Sequences = NDArray[np.int32]
"""Shape (sequences, 2, seq_len): the tokens of each, then its labels."""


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

    @classmethod
    def of(cls, train: bytes | memoryview, held_out: bytes | memoryview) -> "Checksums":
        return cls(*(hashlib.sha256(part).hexdigest()[:16] for part in (train, held_out)))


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
    train: Sequences
    held_out: Sequences
    batch_size: int
    seed: int

    def batch(self, island: int, islands: int, step: int, vacant: tuple[int, ...] = ()) -> Batch:
        share = DataShare(island, islands, vacant)
        indices = batch_indices(len(self.train), share, step, self.batch_size, self.seed)
        return Batch.of(self.train[indices])

    def checksums(self) -> Checksums:
        parts = np.ascontiguousarray(self.train), np.ascontiguousarray(self.held_out)
        return Checksums.of(*(part.data for part in parts))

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


def load_corpus(
    config: DataConfig, tokenizer: PreTrainedTokenizerBase, *, islands: int = 1, seed: int = 0
) -> Corpus:
    """Reads and tokenizes the data. The held-out part does not depend on the seed."""
    train = _read(config.train, config, tokenizer)
    count = config.held_out_sequences
    if config.held_out is None:
        train, held_out = train[count:], train[:count]
    else:
        held_out = _read(config.held_out, config, tokenizer)[:count]
    if len(train) < islands:
        raise InputError(
            f"{config.train or 'the default text'}: too short; after the held-out part it has "
            f"{len(train)} sequences of {config.seq_len} tokens for {islands} islands. "
            "Add text, or lower data.seq_len or data.held_out_sequences"
        )
    return Corpus(train, held_out, config.batch_size, seed)


def _read(path: str | None, config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Sequences:
    """A file's sequences, shuffled so that the first few are a fair sample of it."""
    if path is None:
        examples = [python_reference()]
    else:
        examples = read_examples(Path(path).expanduser(), tokenizer)
    # Rows are shuffled before packing, so that a held-out row is held out whole.
    examples = [examples[index] for index in shuffled(len(examples))]
    stream = np.concatenate([_tokenize(e, tokenizer, config.mask_prompts) for e in examples], 1)
    length = stream.shape[1] // config.seq_len * config.seq_len
    sequences = stream[:, :length].reshape(2, -1, config.seq_len).swapaxes(0, 1)
    sequences = sequences[(sequences[:, 1, 1:] != IGNORED).any(axis=1)]
    if not len(sequences):
        raise InputError(
            f"{path or 'the default text'}: too short; its {stream.shape[1]} tokens fill no "
            f"sequence of data.seq_len={config.seq_len} that has something to predict"
        )
    order = shuffled(len(sequences)) if len(examples) == 1 else slice(None)
    return np.asarray(sequences[order], dtype=np.int32)


def _tokenize(
    example: Example, tokenizer: PreTrainedTokenizerBase, mask_prompt: bool
) -> NDArray[np.int32]:
    """An example's tokens and their labels, with shape (2, tokens)."""

    def encode(text: str) -> list[int]:
        # A tokenizer needs far more memory than its input, so a long text goes in blocks of lines.
        blocks = re.findall(r"(?s).{1,65536}(?:\n|\Z)|.{1,65536}", text)
        options = {"add_special_tokens": False, "verbose": False}
        return [token for block in blocks for token in tokenizer(block, **options).input_ids]

    tokens = encode(example.text)
    hidden = 0
    if mask_prompt:
        # The completion starts at the first token that differs from the prompt's own tokens.
        prompt = encode(example.text[: example.prompt_length])
        while hidden < min(len(prompt), len(tokens)) and prompt[hidden] == tokens[hidden]:
            hidden += 1
    if not example.templated:
        eos = tokenizer.eos_token_id
        start = first_tokens(tokenizer)
        tokens = start + tokens + ([] if eos is None else [eos])
        hidden += len(start)
    return np.array([tokens, [IGNORED] * hidden + tokens[hidden:]], dtype=np.int32)


def first_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if the tokenizer puts one before any text."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]


@lru_cache(maxsize=4)
def shuffled(count: int, *seeds: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so sites with different NumPy versions cut the same shards.
    return np.random.RandomState([0, *seeds]).permutation(count)
