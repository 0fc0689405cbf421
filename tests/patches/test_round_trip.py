"""Loaded by the stock loader, what is published computes what the trained model does."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from diloco_sparse import Follower, Publisher
from tests.support.architectures import build, load_whole, logits
from tests.support.islands import noise, same_bits

PROCESSOR = '{"image_processor_type": "SomeImageProcessor"}'


def lora(*targets, **options):
    config = {"r": 4, "target_modules": [*targets] or ["q_proj"], **options}
    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**config))


def ia3(model):
    config = peft.IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]
    )
    return peft.get_peft_model(model, config)


def resized(model):
    model.resize_token_embeddings(336, mean_resizing=False)
    return lora()(model)


def beside_another(model):
    model = lora()(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"]))
    return model


def added(model):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


def untied(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def tied(model):
    model.lm_head.weight = model.get_input_embeddings().weight
    return model


WHOLE = {
    "untied by hand": ("llama", untied),
    "tied by hand": ("mixtral", tied),
    "fused experts": ("granitemoe", lambda model: model),
    "multimodal": ("qwen3_5", lambda model: model),
}
ADAPTED = {
    "rsLoRA": ("llama", lora(use_rslora=True, alpha_pattern={"q_proj": 3})),
    "DoRA": ("llama", lora("q_proj", "embed_tokens", use_dora=True)),
    "PiSSA": ("llama", lora(init_lora_weights="pissa")),
    "IA3": ("llama", ia3),
    "transposed weights": ("gpt2", lora("c_attn", fan_in_fan_out=True, bias="all")),
    "biases": ("qwen2", lora(lora_bias=True, bias="lora_only")),
    "tied embedding": ("llama", lora("embed_tokens")),
    "tied head": ("llama", lora("lm_head")),
    "tied adapters": ("llama", lora("embed_tokens", ensure_weight_tying=True)),
    "saved embedding": ("llama", lora(modules_to_save=["embed_tokens"])),
    "saved head": ("llama", lora(modules_to_save=["lm_head"])),
    "saved tie": ("llama", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "trainable tokens": ("llama", lora(trainable_token_indices=[3, 5])),
    "resized": ("llama", resized),
    "beside another": ("llama", beside_another),
    "added by transformers": ("llama", added),
    "experts": ("mixtral", lora(target_modules="all-linear")),
    "renamed head": ("gpt_neox", lora("dense", modules_to_save=["lm_head"])),
    "multimodal head": ("gemma3", lora("q_proj", "lm_head")),
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or peft would ask the Hub for a tokenizer.


def trained(kind, prepare):
    build(kind).save_pretrained("source")
    Path("source/preprocessor_config.json").write_text(PROCESSOR)
    source = load_whole("source", torch.float32)
    source.generation_config.eos_token_id = [7, 8]
    model = prepare(source)
    for index, parameter in enumerate(p for p in model.parameters() if p.requires_grad):
        parameter.data += noise(index, 0.1, parameter.shape)
    return model


def publish(model, **options):
    with Publisher("store", dtype=None, **options) as publisher:
        publisher.publish(model)
    Follower("store", "served").update()


@pytest.mark.parametrize("case", WHOLE | ADAPTED)
def test_a_whole_model(case):
    expected = logits(model := trained(*(WHOLE | ADAPTED)[case]))
    publish(model, merge_adapters=True)
    served = load_whole("served", torch.float32)
    torch.testing.assert_close(logits(served), expected, atol=1e-4, rtol=1e-4)
    assert same_bits(logits(model), expected)
    assert type(served) is type(load_whole("source"))
    assert served.generation_config.eos_token_id == [7, 8]

    # Engines tie by the config alone, whatever tensors there are.
    config = served.config.get_text_config()
    shares = served.get_input_embeddings().weight is served.get_output_embeddings().weight
    assert getattr(config, "tie_word_embeddings", False) == shares
    if config is not served.config:
        assert Path("served/preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize("case", ADAPTED)
def test_an_adapter_alone(case):
    publish(model := trained(*ADAPTED[case]))
    if case == "resized":
        (base := load_whole("source", torch.float32)).resize_token_embeddings(336)
        served = peft.PeftModel.from_pretrained(base, "served")
    else:
        served = peft.AutoPeftModel.from_pretrained("served")
    torch.testing.assert_close(logits(served), logits(model), atol=1e-4, rtol=1e-4)


def test_a_processor_outlasts_the_checkpoint_that_it_came_with():
    model, publisher = trained("gemma3", lambda model: model), Publisher("store", snapshot_every=1)
    publisher.publish(model)
    shutil.rmtree("source")
    model.lm_head.weight.data += 1
    publisher.publish(model)
    assert publisher.flush() == Follower("store", "served").update()
    assert Path("served/preprocessor_config.json").read_text() == PROCESSOR


def test_an_adapters_files_do_not_make_a_merged_model_look_like_one():
    (model := trained("llama", lora())).save_pretrained("checkpoint")
    publish(model, merge_adapters=True, files="checkpoint")
    served = transformers.AutoModelForCausalLM.from_pretrained("served")
    torch.testing.assert_close(logits(served), logits(model), atol=1e-4, rtol=1e-4)
