"""benchmarks/evidence: one real run, and the bookkeeping around it."""

from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread

from benchmarks.evidence import runs
from benchmarks.evidence.__main__ import main
from benchmarks.evidence.plan import DEFAULT, DENSE, REGIMES, Arm
from benchmarks.evidence.report import best_rows, table
from benchmarks.evidence.results import Result, read_results
from benchmarks.evidence.runs import Run, planned
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.inputs.formats import python_reference

PRETRAIN = REGIMES[0]


@pytest.mark.process
def test_a_run_is_made_once_and_reported(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(python_reference().text[:9000], encoding="utf-8")
    trial = ["rounds=1", "sync_every=2", "data.held_out_sequences=8", "device=cpu"]
    results, picture = tmp_path / "results.jsonl", tmp_path / "plot.png"
    arguments = [str(tmp_path), f"--plot={picture}", f"--results={results}"]
    arguments += [f"--regime={PRETRAIN.name}", "--arm=visible", "--seed=0", "--set", *trial]
    assert main(arguments) == 1 and "needs --shakespeare" in capsys.readouterr().err

    assert main([*arguments, f"--shakespeare={text}"]) == main(arguments) == 0
    assert capsys.readouterr().out.count(f"{PRETRAIN.name}: visible, seed 0 ...") == 1
    run = Run(tmp_path, PRETRAIN, DEFAULT, 0, trial)
    result = read_results(results)[run.name]
    assert result.end < result.start and result.saving == result.late_saving > 10
    assert result.bits == pytest.approx(32 / result.saving / 2, rel=1e-3)
    assert f"| `visible` | {result.end:.4f} |" in (tmp_path / "table.md").read_text("utf-8")
    assert imread(picture).std() > 0
    assert not (tmp_path / "runs" / run.name).exists()

    (tmp_path / "data/shakespeare.txt").write_text("Other text.")
    assert replace(run).name != run.name


def test_a_new_default_step_renames_only_the_runs_that_use_it(tmp_path, monkeypatch):
    def names():
        return [Run(tmp_path, PRETRAIN, arm, 0).name for arm in (DENSE, DEFAULT)]

    dense, default = names()
    monkeypatch.setattr(runs, "load_config", lambda a: load_config([*a, "visible.spacings=77"]))
    assert names()[0] == dense and names()[1] != default


def test_every_planned_run_has_valid_settings_of_its_own(tmp_path):
    keys = [run.name[-8:] for regime in REGIMES for run in planned(tmp_path, regime, [])]
    assert len(set(keys)) == len(keys)


def test_arms_are_compared_seed_by_seed_at_their_best_rates():
    slow, fast = (Arm("topk-8", f"inner.lr={lr}", rates=f"lr {lr}") for lr in (0.1, 0.2))
    ends = {(DENSE, 0): 2.0, (DENSE, 1): 2.2, (DEFAULT, 0): 2.1, (slow, 0): 2.9, (fast, 0): 2.5}
    tuned = replace(PRETRAIN, model="some/model")
    rows = {}
    for regime in PRETRAIN, tuned:
        done = {Run(Path(), regime, *place): end for place, end in ends.items()}
        results = {r.name: Result(r.name, "loss", [(0, 3), (9, end)]) for r, end in done.items()}
        rows[regime] = best_rows(done, results)
    text = table(rows)
    assert "| `dense` | 2.1000 (2.0000 to 2.2000) |" in text
    assert "| `visible` | 2.1000 | +5.00% ≈ |" in text and "| `visible` | 2.1000 | 90.0% |" in text
    assert "| `topk-8`, lr 0.2 | 2.5000 | +25.00% |" in text and "lr 0.1" not in text
