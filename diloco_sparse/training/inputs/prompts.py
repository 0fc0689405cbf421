"""Reads the prompts, holds some out, and divides the rest among the islands."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import InputError, with_type
from diloco_sparse.training.config.schema import DataConfig
from diloco_sparse.training.config.text import read_text
from diloco_sparse.training.inputs.corpus import (
    Checksums,
    DataShare,
    batch_indices,
    first_tokens,
    shuffled,
)
from diloco_sparse.training.inputs.formats import JSONL_SUFFIXES, chat_turns, parse_rows, text_in
from diloco_sparse.training.inputs.user_code import load_function, names_a_function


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
        parts = self.train, self.held_out
        return Checksums.of(*(json.dumps(part, sort_keys=True).encode() for part in parts))


def load_prompts(
    config: DataConfig, tokenizer: PreTrainedTokenizerBase, *, islands: int = 1, seed: int = 0
) -> Prompts:
    """Read and split the prompts.

    The held-out ones do not depend on the seed, and no duplicate of one is trained on.
    """
    assert config.train is not None
    train = held_out = _read("data.train", config.train, config, tokenizer)
    if config.held_out is not None:
        held_out = _read("data.held_out", config.held_out, config, tokenizer)
    held_out = held_out[: config.held_out_sequences]
    taken = {prompt.tokens for prompt in held_out}
    train = [prompt for prompt in train if prompt.tokens not in taken]
    if len(train) < islands:
        raise InputError(
            f"{config.train}: {len(train)} prompts are left for {islands} islands once "
            f"{len(held_out)} are held out. Add prompts, or lower data.held_out_sequences"
        )
    return Prompts(train, held_out, config.batch_size, seed)


def _read(
    key: str, source: str, config: DataConfig, tokenizer: PreTrainedTokenizerBase
) -> list[Prompt]:
    """A source's prompts, shuffled so that the first few are a fair sample of it."""

    def parse(row: dict[str, Any]) -> Prompt:
        if not (tokens := _tokenize(row, tokenizer)):
            raise ValueError("the prompt is empty")
        if len(tokens) > config.seq_len:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, more than data.seq_len={config.seq_len}"
            )
        return Prompt(tuple(tokens), row)

    if names_a_function(source):
        text = "\n".join(_generated(key, source))
    elif (path := Path(source).expanduser()).suffix.lower() in JSONL_SUFFIXES:
        text = read_text(path)
    else:
        raise InputError(f"{key}={source}: prompts come from a .jsonl file, or file.py:function")
    if not (prompts := list(parse_rows(source, text, parse))):
        raise InputError(f"{source}: holds no prompts")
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
            turns = chat_turns(messages, tokenizer)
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
    chat = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return _encode(str(chat), tokenizer, start=False)


def _encode(text: str, tokenizer: PreTrainedTokenizerBase, *, start: bool) -> list[int]:
    text.encode()  # Refuse a lone surrogate, which a JSON escape can produce.
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return first_tokens(tokenizer) + tokens if start and tokens else tokens
