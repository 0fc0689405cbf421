"""`patch` and `follow`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from diloco_sparse import Publisher
from tests.support.patches import contents, identical


@pytest.fixture
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny[0].partition("=")[2], dtype=torch.float32)


def nudge(model):
    for parameter in model.parameters():
        parameter.data += 2e-6
    return model


def in_bf16(model):
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


@pytest.fixture
def checkpoints(model):
    for name in ("old", "new [bold]"):
        nudge(model).save_pretrained(name, state_dict=in_bf16(model), max_shard_size="40KB")
    assert len(list(Path("old").glob("*.safetensors"))) > 1


def test_create_inspect_and_apply_on_sharded_folders(cli, checkpoints):
    cli("patch", "create", "old", "new [bold]", "-o", "patch")
    assert "16-bit words" in cli("patch", "inspect", "patch").output
    assert cli("patch", "apply", "old", "patch", "-o", "[out]").output == "wrote [out]\n"
    assert contents(Path("[out]")) == contents(Path("new [bold]"))
    assert Path("patch").stat().st_size < sum(map(len, contents(Path("old")).values())) / 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["apply", "new [bold]", "patch", "-o", "out"], "already been applied"),
        (["apply", "old", "cut", "-o", "out"], "cut short"),
        (["apply", "old", "old/config.json", "-o", "out"], "not a diloco_sparse patch"),
        (["apply", "old", "patch", "-o", "old"], "already exists"),
        (["apply", "old", "patch", "-o", "no/out"], "no folder"),
        (["apply", "old", "patch", "-o", "out", "--key", "cut"], "does not hold a key"),
        (["create", "old", "missing", "-o", "out"], "missing"),
        (["create", "old", ".", "-o", "out"], "holds no .safetensors file"),
        (["inspect", "cut"], "cut short"),
        (["inspect", "old"], "old"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(cli, checkpoints, arguments, cause):
    cli("patch", "create", "old", "new [bold]", "-o", "patch")
    Path("cut").write_bytes(Path("patch").read_bytes()[:-9])
    before = sorted(Path().rglob("*"))
    (line,) = cli("patch", *arguments, expect=2 if "--key" in arguments else 1).output.splitlines()
    assert cause in line and sorted(Path().rglob("*")) == before


def test_small_files_that_are_too_much_together_get_one_line(cli, checkpoints, monkeypatch):
    monkeypatch.setattr("diloco_sparse.patches.format.MAX_HEAD", 2**16)
    Path("new [bold]/notes.txt").write_bytes(bytes(2**16))
    (line,) = cli("patch", "create", "old", "new [bold]", "-o", "out", expect=1).output.splitlines()
    assert "attached files take more than" in line and not Path("out").exists()


@pytest.mark.process
def test_follow_with_the_followers_key_until_it_is_stopped(cli, start, model):
    cli("keygen", "islands.key")
    cli("keygen", "followers.key", "--for-followers-of", "islands.key")
    assert "nothing is published" in cli("follow", "store", "served", "--once", expect=1).output
    publisher = Publisher("store", key="islands.key")
    follow = ["follow", "store", "served", "--key", "followers.key"]
    process = start("-m", "diloco_sparse", *follow, "--every", "0.05")
    assert process.stdout.readline() == "nothing is published yet\n"
    for number in (1, 2, 3):
        publisher.publish(nudge(model), 10 * number)
        assert process.stdout.readline().startswith(f"publication {number}: step {10 * number}")
    process.terminate()
    assert process.wait(30) == 0
    assert identical(AutoModelForCausalLM.from_pretrained("served").state_dict(), in_bf16(model))

    assert "wrong key" in cli(*follow[:3], "--once", expect=1).output
    cli(*follow, "--to", "2")
    assert json.loads(Path("served/publication.json").read_text())["step"] == 20
    shutil.rmtree("served")
    assert cli(*follow, "--once").output.startswith("publication 3")


def test_no_followers_key_is_made_up_for_a_run_without_a_key(cli):
    result = cli("keygen", "followers.key", "--for-followers-of", "none", expect=2)
    assert "without a key" in result.output and not Path("followers.key").exists()
