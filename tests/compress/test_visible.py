"""`visible` conserves movement, and says when its rounding is coarse."""

import pytest
import torch

from diloco_sparse import Visible
from tests.support.islands import Pushed, alone, in_group, noise, same_bits

START = noise(0, 0.05, (256, 256))


def walk(seed, *paces):
    return [noise(100 * seed + at + 1, pace, START.shape) for at, pace in enumerate(paces)]


@pytest.mark.parametrize("pace", [1e-6, 2e-3], ids=["fine-tuning", "pre-training"])
def test_step_scale_multiplies_the_step_size(pace):
    usual, halved = (
        Pushed(alone(), START, compressor=Visible(step_scale=scale)).push(*walk(0, pace)).step_size
        for scale in (1, 0.5)
    )
    assert halved == usual / 2


def test_a_group_that_is_marked_for_muon_has_half_the_step_size():
    def marked(parameters):
        return torch.optim.SGD([{"params": parameters, "use_muon": True}], lr=1.0)

    usual, muon = Pushed(alone(), START), Pushed(alone(), START, inner=marked)
    assert muon.push(*walk(0, 2e-3)).step_size == usual.push(*walk(0, 2e-3)).step_size / 2


def test_the_shared_weights_keep_up_with_a_steady_movement():
    site = Pushed(alone(), START).push(*64 * [move := walk(0, 2e-3)[0]])
    share = ((START - site.anchor) * move).sum() / (64 * move.square().sum())
    assert share == pytest.approx(1, abs=0.04)


def test_in_fine_tuning_a_movement_that_is_taken_back_is_sent_back():
    move = noise(1, 1e-5, START.shape)
    there, back = Pushed(alone(), START).push(move, -move).reports
    assert back.density > 0.8 * there.density > 0


@pytest.mark.parametrize("islands", [2, 5])
def test_nothing_is_lost_as_the_pace_rises_and_falls(islands):
    moves = [walk(rank, *2 * [2e-3], *2 * [8e-3], 1e-4, 0, 1e-5) for rank in range(islands)]
    sites = in_group(islands, lambda g, r: Pushed(g, START).push(*moves[r]))
    assert same_bits(*(site.anchor for site in sites))
    taken = islands * (START - sites[0].anchor)
    held = sum(site.residual for site in sites)
    torch.testing.assert_close(taken + held, sum(map(sum, moves)), rtol=0, atol=2e-6)


def test_a_falling_pace_sets_off_no_burst():
    site = Pushed(alone(), START).push(*walk(0, *6 * [2e-2], *3 * [3e-3]))
    sizes = [report.payload_bytes for report in site.reports]
    assert max(sizes[6:]) < sizes[5]


@pytest.mark.parametrize("max_bytes", [1400, 1500, 1900, 2100])
def test_under_a_budget_a_steady_drift_arrives_whole(max_bytes):
    drift = noise(9, 1e-4, START.shape)
    moves = [move + drift for move in walk(0, *60 * [1e-4])]
    site = Pushed(alone(), START, compressor=Visible(max_bytes=max_bytes)).push(*moves)
    torch.testing.assert_close(START - site.anchor + site.residual, sum(moves), rtol=0, atol=1e-5)


def test_a_round_reports_its_error_beside_the_movement_and_the_weights():
    start = START[:64, :64]
    site = Pushed(alone(), start).push(move := noise(1, 1e-3, start.shape))
    report, error = site.reports[-1], site.residual.norm().item()
    assert report.error_to_movement == pytest.approx(error / move.norm().item(), rel=1e-2)
    assert report.error_to_weights == pytest.approx(error / start.norm().item(), rel=1e-3)
    assert Pushed(alone(), start, compressor="dense").push(move).reports[-1].error_to_weights == 0


@pytest.mark.parametrize(
    ("rule", "pace", "warns"),
    [
        (Visible(step_scale=4, max_bytes=10**9), 5e-3, True),
        (Visible(max_bytes=1200), 5e-3, True),
        (Visible(step_scale=4), 1e-5, False),
        (Visible(), 5e-3, False),
        (Visible(), 1e-5, False),
        ("topk", 5e-3, False),
    ],
)
def test_settings_that_make_the_error_large_beside_the_weights_are_warned_of(
    rule, pace, warns, caplog
):
    site = Pushed(alone(), START, compressor=rule).push(*4 * walk(0, pace))
    assert not caplog.messages
    site.push(*12 * walk(0, pace))
    assert ["more coarsely" in message for message in caplog.messages] == [True] * warns
