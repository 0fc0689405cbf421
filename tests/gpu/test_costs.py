"""What a round costs a GPU, by count: launches, copies, waits, bytes on the bus, and memory."""

import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn

from diloco_sparse import SparseDiLoCo
from diloco_sparse.kernels import device
from diloco_sparse.transport.base import Alone, Record
from tests.support.islands import alone, nesterov, noise

LAYER = [*2 * [(4096, 4096), (1024, 4096), (14336, 4096), (4096,)], (4096, 14336)]
LLAMA_8B = [(128256, 4096), *32 * LAYER, (4096,), (128256, 4096)]
FIXED_BYTES = 15_000
"""The tables and the sample of signs, which cross the bus whatever the size of the matrices."""
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Echo(Alone):
    """A second island, which costs nothing: it sends what this one does, with unrelated signs."""

    def decide(self, replica, bid, deadline):
        if isinstance(record := super().decide(replica, bid, deadline), Record):
            for own in list(record.updates):
                signs, *rows = (payload := replica.decode(own.body)).statistics
                signs = signs._replace(levels=signs.levels * np.resize([1, -1], len(signs.levels)))
                decoded = payload._replace(statistics=[signs, *rows])
                record.updates.append(
                    own._replace(island="~", body=own.body.copy(), decoded=decoded)
                )
        return record


class Given(torch.optim.Optimizer):
    """Has Adam's second moments, and leaves it to the test to move the weights."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1e-3})
        self.state.update({p: {"exp_avg_sq": torch.ones_like(p)} for p in model})

    def step(self):
        pass


def second_round(pretend, model, moves=True, outer=None, **options):
    """Counts all from the step that begins the round. Returns its report."""
    inner, reports = Given(model), []
    arguments = Echo(), [model], inner, outer and outer(model.parameters()), 8
    with SparseDiLoCo(*arguments, on_round=reports.append, key="none", **options) as diloco:
        for step in range(16):
            for index, weight in enumerate(model if moves and step % 8 == 1 else ()):
                weight.detach().add_(noise(100 * step + index, 1.5e-3, weight.shape).to(weight))
            if step == 10:
                pretend.reset()
            inner.step()
        diloco.state_dict()
    return reports[1]


def second_round_by_count(pretend, shapes, **options):
    """No kernel runs. A round launches the same whatever they find."""
    assert device.has_triton(torch.device("cuda", 0))
    pretend.capacity = 2**40
    with pretend.counting_only():
        model = nn.ParameterList(torch.empty(shape, device="cuda") for shape in shapes)
        second_round(pretend, model, moves=False, **options)


def matrices(count, shape=(128, 256)):
    return nn.ParameterList(noise(seed, 0.15, shape).cuda() for seed in range(count))


def operations(pretend):
    return sum(pretend.counts[kind] for kind in ("launches", "copies", "waits"))


def bus_bytes(pretend):
    return pretend.counts["bytes up"] + pretend.counts["bytes down"]


@pytest.mark.parametrize("options", [{}, {"fragment_sync_delay": 2}, {"outer": nesterov}])
def test_a_round_takes_as_many_operations_for_many_matrices_as_for_few(pretend, options):
    counts = []
    for count in 4, 32:
        second_round_by_count(pretend, count * [(128, 256)], **options)
        counts.append(operations(pretend))
    assert counts[1] <= 1.1 * counts[0] < 100


@pytest.mark.parametrize("delay", [0, 2])
def test_a_round_of_llama_8b_takes_few_operations(pretend, delay):
    second_round_by_count(pretend, LLAMA_8B, fragment_sync_delay=delay)
    assert operations(pretend) <= 300


def test_under_a_byte_a_weight_crosses_the_bus(pretend):
    report = second_round(pretend, matrices(2))
    assert 8 * report.payload_bytes / 2**16 > 0.2 and bus_bytes(pretend) < 2**16


@pytest.mark.parametrize("delay", [0, 2])
def test_state_on_the_host_moves_8_bytes_a_weight_and_is_fetched_aside(pretend, delay):
    second_round(pretend, matrices(2), backup_device="cpu", fragment_sync_delay=delay)
    assert bus_bytes(pretend) < 8 * 2**16 + FIXED_BYTES
    assert pretend.by_stream[torch.cuda.current_stream()]["bytes down"] < 0.1 * 2**16


def test_with_a_delay_no_entry_crosses_the_bus_on_the_training_thread(pretend):
    second_round(pretend, matrices(2), fragment_sync_delay=2)
    own = pretend.by_thread[threading.current_thread()]
    assert own["bytes up"] + own["bytes down"] < FIXED_BYTES < bus_bytes(pretend) / 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("options", "nbytes"),
    [
        ({}, 8),
        ({"fragment_sync_delay": 1}, 12),
        ({"outer": nesterov}, 12),
        ({"backup_device": "cpu"}, 0),
    ],
)
def test_the_state_is_allocated_at_the_start_and_does_not_grow(pretend, dtype, options, nbytes):
    model = matrices(2, (64, 256)).to(dtype)
    inner, options = Given(model), dict(options)
    outer, before = options.pop("outer", lambda _: None)(model.parameters()), pretend.allocated
    with SparseDiLoCo(alone(), [model], inner, outer, 2, **options):
        assert (pretend.allocated - before) / 2**15 == nbytes
        for seed in range(4):
            inner.step()
            model[0].detach().add_(noise(seed, 1e-2, (64, 256)).to(model[0]))
        gc.collect()  # The interpreter leaves cycles.
        assert pretend.allocated - before < nbytes * 2**15 + 60_000  # Tables, mostly of the signs.


def test_state_that_would_crowd_out_training_lies_on_the_host(pretend):
    model = matrices(2)
    pretend.capacity = pretend.allocated + 24 * 2**16
    diloco = SparseDiLoCo(alone(), [model], torch.optim.AdamW(model.parameters()))
    assert not any(tensor.is_cuda for tensor in diloco.state_dict()["anchor"].values())


def test_a_lack_of_memory_anywhere_in_a_round_leaves_a_state_that_goes_on(pretend):
    def train(room):
        inner = Given(model := matrices(2, (64, 64)))
        with SparseDiLoCo(Echo(), [model], inner, sync_every=2, key="none") as diloco:
            inner.step()
            model[0].detach().add_(noise(9, 1e-3, (64, 64)).cuda())
            pretend.capacity, failed = pretend.allocated + room, False
            try:
                inner.step()
            except torch.OutOfMemoryError:
                failed = True
            pretend.capacity = 2**30
            assert diloco.retry_round() == failed
            return failed, diloco.state_dict()["anchor"]["0"].cpu()

    failures, anchors = zip(*(train(room) for room in range(0, 100_000, 9000)), strict=True)
    assert failures[0] and not failures[-1]
    assert all(torch.equal(anchor, anchors[-1]) for anchor in anchors)


def test_memory_that_cannot_be_pinned_names_the_way_out(pretend, monkeypatch):
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *_: 2)
    model = matrices(1)
    with pytest.raises(RuntimeError, match=r"CUDA error 2.*pin_memory=False"):
        SparseDiLoCo(alone(), [model], Given(model), backup_device="cpu")


def test_beside_a_gpu_a_rank_codes_on_its_share_of_the_cores(pretend, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert torch.get_num_threads() == 1 and device.cores() == 8
