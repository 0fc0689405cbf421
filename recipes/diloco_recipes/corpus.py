"""A run's sequences or prompts, and which of them are held out."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from diloco_recipes import sources
from diloco_recipes.errors import InputError, blaming
from diloco_recipes.models import build_tokenizer
from diloco_recipes.rows import PROMPT_FORMS, has_form, parse_rows, prompt_text
from diloco_recipes.schema import Config, DataConfig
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


@dataclass(frozen=True)
class Corpus:
    """Sequences to predict. `train` is `Packed`, or a `Stream` that is read through a `Cursor`."""

    train: Any
    held_out: Any

    @property
    def count(self) -> int | None:
        return None if isinstance(self.train, Stream) else len(self.train)

    @property
    def held_out_size(self) -> int:
        """How many terms the held-out metric is a mean over."""
        return Batch.of(self.held_out).targets

    def checksums(self) -> Checksums:
        return Checksums(self.train.checksum()[:16], checksum(self.held_out.tobytes()))


class Prompts(Corpus):
    """A corpus whose two parts are lists of `Prompt`."""

    @property
    def held_out_size(self) -> int:
        return len(self.held_out)

    def checksums(self) -> Checksums:
        texts = (json.dumps(p, sort_keys=True, default=str) for p in (self.train, self.held_out))
        return Checksums(*(checksum(text.encode()) for text in texts))


NO_DATA = Corpus([], [])


def load_data(config: Config, *, for_verdict: bool = False) -> Corpus:
    """Read, tokenize and split the data. The held-out part does not depend on the seed."""
    load = load_prompts if config.rl.reward else load_corpus
    corpus = load(config.data, build_tokenizer(config), for_verdict=for_verdict)
    if corpus.count is not None and corpus.count < (islands := len(config.island_names)):
        items, key = ("prompts", "") if config.rl.reward else ("sequences", "data.seq_len or ")
        raise InputError(
            f"{config.data.train or 'the default text'}: {corpus.count} {items} are left to train "
            f"{islands} islands on. Add data, or lower {key}data.held_out_sequences"
        )
    return corpus


def load_corpus(config: DataConfig, tokenizer: Any, *, for_verdict: bool = False) -> Corpus:
    source, other = sources.find_source(config), sources.find_source(config, held_out=True)
    enough = math.ceil(ENOUGH_TOKENS / (config.seq_len - 1))
    count = config.held_out_sequences or (enough if for_verdict else HELD_OUT)
    if source and config.streaming:
        held_out, end = Stream(other or source, config, tokenizer).head(count)
        return Corpus(Stream(source, config, tokenizer, (0, 0) if other else end), held_out)
    train = pack(source, config, tokenizer)
    supply = pack(other, config, tokenizer) if other else train
    if for_verdict and config.held_out_sequences is None:
        limit = len(supply) if other else max(len(train) // 5, HELD_OUT)
        # Masked prompts are no part of the loss.
        while count < limit and (found := Batch.of(supply[:count]).targets) < ENOUGH_TOKENS:
            count = math.ceil(count * ENOUGH_TOKENS / found)
        count = min(count, limit)
    return Corpus(train if other else replace(train, skipped=count), supply[:count])


def load_prompts(config: DataConfig, tokenizer: Any, *, for_verdict: bool = False) -> Corpus:
    """No copy of a held-out prompt is trained on."""
    train = supply = _read_prompts(config, tokenizer, held_out=False)
    enough = min(ENOUGH_PROMPTS, max(len(train) // 5, HELD_OUT))
    if config.held_out or config.held_out_split:
        supply, enough = _read_prompts(config, tokenizer, held_out=True), ENOUGH_PROMPTS
    held_out = supply[: config.held_out_sequences or (enough if for_verdict else HELD_OUT)]
    taken = {prompt.tokens for prompt in held_out}
    return Prompts([prompt for prompt in train if prompt.tokens not in taken], held_out)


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


def batched(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
