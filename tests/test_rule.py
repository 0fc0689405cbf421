"""The product does what `rule.py` says, and the rule's pieces do what they claim."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from diloco_sparse import SparseDiLoCo, Visible, rule
from diloco_sparse.compress import visible
from diloco_sparse.compress.chunks import seed_of
from diloco_sparse.kernels.table import Row
from tests.support import plain_kernels
from tests.support.islands import flat, in_group, noise, same_bits
from tests.support.plain_island import ReferenceIsland

SHAPES = {"a": (70, 64), "b": (33, 130)}
"""Tensors this small are their own sample. Both end within a block and within a group."""
STEPS, DECAY, WEIGHTS = 2, 0.5, (1.0, 2.0, 0.5)
PACES = {
    "rising": [1.25**round for round in range(24)],
    "falling": [200 * 0.8**round for round in range(24)],
    "swinging": [30.0 ** (round % 3 == 1) * (round % 7 != 5) for round in range(24)],
    "settling": 24 * [400],
}


def dithers(slot):
    def of(name, shape):
        size = math.prod(shape)
        whole = Row(0, 0, 0, 0, size, seed=seed_of(name))
        return plain_kernels.dither(whole, visible.slot_shift(slot))[:size].view(shape)

    return {name: of(name, shape) for name, shape in SHAPES.items()}


def train(group, rank, paces, pull=0.0):
    """For each round: the weights and second moments that went into it, and the state after."""
    model = nn.ParameterDict({name: noise(len(name), 0.03, s) for name, s in SHAPES.items()})
    inner = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.9), weight_decay=DECAY)
    latest, rounds = {}, []

    def copies(tensors):
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}

    def look(*_):
        squares = {name: inner.state[p]["exp_avg_sq"] for name, p in model.items()}
        latest.update(local=copies(model), squares=copies(squares))

    inner.register_step_post_hook(look)
    with SparseDiLoCo(group, [model], inner, None, STEPS, weight=WEIGHTS[rank]) as diloco:
        for round, pace in enumerate(paces):
            inner.param_groups[0]["lr"], anchors = 1e-5 * pace, copies(model)
            for step in range(STEPS):
                for index, (name, shape) in enumerate(SHAPES.items()):
                    seed = 1000 * rank + 4 * round + 2 * step + index
                    loudness = noise(rank + round // 9, 1.5, (shape[0], 1)).exp()
                    model[name].grad = loudness * (noise(seed + 9, 1, shape) + noise(0, 0.4, shape))
                    model[name].grad += pull * loudness * model[name].detach()
                inner.step()
            state = diloco.state_dict()
            (products, magnitudes), _ = state["outer"][0]["statistics"]
            after = {key: copies(state[key]) for key in ("anchor", "residual")}
            agreement = products / magnitudes if magnitudes else 0.0
            rounds.append({"start": anchors, **latest, **after, "agreement": agreement})
    return rounds


@pytest.mark.parametrize("pace", PACES)
def test_three_islands_follow_the_rule(pace):
    pull = 1000 * (pace == "settling")  # Towards zero, and far stronger than the noise.
    histories = in_group(3, lambda group, rank: train(group, rank, PACES[pace], pull))
    helds = []
    rows = sum(shape[0] for shape in SHAPES.values())
    islands = [ReferenceIsland(STEPS, dithers(slot), torch.zeros(rows).char()) for slot in range(3)]
    shares, told, agreement = [weight / sum(WEIGHTS) for weight in WEIGHTS], {}, 0.0
    for speed, seen in zip(PACES[pace], zip(*histories, strict=True), strict=True):
        start, decay = seen[0]["start"], 1 - (1 - 1e-5 * speed * DECAY) ** STEPS
        expected = flat(start.values())
        for rank, (island, own) in enumerate(zip(islands, seen, strict=True)):
            movements = {name: start[name] - own["local"][name] for name in SHAPES}
            others = [(levels, shares[other]) for other, levels in told.items() if other != rank]
            inner = own["squares"], 1e-5 * speed, decay
            sent = island.send(start, movements, *inner, others, agreement)
            expected -= shares[rank] * flat(sent.values())
            # A weight that lies on a threshold may be sent a round earlier or later.
            error = flat(island.residuals.values()) - flat(own["residual"].values())
            assert (error.abs() > 0.002 * island.steps["a"].held).sum() <= 12
        assert same_bits(*(flat(own["anchor"].values()) for own in seen))
        assert ((expected - flat(seen[0]["anchor"].values())).abs() > 1e-6).sum() <= 36
        told, agreement = dict(enumerate(each.told for each in islands)), seen[0]["agreement"]
        helds.append(islands[0].steps["a"].held)
    assert (helds[-1] < max(helds) / 2) == bool(pull)
    assert (
        flat(seen[0]["anchor"].values()) != flat(histories[0][0]["start"].values())
    ).sum() > 2000


@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.SGD, 3.0), (torch.optim.AdamW, 3e-3)])
def test_a_regression_without_noise_is_solved_as_far_as_bf16_can_see(kind, lr):
    target = noise(1, 0.1)

    def island(group, rank):
        model = nn.ParameterDict({"w": noise(2, 0.05)})
        inner = kind(model.parameters(), lr, weight_decay=0)
        with SparseDiLoCo(group, [model], inner):
            for step in range(400):
                inner.zero_grad()
                inputs = noise(1000 * rank + step + 3, 1, (32, 128))
                (inputs @ (model["w"] - target).T).square().mean().backward()
                inner.step()
        return model["w"].detach()

    assert (in_group(2, island)[0] - target).norm() < 2 * 2**-7 * target.norm()


def test_the_agreement_is_that_of_the_signs_of_what_was_learned():
    *_, seen = zip(*in_group(2, lambda group, rank: train(group, rank, 6 * [50])), strict=True)
    kept = flat(seen[0]["start"].values()) * (1 - 5e-4 * DECAY) ** STEPS
    first, second = ((kept - flat(own["local"].values())).sign() for own in seen)
    assert seen[0]["agreement"] == pytest.approx((first * second).mean().item(), abs=0.1)
    assert seen[0]["agreement"] > 0.2


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 0.1, 1, 30, 1000]), min_size=2, max_size=7),
    st.sampled_from([Visible(), Visible(max_bytes=2600), "pulse"]),
)
def test_sent_plus_residual_is_what_the_compressor_was_given(paces, compressor):
    def island(group, rank):
        model = nn.ParameterDict({name: noise(1, 0.03, s) for name, s in SHAPES.items()})
        inner, given = torch.optim.SGD(model.parameters(), 1e-5), []
        start = flat(model.parameters())
        with SparseDiLoCo(group, [model], inner, None, 1, compressor=compressor) as diloco:
            for round, pace in enumerate(paces):
                for parameter in model.parameters():
                    parameter.grad = pace * noise(100 * rank + round + 2, 1, parameter.shape)
                (products, magnitudes), _ = diloco.state_dict()["outer"][0]["statistics"]
                stretch = rule.stretch(0.5, products / (magnitudes or 1)) if round else 1.0
                given.append(flat(update(1e-5 * p.grad, stretch) for p in model.parameters()))
                inner.step()
        residual = flat(diloco.state_dict()["residual"].values())
        return start - flat(model.parameters()), residual, sum(given)

    (sent, *first), (_, *second) = in_group(2, island)
    residual, given = (sum(pair) / 2 for pair in zip(first, second, strict=True))
    torch.testing.assert_close(sent + residual, given, rtol=0, atol=1e-7 + 1e-9 * max(paces))


def update(movement, stretch):
    blocks = rule.as_blocks(movement)
    mixed = rule.mixers(blocks, stretch, torch.ones(len(movement))) @ blocks
    return mixed.flatten(0, 1)[: len(movement)]


def test_the_stretch_runs_from_the_root_of_the_islands_to_one_as_they_agree():
    assert [rule.stretch(1 / n, 0) for n in (1, 4, 16)] == pytest.approx([1, 2, 4])
    stretches = [rule.stretch(1 / 4, agreement) for agreement in (-0.2, 0, 0.3, 0.6, 0.9, 1)]
    assert stretches == sorted(stretches, reverse=True) and stretches[::5] == pytest.approx([2, 1])


def test_a_sharp_direction_is_not_stretched_and_the_others_are():
    left, right = (torch.linalg.qr(noise(seed, 1, (n, 64))).Q for seed, n in enumerate((64, 300)))
    values = torch.cat([torch.tensor([30.0]), torch.ones(63)])
    mixed = update(left * values @ right.T, stretch=2.0)
    gains = (left.T @ mixed @ right).diagonal() / values
    assert 0.7 < gains[0] < 0.9 and gains[1:].min() > 5
    added = mixed - left * values @ right.T / math.sqrt(2)
    assert added.norm().item() == pytest.approx(math.sqrt(3) * values.norm().item(), rel=1e-3)


def test_rows_that_did_not_move_stay_still():
    movement = noise(0, 1e-3, (200, 80)) * (torch.arange(200)[:, None] % 50 == 3)
    assert torch.equal(update(movement, 2.0).any(1), movement.any(1))


def test_a_row_that_one_island_alone_trains_gets_the_whole_vote():
    loud, quiet = torch.tensor([3.5, 0.5]), torch.tensor([-9.5, 0.5])
    told_loud, told_quiet = (rule.levels(each, torch.zeros(2).char()) for each in (loud, quiet))
    assert rule.row_weights(loud, [(told_quiet, 0.75)]).tolist() == pytest.approx([2, 1])
    assert rule.row_weights(quiet, [(told_loud, 0.25)]).tolist() == pytest.approx([0, 1], abs=1e-3)
    assert rule.row_weights(loud, [(0 * told_loud, 0.75)]).tolist() == [1, 1]


def test_a_step_size_does_not_fall_with_the_pace_and_a_spike_does_not_set_it():
    def held(*wanted):
        step = rule.StepSize()
        return [(step := step.after(each, 0.0, 1.0, 0.0)).held for each in wanted]

    assert held(1, 3, 5, 0, 0.01, 0.01) == [1, 2, *4 * [3]]
    assert held(*20 * [1], 1000)[-1] < 1.4 and held(*5 * [0.01], *40 * [1])[-1] > 0.7


def test_a_step_size_is_finer_while_it_is_large_beside_weights_that_have_not_moved_far():
    def step(movement, rounds):
        size = rule.StepSize()
        for _ in range(rounds):
            size = size.after(movement, weights=1.0, span=20.0, least=0.03)
        return size.held

    assert [step(m, 9) for m in (0.001, 0.01, 0.02, 0.1)] == pytest.approx([0.03, 0.2, 0.25, 0.8])
    assert step(0.1, 19) == pytest.approx(2)
