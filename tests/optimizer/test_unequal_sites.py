"""Sites of one, two and three ranks in one bucket. unequal_sites.py holds the scenarios."""

import signal

import pytest
import torch

from tests.support import unequal_sites
from tests.support.islands import exit_codes, same_bits

SLOW = [
    "sites_end_with_equal_bits",
    "the_sharding_does_not_show_in_a_dense_run",
    "statistics_reach_the_rows_that_they_are_of",
    "any_site_joins_by_a_snapshot",
    "a_site_comes_back_with_other_ranks_and_loses_nothing",
    "an_update_that_was_taken_is_not_sent_again_by_other_ranks",
    "a_site_that_lags_keeps_its_residual_through_anothers_snapshot",
    "a_paired_run_moves_to_a_bucket_that_any_site_can_join",
    "what_must_pair_ranks_says_so",
]


@pytest.mark.process
@pytest.mark.parametrize(
    "scenario", ["stored_runs_go_on", *(pytest.param(s, marks=pytest.mark.slow) for s in SLOW)]
)
def test_unequal_sites(start, tmp_path, scenario):
    ranks = [start(unequal_sites.run, index, tmp_path, scenario) for index in range(6)]
    assert exit_codes(ranks) == [0] * 6


@pytest.mark.process
@pytest.mark.slow
def test_a_site_is_killed_within_a_round_and_comes_back_with_more_ranks(start, tmp_path):
    lone = start(unequal_sites.life, tmp_path, "a", 0, 1, 14)
    killed = [start(unequal_sites.life, tmp_path, "b", rank, 2, 4, 3) for rank in range(2)]
    assert exit_codes(killed) == [-signal.SIGKILL] * 2
    back = [start(unequal_sites.life, tmp_path, "b", rank, 3, 6) for rank in range(3)]
    assert exit_codes([lone, *back]) == [0] * 4
    weights, contributors = zip(*map(torch.load, tmp_path.glob("end-*")), strict=True)
    assert len(weights) == 4 and same_bits(*weights)
    assert all(("a", "b") in each for each in contributors)
