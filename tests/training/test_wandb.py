import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import wandb

from diloco_sparse import RoundReport
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from tests.training.outputs import wandb_records, wandb_rows

REPORT = RoundReport(
    round=1,
    fragment=0,
    committed=True,
    islands=2,
    contributors=("a", "b"),
    density=0.01,
    payload_bytes=30,
    bytes_sent=40,
    bytes_received=60,
    dense_bytes=8000,
    residual_norm=0.5,
    error_to_movement=3.0,
    error_to_weights=0.1,
    seconds={"exchange": 0.25},
    blocked_seconds=0.5,
)


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def run_file(run: wandb.Run) -> Path:
    return Path(run.settings.sync_file)


@pytest.mark.process
def test_with_no_login_it_runs_offline_and_says_how_to_sync(caplog):
    with start_run(project="p") as run:
        callback = WandbCallback(steps_per_round=8)
        callback(REPORT)
        callback(replace(REPORT, round=2, contributors=()))  # Dense would have moved nothing.
    assert f"wandb sync {run_file(run).parent}" in caplog.text
    row, empty = wandb_rows(run_file(run))
    assert (empty["diloco/bytes"], empty["diloco/dense_bytes"]) == (200, 8000)
    assert (row["diloco/step"], row["diloco/bytes"], row["diloco/dense_bytes"]) == (8, 100, 8000)
    assert (row["diloco/density"], row["diloco/seconds_exchange"]) == (0.01, 0.25)
    assert (row["diloco/error_to_movement"], row["diloco/error_to_weights"]) == (3.0, 0.1)
    metrics = [record.metric for record in wandb_records(run_file(run))]
    axes = {metric.glob_name: metric.step_metric for metric in metrics}
    assert (axes["by_step/*"], axes["by_bytes/*"]) == ("diloco/step", "diloco/bytes")


@pytest.mark.parametrize("host_logs_every", [1, 5, 99])
@pytest.mark.process
def test_a_resume_beside_a_host_trainer_loses_no_rows_and_the_totals_go_on(host_logs_every):
    rows, state = [], None
    for steps in (range(1, 7), range(7, 13)):
        with start_run(project="p") as run:
            callback = WandbCallback(run, steps_per_round=2)
            if state:
                callback.load_state_dict(state)
            for step in steps:
                if step % 2 == 0:
                    callback(replace(REPORT, round=step // 2, committed=False))
                    callback(replace(REPORT, round=step // 2))
                    callback.log({"loss": 1 / step})
                if step % host_logs_every == 0:
                    run.log({"host": step}, step=step)
            state = callback.state_dict()
        rows += wandb_rows(run_file(run))
    hosts = [(row["_step"], row["host"]) for row in rows if "host" in row]
    assert hosts == [(step, step) for step in range(host_logs_every, 13, host_logs_every)]
    columns = ("diloco/step", "diloco/bytes", "diloco/failed_attempts", "by_bytes/loss")
    ours = [tuple(row[key] for key in columns) for row in rows if "by_step/loss" in row]
    assert ours == [(step, 100 * step, step // 2, 1 / step) for step in range(2, 13, 2)]


def test_the_callback_needs_a_run(monkeypatch):
    monkeypatch.setattr(wandb, "run", None)  # wandb keeps the last run that was disabled.
    with pytest.raises(ValueError, match="no wandb run is active"):
        WandbCallback()


@pytest.mark.process
def test_without_the_extra_the_command_names_it():
    hide = "import sys; sys.modules['typer'] = None"
    script = f"{hide}; from diloco_sparse.__main__ import main; main()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "need typer" in line
    assert "pip install 'diloco-sparse[recipes]'" in line
