"""Islands as processes, forked from one that has done the slow imports."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

from tests.support.islands import cluster


def _call(numbered):
    index, (job, folder, options) = numbered
    os.chdir(folder)
    return index, getattr(importlib.import_module("tests.integrations.trainers.jobs"), job)(
        **options
    )


def _fork(calls):
    jobs = importlib.import_module("tests.integrations.trainers.jobs")
    importlib.import_module("diloco_recipes.preload")
    if calls[0][0] == "torchtitan":
        jobs.titan.load_for_the_cpu()
    with multiprocessing.get_context("fork").Pool(len(calls), maxtasksperchild=1) as pool:
        arriving = pool.imap_unordered(_call, enumerate(calls))
        results = dict(arriving.next(timeout=150) for _ in calls)
    return [results[index] for index in range(len(calls))]


def _isolate(home):
    """No test may reach a hub, or use the wandb login of whoever runs it."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    torch.set_num_threads(1)
    homes = "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "HF_HOME"
    os.environ.update(
        dict.fromkeys(homes, home),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        TOKENIZERS_PARALLELISM="false",
        CUDA_VISIBLE_DEVICES="",
    )


# Not for the whole session: other tests assert that they leave no child process.
@pytest.fixture(scope="package")
def processes(tmp_path_factory):
    """`processes(job, folder, *options)` calls a function of jobs.py once for each, at once."""
    pytest.importorskip("torchft")
    spawn, home = multiprocessing.get_context("spawn"), str(tmp_path_factory.mktemp("home"))
    with ProcessPoolExecutor(1, spawn, partial(_isolate, home)) as parent:
        yield lambda job, folder, *options: parent.submit(
            _fork, [(job, folder, own) for own in options]
        ).result()


def _call_sharded(function, *arguments):
    module = importlib.import_module("tests.integrations.trainers.sharded")
    importlib.import_module("diloco_recipes.preload")
    return getattr(module, function)(*arguments)


@pytest.fixture(scope="module")
def call_sharded(tmp_path_factory):
    """Calls a function of sharded.py by its name, in a process that has imported DeepSpeed."""
    spawn, home = multiprocessing.get_context("spawn"), str(tmp_path_factory.mktemp("home"))
    with ProcessPoolExecutor(1, spawn, partial(_isolate, home)) as parent:
        yield lambda *call: parent.submit(_call_sharded, *call).result()


@pytest.fixture(scope="module")
def sharded(call_sharded, tiny):
    """`sharded(folder, *sites)` runs sites, each given as the fields of a `Site`, at once."""
    return lambda folder, *sites: call_sharded(
        "run", folder, [{"model": tiny, "sites": len(sites)} | site for site in sites]
    )


@pytest.fixture(scope="package")
def tiny(processes, tmp_path_factory):
    """The folder of a small language model and its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    processes("make_model", folder, {})
    return str(folder)


@pytest.fixture(scope="package")
def islands(processes, tiny):
    """Runs two trainers, east and west, around a lighthouse of their own."""

    def run(folder, *, east=None, west=None, **common):
        with cluster(2) as made:
            common |= {"lighthouse": f"127.0.0.1:{made.port}", "model": tiny}
            own = {"name": "east"} | (east or {}), {"name": "west"} | (west or {})
            return processes("train", folder, *(common | options for options in own))

    return run
