"""The package as a user installs it."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.process

ROOT = Path(__file__).parents[1]

ONE_ROUND = """
import sys, torch, torch.distributed as dist
import diloco_sparse
assert not {"torchft", "wandb", "transformers"} & set(sys.modules)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(80, 80)
inner, outer = torch.optim.AdamW(model.parameters()), torch.optim.SGD(model.parameters(), 0.7)
with diloco_sparse.SparseDiLoCo(dist.group.WORLD, [model], inner, outer, 1) as diloco:
    model(torch.ones(80)).sum().backward()
    inner.step()
print(diloco.round, diloco_sparse.__file__)
"""


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_works_outside_the_checkout_and_loads_no_extras(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "zipfile", "-e", wheel, site := tmp_path / "site")
    assert python("-c", ONE_ROUND, cwd=site).split() == [
        "1",
        str(site / "diloco_sparse/__init__.py"),
    ]

    def files(folder, *patterns):
        return {path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)}

    for source, packed, *patterns in [
        ("recipes/diloco_recipes", "diloco_recipes", "*.py", "*.html"),
        ("recipes", "diloco_recipes/shipped", "*.yaml", "tasks/*.py"),
    ]:
        assert files(site / packed, *patterns) == files(ROOT / source, *patterns) > set()


@pytest.mark.slow
def test_a_short_chaos_run():
    pytest.importorskip("torchft")
    probe = "unshare --map-root-user --net ip link add hub type bridge"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs network namespaces and iproute2")
    table = python("benchmarks/chaos.py", "visible", "--rounds", "60", "--faults", "6")
    assert "| Faults | 6 |" in table and "| Updates counted twice | 0 |" in table
    assert "| Final weights identical | True |" in table
