"""Where the state lies. Without a GPU, a ledger stands in for CUDA's registry of pinned memory."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from diloco_sparse import SparseDiLoCo
from diloco_sparse.compress.chunks import Param
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.storage import Storage
from tests.support.islands import alone, flat, nesterov, noise, same_bits

CPU = torch.device("cpu")


class Registry:
    def __init__(self):
        self.sizes, self.calls, self.status = {}, 0, 0

    def cudaHostRegister(self, address, size, _flags):
        assert address not in self.sizes
        if self.status == 0:
            self.sizes[address], self.calls = size, self.calls + 1
        return self.status

    def cudaHostUnregister(self, address):
        del self.sizes[address]


@pytest.fixture
def registry(monkeypatch):
    registry = Registry()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: registry)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    yield registry
    while gc.collect():  # A buffer whose snapshot goes in one pass may need another.
        pass
    assert not registry.sizes


def test_a_tensor_pins_its_own_size_until_its_last_view_has_gone(registry):
    tensor = Storage(CPU, pinned=True).zeros(torch.Size([1025, 1024]))
    assert registry.sizes == {tensor.data_ptr(): 4 * 1025 * 1024} and not tensor.any()
    view = tensor[3]
    del tensor
    assert len(registry.sizes) == 1
    del view
    assert not registry.sizes


def test_memory_that_cannot_be_pinned_names_the_way_out(registry):
    registry.status = 2
    with pytest.raises(RuntimeError, match=r"CUDA error 2.*pin_memory=False"):
        Storage(CPU, pinned=True).zeros(torch.Size([8]))


def test_a_model_on_the_host_is_not_pinned_though_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not Storage.for_model([nn.Linear(2, 2)], CPU, pin=True).pinned


@pytest.mark.filterwarnings("ignore:only .* weights moved")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_snapshots_share_buffers_but_not_one_that_a_state_dict_holds(registry, monkeypatch, dtype):
    def run():
        parts = [
            nn.ParameterList([noise(i, 0.05, (67, 65)).to(dtype).T, torch.ones(0, 4)])
            for i in (0, 1)
        ]
        parameters = [parameter for part in parts for parameter in part]
        inner, calls = torch.optim.SGD(parameters, lr=1.0), []
        arguments = alone(), parts, inner, nesterov(parameters), 4
        with SparseDiLoCo(*arguments, fragment_sync_delay=1) as diloco:
            for step in range(1, 25):
                for parameter in parameters:
                    parameter.grad = noise(step, 1e-3, parameter.shape).to(parameter)
                inner.step()
                if step == 13:
                    held = diloco.state_dict()["in_flight"][0]["0/0"]
                if step == 14:  # Its own round's commit may write to it, as to the anchor.
                    then = held.clone()
                calls.append(registry.calls)
        assert same_bits(held, then)
        return flat(parameter.float() for parameter in parameters), calls

    expected, _ = run()
    monkeypatch.setattr(Storage, "for_model", lambda *_, **__: Storage(CPU, pinned=True))
    found, calls = run()
    assert same_bits(found, expected)
    # Each fragment has an anchor, a residual and a momentum. Both use one buffer for snapshots.
    assert calls[12] == 2 * 3 + 1 and calls[-1] == calls[12] + 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_takes_the_memory_for_pinned():
    model = nn.Linear(33, 33, device="cuda")
    storage = Storage.for_model([model], CPU, pin=True)
    snapshot = storage.snapshot(model.weight.detach())
    torch.cuda.synchronize()
    assert storage.zeros(torch.Size([33]))[5:].is_pinned() and snapshot.is_pinned()
    assert torch.equal(snapshot, model.weight.cpu())


@pytest.mark.parametrize("option", ["fused", "capturable", "foreach"])
def test_a_loaded_step_count_lies_where_the_outer_optimizer_reads_it(option):
    storage, parameter = Storage(torch.device("meta"), pinned=False), nn.Parameter(torch.ones(4))
    param = Param("w", parameter, storage.zeros(parameter.shape))
    outer = Outer(torch.optim.AdamW([parameter], **{option: True}), [param], storage)
    saved = {"step": torch.tensor(3.0), "exp_avg": torch.ones(4), "exp_avg_sq": torch.ones(4)}
    outer.load_state_dict({"settings": outer.settings(), "state": {"w": saved}})
    step = outer.state_dict()["state"]["w"]["step"]
    assert step.device.type == ("cpu" if option == "foreach" else "meta")
