"""A run under the Trainer publishes its rounds, and the commands read what it records."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from diloco_recipes.cli import app
from diloco_recipes.trainer_runs import read_trainer_run
from diloco_sparse import Bucket, Follower, MismatchError
from tests.support.islands import cluster, free_port

pytestmark = pytest.mark.process

KEY = bytes(range(32))
GOLDEN = Path(__file__).parent / "golden/records-v1.jsonl"


def report(*folders, page, expect=0):
    result = CliRunner().invoke(
        app, ["report", *map(str, folders), "-o", str(page)], env={"COLUMNS": "200"}
    )
    assert result.exit_code == expect, result.output
    return " ".join(result.output.split())


def records(folder):
    return read_trainer_run(folder / "diloco_sparse.jsonl")[1]


def moved(*runs):
    return sum(r.bytes_sent + r.bytes_received for run in runs for r in run.reports)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stopped_run_publishes_its_last_round_sealed(islands, tmp_path, lora):
    options = {"bucket": True, "lora": lora, "max_steps": 10, "eval_strategy": "no"}
    options["diloco"] = {"publish": "store", "key": KEY}
    islands(tmp_path, stop=4, **options)
    follower = Follower(tmp_path / "store", served := tmp_path / "served", key=KEY)
    assert follower.update().step == 2  # The step that overlapped the first round takes another.
    islands(tmp_path, resume=True, **options)
    assert follower.update().step == 4
    (saved,) = tmp_path.glob("west/final/*.safetensors")
    expected = {name: tensor.bfloat16() for name, tensor in load_file(saved).items()}
    torch.testing.assert_close(load_file(served / saved.name), expected, rtol=0, atol=0)
    assert (served / "tokenizer.json").exists()
    with pytest.raises(MismatchError, match="wrong key"):
        Follower(tmp_path / "store", tmp_path / "other", key=bytes(32)).update()


def test_a_resumed_run_is_reported_whole_and_without_an_earlier_one(islands, tmp_path):
    (tmp_path / "east").mkdir()
    shutil.copy(GOLDEN, tmp_path / "east/diloco_sparse.jsonl")
    options = {"bucket": True, "max_steps": 12, "eval_on_start": True}
    before, _ = islands(tmp_path, stop=4, **options)
    after, _ = islands(tmp_path, resume=True, **options)
    arm = records(tmp_path / "east")
    assert {point.step: point.held_out for point in arm.curve} == after.losses
    assert arm.bytes_moved == moved(before, after)
    assert {
        site.notes["held_out"] for site in Bucket(tmp_path / "bucket", read_only=True).sites()
    } == {after.losses[12]}

    output = report(tmp_path, page=tmp_path / "page.html")
    assert f"start {after.losses[0]:.4f}" in output and "not finished" not in output
    assert len(re.findall(rf"visible {after.losses[12]:.4f} [\d.]+ kB", output)) == 2
    page = (tmp_path / "page.html").read_text()
    assert "on 2 islands" in page and "learning_rate" in page and "inner.lr" not in page


def test_stored_records_are_read_as_far_as_they_go(tmp_path):
    def reported(text, expect=0):
        (tmp_path / "diloco_sparse.jsonl").write_text(text)
        return report(tmp_path, page=tmp_path / "page.html", expect=expect)

    whole = GOLDEN.read_text()
    lines = whole.splitlines(keepends=True)
    assert "start 5.7622 visible 5.6841 50.9 kB 58.1x 0.35 plot" in reported(whole)
    assert "has not finished" in reported(whole[:-10])
    assert "start" not in reported("".join(lines[:1] + lines[2:]))
    assert re.search(r"held-out.* reward .*5.6841", reported(whole.replace("_loss", "_reward")))
    assert "needs an eval_strategy" in reported(lines[0], expect=2)
    assert "of a later release" in reported(whole.replace('"version": 1', '"version": 2'), expect=2)


@pytest.mark.slow
def test_the_bytes_of_all_ranks_are_recorded(processes, tiny, tmp_path):
    with cluster(2) as made:
        options = {"lighthouse": f"127.0.0.1:{made.port}", "model": tiny, "max_steps": 8}
        homes = [options | {"name": name, "port": free_port()} for name in ("east", "west")]
        ranks = processes("train", tmp_path, *(h | {"rank": r} for h in homes for r in (0, 1)))
    assert records(tmp_path / "east").bytes_moved == moved(*ranks[:2])


@pytest.mark.slow
def test_the_qlora_recipe_runs_by_the_commands_in_its_header(processes, tiny, tmp_path):
    if not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes, which `make test-all` installs")
    recipe = Path(__file__).parents[3] / "recipes/trainers/with_qlora.py"
    commands = re.findall(r"^python with_qlora.py ([^&\n]*)", recipe.read_text(), re.M)
    arguments = ([*own.split(), f"--model={tiny}", "--lr=2e-3"] for own in commands)
    calls = ({"path": str(recipe), "arguments": own} for own in arguments)
    east, west = re.findall(r"held-out loss (\S+)", "".join(processes("script", tmp_path, *calls)))
    assert east == west and float(east) < 5.5  # Untrained, it is 5.9.
    assert f"{float(east):.4f}" in report(tmp_path / "runs/qlora", page=tmp_path / "page.html")
