"""Turns rows into texts. A chat in any form is read into OpenAI's, with its reasoning inline."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from diloco_recipes.errors import blaming
from diloco_recipes.sources import Row, format_of, read_lines, read_rows
from diloco_recipes.template import ChatTemplate, Turn

_FORMS = ["messages", "prompt completion", "question answer", "text"]
_FORMS += ["conversations", "instruction output"]
PROMPT_FORMS = "messages", "prompt", "question"
_CHOSEN_ONLY = "to train on the first, set data.columns='{prompt: NAME, completion: chosen}'"
_LABELLED = {"completion", "messages", "conversations", "kto_tag"}
_REASONING = "reasoning_content", "thinking", "thought", "reasoning"
_CONTENT = "content", "value", "parts", "text", "refusal"
_NO_TEXT = "type", "cache_control", "signature", "closed", "annotations"
_ROLES = {"human": "user", "developer": "system", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_ROLES |= {role: role for role in _ROLES.values()}
_SPEAKS = rf"""(?=.*\b(role|from)["': ]+({"|".join(_ROLES)})\b)(?=.*(content|value|parts|call))"""
BLOCKS = re.compile(r"(?s).{1,65536}(?:\n|\Z)|.{1,65536}")
"""A tokenizer needs far more memory than its input, so a long text goes in blocks of lines."""


class Example(NamedTuple):
    """A text to train on, or one block of a text that is too long to hold."""

    text: str
    prompt_length: int = 0  # In characters.
    templated: bool = False  # Whether a chat template has already put in the special tokens.
    first: bool = True
    last: bool = True


def python_reference() -> Example:
    """The default training text: the language reference behind Python's `help()`."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    # Topics quote one another, which would put held-out text in the training set.
    return Example("\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs)))


def read_examples(part: Any, tokenizer: Any, columns: Mapping[str, str] = {}) -> Iterator[Example]:
    """The examples in a part of a `Source`: those of each row, or a .txt file in blocks."""
    if format_of(part) == ".txt":
        return _text_blocks(part)
    rows, template = read_rows(part, partial(has_form, _FORMS, columns)), ChatTemplate(tokenizer)
    parsed = parse_rows(rows, columns, partial(_examples, template=template))
    return (example for examples in parsed for example in examples if example.text.strip())


def has_form(forms: Iterable[str], columns: Mapping[str, str], names: list[str]) -> bool:
    """Whether a table with these names has the named columns, or else those of one of the forms."""
    needed = [columns.values()] if columns else map(str.split, forms)
    return any({*map(str.lower, form)} <= {*map(str.lower, names)} for form in needed)


def parse_rows(rows: Iterable[Row], columns: Mapping[str, str], parse: Any) -> Iterator[Any]:
    """Parse each row by the usual names of its columns. An error is reported with its place."""
    for place, values in rows:
        row = {name.strip().lower(): value for name, value in values.items()} | values
        named = {role: row.get(name, row.get(name.lower())) for role, name in columns.items()}
        with blaming(place):
            for role, name in columns.items():
                if role in " ".join(_FORMS).split() and name.lower() not in row:
                    raise ValueError(f"data.columns names {name}; found {', '.join(values)}")
            yield parse(named or row)


def prompt_text(row: dict[str, Any], template: ChatTemplate) -> tuple[str, bool]:
    """The text for a model to continue, and whether the chat template has made it."""
    if not (keys := [key for key in PROMPT_FORMS if row.get(key) is not None]):
        raise ValueError(f"expected prompt, question or messages; found {', '.join(row)}")
    key = "prompt" if _is_chat(row.get("prompt")) else keys[0]
    is_plain = key != "messages" and not _is_chat(row[key])
    turns = _turns(_text_in(row, key)) if is_plain else _turns(row[key], None)
    chat, has_template = _with_context(turns, row), template.tokenizer.chat_template
    if is_plain and chat == (turns, []) and (key == "prompt" or not has_template):
        return turns[0]["content"] + "\n" * (key == "question"), False
    return template.prompt(*chat), True


def _text_blocks(path: Path) -> Iterator[Example]:
    """The blocks that `BLOCKS` would find in the whole text, without white space at its ends."""
    text, first, lines = "", True, read_lines(path)
    while more := "".join(itertools.islice(lines, 4096)):
        text = (text + more).lstrip() if first else text + more
        settled = BLOCKS.findall(text.rstrip())[:-2]  # What follows may move the last cuts.
        text = text[sum(map(len, settled)) :]
        for block in settled:
            yield Example(block, first=first, last=False)
            first = False
    for number, block in enumerate(rest := BLOCKS.findall(text.rstrip()), 1):
        yield Example(block, first=first and number == 1, last=number == len(rest))


def _examples(row: dict[str, Any], template: ChatTemplate) -> list[Example]:
    def chat(turns: list[Turn], answers: int = 1) -> list[Example]:
        *earlier, whole = template.texts(*_with_context(turns, row), answers)
        return [*(Example(*text, True, last=False) for text in earlier), Example(*whole, True)]

    answer = {"role": "assistant"} | {k: row[k] for k in _REASONING if isinstance(row.get(k), str)}
    # Exported tables give every row every column, with null where it has no value.
    match given := {key: value for key, value in row.items() if value is not None}:
        case {"chosen": chosen, "rejected": _} if chosen != given.get("messages"):
            raise ValueError(f"it compares a chosen answer with a rejected one; {_CHOSEN_ONLY}")
        case {"kto_tag": ok} | {"label": ok} if _LABELLED & {*given} and str(ok).lower() == "false":
            raise ValueError("its answer is labelled as a bad one; keep only the good rows")
        case {"messages": messages}:
            return chat(_turns(messages, None))
        case {"prompt": asked, "completion": said} if _is_chat(asked) or _is_chat(said):
            turns = _turns(said if _is_chat(said) else answer | {"content": said})
            return chat(_turns(asked) + turns, len(turns))
        case {"completion": _} if "prompt" in given or ("prompt" in row and "text" not in given):
            asked, said, joint = _text_in({"prompt": ""} | given, "prompt"), "completion", ""
        case {"question": _, "answer": _}:
            asked, said, joint = _text_in(row, "question"), "answer", "\n"
        case {"text": _}:
            return [Example(_text_in(row, "text"))]
        case {"conversations": messages}:
            return chat(_turns(messages, None))
        case {"instruction": _, "output": _}:
            parts = (_text_in(row, key) for key in ("instruction", "input") if key in given)
            asked, said, joint = "\n\n".join(filter(None, parts)), "output", "\n"
        case _ if row.keys() - given.keys() == {"text"}:
            return []  # An empty cell in a table of texts.
        case _:
            forms = ", ".join(form.replace(" ", " and ") for form in _FORMS)
            found = ", ".join(key if key in given else f"{key} (null)" for key in row)
            raise ValueError(f"expected one of {forms}; found {found}. data.columns names others")
    turns = _turns(asked) + _turns(answer | {"content": _text_in(row, said)})
    has_context, tokenizer = _with_context(turns, row) != (turns, []), template.tokenizer
    if has_context or (said == "output" and tokenizer.chat_template):
        return chat(turns)
    if not tokenizer.eos_token:
        raise ValueError("the tokenizer has no end token to end an answer with")
    if asked.strip() and not turns[-1]["content"].strip():
        raise ValueError(f"the {said} is empty")
    return [Example(asked + joint + turns[-1]["content"], len(asked + joint))]


def _with_context(turns: list[Turn], row: dict[str, Any]) -> tuple[list[Turn], list[Any]]:
    """The turns after the row's system prompt and history, and the row's tools."""
    history: list[Turn] = []
    for pair in _listed(row.get("history"), "history"):
        is_pair = isinstance(pair, list) and len(pair) == 2
        history += _turns(pair[0]) + _turns(pair[1], "gpt") if is_pair else [_turn(pair)]
    own = turns[:1] if turns[0]["role"] == "system" else []
    prompt = row.get("system") or row.get("system_prompt")
    system = _turns(prompt, "system") if isinstance(prompt, str | list) else []
    tools = list(map(_function, _listed(row.get("tools") or row.get("functions"), "tools")))
    return (system if system != own else []) + own + history + turns[len(own) :], tools


def _turns(value: Any, role: str | None = "user") -> list[Turn]:
    """The messages that a value holds, or else one message of this role with that content."""
    if role and not _is_chat(value):
        return [_turn({"role": role, "content": value})]
    return list(map(_turn, _listed(value, "messages") or [value]))


def _is_chat(value: Any) -> bool:
    """Whether a value holds messages, which a table's cell does as JSON."""
    text = value if isinstance(value, str) else str(_listed(value, "messages"))
    return bool(re.fullmatch(rf"(?si)\s*\[\s*\{{{_SPEAKS}.*\}}\s*\]\s*", text))


def _text_in(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    # NaN, which differs from itself, is how Python's json writes a table's empty cell.
    if type(value) not in (str, int, float) or value != value:
        raise ValueError(f"{key} must be text, not {json.dumps(value, default=str)[:40]}")
    return str(value).encode().decode()  # Refuse a lone surrogate, which JSON can escape.


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}')
    turn = {key: value for key, value in message.items() if value is not None}
    speaker = _text_in(turn, "role" if "role" in turn or "from" not in turn else "from").lower()
    if (role := _ROLES.get(speaker, turn.get("role"))) is None:
        raise ValueError(f"the speaker {speaker!r} is none of {', '.join(_ROLES)}")
    calls = _listed(turn.pop("tool_calls", None) or turn.pop("function_call", None), "tool_calls")
    given = [turn[key] for key in _CONTENT if key in turn]
    content = max(given, key=lambda each: len(str(each)), default="" if calls else None)
    if role == "tool" and isinstance(content, dict | list) and "'type': 'text'" not in str(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = list(_parts([content, *({key: turn[key]} for key in _REASONING if turn.get(key))]))
    text = "".join(part for part, is_reasoning in parts if not is_reasoning)
    inline, end, rest = text.rpartition("</think>")
    if speaker == "function_call":
        text, calls = inline + end, _listed(rest, speaker)
    # Exports repeat the reasoning under several names.
    thoughts = dict.fromkeys(part.strip() for part, is_reasoning in parts if is_reasoning)
    if reasoning := "\n".join(thought for thought in thoughts if thought not in inline):
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    turn = {key: turn[key] for key in turn if key not in ("from", *_CONTENT, *_REASONING)}
    turn |= {"role": role, "content": text}
    return turn | {"tool_calls": list(map(_call, calls))} if calls else turn


def _parts(content: Any, is_reasoning: bool = False) -> Iterator[tuple[str, bool]]:
    """Each text in a message's content, and whether it is reasoning."""
    if isinstance(content, list):
        for part in content:
            yield from _parts(part, is_reasoning)
    elif isinstance(content, dict):
        kind = str(content.get("type", "text"))
        keys = [key for key in content if key not in _NO_TEXT and content[key] is not None]
        if not (kind.endswith(("text", *_REASONING)) and {*keys} <= {*_REASONING, *_CONTENT}):
            raise ValueError(f"content must be text or reasoning, not {str(content)[:60]}")
        for key in keys:
            yield from _parts(content[key], is_reasoning or kind in _REASONING or key in _REASONING)
    else:
        yield _text_in({"content": content}, "content"), is_reasoning


def _function(item: Any) -> dict[str, Any]:
    match item:
        case {"function": {"name": str()} as function}:
            return {"type": "function", **item, "function": dict(function)}
        case {"name": str()}:
            return {"type": "function", "function": dict(item)}
    raise ValueError(f"a tool or a call must be an object with a name, not {str(item)[:60]}")


def _call(item: Any) -> dict[str, Any]:
    function = (call := _function(item))["function"]
    given = next((function.pop(k) for k in ("arguments", "parameters", "args") if k in function), 0)
    function["arguments"], *more = _listed(given, "arguments") or [{}]
    if more or not isinstance(function["arguments"], dict):
        raise ValueError(f"a call's arguments must be an object, not {str(given)[:60]}")
    return call


def _listed(value: Any, name: str) -> list[Any]:
    """A list, which may be given as JSON, or as its only item."""
    try:
        if isinstance(value, str):
            value = None if value in ("", "none") else json.loads(value, strict=False)
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"{name} must be JSON, not {value[:40]!r}") from None
    return value if isinstance(value, list) else [value] if value and value == value else []
