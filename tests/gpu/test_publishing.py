"""Evaluating and publishing the shared weights do not stop a GPU's training, by count."""

import threading
from contextlib import contextmanager

import pytest
import torch

from diloco_sparse import Follower, Publisher, SparseDiLoCo
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Alone
from tests.gpu.test_costs import Given, bus_bytes, matrices
from tests.support.islands import alone, flat, in_group, noise, same_bits

SHAPE = 32, 64
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@contextmanager
def training(dtype=torch.float32, **options):
    """A round every two steps, which like a fused optimizer's leave the weights' versions alone."""
    inner = Given(model := matrices(2, SHAPE).to(dtype))
    moves = [noise(seed, 2e-3, SHAPE).to(model[0]) for seed in range(9)]

    def train(steps):
        for _ in range(steps):
            model[len(moves) % 2].data.add_(moves.pop())
            inner.step()

    with SparseDiLoCo(alone(), [model], inner, sync_every=2, **options) as diloco:
        diloco.catch_up()
        yield model, diloco, train
        diloco.state_dict()


def on_host(tensors):
    return flat(tensor.detach().cpu() for tensor in tensors)


def cost_of_showing(pretend, model, diloco):
    """Also check what the model holds within the block and after it."""
    local, shared = on_host(model), on_host(diloco.state_dict()["anchor"].values())
    pretend.reset()
    with diloco.shared_weights():
        shown = [weight.detach().clone() for weight in model]
    cost = bus_bytes(pretend), pretend.counts["waits"], pretend.counts["launches"] - len(shown)
    assert same_bits(on_host(shown), shared.to(local)) and same_bits(on_host(model), local)
    return cost


@pytest.mark.parametrize(
    "options", [{}, {"fragment_sync_delay": 1}, {"fragment_update_alpha": 0.5}], ids=str
)
def test_with_the_state_on_the_gpu_showing_it_moves_nothing_and_never_waits(pretend, options):
    with training(**options) as (model, diloco, train):
        train(2)
        assert cost_of_showing(pretend, model, diloco) == (0, 0, 6 if options else 0)
        if "fragment_sync_delay" not in options:  # A round's thread would add to the counts.
            train(1)
            assert cost_of_showing(pretend, model, diloco) == (0, 0, 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_the_state_on_the_host_only_weights_that_differ_move(pretend, dtype):
    with training(dtype, backup_device="cpu") as (model, diloco, train):
        assert cost_of_showing(pretend, model, diloco) == (0, 0, 0)
        train(2)
        assert cost_of_showing(pretend, model, diloco) == (0, 0, 0)
        model[0].detach().add_(1e-3)
        assert cost_of_showing(pretend, model, diloco)[0] == 3 * model[0].nbytes
        earlier = diloco.state_dict() | {"anchor": {n: torch.ones(SHAPE) for n in "01"}}
        diloco.load_state_dict(earlier, as_newcomer=True)
        assert cost_of_showing(pretend, model, diloco)[0] == 6 * model[0].nbytes


@pytest.mark.parametrize(
    ("dtype", "backup_device"),
    [
        (torch.float32, None),
        (torch.float32, "cpu"),
        pytest.param(torch.bfloat16, None, marks=pytest.mark.slow),
    ],
)
def test_publishing_adds_nothing_to_the_training_thread(pretend, tmp_path, dtype, backup_device):
    costs, publisher = [], Publisher(tmp_path)
    for publishes in False, True:
        with training(dtype, fragment_sync_delay=1, backup_device=backup_device) as run:
            _, diloco, train = run
            if publishes:
                diloco.publish_to(publisher)
            train(2), publisher.flush(), pretend.reset(), train(2), publisher.flush()
            own = pretend.by_thread[threading.current_thread()], pretend.by_stream[pretend.stream]
            costs.append([dict(counts) for counts in own])
    assert costs[0] == costs[1]
    served = {name: torch.zeros(SHAPE, dtype=torch.bfloat16) for name in "01"}
    assert Follower(tmp_path, served).update().step == 2
    anchors = on_host(diloco.state_dict()["anchor"].values())
    assert same_bits(on_host(served.values()), anchors.bfloat16())


def test_only_the_changes_of_several_ranks_cross_the_bus(pretend, tmp_path):
    def rank(group, _):
        inner, peers = Given(model := matrices(2, SHAPE)), Alone(RankGroup(group))
        with SparseDiLoCo(peers, [model], inner, None, 1, key="none") as diloco:
            diloco.publish_to(publisher := Publisher(tmp_path)), publisher.flush()
            group.barrier().wait(), pretend.reset(), group.barrier().wait()
            for weight in model:
                weight.data[0, :4].add_(0.1)
            inner.step(), diloco.finish()
            return on_host(model).bfloat16()

    final, _ = in_group(2, rank)
    aside = [c for t, c in pretend.by_thread.items() if t.name == "diloco-sparse-publish"]
    assert 0 < sum(c["bytes down"] + c["bytes up"] for c in aside) < final.nbytes / 2
    served = {name: torch.zeros(SHAPE, dtype=torch.bfloat16) for name in "01"}
    Follower(tmp_path, served).update()
    assert same_bits(flat(served.values()), final)
