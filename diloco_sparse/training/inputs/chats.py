"""Puts a row's messages through the model's chat template."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.config.errors import one_line

Turns = list[dict[str, Any]]

_SHAREGPT_ROLES = {
    "human": "user",
    **{role: role for role in ("user", "assistant", "system", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "observation": "tool",
}


def read_turns(messages: Any, tokenizer: PreTrainedTokenizerBase) -> Turns:
    """Check a list of messages, in OpenAI's form or in ShareGPT's."""
    messages = _decoded(messages)
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise ValueError('messages must be a list of {"role": ..., "content": ...}')
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template; give the prompt as plain text")
    return list(map(_turn, messages))


def render(
    turns: Turns, tools: Any, tokenizer: PreTrainedTokenizerBase, *, to_answer: bool = False
) -> str:
    """The chat as text. With `to_answer`, it ends where the model's answer would begin."""

    # NaN is how Python's json writes a table's empty cell.
    is_used = isinstance(tools, str | list) and "tools" in str(tokenizer.chat_template)
    listed = _decoded(tools) if is_used else None

    def apply(turns: Turns) -> str:
        options: dict[str, Any] = {"tools": listed or None, "tokenize": False}
        return str(tokenizer.apply_chat_template(turns, add_generation_prompt=to_answer, **options))

    in_parts = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    try:
        text = apply(turns)
        texts = (part.get("text") for parts in in_parts for part in parts if type(part) is dict)
        dropped = any(isinstance(each, str) and each.strip() not in text for each in texts)
        if dropped or any(repr(parts) in text for parts in in_parts):
            raise TypeError("it takes no content in parts")
    except TypeError as error:
        if not in_parts:
            raise ValueError(f"the model's chat template fails on it: {one_line(error)}") from None
        return render(list(map(_in_one_piece, turns)), tools, tokenizer, to_answer=to_answer)
    for turn in turns:
        only_calls = turn.get("tool_calls") and not turn.get("content")
        if only_calls and not all(name in text for name in _called(turn)):
            raise ValueError("the model's chat template leaves tool calls out")
    return text


def text_in(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    # NaN, which differs from itself, is how Python's json writes a table's empty cell.
    if type(value) not in (str, int, float) or value != value:
        raise ValueError(f"{key} must be text, not {json.dumps(value, default=str)[:40]}")
    return str(value)


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    if "from" in message and "role" not in message:
        if (speaker := text_in(message, "from").lower()) not in _SHAREGPT_ROLES:
            raise ValueError(f"the speaker {speaker!r} is none of {', '.join(_SHAREGPT_ROLES)}")
        return {"role": _SHAREGPT_ROLES[speaker], "content": text_in(message, "value")}
    turn, content = message | {"role": text_in(message, "role")}, message.get("content")
    if isinstance(content, list) or (content is None and message.get("tool_calls")):
        return turn
    return turn | {"content": text_in(message, "content")}


def _in_one_piece(turn: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parts := turn.get("content"), list):
        return turn
    texts = (text_in(part if type(part) is dict else {"text": part}, "text") for part in parts)
    return turn | {"content": "".join(texts)}


def _called(turn: dict[str, Any]) -> list[str]:
    """The names of the tools that a turn calls."""
    calls = turn["tool_calls"]
    if not (isinstance(calls, list) and all(type(call) is dict for call in calls)):
        raise ValueError("tool_calls must be a list of objects")
    functions = (call.get("function", call) for call in calls)
    return [text_in(function, "name") for function in functions if type(function) is dict]


def _decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) and value else value
    except (json.JSONDecodeError, RecursionError):
        raise ValueError(f"expected a list in JSON, not {value[:40]!r}") from None
