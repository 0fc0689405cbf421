"""benchmarks/evidence: one real run, and the bookkeeping around it."""

from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.image import imread

from benchmarks.evidence import runs
from benchmarks.evidence.__main__ import main
from benchmarks.evidence.plan import DEFAULT, DENSE, REGIMES, Arm
from benchmarks.evidence.report import best_rows, table
from benchmarks.evidence.runs import Result, Run, planned
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.inputs.formats import python_reference

PRETRAIN = next(regime for regime in REGIMES if regime.name == "pretrain")


@pytest.mark.process
def test_a_run_is_made_once_and_reported(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(python_reference().text[:9000], encoding="utf-8")
    trial = ["rounds=1", "sync_every=2", "data.held_out_sequences=8", "device=cpu"]
    arguments = [str(tmp_path), f"--plot={tmp_path / 'plot.png'}", "--regime=pretrain"]
    arguments += ["--arm=visible", "--seed=0", "--set", *trial]
    assert main(arguments) == 1 and "pretrain needs --shakespeare" in capsys.readouterr().err

    assert main([*arguments, f"--shakespeare={text}"]) == main(arguments) == 0
    assert capsys.readouterr().out.count("pretrain: visible, seed 0 ...") == 1
    run = Run(tmp_path, PRETRAIN, DEFAULT, 0, trial)
    result = run.result()
    assert result.end < result.start
    assert 2 * result.payload_bytes < result.wire_bytes < result.dense_bytes / 10
    assert f"| `visible` | 1 | {result.end:.4f} |" in (tmp_path / "table.md").read_text("utf-8")
    assert imread(tmp_path / "plot.png").std() > 0
    assert not (run.folder / "model").exists()

    (tmp_path / "data/shakespeare.txt").write_text("Other text.")
    assert replace(run).result() is None


def test_a_new_default_step_renames_only_the_runs_that_use_it(tmp_path, monkeypatch):
    def folders() -> list[Path]:
        return [Run(tmp_path, PRETRAIN, arm, 0).folder for arm in (DENSE, DEFAULT)]

    dense, default = folders()
    monkeypatch.setattr(runs, "load_config", lambda a: load_config([*a, "visible.spacings=77"]))
    assert folders()[0] == dense and folders()[1] != default


def test_every_regime_has_valid_settings(tmp_path):
    assert len({next(planned(tmp_path, regime, [])).folder for regime in REGIMES}) == len(REGIMES)


def test_arms_are_compared_seed_by_seed_at_their_best_rates(monkeypatch):
    slow, fast = (Arm("topk-8", "", rates=rates) for rates in ("slow", "fast"))
    ends = {(DENSE, 0): 2.0, (DENSE, 1): 2.2, (DEFAULT, 0): 2.1, (slow, 0): 2.9, (fast, 0): 2.5}
    monkeypatch.setattr(
        Run, "result", lambda run: Result("loss", 3, ends[run.arm, run.seed], 1, 2, 8, 0, 0)
    )
    text = table({"x": best_rows(Run(Path(), PRETRAIN, *place) for place in ends)})
    assert "| `dense` | 2 | 2.1000 (2.0000 to 2.2000) |" in text
    assert "| `visible` | 1 | 2.1000 | +5.00% ≈ | 90.0% |" in text
    assert "| `topk-8`, fast | 1 | 2.5000 | +25.00% | 50.0% |" in text and "slow" not in text


def test_topk_gets_further_seeds_at_the_rates_that_did_best(monkeypatch):
    def result(run):
        return Result("loss", 3, 1 if run.arm.rates == "lr 0.003, outer 1" else 2, 1, 2, 200, 0, 0)

    monkeypatch.setattr(Run, "result", result)
    tuned = next(regime for regime in REGIMES if regime.name == "pretrain-tuned")
    further = [(r.arm.rates, r.seed) for r in planned(Path(), tuned, []) if r.arm.rates and r.seed]
    assert further == [("lr 0.003, outer 1", 1), ("lr 0.003, outer 1", 2)]
