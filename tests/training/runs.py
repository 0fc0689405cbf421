"""Ways to start a run that are quicker than a new interpreter."""

import itertools
import os
import sys
from multiprocessing import forkserver
from pathlib import Path

import pytest
import torch

from diloco_recipes.cli import app
from diloco_recipes.config import load_config
from diloco_recipes.corpus import load_data
from diloco_recipes.island import train_island
from diloco_recipes.launch import Job, local_jobs, process_context
from diloco_recipes.network import has_torchft
from diloco_recipes.outputs import Checkpoints
from diloco_recipes.schema import Config
from tests.training.outputs import wait_for

needs_torchft = pytest.mark.skipif(not has_torchft(), reason="torchft has no wheel here")


def site(lighthouse, island):
    """The settings of one of two sites on loopback."""
    where = [f"site.lighthouse={lighthouse}", f"site.island={island}"]
    return ["islands=[east,west]", *where, "site.port=0", "site.store_port=0"]


def train_here(settings, folder, on_step=lambda step, metric: None):
    """Start or resume a lone island in this process, and return the digest of its weights.

    Use it with the `in_process` fixture.
    """
    config = settings if isinstance(settings, Config) else load_config(settings)
    with local_jobs(Job(config, load_data(config), None, Path(folder))) as (job,):
        job.folder.mkdir(parents=True, exist_ok=True)
        return train_island(job, on_step)


def load_checkpoint(folder):
    return Checkpoints(Path(folder)).load()


class Command:
    """A command in a process of its own, forked from the fork server with its imports done."""

    _numbers = itertools.count()

    def __init__(self, *arguments):
        self._log = Path(f"command-{next(self._numbers)}.log").absolute()
        self._log.touch()
        context, server = process_context(), forkserver._forkserver._forkserver_address
        self.process = context.Process(target=_run_command, args=(arguments, self._log, server))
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


def _run_command(arguments, log, server):
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    torch.set_num_threads(1)
    # Let multiprocessing use the test's fork server, as a second would take seconds to start.
    forkserver._forkserver._forkserver_address = server
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    app(list(arguments))
