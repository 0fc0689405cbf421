"""The adaptive rule, which is the default, against the fixed one."""

import copy
from dataclasses import asdict, replace

import pytest
import torch
import yaml
from torch import nn

from diloco_sparse import SparseDiLoCo, Visible
from diloco_sparse.compress.visible import policy
from tests.support.islands import FIXED, Pushed, Site, alone, in_group, noise, plain_mean, same_bits

ADAPTIVE, START = Visible(), noise(0, 0.05, (256, 256))


def walk(seed, *paces):
    return [noise(100 * seed + at + 1, pace, START.shape) for at, pace in enumerate(paces)]


def exponent(site):
    state = site.diloco.state_dict()
    raised = [held for _, chunks in state["budgeted"] for _, held in chunks]
    return max([state["steps"][0][1], *raised])


def test_only_a_step_size_from_the_caller_selects_the_fixed_rule():
    saved = yaml.safe_load(yaml.safe_dump(asdict(ADAPTIVE)))
    assert Visible(**saved) == ADAPTIVE != FIXED
    assert replace(ADAPTIVE, max_bytes=10**6).adaptive and Visible(step_scale=2).adaptive
    assert replace(ADAPTIVE, spacings=4) == Visible(spacings=4) == replace(FIXED, spacings=4)
    assert (ADAPTIVE.spacings, ADAPTIVE.displacements, FIXED.adaptive) == (8, 24, False)


@pytest.mark.parametrize("pace", [1e-5, 2e-3], ids=["fine-tuning", "pre-training"])
@pytest.mark.parametrize("rule", [ADAPTIVE, FIXED])
def test_step_scale_multiplies_the_step_size(rule, pace):
    usual, halved = (
        exponent(Pushed(alone(), START, compressor=each).push(*walk(0, pace)))
        for each in (rule, replace(rule, step_scale=0.5))
    )
    assert halved == usual - 1


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, 10), (8, 10), (16, 6.8), (32, 4.5), (500, 4.5)]
)
def test_a_step_comes_to_span_more_movements_in_a_shorter_round(steps, expected, monkeypatch):
    monkeypatch.setattr(policy, "_AT_FIRST", 100)  # As if the run were far along.

    def exponent_after(movement):
        model = nn.ParameterList([torch.zeros(64, 64)])
        inner, outer = plain_mean(model.parameters()), plain_mean(model.parameters())
        model[0].grad = torch.full((64, 64), movement / steps)
        with SparseDiLoCo(alone(), [model], inner, outer, steps) as diloco:
            for _ in range(steps):
                inner.step()
        return diloco.state_dict()["steps"][0][1]

    boundary = 2**-6.5 / expected
    assert [exponent_after(factor * boundary) for factor in (0.98, 1.02)] == [-7, -6]


@pytest.mark.parametrize(("rule", "halvings"), [(ADAPTIVE, 1), (FIXED, 0)])
def test_what_muon_trains_has_half_the_step_size_under_the_adaptive_rule(rule, halvings):
    model = nn.ParameterList(torch.zeros(64, 64) for _ in range(3))
    inners = [
        torch.optim.AdamW([model[0]]),
        torch.optim.Muon([model[1]]),
        torch.optim.SGD([{"params": [model[2]], "use_muon": True}]),
    ]
    outer = plain_mean(model.parameters())
    with SparseDiLoCo(alone(), [model], inners, outer, 2, compressor=rule) as diloco:
        for inner in 2 * inners:  # With no gradients, only this loop moves the weights.
            inner.step()
            for parameter in model:
                parameter.data += noise(1, 1e-4, parameter.shape)
    adamw, muon, marked = (exponent for _, exponent in diloco.state_dict()["steps"])
    assert muon == marked == adamw - halvings


@pytest.mark.parametrize(("rule", "halvings"), [(ADAPTIVE, 2), (FIXED, 0)])
def test_an_adapter_has_a_quarter_of_the_step_size_under_the_adaptive_rule(rule, halvings):
    model = nn.ParameterDict({name: torch.zeros(64, 64) for name in ("full", "lora_A")})
    inner, outer = plain_mean(model.parameters()), plain_mean(model.parameters())
    for parameter in model.values():
        parameter.grad = noise(1, 1e-4, parameter.shape)
    with SparseDiLoCo(alone(), [model], inner, outer, 1, compressor=rule) as diloco:
        inner.step()
    full, adapter = (exponent for _, exponent in diloco.state_dict()["steps"])
    assert adapter == full - halvings


def test_hysteresis_keeps_a_weight_from_being_sent_back_and_forth():
    move = noise(1, 1e-3, START.shape)
    plain, adaptive = (
        Pushed(alone(), START, compressor=rule).push(*30 * [move, -move]).reports[-1].density
        for rule in (Visible(displacements=10), ADAPTIVE)
    )
    assert plain > 0.05 and adaptive < plain / 4


