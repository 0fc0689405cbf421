import codecs
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import yaml

from diloco_recipes.config import load_config
from diloco_recipes.errors import InputError
from diloco_recipes.island import learning_rate
from diloco_recipes.runs import check_folder, claim_folder
from diloco_recipes.schema import Config, flatten
from diloco_sparse import TopK, Visible

RECIPE = "# Mine.\nrounds: 3\nislands: [east, west]\ninner:\n  lr: 1e-6\n\ndata.train: café.txt\n"


def test_arguments_override_the_recipe():
    Path("r.yaml").write_text(RECIPE, encoding="utf-8")
    config = load_config(["r.yaml", "rounds=5", "sync_every=[8,4]", "inner.clip=null"])
    assert (config.rounds, config.island_names, config.inner.lr) == (5, ["east", "west"], 1e-6)
    assert (config.steps_per_round(1), config.inner.clip, config.data.train) == (
        4,
        None,
        "café.txt",
    )


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        RECIPE.replace("\n", "\r").encode(),
        b"---\n" + RECIPE.replace("1e-6", '"0.000001"').encode() + b"outer:\n",
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(saved):
    Path("clean.yaml").write_text(RECIPE, encoding="utf-8")
    Path("saved.yaml").write_bytes(saved)
    assert load_config(["saved.yaml"]) == load_config(["clean.yaml"])


@pytest.mark.parametrize("text", ["007", "no", "1e5", "a #1", "a: b", "[v2]", "a=b"])
def test_text_stays_text(text):
    assert load_config([f"data.train={text}"]).data.train == text
    Path("r.yaml").write_text(f"model: '{text}'")
    assert load_config(["r.yaml"]).model == text


def test_references_are_resolved_after_the_merge(monkeypatch):
    monkeypatch.setenv("ROUNDS", "7")
    monkeypatch.setenv("PLACE", "007")
    recipe = "rounds: ${oc.env:ROUNDS}\nname: r-${seed}\nmodel: ${oc.env:UNSET_MODEL}\n"
    recipe += "wandb:\n  tags: ['${oc.env:PLACE}']\npublish: ${oc.env:UNSET_STORE,null}"
    Path("r.yaml").write_text(recipe)
    config = load_config(["r.yaml", "seed=3", "model=${oc.env:PLACE}/m", "eval_every=${rounds}"])
    assert (config.rounds, config.eval_every, config.name, config.model) == (7, 7, "r-3", "007/m")
    assert (config.wandb.tags, config.publish) == (["007"], None)
    with pytest.raises(InputError, match=r"model=.*'UNSET_MODEL' not found"):
        load_config(["r.yaml"])
    monkeypatch.setenv("UNSET_MODEL", "")
    with pytest.raises(InputError, match=r"model=.*is empty"):
        load_config(["r.yaml"])


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("site.bucket=${oc.env:GIVEN}", "s3://id:abc/hunter2@bucket/run"),
        ("publish=${oc.env:GIVEN}/run", "az://box?sig=hunter2"),
        ("data.train=[a.txt,${oc.env:GIVEN}]", "https://hunter2@example.org/a.txt"),
        ("site.lighthouse=http://me:hunter2@127.0.0.1:1", ""),
        ("s3://id:hunter2@bucket", ""),
        ("wandb.tags=['${oc.env:HF_TOKEN}']", ""),
        ("key_file=${oc.env:HF_TOKEN}", ""),
        ("rounds=${oc.env:GIVEN}", "hunter2"),
        ("compressor=${oc.env:GIVEN}", "hunter2"),
    ],
)
def test_a_secret_is_neither_printed_nor_stored(cli, monkeypatch, setting, value):
    monkeypatch.setenv("GIVEN", value)
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    assert "hunter2" not in cli("run", setting, expect=2).output
    assert not list(Path().iterdir())


