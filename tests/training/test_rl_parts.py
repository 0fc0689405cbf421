"""The policy, the loss, prompts, rewards and versions, each in this process."""

import json
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from diloco_recipes.config import load_config
from diloco_recipes.corpus import Prompt, load_prompts
from diloco_recipes.errors import InputError
from diloco_recipes.grpo import Sampler, first_of, grpo_loss, lineage, log_probs, sample
from diloco_recipes.models import load_model
from diloco_recipes.records import Published
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import load_function
from diloco_sparse import DiLoCoError, Publisher, WaitTimeoutError
from diloco_sparse.patches import Store

PROMPTS = [(1, 2, 3, 4), (5,), (6, 7)]


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    if request.param == "llama":
        return LlamaForCausalLM(LlamaConfig(intermediate_size=16, **sizes)).eval()
    return GPT2LMHeadModel(GPT2Config(**sizes)).eval()


def plain_log_probs(model, prompt, answer, temperature):
    """With no padding and no cache."""
    logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


@pytest.mark.parametrize("length", [1, 5])
def test_the_loss_has_the_gradient_of_grpo_written_plainly(model, length):
    answers = sample(model, PROMPTS, count=12, max_tokens=length, temperature=0.7, stop=[0])
    groups = []
    for prompt, group in zip(PROMPTS, answers, strict=True):
        for tokens, logs, _ in group:
            assert 0 not in tokens[:-1] and (tokens[-1] == 0 or len(tokens) == length)
            plain = plain_log_probs(model, prompt, tokens, 0.7)
            assert logs == pytest.approx(plain.tolist(), abs=1e-5)
        groups.append((prompt, [a._replace(reward=sum(a.tokens) % 3) for a in group]))
    with torch.no_grad():  # The samples are now stale.
        for parameter in model.parameters():
            parameter += 0.03 * torch.randn_like(parameter)

    plain, clipped = 0, []
    for prompt, samples in groups:
        rewards = torch.tensor([float(answer.reward) for answer in samples])
        advantages = (rewards - rewards.mean()) / rewards.std(correction=0)
        for (tokens, logs, _), gain in zip(samples, advantages, strict=True):
            ratio = (plain_log_probs(model, prompt, tokens, 0.7) - torch.tensor(logs)).exp()
            clipped += (ratio * gain > ratio.clamp(0.9, 1.1) * gain).tolist()
            plain -= torch.minimum(ratio * gain, ratio.clamp(0.9, 1.1) * gain).sum()
    assert any(clipped) and not all(clipped)
    losses = grpo_loss(model, groups, temperature=0.7, clip=0.1), plain
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in losses)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_greedy_answers_are_those_of_generate(model):
    answers = sample(model, PROMPTS, count=1, max_tokens=4, temperature=0, stop=[0])
    for prompt, (answer,) in zip(PROMPTS, answers, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, pad_token_id=0)
        assert list(prompt + answer.tokens) == expected[0].tolist()
    again = log_probs(model, PROMPTS, [[answer.tokens] for (answer,) in answers], 1)
    assert again.tolist() == pytest.approx([p for (a,) in answers for p in a.log_probs], abs=1e-5)


