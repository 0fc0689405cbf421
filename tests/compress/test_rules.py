"""Each compressor does what its equation says, through the public class."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from diloco_sparse import Dense, Pulse, SparseDiLoCo, TopK, Visible
from diloco_sparse.compress import chunks
from diloco_sparse.kernels import cpu
from tests.support import plain_kernels
from tests.support.islands import (
    COMPRESSORS,
    Pushed,
    Site,
    alone,
    cluster,
    in_group,
    loss_on,
    mlp,
    nesterov,
    noise,
    same_bits,
    together,
)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def decayed(parameters):
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.5, dampening=0.1, weight_decay=0.01)


def heavy_ball(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


@pytest.mark.parametrize(
    ("fragments", "delay", "alpha", "outer"),
    [
        (1, 0, 0.0, nesterov),
        (3, 0, 0.0, nesterov),
        (1, 0, 0.0, heavy_ball),
        (1, 0, 0.5, nesterov),
        (3, 2, 0.0, nesterov),
        (3, 1, 0.25, nesterov),
        (3, 1, 0.25, decayed),
        (1, 0, 0.0, adam),
    ],
)
@pytest.mark.lighthouse
def test_dense_matches_stock_torchft(fragments, delay, alpha, outer):
    options = {"fragment_sync_delay": delay, "fragment_update_alpha": alpha}
    options |= {"fragments": fragments, "outer": outer}

    def run(**more):
        with cluster(2) as made:
            sites = [
                Site(manager, index, **options, **more)
                for index, manager in enumerate(made.managers("ab", init_sync=False))
            ]
            together(*(lambda site=site: site.train(20) for site in sites[:2]), timeout=60)
            assert [site.manager.current_step() for site in sites] == [6, 6]
            return [site.weights() for site in sites]

    stock = run(wrapper=pytest.importorskip("torchft.local_sgd").DiLoCo)
    for ours, theirs in zip(run(compressor="dense", max_staleness=0), stock, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 if outer is adam else 3e-6)


def test_pulse_matches_the_papers_rule():
    start = noise(0, 0.05)
    anchor, velocity, residuals = start.clone(), 0, [0, 0]
    for step in range(6):
        sent = []
        for rank in range(2):
            surplus = anchor - (anchor - noise(10 * step + rank + 1, 2e-5)) + residuals[rank]
            sent.append(surplus * (anchor.bfloat16() != (anchor - surplus).bfloat16()))
            residuals[rank] = surplus - sent[-1]
        mean = (sent[0] + sent[1]) / 2
        velocity = 0.9 * velocity + mean
        anchor = anchor - 0.7 * (mean + 0.9 * velocity)

    def island(group, rank):
        site = Pushed(group, start, compressor="pulse", outer=nesterov)
        for step in range(6):
            site.push(noise(10 * step + rank + 1, 2e-5))
        return site

    for site, residual in zip(in_group(2, island), residuals, strict=True):
        assert 0.01 < site.reports[-1].density < 0.5
        assert same_bits(site.anchor, anchor) and same_bits(site.residual, residual)


@pytest.mark.parametrize("compressor", ["visible", "pulse", "dense", TopK(decay=1)])
def test_sent_plus_residual_is_the_summed_pseudo_gradients(compressor):
    start, moves = noise(0, 0.05), [noise(seed, 1e-4 * seed) for seed in range(1, 12)]
    site = Pushed(alone(), start, compressor=compressor)
    for move in moves:
        site.push(move)
    torch.testing.assert_close(start - site.anchor + site.residual, sum(moves), rtol=0, atol=2e-7)
    assert site.reports[-1].residual_norm == pytest.approx(site.residual.norm().item(), rel=1e-4)


def test_topk_sends_the_largest_of_each_tile_in_two_bits_and_decays_the_rest():
    move = noise(1, 1.0, (128, 192))
    site = Pushed(alone(), torch.zeros(128, 192), compressor=TopK(k=32))
    site.push(move)
    sent = -site.anchor
    assert len(sent.unique()) == 5
    torch.testing.assert_close(sent.sum(), move[sent != 0].sum(), rtol=0, atol=1e-2)
    for rows in range(0, 128, 64):
        for columns in range(0, 192, 64):
            tile = slice(rows, rows + 64), slice(columns, columns + 64)
            threshold = move[tile].abs().flatten().topk(32).values[-1]
            assert torch.equal(sent[tile] != 0, move[tile].abs() >= threshold)
    site.push(torch.zeros_like(move))
    torch.testing.assert_close(-site.anchor - sent + site.residual, 0.95 * (move - sent))


def test_topk_clips_to_the_median_norm_and_takes_the_mean_of_a_weights_senders():
    # So few values are sent exactly. Their norms are 5, 10 and 30.
    moves = torch.tensor([[3.0, 4, 0, 0, 0], [6, 0, -8, 0, 0], [18, 0, 0, 24, 0]])
    sites = in_group(
        3,
        lambda g, r: Pushed(g, torch.zeros(5), compressor=TopK(k=4096), weight=1 + r).push(
            moves[r]
        ),
    )
    expected = torch.tensor([(1 * 3 + 2 * 6 + 3 * 18 / 3) / 6, 4, -8, 24 / 3, 0])
    assert same_bits(*(site.anchor for site in sites)) and torch.equal(-sites[0].anchor, expected)
    assert not any(site.residual.any() for site in sites)  # What is clipped does not come back.


def test_all_that_visible_sends_is_visible_and_sparse():
    start = noise(0, 0.05)
    start[0] *= 100
    site = Pushed(alone(), start.bfloat16().float())
    before = site.anchor
    site.push(noise(1, 3e-5))
    moved = site.anchor != before
    assert site.reports[0].density == pytest.approx(moved.float().mean().item())
    assert 0 < site.reports[0].payload_bytes < 4 * start.numel() / 300
    assert (site.anchor.bfloat16() != before.bfloat16())[moved].all()


def test_islands_that_agree_round_to_a_fraction_of_the_step(monkeypatch):
    monkeypatch.setattr(Visible, "relayed_from", 5)
    move = noise(1, 1e-3)

    def error(islands):
        site, *_ = in_group(islands, lambda group, _: Pushed(group, 0 * move).push(move))
        return (site.anchor + move).abs().max() / site.step_size

    assert error(1) > 0.5 >= error(2) > 0.25 >= error(4)


@pytest.mark.parametrize("kind", [Visible, Pulse])
def test_a_tensor_marked_fp32_shows_its_small_changes(kind):
    start = noise(0, 0.05).bfloat16().float()

    def density(compressor):
        return Pushed(alone(), start, compressor=compressor).push(noise(1, 1e-7)).reports[0].density

    assert density(kind()) < 0.001 and density(kind(precision_by_name={"w*": "fp32"})) > 0.005


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_islands_hold_identical_bits_after_every_round_and_learn(compressor):
    def island(group, rank):
        site = Site(group, rank, compressor=compressor)
        return site, torch.stack([site.train(3).weights() for _ in range(15)])

    sites, histories = zip(*in_group(3, island), strict=True)
    assert same_bits(*histories)
    assert loss_on(sites[0].model, -1, 512) < 0.5 * loss_on(mlp(), -1, 512)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_reference_kernels_and_threads_give_the_same_run(compressor, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 2048)

    def run():
        site = Site(alone(), 0, model=mlp(width=192), compressor=compressor).train(12)
        return torch.cat([site.weights(), site.saved("anchor")])

    fast = run()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    threaded = run()
    for name in ("sample", "surplus", "quantize", "stage", "add", "step", "checksum", "land"):
        monkeypatch.setattr(cpu, name, getattr(plain_kernels, name))
    assert same_bits(fast, threaded, run())


@pytest.mark.parametrize("compressor", ["visible", "pulse", TopK(k=4096)])
def test_an_update_too_dense_to_pay_costs_no_more_than_dense(compressor):
    def size(compressor):
        site = Pushed(alone(), noise(0, 0.05), compressor=compressor).push(noise(1, 1e-6))
        return site.push(noise(2, 10.0)).reports[-1].payload_bytes

    assert size(compressor) <= size("dense") < 4 * 128 * 128 + 32


def test_training_outside_the_block_is_not_silent():
    model = mlp()
    diloco = SparseDiLoCo(alone(), [model], adam(model.parameters()), adam(model.parameters()), 1)
    with pytest.raises(RuntimeError, match="no step was counted"):
        diloco.finish()


def test_numpy_numbers_make_the_same_settings():
    assert repr(TopK(np.int64(8), np.float32(0.5))) == repr(TopK(8, 0.5))
    assert repr(Visible(step_scale=np.float32(4), max_bytes=np.int64(9))) == repr(
        Visible(step_scale=4, max_bytes=9)
    )


def test_settings_are_frozen_and_hashable():
    settings = Visible(precision_by_name={"a": "fp32"})
    assert len({settings, dataclasses.replace(settings), Pulse(), Dense(), TopK()}) == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.precision = "fp8"


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Visible(precision="int8"), "precision must be one of bf16"),
        (lambda: Pulse(precision_by_name={"a": "half"}), "not 'half'"),
        (lambda: Visible(step_scale=0), "step_scale must be"),
        (lambda: Visible(step_scale=float("nan")), "step_scale must be"),
        (lambda: TopK(k=5000), "k must be"),
        (lambda: TopK(decay="0.9"), "decay must be"),
    ],
)
def test_a_bad_setting_is_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"manager": None}, "manager must be a Bucket, a torchft Manager or a process group"),
        ({"model_fragments": nn.Linear(1, 1)}, r"a list of modules, such as \[model\]"),
        ({"model_fragments": [nn.Linear(1, 1)]}, "'weight' is trainable, but"),
        ({"model_fragments": [nn.Tanh()]}, "no trainable parameter"),
        ({"outer_optimizer": []}, "outer_optimizer must be"),
        ({"sync_every": 0}, "sync_every must be"),
        ({"sync_every": 2.5}, "sync_every must be"),
        ({"fragment_sync_delay": 4}, "fragment_sync_delay must be a whole number from 0 to 3"),
        ({"fragment_update_alpha": 1.5}, "fragment_update_alpha must be"),
        ({"compressor": "sparse"}, 'compressor must be "visible"'),
        ({"compressor": Visible(precision_by_name={"x": "fp8"})}, "'x' matches no trainable"),
        ({"name": ""}, "name must be"),
        ({"weight": -1}, "weight, unless it is 0, must be"),
        ({"key": b"short"}, "a key has 32 bytes"),
        ({"on_round": "print"}, "on_round must be"),
        ({"backup_device": "gpu"}, "backup_device 'gpu' cannot be used"),
        ({"max_wait": -1}, "max_wait must be"),
    ],
)
def test_a_bad_argument_is_named(change, cause):
    model = mlp()
    arguments = {
        "manager": alone(),
        "model_fragments": [model],
        "inner_optimizer": adam(model.parameters()),
        "outer_optimizer": nesterov(model.parameters()),
        "sync_every": 4,
    }
    with pytest.raises(ValueError, match=cause):
        SparseDiLoCo(**arguments | change)


def test_an_error_while_the_next_residual_is_made_subtracts_nothing_twice(monkeypatch):
    moves, add = [noise(1, 1e-2), noise(2, 1e-2)], cpu.add
    site, unbroken = (
        Pushed(alone(), noise(0, 0.05), sync_every=2, fragment_sync_delay=1) for _ in "ab"
    )

    def fail_afterwards(*arguments):
        add(*arguments)
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(cpu, "add", fail_afterwards)
    with pytest.raises(MemoryError):
        site.push(*moves)
    assert site.diloco.retry_round()
    assert same_bits(site.residual, unbroken.push(*moves).residual)
