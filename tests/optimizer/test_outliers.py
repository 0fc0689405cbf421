"""Finite garbage sits its round out, and ordinary training never does."""

import copy

import pytest
import torch

from tests.support.islands import COMPRESSORS, Site, alone, in_group, loss_on, mlp, same_bits


def scale(site):
    for parameter in site.model.parameters():
        parameter.data *= 1000


def flip_one_bit(site):
    site.model[2].weight.data[3, 41] = 2.0**32  # No sample of the tensor holds this weight.


def raise_the_rate(site):
    site.inner.param_groups[0]["lr"] = 10.0
    site.train(1).inner.param_groups[0]["lr"] = 1e-3


def sat_out(site):
    return [report.round for report in site.reports if report.error]


@pytest.mark.parametrize(
    ("damage", "size", "options"),
    [
        *((scale, 2, {"compressor": compressor}) for compressor in COMPRESSORS),
        *((flip_one_bit, 2, {"compressor": compressor}) for compressor in COMPRESSORS),
        (raise_the_rate, 3, {}),
        (scale, 5, {"fragments": 3, "fragment_sync_delay": 1}),
    ],
)
def test_garbage_sits_out_is_named_and_its_island_recovers(damage, size, options, caplog):
    def island(group, rank):
        site = Site(group, rank, **options).train(18)
        if rank == 1:
            damage(site)
        return site.train(45 - site.steps)

    healthy, damaged, *_ = in_group(size, island)
    assert sat_out(damaged) == [7] and "outlier" in damaged.reports[6].error
    assert ["1" in report.contributors for report in healthy.reports] == [
        round != 7 for round in range(1, 16)
    ]
    assert caplog.text.count("'1' sits out round 7: its update is an outlier") == size
    assert same_bits(healthy.saved("anchor"), damaged.saved("anchor"))
    assert healthy.saved("anchor").abs().max() < 1 and damaged.reports[-1].residual_norm < 10
    assert max(state["exp_avg_sq"].max() for state in damaged.inner.state.values()) < 1


@pytest.mark.parametrize("steps", [0, 1], ids=["in the first round", "after a step"])
def test_two_of_three_islands_with_no_past_are_caught(steps):
    def island(group, rank):
        site = Site(group, rank).train(1 + steps)
        if rank:
            scale(site)
        return site.train(2 - steps)

    assert in_group(3, island)[0].reports[0].contributors == ("0",)


def test_an_islands_past_survives_a_resume():
    before = in_group(2, lambda group, rank: Site(group, rank, lr=1e-5).train(9))

    def island(group, rank):
        site = Site(group, rank, lr=1e-5, model=copy.deepcopy(before[rank].model))
        site.diloco.load_state_dict(before[rank].diloco.state_dict())
        site.train(1).model[0].weight.data *= 1 + rank / 2
        return site.train(2)

    assert [sat_out(site) for site in in_group(2, island)] == [[], [4]]


def test_random_weights_are_caught_in_long_rounds_too():
    def island(group, rank):
        site = Site(group, rank, sync_every=30).train(121)
        for parameter, other in zip(site.model.parameters(), mlp(7).parameters(), strict=True):
            parameter.data.lerp_(other, rank)
        return site.train(29)

    assert [sat_out(site) for site in in_group(2, island)] == [[], [5]]


def test_the_check_can_be_turned_off():
    def island(group, rank):
        site = Site(group, rank, reject_outliers=False).train(7)
        if rank:
            scale(site)
        return site.train(2)

    healthy, _ = in_group(2, island)
    assert healthy.reports[-1].contributors == ("0", "1") and healthy.weights().abs().max() > 10


def warm_up(site, rank):
    site.inner.param_groups[0]["lr"] = 1e-2 * min(site.steps / 12, 1)


def warm_up_beside_a_restarted_schedule(site, rank):
    site.inner.param_groups[0]["lr"] = 1e-2 * (site.steps / 1000 if rank else 1)


def raise_all_rates(site, rank):
    site.inner.param_groups[0]["lr"] = 1e-2 if site.steps >= 12 else 1e-6


def no_signal_until_one_island_has_some(site, rank):
    return float(rank and site.steps >= 18)


def spike(site, rank):
    return 1e6 if rank and site.steps == 21 else 1.0


@pytest.mark.parametrize("sync_every", [1, 3])
@pytest.mark.parametrize(
    "event",
    [
        warm_up,
        warm_up_beside_a_restarted_schedule,
        raise_all_rates,
        no_signal_until_one_island_has_some,
        spike,
    ],
)
def test_ordinary_training_is_never_an_outlier(event, sync_every, caplog):
    def island(group, rank):
        site = Site(group, rank, sync_every=sync_every)
        for site.steps in range(30):
            factor = event(site, rank)
            site.inner.zero_grad()
            (
                loss_on(site.model, 100 * rank + site.steps) * (1 if factor is None else factor)
            ).backward()
            site.inner.step()
        return site

    assert [sat_out(site) for site in in_group(2, island)] == [[], []]
    assert "identical batches" not in caplog.text


def test_unequal_step_counts_are_no_outliers():
    def island(group, rank):
        steps = 300 if rank else 1
        return Site(group, rank, sync_every=steps, lr=3e-3).train(2 * steps)

    assert [sat_out(site) for site in in_group(2, island)] == [[], []]


def test_a_lone_island_has_no_peers_to_be_judged_by():
    site = Site(alone(), 0, lr=1e-6).train(6)
    site.inner.param_groups[0]["lr"] = 1e-1
    assert not sat_out(site.train(6)) and not torch.allclose(site.model[0].bias, mlp()[0].bias)


@pytest.mark.parametrize("same_data", [True, False])
def test_identical_batches_are_warned_of_once(same_data, caplog):
    in_group(2, lambda group, rank: Site(group, 0 if same_data else rank).train(30))
    warning = "'0' and '1' make the same updates, so they seem to train on identical batches"
    assert caplog.text.count(warning) == same_data
