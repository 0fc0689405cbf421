"""`run publish=`: the followed folder gives the logits of the run's export."""

import peft
import pytest
import torch
from rich.console import Console

from diloco_recipes.config import load_config
from diloco_recipes.experiment import prepare
from diloco_sparse import Follower, Publisher
from tests.support.architectures import build, load_whole, logits
from tests.support.islands import same_bits
from tests.training.runs import train_here


@pytest.fixture
def settings(tiny, tokenizer):
    def for_model(kind):
        build(kind).save_pretrained("start")
        tokenizer.save_pretrained("start")
        return [*tiny, "model=./start", "publish=store", "islands=1", "rounds=2", "sync_every=1"]

    return for_model


@pytest.mark.parametrize(
    ("kind", "more"),
    [("qwen3_moe", []), ("mamba2", []), ("llama", ["lora.rank=2", "lora.publish=merged"])],
)
def test_a_followed_folder_is_the_export(settings, in_process, kind, more):
    train_here([*settings(kind), *more], "run")
    Follower("store", "served").update()
    assert same_bits(logits(load_whole("served")), logits(load_whole("run/model")))


def test_an_adapter_and_an_fp8_copy_are_too(settings, in_process):
    train_here([*settings("llama"), "lora.rank=2"], "lora")
    Follower("store", "adapter").update()
    served, exported = (
        peft.PeftModel.from_pretrained(build("llama"), folder).bfloat16()
        for folder in ("adapter", "lora/model/adapter")
    )
    assert same_bits(logits(served), logits(exported))
    assert not torch.equal(logits(served), logits(build("llama").bfloat16()))

    train_here([*settings("llama"), "publish=codes", "publish_dtype=fp8"], "run")
    Follower("codes", "served").update()
    served, exported = logits(load_whole("served")), logits(load_whole("run/model"))
    assert 0 < (served - exported).norm() < 0.1 * exported.norm()


@pytest.mark.process
@pytest.mark.slow
def test_sharded_experts_are_published_under_their_saved_names(settings, cli):
    cli("run", *settings("mixtral"), "ranks=2")
    Follower("store", "served").update()
    served = load_whole("served")
    assert served.config.architectures == ["MixtralForCausalLM"]
    assert same_bits(logits(served), logits(load_whole("runs/test/model")))


def test_a_sealed_store_is_accepted_with_its_key_only(cli, tiny):
    cli("keygen", "run.key")
    with Publisher("store", key="run.key") as publisher:
        publisher.publish({"w": torch.ones(4)})
    prepare(load_config([*tiny, "publish=store", "key_file=run.key"]), "run", Console(quiet=True))
    assert "publish: wrong key" in cli("run", *tiny, "publish=store", expect=2).stderr
