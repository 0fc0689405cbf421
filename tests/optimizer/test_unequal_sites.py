"""Sites of one, two and three ranks in one bucket. unequal_sites.py holds the scenarios."""

import pytest

from tests.support import unequal_sites
from tests.support.islands import exit_codes

SLOW = [
    "sites_end_with_equal_bits",
    "the_sharding_does_not_show_in_a_dense_run",
    "statistics_reach_the_rows_that_they_are_of",
    "any_site_joins_by_a_snapshot",
    "a_site_comes_back_with_other_ranks_and_nothing_counts_twice",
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
