"""Reads the prompts, holds some out, and divides the rest among the islands."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import InputError, with_type
from diloco_sparse.training.config.schema import DataConfig
from diloco_sparse.training.inputs.chats import read_turns, render, text_in
from diloco_sparse.training.inputs.containers import Row, is_plain_text, json_rows, read_rows
from diloco_sparse.training.inputs.corpus import (
    HELD_OUT,
    Checksums,
    DataShare,
    batch_indices,
    checksum,
    most_to_hold_out,
)
from diloco_sparse.training.inputs.formats import has_form, parse_rows
from diloco_sparse.training.inputs.packed import shuffled
from diloco_sparse.training.inputs.sources import find_source
from diloco_sparse.training.inputs.tokens import first_tokens
from diloco_sparse.training.inputs.user_code import load_function, names_a_function

ENOUGH_PROMPTS = 400
"""How many held-out prompts a verdict needs. One answer is then a quarter of a percent."""
_FORMS = {"prompt"}, {"question"}, {"messages"}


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
    """Read and split the prompts.

    The held-out ones do not depend on the seed, and no duplicate of one is trained on.
    """
    train = held_out = _read(config, tokenizer, held_out=False)
    enough = min(ENOUGH_PROMPTS, most_to_hold_out(len(train)))
    if config.held_out or config.held_out_split:
        held_out, enough = _read(config, tokenizer, held_out=True), ENOUGH_PROMPTS
    held_out = held_out[: config.held_out_sequences or (enough if for_verdict else HELD_OUT)]
    taken = {prompt.tokens for prompt in held_out}
    train = [prompt for prompt in train if prompt.tokens not in taken]
    if len(train) < islands:
        raise InputError(
            f"{config.train}: {len(train)} prompts are left for {islands} islands once "
            f"{len(held_out)} are held out. Add prompts, or lower data.held_out_sequences"
        )
    return Prompts(train, held_out, config.batch_size, seed)


def _read(
    config: DataConfig, tokenizer: PreTrainedTokenizerBase, *, held_out: bool
) -> list[Prompt]:
    """A source's prompts, shuffled so that the first few are a fair sample of it."""

    def parse(row: dict[str, Any]) -> tuple[int, ...]:
        if not (tokens := _tokenize(row, tokenizer)):
            raise ValueError("the prompt is empty")
        if len(tokens) > config.seq_len:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, more than data.seq_len={config.seq_len}"
            )
        return tuple(tokens)

    key, given = ("data.held_out", config.held_out) if held_out else ("data.train", config.train)
    rows: list[Row]
    if isinstance(given, str) and names_a_function(given):
        rows = list(json_rows(given, _generated(key, given)))
    else:
        source = find_source(config, held_out=held_out)
        assert source is not None
        if any(map(is_plain_text, source.parts)):
            raise InputError(f"{key}={given}: prompts come from rows, as in a .jsonl file")
        is_header = partial(has_form, _FORMS, config.columns)
        rows = [row for part in source.parts for row in read_rows(part, is_header)]
    if not rows:
        raise InputError(f"{given or config.train}: holds no prompts")
    tokens = parse_rows(rows, config.columns, parse)
    prompts = list(map(Prompt, tokens, (row.values for row in rows)))
    return [prompts[place] for place in shuffled(len(prompts))]


def _generated(key: str, source: str) -> Iterator[str]:
    """A function's rows as lines of JSON, so that they are plain data and checked like a file's."""
    function = load_function(key, source)
    try:
        yield from map(json.dumps, function())
    except Exception as error:
        raise InputError(f"{key}={source}: reading its rows raised {with_type(error)}") from None


def _tokenize(row: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> list[int]:
    match {key: value for key, value in row.items() if value is not None}:
        case {"prompt": list(messages)} | {"messages": messages}:
            turns = read_turns(messages, tokenizer)
            if turns[-1]["role"] == "assistant":
                raise ValueError("the messages end with the answer; leave that to the model")
        case {"prompt": _}:
            return _encode(text_in(row, "prompt"), tokenizer, start=True)
        case {"question": _} if not tokenizer.chat_template:
            return _encode(text_in(row, "question") + "\n", tokenizer, start=True)
        case {"question": _}:
            turns = [{"role": "user", "content": text_in(row, "question")}]
        case found:
            raise ValueError(
                f"expected prompt, question or messages; found {', '.join(found) or 'no values'}"
            )
    chat = render(turns, row.get("tools"), tokenizer, to_answer=True)
    return _encode(chat, tokenizer, start=False)


def _encode(text: str, tokenizer: PreTrainedTokenizerBase, *, start: bool) -> list[int]:
    text.encode()  # Refuse a lone surrogate, which a JSON escape can produce.
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    first = first_tokens(tokenizer)
    return first + tokens if start and tokens and tokens[:1] != first else tokens
