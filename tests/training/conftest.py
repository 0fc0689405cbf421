"""A tiny real model, and ways to run the commands on it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import pytest
import torch
from rich.progress import Progress
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from typer.testing import CliRunner, Result

from diloco_recipes.cli import app
from diloco_recipes.network import has_torchft
from diloco_recipes.rows import python_reference
from tests.training.runs import Command

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="package", autouse=True)
def no_accounts(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """No test may reach a hub, or use the wandb login or the key of whoever runs it."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "DILOCO_SPARSE_"))]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("RUST_LOG", "error")
        patch.setenv("COLUMNS", "120")
        yield


@pytest.fixture(autouse=True)
def empty_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizer() -> PreTrainedTokenizerFast:
    bpe = ByteLevelBPETokenizer()
    text = python_reference().text[:30_000]
    bpe.train_from_iterator([text], vocab_size=320, special_tokens=["<eos>"], show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token="<eos>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory: pytest.TempPathFactory, tokenizer: PreTrainedTokenizerFast) -> list[str]:
    """Settings for a model with tied weights and dropout, which trains in a second."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 48, "n_layer": 1, "n_head": 2}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(python_reference().text[:30_000], encoding="utf-8")
    return [
        f"model={folder / 'model'}",
        f"data.train={folder / 'text.txt'}",
        *("data.seq_len=32", "data.batch_size=2", "inner.lr=1e-3", "rounds=4", "sync_every=4"),
        *("device=cpu", "compute=fp32", "wandb.mode=disabled", "name=test"),
    ]


@pytest.fixture
def cli() -> Callable[..., Result]:
    """Runs a command in this process, which spares its imports. Islands are still processes."""

    def invoke(*arguments: str, expect: int = 0) -> Result:
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        logs = "".join(log.read_text() for log in Path().glob("runs/**/islands/*/*.log"))
        assert result.exit_code == expect, result.output + logs
        return result

    return invoke


@pytest.fixture
def at_step(monkeypatch) -> Callable[..., None]:
    """Arranges for `action` to be called once, when each named island's bar shows its step.

    In a comparison, only the arm `visible` counts.
    """
    update = Progress.update

    def arrange(action: Callable[[], None], **steps: int) -> None:
        awaited = set(steps.items())

        def watch(progress, bar, **news):
            update(progress, bar, **news)
            reached = progress.tasks[bar].description, news.get("completed")
            too_early = any(Path().glob("runs/*/pooled")) and not any(Path().glob("runs/*/visible"))
            if reached in awaited and not too_early:
                awaited.remove(reached)
                if not awaited:
                    action()

        monkeypatch.setattr(Progress, "update", watch)

    return arrange


@pytest.fixture
def in_process(monkeypatch) -> Iterator[None]:
    """Undoes what an island that trains in this process does to it."""
    if not has_torchft():
        pytest.skip("torchft has no wheel here")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", os.environ["GLOO_SOCKET_IFNAME"])
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def background() -> Iterator[Callable[..., Command]]:
    """Starts a command beside the test, and kills it afterwards. Its ranks end with it."""
    started: list[Command] = []

    def run(*arguments: str) -> Command:
        started.append(Command(*arguments))
        return started[-1]

    yield run
    for command in started:
        command.process.kill()
        command.process.join()


@pytest.fixture
def start() -> Iterator[Callable[..., psutil.Popen]]:
    """Starts `python ...` as a shell would, in a process group of its own."""
    started: list[psutil.Popen] = []

    def popen(*arguments: str) -> psutil.Popen:
        process = psutil.Popen(
            [sys.executable, "-u", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        started.append(process)
        return process

    yield popen
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.stdout.close()
        process.wait()
