"""Weights that are loaded, and parameters that are replaced, after the wrapper was built."""

import copy
import io

import pytest
import torch
from torch import nn

from diloco_sparse import FormatError, MismatchError
from tests.support.islands import COMPRESSORS, Site, alone, flat, in_group, mlp, nesterov, same_bits


def load(model):
    model.load_state_dict(mlp(7).state_dict())


def load_in_place(model):
    """As torch.distributed.checkpoint does: into the model's own tensors, and then again."""
    state = model.state_dict()
    for name, value in mlp(7).state_dict().items():
        state[name].copy_(value)
    model.load_state_dict(state)


def overwrite(model):
    for parameter, value in zip(model.parameters(), mlp(7).parameters(), strict=True):
        parameter.data.copy_(value)


@pytest.mark.parametrize(
    ("compressor", "outer"), [*((name, nesterov) for name in COMPRESSORS), ("visible", None)]
)
@pytest.mark.parametrize(
    ("finish", "change"), [(True, load), (True, overwrite), (False, load), (False, load_in_place)]
)
def test_weights_loaded_between_stages_are_a_new_start(finish, change, compressor, outer):
    def island(group, rank, first_stage):
        site = Site(group, rank, compressor=compressor, outer=outer).train(first_stage)
        if finish and first_stage:
            site.finish()
        change(site.model)
        site.inner.state.clear()
        site.steps = 0
        return site.train(6)

    second_stage = in_group(2, lambda g, r: island(g, r, 7 if finish else 6))
    fresh = in_group(2, lambda g, r: island(g, r, 0))
    assert same_bits(*(site.weights() for site in (*second_stage, *fresh)))
    assert not any(report.healed for site in second_stage for report in site.reports)


def test_a_load_of_one_layer_keeps_the_others_state():
    site = Site(alone(), 0).train(6).finish()
    residual = site.diloco.state_dict()["residual"]["0.weight"].clone()
    site.model[2].load_state_dict(mlp(7)[2].state_dict())
    state = site.train(1).diloco.state_dict()
    assert same_bits(state["anchor"]["2.weight"], mlp(7)[2].weight)
    assert same_bits(state["residual"]["0.weight"], residual) and residual.any()
    assert not state["residual"]["2.weight"].any()


def test_weights_that_one_island_alone_loads_replace_nobodys():
    def island(group, rank):
        site = Site(group, rank).train(6)
        trained = site.weights()
        if rank == 0:
            load(site.model)
        with pytest.raises(MismatchError, match="'0' loaded weights after round 2"):
            site.train(3)
        return same_bits(site.saved("anchor"), trained)

    assert in_group(2, island) == [False, True]


def test_weights_loaded_after_a_resume_are_a_new_start_however_near():
    trained, resumed = Site(alone(), 0).train(6).finish(), Site(alone(), 0, lr=0.0)
    resumed.model.load_state_dict(trained.model.state_dict())
    resumed.diloco.load_state_dict(trained.diloco.state_dict())
    resumed.model.load_state_dict({k: 1.001 * v for k, v in trained.model.state_dict().items()})
    assert same_bits(resumed.train(1).saved("anchor"), 1.001 * trained.weights())


def test_loads_that_leave_the_trained_weights_alone_are_no_error():
    model = mlp()
    model[0].requires_grad_(False)
    site = Site(alone(), 0, model=model).train(4)
    model[0].load_state_dict(mlp(7)[0].state_dict())
    with site.diloco.shared_weights():
        shared = copy.deepcopy(model.state_dict())
        load(model)
        model.load_state_dict(shared)
    assert site.train(2).diloco.round == 2


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_torchscript_model_trains():
    scripted = Site(alone(), 0, model=torch.jit.script(mlp())).train(6)
    torch.testing.assert_close(
        scripted.weights(), Site(alone(), 0).train(6).weights(), atol=0.02, rtol=0
    )


def test_a_load_in_mid_round_is_refused_until_it_is_undone():
    site = Site(alone(), 0).train(4)
    kept = copy.deepcopy(site.model.state_dict())
    load(site.model)
    for call in (site.inner.step, site.finish):
        with pytest.raises(RuntimeError, match=r"'0\.weight' was loaded in the middle of training"):
            call()
    site.model.load_state_dict(kept)
    assert same_bits(site.train(5).weights(), Site(alone(), 0).train(9).weights())


@pytest.mark.parametrize("order", [1, -1])
def test_a_rollback_of_model_and_state_together_is_no_new_start(order):
    site = Site(alone(), 0).train(4)
    saved = [(p, copy.deepcopy(p.state_dict())) for p in (site.model, site.inner, site.diloco)]
    expected = site.train(5).weights()
    site.train(1).steps = 4
    for part, state in saved[::order]:
        part.load_state_dict(state)
    assert same_bits(site.train(5).weights(), expected)


@pytest.mark.parametrize("steps", [6, 7])
def test_a_state_loaded_without_its_model_is_refused_unless_the_shared_weights_are_wanted(steps):
    trained = Site(alone(), 0).train(steps)
    resumed = Site(alone(), 0, model=mlp(7), lr=0.0)
    resumed.diloco.load_state_dict(trained.diloco.state_dict())
    for _ in range(2):
        with pytest.raises(MismatchError, match="does not hold the weights that were saved"):
            resumed.train(1)
    assert same_bits(resumed.weights(), flat(mlp(7).parameters()))
    resumed.diloco.load_state_dict(trained.diloco.state_dict(), as_newcomer=True)
    assert same_bits(resumed.train(1).weights(), trained.saved("anchor"))


def test_garbage_that_strikes_right_after_a_resume_only_sits_out():
    def island(group, rank):
        site = Site(group, rank).train(7)
        site.diloco.load_state_dict(copy.deepcopy(site.diloco.state_dict()))
        site.model[0].weight.data *= 1000**rank
        return site.train(2).reports[-1].contributors

    assert in_group(2, island) == [("0",), ("0",)]


def test_a_pickled_model_does_not_need_this_package():
    site = Site(alone(), 0).train(4)
    torch.save(site.model, file := io.BytesIO())
    assert b"diloco_sparse" not in file.getvalue()
    load(copy.deepcopy(site.model))
    assert site.train(2).diloco.round == 2


def replace(model):
    model[4] = nn.Linear(80, 4)


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def resize(model):
    model[4].bias.data = torch.zeros(1)


def add(model):
    model.extra = nn.Parameter(torch.zeros(3))


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replace, r"'4\.weight' was added or replaced"),
        (assign, r"'0\.weight' was added or replaced"),
        (resize, r"'4\.bias' was resized"),
        (add, "'extra' was added or replaced"),
    ],
)
def test_a_parameter_that_is_not_the_wrapped_one_is_named(change, cause, steps):
    site = Site(alone(), 0).train(steps)
    change(site.model)
    site.inner.zero_grad()
    with pytest.raises(ValueError, match=cause):
        for _ in range(2):
            site.inner.step()
    assert site.diloco.round == steps // 3


@pytest.mark.parametrize("state", [None, [], "state.pt", 3])
def test_what_is_no_state_at_all_is_a_format_error(state):
    with pytest.raises(FormatError, match="not the state of a SparseDiLoCo"):
        Site(alone(), 0).diloco.load_state_dict(state)
