"""`Visible(max_bytes=...)` is a ceiling on what an island sends in a round."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from diloco_sparse import MismatchError, SparseDiLoCo, Visible
from tests.support.islands import alone, flat, in_group, noise, plain_mean, same_bits, step_sizes


class Walker:
    """Twelve tensors that move by noise, some four times as fast as others."""

    def __init__(self, group, rank, max_bytes, compressor=None, outer=plain_mean, **options):
        self.model = nn.ParameterList(noise(index, 0.1, (256, 128)) for index in range(12))
        self.inner, self.rank = plain_mean(self.model.parameters()), rank
        self.reports, self.steps, self.moved = [], [], 0
        self.diloco = SparseDiLoCo(
            group,
            [self.model],
            self.inner,
            outer and outer(self.model.parameters()),
            1,
            compressor=compressor or Visible(max_bytes=max_bytes),
            on_round=self.reports.append,
            **options,
        ).__enter__()

    def walk(self, *paces):
        for pace in paces:
            for index, parameter in enumerate(self.model):
                seed = 10**6 * self.rank + 100 * self.diloco.round + index + 50
                parameter.grad = noise(seed, pace * (1 + index % 4), parameter.shape)
            self.moved += flat(parameter.grad for parameter in self.model)
            self.inner.step()
            self.steps.append(step_sizes(self.diloco))
        return self

    @property
    def sent(self):
        return [report.bytes_sent for report in self.reports]


@pytest.mark.parametrize(("islands", "max_bytes"), [(2, 5000), (3, 10_000), (5, 24_000)])
@pytest.mark.parametrize("outer", [plain_mean, None])
def test_the_ceiling_holds_in_every_round_and_nothing_is_lost(islands, max_bytes, outer):
    def island(group, rank):
        options = {"outer": outer, "key": bytes(32), "name": f"{rank}" + 100 * "é"}
        walker = Walker(group, rank, max_bytes, **options)
        return walker.walk(*6 * [1e-4], 1e-2, *3 * [1e-4])

    walkers = in_group(islands, island)
    assert all(0.3 * max_bytes < max(walker.sent) <= max_bytes for walker in walkers)
    held = sum(flat(walker.diloco.state_dict()["residual"].values()) for walker in walkers)
    taken = flat(Walker(alone(), 0, None).model) - flat(walkers[0].model)
    moved = sum(walker.moved for walker in walkers)
    if outer:  # The own outer step stretches the movement.
        torch.testing.assert_close(held + islands * taken, moved, rtol=0, atol=2e-5)


def test_steps_settle_and_the_budget_is_used():
    rule = Visible(max_bytes=6000, step_scale=0.25)
    walker, _ = in_group(2, lambda g, r: Walker(g, r, None, rule).walk(*40 * [1e-4]))
    changes = [b / a for pair in pairwise(walker.steps[2:]) for a, b in zip(*pair, strict=True)]
    assert min(changes) > 0.98 and sum(walker.steps[-1]) < 2 * sum(walker.steps[2])
    assert max(walker.sent) <= 6000 and sum(walker.sent) / 40 > 4000


@pytest.mark.parametrize(("spike", "max_bytes"), [(3e-3, 40_000), (1e-2, 14_000)])
def test_steps_come_back_down_to_the_rules_own_after_a_spike(spike, max_bytes):
    paces = 1e-5, 1e-5, spike, *90 * [1e-5]
    free, capped = (Walker(alone(), 0, budget).walk(*paces) for budget in (None, max_bytes))
    assert sum(capped.steps[2]) > 1.2 * sum(free.steps[2])
    assert capped.steps[-1] == pytest.approx(free.steps[-1], rel=1e-3)


def test_a_budget_too_small_for_so_many_islands_stops_them_all():
    def island(group, rank):
        with pytest.raises(MismatchError, match=r"too small for 4 islands.* at least \d+"):
            Walker(group, rank, 4000).walk(1e-4)

    in_group(4, island)


def test_another_rules_checkpoint_goes_on_with_sound_steps():
    before, after = Walker(alone(), 0, None, "pulse").walk(1e-4), Walker(alone(), 0, 50_000)
    after.model.load_state_dict(before.model.state_dict())
    after.diloco.load_state_dict(before.diloco.state_dict())
    assert (flat(after.walk(1e-4).model) - flat(before.model)).abs().max() < 0.05


def test_a_generous_budget_changes_nothing():
    paces = 1e-4, 1e-4, 1e-3, 1e-3, 5e-4
    free, capped = (Walker(alone(), 0, budget).walk(*paces) for budget in (None, 10**7))
    assert same_bits(flat(free.model), flat(capped.model))


def test_a_resumed_run_keeps_its_steps():
    unbroken, resumed = Walker(alone(), 0, 4000).walk(*3 * [1e-4]), Walker(alone(), 0, 4000)
    resumed.model.load_state_dict(unbroken.model.state_dict())
    resumed.diloco.load_state_dict(copy.deepcopy(unbroken.diloco.state_dict()))
    assert same_bits(*(flat(walker.walk(1e-4, 1e-5).model) for walker in (unbroken, resumed)))


@pytest.mark.parametrize(
    ("max_bytes", "cause"),
    [(500, r"at least \d+ for this model, not 500"), (0, "max_bytes must be"), ("1MB", "'1MB'")],
)
def test_a_budget_that_cannot_be_held_is_refused(max_bytes, cause):
    with pytest.raises(ValueError, match=cause):
        Walker(alone(), 0, max_bytes)