def test_the_first_short_rounds_of_a_steady_movement_do_not_lag():
    site = Pushed(alone(), START, compressor=ADAPTIVE).push(*8 * [move := walk(0, 2e-3)[0]])
    share = ((START - site.anchor) * move).sum() / (8 * move.square().sum())
    assert share == pytest.approx(1, abs=0.04)


def test_in_fine_tuning_a_movement_that_is_taken_back_is_sent_back():
    move = noise(1, 1e-5, START.shape)
    there, back = Pushed(alone(), START, compressor=ADAPTIVE).push(move, -move).reports
    assert back.density > 0.8 * there.density > 0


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
        for rule in (Visible(displacements=10), ADAPTIVE)
    )
    assert plain.reports[6].payload_bytes > 2.5 * plain.reports[5].payload_bytes
    assert adaptive.reports[6].payload_bytes < 1.5 * adaptive.reports[5].payload_bytes
    kept = START - adaptive.anchor + adaptive.residual
    share = (kept * sum(moves)).sum() / sum(moves).square().sum()
    assert share == pytest.approx(1, abs=0.1)


def test_the_step_size_comes_back_after_a_spike_under_a_budget():
    site = Pushed(alone(), START, compressor=Visible(max_bytes=2500))
    usual = exponent(site.push(*walk(0, *3 * [1e-5])))
    assert exponent(site.push(*walk(1, 3e-3))) >= usual + 4
    assert exponent(site.push(*walk(2, *12 * [1e-5]))) <= usual + 1
    assert max(report.payload_bytes for report in site.reports) <= 2500


@pytest.mark.parametrize("max_bytes", [1400, 1500, 1900, 2100])
def test_under_a_budget_a_steady_drift_arrives_whole(max_bytes):
    drift = noise(9, 1e-4, START.shape)
    moves = [move + drift for move in walk(0, *60 * [1e-4])]
    site = Pushed(alone(), START, compressor=Visible(max_bytes=max_bytes)).push(*moves)
    torch.testing.assert_close(START - site.anchor + site.residual, sum(moves), rtol=0, atol=1e-5)


def test_an_update_that_is_undone_does_not_shrink():
    large, small = walk(0, 2e-3, 4e-4)
    site = Pushed(alone(), START).push(large)
    before, private = site.anchor.clone(), site.diloco._private
    private.reconcile(site.diloco._shared, ledger={}, sent=[])  # A history without that round.
    kept = before - site.push(small).anchor + site.residual
    torch.testing.assert_close(kept, large + small, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stop", [6, 8], ids=["after a round", "in flight"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(stop):
    options = {"compressor": ADAPTIVE, "fragment_sync_delay": 1, "lr": 1e-2}
    unbroken, resumed = Site(alone(), 0, **options).train(stop), Site(alone(), 0, **options)
    for part in ("model", "inner", "diloco"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(unbroken, part).state_dict()))
    resumed.steps = stop
    assert same_bits(unbroken.train(7).weights(), resumed.train(7).weights())


@pytest.mark.parametrize(("first", "second"), [(FIXED, ADAPTIVE), (ADAPTIVE, FIXED)])
def test_a_checkpoint_goes_on_under_the_other_rule(first, second):
    before = Pushed(alone(), START, compressor=first).push(*walk(0, 1e-5, 1e-5))
    after = Pushed(alone(), before.anchor, compressor=second)
    after.diloco.load_state_dict(before.diloco.state_dict())
    assert same_bits(after.residual, before.residual)
    assert exponent(after.push(*walk(1, 1e-5))) == exponent(before)


def test_a_round_reports_its_error_beside_the_movement_and_the_weights():
    start = START[:64, :64]
    site = Pushed(alone(), start).push(move := noise(1, 1e-3, start.shape))
    report, error = site.reports[-1], site.residual.norm().item()
    assert report.error_to_movement == pytest.approx(error / move.norm().item(), rel=1e-3)
    assert report.error_to_weights == pytest.approx(error / start.norm().item(), rel=1e-3)
    assert Pushed(alone(), start, compressor="dense").push(move).reports[-1].error_to_weights == 0


@pytest.mark.parametrize(
    ("rule", "pace", "remedy"),
    [
        (FIXED, 5e-3, "the default rule"),
        (Visible(step_scale=4, max_bytes=10**9), 5e-3, "step_scale=2"),
        (Visible(max_bytes=3000), 5e-3, "max_bytes=6000"),
        (ADAPTIVE, 5e-3, None),
        (ADAPTIVE, 1e-5, None),
        ("topk", 5e-3, None),
    ],
)
def test_an_error_that_is_large_beside_both_movement_and_weights_is_warned_of(
    rule, pace, remedy, caplog
):
    site = Pushed(alone(), START, compressor=rule).push(*4 * walk(0, pace))
    assert not caplog.messages
    site.push(*12 * walk(0, pace))
    assert [remedy in message for message in caplog.messages] == [True] * bool(remedy)
