"""Puts chats through the model's template, and checks that all of each chat comes out.

A template may drop anything without an error. So each chat is also rendered with marks around
its texts. They show what is left out, and where the answer starts and ends.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import lru_cache
from typing import Any

from transformers import GenerationConfig

from diloco_recipes.errors import InputError, blaming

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
_REASONING = re.compile(r"(?s)\s*+(?:<think>)?+((?:(?!<think>).)*?)</think>\n*(.*)")
"""An answer's reasoning and its rest. The `<think>` is missing if a prompt ended with it."""
_CURE = "remove that from the data, or give tokenizer= a folder with another template"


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


@lru_cache(maxsize=4)
def stop_tokens(tokenizer: Any) -> list[str]:
    """The end tokens of the generation config beside the tokenizer, and then the tokenizer's."""
    ids: Any = []
    with suppress(OSError):  # A model need not have a generation config.
        ids = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    listed = map(tokenizer.added_tokens_decoder.get, ids if isinstance(ids, list) else [ids])
    if not (stops := [str(token) for token in (*listed, tokenizer.eos_token) if token]):
        raise InputError("the tokenizer has no end token to end an answer with")
    return stops


def _reasoning(turn: Turn) -> re.Match[str] | None:
    return _REASONING.match(turn["content"]) if turn["role"] == "assistant" else None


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
