"""Reads the prompts, holds some out, and divides the rest among the islands."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from diloco_recipes import corpus
from diloco_recipes import rows as formats
from diloco_recipes.corpus import HELD_OUT, Checksums, DataShare, checksum, shuffled
from diloco_recipes.errors import InputError, with_type
from diloco_recipes.files import format_of, json_rows, read_rows
from diloco_recipes.rows import first_tokens, is_chat, read_turns, text_in, with_context
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import find_source, load_function, names_a_function
from diloco_recipes.template import ChatTemplate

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
        indices = corpus.batch_indices(len(self.train), share, step, self.batch_size, self.seed)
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
    enough = min(ENOUGH_PROMPTS, corpus.most_to_hold_out(len(train)))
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