def test_prompts_are_read_in_every_form_and_none_held_out_is_trained_on(tokenizer):
    chat = [{"role": "user", "content": "c"}]
    rows = [{"prompt": "a", "n": 1}, {"question": "b"}, {"messages": chat}, {"prompt": chat}]
    lines = "\r\n\r\n".join(json.dumps(row) for row in rows * 3)
    Path("p.jsonl").write_text(lines, encoding="utf-8-sig")
    prompts = load_prompts(DataConfig("p.jsonl", held_out_sequences=1), tokenizer)
    train, held_out = (
        {tokenizer.decode(p.tokens) for p in part} for part in (prompts.train, prompts.held_out)
    )
    assert train | held_out == {"a", "<user>b<eos><assistant>", "<user>c<eos><assistant>"}
    assert not train & held_out
    assert all(prompt.row in rows for prompt in prompts.train)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', "line 2: not JSON"),
        ('{"text": "a"}', "line 1: expected prompt, question or messages; found text"),
        ('{"prompt": ""}', "the prompt is empty"),
        ('{"prompt": {"a": 1}}', "prompt must be text"),
        ('{"prompt": NaN}', "prompt must be text, not NaN"),
        ('{"prompt": "\\ud800"}', "surrogates"),
        ('{"messages": [{"role": "assistant", "content": "4"}]}', "end with the answer"),
        (json.dumps({"prompt": "9" * 200}), "200 tokens, more than data.seq_len=128"),
    ],
)
def test_bad_prompts_are_refused(tokenizer, text, message):
    Path("p.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        load_prompts(DataConfig("p.jsonl"), tokenizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rl.reward=mine.py", "expected file.py:function or module:function"),
        ("rl.reward=other.py:f", "No such file"),
        ("rl.reward=mine.py:g", "mine.py has no function g"),
        ("rl.reward=broken.py:f", "broken.py:f: ZeroDivisionError"),
        ("rl.reward=no_such_module:f", "no_such_module:f: ModuleNotFoundError"),
        ("rl.reward=mine.py:f rl.answer_tokens=8", "prompts come from rows"),
        (
            "rl.reward=mine.py:f data.train=mine.py:f rl.answer_tokens=8",
            "gives no rows: TypeError",
        ),
        ("rl.reward=mine.py:f data.train=null", "needs prompts"),
        ("rl.reward=mine.py:f data.train=tasks/last_digit.py:prompts", "at most 64 tokens in all"),
        ("rl.reward=mine.py:f ranks=2", "an island has one rank"),
        ("rl.reward=mine.py:f lora.rank=2", "lora.rank cannot be used"),
        ("rl.reward=mine.py:f site.lighthouse=127.0.0.1:1 site.island=island-0", "needs publish"),
        ("rl.group_size=4", "need rl.reward"),
    ],
)
def test_bad_settings_get_one_line_and_write_nothing(cli, tiny, settings, message):
    Path("mine.py").write_text("def f(answer, row): return 0")
    Path("broken.py").write_text("1 / 0")
    (line,) = cli("run", *tiny, *settings.split(), expect=2).output.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("row['key']", "raised KeyError: 'key'"),
        ("exit(3)", "raised SystemExit: 3"),
        ("float('nan')", "returned nan, which is not a finite number"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("[1.0]", r"returned \[1.0\]"),
    ],
)
def test_a_bad_reward_is_named_with_its_case(tiny, body, message):
    Path("mine.py").write_text(f"def f(answer, row): return {body}")
    config = load_config([*tiny, "rl.reward=mine.py:f", "rl.answer_tokens=2"])
    with pytest.raises(DiLoCoError, match=f"mine.py:f {message}.*the answer .* to {{'id': 7}}"):
        Sampler(config, load_model(config.model)).groups([Prompt((1, 2), {"id": 7})])


@pytest.mark.parametrize(
    ("answer", "solution", "reward"),
    [
        ("3 + 4 is 7, so she has $1,200.00.", "3+4=<<3+4=7>>7\n#### 1200", 1),
        (r"\boxed{-5}", "#### -5", 1),
        ("9-5", "#### -5", 0),
        ("72, or rather 7", "#### 72", 0),
        ("I cannot say.", "#### 0", 0),
    ],
)
def test_the_reward_for_gsm8k(answer, solution, reward):
    function = load_function("rl.reward", "tasks/gsm8k.py:reward")
    assert function(answer, {"answer": solution}) == reward


def test_only_an_allowed_version_of_the_present_lineage_is_sampled_from():
    weights = {"w": torch.randn(4096, generator=torch.Generator().manual_seed(0))}
    for rounds in ((0, 1, 4, 5, 6), (5,)):  # The second trainer went back to a checkpoint.
        with Publisher("store") as publisher:
            for round in rounds:
                weights["w"][0] += 1
                publisher.publish(weights, round, run="run")
    store = Store("store", None, None)

    def number(*allowed):
        found = first_of(store, range(*allowed), 0.05, lambda: False)
        return found and found.number

    assert [number(0, 2), number(3, 5), number(5, 7), number(2, 4)] == [1, 3, 6, None]
    with pytest.raises(WaitTimeoutError, match="round 6 was not published"):
        number(6, 8)
    start, patched, _, whole = (Published.of(manifest, 8192) for manifest in lineage(store))
    assert start.patch_bytes == start.patch_dense_bytes == 0 < start.snapshot_bytes
    assert 0 < patched.patch_bytes < 1000 < whole.patch_bytes
