"""Full disks and other failures: what is saved, and what the error says."""

import errno
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from diloco_recipes.config import load_config
from diloco_recipes.island import NextToken
from diloco_recipes.models import ModelSize, load_model
from diloco_recipes.outputs import Checkpoints
from diloco_recipes.records import read_records
from diloco_recipes.runs import check_room, claim_folder
from diloco_sparse import DiLoCoError, Publisher, StoreError
from tests.training.outputs import digest
from tests.training.runs import load_checkpoint, train_here

NO_SPACE = os.strerror(errno.ENOSPC)
FULL = Path("/dev/full")
needs_full_device = pytest.mark.skipif(not FULL.exists(), reason="there is no /dev/full")


def claimed(settings: list[str], *folders: str) -> Path:
    """The folder of a run that has not begun, in which a test can lay an obstacle."""
    with claim_folder(load_config(settings), "run") as folder:
        for name in folders:
            (folder / name).mkdir(parents=True)
        return folder


@pytest.mark.process
def test_a_failed_export_keeps_the_model_and_a_resume_trains_no_more(cli, tiny):
    settings = [*tiny, "lora.rank=2"]
    (obstacle := claimed(settings) / "model").touch()  # A folder cannot replace a file.
    (line,) = cli("run", *settings, expect=1).stderr.splitlines()
    assert f"cannot write runs/test/model: {os.strerror(errno.ENOTDIR)}" in line
    assert not list(Path("runs/test").glob("*partial*"))
    spare = Path(re.search(r"the trained model is in (\S+)", line)[1])
    rescued = shutil.move(spare.parent, "rescued") + "/model"

    obstacle.unlink()
    cli("run", *settings)
    assert len(read_records(Path("runs/test/islands/island-0")).trainings) == 4
    tokens = torch.arange(32)[None]
    exported = load_model("runs/test/model")(tokens).logits
    assert load_model(rescued)(tokens).logits.equal(exported)
    adapted = PeftModel.from_pretrained(load_model(load_config(tiny).model), f"{rescued}/adapter")
    torch.testing.assert_close(adapted(tokens).logits, exported, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.process
def test_a_checkpoint_that_cannot_be_written_goes_to_the_temporary_folder(cli, tiny, ranks):
    settings = [*tiny, "islands=1", f"ranks={ranks}", "checkpoint_every=2"]
    checkpoints = claimed(settings, "islands/island-0/checkpoints") / "islands/island-0/checkpoints"
    (checkpoints / "partial").touch()
    (line,) = cli("run", *settings, expect=1).stderr.splitlines()
    assert f"cannot write {checkpoints}: File exists" in line
    spare = Path(re.search(r"the checkpoint is in (\S+), where a resume will find it", line)[1])
    (checkpoints / "partial").unlink()
    assert "resuming from the checkpoint at step 8" in cli("run", *settings).output
    assert not spare.parent.exists()


@needs_full_device
@pytest.mark.process
@pytest.mark.slow
def test_a_full_metrics_file_on_one_rank_saves_every_island(cli, tiny, at_step):
    settings = [*tiny, "ranks=2", "sync_every=[40,4]", "rounds=3"]
    metrics = Path("runs/test/islands/island-0/metrics.jsonl")

    def fill() -> None:
        Path("link").symlink_to(FULL)
        Path("link").replace(metrics)

    at_step(fill, **{"island-0": 1})
    (line,) = cli("run", *settings, expect=1).stderr.splitlines()
    assert f"cannot write {metrics}: {NO_SPACE}" in line
    metrics.unlink()
    assert cli("run", *settings).output.count("resuming from the checkpoint") == 2
    assert digest()


@pytest.mark.process
def test_output_that_cannot_be_printed_saves_every_island(cli, tiny, at_step):
    def fail() -> None:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    at_step(fail, **{"island-0": 6, "island-1": 6})
    assert "cannot print (Broken pipe)" in cli("run", *tiny, "rounds=100000", expect=1).stderr
    assert len(list(Path("runs/test").glob("islands/*/checkpoints/000001"))) == 2


@pytest.fixture
def island(tiny, in_process):
    """Starts or resumes a lone island in this process."""
    return lambda folder: train_here([*tiny, "islands=1", f"publish={folder}-store"], folder)


@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "step"),
    [
        (NextToken, "backward", 7, MemoryError("no room for the batch"), 6),
        (Publisher, "publish", 3, StoreError(f"cannot write /spool: {NO_SPACE}"), 8),
    ],
)
def test_after_any_error_a_resume_ends_with_the_unbroken_runs_bits(
    island, monkeypatch, owner, method, call, error, step
):
    real, calls = getattr(owner, method), []

    def fail_once(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, fail_once)
    with pytest.raises(DiLoCoError, match=str(error)):
        island("broken")
    assert load_checkpoint(Path("broken/islands/island-0/checkpoints"))["position"]["step"] == step
    assert island("broken") == island("unbroken")


