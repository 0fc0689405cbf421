"""Islands of several ranks, in real processes. rank_worker.py holds the scenarios."""

import json
from contextlib import ExitStack

import pytest
import torch

from diloco_sparse.training.launch import _process_context
from tests import rank_worker
from tests.commands.outputs import free_port
from tests.islands import cluster, same_bits


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    context = _process_context()  # A process has one fork server, so it must suit the commands too.
    with ExitStack() as stack:

        def start(function, *arguments):
            process = context.Process(target=function, args=arguments)
            process.start()
            stack.callback(process.kill)
            return process

        yield start


def exit_codes(processes):
    for process in processes:
        process.join(120)
        if process.exitcode is None:
            break
    return [process.exitcode for process in processes]


def test_fsdp2_and_ddp_islands_in_one_process_group(start, tmp_path):
    ranks = [start(rank_worker.in_one_world, index, tmp_path) for index in range(4)]
    assert exit_codes(ranks) == [0, 0, 0, 0]


def test_a_rank_is_killed_and_its_island_restarts_and_rejoins(start, tmp_path):
    with cluster(1) as made:

        def island(number, die_at=None):
            shared = free_port(), f"http://127.0.0.1:{made.port}", tmp_path, die_at
            return [start(rank_worker.under_a_manager, number, i, *shared) for i in range(2)]

        survivor, doomed = island(0), island(1, die_at=2)
        assert exit_codes(doomed) == [1, -9]  # The other rank fails at once, and does not hang.
        assert exit_codes(island(1) + survivor) == [0, 0, 0, 0]
    assert same_bits(*map(torch.load, tmp_path.glob("weights-*")))
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("result-*"))]
    assert [result["heals"] for result in results] == [[], [], ["copy"], ["copy"]]
    assert results[0]["fall"] > 1
