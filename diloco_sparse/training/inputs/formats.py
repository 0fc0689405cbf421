"""Turns rows, whatever file they came from, into the examples that are trained on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.inputs.chats import read_turns, render, text_in
from diloco_sparse.training.inputs.containers import Row, is_plain_text, read_lines, read_rows

T = TypeVar("T")

_FORMS = (
    *({"messages"}, {"prompt", "completion"}, {"question", "answer"}, {"text"}),
    *({"conversations"}, {"instruction", "output"}),
)
_KNOWN, _OPTIONAL = set[str]().union(*_FORMS), ("input", "system", "tools")
_BLOCK = 2**16
BLOCKS = re.compile(rf"(?s).{{1,{_BLOCK}}}(?:\n|\Z)|.{{1,{_BLOCK}}}")
"""A tokenizer needs far more memory than its input, so a long text goes in blocks of lines."""


class Example(NamedTuple):
    """A text to train on, or one block of a text that is too long to hold."""

    text: str
    prompt_length: int = 0
    """How many of its first characters are the prompt."""
    templated: bool = False
    """Whether a chat template has already put in the special tokens."""
    first: bool = True
    last: bool = True


def python_reference() -> Example:
    """The default training text: the language reference behind Python's `help()`."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    # Topics quote one another, which would put held-out text in the training set.
    return Example("\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs)))


def read_examples(
    part: Any, tokenizer: PreTrainedTokenizerBase, columns: Mapping[str, str] = {}
) -> Iterator[Example]:
    """The examples in a part of a `Source`: one for each row, or a .txt file in blocks."""
    if is_plain_text(part):
        return _text_blocks(part)
    rows = read_rows(part, partial(has_form, _FORMS, columns))
    examples = parse_rows(rows, columns, lambda row: _encodable(_example(row, tokenizer, columns)))
    return (example for example in examples if example.text.strip())


def has_form(forms: Iterable[set[str]], columns: Mapping[str, str], names: list[str]) -> bool:
    """Whether a table with these names has the named columns, or else those of one of the forms."""
    forms = [set(map(_key, columns.values()))] if columns else forms
    return any(form <= set(map(_key, names)) for form in forms)


def parse_rows(
    rows: Iterable[Row], columns: Mapping[str, str], parse: Callable[[dict[str, Any]], T]
) -> Iterator[T]:
    """Parse each row by the usual names of its columns. An error is reported with its place."""
    for place, values in rows:
        try:
            parsed = parse(named(values, columns))
        except (ValueError, TemplateError) as error:
            raise InputError(f"{place}: {one_line(error)}") from None
        yield parsed


def named(values: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """The columns that `data.columns` names, or else the row. Case counts only where it must."""
    if not columns and not _KNOWN.isdisjoint(values):
        return values
    row = {_key(name): value for name, value in values.items()} | values
    for role, name in columns.items():
        if role not in _OPTIONAL and _key(name) not in row:
            raise ValueError(f"data.columns names {name}; found {', '.join(values) or 'no keys'}")
    return {role: row.get(name, row.get(_key(name))) for role, name in columns.items()} or row


def _key(name: str) -> str:
    return name.strip().lower()


def _text_blocks(path: Path) -> Iterator[Example]:
    """The blocks that `BLOCKS` would find in the whole text, without white space at its ends."""
    lines, size, first = list[str](), 0, True
    for line in read_lines(path):
        lines.append(line)
        if (size := size + len(line)) < 16 * _BLOCK or line.isspace():
            continue
        text, at = "".join(lines).lstrip() if first else "".join(lines), 0
        settled = len(text.rstrip()) - _BLOCK - 2  # What follows cannot move a cut before this.
        while at < settled and (block := BLOCKS.match(text, at)):
            yield Example(block[0], first=first, last=False)
            at, first = block.end(), False
        lines, size = [text[at:]], len(text) - at
    rest = BLOCKS.findall("".join(lines).strip() if first else "".join(lines).rstrip())
    for number, text in enumerate(rest, 1):
        yield Example(text, first=first and number == 1, last=number == len(rest))


def _encodable(example: Example) -> Example:
    example.text.encode()  # Refuse a lone surrogate, which a JSON escape can produce.
    return example


def _example(
    row: dict[str, Any], tokenizer: PreTrainedTokenizerBase, columns: Mapping[str, str]
) -> Example:
    chat = partial(_chat, tools=row.get("tools"), tokenizer=tokenizer)
    # Exported tables give every row every column, with null where it has no value.
    match given := {key: value for key, value in row.items() if value is not None}:
        case {"messages": messages}:
            system = _system(given) if "system" in columns else []
            return chat(system + read_turns(messages, tokenizer))
        case {"prompt": list(asked), "completion": list(answered)}:
            return chat(asked + answered)
        case {"completion": _} if "prompt" in given or ("prompt" in row and "text" not in given):
            prompt = text_in({"prompt": ""} | given, "prompt")
            return Example(prompt + text_in(row, "completion"), len(prompt))
        case {"question": _, "answer": _}:
            question = text_in(row, "question") + "\n"
            return Example(question + text_in(row, "answer"), len(question))
        case {"text": _}:
            return Example(text_in(row, "text"))
        case {"conversations": messages}:
            return chat(_system(given) + read_turns(messages, tokenizer))
        case {"instruction": _, "output": _}:
            parts = (text_in(row, key) for key in ("instruction", "input") if key in given)
            task, answer = "\n\n".join(filter(None, parts)), text_in(row, "output")
            if not tokenizer.chat_template:
                return Example(f"{task}\n{answer}", len(task) + 1)
            turns = [{"role": "user", "content": task}, {"role": "assistant", "content": answer}]
            return chat(_system(given) + turns)
    if row.keys() - given.keys() == {"text"}:
        return Example("")  # An empty cell in a table of texts.
    found = ", ".join(key if key in given else f"{key} (null)" for key in row)
    raise ValueError(
        "expected text, prompt and completion, question and answer, instruction and output, "
        f"conversations or messages; found {found or 'no keys'}. data.columns names others"
    )


def _system(row: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "system", "content": row["system"]}] if row.get("system") else []


def _chat(messages: Any, tools: Any, tokenizer: PreTrainedTokenizerBase) -> Example:
    turns = read_turns(messages, tokenizer)
    text = render(turns, tools, tokenizer)
    prompt = render(turns[:-1], tools, tokenizer, to_answer=True) if len(turns) > 1 else ""
    shared = len(prompt)
    while not text.startswith(prompt[:shared]):  # A template may rewrite the earlier turns.
        shared -= 1
    return Example(text, shared, templated=True)
