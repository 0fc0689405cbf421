"""These tests run on a GPU if there is one, and otherwise on a pretend one."""

from dataclasses import dataclass, replace

import pytest
import torch

from diloco_sparse.kernels import device

interpreter = pytest.importorskip("triton.runtime.interpreter")


@pytest.fixture(autouse=True, scope="module")
def no_unused_overflow_checks():
    """The interpreter spends a quarter of its time on checks that only its debug mode reads."""
    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture
def pretend():
    """The pretend GPU, with its counts."""
    from tests.gpu.pretend import pretend_gpu  # It needs Triton.

    if torch.cuda.is_available():
        pytest.skip("the pretend GPU cannot run beside a real one")
    with pretend_gpu() as gpu:
        yield gpu


@pytest.fixture
def gpu(request):
    """Makes "cuda" a device. It is the pretend GPU, or None if the GPU is real."""
    return None if torch.cuda.is_available() else request.getfixturevalue("pretend")


@dataclass
class Gpu:
    device: str
    waits: int = 0
    """How often the host has waited for the GPU. Each fetch is among them."""


@pytest.fixture
def stand_in(monkeypatch):
    """Without a GPU the host stands in for one, and an upload makes a copy, as a real one would."""
    gpu = Gpu("cuda" if torch.cuda.is_available() else "cpu")
    fetch, wait = device.fetch, device.wait

    def waited(devices):
        gpu.waits += 1
        wait(devices)

    def copied(tensors):
        return [tensor.clone() for tensor in fetch(tensors)]

    monkeypatch.setattr(device, "fetch", copied)
    monkeypatch.setattr(device, "wait", waited)
    if gpu.device == "cpu":
        monkeypatch.setattr(device, "has_gpu_kernels", lambda _: True)
        monkeypatch.setattr(device, "upload", lambda tensor, _: tensor.clone())
    return gpu
