"""The commands' sites go on at a fork, and their buckets are exported."""

import re
import shutil
from pathlib import Path

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from diloco_recipes.outputs import weights_digest
from diloco_recipes.records import read_records
from tests.test_docs import ROOT, code_blocks
from tests.training.outputs import digest
from tests.training.test_stored_runs import SITE

pytestmark = pytest.mark.process


def loaded(folder):
    return weights_digest(AutoModelForCausalLM.from_pretrained(folder))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def train(cli, background):
    def together(names, *settings):
        others = [background(*settings, f"site.island={name}") for name in names[1:]]
        output = cli(*settings, f"site.island={names[0]}").output
        for other in others:
            other.assert_exits_with(0)
        return output

    return together


@pytest.mark.slow
def test_the_guide_rolls_three_sites_back_removes_one_and_rotates_the_key(cli, train, tiny):
    script = "".join(code_blocks(ROOT / "docs/guides/organisations.md", "sh"))
    lines = re.findall(r"^diloco-sparse ([^#\n]*)", script.replace("\\\n", " "), re.M)
    names, before = ["paris", "london", "tokyo"], None
    for command, *words in (
        line.replace("s3://bucket/", "").replace("'", "").split() for line in lines
    ):
        if command == "run":
            recipe, *words = (word for word in words if "$" not in word)
            small = [setting for setting in tiny if not setting.startswith("name=")]
            train(names, command, recipe, *small, *words)
            before, names = before or contents("run"), names[:2]
        elif command != "trim":
            cli(command, *words, expect=int("new" in words and words[-1] == "run.key"))
    assert contents("run") == before
    assert digest("runs/sites/paris") == digest("runs/sites/london") != digest("runs/sites/tokyo")
    reports = read_records(Path("runs/sites/paris/islands/paris")).reports
    assert [(r.round, len(r.contributors)) for r in reports] == [(4, 2), (5, 2), (6, 2)]
    (aside,) = Path("runs").glob("sites.before-*")
    assert digest(aside / "paris") == digest("runs/sites/tokyo")


@pytest.mark.slow
def test_a_site_goes_on_with_other_settings_and_resumes_there(cli, tiny):
    site = [
        "run",
        *tiny,
        "islands=[east]",
        "site.island=east",
        "fragments=2",
        "inner.schedule=cosine",
    ]
    cli(*site, "site.bucket=run", "publish=store")
    assert "model    round-4" in cli("export", "run").output
    assert loaded("round-4") == digest("runs/test/east")
    assert AutoTokenizer.from_pretrained("round-4").chat_template
    rates = [
        t.metrics["learning_rate"]
        for t in read_records(Path("runs/test/east/islands/east")).trainings
    ]

    assert (
        "new begins at round 2"
        in cli("fork", "run", "new", "--round", "2", "compressor=pulse").output
    )
    site += ["site.bucket=new", "compressor=pulse", "publish=new-store", "data.batch_size=1"]
    assert "has moved to runs/test.before-" in cli(*site).output
    trainings = read_records(Path("runs/test/east/islands/east")).trainings
    assert [t.metrics["learning_rate"] for t in trainings] == rates[2:]
    assert "resuming from the checkpoint at step 16" in cli(*site, "rounds=5").output
    assert "step 11" in cli("follow", "new-store", "served", "--once").output


@pytest.mark.slow
def test_an_adapter_is_exported_alone_or_merged(cli, tiny):
    settings = [*tiny, "lora.rank=2", "fragments=2"]
    ranks = "ranks=2", "parallel=ddp"
    cli("run", *settings, *ranks, "islands=[east]", "site.island=east", "site.bucket=run")
    assert "adapter  round-4" in cli("export", "run").output
    base = tiny[0].removeprefix("model=")
    adapters = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        for folder in ("round-4", "runs/test/east/model/adapter")
    )
    assert len(set(map(weights_digest, adapters))) == 1
    cli("export", "run", tiny[0], "lora.rank=2", "-o", "merged")
    assert loaded("merged") == loaded("runs/test/east/model")
    for wrong, cause in (("lora.alpha=9", "scaling"), ("lora.rank=3", "shape of")):
        assert cause in cli("export", "run", *settings, wrong, "-o", "x", expect=1).stderr


@pytest.mark.slow
def test_a_run_that_pairs_ranks_is_exported_by_its_settings_and_not_forked(cli):
    for name in ("golden", "golden-sgd"):
        shutil.copytree(Path(__file__).parent / name, ".", dirs_exist_ok=True)
    shutil.move("kept", "runs")
    assert digest("runs/site/east") in cli("export", "bucket", *SITE[:-1], "-o", "newest").output
    assert digest("runs/site/east") not in cli("export", *SITE, "--round=1").output
    assert "built as its sites were" in cli("fork", "bucket", "new", expect=2).stderr


@pytest.mark.slow
def test_a_run_with_no_snapshot_is_forked_from_the_model_that_it_began_with(cli, train, tiny):
    train(["east", "west"], "run", *tiny, "islands=[east,west]", "site.bucket=run")
    cli("export", "run", "--round=2")
    Path("run/latest").unlink()
    assert "by model=" in cli("fork", "run", "new", "--round=2", expect=2).stderr
    cli("fork", "run", "new", "--round=2", tiny[0])
    assert loaded("round-2") in cli("export", "new", tiny[0], "-o", "forked").output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "adapter"), [("parallel=ddp", []), ("parallel=fsdp", ["lora.rank=2", "fragments=2"])]
)
def test_sites_with_unequal_ranks_are_exported_and_go_on_at_a_fork(
    cli, background, tiny, first, adapter
):
    def train(url, east, west):
        common = "run", *tiny, *adapter, "islands=[east,west]", f"site.bucket={url}", "max_wait=60"
        other = background(*common, "site.island=west", *west)
        cli(*common, "site.island=east", *east)
        other.assert_exits_with(0)
        assert digest("runs/test/east") == digest("runs/test/west")
        cli("export", url, "-o", f"{url}-alone")
        assert digest("runs/test/east") in cli("export", url, tiny[0], *adapter, "-o", "x").output
        shutil.rmtree("x")
        saved = f"runs/test/east/model/{'adapter' * bool(adapter)}"
        assert same_tensors(f"{url}-alone", saved)

    def same_tensors(*folders):
        one, other = (load_file(next(Path(each).glob("*.safetensors"))) for each in folders)
        return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)

    train("run", ["ranks=2", first], [])
    cli("fork", "run", "new", "--round=2")
    cli("export", "run", "--round=2")
    cli("export", "new", "-o", "forked")
    assert same_tensors("round-2", "forked") and not same_tensors("round-2", "run-alone")
    train("new", [], ["ranks=2", "parallel=fsdp"])
