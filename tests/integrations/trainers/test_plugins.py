"""The real axolotl and LLaMA-Factory train their recipes as two sites.

Each has an environment of its own, which `make test-all` installs.
"""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from diloco_recipes.trainer_runs import read_trainer_run
from diloco_sparse import Follower
from tests.support.islands import free_port

pytestmark = [pytest.mark.slow, pytest.mark.process, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[3]
TOOLS = "axolotl", "llamafactory"
NAMES = "east", "west"
ADAPTER = "adapter_model.safetensors"
LAUNCHER = "diloco_sparse.integrations.llamafactory"
OFFLINE = "AXOLOTL_DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"
SHORT = {
    "max_steps": 12,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "eval_steps": 4,
    "save_steps": 6,
}
CHAT = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
}


def write_chats(folder, first=0):
    folder.mkdir()
    lines = [line.strip() for line in "".join(topics.values()).splitlines() if len(line) > 40]
    turns = zip(lines[first::2][:200], lines[first + 1 :: 2][:200], strict=True)
    chats = (
        [{"role": "user", "content": q[:20]}, {"role": "assistant", "content": a}] for q, a in turns
    )
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    entry = {"file_name": "chats.jsonl", "formatting": "sharegpt", "tags": CHAT}
    entry["columns"] = {"messages": "messages"}
    (folder / "dataset_info.json").write_text(json.dumps({"chats": entry}))


def settings_for(tool, model, name):
    settings = yaml.safe_load((ROOT / f"recipes/trainers/{tool}.yaml").read_text())
    settings["diloco_sparse"] |= {
        "name": name,
        "sync_every": 4,
        "publish": "store",
        "max_wait": 400,
    }
    settings |= SHORT | {"output_dir": name}
    if tool == "llamafactory":
        return settings | {
            "model_name_or_path": model,
            "dataset_dir": f"{name}-chats",
            "use_cpu": True,
            "template": "default",
        }
    settings |= {"base_model": model, "chat_template": "alpaca", "sequence_len": 256}
    settings["datasets"][0]["path"] = f"{name}-chats/chats.jsonl"
    settings |= {"sample_packing": True, "eval_sample_packing": False}
    settings |= {"lora_mlp_kernel": False}  # Naming one kernel turns off all, which need CUDA.
    settings["plugins"].append("tests.integrations.trainers.axolotl_on_cpu.OnCpu")
    return settings | {"dataset_num_proc": 1, "dataset_prepared_path": f"{name}-data"}


def command(tool, ranks):
    if ranks > 1:
        torchrun = [
            "--nproc-per-node",
            str(ranks),
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            str(free_port()),
        ]
        return ["torchrun", *torchrun, "-m", "axolotl.cli.train" if tool == "axolotl" else LAUNCHER]
    return ["axolotl", "train"] if tool == "axolotl" else ["python", "-m", LAUNCHER]


def end(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            each.kill()


def programs_of(tool):
    if not (ROOT / f".venv-{tool}/.ready").exists():
        pytest.skip(f"needs .venv-{tool}, which `make test-all` installs")
    return ROOT / f".venv-{tool}/bin"


def train(tool, folder, sites, *, ranks=None, expect=0):
    """Run each site's settings, by default on one rank, and return what the sites print."""
    programs = programs_of(tool)
    environment = os.environ | dict.fromkeys(
        [*OFFLINE, "OMP_NUM_THREADS", "ACCELERATE_USE_CPU"], "1"
    )
    environment |= {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    environment |= {
        "HF_HOME": str(folder / "hub"),
        "WANDB_MODE": "disabled",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with ExitStack() as stack:
        running = {}
        for name, settings in sites.items():
            (folder / f"{name}.yaml").write_text(yaml.safe_dump(settings))
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            arguments = [*command(tool, (ranks or {}).get(name, 1)), f"{name}.yaml"]
            running[name] = subprocess.Popen(
                arguments, cwd=folder, env=environment, stdout=log, stderr=log
            )
            stack.callback(lambda process=running[name]: process.poll() is None and end(process))
        for name, process in running.items():
            assert process.wait() == expect, (folder / f"{name}.log").read_text()[-5000:]
    return "".join((folder / f"{name}.log").read_text() for name in sites)


def losses(site, kind):
    state = json.loads((site / "checkpoint-12/trainer_state.json").read_text())
    return [row[kind] for row in state["log_history"] if kind in row]


def common_adapter(folder):
    east, west = (load_file(folder / name / ADAPTER) for name in NAMES)
    torch.testing.assert_close(east, west, rtol=0, atol=0)
    _, arm, finished, _ = read_trainer_run(folder / "east/diloco_sparse.jsonl")
    assert finished and arm.gain > 0.03 and 0 < arm.bytes_moved < arm.dense_bytes
    return east


@pytest.mark.parametrize("tool", TOOLS)
def test_two_sites_with_the_same_data_publish_resume_and_end_equal(tool, tiny, tmp_path):
    for name in NAMES:
        write_chats(tmp_path / f"{name}-chats")
    sites = {name: settings_for(tool, tiny, name) for name in NAMES}
    train(tool, tmp_path, sites)
    unbroken = common_adapter(tmp_path)
    east, west = (tmp_path / name for name in NAMES)
    assert losses(east, "eval_loss") == losses(west, "eval_loss")  # Of the shared weights.
    assert losses(east, "loss")[0] != losses(west, "loss")[0]  # Their batches differ.

    assert Follower(tmp_path / "store", tmp_path / "served").update().step == 3
    narrow = {name: tensor.bfloat16() for name, tensor in unbroken.items()}
    torch.testing.assert_close(load_file(tmp_path / "served" / ADAPTER), narrow, rtol=0, atol=0)

    # Both go on from the middle of round 2, through a new bucket.
    for later in ("east/checkpoint-12", "west/checkpoint-12", "runs/bucket", "store"):
        shutil.rmtree(tmp_path / later)
    for name in NAMES:
        (tmp_path / name / ADAPTER).unlink()
    train(tool, tmp_path, sites)
    torch.testing.assert_close(common_adapter(tmp_path), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("tool", TOOLS)
def test_sites_of_one_and_two_ranks_with_their_own_data_end_equal(tool, tiny, tmp_path):
    write_chats(tmp_path / "east-chats")
    write_chats(tmp_path / "west-chats", first=400)
    sites = {name: settings_for(tool, tiny, name) for name in NAMES}
    train(tool, tmp_path, sites, ranks={"west": 2})
    common_adapter(tmp_path)
    assert (tmp_path / "west/checkpoint-12/diloco_sparse-1-of-2.pt").exists()


@pytest.mark.parametrize(
    ("tool", "change", "cause"),
    [
        ("axolotl", {"relora": True}, "cannot use ReLoRA"),
        ("axolotl", {"diloco_sparse": None}, "needs a section diloco_sparse"),
        ("axolotl", {"diloco_sparse": {"store_options": {}}}, "may hold secrets"),
        ("llamafactory", {"stage": "ppo"}, "cannot use the stage ppo"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_loaded(tool, change, cause, tmp_path):
    settings = settings_for(tool, "no-such-model", "east") | change
    assert cause in train(tool, tmp_path, {"east": settings}, expect=1)


def test_the_formats_hold_under_the_zstandard_that_axolotl_pins(tmp_path):
    suites = "tests/wire/test_wire.py", "tests/test_golden.py", "tests/patches/test_codec.py"
    arguments = [programs_of("axolotl") / "python", "-m", "pytest", "-q", "-m", "not process"]
    arguments += ["-p", "no:cacheprovider", f"--basetemp={tmp_path}", *suites]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
