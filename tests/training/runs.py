"""Ways to start a run that are quicker than a new interpreter."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from diloco_recipes import experiment as preflight
from diloco_recipes import island as rendezvous
from diloco_recipes import launch as supervisor
from diloco_recipes import runs as run_dir
from diloco_recipes.cli import app
from diloco_recipes.config import load_config
from diloco_recipes.island import has_torchft
from diloco_recipes.launch import local_jobs
from diloco_recipes.loop import train_island
from diloco_recipes.schema import Config
from tests.training.outputs import wait_for

needs_torchft = pytest.mark.skipif(not has_torchft(), reason="torchft has no wheel here")


def site(lighthouse, island):
    """The settings of one of two sites on loopback."""
    where = [f"site.lighthouse={lighthouse}", f"site.island={island}"]
    return ["islands=[east,west]", *where, "site.port=0", "site.store_port=0"]


def train_here(settings, folder, emit=lambda event: None):
    """Start or resume a lone island in this process. Use it with the `in_process` fixture."""
    config = settings if isinstance(settings, Config) else load_config(settings)
    with local_jobs(config, preflight.load_data(config), None, Path(folder)) as (job,):
        job.folder.mkdir(parents=True, exist_ok=True)
        return train_island(job, emit)


class Command:
    """A command in a process of its own, forked from the fork server with its imports done."""

    _numbers = itertools.count()

    def __init__(self, *arguments):
        self._log = Path(f"command-{next(self._numbers)}.log").absolute()
        self._log.touch()
        context = supervisor._process_context()
        self.process = context.Process(target=_run_command, args=(arguments, self._log))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def await_output(self, text):
        wait_for(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output

    def assert_exits_with(self, code):
        self.process.join()
        assert self.process.exitcode == code, self.output


def _run_command(arguments, log):
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    torch.set_num_threads(1)
    # Plain forks spare a second fork server. They are safe without the threads of a local
    # lighthouse, and without those that obstore starts at its first request.
    preflight._check_bucket = run_dir.bucket_settings = lambda *_: {}
    rendezvous.has_torchft = lambda: False
    supervisor._process_context = lambda: multiprocessing.get_context("fork")
    app(list(arguments))
