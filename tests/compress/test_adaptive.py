"""`Visible(adaptive=True)`, against the plain rule."""

import copy

import pytest
import torch
from torch import nn

from diloco_sparse import SparseDiLoCo, Visible
from tests.support.islands import Pushed, Site, alone, in_group, noise, plain_mean, same_bits

ADAPTIVE, START = Visible(adaptive=True), noise(0, 0.05, (256, 256))


def walk(seed, *paces):
    return [noise(100 * seed + at + 1, pace, START.shape) for at, pace in enumerate(paces)]


def exponent(site):
    state = site.diloco.state_dict()
    raised = [held for _, chunks in state["budgeted"] for _, held in chunks]
    return max([state["steps"][0][1], *raised])


@pytest.mark.parametrize("islands", [2, 5])
def test_nothing_is_lost_while_the_step_size_holds_or_grows(islands):
    moves = [walk(rank, *4 * [2e-3], *3 * [8e-3]) for rank in range(islands)]
    sites = in_group(islands, lambda g, r: Pushed(g, START, compressor=ADAPTIVE).push(*moves[r]))
    assert same_bits(*(site.anchor for site in sites))
    taken = islands * (START - sites[0].anchor)
    held = sum(site.residual for site in sites)
    torch.testing.assert_close(taken + held, sum(map(sum, moves)), rtol=0, atol=2e-6)


def test_a_falling_step_size_sets_off_no_burst_and_drops_only_noise():
    drift = noise(9, 1e-3, START.shape)
    moves = [move + drift for move in walk(0, *6 * [2e-2], *3 * [3e-3])]
    plain, adaptive = (
        Pushed(alone(), START, compressor=rule).push(*moves)
        for rule in (Visible(displacements=4.5), ADAPTIVE)
    )
    assert plain.reports[6].payload_bytes > 2.5 * plain.reports[5].payload_bytes
    assert adaptive.reports[6].payload_bytes < 1.5 * adaptive.reports[5].payload_bytes
    kept = START - adaptive.anchor + adaptive.residual
    share = (kept * sum(moves)).sum() / sum(moves).square().sum()
    assert share == pytest.approx(1, abs=0.1)


def test_the_step_size_comes_back_after_a_spike_under_a_budget():
    site = Pushed(alone(), START, compressor=Visible(max_bytes=2500, adaptive=True))
    usual = exponent(site.push(*walk(0, *3 * [1e-5])))
    assert exponent(site.push(*walk(1, 3e-3))) >= usual + 4
    assert exponent(site.push(*walk(2, *12 * [1e-5]))) <= usual + 1
    assert max(report.payload_bytes for report in site.reports) <= 2500


def test_a_tensor_with_larger_gradients_gets_a_finer_step():
    model = nn.ParameterList([START.clone(), START.clone()])
    inner = torch.optim.Adam(model.parameters(), 2e-3)
    outer = plain_mean(model.parameters())
    with SparseDiLoCo(alone(), [model], inner, outer, 1, compressor=ADAPTIVE) as diloco:
        model[0].grad, model[1].grad = noise(1, 1.0, START.shape), noise(2, 1 / 16, START.shape)
        inner.step()
    (_, loud, _), (_, quiet, _) = diloco.state_dict()["steps"]
    assert quiet - loud == 2


@pytest.mark.parametrize("stop", [6, 8], ids=["after a round", "in flight"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(stop):
    options = {"compressor": ADAPTIVE, "fragment_sync_delay": 1, "lr": 1e-2}
    unbroken, resumed = Site(alone(), 0, **options).train(stop), Site(alone(), 0, **options)
    for part in ("model", "inner", "diloco"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(unbroken, part).state_dict()))
    resumed.steps = stop
    assert same_bits(unbroken.train(7).weights(), resumed.train(7).weights())


@pytest.mark.parametrize(("first", "second"), [("visible", ADAPTIVE), (ADAPTIVE, "visible")])
def test_a_checkpoint_goes_on_under_the_other_rule(first, second):
    before = Pushed(alone(), START, compressor=first).push(*walk(0, 1e-5, 1e-5))
    after = Pushed(alone(), before.anchor, compressor=second)
    after.diloco.load_state_dict(before.diloco.state_dict())
    assert same_bits(after.residual, before.residual)
    assert exponent(after.push(*walk(1, 1e-5))) == exponent(before)
