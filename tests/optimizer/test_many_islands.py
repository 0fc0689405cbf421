"""With many islands, each piece's sum is relayed by its owner."""

import threading

import pytest
import torch
from torch import nn

from diloco_sparse import SparseDiLoCo, Visible
from diloco_sparse.compress import chunks
from diloco_sparse.optimizer import state
from diloco_sparse.optimizer.propose import assign_owners
from tests.support.faults import after_requests, break_collective, lose_vote, once
from tests.support.islands import Pushed, Site, cluster, in_group, noise, same_bits, together

SHAPE = (1024, 128)
ZEROS = torch.zeros(SHAPE)


@pytest.fixture(autouse=True)
def sixteen_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 8192)


def walk(island, rounds):
    return [noise(100 * island + round, 1e-3, SHAPE) for round in range(rounds)]


def moved(report):
    return report.bytes_sent + report.bytes_received


def assert_all_is_kept(sites, total):
    assert same_bits(*(site.anchor for site in sites))
    held = sum(site.residual for site in sites)
    torch.testing.assert_close(held - len(sites) * sites[0].anchor, total, rtol=0, atol=1e-6)


@pytest.mark.parametrize("compressor", ["visible", "dense"])
@pytest.mark.parametrize("key", [None, bytes(32)])
def test_what_the_mean_lacks_is_in_the_weighted_residuals(compressor, key):
    weights = [1.0, 2.0, 3.0, 1.5, 0.0, 1.0]

    def island(group, rank):
        options = {"compressor": compressor, "key": key, "weight": weights[rank]}
        return Pushed(group, ZEROS, **options).push(*walk(rank, 4))

    sites = in_group(6, island)
    assert same_bits(*(site.anchor for site in sites))
    held = sum(w * site.residual for w, site in zip(weights, sites, strict=True))
    total = sum(w * sum(walk(rank, 4)) for rank, w in enumerate(weights))
    torch.testing.assert_close(held - sum(weights) * sites[0].anchor, total, rtol=0, atol=1e-6)


def test_dense_moves_what_a_ring_does():
    sites = in_group(4, lambda g, r: Pushed(g, ZEROS, compressor="dense").push(*walk(r, 1)))
    for site in sites:
        assert moved(site.reports[0]) == pytest.approx(site.reports[0].dense_bytes, rel=0.01)


def test_eight_islands_move_a_few_payloads_and_round_as_finely_as_two(monkeypatch):
    def run(islands):
        sites = in_group(islands, lambda g, r: Pushed(g, ZEROS).push(*walk(r, 6)))
        error = sites[0].anchor + sum(sum(walk(rank, 6)) for rank in range(islands)) / islands
        assert abs(error.mean()) < 0.02 * error.std()
        return max(moved(site.reports[-1]) for site in sites), error.std()

    (relayed, noisy), (_, with_two) = run(8), run(2)
    monkeypatch.setattr(Visible, "relayed_from", 100)
    assert relayed < 0.7 * run(8)[0] and noisy < 1.1 * with_two


def test_weights_far_apart_are_not_relayed():
    def island(group, rank):
        return Pushed(group, ZEROS, weight=10.0**-rank).push(*walk(rank, 2))

    for site in in_group(4, island):
        assert site.residual.abs().max() < site.step_size


def test_pieces_are_dealt_evenly_and_mostly_stay_when_an_island_leaves():
    sizes = tuple(2**20 - 3000 * (index % 200) for index in range(600))
    before, after = (
        assign_owners(sizes, tuple(range(16))),
        assign_owners(sizes, tuple(range(1, 16))),
    )
    assert sorted(index for owned in before.values() for index in owned) == list(range(600))
    assert max(sum(sizes[i] for i in owned) for owned in before.values()) < 1.15 * sum(sizes) / 16
    assert sum(len(before[slot] & after[slot]) for slot in after) > 0.8 * 600


@pytest.mark.parametrize("nth", [1, 2, 3, 4])
@pytest.mark.lighthouse
def test_an_exchange_that_fails_at_any_stage_is_retried(nth):
    expected, *_ = in_group(4, lambda g, r: Pushed(g, ZEROS).push(*walk(r, 3)))
    with cluster(4) as made:
        sites = [Pushed(manager, ZEROS) for manager in made.managers("abcd", timeout=3)]
        break_collective(sites[2].manager, 1, nth)
        together(*(lambda r=r: sites[r].push(*walk(r, 3)) for r in range(4)))
    assert not sites[2].reports[1].committed
    assert same_bits(expected.anchor, *(site.anchor for site in sites))