@pytest.mark.parametrize("text", ["${HOME}", "a${", r"a\${b}", "1e5", "no"])
def test_a_stored_recipe_keeps_its_text_whichever_release_wrote_it(monkeypatch, text):
    config = Config(name="test", model=text)
    with claim_folder(config, "run") as folder:
        stored = folder / "config.yaml"
    assert load_config([str(stored)]) == load_config([shutil.copy(stored, "copy.yaml")]) == config

    monkeypatch.setenv("STORE", "added")
    stored.write_text(yaml.safe_dump(asdict(config) | {"publish": "${oc.env:STORE}"}))
    assert load_config([str(stored)]) == replace(config, publish="added")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("round=3", "unknown key round; did you mean rounds?"),
        ("lr=3", "did you mean inner.lr or outer.lr?"),
        ("rounds=many", "rounds=many"),
        ("rounds=0", "rounds=0: Expected int >= 1"),
        ("rounds=", "rounds=None: Expected int"),
        ("data.train=", "data.train=: the value is empty; null leaves a key unset"),
        ("inner.lr=nan", "inner.lr=nan"),
        ("inner.lr=inf", "inner.lr=inf"),
        ("data=notes.txt", "data is a section; set a key in it, like data.train"),
        ("compressor=zip", "expected one of ['visible', 'pulse', 'dense', 'topk']"),
        ("visible.precision=int4", "int4"),
        ("visible.max_bytes=2MB", "2MB: Expected float"),
        ("visible.max_bytes=0", "max_bytes must be"),
        ("visible.spacings=8", "unknown key visible.spacings"),
        ("topk.k=0", "topk: "),
        ("islands=two", "islands=two: Expected int | [list]"),
        ("islands=[a,a]", "give each only once"),
        ("islands=[]", "name at least one"),
        ("islands=[a", "not valid YAML"),
        ("name=../up", "name=../up"),
        ("sync_every=[8,0]", "sync_every="),
        ("sync_every=[8,4,2]", "one for each of the 2 islands"),
        ("fragments=3", "must be a multiple of fragments=3"),
        ("fragments=2 fragment_sync_delay=4", "fragment_sync_delay=4: must be below"),
        ("ranks=0", "ranks=0"),
        ("inner.betas=[0.9]", "inner.betas=[0.9]: Expected [list] of length >= 2"),
        ("data.streaming=maybe", "data.streaming=maybe: Expected bool"),
        ("data.streaming=true", "data.train is missing"),
        ("data.columns={'body':'x'}", "data.columns: body is none of text"),
        ("seeds=[0,1]", "seeds is for compare"),
        ("seeds=[0,0]", "give each only once"),
        ("from_scratch=yes lora.rank=8", "adapters need a trained model"),
        ("seed=5000000000", "seed=5000000000"),
        ("lora.targets=q_proj,v_proj", "q_proj,v_proj: Expected [list]"),
        ("lora.alpha=8", "need lora.rank"),
        ("lora.rank=8 publish=store publish_dtype=fp8", "needs lora.publish=merged"),
        ("publish=az://box/run?sig=secret", "publish: settings are saved and logged"),
        ("site.island=east", "needs site.bucket=URL or site.lighthouse"),
        ("site.lighthouse=host:http", "expected HOST:PORT"),
        ("site.lighthouse=10.0..4:29510", "site.lighthouse: 10.0..4:29510: expected HOST:PORT"),
        ("site.lighthouse=host site.island=mars", "one of island-0, island-1"),
        ("site.lighthouse=host site.island=island-0", "needs name="),
        ("model=${HOME}", "a reference looks like ${oc.env:NAME}"),
        ("model=a${", "stands for the text ${"),
        ("missing.yaml", "missing.yaml is not a file"),
        ("rounds=3 stray", "stray: expected key=value"),
        ("gsm8k", "needs a value for data.train"),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_it(cli, arguments, message):
    (line,) = cli("run", *arguments.split(), expect=2).output.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds: 1\nrounds: 2", "line 2: not valid YAML: found duplicate key rounds"),
        ("inner:\n\tlr: 1", "indent with plain spaces"),
        ("# Nothing.", "a recipe is a YAML mapping"),
        ("name:\xa0a\nrounds: 1", "plain spaces"),
        ("- rounds", "a recipe is a YAML mapping"),
        ("inner:\n  rate: 1", "unknown key inner.rate"),
        ("inner:\n  lr: -1", "inner.lr=-1"),
        ("model: {a: b}", "model="),
        ("name: 007", "put text in quotes"),
    ],
)
def test_a_bad_recipe_names_the_cause(text, message):
    Path("r.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(["r.yaml"])


def chained_anchors(count: int, width: int) -> str:
    """A list of anchors, each of which holds `width` aliases of the one before."""
    lists = (f"&a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(count))
    return f"[&a0 x, {', '.join(lists)}]"


@pytest.mark.parametrize(
    "value",
    ["[" * 2000 + "]" * 2000, chained_anchors(12, 10), "[&self [*self]]"],
    ids=["deep lists", "an alias bomb", "a recursive anchor"],
)
def test_a_value_without_bounds_gets_one_line(cli, value):
    Path("r.yaml").write_text(f"islands: {value}")
    for argument in ("r.yaml", f"islands={value}"):
        assert len(cli("run", argument, expect=2).output.splitlines()) == 1


def test_an_alias_may_repeat_a_value():
    recipe = "visible: {precision_by_name: &exact {a: fp32}}\npulse: {precision_by_name: *exact}"
    Path("r.yaml").write_text(recipe)
    assert load_config(["r.yaml"]).pulse.precision_by_name == {"a": "fp32"}


def test_the_first_setting_may_be_longer_than_a_file_name():
    names = [f"a-site-with-a-long-name-{index}" for index in range(16)]
    assert load_config([f"islands=[{','.join(names)}]"]).island_names == names


@pytest.mark.parametrize("text", ['{"status": "COMPLETED"}', "[]", '{"version": "0.8"}'])
def test_another_programs_run_json_is_refused(text):
    Path("runs/test").mkdir(parents=True)
    Path("runs/test/run.json").write_text(text)
    with pytest.raises(InputError, match="is not a run"):
        check_folder(load_config(["name=test"]), "run")


def test_a_folder_that_was_moved_resumes_under_its_new_name():
    with claim_folder(load_config(["name=old"]), "run") as folder:
        pass
    folder.rename("runs/new")
    with claim_folder(load_config(["name=new", "reject_outliers=false"]), "run"):
        assert load_config(["runs/new/config.yaml"]).name == "new"


def test_compressor_settings_reach_the_library():
    config = load_config(["visible.precision_by_name={'*.norm.*': fp32}", "topk.k=64"])
    assert config.rule("visible") == Visible(precision_by_name={"*.norm.*": "fp32"})
    assert config.rule("topk") == TopK(k=64)


@pytest.mark.parametrize("number", ["2e6", "2000000", "2_000_000"])
def test_a_byte_budget_is_read_however_it_is_written(number):
    Path("r.yaml").write_text(f"visible:\n  max_bytes: {number}\n")
    for arguments in (["r.yaml"], [f"visible.max_bytes={number}"]):
        assert load_config(arguments).rule("visible") == Visible(max_bytes=2_000_000)


@pytest.mark.parametrize(
    ("settings", "lr", "momentum"),
    [
        ("outer.optimizer=sgd", 0.7, 0.9),
        ("outer.lr=1", 1, 0.9),
        ("outer.momentum=0", 0.7, 0),
        ("compressor=topk outer.lr=0.5", 0.5, 0),
        ("compressor=topk outer.momentum=0.5", 1, 0.5),
    ],
)
def test_any_outer_key_selects_sgd(settings, lr, momentum):
    expected = {"lr": lr, "momentum": momentum, "nesterov": momentum > 0}
    assert load_config(settings.split()).outer_settings() == expected


def test_the_rate_warms_up_and_decays_by_rounds():
    config = load_config(
        ["rounds=6", "inner.lr=1", "inner.warmup_rounds=2", "inner.schedule=cosine"]
    )
    rates = [learning_rate(config, step, 4) for step in (0, 7, 8, 16, 24, 30)]
    assert rates == pytest.approx([1 / 8, 1, 1, 0.5, 0, 0])
    assert learning_rate(config, 32, 8) == pytest.approx(0.5)


def test_help_leads_to_the_keys_and_each_has_a_meaning(cli):
    assert "diloco-sparse keys" in " ".join(cli("run", "--help").output.split())
    lines = cli("keys").output.splitlines()
    assert load_config(lines[::2]) == Config() and len(lines) == 2 * len(flatten(Config()))
    assert all(len(meaning.strip()) > 10 for meaning in lines[1::2])


def test_a_command_does_not_ask_for_settings_that_it_has_no_use_for():
    settings = ["pretrain", "site.bucket=s3://bucket/run", "islands=[east,west]"]
    with pytest.raises(InputError, match="needs name="):
        load_config(settings, unused=["site.island", "data.train"])
    config = load_config([*settings, "name=mine"], unused=["site.island", "data.train", "name"])
    assert (config.name, config.site.island) == ("mine", "east")
