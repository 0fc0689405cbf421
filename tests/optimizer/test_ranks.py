"""Islands of several ranks, in real processes. rank_worker.py holds the scenarios."""

import json
import time
from functools import partial

import pytest
import torch

from diloco_sparse.ranks import Ownership, RankGroup
from tests.support import rank_worker
from tests.support.islands import (
    cluster,
    exit_codes,
    flat,
    free_port,
    in_group,
    mlp,
    same_bits,
    together,
)


@pytest.mark.process
def test_fsdp2_and_ddp_islands_in_one_process_group(start, tmp_path):
    ranks = [start(rank_worker.in_one_world, index, tmp_path) for index in range(4)]
    assert exit_codes(ranks) == [0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.process
def test_shards_are_published_behind_training_with_the_same_bytes(start, tmp_path):
    ranks = [start(rank_worker.publishing, index, tmp_path) for index in range(4)]
    assert exit_codes(ranks) == [0, 0, 0, 0]


@pytest.mark.process
def test_copies_under_hsdp_and_tensor_parallelism_stay_identical(start, tmp_path):
    ranks = [start(rank_worker.with_copies, index, tmp_path) for index in range(4)]
    assert exit_codes(ranks) == [0, 0, 0, 0]


@pytest.mark.process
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


def test_replicas_pass_on_weights_while_a_round_behind_training_uses_the_team():
    def rank(group, index):
        team, model = RankGroup(group), mlp()
        ranks = Ownership(team, [model])
        for parameter in filter(ranks.owns, model.parameters()):
            parameter.data += 1

        def late(job):
            time.sleep(0.2)  # Nothing signals that a thread is blocked in a collective.
            return job()

        # The two ranks come to the two jobs in opposite orders.
        jobs = [ranks.refresh, partial(team.all_gather, index, int)]
        jobs[index] = partial(late, jobs[index])
        assert together(*jobs, timeout=20)[1] == [0, 1]
        return flat(model.parameters())

    assert same_bits(*in_group(2, rank), flat(mlp().parameters()) + 1)
