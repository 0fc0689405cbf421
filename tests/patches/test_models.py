"""What is served is what was trained: experts, adapters and FP8."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import core_model_loading as loading

from diloco_sparse import Follower, Publisher, Visible
from diloco_sparse.patches.models import unround
from tests.support.architectures import CONFIGS, build, load_whole, logits
from tests.support.islands import Site, alone, noise, same_bits
from tests.support.patches import identical

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def versions(model, *targets, **options):
    """Publish a snapshot and a patch, and have each target follow both."""
    publisher, followers = Publisher("store", **options), [Follower("store", t) for t in targets]
    for step in range(2):
        for index, parameter in enumerate(p for p in model.parameters() if p.requires_grad):
            parameter.data += noise(index, (0.05, 1e-4)[step], parameter.shape)
        publisher.publish(model, run="run")
        assert {publisher.flush()} >= {follower.update() for follower in followers}


@pytest.mark.parametrize("kind", CONFIGS)
def test_rounded_masters_get_their_checkpoints_values_and_changed_ones_stay(kind):
    (built := build(kind)).save_pretrained("saved", max_shard_size="50KB")
    Path("saved/model.fp16.safetensors").write_text("a pointer of Git LFS")
    model, exact = (built.from_pretrained("saved", dtype=torch.float32) for _ in range(2))
    for each in model, exact:
        next(each.parameters()).data.fill_(0.5)
    assert not identical(model.bfloat16().float().state_dict(), exact.state_dict())
    unround(model, torch.bfloat16)
    assert identical(dict(model.named_parameters()), dict(exact.named_parameters()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_folder_is_what_save_pretrained_writes_and_a_module_follows_too(kind):
    model, live = build(kind), build(kind, seed=1).bfloat16()
    versions(model, "served", live)
    copy.deepcopy(model).bfloat16().save_pretrained("saved")
    assert identical(*(load_file(f"{name}/model.safetensors") for name in ("served", "saved")))
    served, saved = (json.loads(Path(n, "config.json").read_text()) for n in ("served", "saved"))
    assert served == saved
    assert same_bits(logits(load_whole("served")), logits(load_whole("saved")))
    assert identical(live.state_dict(), model.bfloat16().state_dict())


def test_a_module_follows_a_store_that_has_its_own_names():
    model, live = build("mixtral"), build("mixtral", seed=1).bfloat16()
    with Publisher("store") as publisher:
        publisher.publish(model.state_dict())
    Follower("store", live).update()
    assert identical(live.state_dict(), model.bfloat16().state_dict())


def test_a_module_follows_tensors_that_are_saved_as_one():
    model, live = build("llama"), build("llama", seed=1).bfloat16()
    for each in (model, live):
        split = ["q_proj.weight", "k_proj.weight", "v_proj.weight"]
        fused = loading.WeightConverter("qkv_proj.weight", split, [loading.Chunk(dim=0)])
        each._weight_conversions = [fused]
    versions(model, "served", live)
    assert any("qkv_proj" in name for name in load_file("served/model.safetensors"))
    assert identical(live.state_dict(), model.bfloat16().state_dict())


def adapted(seed=0, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options)
    torch.manual_seed(seed)
    return peft.get_peft_model(build("llama"), config)


def test_an_adapter_loads_with_peft():
    model, live = adapted(modules_to_save=["norm"]), adapted(1, modules_to_save=["norm"]).bfloat16()
    versions(model, "served", live)
    model.bfloat16().save_pretrained("saved", save_embedding_layers=False)
    names = "served", "saved"
    assert identical(*(load_file(f"{name}/adapter_model.safetensors") for name in names))
    assert not Path("served/config.json").exists()
    served, saved = (peft.PeftModel.from_pretrained(build("llama"), name) for name in names)
    assert same_bits(logits(served), logits(saved)) and same_bits(logits(live), logits(model))


def test_an_adapter_is_merged_if_asked_and_the_trainer_keeps_it():
    model = adapted(modules_to_save=["norm"], use_rslora=True)
    versions(model, "served", merge_adapters=True)
    merged = model.merge_and_unload().bfloat16()
    assert identical(load_whole("served").state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    ("options", "merge", "cure"),
    [
        ({"alora_invocation_tokens": [1]}, True, "publish the adapter itself"),
        ({"init_lora_weights": "pissa_niter_2"}, False, "set merge_adapters=True"),
    ],
)
def test_an_adapter_is_refused_in_a_form_that_cannot_hold_it(options, merge, cure):
    with pytest.raises(ValueError, match=cure):
        Publisher("store", merge_adapters=merge).publish(adapted(**options))


@pytest.mark.parametrize("already", [False, True])
def test_adapted_experts_are_merged_once(already):
    config = peft.LoraConfig(r=2, target_modules="all-linear")
    model = peft.get_peft_model(build("mixtral"), config)
    versions(model, "served")
    if already:
        model.merge_adapter()
    with Publisher("store", merge_adapters=True) as publisher:
        publisher.publish(model, run="run")
    Follower("store", "served").update()  # The folder held the adapter until now.
    merged = model.merge_and_unload().bfloat16()
    assert identical(load_whole("served").state_dict(), merged.state_dict())


def test_an_adapter_that_lacks_some_of_the_training_is_refused():
    (model := adapted()).base_model.model.model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"norm\.weight' is trained, and is no part"):
        Publisher("store").publish(model)


def test_a_module_that_was_loaded_from_other_names_follows():
    model, live = build("mixtral"), build("mixtral", seed=1).bfloat16()
    live._weight_conversions = []  # As after loading a checkpoint that has fused experts.
    versions(model, live)
    assert identical(live.state_dict(), model.bfloat16().state_dict())


def test_named_tensors_in_fp8_get_a_config_that_says_so():
    (model := build("llama")).save_pretrained("start")
    with Publisher("store", dtype=FP8, files="start") as publisher:
        publisher.publish(model.state_dict())
    Follower("store", "served").update()
    assert (logits(load_whole("served")) - logits(model)).norm() < 0.1 * logits(model).norm()


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe", "mamba2"])
def test_fp8_loads_and_has_the_error_of_a_fresh_quantization(kind):
    versions(model := build(kind), "served", dtype=FP8)
    stored = load_file("served/model.safetensors")
    codes = [name for name, tensor in stored.items() if tensor.dtype == FP8]
    assert codes and not any("embed" in name or name.endswith(".gate.weight") for name in codes)
    assert all(stored[f"{name}_scale_inv"].dtype == torch.float32 for name in codes)
    assert ("moe" in kind or kind == "mixtral") == any(".experts.2." in name for name in codes)
    for name, served in load_whole("served").state_dict().items():
        master = model.state_dict()[name]
        assert (served - master).norm() <= 0.03 * master.norm()  # Three mantissa bits give 2.7%.


def fp8_layout(model):
    """The size of a block, the modules that are exempt, and those that are quantized."""
    versions(model, "served", dtype=FP8)
    assert (logits(load_whole("served")) - logits(model)).norm() < 0.2 * logits(model).norm()
    config = json.loads(Path("served/config.json").read_text())["quantization_config"]
    codes = [n for n, t in load_file("served/model.safetensors").items() if t.dtype == FP8]
    quantized = {name.split(".")[-2] for name in codes}
    return config["weight_block_size"][0], config["modules_to_not_convert"], quantized


def test_a_narrow_matrix_stays_in_bf16_with_those_that_engines_fuse_it_to():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 1}
    block, exempt, quantized = fp8_layout(build("llama", **sizes))
    assert block == 128 and quantized == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert {f"model.layers.0.self_attn.{part}_proj" for part in "qkv"} <= {*exempt}


def test_experts_that_stay_in_bf16_are_exempt_under_the_name_that_vllm_gives_them():
    _, exempt, quantized = fp8_layout(build("granitemoe"))
    assert "model.layers.0.block_sparse_moe.experts" in exempt
    assert quantized == {f"{part}_proj" for part in "qkvo"}


def test_a_vision_tower_stays_in_bf16():
    assert not {"fc1", "out_proj"} & fp8_layout(build("gemma3"))[2]


def test_a_scale_changes_only_when_its_block_needs_it():
    weight, served = noise(0, 0.02, (256, 256)), {}
    publisher = Publisher("store", dtype=FP8)
    follower = Follower("store", lambda changes: served.update((c.name, c.tensor) for c in changes))

    def scales():
        publisher.publish({"layers.0.weight": weight})
        assert publisher.flush() == follower.update()
        held = served["layers.0.weight_scale_inv"].clone()
        values = served["layers.0.weight"].float() * held.kron(torch.ones(128, 128))
        torch.testing.assert_close(values, weight, rtol=2**-4, atol=1e-5)
        return held

    first = scales()
    weight *= 1.5
    assert same_bits(scales(), first)
    weight[:128, :128] *= 2
    weight[128:, 128:] = 0
    assert (scales() != first).tolist() == [[True, False], [False, True]]


def test_scales_and_tensors_that_are_marked_fp32_are_not_rounded():
    quantized = {"w.weight": noise(0, 1.0).to(FP8), "w.weight_scale_inv": noise(1, 1.0, (1, 1))}
    with Publisher("quantized") as publisher:
        publisher.publish(quantized)
    Follower("quantized", "first").update()
    assert identical(load_file("first/model.safetensors"), quantized)

    site = Site(alone(), 0, compressor=Visible(precision_by_name={"4.weight": "fp32"}))
    site.diloco.publish_to(Publisher("store"))
    site.train(3).finish()
    Follower("store", "second").update()
    served = load_file("second/model.safetensors")
    assert same_bits(served["4.weight"], site.model[4].weight)
    assert served["0.weight"].dtype == torch.bfloat16
