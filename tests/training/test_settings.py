"""The settings of a real fine-tune: accumulation, random weights, streaming and more rounds."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from diloco_recipes.config import load_config
from diloco_recipes.island import build_inner
from diloco_recipes.models import build_model, load_model
from diloco_recipes.records import read_records
from diloco_recipes.runs import as_started
from tests.support.islands import flat
from tests.training.outputs import arms, digest
from tests.training.runs import train_here


def test_accumulation_and_checkpointing_give_the_step_of_one_large_batch(tiny, in_process):
    """The model is built from its config alone, which lets the test turn its dropout off."""
    model = load_config(tiny).model
    AutoConfig.from_pretrained(model, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).to_json_file(
        "a.json"
    )
    Path("d.jsonl").write_text(
        '{"prompt": "a long question, and then", "completion": " no"}\n' * 90
    )
    common = [*tiny, "model=a.json", f"tokenizer={model}", "from_scratch=true", "islands=1"]
    common += ["data.train=d.jsonl", "data.mask_prompts=true", "compressor=dense", "rounds=1"]
    train_here([*common, "data.batch_size=6"], "whole")
    train_here([*common, "data.accumulate=3", "activation_checkpointing=true"], "parts")
    whole, parts = (
        read_records(Path(n, "islands/island-0")).trainings[0] for n in ("whole", "parts")
    )
    for name in ("train_loss", "gradient_norm", "tokens"):
        assert parts.metrics[name] == pytest.approx(whole.metrics[name], rel=1e-4)
    assert load_model("./parts/model").config.attn_pdrop == 0


def test_settings_reach_the_model_and_the_optimizer(tiny):
    config = load_config([*tiny, "inner.betas=[0.8,0.95]", "activation_checkpointing=on"])
    assert (model := build_model(config)).is_gradient_checkpointing
    assert build_inner(model, config.inner)["inner"].defaults["betas"] == (0.8, 0.95)
    first, again, other = (
        flat(build_model(load_config([*tiny, "from_scratch=true", f"seed={seed}"])).parameters())
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_config_without_a_tokenizer_says_so(cli, tiny):
    Path("bare").mkdir()
    shutil.copy(Path(load_config(tiny).model, "config.json"), "bare")
    refusal = cli("run", *tiny, "model=bare", "from_scratch=true", expect=2).stderr
    assert "has no tokenizer; name one with tokenizer=" in refusal


def test_a_finished_island_goes_on_in_its_stream_to_the_bits_of_a_longer_run(tiny, in_process):
    Path("d.jsonl").write_text("".join(f'{{"text": "{n} and {n * n}"}}\n' for n in range(900)))
    common = [*tiny, "islands=1", "data.train=d.jsonl", "data.streaming=true"]
    common += ["fragment_sync_delay=0"]  # A run's last round never overlaps.
    assert train_here([*common, "rounds=2"], "extended") != (long := train_here(common, "long"))
    assert train_here(common, "extended") == long


@pytest.mark.process
@pytest.mark.slow
def test_a_finished_run_is_extended_to_the_bits_of_a_longer_one(cli, tiny):
    """It streams, so that its place in the data is state, on ranks that each have their own."""
    Path("d.jsonl").write_text("".join(f'{{"text": "{n} and {n * n}"}}\n' for n in range(900)))
    common = ["run", *tiny, "data.train=d.jsonl", "data.streaming=true", "output=else where"]
    common += ["ranks=2", "parallel=ddp", "data.accumulate=2", "sync_every=2"]
    common += ["fragment_sync_delay=0"]
    cli(*common, "name=long", "keep_checkpoint=false")
    cli(*common, "rounds=2")
    assert "raise rounds to train on" in cli(*common, "rounds=2", expect=2).stderr
    assert "round 1 of" not in cli(*common).output
    assert digest("else where/test") == digest("else where/long")
    curves = (arms(f"else where/{name}")[0]["curve"] for name in ("test", "long"))
    for extended, long in zip(*curves, strict=True):  # A restart's handshake has a few more bytes.
        assert extended == long | {"bytes_moved": pytest.approx(long["bytes_moved"], abs=200)}
    assert "kept no checkpoint" in cli(*common, "name=long", "rounds=9", expect=2).stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("setting", "delay"),
    [
        ("rounds=5", 1),
        ("sync_every=[8,1]", 0),
        ("fragments=8", 0),
        ("outer.lr=0.7", 0),
        ("max_staleness=0", 0),
        ("fragment_sync_delay=3", 3),
    ],
)
def test_rounds_overlap_a_step_by_default_where_that_keeps_the_loss(setting, delay):
    assert load_config([setting]).delay == delay


def test_a_stored_run_goes_on_with_its_own_delay():
    assert as_started(load_config([]), {"fragment_sync_delay": 0}).delay == 0
