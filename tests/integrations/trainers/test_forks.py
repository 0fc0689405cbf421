"""A run under the Trainer is exported, and its sites go on at a fork."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from diloco_recipes.cli import app

pytestmark = pytest.mark.process


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_merged(folder, base, dtype, adapter):
    """The base counts as the sites held it, in `dtype`."""
    held = AutoModelForCausalLM.from_pretrained(base, dtype=dtype).float()
    expected = PeftModel.from_pretrained(held, adapter).merge_and_unload()
    merged = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=0)


def rates(checkpoint):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [(row["step"], row["learning_rate"]) for row in history if "learning_rate" in row]


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_finished_sites_go_back_to_the_forks_step(islands, tiny, tmp_path, lora):
    """An epoch has 20 steps, so the Trainer has to return to one that it had ended."""
    options = {"bucket": True, "lora": lora, "max_steps": 24, "eval_steps": 4, "save_steps": 4}
    old, _ = islands(tmp_path, **options)
    assert "round    6 of 6" in cli("status", tmp_path / "bucket")
    cli("export", tmp_path / "bucket", "--round=3", "-o", tmp_path / "model")
    (saved,) = tmp_path.glob("east/checkpoint-12/*.safetensors")
    exported = load_file(tmp_path / "model" / saved.name)
    torch.testing.assert_close(exported, load_file(saved), rtol=0, atol=0)
    assert (tmp_path / "model/tokenizer.json").exists()
    if lora:
        cli("export", tmp_path / "bucket", f"model={tiny}", "--round=3", "-o", tmp_path / "merged")
        assert_merged(tmp_path / "merged", tiny, torch.float32, tmp_path / "model")
        for name in ("tokenizer.json", "tokenizer_config.json"):  # They are the Trainer's.
            assert len({(tmp_path / each / name).read_bytes() for each in ("merged", "model")}) == 1
    schedule = rates(tmp_path / "east/checkpoint-24")

    cli("fork", tmp_path / "bucket", tmp_path / "new", "--round=3")
    first, _ = islands(tmp_path, url="new", resume=True, stop=16, **options)
    east, west = islands(tmp_path, url="new", resume=True, **options)
    # The stop takes a further round, for the step that overlapped the fourth.
    assert [report.round for report in first.reports + east.reports] == [4, 5, 6, 7]
    assert first.batches + east.batches == old.batches[24:]
    assert east.weights == west.weights != old.weights
    assert rates(tmp_path / "east/checkpoint-24") == schedule
    assert east.losses[12] == old.losses[12] and east.losses[24] != old.losses[24]
    aside = {path.name for path in tmp_path.glob("east/before-fork-*/*")}
    assert aside == {"checkpoint-16", "checkpoint-20", "checkpoint-24"}
