"""A run's sequences or prompts: which are held out, and how the islands divide the rest.

Unless the corpus is streamed, a batch is a pure function of the seed, the step, the island and
which others have the same data. So no loader has state to save, and an island can skip ahead.
"""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from diloco_recipes import sources
from diloco_recipes.errors import InputError, blaming
from diloco_recipes.rows import PROMPT_FORMS, has_form, parse_rows, prompt_text
from diloco_recipes.schema import DataConfig
from diloco_recipes.template import ChatTemplate
from diloco_recipes.tokens import IGNORED, Sequences, Stream, first_tokens, pack, shuffled

HELD_OUT = 8  # Sequences or prompts that a run holds out by default.
ENOUGH_TOKENS = 8000  # A verdict needs this many held out. In the demo they give a gap to 0.5%.
ENOUGH_PROMPTS = 400  # Or this many prompts, so that one answer is a quarter of a percent.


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


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    row: dict[str, Any]  # As the user wrote it, for the reward function.


class Checksums(NamedTuple):
    train: str
    held_out: str


class DataShare(NamedTuple):
    """An island's share of its data: every `islands`-th item, from its own index on.

    The shards of islands with other data are `vacant`, and those with this data divide them.
    """

    island: int
    islands: int
    vacant: tuple[int, ...] = ()

    @property
    def sharers(self) -> list[int]:
        return [island for island in range(self.islands) if island not in self.vacant]

    def size(self, count: int) -> int:
        return sum(map(len, self._items(count)))

    def indices(self, count: int, step: int, size: int, seed: int) -> list[int]:
        """A step's items. Vacant shards come last in each pass, as they are found out late."""
        (own, extra), found = self._items(count), []
        for place in range(step * size, (step + 1) * size):
            epoch, at = divmod(place, len(own) + len(extra))
            if at < len(own):
                found.append(own[shuffled(len(own), seed, self.island, epoch)[at]])
            else:
                order = shuffled(len(extra), seed, self.island, epoch, 1)
                row, column = divmod(extra[order[at - len(own)]], len(self.vacant))
                found.append(row * self.islands + self.vacant[column])
        return found

    def _items(self, count: int) -> tuple[range, range]:
        """The island's shard, and its part of the vacant ones, as indices among their items."""
        spare = sum(len(range(island, count, self.islands)) for island in self.vacant)
        extra = range(self.sharers.index(self.island), spare, len(self.sharers))
        return range(self.island, count, self.islands), extra


@dataclass(frozen=True)
class Corpus:
    """Sequences to predict. `train` is `Packed`, or a `Stream` that is read through a `Cursor`."""

    train: Any
    held_out: Any
    batch_size: int
    seed: int

    @property
    def count(self) -> int | None:
        return None if isinstance(self.train, Stream) else len(self.train)

    @property
    def held_out_size(self) -> int:
        """How many terms the held-out metric is a mean over."""
        return Batch.of(self.held_out).targets

    def batch(self, island: int, islands: int, step: int, vacant: tuple[int, ...] = ()) -> Any:
        share = DataShare(island, islands, vacant)
        return self._batch(share.indices(len(self.train), step, self.batch_size, self.seed))

    def held_out_batches(self) -> list[Batch]:
        size = 2 * self.batch_size  # Without activations to keep, more sequences fit.
        return [Batch.of(part) for part in batched(self.held_out, size)]

    def checksums(self) -> Checksums:
        return Checksums(self.train.checksum()[:16], checksum(self.held_out.tobytes()))

    def reseeded(self, seed: int) -> Self:
        train = replace(self.train, seed=seed) if isinstance(self.train, Stream) else self.train
        return replace(self, train=train, seed=seed)

    def _batch(self, indices: list[int]) -> Any:
        return Batch.of(self.train[indices])


class Prompts(Corpus):
    """A corpus whose two parts are lists of `Prompt`."""

    @property
    def held_out_size(self) -> int:
        return len(self.held_out)

    def checksums(self) -> Checksums:
        texts = (json.dumps(p, sort_keys=True, default=str) for p in (self.train, self.held_out))
        return Checksums(*(checksum(text.encode()) for text in texts))

    def _batch(self, indices: list[int]) -> list[Prompt]:
        return [self.train[index] for index in indices]


NO_DATA = Corpus([], [], 1, 0)


