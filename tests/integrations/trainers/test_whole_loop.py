"""Two sites of GRPOTrainer, their charts and a server, by the commands in the recipe's header."""

import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from diloco_sparse import Follower
from diloco_sparse.patches import Store
from tests.support.vllm import PROMPT, needs_vllm, running, serving
from tests.training.outputs import wait_for, wandb_records, wandb_rows

pytestmark = [pytest.mark.slow, pytest.mark.process, pytest.mark.timeout(900)]

RECIPE = Path(__file__).parents[3] / "recipes/trainers/with_grpo.py"
SITES = re.findall(rf"^python {RECIPE.name} (.*) &", RECIPE.read_text(), re.M)
FIRST, FOLLOW = re.findall(r"^diloco-sparse (follow .*)", RECIPE.read_text(), re.M)


def train(processes, tiny, folder):
    arguments = ([*site.split(), f"--model={tiny}", "--lr=2e-3"] for site in SITES)
    processes("script", folder, *({"path": str(RECIPE), "arguments": own} for own in arguments))


def command(line):
    return [sys.executable, "-m", "diloco_sparse", *shlex.split(line)]


def test_wandb_charts_reward_against_bytes_beside_the_patches(processes, tiny, tmp_path):
    train(processes, tiny, tmp_path)
    _, *later = Store(tmp_path / "runs/grpo/weights", None).manifests().values()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and [manifest.step for manifest in later] == [1, 2, 3, 4, 5, 6]
    for file in files:
        axes = {r.metric.name: r.metric.step_metric for r in wandb_records(file)}
        assert axes["by_bytes/train_reward"] == axes["by_bytes/held_out_reward"] == "diloco/bytes"
        rows = wandb_rows(file)
        trained = [row for row in rows if "train/reward" in row]
        assert [row["by_bytes/train_reward"] for row in trained] == [
            row["train/reward"] for row in trained
        ]
        moved = [row["diloco/bytes"] for row in trained]
        assert len(moved) == 6 and moved == sorted(set(moved))
        first, *_, last = (row for row in rows if "by_bytes/held_out_reward" in row)
        assert (first["diloco/step"], last["diloco/step"]) == (0, 24)
        assert first["by_bytes/held_out_reward"] < 0.3 < last["by_bytes/held_out_reward"]
        assert last["by_step/patch_bytes"] == sum(manifest.items[0].size for manifest in later)


@needs_vllm
def test_the_server_ends_with_the_sites_model(processes, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        first = stack.enter_context(running(command(FIRST), "first.log"))
        sites = stack.enter_context(ThreadPoolExecutor()).submit(train, processes, tiny, tmp_path)
        assert first.wait() == 0, Path("first.log").read_text()
        Follower("runs/grpo/weights", "runs/grpo/served").update(1)  # The sites may be done.
        server = stack.enter_context(serving("runs/grpo/served"))
        before = server.log_probabilities()
        line = FOLLOW.replace("127.0.0.1:8000", server.address)
        stack.enter_context(running(command(line), "follow.log"))
        sites.result()
        last, _, ended = Follower("runs/grpo/weights", "unused").status()
        assert (last.step, ended) == (6, True)
        wait_for(lambda: server.version() == f"step-6-{last.digest}")
        after = server.log_probabilities()

    assert after != before
    model = AutoModelForCausalLM.from_pretrained("runs/grpo/west/checkpoint-24")
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)
    for token, value in after[0].items():  # The server computes in BF16.
        assert value == pytest.approx(expected[int(token)].item(), abs=0.05)
