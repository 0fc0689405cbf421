"""All of a chat reaches the tokens and ends in a stop token, or its row is refused."""

import copy
import csv
import importlib.util
import json
import re
from datetime import datetime
from pathlib import Path

import pytest
from transformers import GenerationConfig
from transformers.utils import chat_template_utils

from diloco_recipes.corpus import IGNORED, load_corpus, load_prompts
from diloco_recipes.errors import InputError
from diloco_recipes.models import build_tokenizer
from diloco_recipes.rows import ChatTemplate, read_examples
from diloco_recipes.schema import Config, DataConfig

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
REAL = {f.stem: f.read_text() for f in sorted(FOLDER.glob("*.jinja")) if "_training" not in f.stem}
WITH_TOOLS = {"qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4", "inkling"}
COMMON = sorted(WITH_TOOLS | {"deepseekv3", "gemma", "phi3", "smollm2"})


def user(text):
    return {"role": "user", "content": text}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
CALL = {"id": "123456789", "type": "function", "function": FUNCTION}
RESULT = {"role": "tool", "tool_call_id": "123456789", "content": "18:02"}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
SCHEMA = {"name": "tide", "description": "Gives the tides.", "parameters": PORT}
TOOLS = [{"type": "function", "function": SCHEMA}]
THOUGHTS = [user("Q1"), said("<think>\nR1\n</think>\n\nA1"), user("Q2")]
THOUGHTS += [said("<think>\nR2\n</think>\n\nA2")]
USES_A_TOOL = [user("Q1"), said("", tool_calls=[CALL]), RESULT, said("A2")]
NOW = CALL | {"function": {"name": "now", "arguments": {}}}
TWO_CALLS = [user("Q1"), said("", tool_calls=[CALL, NOW]), RESULT, RESULT, said("A2")]


@pytest.fixture
def using(tokenizer):
    """Gives the tokenizer with a real template, by its name, or with any other."""

    (starting := copy.deepcopy(tokenizer)).add_special_tokens({"bos_token": "<s>"})

    def with_template(template):
        (changed := copy.copy(starting)).chat_template = REAL.get(template, template)
        return changed

    return with_template


def write(*rows):
    Path("d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path("d.jsonl")


def read(row, tokenizer, **columns):
    """The prompt and the target of each text."""
    examples = read_examples(write(row), tokenizer, columns)
    return [(e.text[: e.prompt_length], e.text[e.prompt_length :]) for e in examples]


@pytest.mark.parametrize("names", [COMMON, pytest.param(REAL, marks=pytest.mark.slow)])
def test_every_real_template_keeps_all_of_a_chat_or_refuses_it(using, names):
    chats = {
        "Q1 A1 Q2 A2": ([user("Q1"), said("A1"), user("Q2"), said("A2")], []),
        "S1 Q1 A2": ([{"role": "system", "content": "S1"}, user("Q1"), said("A2")], []),
        "Q1 R1 A1 Q2 R2 A2": (THOUGHTS, []),
        "Q1 Gives Brest 18:02 A2": (USES_A_TOOL, TOOLS),
    }
    kept = {words: set() for words in chats}
    for name in names:
        template = ChatTemplate(using(name))
        for words, chat in chats.items():
            try:
                *_, (text, asked) = texts = list(template.texts(*chat, 1))
            except ValueError as error:
                assert "the model's chat template" in str(error)
                continue
            kept[words].add(name)
            assert all(word in str(texts) for word in words.split()), name
            assert all(text.rstrip().endswith("<eos>") and "@~" not in text for text, _ in texts)
            targets = re.findall(r"\b(?:[QASR][12]|18:02)\b", text[asked:])
            assert targets == (["R2", "A2"] if "R2" in words else ["A2"]), name
    plain, _, reasoning, tools = kept.values()
    assert plain == set(names)
    assert all(name.startswith("gemma4") for name in plain - reasoning)
    assert tools >= WITH_TOOLS


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        (
            "qwen3",
            "assistant\n<think>\nR1\n</think>\n\nA1<|im_end|>\n",
            "assistant\nA1<|im_end|>\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n<think>",
        ),
        (
            "gptoss",
            "analysis<|message|>R1<|end|><|start|>assistant<|channel|>final<|message|>A1<|return|>",
            "Q2<|end|><|start|>assistant<|channel|>analysis<|message|>R2",
        ),
        ("deepseek_r1_distill", "Q1<|Assistant|><think>\nR1\n</think>\n\nA1<|end", "A1<|end"),
        (
            "deepseekv3_v5",
            "Q1<|Assistant|><think>\nR1\n</think>\n\nA1<|end",
            "Q2<|Assistant|><think>",
        ),
    ],
)
def test_each_answers_reasoning_is_in_the_form_in_which_the_model_writes_it(
    using, name, first, second
):
    texts = read({"messages": THOUGHTS}, using(name))
    one, two = ("".join(text).replace("\uff5c", "|") for text in texts)
    assert first in one and second in two and "R1" not in two
    assert texts[0][1] == ""  # With masked prompts, only the last answer counts.


