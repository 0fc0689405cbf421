"""Turns rows into texts. A chat in any form is read into OpenAI's, with its reasoning inline.

A chat template may drop anything without an error. So each chat is also rendered with marks around
its texts. They show what is left out, and where the answer starts and ends.
"""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from diloco_recipes import sources
from diloco_recipes.errors import InputError, blaming
from diloco_recipes.models import stop_tokens
from diloco_recipes.schema import DataConfig

_FORMS = ["messages", "prompt completion", "question answer", "text"]
_FORMS += ["conversations", "instruction output"]
_PROMPT_FORMS = "messages", "prompt", "question"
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

Turn = dict[str, Any]
_CODES = [f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"]
_DATE = "".join(f"|replace('{code}', '{datetime(2025, 1, 1):{code}}')" for code in _CODES)
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _DATE + " }}{% endmacro %}\n"
"""It hides the clock that transformers gives templates, so that tokens are the same on any day."""
_TEXTS = re.compile(
    r"content|tool(s|_calls|_plan|_responses)|function(s|_calls)"
    r"|analysis|\w*(reasoning|thinking|thought)(?!_effort|_mode)\w*"
)
_MARK, _TAG_OR_TEXT = re.compile(r"@~\d+:[\w:]+~@"), re.compile(r"<[^<>\s]*>|(\S([^<]*[^<\s])?)")
_THOUGHT = re.compile(r"(?s)\s*+(?:<think>)?+((?:(?!<think>).)*?)</think>\n*(.*)")
"""An answer's reasoning and its rest. The `<think>` is missing if a prompt ended with it."""
_CURE = "remove that from the data, or give tokenizer= a folder with another template"


class Example(NamedTuple):
    """A text to train on, or one block of a text that is too long to hold."""

    text: str
    prompt_length: int = 0  # In characters.
    templated: bool = False  # Whether a chat template has already put in the special tokens.
    first: bool = True
    last: bool = True


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """Find the form in which the template takes content, calls and reasoning."""
        self.tokenizer = tokenizer
        self._in_parts = self._needs_content = self._arguments_as_text = False
        self._reasoning_field = True
        function = {"name": "f", "arguments": {"a": "probe"}}
        calls = [{"id": "123456789", "type": "function", "function": function}]
        self._in_parts = not self._shows("probe")
        self._needs_content = not self._shows("", tool_calls=calls)
        self._arguments_as_text = not self._shows("", tool_calls=calls)
        if "reasoning_content" not in str(tokenizer.chat_template):
            self._reasoning_field = self._shows("<think>probe</think>a")

    def prompt(self, turns: list[Turn], tools: list[Any]) -> str:
        """The chat up to where the model's answer would begin, as a server would render it."""
        if turns[-1]["role"] == "assistant":
            raise ValueError("the messages end with the answer; leave that to the model")
        marked = _marked(turns, tools)
        _left_out(turns, marked, self._render(*marked, to_answer=True), may_lose=_reasoning)
        return self._render(turns, tools, to_answer=True)

    def texts(self, turns: list[Turn], tools: list[Any], answers: int) -> Iterator[tuple[str, int]]:
        """Texts that end in a stop token, each with where the chat's last `answers` turns start.

        Templates drop the reasoning of earlier answers. Such an answer ends a text of its own.
        """
        last, first = turns[-1], turns[-max(answers, 1)]
        said = last["content"].rpartition("</think>")[2].strip() or "tool_calls" in last
        if not (said and first["role"] == last["role"] == "assistant"):
            raise ValueError(f"expected an assistant's answer last, not {turns[-answers:]!s:.70}")
        marked, thinks, asked = _marked(turns, tools), bool(_reasoning(last)), len(turns) - answers
        whole = target = self._render(*marked, thinks=thinks)
        if lost := _left_out(turns, marked, whole, lambda turn: turn["role"] == "assistant"):
            yield from self.texts(turns[: max(lost) + 1], tools, max(lost) + 1 - asked)
        if asked:
            prompt = self._render(marked[0][:asked], marked[1], to_answer=True, thinks=thinks)
            # Compare from the prompt's last text on, as a template may rewrite the earlier turns.
            for mark in [mark for mark in _MARK.findall(prompt) if mark in whole][-1:]:
                prompt, target = prompt.rpartition(mark)[2], whole.rpartition(mark)[2]
            target = target[len(os.path.commonprefix([prompt, target])) :]  # noqa: RUF071
        text, stops = self._render(turns, tools, thinks=thinks), stop_tokens(self.tokenizer)
        length = len(text) - len(_MARK.sub("", target))
        *stopped, rest = re.split("|".join(map(re.escape, stops)), _MARK.split(whole)[-1])
        if not stopped:  # GLM's answers end only where the next turn begins.
            text += stops[0]
        elif rest.strip():  # Some templates always open one more answer.
            text = text.removesuffix(rest)
        yield text, length if answers > 0 else len(text)

    def _shows(self, content: str, **more: Any) -> bool:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": content} | more]
        with suppress(ValueError):
            text = self._render(turns, [], thinks=True)
            return "probe" in text and str({"a": "probe"}) not in text
        return False

    def _render(
        self, turns: list[Turn], tools: list[Any], *, to_answer: bool = False, thinks: bool = False
    ) -> str:
        if not self.tokenizer.chat_template:
            raise ValueError("the model has no chat template; give the prompt as plain text")
        source = _CLOCK + self.tokenizer.get_chat_template(tools=tools or None)
        found, turns = _reasoning(turns[-1]), list(map(self._in_its_form, deepcopy(turns)))
        if found and "think>" in source and not (to_answer or self._reasoning_field):
            # DeepSeek's templates cut even the last answer at `</think>`, so they must not see it.
            turns[-1]["content"] = f"<@~think>\n{found[1].strip()}\n<@~/think>\n\n{found[2]}"
        options: dict[str, Any] = {"enable_thinking": True, "thinking": True} if thinks else {}
        options |= {"add_generation_prompt": to_answer, "chat_template": source, "tokenize": False}
        with blaming("the model's chat template fails on it"):
            text = self.tokenizer.apply_chat_template(turns, tools or None, **options)
            text.encode()  # Refuse a lone surrogate.
        # The reasoning takes the place of the tags with which a template opens every answer.
        return re.sub(r"(</?think>\s*)*<@~think>", "<think>", text).replace("<@~/", "</")

    def _in_its_form(self, turn: Turn) -> Turn:
        if self._reasoning_field and (found := _reasoning(turn)):
            turn["thinking"] = turn["reasoning"] = turn["reasoning_content"] = found[1].strip()
            turn["content"] = found[2]
        if "tool_calls" in turn and not (turn["content"] or self._needs_content):
            del turn["content"]
        elif self._in_parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        for call in turn.get("tool_calls", ()) if self._arguments_as_text else ():
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return turn


def python_reference() -> Example:
    """The default training text: the language reference behind Python's `help()`."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    # Topics quote one another, which would put held-out text in the training set.
    return Example("\n\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs)))


def read_examples(part: Any, tokenizer: Any, columns: Mapping[str, str] = {}) -> Iterator[Example]:
    """The examples in a part of a `Source`: those of each row, or a .txt file in blocks."""
    if sources.format_of(part) == ".txt":
        return _text_blocks(part)
    rows = sources.read_rows(part, partial(_has_form, _FORMS, columns))
    parsed = _parsed(rows, columns, partial(_examples, template=ChatTemplate(tokenizer)))
    return (example for examples in parsed for example in examples if example.text.strip())


def read_prompts(config: DataConfig, tokenizer: Any, encode: Any, held_out: bool) -> list[Any]:
    """What `encode` makes of each `_prompt_text`, with its row as the user wrote it."""
    key, given = ("data.held_out", config.held_out) if held_out else ("data.train", config.train)
    template, rows = ChatTemplate(tokenizer), []
    if sources.names_a_function(given):
        function = sources.load_function(key, str(given))
        with blaming(f"{key}={given} gives no rows"):  # As JSON, they are checked like a file's.
            rows = list(sources.json_rows(given, map(json.dumps, function())))
    elif source := sources.find_source(config, held_out=held_out):
        if ".txt" in map(sources.format_of, source.parts):
            raise InputError(f"{key}={given}: prompts come from rows, as in a .jsonl file")
        is_header = partial(_has_form, _PROMPT_FORMS, config.columns)
        rows = [row for part in source.parts for row in sources.read_rows(part, is_header)]
    if not rows:
        raise InputError(f"{given or config.train}: holds no prompts")
    tokens = _parsed(rows, config.columns, lambda row: encode(*_prompt_text(row, template)))
    return list(zip(tokens, (values for _, values in rows), strict=True))


def _has_form(forms: Iterable[str], columns: Mapping[str, str], names: list[str]) -> bool:
    """Whether a table with these names has the named columns, or else those of one of the forms."""
    needed = [columns.values()] if columns else map(str.split, forms)
    return any({*map(str.lower, form)} <= {*map(str.lower, names)} for form in needed)


def _parsed(rows: Iterable[sources.Row], columns: Mapping[str, str], parse: Any) -> Iterator[Any]:
    """Parse each row by the usual names of its columns. An error is reported with its place."""
    for place, values in rows:
        row = {name.strip().lower(): value for name, value in values.items()} | values
        named = {role: row.get(name, row.get(name.lower())) for role, name in columns.items()}
        with blaming(place):
            for role, name in columns.items():
                if role in " ".join(_FORMS).split() and name.lower() not in row:
                    raise ValueError(f"data.columns names {name}; found {', '.join(values)}")
            yield parse(named or row)


def _prompt_text(row: dict[str, Any], template: ChatTemplate) -> tuple[str, bool]:
    """The text for a model to continue, and whether the chat template has made it."""
    if not (keys := [key for key in _PROMPT_FORMS if row.get(key) is not None]):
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
    text, first, lines = "", True, sources.read_lines(path)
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


def _reasoning(turn: Turn) -> re.Match[str] | None:
    return _THOUGHT.match(turn["content"]) if turn["role"] == "assistant" else None


def _marked(turns: list[Turn], tools: list[Any]) -> tuple[list[Turn], list[Any]]:
    """The chat with marks that name the turn and the key of each text. Of tools, only names."""
    turns, tools = deepcopy((turns, tools))
    for index, turn in enumerate(turns):
        turn |= {key: _mark(turn[key], f"{index}:{key}") for key in filter(_TEXTS.fullmatch, turn)}
    for number, tool in enumerate(tools):
        tool["function"]["name"] += f"@~0:tools:{number}~@"
    return turns, tools


def _mark(value: Any, name: str) -> Any:
    """Tags and the white space around a text stay outside the marks, as templates act on them."""
    if isinstance(value, dict):
        return {k: v if k in ("type", "id") else _mark(v, name) for k, v in value.items()}
    if isinstance(value, list):  # A call that is shown twice must not make up for a lost one.
        return [_mark(item, f"{name}:{number}") for number, item in enumerate(value)]
    if isinstance(value, str):
        return _TAG_OR_TEXT.sub(lambda m: f"@~{name}~@{m[0]}@~{name}~@" if m[1] else m[0], value)
    return value


def _left_out(turns: list[Turn], marked: object, text: str, may_lose: Any) -> list[int]:
    """The earlier turns that lost text, of those that `may_lose` it. Any other loss is refused."""
    marks = Counter(_MARK.findall(str(marked))) - Counter(_MARK.findall(text))
    lost = [(int(index), key) for index, key, *_ in (m.strip("@~").split(":") for m in marks)]
    for index, key in lost:
        if key != "content" or index == len(turns) - 1 or not may_lose(turns[index]):
            role = turns[index]["role"]
            what = f"the {role}'s text" if key == "content" else key.replace("_", " ")
            raise ValueError(f"the model's chat template leaves {what} out; {_CURE}")
    return [index for index, _ in lost]
