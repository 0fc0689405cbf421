"""Everything in recipes/ works as its header says."""

import re
import subprocess
from pathlib import Path

import pytest

from diloco_recipes.config import load_config
from diloco_recipes.network import serve_lighthouse
from tests.support.islands import free_port
from tests.training.runs import needs_torchft

RECIPES = Path(__file__).parents[2] / "recipes"


def assert_one_good_loss(*processes) -> None:
    output = "".join(process.communicate()[0] for process in processes)
    assert all(process.returncode == 0 for process in processes), output
    first, second = re.findall(r"held-out loss (\d\.\d{6})", output)
    assert first == second
    assert float(first) < 3  # An untrained model's is 5.5.


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_loads_by_the_command_in_its_header(path):
    (command,) = re.findall(r"^#\s+diloco-sparse \w+ (.*)", path.read_text(), re.M)
    name, *settings = command.split()
    assert load_config([name, *settings]) == load_config([str(path), *settings])
    assert load_config([name, *settings]).outer_settings() is None


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (75, True)])
def test_slurm_queues_a_site_again_that_has_only_waited(status, requeued):
    stand_ins = f"diloco-sparse() {{ return {status}; }}; scontrol() {{ echo $@; }}"
    script = f"{stand_ins}; BUCKET=b ISLAND=i SLURM_JOB_ID=7; . {RECIPES}/launch/slurm.sbatch"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "requeue 7\n" * requeued)


def test_every_script_is_run_below():
    scripts = {path.name for path in RECIPES.glob("*.py")} - {"minimal.py"}  # test_docs runs that.
    assert scripts == {"with_torchft.py", "with_torchrun.py"}


@needs_torchft
@pytest.mark.process
def test_with_torchft(start):
    with serve_lighthouse("127.0.0.1:0", 2) as url:
        script = str(RECIPES / "with_torchft.py")
        assert_one_good_loss(*[start(script, url, f"--shard={shard}") for shard in (0, 1)])


@pytest.mark.slow
@pytest.mark.process
def test_with_torchrun(start, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert_one_good_loss(
        start("-m", "torch.distributed.run", *options, RECIPES / "with_torchrun.py")
    )