@pytest.mark.parametrize("kind", ["replay", "copy"])
@pytest.mark.lighthouse
def test_an_owner_that_misses_a_commit_keeps_what_it_absorbed(kind, monkeypatch):
    monkeypatch.setattr(state, "_LOGGED_ROUNDS", 64 if kind == "replay" else 0)
    pushes = [walk(rank, 4) for rank in range(4)]
    with cluster(4) as made:
        sites = [Pushed(manager, ZEROS) for manager in made.managers("abcd")]
        lose_vote(sites[3].manager, 1)
        for site in sites[:3]:  # They sit out the round in which the fourth is healed.
            site.diloco._weight = iter([1, 1, 0, 1, 1]).__next__
        together(
            *(
                lambda s=s, p=p: s.push(*p[:2], ZEROS, *p[2:])
                for s, p in zip(sites[:3], pushes, strict=False)
            ),
            lambda: sites[3].push(*pushes[3]),
        )
    assert [report.healed for report in sites[3].reports if report.healed] == [kind]
    assert_all_is_kept(sites, sum(map(sum, pushes)))


@pytest.mark.lighthouse
def test_an_owner_that_commits_alone_takes_back_what_it_absorbed():
    with cluster(3, join_timeout=1.5) as made:
        a, *others = sites = [Pushed(manager, ZEROS) for manager in made.managers("abcd")]
        together(*(lambda r=r: sites[r].push(walk(r, 1)[0]) for r in range(4)))
        before = a.residual
        for site in others:
            lose_vote(site.manager, 1)
        together(*(lambda r=r: sites[r].push(walk(r, 2)[1]) for r in range(4)))
        together(
            lambda: a.push(ZEROS),
            *(lambda s=s: after_requests(s).push(ZEROS) for s in others),
        )
    assert a.reports[-1].healed == "copy"
    torch.testing.assert_close(a.residual, before + walk(0, 2)[1], rtol=0, atol=1e-7)


@pytest.mark.lighthouse
def test_a_split_round_is_settled_after_the_others_have_tried_again_without_the_committer():
    with cluster(4, join_timeout=1) as made:
        a, *others = sites = [Pushed(manager, ZEROS) for manager in made.managers("abcde")]
        together(*(lambda r=r: sites[r].push(walk(r, 1)[0]) for r in range(5)))
        failed_twice = threading.Barrier(5)

        def fail(vote, manager, wait):
            manager.report_error(RuntimeError("scripted"))
            outcome = vote()
            if wait:
                failed_twice.wait()
                after_requests(a)
            else:
                once(manager, "should_commit", lambda: True, lambda v: fail(v, manager, True))
            return outcome

        for m in (site.manager for site in others):
            once(m, "should_commit", lambda: True, lambda vote, m=m: fail(vote, m, False))

        def commit_alone():
            a.push(walk(0, 2)[1])
            failed_twice.wait()
            a.diloco._weight = 0.0
            a.push(ZEROS)

        together(commit_alone, *(lambda r=r: sites[r].push(walk(r, 2)[1]) for r in range(1, 5)))
    assert [report.islands for report in others[0].reports] == [5, 5, 4, 5]
    assert_all_is_kept(sites, sum(sum(walk(rank, 2)) for rank in range(5)))


def test_overlap_fragments_and_finish():
    def island(group, rank):
        return Site(group, rank, fragments=3, fragment_sync_delay=1).train(20).finish().weights()

    assert same_bits(*in_group(5, island))


def test_a_buffer_is_averaged_beside_relayed_weights():
    def island(group, rank):
        model = nn.BatchNorm1d(8, momentum=1.0)
        inner, outer = (torch.optim.SGD(model.parameters(), 1.0) for _ in range(2))
        with SparseDiLoCo(group, [model], inner, outer, 1):
            model(torch.full((2, 8), rank + 1.0)).sum().backward()
            inner.step()
        return model.running_mean

    assert all(mean.tolist() == 8 * [2.5] for mean in in_group(4, island))