def load_corpus(
    config: DataConfig, tokenizer: Any, islands: int = 1, seed: int = 0, for_verdict: bool = False
) -> Corpus:
    """Read and tokenize the data. The held-out part does not depend on the seed."""
    source, other = sources.find_source(config), sources.find_source(config, held_out=True)
    enough = math.ceil(ENOUGH_TOKENS / (config.seq_len - 1))
    count = config.held_out_sequences or (enough if for_verdict else HELD_OUT)
    if source and config.streaming:
        held_out, end = Stream(other or source, config, tokenizer, seed).head(count)
        stream = Stream(source, config, tokenizer, seed, (0, 0) if other else end)
        return Corpus(stream, held_out, config.batch_size, seed)
    train = pack(source, config, tokenizer)
    supply = pack(other, config, tokenizer) if other else train
    if for_verdict and config.held_out_sequences is None:
        limit = len(supply) if other else max(len(train) // 5, HELD_OUT)
        # Masked prompts are no part of the loss.
        while count < limit and (found := Batch.of(supply[:count]).targets) < ENOUGH_TOKENS:
            count = math.ceil(count * ENOUGH_TOKENS / found)
        count = min(count, limit)
    train = train if other else replace(train, skipped=count)
    _require(len(train), "sequences", islands, config, "data.seq_len or data.held_out_sequences")
    return Corpus(train, supply[:count], config.batch_size, seed)


def load_prompts(
    config: DataConfig, tokenizer: Any, islands: int = 1, seed: int = 0, for_verdict: bool = False
) -> Prompts:
    """Read and split the prompts. No copy of a held-out one is trained on, whatever the seed."""
    train = supply = _read_prompts(config, tokenizer, held_out=False)
    enough = min(ENOUGH_PROMPTS, max(len(train) // 5, HELD_OUT))
    if config.held_out or config.held_out_split:
        supply, enough = _read_prompts(config, tokenizer, held_out=True), ENOUGH_PROMPTS
    held_out = supply[: config.held_out_sequences or (enough if for_verdict else HELD_OUT)]
    taken = {prompt.tokens for prompt in held_out}
    train = [prompt for prompt in train if prompt.tokens not in taken]
    _require(len(train), "prompts", islands, config, "data.held_out_sequences")
    return Prompts(train, held_out, config.batch_size, seed)


def _read_prompts(config: DataConfig, tokenizer: Any, *, held_out: bool) -> list[Prompt]:
    """A source's prompts, shuffled so that the first few are a fair sample of it."""

    def tokenize(row: dict[str, Any]) -> tuple[int, ...]:
        text, templated = prompt_text(row, template)
        if not (tokens := tokenizer(text, add_special_tokens=False, verbose=False).input_ids):
            raise ValueError("the prompt is empty")
        tokens = tokens if templated or tokens[:1] == start else start + tokens
        if len(tokens) > (limit := config.seq_len):
            raise ValueError(f"the prompt has {len(tokens)} tokens, more than data.seq_len={limit}")
        return tuple(tokens)

    key, given = ("data.held_out", config.held_out) if held_out else ("data.train", config.train)
    template, start, rows = ChatTemplate(tokenizer), first_tokens(tokenizer), []
    if sources.names_a_function(given):
        function = sources.load_function(key, str(given))
        with blaming(f"{key}={given} gives no rows"):  # As JSON, they are checked like a file's.
            rows = list(sources.json_rows(given, map(json.dumps, function())))
    elif source := sources.find_source(config, held_out=held_out):
        if ".txt" in map(sources.format_of, source.parts):
            raise InputError(f"{key}={given}: prompts come from rows, as in a .jsonl file")
        is_header = partial(has_form, PROMPT_FORMS, config.columns)
        rows = [row for part in source.parts for row in sources.read_rows(part, is_header)]
    if not rows:
        raise InputError(f"{given or config.train}: holds no prompts")
    tokens = list(parse_rows(rows, config.columns, tokenize))
    return [Prompt(tokens[place], rows[place][1]) for place in shuffled(len(rows))]


def _require(left: int, items: str, islands: int, config: DataConfig, keys: str) -> None:
    if left < islands:
        problem = f"{left} {items} are left to train {islands} islands on. Add data, or lower"
        raise InputError(f"{config.train or 'the default text'}: {problem} {keys}")


def batched(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