@pytest.mark.parametrize(
    "answer",
    [
        said("A", reasoning_content="R"),
        said("A", thinking="R", reasoning="R"),
        said("A", thought="R"),
        said("<think>R</think>A", reasoning_content="R"),
        said("R\n</think>\n\nA"),
        said([{"type": "thinking", "thinking": "R"}, {"type": "output_text", "text": "A"}]),
        said([{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, {"value": "A"}]),
        {"from": "gpt", "value": [{"type": "text", "content": "A"}], "reasoning": "R"},
        {"role": "model", "parts": [{"text": "A"}], "thinking": "R", "tool_calls": []},
    ],
)
@pytest.mark.parametrize("name", ["qwen3", "deepseekv3"])
def test_reasoning_and_parts_read_alike_in_any_form(using, name, answer):
    ((prompt, target),) = read({"messages": [user("Q"), answer]}, using(name))
    assert re.search(r"<think>\nR\n</think>\n\nA<[^<]*<eos>$", prompt + target)


SHAREGPT = [
    {"from": "human", "value": "Q1"},
    {"from": "function_call", "value": json.dumps(FUNCTION)},
    {"from": "observation", "value": '{"value": 18, "unit": "h"}'},
    {"from": "gpt", "value": "A2"},
]
AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
DATA = RESULT | {"content": {"value": 18, "unit": "h"}}


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT, "tools": json.dumps([SCHEMA])},
        {"messages": [user("Q1"), said(None, function_call=AS_TEXT), DATA, said("A2")]}
        | {"functions": [SCHEMA]},
        {"prompt": [*USES_A_TOOL[:2], DATA], "completion": "A2", "tools": TOOLS},
    ],
)
def test_calls_and_tools_take_the_templates_own_form(using, row):
    messages = [*USES_A_TOOL[:2], RESULT | {"content": SHAREGPT[2]["value"]}, said("A2")]
    expected = using("qwen2_5").apply_chat_template(messages, TOOLS, tokenize=False)
    assert "".join(*read(row, using("qwen2_5"))) == expected + "<eos>"


@pytest.mark.parametrize("function", [FUNCTION, AS_TEXT])
def test_a_template_that_takes_arguments_as_text_gets_them_so(using, function):
    row = {"messages": [user("Q"), said(None, tool_calls=[{"function": function}])]}
    assert 'tide\n```json\n{"port": "Brest"}\n```' in read(row, using("deepseekv3"))[0][1]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q2", "output": "A2", "System": "S", "history": [["Q1", "A1"]]},
        {"question": "Q2", "answer": "A2", "system_prompt": "S", "history": '[["Q1", "A1"]]'},
        {"prompt": "Q2", "completion": "A2", "system": "S", "history": [user("Q1"), said("A1")]},
        {"messages": [user("Q1"), said("A1"), user("Q2"), said("A2")], "system": "S"},
    ],
)
def test_a_rows_system_prompt_and_history_come_first(tokenizer, row):
    prompt = "<system>S<eos><user>Q1<eos><assistant>A1<eos><user>Q2<eos><assistant>"
    assert read(row, tokenizer) == [(prompt, "A2<eos>")]


def test_all_of_a_completion_is_the_target_in_a_table_too(tokenizer):
    with Path("d.csv").open("w", newline="") as file:
        cells = map(json.dumps, ([user("Q1")], [said("A1"), user("Q2"), said("A2")]))
        csv.writer(file).writerows([("prompt", "completion"), cells])
    ((text, asked, *_),) = read_examples(Path("d.csv"), tokenizer)
    assert text[asked:] == "A1<eos><user>Q2<eos><assistant>A2<eos>"


