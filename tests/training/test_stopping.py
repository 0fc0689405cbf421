"""Signals, crashes and resumes of local runs."""

import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch.distributed.checkpoint as dcp

from diloco_recipes.config import load_config
from tests.training.outputs import alive, arms, digest, kill, read_until, wait_for, wandb_rows
from tests.training.runs import load_checkpoint

pytestmark = [
    pytest.mark.process,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

# One island spends nearly all its time waiting in a round, and the other between rounds.
UNEVEN = ["islands=[quick,slow]", "sync_every=[4,120]", "rounds=2", "inner.schedule=cosine"]
OVERLAP = ["fragments=2", "fragment_sync_delay=1", "weight=tokens"]
RANKS = ["ranks=2", "sync_every=[4,40]"]


def terminate() -> None:
    signal.raise_signal(signal.SIGTERM)


def progress(island: str) -> dict:
    folder = Path("runs/test/islands", island, "checkpoints")
    if any(folder.glob("*/state.pt")):
        return load_checkpoint(folder)["position"]
    state = {"position": {"step": 0, "in_round": False}}
    dcp.load(state, checkpoint_id=max(folder.iterdir()), no_dist=True)
    return state["position"]


@pytest.mark.parametrize(
    "extra",
    [
        pytest.param([*RANKS, *OVERLAP], id="fsdp with overlap"),
        pytest.param(["lora.rank=2"], id="lora", marks=pytest.mark.slow),
        pytest.param([*RANKS, "parallel=ddp"], id="ddp", marks=pytest.mark.slow),
    ],
)
def test_a_run_stopped_mid_round_ends_with_the_unbroken_runs_bits(cli, tiny, at_step, extra):
    settings = [*tiny, *UNEVEN, *extra]
    cli("run", *settings, "name=unbroken")
    config = load_config(settings)
    steps = config.steps_per_round(1)
    at_step(terminate, slow=steps + 15, quick=4 + 4 // config.fragments)
    assert "runs/test/config.yaml" in cli("run", *settings, expect=130).stderr
    assert progress("quick")["step"] == 4 + 4 // config.fragments  # It waits in a round.
    assert progress("slow")["step"] % steps
    if "lora.rank=2" in extra:  # The frozen weights are not saved.
        saved = load_checkpoint(Path("runs/test/islands/slow/checkpoints"))
        assert all("lora_" in name for name in saved["model"])
    assert "resuming from the checkpoint" in cli("run", *settings).output
    assert digest() == digest("runs/unbroken")
    assert len(list(Path("runs/test").glob("islands/*/checkpoints/*"))) == 2


@pytest.mark.slow
def test_after_kill_9_and_a_torn_checkpoint_too(cli, tiny, at_step):
    settings = [*tiny, *UNEVEN, "rounds=3", "checkpoint_every=1"]
    cli("run", *settings, "name=unbroken")
    settings.append("wandb.mode=offline")

    def kill_both_in_round_3() -> None:
        kill("slow")
        wait_for(Path("runs/test/islands/quick/checkpoints/000002").exists)
        kill("quick")

    at_step(kill_both_in_round_3, slow=241)
    assert "was killed by SIGKILL" in cli("run", *settings, expect=1).stderr
    for newest in Path("runs/test").glob("islands/*/checkpoints/000002/state.pt"):
        os.truncate(newest, 1000)
    output = cli("run", *settings).output
    assert "000002 is damaged" in output
    assert "slow: resuming from the checkpoint at step 120" in output
    assert digest() == digest("runs/unbroken")
    assert arms()[0]["dense_bytes"] == arms("runs/unbroken")[0]["dense_bytes"]

    # Round 2 was run twice, and wandb's total goes on from what had really been moved.
    last = sorted(Path("runs/test/islands/slow/wandb").glob("offline*/*.wandb"))[-1]
    totals = [row["diloco/dense_bytes"] for row in wandb_rows(last)]
    assert (totals[0], totals[-1]) == (arms()[0]["dense_bytes"], arms()[0]["dense_bytes"] * 4 / 3)


def test_a_crashed_island_stops_the_rest_and_catches_up_on_a_resume(cli, tiny, at_step):
    at_step(lambda: kill("quick"), slow=135)
    (line,) = cli("run", *tiny, *UNEVEN, expect=1).stderr.splitlines()
    assert "quick was killed by SIGKILL" in line
    assert "islands/quick/island.log" in line
    assert not multiprocessing.active_children()
    cli("run", *tiny, *UNEVEN)
    assert digest()


@pytest.mark.slow
def test_a_dead_rank_ends_its_island_with_one_error(cli, tiny, at_step):
    settings = [*tiny, *UNEVEN, *RANKS, "checkpoint_every=1"]
    at_step(lambda: kill("rank 1 of slow"), slow=55, quick=8)
    (line,) = cli("run", *settings, expect=1).stderr.splitlines()
    assert "rank 1 of slow was killed by SIGKILL" in line
    assert "islands/slow/rank-1.log" in line
    assert not multiprocessing.active_children()
    assert progress("quick")["step"] == 8

    os.truncate("runs/test/islands/quick/checkpoints/000002/__1_0.distcp", 1000)
    output = cli("run", *settings).output
    assert "000002 is damaged" in output
    assert "slow: resuming from the checkpoint at step 40" in output
    assert digest()


@pytest.mark.slow
def test_a_resumed_comparison_keeps_its_finished_arm(cli, tiny, at_step):
    settings = [*tiny, *UNEVEN, "rounds=1"]
    at_step(terminate, slow=5)
    cli("compare", *settings, expect=130)
    assert "dense: already trained" in cli("compare", "runs/test/config.yaml").output
    assert [arm["compressor"] for arm in arms()] == ["pooled", "dense", "visible"]


def test_no_island_outlives_a_command_that_is_killed(background, tiny):
    command = background("run", *tiny, "rounds=100000").process
    wait_for(Path("runs/test/islands/island-1/metrics.jsonl").exists)
    family = psutil.Process(command.pid).parent().children()  # Those of the fork server.
    command.kill()
    assert len(family) == 3
    wait_for(lambda: not alive(family))


@pytest.mark.slow
def test_ctrl_c_leaves_checkpoints_and_no_process(start, tiny):
    command = start("-m", "diloco_sparse", "run", *tiny, "rounds=100000", "wandb.mode=auto")
    read_until(command, "round 2 of")
    family = command.children(recursive=True)
    sockets = [c for process in (command, *family) for c in process.net_connections("tcp")]
    assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}

    os.killpg(command.pid, signal.SIGINT)
    output, _ = command.communicate()
    assert command.returncode == 130
    assert "Traceback" not in output
    assert min(progress(f"island-{index}")["step"] for index in (0, 1)) >= 7
    wait_for(lambda: not alive(family))
