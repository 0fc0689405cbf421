"""`lighthouse`, `keygen` and `run` as one island of several, all on loopback."""

import re
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from diloco_recipes import config as keyfile
from diloco_recipes.config import load_config
from diloco_recipes.corpus import load_data
from diloco_recipes.errors import InputError
from diloco_recipes.launch import Job
from diloco_recipes.network import serve_lighthouse
from diloco_recipes.records import read_records
from diloco_recipes.rows import python_reference
from diloco_recipes.runs import claim_folder
from diloco_recipes.sites import SiteData
from diloco_sparse import DiLoCoError
from tests.support.islands import free_port
from tests.training.outputs import arms, digest, kill, wait_for, wandb_rows
from tests.training.runs import load_checkpoint, needs_torchft, site

pytestmark = needs_torchft


def next_weight(folder):
    """The weight that a site would give its next update, from what it has learnt of the others."""
    config = load_config([f"{folder}/config.yaml"])
    index = config.island_names.index(config.site.island)
    return SiteData(Job(config, load_data(config), None, Path(folder), index=index)).weight(4)


@pytest.mark.process
@pytest.mark.slow
def test_a_site_that_is_killed_rejoins_and_the_key_is_written_nowhere(
    cli, background, tiny, at_step
):
    cli("keygen", "run.key")
    address = f"127.0.0.1:{free_port()}"
    options = ["--min-islands=2", "--heartbeat-timeout=2"]
    lighthouse = background("lighthouse", address, *options)
    lighthouse.await_output(f"lighthouse at http://{address}")
    common = ["run", *tiny, "rounds=30", "eval_every=15", "checkpoint_every=3"]
    common += ["key_file=run.key", "wandb.mode=offline"]
    east = background(*common, *site(address, "east"))

    at_step(lambda: kill("west"), west=20)
    assert "west was killed by SIGKILL" in cli(*common, *site(address, "west"), expect=1).stderr
    key = Path("run.key").read_text().strip()
    saved = {path: path.read_bytes() for path in Path("runs/test/west").rglob("state.pt")}
    assert saved

    assert "resuming from the checkpoint" in cli(*common, *site(address, "west")).output
    east.assert_exits_with(0)
    assert digest("runs/test/east") == digest("runs/test/west")
    # Both sites measure the same weights on the same text, so neither's curve shows the absence.
    east_last, west_last = (
        read_records(Path("runs/test", name, "islands", name)).evaluations[-1].held_out_loss
        for name in ("east", "west")
    )
    assert east_last == pytest.approx(west_last, abs=1e-5)

    saved |= {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}
    for path, content in {**saved, "output": east.output.encode()}.items():
        assert key.encode() not in content, path
        assert bytes.fromhex(key) not in content, path

    lighthouse.process.terminate()
    lighthouse.assert_exits_with(0)


@pytest.mark.process
def test_sites_divide_the_same_data_and_each_text_counts_by_its_size(cli, background, tiny):
    """East and west have one text, and north has another."""
    Path("own.txt").write_text(python_reference().text[40_000:48_000], encoding="utf-8")
    Path("same.txt").write_text(python_reference().text[:1_500], encoding="utf-8")
    common = ["run", *tiny, "data.train=same.txt", "data.held_out_sequences=2", "rounds=3"]
    three = ["islands=[east,north,west]", "site.min_islands=3"]
    with serve_lighthouse("127.0.0.1:0", 3) as url:
        others = [background(*common, *site(url, name), *three) for name in ("east", "west")]
        north = [*common, *site(url, "north"), *three, "data.train=own.txt", "wandb.mode=offline"]
        output = cli(*north).output
        for command in others:
            command.assert_exits_with(0)

    east, north, west = (arms(f"runs/test/{name}")[0]["site"] for name in ("east", "north", "west"))
    assert north["share"] == north["items"]
    assert f"this site trains on all {north['items']} of its sequences" in output
    assert east["share"] + west["share"] == east["items"] and abs(east["share"] - west["share"]) < 3
    weights = [next_weight(f"runs/test/{name}") for name in ("east", "north", "west")]
    assert weights[0] == weights[2]
    assert 2 * weights[0] / weights[1] == pytest.approx(east["items"] / north["items"])
    assert east["held_out_checksum"] == west["held_out_checksum"] != north["held_out_checksum"]
    assert (east["other_held_out"], north["other_held_out"]) == (["north"], ["east", "west"])
    assert "the held-out data differs at east, west" in output
    rows = wandb_rows(*Path("runs/test/north").glob("islands/north/wandb/offline*/*.wandb"))
    charted = [(key, row["diloco/step"]) for row in rows for key in row if "by_step/held" in key]
    assert charted == [("by_step/held_out_loss_at_north", step) for step in (0, 4, 8, 12)]