def test_preference_data_trains_once_the_chosen_answer_is_named(tokenizer):
    row = {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[3], "rejected": said("no")}
    with pytest.raises(InputError, match=r"line 1: it compares .* completion: chosen"):
        read(row, tokenizer)
    texts = read(row, tokenizer, prompt="conversations", completion="chosen")
    assert texts == [("<user>Q1<eos><assistant>", "A2<eos>")]


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (
            "qwen3",
            {"messages": [user("Q"), said("A"), user("Q")]},
            "expected an assistant's answer",
        ),
        ("qwen3", {"messages": [user("Q"), said(" ", thinking="R")]}, "expected an assistant's"),
        ("qwen3", {"prompt": "Q", "completion": [user("Q"), said("A")]}, "expected an assistant's"),
        ("qwen3", {"prompt": "Q", "completion": ""}, "the completion is empty"),
        ("qwen3", {"prompt": "Q", "completion": "A", "label": False}, "labelled as a bad one"),
        ("qwen3", {"messages": [user([{"type": "image"}]), said("A")]}, "must be text or reason"),
        ("qwen3", {"messages": [user([{"text": "Q", "note": "N"}]), said("A")]}, "must be text or"),
        ("qwen3", {"messages": [user("Q"), said("A<think>R</think>A")]}, "assistant's text out"),
        ("qwen3", {"messages": [user("A") | {"role": "judge"}, said("A")]}, "judge's text out"),
        ("llama3_1", {"messages": [user("A"), said("A", tool_calls=[CALL])]}, "assistant's text"),
        ("qwen3", {"messages": [user("Q"), said("A")], "label": False}, "labelled as a bad one"),
        ("qwen3", {"messages": [user("Q") | {"functions": "f"}, said("A")]}, "functions out"),
        ("qwen3", {"messages": [user("Q"), said("A", reasoning_details=["R"])]}, "details out"),
        ("gptoss", {"messages": TWO_CALLS}, "leaves tool calls out"),
        ("phi3", {"messages": [user("18:02"), RESULT, said("A")]}, "leaves the tool's text out"),
        ("smollm2", {"messages": [user("tide"), said("A")], "tools": TOOLS}, "leaves tools out"),
        ("gemma", {"instruction": "Q", "output": "A", "system": "S"}, "System role not supported"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(using, template, row, cause):
    with pytest.raises(InputError, match=f"d.jsonl, line 1: .*{cause}"):
        read(row, using(template))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "target"), [("glm4moe", "\n<think></think>\nA<|end|>"), ("llama3_1_v2", "A<|eot_id|>")]
)
def test_the_loss_ends_at_one_of_the_models_stop_tokens(using, name, target, streaming):
    saved = copy.deepcopy(using(name))
    saved.add_tokens(stops := ["<|end|>", "<|eot_id|>"], special_tokens=True)
    saved.save_pretrained("model")
    GenerationConfig(eos_token_id=saved.convert_tokens_to_ids(stops)).save_pretrained("model")
    path = write(*[{"messages": [user("Q"), said("A")]}] * 40)
    config = DataConfig(str(path), None, 1, 256, mask_prompts=True, streaming=streaming)
    labels = load_corpus(config, build_tokenizer(Config(tokenizer="model"))).held_out[0, 1]
    assert saved.decode(labels[labels != IGNORED]).startswith(2 * target)


@pytest.mark.parametrize(
    "template",
    [
        *("llama3_2", "gptoss"),
        "{% set f = '%-d %B %H' %}{{ strftime_now(f) }}{{ messages|list }}",
    ],
)
def test_tokens_are_the_same_on_any_day(using, monkeypatch, template):
    def on(day):
        clock = type("Clock", (), {"now": lambda: day})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        text = read({"messages": [user("Q"), said("A")]}, using(template))
        write({"question": "Q1"}, {"question": "Q2"})
        return text, load_prompts(DataConfig("d.jsonl", None, 1, 999), using(template)).checksums()

    assert (first := on(datetime(2030, 3, 4, 5))) == on(datetime(2041, 6, 7, 8))
    assert re.search("01 Jan 2025|2025-01-01|1 January 00", str(first))


def test_prompts_keep_their_context_or_are_refused(using):
    def prompt(row, template):
        write(row, row | {"history": [["other", "prompt"]]})
        prompts = load_prompts(DataConfig("d.jsonl", None, 1, 999), using(template))
        return min(
            (using(template).decode(p.tokens) for p in prompts.train + prompts.held_out), key=len
        )

    row = {"question": "Q", "system": "S", "tools": TOOLS}
    messages = [{"role": "system", "content": "S"}, user("Q")]
    served = {"add_generation_prompt": True, "tokenize": False}
    render = using("qwen3").apply_chat_template
    assert prompt(row, "qwen3") == render(messages, TOOLS, **served)
    assert prompt({"prompt": THOUGHTS[:3]}, "qwen3") == render(THOUGHTS[:3], **served)
    with pytest.raises(InputError, match="line 1: the model's chat template leaves tools out"):
        prompt(row, "smollm2")
