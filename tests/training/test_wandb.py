import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import wandb

from diloco_sparse import RoundReport
from diloco_sparse.integrations.wandb import WandbCallback, start_run
from tests.support.islands import Site, alone, nesterov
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
        callback.log({"loss": 1.0, "a*b": 2.0})
    assert f"wandb sync {run_file(run).parent}" in caplog.text
    row, empty = wandb_rows(run_file(run))
    assert (empty["diloco/bytes"], empty["diloco/dense_bytes"]) == (200, 8000)
    assert (row["diloco/step"], row["diloco/bytes"], row["diloco/dense_bytes"]) == (8, 100, 8000)
    assert (row["diloco/density"], row["diloco/seconds_exchange"]) == (0.01, 0.25)
    assert (row["diloco/error_to_movement"], row["diloco/error_to_weights"]) == (3.0, 0.1)
    metrics = [record.metric for record in wandb_records(run_file(run))]
    axes = {metric.name: metric.step_metric for metric in metrics}
    assert (axes["by_step/loss"], axes["by_bytes/loss"]) == ("diloco/step", "diloco/bytes")


@pytest.mark.process
def test_with_a_login_and_no_answer_it_runs_offline_too(caplog, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        wandb.teardown()
        with start_run(project="p", settings=wandb.Settings(init_timeout=1)) as run:
            WandbCallback()(REPORT)
        wandb.teardown()
    assert run.settings.mode == "offline" and "wandb cannot be reached" in caplog.text
    assert wandb_rows(run_file(run))[0]["diloco/bytes"] == 100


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
def test_patches_need_no_extra_and_training_names_it():
    hide = "datasets", "jinja2", "matplotlib", "transformers", "wandb", "omegaconf", "torchft"
    script = f"""
import sys
sys.modules.update(dict.fromkeys({hide}))
from diloco_recipes.cli import app
for command in ("patch inspect absent", "follow store served --once", "run"):
    app(command.split(), standalone_mode=False)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    patch, follow, run = result.stderr.splitlines()
    assert "absent: No such file" in patch and "nothing is published" in follow
    assert "error: " in run and "in a clone of the repository, run pip install '.[" in run


@pytest.mark.process
def test_the_callback_records_the_compressor_and_the_schedule():
    with start_run(project="p") as run:
        options = {"compressor": "topk", "outer": nesterov, "sync_every": 2}
        Site(alone(), 0, **options, on_round=WandbCallback()).train(2)
        recorded = run.config["diloco"]
    assert (recorded["compressor"], recorded["sync_every"]) == ("topk", 2)
    assert recorded["compressor_settings"]["k"] == 128 and recorded["outer"]["lr"] == "0.7"
    assert 0 < wandb_rows(run_file(run))[0]["diloco/sync_share"] <= 1


@pytest.mark.process
@pytest.mark.slow
def test_in_a_sweep_one_island_is_the_trials_run(start, tiny):
    """The variables and the file are those that `wandb agent` gives to its command."""
    Path("trial.yaml").write_text("wandb_version: 1\ninner.lr: {value: 0.002}\nrounds: {value: 2}")
    trial = {"SWEEP_ID": "sweep1", "RUN_ID": "trial1", "SWEEP_PARAM_PATH": "trial.yaml"}
    settings = [*tiny, "name=null", "wandb.mode=offline", "inner.lr=0.002", "rounds=2"]
    settings += ["wandb.tags=[a,b]", "wandb.entity=team", "wandb.group=g", "keep_checkpoint=False"]
    settings += ["outer.lr=0.5"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in trial.items():
            patch.setenv(f"WANDB_{name}", value)
        command = start("-m", "diloco_sparse", "run", *settings)
    output = command.communicate()[0]
    assert command.returncode == 0, output

    files = sorted(Path("runs/run-trial1").glob("islands/*/wandb/offline*/*.wandb"))
    first, second = (next(r.run for r in wandb_records(f) if r.HasField("run")) for f in files)
    assert (first.run_id, first.sweep_id) == ("trial1", "sweep1")
    assert second.run_id != "trial1" and not second.sweep_id
    assert (second.entity, second.run_group, list(second.tags)) == ("team", "g", ["a", "b"])
    config = {item.key: json.loads(item.value_json) for item in second.config.update}
    assert config["outer"] == {"optimizer": "sgd", "lr": 0.5, "momentum": 0.9}

    logged = {key: value for row in wandb_rows(files[0]) for key, value in row.items()}
    assert logged["by_step/tokens"] == 2 * 4 * 2 * 31 and logged["by_step/learning_rate"] == 0.002
    assert logged["by_step/gradient_norm"] > 0
