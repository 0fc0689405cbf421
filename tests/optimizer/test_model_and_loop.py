"""Models and training loops as users really write them."""

import copy
import inspect
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from diloco_sparse import MismatchError, SparseDiLoCo
from tests.support.islands import (
    COMPRESSORS,
    Site,
    alone,
    cluster,
    flat,
    in_group,
    loss_on,
    mlp,
    nesterov,
    plain_mean,
    same_bits,
    seeded,
    together,
)


def wrap(model, inner, group=None, sync_every=2, **options):
    outer = nesterov(model.parameters())
    return SparseDiLoCo(group or alone(), [model], inner, outer, sync_every, **options)


def test_it_takes_torchfts_arguments():
    stock = inspect.signature(pytest.importorskip("torchft.local_sgd").DiLoCo).parameters
    ours = inspect.signature(SparseDiLoCo).parameters.values()
    positional = [(p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY]
    optional_here = {"outer_optimizer": None, "sync_every": 8}
    assert positional == [(p.name, optional_here.get(p.name, p.default)) for p in stock.values()]


def test_dense_tuning_has_no_effect():
    tuned = {"use_bucketization": True, "bucket_cap_mb": 1, "should_quantize": True}
    tuned |= {"pin_memory": False, "backup_device": torch.device("cpu")}
    assert same_bits(*(Site(alone(), 0, **options).train(6).weights() for options in ({}, tuned)))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("one_outer", [False, True])
def test_tied_weights_are_sent_once_and_updated_once(split, one_outer):
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
    second.weight, start, reports = first.weight, first.weight.detach().clone(), []
    model = nn.Sequential(first, second)
    parts = [first, second] if split else [model]
    outers = [torch.optim.SGD(part.parameters(), 0.5) for part in parts]
    inner, outer = plain_mean(model.parameters()), outers[0] if one_outer else outers
    options = {"compressor": "dense", "on_round": reports.append}
    with SparseDiLoCo(alone(), parts, inner, outer, 2, **options) as diloco:
        first.weight.grad = torch.ones(64, 64)
        inner.step()
        inner.zero_grad()
        inner.step()
        diloco.finish()
    torch.testing.assert_close(first.weight, start - 0.5)
    assert sum(report.payload_bytes > 4 * 64 * 64 for report in reports[:2]) == 1


def test_one_outer_optimizer_steps_only_the_fragment_of_the_round():
    def run(shared, outer):
        model = mlp()
        inner, parts = torch.optim.AdamW(model.parameters()), list(model[::2])
        outers = outer(model.parameters()) if shared else [outer(p.parameters()) for p in parts]
        with SparseDiLoCo(alone(), parts, inner, outers, 3):
            for step in range(7):
                loss_on(model, step).backward()
                inner.step()
        return flat(model.parameters())

    for outer in (nesterov, torch.optim.AdamW):
        assert same_bits(run(True, outer), run(False, outer))


def test_lora_keeps_state_and_sends_bytes_for_the_adapters_only():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "2"])

    def island(group, rank):
        base = mlp(width=256)
        model = seeded(lambda: peft.get_peft_model(base, copy.deepcopy(config)))
        return Site(group, rank, model=model, compressor="dense").train(9)

    sites = in_group(2, island)
    trainable = sum(p.numel() for p in sites[0].model.parameters() if p.requires_grad)
    assert same_bits(*(site.weights() for site in sites))
    assert len(sites[0].saved("anchor")) == trainable < 2000
    assert sites[0].reports[-1].payload_bytes < 4 * trainable + 64 + 192  # With the statistics.


def test_a_parameter_unfrozen_later_is_an_error_not_a_silent_fork():
    model = mlp()
    model[0].requires_grad_(False)
    site = Site(alone(), 0, model=model).train(3)
    model[0].requires_grad_(True)
    with pytest.raises(ValueError, match=r"'0\.weight' was unfrozen"):
        site.train(3)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(64, 64))
        self.scalar = nn.Parameter(torch.tensor(0.0))
        self.empty = nn.Parameter(torch.zeros(0, 5))
        self.strided = nn.Parameter(torch.linspace(-1, 1, 64 * 96).view(64, 96).T)
        self.sometimes = nn.Parameter(torch.zeros(10))
        self.never = nn.Parameter(torch.zeros(64, 64))
        self.wide = nn.Parameter(torch.zeros(3, dtype=torch.float64))


def test_odd_parameters_train_as_under_dense():
    def run(compressor):
        def island(group, rank):
            model = Odd()
            inner = torch.optim.SGD(model.parameters(), 0.02)
            outer = plain_mean(model.parameters())
            with SparseDiLoCo(group, [model], inner, outer, 2, compressor=compressor):
                for _ in range(200):
                    inner.zero_grad()
                    unused = {"never"} if rank else {"never", "sometimes"}
                    used = [p for name, p in model.named_parameters() if name not in unused]
                    sum((p - 0.5).square().sum() for p in used).backward()
                    inner.step()
            return model

        first, second = in_group(2, island)
        assert same_bits(flat(first.parameters()), flat(second.parameters()))
        assert not first.strided.is_contiguous() and not first.never.any()
        return dict(first.named_parameters())

    dense = run("dense")
    assert dense["strided"].mean().item() == pytest.approx(0.5, abs=0.01)
    for compressor in ("visible", "pulse"):
        torch.testing.assert_close(run(compressor), dense, rtol=0, atol=0.03)


