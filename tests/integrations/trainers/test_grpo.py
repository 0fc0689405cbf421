"""Two islands of TRL's GRPOTrainer."""

import re
from pathlib import Path

import pytest

from tests.support.islands import cluster

RECIPE = Path(__file__).parents[3] / "recipes/trainers/with_grpo.py"


@pytest.mark.slow
@pytest.mark.process
def test_the_recipe_earns_reward_through_a_lighthouse(processes, tiny, tmp_path):
    names = "east", "west"
    with cluster(2) as made:
        arguments = ([f"127.0.0.1:{made.port}", n, f"--model={tiny}", "--lr=2e-3"] for n in names)
        calls = ({"path": str(RECIPE), "arguments": own} for own in arguments)
        output = "".join(processes("script", tmp_path, *calls))
    east, west = re.findall(r"held-out reward (\d\.\d{6})", output)
    assert east == west
    assert float(east) > 0.3  # Few of the untrained model's 320 tokens are digits.
    assert (tmp_path / "runs/grpo/east/checkpoint-24").exists()
    assert not list(tmp_path.rglob("*.wandb"))
