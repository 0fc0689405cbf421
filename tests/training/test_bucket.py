"""The commands through a bucket, which here is a folder. Background commands have no torchft."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.flaky_s3 import FlakyS3
from diloco_recipes.config import load_config
from diloco_recipes.errors import InputError
from diloco_recipes.outputs import weights_digest
from diloco_recipes.records import read_records
from diloco_recipes.runs import check_folder, claim_folder
from tests.training.outputs import arms, digest


def site(island):
    return ["islands=[east,west]", "site.bucket=bucket", "site.lease=2", f"site.island={island}"]


@pytest.mark.process
@pytest.mark.parametrize(
    "more", [["lora.rank=2"], pytest.param(["ranks=2", "fragments=2"], marks=pytest.mark.slow)]
)
def test_sites_end_with_a_local_runs_bits_and_the_bucket_gives_them_too(
    cli, background, tiny, more
):
    cli("keygen", "run.key")
    common = [*tiny, *more, "key_file=run.key", "rounds=3"]
    east = background("run", *common, *site("east"))
    cli("run", *common, *site("west"))
    east.assert_exits_with(0)
    cli("run", *common, "name=local", "islands=[east,west]")
    assert digest("runs/test/east") == digest("runs/test/west") == digest("runs/local")

    assert "round    3 of 3" in cli("export", "-o", "newest", *common, *site("east")[:2]).output
    models = map(AutoModelForCausalLM.from_pretrained, ("newest", "runs/local/model"))
    assert len(set(map(weights_digest, models))) == 1
    assert (
        "never overwritten" in cli("export", "-o", "newest", *common, *site("-"), expect=2).stderr
    )

    status = cli("status", "bucket", "--key", "run.key").output
    assert "round    3 of 3" in status and "finished" in status
    assert re.search(r"east +left +3 +0 of \d +[\d,]+ +[\d.]+ kB +[\d.]+ kB +\d\.\d{4}", status)
    assert "key" in cli("status", "bucket", expect=1).stderr
    assert "wrong key" in cli("run", *tiny, *site("east"), "name=x", expect=2).stderr


@pytest.mark.process
@pytest.mark.slow
def test_a_site_of_one_rank_trains_with_one_under_fsdp(cli, background, tiny):
    east = background("run", *tiny, "rounds=3", "ranks=2", "parallel=fsdp", *site("east"))
    cli("run", *tiny, "rounds=3", *site("west"))
    east.assert_exits_with(0)
    assert digest("runs/test/east") == digest("runs/test/west")


@pytest.mark.process
@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["lora.rank=2", "fragments=2", "outer.lr=0.7"]])
def test_a_site_comes_back_with_other_ranks(cli, tiny, more):
    common = ["run", *tiny, *more, *site("east"), "site.min_islands=1", "keep_checkpoint=true"]
    lives = ["ranks=2", "parallel=fsdp"], ["ranks=1"], ["ranks=3", "parallel=fsdp"], ["ranks=2"]
    for number, life in enumerate(lives, 1):
        cli(*common, *life, f"rounds={2 * number}")
        cli("export", "bucket", *tiny, *more, "-o", f"after-{number}")
    log = Path("runs/test/east/islands/east/island.log").read_text()
    assert log.count("resuming from the checkpoint") == 3 and "it took a" not in log
    models = map(AutoModelForCausalLM.from_pretrained, ("after-4", "runs/test/east/model"))
    assert len(set(map(weights_digest, models))) == 1
    assert not [*Path("runs").rglob("whole.pt")]


@pytest.mark.process
@pytest.mark.slow
def test_a_site_is_added_and_one_comes_back_without_its_disk(cli, background, tiny):
    common = ["run", *tiny, "rounds=100000", "eval_every=100000", "balance_steps=true"]
    common += ["inner.schedule=cosine", "site.snapshot_every=5", "site.min_islands=1"]
    east = background(*common, *site("east"))
    east.await_output("round 3 of")
    longer = [*common, *site("north"), "islands=[east,west,north]"]
    north = background(*longer)
    east.await_output("the rest go to north")
    north.await_output("the rest go to east")
    status = cli("status", "bucket").output
    assert "left     about" in status and re.search(r"north +(running|waiting)", status)
    assert "east is running" in cli("doctor", *tiny, *site("east"), expect=1).output

    north.process.terminate()
    north.assert_exits_with(130)
    shutil.rmtree("runs/test/north")
    north = background(*longer)
    north.await_output("2 of 3 islands")
    for command in (east, north):
        command.process.terminate()
        command.assert_exits_with(130)
    shares = [re.findall(r"trains on (\d+) of its (\d+)", c.output)[-1] for c in (east, north)]
    assert sum(int(share) for share, _ in shares) == int(shares[0][1])
    assert read_records(Path("runs/test/north/islands/north")).reports[0].healed
    saved = json.loads(Path("runs/test/east/islands/east/sites.json").read_text())
    assert saved["places"] == {"north": 2}


@pytest.mark.process
@pytest.mark.slow
def test_a_site_that_comes_after_the_end_gets_the_model_unless_it_has_another_stream(cli, tiny):
    """A stream has no size, so sites with different ones cannot be weighted by default."""
    common = ["run", *tiny, "site.min_islands=1", "data.streaming=true"]
    for name, start in (("same", 0), ("other", 1000)):
        rows = (f'{{"text": "{n} and {n * n}"}}\n' for n in range(start, start + 300))
        Path(f"{name}.jsonl").write_text("".join(rows))
    for name in ("east", "west"):
        cli(*common, *site(name), "data.train=same.jsonl")
    refusal = cli(*common, *site("west"), "data.train=other.jsonl", "output=else", expect=1)
    assert "give all weight=equal" in refusal.stderr and "step 0" not in refusal.output
    assert digest("runs/test/east") == digest("runs/test/west")
    assert [point["step"] for point in arms("runs/test/west")[0]["curve"]] == [16]


def test_a_resume_may_add_sites_but_not_reorder_them():
    def config(islands):
        return load_config(["name=test", *site("east"), f"islands={islands}"])

    with claim_folder(config("[east,west]"), "run"):
        check_folder(config("[east,west,north]"), "run")
        with pytest.raises(InputError, match="was started with islands"):
            check_folder(config("[north,east,west]"), "run")


def test_doctor_passes_a_folder_and_fails_a_store_without_create_only_puts(cli, monkeypatch):
    assert "Mbit/s up" in cli("doctor", "name=test", *site("east")).output
    assert [path.name for path in Path("bucket").rglob("*") if path.is_file()] == ["probe"]
    with FlakyS3() as server:
        server.faults.ignores_conditions = True
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        settings = ["name=test", *site("east"), "site.bucket=s3://bucket/run"]
        assert "FAIL  key" in cli("doctor", *settings, expect=1).output
        assert "there is no key" in cli("run", *settings, expect=2).stderr
        settings.append("key_file=none")
        assert "FAIL  bucket" in cli("doctor", *settings, expect=1).output
        assert "create-only" in cli("run", *settings, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "nowhere"], "nowhere holds no run"),
        (["export", "-o", "model"], "site.bucket"),
        (["export", "-o", "model", "name=test", "site.bucket=nowhere"], "holds no run"),
        (["compare", "name=test", *site("east")], "use run between sites"),
        (["run", "name=test", *site("east"), "site.lighthouse=127.0.0.1:1"], "give only one"),
        (["run", "site.bucket=s3://me:secret@bucket/run"], "give credentials"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(cli, arguments, cause):
    assert cause in cli(*arguments, expect=2).stderr
    assert not list(Path().iterdir())
