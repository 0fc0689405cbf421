"""GRPO from end to end, with real islands and rollout workers."""

import signal
import threading
from functools import partial
from pathlib import Path

import pytest

from diloco_recipes.config import load_config
from diloco_recipes.corpus import load_data
from diloco_recipes.errors import StoppedError
from diloco_recipes.grpo import Grpo, Policy
from diloco_recipes.models import load_model
from diloco_recipes.network import serve_lighthouse
from diloco_recipes.records import read_records
from diloco_sparse import DiLoCoError, Publisher
from diloco_sparse.patches import Store
from tests.training.outputs import arms, digest, wandb_rows
from tests.training.runs import load_checkpoint, site, train_here

TASK = """
import os, signal
from pathlib import Path

def prompts():
    return [{"prompt": "x" * (number % 3) + str(number)} for number in range(200)]

calls = 0

def reward(answer, row):
    global calls
    calls += 1
    # Only a worker gets this far: an island scores just the held-out answers.
    faults = (300, os.getpid(), signal.SIGKILL), (900, os.getppid(), signal.SIGTERM)
    for at, victim, number in faults:
        if calls == at and Path("faults").exists():
            try:
                Path("faults", str(at)).mkdir()
            except FileExistsError:
                continue
            os.kill(victim, number)
    return sum(map(str.isdigit, answer)) / max(len(answer), 1)
"""


@pytest.fixture
def grpo(tiny):
    Path("task.py").write_text(TASK)
    return [
        *tiny,
        *("rl.reward=task.py:reward", "data.train=task.py:prompts", "data.batch_size=4"),
        *("rl.group_size=16", "rl.answer_tokens=3", "rl.rollout_prompts=2", "rl.train_prompts=3"),
        *("rounds=8", "inner.lr=2e-3"),
    ]


@pytest.mark.process
def test_the_reward_rises_and_the_patches_are_counted(cli, grpo):
    output = cli("run", *grpo, "wandb.mode=offline").output
    (arm,) = arms()
    start, *_, end = (point["held_out_reward"] for point in arm["curve"])
    (_, first), *_, (_, last) = arm["rl"]["train_reward"]
    assert start < 0.9 < end and 2 * first < last
    assert arm["rl"]["staleness"] == 1
    assert 5 * arm["bytes_moved"] < arm["dense_bytes"]
    assert "patches, each worker" in output and Path("runs/test/reward.png").stat().st_size

    figures, folder = arm["rl"], Path("runs/test")
    manifests = Store(folder / "store", None, None).manifests().values()
    snapshot, *patches = ((folder / "store" / m.items[0].path).stat().st_size for m in manifests)
    assert (figures["snapshot_bytes"], figures["patch_bytes"], len(patches)) == (
        snapshot,
        sum(patches),
        8,
    )
    weights = (folder / "model/model.safetensors").stat().st_size / 4
    assert figures["patch_dense_bytes"] == pytest.approx(8 * 2 * weights, rel=0.02)
    logged = {}
    for row in wandb_rows(*folder.glob("islands/island-0/wandb/offline-run-*/*.wandb")):
        logged |= row
    assert logged["by_step/held_out_reward"] == end and logged["by_step/train_reward"] > first
    assert logged["by_step/patch_bytes"] == figures["patch_bytes"]
    assert logged["by_step/patch_dense_bytes"] == figures["patch_dense_bytes"]


@pytest.mark.slow
@pytest.mark.process
def test_no_kill_or_stop_changes_a_bit(cli, grpo):
    cli("run", *grpo)
    Path("faults").mkdir()
    output = cli("run", *grpo, "name=broken", expect=130).output
    assert output.count("a rollout worker was killed by SIGKILL") == 1
    assert "resuming from the checkpoint" in cli("run", *grpo, "name=broken").output
    assert digest("runs/broken") == digest()
    assert arms("runs/broken")[0]["rl"]["patch_bytes"] == arms()[0]["rl"]["patch_bytes"]


@pytest.mark.slow
@pytest.mark.process
def test_a_reward_that_fails_in_a_worker_ends_the_run_with_a_checkpoint(cli, grpo):
    Path("task.py").write_text(TASK.replace("return sum", "return 1e999 if calls > 400 else sum"))
    output = cli("run", *grpo, "islands=1", "rl.staleness=0", expect=1).output
    assert "error: island-0: rl.reward=task.py:reward returned inf" in output
    assert "saved a checkpoint at step 6" in output and "Traceback" not in output
    (training,) = read_records(Path("runs/test/islands/island-0")).trainings
    assert training.metrics["staleness"] == 0


