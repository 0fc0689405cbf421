"""The callback as a YAML file's section describes it, under a plain Trainer."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback

ROWS = [{"x": row} for row in torch.arange(64.0).view(16, 4).cos()]


class Model(torch.nn.Linear):
    def forward(self, x, return_loss=True):
        return {"loss": super().forward(x).square().mean()}


def trainer_with(folder, **settings):
    section = {"bucket": str(folder / "bucket"), "name": "east", "min_islands": 1} | settings
    callback = SparseDiLoCoCallback.from_settings(section)
    args = TrainingArguments(folder / "east", max_steps=4, use_cpu=True, report_to="none")
    trainer = Trainer(
        Model(4, 4), args, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[callback]
    )
    return trainer, callback


@pytest.mark.parametrize("named", [{}, {"compressor": "visible"}])
def test_each_keyword_reaches_its_owner(tmp_path, named):
    settings = {"sync_every": 2, "grace": 7, "visible": {"step_scale": 0.25}} | named
    trainer, callback = trainer_with(tmp_path, **settings)
    trainer.train()
    assert (callback.diloco.name, callback.diloco.round) == ("east", 2)
    assert "0.25" in str(callback.diloco.settings)


def test_a_trainer_evaluates_before_it_trains(tmp_path):
    trainer, _ = trainer_with(tmp_path)
    assert trainer.evaluate()["eval_loss"] > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sync_evry": 2}, "sync_evry"),
        ({"sync_every": "often"}, "sync_every"),
        ({"visible": {"stepscale": 2}}, "stepscale"),
        ({"grace": -1}, "grace"),
        ({"min_islands": None}, "min_islands"),
        ({"name": 1}, "name"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        trainer_with(tmp_path, **settings)[0].train()


@pytest.mark.parametrize("section", [None, "runs/bucket", {"bucket": "runs/bucket"}])
def test_a_section_needs_a_bucket_and_a_name(section):
    with pytest.raises(ValueError, match="needs a section diloco_sparse"):
        SparseDiLoCoCallback.from_settings(section)
