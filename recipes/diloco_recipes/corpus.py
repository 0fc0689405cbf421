"""A run's sequences, and how they are divided among the islands.

Unless the corpus is streamed, a batch is a pure function of the seed, the step, the island and
which others have the same data. No loader has state to save, two runs see the same tokens in the
same order, and an island that skips ahead stays in its own share.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from diloco_recipes import rows as formats
from diloco_recipes.errors import InputError, with_type
from diloco_recipes.rows import is_chat, read_turns, text_in, with_context
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import (
    find_source,
    format_of,
    json_rows,
    load_function,
    names_a_function,
    read_rows,
)
from diloco_recipes.template import ChatTemplate
from diloco_recipes.tokens import IGNORED, Packed, Sequences, Stream, first_tokens, pack, shuffled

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


ENOUGH_PROMPTS = 400
"""How many held-out prompts a verdict needs. One answer is then a quarter of a percent."""
_FORMS = "messages", "prompt", "question"


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    row: dict[str, Any]
    """The row as the user wrote it, for the reward function."""


@dataclass(frozen=True)
class Prompts:
    train: list[Prompt]
    held_out: list[Prompt]
    batch_size: int
    seed: int

    def batch(
        self, island: int, islands: int, step: int, vacant: tuple[int, ...] = ()
    ) -> list[Prompt]:
        share = DataShare(island, islands, vacant)
        indices = batch_indices(len(self.train), share, step, self.batch_size, self.seed)
        return [self.train[index] for index in indices]

    def checksums(self) -> Checksums:
        texts = (json.dumps(p, sort_keys=True, default=str) for p in (self.train, self.held_out))
        return Checksums(*(checksum(text.encode()) for text in texts))

    def reseeded(self, seed: int) -> "Prompts":
        return replace(self, seed=seed)

    @property
    def count(self) -> int:
        return len(self.train)

    @property
    def held_out_size(self) -> int:
        return len(self.held_out)


def load_prompts(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    islands: int = 1,
    seed: int = 0,
    for_verdict: bool = False,
) -> Prompts:
    """Read and split the prompts. No copy of a held-out one is trained on, whatever the seed."""
    train = held_out = _read(config, template := ChatTemplate(tokenizer), held_out=False)
    enough = min(ENOUGH_PROMPTS, most_to_hold_out(len(train)))
    if config.held_out or config.held_out_split:
        held_out, enough = _read(config, template, held_out=True), ENOUGH_PROMPTS
    held_out = held_out[: config.held_out_sequences or (enough if for_verdict else HELD_OUT)]
    taken = {prompt.tokens for prompt in held_out}
    train = [prompt for prompt in train if prompt.tokens not in taken]
    if len(train) < islands:
        raise InputError(
            f"{config.train}: {len(train)} prompts are left for {islands} islands once "
            f"{len(held_out)} are held out. Add prompts, or lower data.held_out_sequences"
        )
    return Prompts(train, held_out, config.batch_size, seed)


def _read(config: DataConfig, template: ChatTemplate, *, held_out: bool) -> list[Prompt]:
    """A source's prompts, shuffled so that the first few are a fair sample of it."""
    key, given = ("data.held_out", config.held_out) if held_out else ("data.train", config.train)
    if isinstance(given, str) and names_a_function(given):
        function = load_function(key, given)
        try:  # As lines of JSON, its rows are plain data, and are checked like a file's.
            rows = list(json_rows(given, map(json.dumps, function())))
        except Exception as error:
            raise InputError(f"{key}={given}: reading its rows raised {with_type(error)}") from None
    else:
        source = find_source(config, held_out=held_out)
        assert source is not None
        if ".txt" in map(format_of, source.parts):
            raise InputError(f"{key}={given}: prompts come from rows, as in a .jsonl file")
        is_header = partial(formats.has_form, _FORMS, config.columns)
        rows = [row for part in source.parts for row in read_rows(part, is_header)]
    if not rows:
        raise InputError(f"{given or config.train}: holds no prompts")
    parse = partial(_tokenize, template, config.seq_len)
    tokens = list(formats.parse_rows(rows, config.columns, parse))
    return [Prompt(tokens[place], rows[place].values) for place in shuffled(len(rows))]


def _tokenize(template: ChatTemplate, limit: int, row: dict[str, Any]) -> tuple[int, ...]:
    if not (keys := [key for key in _FORMS if row.get(key) is not None]):
        raise ValueError(f"expected prompt, question or messages; found {', '.join(row)}")
    key, tokenizer = "prompt" if is_chat(row.get("prompt")) else keys[0], template.tokenizer
    is_plain = key != "messages" and not is_chat(row[key])
    turns = read_turns(text_in(row, key)) if is_plain else read_turns(row[key], None)
    chat = with_context(turns, row)
    if is_plain and chat == (turns, []) and (key == "prompt" or not tokenizer.chat_template):
        text, first = turns[0]["content"] + "\n" * (key == "question"), first_tokens(tokenizer)
    else:
        text, first = template.prompt(*chat), []
    if not (tokens := tokenizer(text, add_special_tokens=False, verbose=False).input_ids):
        raise ValueError("the prompt is empty")
    if len(tokens := first * (tokens[:1] != first) + tokens) > limit:
        raise ValueError(f"the prompt has {len(tokens)} tokens, more than data.seq_len={limit}")
    return tuple(tokens)
