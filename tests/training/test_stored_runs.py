"""Runs that earlier releases stored. The golden folders are never regenerated.

golden/ holds a model of 140 weights, and a run that was stopped mid-round. golden-sgd/ holds what
the last release with SGD as its default wrote for that model: a site, its bucket, a comparison,
and an island of two ranks. golden-data.json is the data.json of the run in golden/.
"""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

from diloco_recipes.config import load_config
from diloco_recipes.corpus import load_data
from diloco_recipes.errors import InputError
from diloco_recipes.runs import (
    arm_folders,
    as_started,
    check_folder,
    claim_folder,
    file_digest,
)
from tests.training.outputs import digest
from tests.training.runs import load_checkpoint

PAPER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
COMMON = ["model=./model", "data.train=text.txt", "data.seq_len=4", "data.held_out_sequences=2"]
COMMON += ["inner.lr=0.01", "sync_every=2", "device=cpu", "compute=fp32", "wandb.mode=disabled"]
SITE = [*COMMON, "name=site", "islands=[east,west]", "site.bucket=bucket", "site.min_islands=1"]


@pytest.fixture(autouse=True)
def golden(empty_folder):
    for name, runs in (("golden", "stopped"), ("golden-sgd", "kept")):
        shutil.copytree(Path(__file__).parent / name, ".", dirs_exist_ok=True)
        shutil.copytree(runs, "runs", dirs_exist_ok=True)


@pytest.mark.process
def test_a_run_saved_in_format_1_still_resumes(cli):
    saved = load_checkpoint(Path("runs/golden/islands/island-0/checkpoints"))
    output = cli("run", "runs/golden/config.yaml").output
    assert f"resuming from the checkpoint at step {saved['position']['step']}" in output
    assert "round 1 of" not in output
    assert "round 2 of 2" in output
    assert load_config(["runs/golden/config.yaml"]).outer_settings() == PAPER


@pytest.mark.process
def test_two_ranks_resume_from_format_1_and_then_from_their_own_files(cli):
    for rounds in (3, 4):
        output = cli("run", "runs/ranks/config.yaml", f"rounds={rounds}").output
        assert f"resuming from the checkpoint at step {2 * rounds - 2}" in output
        assert f"round {rounds} of" in output and f"round {rounds - 1} of" not in output
    (newest,) = Path("runs/ranks/islands/island-0/checkpoints").iterdir()
    assert {path.name for path in newest.glob("*.pt")} == {"diloco-0.pt", "diloco-1.pt"}


@pytest.mark.process
def test_the_old_command_line_goes_on_under_sgd_and_its_bucket_exports(cli):
    output = cli("run", *SITE, "site.island=east", "rounds=3").output
    assert "outer    SGD, with a rate of 0.7 and momentum 0.9" in output
    assert "round 3 of 3" in output and "round 2 of" not in output
    assert digest("runs/site/east") in cli("export", "-o", "newest", *SITE, "rounds=3").output
    assert "round    3 of 3" in cli("status", "bucket").output


def test_a_run_goes_on_only_with_the_data_that_it_began_with(cli):
    shutil.copy(Path(__file__).parent / "golden-data.json", "runs/golden/data.json")
    config = as_started(load_config(["runs/golden/config.yaml"]))
    with claim_folder(config, "run", load_data(config)):
        pass
    Path("text.txt").write_text(Path("text.txt").read_text()[::-1])
    assert "started with other data" in cli("run", "runs/golden/config.yaml", expect=2).stderr


@pytest.mark.parametrize(("grows", "version"), [(True, 2), (False, 2), (False, 1)])
def test_a_stream_whose_end_has_changed_is_other_data(grows, version):
    config = load_config([*COMMON, "name=new", "data.train=d.jsonl", "data.streaming=true"])
    row = json.dumps({"text": Path("text.txt").read_text()}) + "\n"
    Path("d.jsonl").write_text(row * 80)
    with claim_folder(config, "run", data := load_data(config)):
        if version == 1:
            content = Path("d.jsonl").read_bytes()
            files = [(len(content), xxhash.xxh3_128_hexdigest(content))]
            stored = json.dumps({"version": 1, "checksums": data.checksums(), "files": files})
        else:
            stored = Path("runs/new/data.json").read_text()
    Path("runs/new/data.json").write_text(stored)
    with claim_folder(config, "run", data):
        Path("runs/new/data.json").write_text(stored)
        Path("d.jsonl").write_text(row * 81 if grows else row * 79 + row.replace("a", "b"))
    with (
        pytest.raises(InputError, match="other data"),
        claim_folder(config, "run", load_data(config)),
    ):
        pass


def test_a_change_beyond_a_files_first_gigabyte_is_noticed():
    digests = []
    for end in (b"a", b"b"):
        with Path("sparse").open("wb") as file:
            file.seek(2**30)
            file.write(end)
        digests.append(file_digest(Path("sparse")))
    assert digests[0] != digests[1]


def test_a_site_without_a_folder_takes_the_settings_of_its_bucket():
    west = as_started(load_config([*SITE, "site.island=west"]))
    assert (west.outer_settings(), west.weight) == (PAPER, "equal")
    new = as_started(load_config([*SITE, "site.island=west", "site.bucket=empty"]))
    assert (new.outer_settings(), new.weight) == (None, None)


def test_a_comparison_without_a_pooled_arm_is_reported_against_dense(cli):
    assert "dense's loss" in cli("report", "runs/compared").output


def test_a_stopped_comparison_keeps_its_outer_step_and_its_held_out_text():
    Path("runs/compared/summary.json").unlink()
    repeated = [each for each in COMMON if "held_out" not in each]
    config = as_started(load_config([*repeated, "name=compared", "rounds=2"]))
    check_folder(config, "compare")
    assert [arm.outer_settings() for arm, _ in arm_folders(config, Path())] == [None, PAPER, PAPER]
    assert config.data.held_out_sequences == 2


def test_a_copy_of_stored_settings_still_means_sgd():
    shutil.copy("runs/compared/config.yaml", "copy.yaml")
    assert load_config(["copy.yaml"]).outer_settings() == PAPER
    shutil.copy("runs/golden/config.yaml", "fixed.yaml")
    with pytest.raises(InputError, match=r"unknown key visible\.spacings"):
        load_config(["fixed.yaml"])


def test_a_run_under_the_librarys_own_step_keeps_that():
    with claim_folder(config := load_config(["name=new"]), "run"):
        assert as_started(config) == config
        with pytest.raises(InputError, match=r"was started with outer\.lr=None"):
            check_folder(as_started(load_config(["name=new", "outer.lr=0.7"])), "run")
