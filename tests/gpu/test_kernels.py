"""The Triton kernels give the bits of the plain torch ones."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from diloco_sparse.kernels import device, gpu, reference
from diloco_sparse.kernels.reference import SgdParams, Terms
from tests.support import kernel_runs as runs
from tests.support.kernel_runs import agrees, leads, movements, seeds, sizes, steps, weights

WHERE = "cuda" if torch.cuda.is_available() else "cpu"
few = settings(max_examples=60)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy.


@few
@given(sizes, seeds, movements, steps, leads)
def test_quantize(size, seed, movement, step, lead):
    assert agrees(runs.quantize, gpu, WHERE, weights(size, seed, movement), seed, step, lead)


@pytest.mark.parametrize("surplus", [-1e-45, -0.0, 0.5, -0.5, 1.0, 1 - 2.0**-24, 32767.5, -4e4])
@pytest.mark.parametrize("step", [1.0, 0.30000001192092896])
def test_quantize_on_the_edge_of_a_level(surplus, step):
    zeros = torch.zeros(600)
    assert agrees(runs.quantize, gpu, WHERE, (zeros, -zeros, zeros + surplus * step), 0, step)


@few
@given(sizes, seeds, movements, st.booleans(), st.none() | st.booleans(), st.integers(1, 7))
def test_commit(size, seed, movement, with_residual, nesterov, islands):
    assert agrees(runs.commit, gpu, WHERE, size, seed, movement, with_residual, nesterov, islands)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("position", [0, 2047, 2999])
def test_a_nonfinite_or_huge_value_is_found_anywhere(value, position):
    assert runs.refuses(gpu, WHERE, value, position)


def test_a_list_that_is_too_short_says_how_many_it_missed():
    tensors = weights(5000, 0, 1e-3)
    whole, phases = runs.quantize(reference, "cpu", tensors, 0, 1e-3)[0], runs.phases_of(5000, 0)
    terms = Terms(*(t.to(WHERE) for t in tensors), 1, 100)
    found = runs.arrived(gpu.quantize(terms, phases.to(WHERE), 0, 1e-3), WHERE)
    assert len(found.positions) == 100 and found.missed == len(whole) - 100
    assert torch.isin(found.positions, whole).all()


def test_the_probe_of_triton_does_not_follow_the_default_dtype(monkeypatch):
    probed = []
    monkeypatch.setattr(gpu, "checksum", lambda tensor: probed.append(tensor.dtype))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert device._triton_works.__wrapped__(torch.device(WHERE))
    finally:
        torch.set_default_dtype(torch.float32)
    assert probed == [torch.float32]


def launch_all():
    """For `test_compile`."""
    floats, ints = torch.zeros(4096), torch.zeros(4096, dtype=torch.int32)
    for part in (slice(None), slice(1, 2)):  # Triton specialises on alignment, and on a size of 1.
        x, i = floats[part], ints[part]
        gpu.quantize(Terms(x, x, x, capacity=1), i, part.start or 0, 0.3)
        gpu.commit(Terms(x, x, x), x, x, SgdParams(2, 0.7, 0.9, True))
    x, i = floats, ints
    gpu.carry(Terms(x, x, x))
    for optional, positions in zip((x, None), (i, None), strict=True):
        gpu.accumulate(x, positions, x, 1.0)
        gpu.commit(Terms(x, x, x[:0]), optional, x, SgdParams(2, 0.7, 0.9, False))
