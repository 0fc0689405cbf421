"""benchmarks/loss: each kind of arm runs, and the tables set it beside pooled training."""

from dataclasses import replace

import pytest
import torch

from benchmarks.loss import arms, report, tasks
from benchmarks.loss.plan import MIXED, Regime

TASK = tasks.Task("tiny", 1e-2, 16, steps=8, batch=2, sync_every=2, scratch=True)


@pytest.fixture
def folder(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 1, "vocab_size": 16}
    rows = (torch.arange(300)[:, None] + torch.arange(9)) % 16
    saved = {"config": config, "texts": dict.fromkeys(MIXED, rows)}
    torch.save(saved, tasks.path_of(tmp_path, TASK.model, TASK.vocabulary))
    return tmp_path


def test_a_lone_dense_island_is_pooled_training(folder):
    pooled, dense = (
        arms.measure(replace(TASK, islands=1), arm, folder, "cpu") for arm in ("pooled", "dense")
    )
    assert dense["loss"] == pytest.approx(pooled["loss"], abs=2e-4)


def test_the_tables_hold_what_was_stored(folder):
    task = replace(TASK, islands=3, texts=MIXED, sizes=(2, 1, 1))
    regime = Regime("trial", task, ("dense:1,0", "topk64+repeating"), is_best=False)
    for run in regime.runs:
        report.append(folder / "results.jsonl", *run, arms.measure(*run, folder, "cpu"))
    results = report.read(folder / "results.jsonl")
    assert results[task, "dense:1,0"]["saving"] == pytest.approx(1, abs=0.05)
    _, _, main, _, _, _, other = report.tables([regime], results).splitlines()
    assert f"| {results[task, 'pooled']['loss']['maths']:.3f} |" in main
    assert f"| {results[task, 'default']['saving']:.0f}x |" in main and "`topk64" in other