def with_buffers():
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 4))
    model.register_buffer("counter", torch.tensor(0))
    model.register_buffer("mask", torch.ones(300, 300))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    return model


def test_changed_buffers_are_averaged_or_taken_from_the_lowest_name():
    def island(group, rank):
        site = Site(group, rank, model=seeded(with_buffers), sync_every=100).train(2)
        site.model.counter = site.model.counter + 5 + rank
        site.model.cache += rank
        return site.model[0].running_mean.clone(), site.finish()

    means, sites = zip(*in_group(2, island), strict=True)
    for rank, site in enumerate(sites):
        torch.testing.assert_close(site.model[0].running_mean, sum(means) / 2)
        assert site.model.counter == 5 and site.model.cache[0] == rank
        assert site.reports[0].payload_bytes < 2000 and site.reports[0].healed is None
    assert same_bits(*(site.model[0].running_var for site in sites))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_parameters_have_fp32_state_and_are_refused_if_steps_round_away(dtype):
    def run(lr):
        model = mlp().to(dtype)
        inner = torch.optim.AdamW(model.parameters(), lr, eps=1e-4)
        with wrap(model, inner) as diloco:
            for step in range(6):
                loss_on(model, step).backward()
                inner.step()
        return model, diloco.state_dict()

    with pytest.raises(ValueError, match="round away"):
        run(1e-7)
    model, state = run(1e-2)
    anchor, velocity = flat(state["anchor"].values()), state["outer"][0]["state"]["0.weight"]
    kept = anchor, state["residual"]["0.weight"], velocity["momentum_buffer"]
    assert {tensor.dtype for tensor in kept} == {torch.float32}
    assert same_bits(anchor.to(dtype), flat(model.parameters()))
    assert not torch.equal(anchor.to(dtype).float(), anchor)


def test_the_rounding_of_a_narrow_parameter_is_not_taken_for_movement():
    site = Site(alone(), 0, model=mlp().bfloat16(), lr=1e-2, compressor="dense", outer=plain_mean)
    site.outers[0].param_groups[0]["lr"] = 0.7
    anchor = site.train(3).saved("anchor")
    site.inner.param_groups[0]["lr"] = 0.0
    assert same_bits(site.train(6).saved("anchor"), anchor)


def test_names_carry_no_wrapper_prefixes():
    def island(group, rank):
        model = mlp()
        if rank:
            model[2] = checkpoint_wrapper(model[2])
            model = nn.parallel.DistributedDataParallel(model, process_group=alone())
            model = torch.compile(model, backend="eager")
        return Site(group, rank, model=model).train(6)

    plain, wrapped = in_group(2, island)
    assert same_bits(plain.weights(), wrapped.weights())
    assert list(wrapped.diloco.state_dict()["anchor"]) == list(mlp().state_dict())


def test_a_submodule_that_is_really_called_module_keeps_its_name():
    site = Site(alone(), 0, model=nn.ModuleDict({"module": nn.Linear(2, 2, bias=False)}))
    state = site.diloco.state_dict()
    with pytest.raises(MismatchError, match="'weight' is unknown"):
        site.diloco.load_state_dict(state | {"anchor": {"weight": torch.zeros(2, 2)}})
    with pytest.raises(MismatchError, match=r"'module\.weight' is missing"):
        site.diloco.load_state_dict(state | {"anchor": {}})


@pytest.mark.parametrize(("fused", "rounds"), [(True, [2, 2]), (False, [2, 1])])
def test_an_overflow_at_a_rounds_last_step_counts_only_if_step_was_called(fused, rounds):
    def island(group, rank):
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        inner = torch.optim.AdamW(model.parameters(), fused=fused)
        with wrap(model, inner, group) as diloco:
            for step in range(4):
                inner.zero_grad()
                overflow = torch.inf if (rank, step) == (1, 1) else 1
                scaler.scale(loss_on(model, step + rank) * overflow).backward()
                scaler.step(inner)
                scaler.update()
            before_finish = diloco.round
            diloco.finish()
        return before_finish, flat(model.parameters())

    counts, weights = zip(*in_group(2, island), strict=True)
    assert list(counts) == rounds and same_bits(*weights) and weights[0].isfinite().all()