def test_a_run_that_starts_again_keeps_its_store_and_another_run_is_refused(island):
    first = island("run")
    shutil.rmtree("run/islands/island-0/checkpoints")
    assert island("run") == first
    shutil.rmtree("run")
    with pytest.raises(DiLoCoError, match="belongs to another run"):
        island("run")


class FillsTheDisk:
    """It can be saved only while the folder holds at most `room` checkpoints."""

    def __init__(self, room: int) -> None:
        self.room = room

    def __reduce__(self):
        if len(list(Path("checkpoints").glob("0*"))) > self.room:
            raise OSError(errno.ENOSPC, NO_SPACE)
        return set, ()


def test_on_a_full_disk_the_older_checkpoint_makes_room_but_never_the_newest():
    folder = Path("checkpoints")
    for step in (1, 2):
        Checkpoints(folder).save({"step": step})
    Checkpoints(folder).save({"step": 3, "x": FillsTheDisk(1)})
    with pytest.raises(StoreError, match=f"partial/state.pt: {NO_SPACE}"):
        Checkpoints(folder).save({"step": 4, "x": FillsTheDisk(0)})
    assert [path.name for path in folder.iterdir()] == ["000003"]
    assert load_checkpoint(folder)["step"] == 3


def test_making_room_keeps_the_newest_that_is_sound_and_one_that_lasts(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    folder = Path("checkpoints")
    *_, newest = [Checkpoints(folder).save({"step": step}) for step in (1, 2)]
    os.truncate(newest / "state.pt", 9)
    with pytest.raises(StoreError, match=NO_SPACE):
        Checkpoints(folder).save({"x": FillsTheDisk(0)})
    assert load_checkpoint(folder)["step"] == 1

    for step in (3, 4, 5):
        Checkpoints(folder).save_elsewhere({"step": step})
    assert load_checkpoint(folder)["step"] == 5
    (spare,) = Path().glob("diloco-sparse-checkpoint-*")
    shutil.rmtree(spare)
    assert load_checkpoint(folder)["step"] == 1


def test_a_last_checkpoint_that_cannot_be_kept_fails_the_run_and_is_rescued(island, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    (folder := Path("run/islands/island-0/checkpoints")).mkdir(parents=True)
    (folder / "partial").touch()
    with pytest.raises(DiLoCoError, match="where a resume will find it"):
        island("run")
    assert load_checkpoint(folder)["position"]["step"] == 16 and Path("run/model").is_dir()


@pytest.mark.parametrize("file", ["run.json", "data.json"])
def test_a_record_that_cannot_be_read_is_not_taken_for_missing(tiny, monkeypatch, file):
    config, read = load_config(tiny), Path.read_bytes
    claimed(tiny)

    def fail(path):
        if path.name == file:
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(OSError, match=file), claim_folder(config, "run"):
        pass


def test_a_run_that_cannot_fit_is_refused_before_it_starts(cli, tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**9, 0, 1000))
    (line,) = cli("run", *tiny, expect=2).stderr.splitlines()
    assert "has 1.0 kB free" in line and "in runs/test for the trained model" in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ([], 4000 + 2 * 2000),
        (["rounds=51"], 4000 + 2 * 2 * 2000),
        (["rounds=500"], 4000 + 2 * 2 * 2000),
        (["outer.optimizer=sgd"], 4000 + 2 * 2400),
        (["outer.momentum=0", "compressor=dense"], 4000 + 2 * 2000),
        (["publish=store"], 4000 + 2 * 2000 + 2000 + 2000),
    ],
)
def test_the_room_that_a_run_needs(monkeypatch, settings, needed):
    def check(free: int) -> None:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: (10**9, 0, free))
        check_room([load_config(["name=test", *settings])], ModelSize(1000, 100))

    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    check(needed)
    with pytest.raises(ValueError, match="too little room"):
        check(needed - 1)
