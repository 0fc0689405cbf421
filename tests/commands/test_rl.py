"""GRPO from end to end, with real islands and rollout workers."""

import json
from pathlib import Path

import pytest

from tests.commands.outputs import arms, digest, wandb_rows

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


def test_reward_rises_and_no_kill_or_stop_changes_a_bit(cli, grpo):
    output = cli("run", *grpo, "wandb.mode=offline").output
    (arm,) = arms()
    start, *_, end = (point["held_out_reward"] for point in arm["curve"])
    (_, first), *_, (_, last) = arm["rl"]["train_reward"]
    assert start < 0.9 < end and 2 * first < last
    assert arm["rl"]["staleness"] == 1
    assert 5 * arm["bytes_moved"] < arm["dense_bytes"]
    assert "patches, each worker" in output and Path("runs/test/reward.png").stat().st_size

    rl, folder = arm["rl"], Path("runs/test")
    snapshot, *patches = (file.stat().st_size for file in sorted(folder.glob("store/data/*")))
    assert (rl["snapshot_bytes"], rl["patch_bytes"], len(patches)) == (snapshot, sum(patches), 8)
    weights = (folder / "model/model.safetensors").stat().st_size / 4
    assert rl["patch_dense_bytes"] == pytest.approx(8 * 2 * weights, rel=0.02)
    logged = {}
    for row in wandb_rows(*folder.glob("islands/island-0/wandb/offline-run-*/*.wandb")):
        logged |= row
    assert logged["by_step/held_out_reward"] == end and logged["by_step/train_reward"] > first
    assert logged["by_step/patch_bytes"] == rl["patch_bytes"]
    assert logged["by_step/patch_dense_bytes"] == rl["patch_dense_bytes"]

    Path("faults").mkdir()
    output = cli("run", *grpo, "name=broken", expect=130).output
    assert output.count("a rollout worker was killed by SIGKILL") == 1
    assert "resuming from the checkpoint" in cli("run", *grpo, "name=broken").output
    assert digest("runs/broken") == digest()
    assert arms("runs/broken")[0]["rl"]["patch_bytes"] == rl["patch_bytes"]


def test_a_reward_that_fails_in_a_worker_ends_the_run_with_a_checkpoint(cli, grpo):
    Path("task.py").write_text(TASK.replace("return sum", "return 1e999 if calls > 400 else sum"))
    output = cli("run", *grpo, "islands=1", "rl.staleness=0", expect=1).output
    assert "error: island-0: rl.reward=task.py:reward returned inf" in output
    assert "saved a checkpoint at step 6" in output and "Traceback" not in output
    lines = Path("runs/test/islands/island-0/metrics.jsonl").read_text().splitlines()
    assert [row["figures"]["staleness"] for row in map(json.loads, lines) if "figures" in row] == [
        0
    ]
