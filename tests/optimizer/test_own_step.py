"""The library's own outer step works wherever a round does, and comes close to pooled training."""

import copy

import pytest
import torch
from torch import nn

from diloco_sparse import Bucket, MismatchError, SparseDiLoCo, Visible
from tests.support.islands import (
    COMPRESSORS,
    Site,
    alone,
    flat,
    in_group,
    loss_on,
    mlp,
    nesterov,
    noise,
    plain_mean,
    same_bits,
    together,
)


def held_out(model):
    return loss_on(model, -1, 2048).item()


def statistics(site):
    return [outer["statistics"] for outer in site.diloco.state_dict()["outer"]]


def same_statistics(first, *others):
    for other in others:
        torch.testing.assert_close(
            *(without_names(statistics(s)) for s in (first, other)), rtol=0, atol=0
        )
    return all(told for _, told in statistics(first))


def without_names(statistics):
    return [(pairs, [each[1:] for each in told]) for pairs, told in statistics]


def test_a_lone_island_takes_exactly_its_inner_optimizers_steps():
    site, model = Site(alone(), 0, outer=None, compressor="dense").train(12), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(12):
        optimizer.zero_grad()
        loss_on(model, step).backward()
        optimizer.step()
    torch.testing.assert_close(site.weights(), flat(model.parameters()), rtol=0, atol=1e-6)


def pooled(islands, lr):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for step in range(160):
        optimizer.zero_grad()
        sum(loss_on(model, 1000 * rank + step) for rank in range(islands)).backward()
        optimizer.step()
    return held_out(model)


def apart(islands, **options):
    sites = in_group(islands, lambda g, rank: Site(g, rank, sync_every=8, **options).train(160))
    return held_out(sites[0].model)


def test_it_keeps_up_with_pooled_training_where_the_plain_mean_falls_behind():
    assert apart(3, outer=None, lr=3e-3) < pooled(3, 3e-3) < apart(3, outer=plain_mean, lr=3e-3)


def test_it_does_not_overshoot_at_a_high_rate_where_few_directions_matter():
    assert apart(4, outer=None, lr=1e-2, compressor="dense") < 1.3 * pooled(4, 1e-2)


@pytest.mark.parametrize(
    "options",
    [
        *({"compressor": name} for name in COMPRESSORS),
        {"compressor": Visible(max_bytes=30_000)},
        {"fragments": 3, "fragment_sync_delay": 1},
        {"fragment_sync_delay": 2, "max_staleness": 4},
        {"fragment_update_alpha": 0.5},
    ],
    ids=str,
)
def test_five_islands_of_unequal_weight_learn_and_hold_equal_bits(options):
    def island(group, rank):
        return Site(group, rank, outer=None, weight=2 + rank, **options).train(60).finish()

    sites = in_group(5, island)
    assert same_bits(*(site.weights() for site in sites)) and same_statistics(*sites)
    assert held_out(sites[0].model) < 0.3 * held_out(mlp())


def test_a_bucket_gives_the_bits_of_a_process_group_and_a_newcomer_replays_them(tmp_path):
    def island(peers, rank):
        return Site(peers, rank, outer=None, name=f"site{rank}").train(15)

    bucket = {"url": tmp_path, "min_islands": 2}
    first, second = together(*(lambda r=r: island(Bucket(**bucket), r) for r in range(2)))
    newcomer = Site(Bucket(**bucket), 2, outer=None, name="site2")
    newcomer.diloco.catch_up()
    for site in (first, second, newcomer):
        site.diloco.__exit__(RuntimeError)
    sites = [first, newcomer, in_group(2, island)[0]]
    assert same_bits(*(site.weights() for site in sites)) and same_statistics(*sites)


