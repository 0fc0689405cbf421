"""The plain wrapper under Accelerate and Lightning, and the scripts in recipes/trainers."""

import re
from pathlib import Path

import pytest
import torch

from diloco_sparse import SparseDiLoCo
from tests.support.islands import alone, cluster, mlp, nesterov

RECIPES = Path(__file__).parents[3] / "recipes/trainers"
ELSEWHERE = {"with_grpo", "with_qlora"}
SCRIPTS = sorted(path for path in RECIPES.glob("with_*.py") if path.stem not in ELSEWHERE)


@pytest.mark.process
def test_a_framework_changes_no_bit_of_a_plain_loop(processes, tmp_path):
    frameworks = ({"framework": name} for name in (None, "accelerate", "lightning"))
    ((rounds, _),) = set(processes("loop", tmp_path, *frameworks))
    assert rounds == 4


def test_a_wrapper_that_hides_its_steps_is_refused():
    class Opaque(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.param_groups = [{"params": list(parameters)}]

    model = mlp()
    with pytest.raises(ValueError, match="Opaque, which runs no step hooks"):
        SparseDiLoCo(alone(), [model], Opaque(model.parameters()), nesterov(model.parameters()), 3)


@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=() if p.stem == "with_trainer" else pytest.mark.slow) for p in SCRIPTS],
    ids=lambda path: path.stem,
)
@pytest.mark.process
def test_a_recipe_trains_by_the_commands_in_its_header(path, processes, tiny, tmp_path):
    source = path.read_text()
    commands = re.findall(rf"^python {path.name} \S+ ([^&\n]*)", source, re.M)
    smaller = [f"--model={tiny}", "--lr=2e-3"] if "--model" in source else []
    with cluster(2) as made:
        arguments = ([f"127.0.0.1:{made.port}", *own.split(), *smaller] for own in commands)
        calls = ({"path": str(path), "arguments": own} for own in arguments)
        output = "".join(processes("script", tmp_path, *calls))
    first, second = re.findall(r"held-out loss (\d\.\d{6})", output)
    assert first == second
    assert float(first) < (5.5 if smaller else 3)  # Untrained, it is 5.9 and 5.7.
