"""A run trains a model with its own losses, and exports it as the architecture that it was."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from diloco_recipes.config import load_config
from diloco_recipes.errors import InputError
from diloco_recipes.grpo import grpo_loss, log_probs, sample
from diloco_recipes.models import load_model, router_weight
from diloco_recipes.records import read_records
from diloco_recipes.runs import as_started, check_folder, claim_folder
from diloco_sparse import Follower
from tests.support.architectures import build, load_whole, logits
from tests.support.islands import same_bits
from tests.training.runs import train_here


@pytest.fixture
def run(tiny, tokenizer, in_process):
    def on(model, *settings, folder="run"):
        model.save_pretrained("start")
        tokenizer.save_pretrained("start")
        steps = "islands=1", "rounds=2", "sync_every=1", "compressor=dense"
        train_here([*tiny, "model=./start", *steps, *settings], folder)

    return on


def test_a_multimodal_model_stays_one_and_stops_at_the_token_that_it_learned(run, tokenizer):
    Path("start").mkdir()
    Path("start/processor_config.json").write_text("{}")
    (source := build("qwen3_5")).generation_config.eos_token_id = 9
    run(source, "lora.rank=2", "lora.targets=[q_proj,lm_head]", "lora.publish=merged", "publish=s")
    Follower("s", "served").update()
    for folder in "run/model", "served":
        assert type(model := load_whole(folder)) is type(source)
        assert model.generation_config.eos_token_id == [9, tokenizer.eos_token_id]
        assert Path(folder, "processor_config.json").read_text() == "{}"
    merged = logits(load_whole("run/model", torch.float32))
    adapted = logits(peft.AutoPeftModel.from_pretrained("run/model/adapter"))
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)
    assert not same_bits(merged, logits(source))


def test_a_wrapper_without_a_causal_class_trains_unless_it_would_see_its_targets(run):
    run(source := build("llava"))
    assert type(model := load_whole("run/model", torch.float32)) is type(source)
    assert not same_bits(logits(model), logits(source))
    build("paligemma").save_pretrained("prefix")
    with pytest.raises(InputError, match="cannot be loaded"):
        load_model("prefix")


def test_llama_4_gets_adapters_and_the_balancing_loss_that_its_config_names(run):
    (source := build("llama4_text")).model.layers[0].feed_forward.experts.down_proj.data.zero_()
    run(source, "rounds=1")
    trained = load_whole("run/model", torch.float32)
    routers = (each.model.layers[0].feed_forward.router.weight for each in (source, trained))
    assert not torch.equal(*routers)
    run(source, "rounds=1", "lora.rank=2", folder="adapted")
    adapted = logits(peft.AutoPeftModel.from_pretrained("adapted/model/adapter"))
    merged = logits(load_whole("adapted/model", torch.float32))
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=1e-4)


def test_a_stored_run_of_a_multimodal_model_goes_on_with_the_part_that_it_has(tiny):
    build("qwen3_5").save_pretrained("start")
    config = load_config([*tiny, "model=./start"])
    with claim_folder(config, "run") as folder:
        assert as_started(config).text_only is None
    stored = json.loads((folder / "run.json").read_text())
    del stored["settings"]["text_only"]
    (folder / "run.json").write_text(json.dumps(stored))
    check_folder(config := as_started(config), "run")
    assert type(load_model("start", text_only=config.text_only)).__name__ == "Qwen3_5ForCausalLM"


@pytest.mark.process
def test_sharded_adapters_of_experts_and_of_a_tied_head_are_merged(tiny, tokenizer, cli):
    (source := build("mixtral", tie_word_embeddings=True)).save_pretrained("start")
    tokenizer.save_pretrained("start")
    lora = "lora.rank=2", "lora.targets=[w1,w2,w3,lm_head]", "lora.publish=merged", "publish=s"
    cli("run", *tiny, "model=./start", "islands=1", "ranks=2", "rounds=1", *lora)
    Follower("s", "served").update()
    assert same_bits(logits(load_whole("served")), logits(load_whole("runs/test/model")))
    merged = load_whole("runs/test/model", torch.float32)
    adapted = peft.AutoPeftModel.from_pretrained("runs/test/model/adapter")
    torch.testing.assert_close(logits(adapted), logits(merged), atol=1e-4, rtol=1e-4)
    assert not same_bits(*(each.model.layers[0].mlp.experts.down_proj for each in (merged, source)))


def test_a_new_model_stops_at_its_tokenizers_tokens_and_not_at_its_configs(run, tokenizer):
    (tokenizer := copy.deepcopy(tokenizer)).add_tokens(["<turn>"], special_tokens=True)
    tokenizer.save_pretrained("words")
    turn = tokenizer.convert_tokens_to_ids("<turn>")
    transformers.GenerationConfig(eos_token_id=turn).save_pretrained("words")
    run(build("llama", vocab_size=400), "from_scratch=true", "tokenizer=./words")
    assert load_whole("run/model").generation_config.eos_token_id == [turn, tokenizer.eos_token_id]


def test_a_generation_config_that_transformers_would_not_save_is_exported(run, monkeypatch):
    save = transformers.GenerationConfig.save_pretrained

    def sloppily(config, folder):
        save(config, folder)
        Path(folder, "generation_config.json").write_text('{"temperature": 0.6}')

    monkeypatch.setattr(transformers.GenerationConfig, "save_pretrained", sloppily)
    run(build("llama"))
    assert json.loads(Path("run/model/generation_config.json").read_text())["temperature"] == 0.6


def idle_mixture(weight=0.5, **config):
    """Its experts add nothing, so that only the balancing loss has a gradient at its router."""
    model = build("mixtral", router_aux_loss_coef=weight, **config)
    for tensor in model.model.layers[0].mlp.experts.parameters():
        tensor.data.zero_()
    return model


@pytest.mark.parametrize("always", [False, True])
def test_fine_tuning_balances_the_router_and_reports_the_plain_loss(run, always):
    losses = []
    for weight in 0.0, 0.5:
        run(
            model := idle_mixture(weight, output_router_logits=always),
            "rounds=1",
            folder=f"{weight}",
        )
        trained = load_whole(f"{weight}/model", torch.float32)
        moved = not torch.equal(
            *(each.model.layers[0].mlp.gate.weight for each in (model, trained))
        )
        assert moved == bool(weight)
        records = read_records(Path(f"{weight}/islands/island-0"))
        losses.append(
            [records.evaluations[0].held_out_loss, records.trainings[0].metrics["train_loss"]]
        )
    assert losses[1] == pytest.approx(losses[0])


@pytest.mark.parametrize("always", [False, True])
def test_grpo_balances_the_router(always):
    model, prompts = idle_mixture(output_router_logits=always), [[1, 2, 3], [4]]
    answers = sample(model, prompts, count=2, max_tokens=3, temperature=1, stop=[])
    groups = [
        (prompt, [answer._replace(reward=reward) for reward, answer in enumerate(pair)])
        for prompt, pair in zip(prompts, answers, strict=True)
    ]
    router = model.model.layers[0].mlp.gate.weight
    (found,) = torch.autograd.grad(grpo_loss(model, groups, temperature=1, clip=0.2), router)

    rows = [[*prompt, *answer.tokens] for prompt, pair in groups for answer in pair]
    outputs = [model(torch.tensor([row]), output_router_logits=True) for row in rows]
    gates = (torch.cat([output.router_logits[0] for output in outputs]),)
    balance = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func(gates, 3, 2)
    torch.testing.assert_close(found, torch.autograd.grad(0.5 * 12 * balance, router)[0])


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_text", "jamba", "mamba", "mamba2"])
def test_a_multimodal_or_recurrent_policy_agrees_with_a_plain_pass(kind):
    weight = (model := build(kind)).get_input_embeddings().weight
    found = log_probs(model, [[1, 2, 3], [1]], [[[4, 5, 6], [4]], [[2, 3]]], 1)
    scores = model(torch.arange(1, 6)[None], use_cache=False).logits[0].log_softmax(-1)
    plain = scores[[2, 3, 4, 2, 0, 1], [4, 5, 6, 4, 2, 3]]
    both = [(each, torch.autograd.grad(each.sum(), weight)) for each in (found, plain)]
    torch.testing.assert_close(*both, atol=1e-3, rtol=1e-3)
    [[answer], _] = sample(model, [[1], [1, 2]], count=1, max_tokens=3, temperature=1, stop=[])
    again = log_probs(model, [[1]], [[answer.tokens]], 1).tolist()
    assert answer.log_probs == pytest.approx(again, abs=1e-3)


def test_the_weight_of_the_router_loss_is_found_under_each_of_its_names():
    assert router_weight(build("jetmoe", aux_loss_coef=0.25)) == 0.25
    assert router_weight(build("llama", router_aux_loss_coef=0.25)) == 0  # It has no experts.
