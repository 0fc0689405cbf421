"""Inner optimizers that skip steps, quantize their state or rewrite the weights."""

import sys
import threading

import pytest
import torch
from schedulefree import AdamWScheduleFree, AdamWScheduleFreeReference
from torchao.optim import AdamW4bit, AdamW8bit

from diloco_sparse import SparseDiLoCo
from diloco_sparse.optimizer.inner import Schedules
from diloco_sparse.store import start_daemon
from tests.support.islands import alone, flat, in_group, loss_on, mlp, nesterov, same_bits


def wrap(model, inner, sync_every, group=None, outer=None, **options):
    outer = outer and outer(model.parameters())
    return SparseDiLoCo(group or alone(), [model], inner, outer, sync_every, **options)


def holds_shared_weights(model, diloco):
    return same_bits(flat(model.parameters()), flat(diloco.state_dict()["anchor"].values()))


def test_an_optimizer_that_never_steps_holds_no_round_back():
    def train(idle):
        model = mlp()
        model.unused = torch.nn.Parameter(torch.zeros(4))
        used = [p for p in model.parameters() if idle or p is not model.unused]
        inners = {parameter: torch.optim.AdamW([parameter]) for parameter in used}

        def step_in_backward(parameter):
            inners[parameter].step()
            parameter.grad = None

        for parameter in inners:
            parameter.register_post_accumulate_grad_hook(step_in_backward)
        with wrap(model, list(inners.values()), 4) as diloco:
            for step in range(12):
                loss_on(model, step).backward()
        assert diloco.round == 3 and holds_shared_weights(model, diloco)
        return flat(model.parameters())

    assert same_bits(train(idle=True), train(idle=False))


def test_finish_keeps_a_step_that_no_optimizer_closed():
    model = mlp()
    inners = [torch.optim.AdamW(layer.parameters()) for layer in model[::2]]
    with wrap(model, inners, 4, compressor="dense") as diloco:
        loss_on(model, 0).backward()
        inners[0].step()
        diloco.finish()
    assert diloco.round == 1 and not torch.equal(model[0].weight, mlp()[0].weight)


@pytest.mark.parametrize("skipped", [0, 1, 2])
@pytest.mark.parametrize("when", [[0], [0, 1], [5], range(3, 100)], ids=str)
def test_rounds_run_between_whole_steps_after_gradscaler_skips_one_optimizer(skipped, when):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", backoff_factor=0.99)
    inners = [torch.optim.AdamW(layer.parameters()) for layer in model[::2]]
    with wrap(model, inners, 4) as diloco:
        for step in range(32):
            model.zero_grad()
            scaler.scale(loss_on(model, step)).backward()
            if step in when:
                model[2 * skipped].weight.grad[0, 0] = torch.inf
            before = diloco.round
            for inner in inners:
                scaler.step(inner)
            scaler.update()
            assert diloco.round == before or holds_shared_weights(model, diloco)
    assert diloco.round >= (4 if len(when) > 2 else 7)


@pytest.mark.parametrize("ratio", [5, 20])
def test_optimizers_that_take_turns_count_by_the_seldom_one(ratio):
    """As a GAN's do: several steps of one, each with its own forward pass, and one of the other."""
    model = mlp()
    often, seldom = (torch.optim.AdamW(part.parameters()) for part in (model[:2], model[2:]))
    with wrap(model, [often, seldom], 100) as diloco:
        counts = []
        for _ in range(5):
            for inner in [often] * ratio + [seldom]:
                loss_on(model, 0).backward()
                inner.step()
            counts.append(diloco.state_dict()["inner_steps"])
    assert counts[1:] == list(range(counts[1], counts[1] + 4))


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW4bit])
def test_quantized_state_trains_and_recovers_from_nan(kind, monkeypatch):
    def island(group, rank):
        model, reports = mlp(), []
        inner = kind(model.parameters(), 1e-3)
        with wrap(model, inner, 3, group, on_round=reports.append) as diloco:
            for step in range(24):
                inner.zero_grad()
                loss = loss_on(model, 100 * rank + step)
                (loss * (torch.nan if (rank, step) == (1, 7) else 1)).backward()
                inner.step()
        assert type(inner.state[model[0].weight]["exp_avg"]) is not torch.Tensor
        _, told = diloco.state_dict()["outer"][0]["statistics"]
        assert [bool(levels.all()) for _, levels, _ in told] == [True, True]  # Every row was read.
        return [len(report.contributors) for report in reports], loss_on(model, -1, 256)

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # It only saves time.
    (counts, loss), _ = in_group(2, island)
    assert counts == [2, 2, 1, 2, 2, 2, 2, 2] and loss < 0.7 * loss_on(mlp(), -1, 256)


def train_schedule_free(group, rank, evaluate=None, poisoned=None, kind=AdamWScheduleFree):
    model = mlp()
    inner = kind(model.parameters(), 3e-3)
    with wrap(model, inner, 4, group) as diloco:
        for step in range(30):
            inner.train()
            inner.zero_grad()
            loss = loss_on(model, 100 * rank + step)
            (loss * (torch.nan if (rank, step) == poisoned else 1)).backward()
            inner.step()
            if evaluate is not None:
                evaluate(model, inner, diloco)
        diloco.finish()
    inner.eval()
    assert holds_shared_weights(model, diloco)
    assert loss_on(model, -1, 256) < 0.8 * loss_on(mlp(), -1, 256)
    return flat(model.parameters())


def test_evaluating_a_schedule_free_optimizer_changes_no_bit():
    def evaluate(model, inner, diloco):
        with diloco.shared_weights():
            inner.eval()
            assert holds_shared_weights(model, diloco)
            inner.train()

    plain = in_group(2, train_schedule_free)
    evaluated = in_group(2, lambda group, rank: train_schedule_free(group, rank, evaluate))
    assert same_bits(*plain, *evaluated)


@pytest.mark.parametrize("kind", [AdamWScheduleFree, AdamWScheduleFreeReference])
def test_a_schedule_free_optimizer_recovers_from_nan(kind):
    assert same_bits(*in_group(2, lambda g, r: train_schedule_free(g, r, None, (1, 9), kind)))


def test_a_round_moves_a_schedule_free_optimizers_own_weights_too():
    def offsets(sync_every):
        model = mlp()
        inner = AdamWScheduleFree(model.parameters(), 3e-3)
        inner.train()
        with wrap(model, inner, sync_every, outer=nesterov):
            for step in range(4):
                loss_on(model, step).backward()
                inner.step()
        return flat(inner.state[p]["z"] - p for p in model.parameters())

    torch.testing.assert_close(offsets(4), offsets(5), rtol=0, atol=1e-7)


def test_the_search_for_schedulers_disturbs_no_other_thread():
    """CPython cannot finish a tuple to which anything else refers."""
    begun, go_on = threading.Event(), threading.Event()
    built = start_daemon(lambda: tuple(step() for step in (begun.set, go_on.wait)))

    def finish_meanwhile(_frame, event, function):
        if event == "c_return" and function.__module__ == "gc":
            go_on.set(), built.exception()

    begun.wait()
    sys.setprofile(finish_meanwhile)
    try:
        Schedules([torch.optim.SGD(mlp().parameters())]).rewind(0.5)
    finally:
        sys.setprofile(None)
    assert built.result(timeout=60) == (None, True)