@pytest.mark.parametrize("stop", [9, 10, 11], ids=["after a round", "within one", "in flight"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(stop):
    def island(group, rank):
        options = {"outer": None, "fragment_sync_delay": 1, "max_staleness": 1, "lr": 1e-2}
        site = Site(group, rank, **options).train(stop)
        saved.setdefault(rank, {p: copy.deepcopy(getattr(site, p).state_dict()) for p in parts})
        return site.train(8).finish().weights()

    def resumed(group, rank):
        site = Site(group, rank, outer=None, fragment_sync_delay=1, max_staleness=1, lr=1e-2)
        for part, state in saved[rank].items():
            getattr(site, part).load_state_dict(state)
        site.steps = stop
        return site.train(8).finish().weights()

    saved, parts = {}, ("model", "inner", "diloco")
    assert same_bits(*in_group(2, island), *in_group(2, resumed))


@pytest.mark.parametrize("options", [{}, {"fragment_sync_delay": 1, "max_staleness": 1}], ids=str)
def test_weight_decay_is_applied_once_and_not_to_a_tensor_without_gradients(options):
    def island(group, rank):
        model = nn.ParameterList(noise(seed, 1.0) for seed in range(2))
        inner = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.5)
        with SparseDiLoCo(group, [model], inner, None, 3, compressor="dense", **options) as diloco:
            for step in range(30):
                # Half of the rows learn, so that the islands have something to stretch.
                learning = torch.arange(128)[:, None] < 64
                model[0].grad = noise(100 * rank + step + 2, 1.0) * learning
                inner.step()
            diloco.finish()
        return model

    decayed, untouched = in_group(3, island)[0]
    torch.testing.assert_close(decayed[64:], noise(0, 1.0)[64:] * 0.995**30, rtol=2e-3, atol=1e-5)
    assert torch.equal(untouched, noise(1, 1.0))


def test_islands_that_reach_the_optimum_within_a_round_do_not_overshoot_for_good():
    """The stretch would more than double each round's movement, if it did not fall."""

    def island(group, rank):
        model = nn.ParameterList([noise(0, 1.0, (64, 64)), noise(1, 1.0, (64,))])
        inner = torch.optim.SGD(model.parameters(), lr=0.5)
        with SparseDiLoCo(group, [model], inner, None, 8, compressor="dense"):
            for step in range(160):
                for parameter in model:
                    jitter = noise(1000 * rank + step + 2, 0.01, parameter.shape)
                    parameter.grad = parameter.detach() + jitter
                inner.step()
        return flat(model.parameters())

    assert in_group(8, island)[0].square().mean().sqrt() < 0.03


def step_sizes(shapes, inner=torch.optim.SGD, outer=None, sync_every=8, lr=1.0, **options):
    """The step size of each tensor after one round, in RMS movements of that round."""
    model = nn.ParameterList(torch.zeros(shape) for shape in shapes)
    optimizer = inner(model.parameters(), lr)
    outer = outer and outer(model.parameters())
    with SparseDiLoCo(alone(), [model], optimizer, outer, sync_every, **options) as diloco:
        diloco.catch_up()  # This takes the start.
        for _ in range(sync_every):
            for parameter in model:
                parameter.data += 1e-3 / sync_every
            optimizer.step()
    return [step[0] / 1e-3 for _, step in diloco.state_dict()["steps"]]


def test_a_step_size_suits_the_tensor_the_round_and_both_optimizers():
    (wide,) = step_sizes(square := [(128, 128)])
    narrow = step_sizes([(16, 512), (512, 16), (512,), (64, 512)])
    assert [step / wide for step in narrow] == pytest.approx([1 / 8, 1 / 8, 1 / 8, 1 / 2])
    for change, factor in [
        ({"sync_every": 200}, 1 / 4),
        ({"sync_every": 2}, 4**0.75),
        ({"lr": 1e-4}, 0.04 * 8**0.75),
        ({"outer": nesterov}, 7 ** (-2 / 3)),
        ({"inner": torch.optim.Muon}, 1 / 2),
    ]:
        assert step_sizes(square, **change) == pytest.approx([factor * wide], rel=1e-4)


def test_a_state_goes_on_under_the_outer_step_that_it_was_started_with():
    unbroken, resumed = Site(alone(), 0, outer=nesterov).train(6), Site(alone(), 0, outer=None)
    for part in ("model", "inner", "diloco"):
        getattr(resumed, part).load_state_dict(copy.deepcopy(getattr(unbroken, part).state_dict()))
    resumed.steps = 6
    assert same_bits(unbroken.train(6).weights(), resumed.train(6).weights())
    assert resumed.diloco.settings["outer"] == unbroken.diloco.settings["outer"]


@pytest.mark.parametrize(
    ("stored", "given", "cause"),
    [(None, nesterov, "pass outer_optimizer=None"), (torch.optim.AdamW, None, "pass that again")],
)
def test_a_state_of_another_outer_step_is_refused(stored, given, cause):
    state = Site(alone(), 0, outer=stored).train(3).diloco.state_dict()
    with pytest.raises(MismatchError, match=cause):
        Site(alone(), 0, outer=given).diloco.load_state_dict(state)


def walk(group, rank, plan, steps, shape=(64, 64), **options):
    """Every inner step moves each weight by 1. Returns the model's mean after each round."""
    model, means = nn.ParameterList([torch.zeros(shape)]), []
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    options |= {"compressor": "dense", "on_round": lambda _: means.append(model[0].mean().item())}
    with SparseDiLoCo(group, [model], inner, None, 8, **options) as diloco:
        diloco.plan(plan)
        for _ in range(steps):
            model[0].grad = -torch.ones(shape)
            inner.step()
        diloco.finish()
    return torch.tensor([0.0, *means]).diff()


@pytest.mark.parametrize(
    ("steps", "options"),
    [((80, 50), {}), ((24, 10), {}), ((80, 10, 10, 10), {"fragment_update_alpha": 0.9})],
    ids=["beyond its plan", "left alone", "alpha"],
)
def test_an_island_with_few_steps_never_moves_a_round_further_than_a_full_one(steps, options):
    def island(group, rank):
        return walk(group, rank, 10 if rank else 80, steps[rank], **options)

    moves = in_group(len(steps), island)[1]
    assert moves.abs().max() < 14
    if steps[0] == 24:  # The second island takes its last seven steps alone.
        assert moves[3:].sum() == pytest.approx(7)


@pytest.mark.parametrize("shape", [(128, 128), (128, 128, 1, 1), (64, 32, 3, 3)], ids=str)
def test_noise_is_stretched_alike_in_any_shape_and_when_all_weights_fall_together(shape):
    def island(group, rank):
        model, weights = nn.ParameterList([torch.zeros(shape)]), iter([800, 800, 1])
        inner, norms = torch.optim.SGD(model.parameters(), lr=1.0), []
        options = {"compressor": "dense", "weight": lambda: next(weights)}
        with SparseDiLoCo(group, [model], inner, None, 1, **options):
            for round in range(3):
                before, model[0].grad = model[0].detach().clone(), noise(9 * rank + round, 1, shape)
                inner.step()
                norms.append((model[0] - before).norm().item())
        return norms

    plain, *stretched = in_group(2, island)[0]
    assert [norm / plain for norm in stretched] == pytest.approx([1.8, 1.8], abs=0.1)