def test_a_subclass_that_calls_super_counts_once_even_after_it_threw():
    class Careful(torch.optim.AdamW):
        def step(self, fail=False):
            if fail:
                raise MemoryError
            super().step()

    model = mlp()
    torch.optim.AdamW(model.parameters())  # The base class fires hooks once it has an instance.
    inner = Careful(model.parameters())
    with wrap(model, inner) as diloco:
        with pytest.raises(MemoryError):
            inner.step(fail=True)
        for step in range(6):
            for micro_batch in range(3):
                loss_on(model, 3 * step + micro_batch).backward()
            inner.step()
            assert diloco.round == (step + 1) // 2


@pytest.mark.parametrize("order", [1, -1])
def test_muon_and_adamw_together_count_once(order):
    model = mlp()
    inners = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2]),
        torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2]),
    ]
    with wrap(model, inners) as diloco:
        for step in range(6):
            loss_on(model, step).backward()
            for inner in inners[::order]:
                inner.step()
    assert diloco.round == 3
    assert same_bits(flat(model.parameters()), flat(diloco.state_dict()["anchor"].values()))


@pytest.mark.parametrize("outer", [plain_mean, lambda p: torch.optim.Adam(p, lr=1.0)])
def test_an_outer_scheduler_sees_its_optimizer_step(outer):
    site, rates = Site(alone(), 0, outer=outer), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(site.outers[0], lambda round: 0.01 * (round < 2))
    site.outers[0].register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    history = []
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            history.append(site.train(3).weights())
            scheduler.step()
    assert rates == [0.01, 0.01, 0]
    assert not same_bits(*history[:2]) and same_bits(*history[1:])
    assert all(parameter.grad is not None for parameter in site.model.parameters())


def test_weights_loaded_after_the_wrapper_was_built_are_the_start():
    start = seeded(with_buffers, 7)
    start.mask += 1

    def island(group, rank, late):
        model = seeded(with_buffers, rank) if late else copy.deepcopy(start)
        model.mask *= 1 + rank * late
        site = Site(group, rank, model=model)
        site.diloco.state_dict()
        model.load_state_dict(start.state_dict())
        copy.deepcopy(model)
        return site.train(6)

    early, late = (in_group(2, lambda g, r, late=late: island(g, r, late)) for late in (0, 1))
    assert same_bits(early[0].weights(), *(site.weights() for site in late))
    assert not any(report.healed or report.payload_bytes > 2000 for report in late[1].reports)


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ((4, 4), {}),
        ((2, 11), {}),
        ((0, 5), {"fragments": 3}),
        ((8, 8), {"fragments": 3, "fragment_sync_delay": 1, "fragment_update_alpha": 0.5}),
        ((5, 7), {"fragment_sync_delay": 2}),
    ],
)
def test_finish_gives_every_island_the_same_final_weights(steps, options, compressor):
    def island(group, rank):
        return Site(group, rank, compressor=compressor, **options).train(steps[rank]).finish()

    first, second = in_group(2, island)
    assert same_bits(first.weights(), second.weights(), first.saved("anchor"))
    for before, after in zip(mlp().parameters(), first.model.parameters(), strict=True):
        assert not torch.equal(before, after)


def test_finish_at_the_end_of_a_round_takes_no_outer_step():
    def island(group, rank):
        site = Site(group, rank).train(6)
        return site.weights(), site.finish().finish().weights(), site.diloco.round

    for before, after, rounds in in_group(2, island):
        assert same_bits(before, after) and rounds == 2


@pytest.mark.parametrize("delay", [0, 2])
def test_shared_weights_are_shown_and_training_goes_on_untouched(delay):
    def site():
        options = {"fragment_sync_delay": delay, "max_staleness": 0}
        return Site(alone(), 0, model=seeded(with_buffers), **options)

    watched = site().train(3)
    shared = copy.deepcopy(watched.model.state_dict())
    watched.train(2)
    with pytest.raises(RuntimeError, match="cannot go on"), watched.diloco.shared_weights():
        torch.testing.assert_close(watched.model.state_dict(), shared, rtol=0, atol=0)
        watched.inner.step()
    expected = site().train(9).model.state_dict()
    torch.testing.assert_close(watched.train(4).model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.lighthouse
def test_reports_come_on_the_training_thread_and_add_up():
    def island(manager, index):
        seen = []

        def on_round(report):
            seen.append((report, threading.current_thread()))

        Site(manager, index, fragments=3, fragment_sync_delay=1, on_round=on_round).train(12)
        assert {thread for _, thread in seen} == {threading.current_thread()}
        return [report for report, _ in seen]

    with cluster(2) as made:
        a, b = made.managers("ab")
        first, second = together(lambda: island(a, 0), lambda: island(b, 1))
    assert [(r.round, r.fragment) for r in first] == [(1, 0), (2, 1), (3, 2), (4, 0)]
    assert first[0].dense_bytes == 2 * 4 * (64 * 80 + 80)
    for mine, theirs in zip(first, second, strict=True):
        assert mine.committed and mine.islands == 2 and mine.contributors == ("a", "b")
        assert 0 < mine.payload_bytes < mine.bytes_sent == theirs.bytes_received
        assert mine.seconds["commit"] > 0 and mine.residual_norm > 0 and 0 < mine.density < 1
