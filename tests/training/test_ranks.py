"""Islands of several ranks, LoRA and publishing, through the commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from diloco_recipes.config import load_config
from diloco_recipes.corpus import Batch, load_corpus
from diloco_recipes.network import serve_lighthouse
from diloco_recipes.records import read_records
from tests.support.islands import free_port
from tests.training.outputs import arms, digest, wandb_rows
from tests.training.runs import needs_torchft, site


def losses(folder: str = "runs/test") -> list[float]:
    return [point["held_out_loss"] for point in arms(folder)[-1]["curve"]]


@torch.no_grad()
def loss_of(model, settings: list[str]) -> float:
    config = load_config(settings)
    corpus = load_corpus(config.data, AutoTokenizer.from_pretrained(config.model))
    return model(**Batch.of(corpus.held_out)._asdict()).loss.item()


def assert_followed(cli, exported) -> None:
    cli("follow", "store", "served", "--once")
    served = AutoModelForCausalLM.from_pretrained("served").state_dict()
    for name, tensor in exported.state_dict().items():
        assert torch.equal(served[name], tensor.bfloat16()), name
    assert AutoTokenizer.from_pretrained("served").eos_token == "<eos>"


@pytest.mark.process
@pytest.mark.slow
def test_two_ranks_train_as_one_does_on_both_their_batches(cli, tiny, monkeypatch):
    shutil.copytree(load_config(tiny).model, "model")
    config = json.loads(Path("model/config.json").read_text())
    config |= {key: 0.0 for key in config if key.endswith("pdrop")}
    Path("model/config.json").write_text(json.dumps(config))
    # Three held-out batches, so one rank is left without a second.
    settings = [*tiny, "model=./model", "compressor=dense", "data.held_out_sequences=10"]
    settings += ["rounds=2", "publish=store", "outer.optimizer=sgd"]
    cli("run", *settings, "data.batch_size=4", "name=one")
    assert_followed(cli, AutoModelForCausalLM.from_pretrained("runs/one/model"))

    for parallel in ("fsdp", "ddp"):
        shutil.rmtree("store")  # A store belongs to one run.
        shutil.rmtree("served")
        cli("run", *settings, "ranks=2", f"parallel={parallel}", f"name={parallel}")
        folder = f"runs/{parallel}"
        assert losses(folder) == pytest.approx(losses("runs/one"), abs=1e-4)
        (arm,), (one,) = arms(folder), arms("runs/one")
        assert arm["bytes_moved"] == pytest.approx(one["dense_bytes"], rel=0.03)
        exported = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
        assert loss_of(exported, settings) == pytest.approx(losses(folder)[-1], abs=1e-5)
        assert_followed(cli, exported)
        assert digest(folder)
        monkeypatch.setitem(sys.modules, "torchft", None)  # DDP tries the other way.
    steps = [len(read_records(island).reports) for island in Path(folder).glob("islands/*")]
    assert steps == [2, 2]
    assert int(max(Path("store/versions").iterdir()).name) == 3  # The start, and two rounds.


@pytest.mark.process
def test_lora_moves_only_the_adapters_and_exports_both_forms(cli, tiny):
    peft = pytest.importorskip("peft")
    settings = [*tiny, "lora.rank=2", "inner.lr=1e-2", "ranks=2", "fragments=2", "rounds=2"]
    cli("run", *settings, "wandb.mode=offline")
    assert losses()[-1] < losses()[0] - 0.02
    merged = AutoModelForCausalLM.from_pretrained("runs/test/model")
    base = AutoModelForCausalLM.from_pretrained(load_config(tiny).model)
    adapted = peft.PeftModel.from_pretrained(base, "runs/test/model/adapter")
    for model in (merged, adapted):
        assert loss_of(model, settings) == pytest.approx(losses()[-1], abs=1e-5)
    (arm,) = arms()
    adapters = sum(p.numel() for name, p in adapted.named_parameters() if "lora" in name)
    first, second, *_ = read_records(Path("runs/test/islands/island-0")).reports
    assert first.dense_bytes + second.dense_bytes == 2 * 4 * adapters
    (log,) = Path("runs/test/islands/island-0/wandb").glob("offline*/*.wandb")
    last = wandb_rows(log)[-1]
    assert (last["diloco/bytes"], last["diloco/dense_bytes"]) == (
        arm["bytes_moved"],
        arm["dense_bytes"],
    )


@needs_torchft
@pytest.mark.process
@pytest.mark.slow
def test_torchrun_starts_one_site_and_the_command_another(cli, start, tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        settings = ["run", *tiny, "ranks=2", "rounds=2", "max_wait=200"]
        east = start(
            "-m", "torch.distributed.run", *options, "-m", "diloco_sparse", *settings,
            *site(url, "east"),
        )  # fmt: skip
        cli(*settings, *site(url, "west"))
        output, _ = east.communicate()
    assert east.returncode == 0, output
    assert output.count("round 2 of 2: 2 of 2 islands") == 1
    assert digest("runs/test/east") == digest("runs/test/west")
    exported = AutoModelForCausalLM.from_pretrained("runs/test/east/model")
    assert loss_of(exported, tiny) == pytest.approx(losses("runs/test/east")[-1], abs=1e-5)


def test_torchrun_needs_a_site_and_as_many_ranks(cli, tiny, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "4")
    for command in ("run", "compare"):
        assert "torchrun starts one site's island" in cli(command, *tiny, expect=2).stderr
    refusal = cli("run", *tiny, *site("127.0.0.1:1", "east"), "ranks=2", expect=2).stderr
    assert "ranks=2, but torchrun started 4" in refusal