@pytest.mark.process
def test_workers_that_never_answer_end_in_an_error(grpo, in_process, caplog):
    with pytest.raises(DiLoCoError, match=r"3 rollout workers in a row .* within rl.timeout=0.2"):
        train_here([*grpo, "islands=1", "rl.timeout=0.2", "rl.staleness=0"], "run")
    assert "starting another" in caplog.text


class WorkerInAThread(Policy):
    """Spares the start of an interpreter for each resume."""

    def close(self):
        pass


@pytest.fixture
def island(grpo, in_process, monkeypatch):
    """Starts or resumes a lone island in this process."""
    monkeypatch.setattr("diloco_recipes.grpo.Worker", WorkerInAThread)
    settings = [*grpo, "islands=1", "rounds=3", "sync_every=1", "rl.timeout=20"]
    return partial(train_here, settings, "run")


def saved_step() -> int:
    return load_checkpoint(Path("run/islands/island-0/checkpoints"))["position"]["step"]


def test_a_reward_that_fails_in_the_last_evaluation_loses_no_training(island):
    Path("task.py").write_text(TASK.replace("sum(", "None if Path('end').exists() else sum("))
    with pytest.raises(DiLoCoError, match="returned None"):
        island(lambda step, _: step == 3 and Path("end").touch())
    assert saved_step() == 3
    Path("end").unlink()
    assert island(lambda *_: pytest.fail("it trained again"))


def test_groups_of_equal_rewards_teach_nothing(island):
    Path("task.py").write_text(TASK.replace("return sum", "return 0.1 or sum"))
    island()
    metrics = read_records(Path("run/islands/island-0")).trainings[0].metrics
    assert metrics["teaching_groups"] == metrics["gradient_norm"] == 0


def test_a_site_that_shares_its_prompts_with_no_other_trains_on_all(grpo, in_process, monkeypatch):
    asked = set()

    class Noting(WorkerInAThread):
        def roll_out(self, publication, prompts, seed):
            asked.update(prompt.tokens for prompt in prompts)
            return super().roll_out(publication, prompts, seed)

    monkeypatch.setattr("diloco_recipes.grpo.Worker", Noting)
    Path("task.py").write_text(TASK.replace("range(200)", "range(40)"))
    with serve_lighthouse("127.0.0.1:0", 1) as url:
        alone = [*site(url, "east"), "site.min_islands=1", "publish=store", "sync_every=1"]
        train_here([*grpo, *alone, "rl.group_size=2"], "run")
    assert len(asked) == len(load_data(load_config(grpo)).train) == 32


def test_a_stop_does_not_wait_for_a_frozen_worker(island, monkeypatch):
    def freeze(self, job):
        def roll_out(*request):
            signal.raise_signal(signal.SIGTERM)
            assert killed.wait(20)

        killed = threading.Event()
        self.roll_out, self.close = roll_out, killed.set

    monkeypatch.setattr(WorkerInAThread, "__init__", freeze)
    with pytest.raises(StoppedError):
        island()
    assert saved_step() == 0


@pytest.fixture
def rewind(tiny, monkeypatch):
    """Arranges for another island to publish round 0 again, just before a step of this round."""

    def arrange(round, backward=Grpo.backward):
        def rewind_first(self, step):
            if self.diloco.round == round:
                self.publisher.flush()
                with Publisher("run/store") as other:
                    other.publish(load_model(load_config(tiny).model), 0, run=self.diloco.run_id)
            return backward(self, step)

        monkeypatch.setattr(Grpo, "backward", rewind_first)

    return arrange


def test_an_island_publishes_a_round_that_is_overdue(island, rewind):
    rewind(1)
    assert train_here([*island.args[0], "rl.staleness=0", "rl.timeout=12"], "run")
    manifests = Store("run/store", None, None).manifests()
    assert [manifests[number].step for number in range(3, 7)] == [0, 1, 2, 3]


def test_a_resume_goes_on_though_an_island_that_is_behind_publishes_last(island, rewind):
    Path("task.py").write_text(TASK.replace("sum(", "None if Path('end').exists() else sum("))
    with pytest.raises(DiLoCoError, match="returned None"):
        island(lambda step, _: step == 2 and Path("end").touch())
    Path("end").unlink()
    rewind(2)
    assert island()
    assert len(read_records(Path("run/islands/island-0")).trainings) == 3
