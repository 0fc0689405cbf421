"""Stopping and resuming gives the bits of an unbroken run."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

from diloco_sparse import FormatError, MismatchError
from tests.support.islands import (
    COMPRESSORS,
    Site,
    alone,
    cluster,
    in_group,
    mlp,
    nesterov,
    same_bits,
    together,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*round away", "ignore:torch.distributed is")


class Scheduled(Site):
    """With a scheduler on each optimizer."""

    def __init__(self, *arguments, dtype=torch.float32, **options):
        super().__init__(*arguments, model=mlp().to(dtype), lr=1e-2, **options)
        self.schedulers = []
        for optimizer in (self.inner, *(self.outers or ())):
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
            optimizer.register_step_post_hook(lambda *_, scheduler=scheduler: scheduler.step())
            self.schedulers.append(scheduler)

    def parts(self):
        manager = [self.manager] if hasattr(self.manager, "state_dict") else []
        return [self.diloco, self.model, self.inner, *self.schedulers, *manager]

    def save(self):
        torch.save(
            [self.steps, *(part.state_dict() for part in self.parts())], file := io.BytesIO()
        )
        self.diloco.__exit__(RuntimeError)
        return file.getvalue()

    def load(self, saved):
        self.steps, *states = torch.load(io.BytesIO(saved), weights_only=True)
        for part, state in zip(self.parts(), states, strict=True):
            part.load_state_dict(state)
        return self

    def everything(self):
        state = self.diloco.state_dict()
        tensors = [*state["anchor"].values(), *state["residual"].values(), *self.model.parameters()]
        return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


UNBROKEN = {}
"""The results of runs that were not stopped, which several tests compare with."""
OVERLAP = {"fragments": 3, "fragment_sync_delay": 2}
MIXING = OVERLAP | {"fragment_update_alpha": 0.5, "outer": nesterov}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("stop", "options"),
    [
        *((stop, {}) for stop in (0, 1, 6, 7)),
        *((stop, OVERLAP) for stop in (6, 7, 8)),
        *((8, {"compressor": name, "fragment_sync_delay": 1}) for name in COMPRESSORS[1:]),
        (8, MIXING),
        (7, {"outer": adam}),
    ],
)
def test_torch_save(stop, options, dtype):
    def site(group, rank):
        return Scheduled(group, rank, dtype=dtype, **options)

    if (key := repr((options, dtype))) not in UNBROKEN:
        UNBROKEN[key] = in_group(2, lambda g, r: site(g, r).train(16).finish().everything())
    saved = in_group(2, lambda g, r: site(g, r).train(stop).save())
    resumed = in_group(2, lambda g, r: site(g, r).load(saved[r]).train(16 - stop).finish())
    for before, after in zip(UNBROKEN[key], resumed, strict=True):
        assert same_bits(before, after.everything())


@pytest.mark.parametrize("options", [OVERLAP, {"outer": nesterov}])
@pytest.mark.lighthouse
def test_all_islands_stop_and_resume_under_a_new_lighthouse(options):
    def run(work):
        with cluster(2) as made:
            sites = [Scheduled(m, i, **options) for i, m in enumerate(made.managers("ab"))]
            return together(*(lambda site=site: work(site) for site in sites))

    unbroken = run(lambda site: site.train(16).finish())
    saved = run(lambda site: site.train(7).save())
    resumed = run(lambda site: site.load(saved[site.index]).train(9).finish())
    for before, after in zip(unbroken, resumed, strict=True):
        assert same_bits(before.everything(), after.everything())
        assert before.manager.state_dict() == after.manager.state_dict()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [OVERLAP, {"outer": adam}, MIXING])
def test_distributed_checkpoint_into_a_fresh_object(options, dtype, tmp_path):
    first, fresh = (Scheduled(alone(), 0, dtype=dtype, **options) for _ in range(2))
    dcp.save({"diloco": first.train(7).diloco}, checkpoint_id=tmp_path, no_dist=True)
    for source, target in zip(first.parts()[1:], fresh.parts()[1:], strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    dcp.load({"diloco": fresh.diloco}, checkpoint_id=tmp_path, no_dist=True)
    fresh.steps = 7
    assert same_bits(first.train(8).everything(), fresh.train(8).everything())


def test_a_checkpoint_taken_in_on_round_resumes():
    saved = []
    site = Site(
        alone(), 0, on_round=lambda _: saved.append(copy.deepcopy(site.diloco.state_dict()))
    )
    site.train(3)
    assert (saved[0]["round"], saved[0]["inner_steps"], saved[0]["unsent"]) == (1, 0, ())


def test_another_islands_checkpoint_brings_no_residual():
    donor, newcomer = Site(alone(), 0, name="a").train(6), Site(alone(), 1, name="b")
    with pytest.raises(MismatchError, match="that of 'a', not of 'b'"):
        newcomer.diloco.load_state_dict(donor.diloco.state_dict())
    assert not newcomer.diloco.load_state_dict(donor.diloco.state_dict(), as_newcomer=True)
    assert same_bits(newcomer.saved("anchor"), donor.saved("anchor"))
    with newcomer.diloco.shared_weights():  # Its model was not loaded.
        assert same_bits(newcomer.weights(), donor.weights())
    assert donor.saved("residual").any() and not newcomer.saved("residual").any()


def test_a_dense_run_can_go_on_sparse_but_a_residual_is_never_dropped():
    dense, sparse = Site(alone(), 0, compressor="dense").train(3), Site(alone(), 0)
    sparse.model.load_state_dict(dense.model.state_dict())
    sparse.diloco.load_state_dict(dense.diloco.state_dict())
    assert sparse.train(3).diloco.round == 2
    with pytest.raises(MismatchError, match="holds a residual"):
        dense.diloco.load_state_dict(sparse.diloco.state_dict())


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda state: state.clear(), FormatError, "no version"),
        (lambda state: state.update(version=5), MismatchError, "format version 5"),
        (lambda state: state.pop("ledger"), FormatError, "ledger"),
        (lambda state: state.pop("residual"), FormatError, "residual"),
        (lambda state: state["residual"].pop("4.bias"), MismatchError, r"'4\.bias' is missing"),
        (lambda state: state["anchor"]["4.bias"].resize_(1), MismatchError, r"shape \[1\], not"),
        (lambda state: state.update(outer=()), MismatchError, "outer optimizers"),
    ],
)
def test_a_bad_state_is_named_and_changes_nothing(change, error, cause):
    state = copy.deepcopy(Site(alone(), 0).train(7).diloco.state_dict())
    change(state)
    site = Site(alone(), 0).train(4)
    with pytest.raises(error, match=cause):
        site.diloco.load_state_dict(state)
    assert same_bits(site.train(5).weights(), Site(alone(), 0).train(9).weights())