@pytest.mark.process
@pytest.mark.slow
def test_a_site_that_cannot_export_resumes_without_the_others(cli, background, tiny):
    """With one text at both sites, and many passes over it, the bits are those of a local run."""
    Path("short.txt").write_text(python_reference().text[:1_500], encoding="utf-8")
    common = ["run", *tiny, "data.train=short.txt", "data.held_out_sequences=2", "max_wait=200"]
    cli(*common, "name=local")
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        with claim_folder(load_config([*common[1:], *site(url, "west")]), "run") as folder:
            (folder / "model").touch()  # A folder cannot replace a file.
        east = background(*common, *site(url, "east"))
        (line,) = cli(*common, *site(url, "west"), expect=1).stderr.splitlines()
        assert "cannot write runs/test/west/model: " in line
        shutil.rmtree(Path(re.search(r"the trained model is in (\S+)", line)[1]).parent)
        east.assert_exits_with(0)
        (folder / "model").unlink()
        cli(*common, *site(url, "west"))
    assert digest("runs/test/west") == digest("runs/test/east") == digest("runs/local")


@pytest.mark.process
@pytest.mark.slow
def test_a_site_of_another_run_is_refused_and_the_run_goes_on(cli, background, tiny):
    common = ["run", *tiny, "site.min_islands=1", "rounds=100000", "eval_every=100000"]
    with serve_lighthouse("127.0.0.1:0", 1) as url:
        east = background(*common, *site(url, "east"))
        east.await_output("round 2 of")
        refusal = cli(*common, *site(url, "west"), "name=other", expect=1).stderr
        folder = Path("runs/test/east/islands/east")
        reached = read_records(folder).reports[-1].round
        wait_for(lambda: read_records(folder).reports[-1].round > reached + 2)
        east.process.terminate()
        east.assert_exits_with(130)
    (line,) = refusal.splitlines()
    assert "run's name" in line and "other" in line and "test" in line
    assert (
        load_checkpoint(Path("runs/other/west/islands/west/checkpoints"))["position"]["step"] == 4
    )
    assert not any("west" in report.contributors for report in read_records(folder).reports)


@pytest.mark.process
def test_a_site_left_alone_saves_and_gives_up_after_max_wait(cli, tiny):
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        result = cli("run", *tiny, *site(url, "east"), "max_wait=1", expect=75)
    assert "max_wait" in result.stderr
    assert "no key" not in result.output
    saved = load_checkpoint(Path("runs/test/east/islands/east/checkpoints"))
    assert (saved["position"]["step"], saved["diloco"]["inner_steps"]) == (4, 4)
    assert all(torch.isfinite(tensor).all() for tensor in saved["model"].values())


@pytest.mark.process
@pytest.mark.slow
def test_a_site_that_starts_before_the_lighthouse_waits_for_it(cli, tiny):
    address = f"127.0.0.1:{free_port()}"
    arguments = ["run", *tiny, *site(address, "east"), "site.min_islands=1"]
    assert (
        f"waiting for the lighthouse at {address}"
        in cli(*arguments, "max_wait=1", expect=75).stderr
    )

    log = Path("runs/test/east/islands/east/island.log")
    log.write_text("")

    def start_late() -> None:
        wait_for(lambda: "for the lighthouse" in log.read_text())
        stack.enter_context(serve_lighthouse(address, 1))

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        pool.submit(start_late)
        assert "round 4 of 4: 1 of 2 islands" in cli(*arguments, "max_wait=120").output


@pytest.mark.parametrize(
    "remote",
    [
        site("127.0.0.1:1", "east"),
        ["site.bucket=s3://bucket/run", "site.island=island-0"],
        ["publish=s3://bucket/store"],
    ],
)
def test_weights_leave_the_machine_only_with_a_key_or_the_word_none(cli, monkeypatch, remote):
    monkeypatch.setattr(keyfile, "is_loopback", lambda host: False)
    config = load_config(["name=test", *remote])
    with pytest.raises(InputError, match=r"no key.*keygen"):
        keyfile.read_key_to_train(config)
    cli("keygen", "run.key")
    monkeypatch.setenv("DILOCO_SPARSE_KEY_FILE", "run.key")
    assert keyfile.read_key_to_train(config).hex() == Path("run.key").read_text().strip()
    assert keyfile.read_key_to_train(replace(config, key_file="none")) is None


@pytest.mark.parametrize("says", [{}, {"west": "hello"}, {"west": '[["a","b"],-1]'}])
def test_a_contributor_that_does_not_say_what_data_it_has_stops_the_site(tiny, says):
    config = load_config([*tiny, "islands=[east,west]", "site.bucket=bucket", "site.island=east"])
    (job := Job(config, load_data(config), None, Path("run"))).folder.mkdir(parents=True)
    with pytest.raises(DiLoCoError, match="'west' does not say what data it has"):
        SiteData(job).hear(SimpleNamespace(contributors=("east", "west"), introductions=says))


def test_a_lighthouse_names_a_port_that_is_taken(cli):
    with serve_lighthouse("127.0.0.1:0", 1) as url:
        assert "cannot listen on" in cli("lighthouse", url, "--min-islands=1", expect=2).stderr


def test_a_key_is_private_and_never_overwritten(cli):
    output = cli("keygen", "run.key").output
    key = Path("run.key").read_text()
    assert key.strip() not in output
    assert stat.S_IMODE(Path("run.key").stat().st_mode) == 0o600
    assert "never overwritten" in cli("keygen", "run.key", expect=2).stderr
    assert Path("run.key").read_text() == key
