"""Reads a user's .txt or .jsonl file as examples."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.config.text import read_text

T = TypeVar("T")

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_DEPTH = 100
"""How deeply a row may nest. Templates and pickle recurse into it, with a limited stack."""
_TOO_DEEP = f"the row is nested more than {_MAX_DEPTH} levels deep"


class Example(NamedTuple):
    text: str
    prompt_length: int = 0
    """How many of its first characters are the prompt."""
    templated: bool = False
    """Whether a chat template has already put in the special tokens."""


def python_reference() -> Example:
    """The default training text: the language reference behind Python's `help()`."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    # Topics quote one another, which would put held-out text in the training set.
    return Example("\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs)))


def read_examples(path: Path, tokenizer: PreTrainedTokenizerBase) -> list[Example]:
    """Read a .txt file as one example, or a .jsonl file as one example for each line."""
    suffix = path.suffix.lower()
    if suffix not in (".txt", *JSONL_SUFFIXES):
        raise InputError(f"{path}: expected a .txt or a .jsonl file")
    text = read_text(path)
    if suffix == ".txt":
        examples = [Example(text.strip())]
    else:
        examples = list(parse_rows(path, text, lambda row: _encodable(_example(row, tokenizer))))
    examples = [example for example in examples if example.text.strip()]
    if not examples:
        raise InputError(f"{path}: holds no text")
    return examples


def parse_rows(path: object, text: str, parse: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Parses each object of a .jsonl text. A `ValueError` is reported with its line."""
    if text.lstrip().startswith("["):
        raise InputError(f"{path}: holds a JSON array; write one object on each line instead")
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            if not isinstance(row := json.loads(line, strict=False), dict):
                raise ValueError("each line must hold one object, in curly brackets")
            if _depth(row) > _MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            parsed = parse(row)
        except RecursionError:
            raise InputError(f"{path}, line {number}: {_TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}); "
                "each line must hold one whole object"
            ) from None
        except (ValueError, TemplateError) as error:
            raise InputError(f"{path}, line {number}: {one_line(error)}") from None
        yield parsed


def _depth(row: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [row]
    while level:
        depth += 1
        values = (v for item in level for v in (item.values() if type(item) is dict else item))
        level = [value for value in values if isinstance(value, dict | list)]
    return depth


def _encodable(example: Example) -> Example:
    example.text.encode()  # Refuse a lone surrogate, which a JSON escape can produce.
    return example


def _example(row: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> Example:
    # Exported tables give every row every column, with null where it has no value.
    match {key: value for key, value in row.items() if value is not None}:
        case {"messages": messages}:
            return _chat(messages, tokenizer)
        case {"prompt": list(asked), "completion": list(answered)}:
            return _chat(asked + answered, tokenizer)
        case {"prompt": _, "completion": _}:
            prompt = text_in(row, "prompt")
            return Example(prompt + text_in(row, "completion"), len(prompt))
        case {"question": _, "answer": _}:
            question = text_in(row, "question") + "\n"
            return Example(question + text_in(row, "answer"), len(question))
        case {"text": _}:
            return Example(text_in(row, "text"))
    found = ", ".join(key if value is not None else f"{key} (null)" for key, value in row.items())
    raise ValueError(
        "expected text, or prompt and completion, or question and answer, or messages; "
        f"found {found or 'no keys'}"
    )


def text_in(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    # NaN is how Python's json writes a table's empty cell.
    if type(value) not in (str, int, float) or (type(value) is float and math.isnan(value)):
        raise ValueError(f"{key} must be text, not {json.dumps(value)[:40]}")
    return str(value)


def chat_turns(messages: Any, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}')
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template; give the prompt as plain text")
    return [m | {"role": text_in(m, "role"), "content": text_in(m, "content")} for m in messages]


def _chat(messages: Any, tokenizer: PreTrainedTokenizerBase) -> Example:
    turns = chat_turns(messages, tokenizer)
    text = str(tokenizer.apply_chat_template(turns, tokenize=False))
    prompt = ""
    if len(turns) > 1:
        prompt = str(
            tokenizer.apply_chat_template(turns[:-1], tokenize=False, add_generation_prompt=True)
        )
    # A template may write earlier turns differently once another follows them.
    shared = next((i for i, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), None)
    return Example(text, len(prompt) if shared is None else shared, templated=True)
