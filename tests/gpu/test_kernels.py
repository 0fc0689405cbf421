"""The Triton kernels give the bits of the plain torch ones."""

from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from diloco_sparse.kernels import device, gpu
from diloco_sparse.kernels.table import MAX_VALUE, Sgd, Tensors
from tests.support import kernel_runs as runs
from tests.support.kernel_runs import (
    agrees,
    dtypes,
    is_close,
    leads,
    movements,
    seeds,
    shapes,
    steps,
)

few = settings(
    max_examples=12,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy.
]


@few
@given(shapes, seeds, movements, dtypes, st.booleans())
def test_a_plain_surplus(shapes, seed, movement, dtype, has_residual):
    assert agrees(runs.surplus, gpu, "cuda", (shapes, seed, movement, dtype), 0.0, has_residual)


@few
@given(shapes, seeds, st.sampled_from([0, 1e-6, 1e-3, 1e3]), st.sampled_from([1.0, 1.4, 4.0]))
def test_a_flattened_surplus(shapes, seed, movement, stretch):
    assert is_close(0.02, runs.surplus, gpu, "cuda", (shapes, seed, movement), stretch)


@few
@given(shapes, seeds, movements, dtypes)
def test_estimates(shapes, seed, movement, dtype):
    assert is_close(1e-5, runs.estimates, gpu, "cuda", (shapes, seed, movement, dtype))


@few
@given(shapes, seeds, movements, steps, leads)
def test_quantize(shapes, seed, movement, step, lead):
    assert agrees(runs.quantize, gpu, "cuda", (shapes, seed, movement), step, lead)


@few
@given(
    st.tuples(shapes, seeds, movements, st.sampled_from([torch.float32, torch.bfloat16])),
    st.sampled_from([0, 1, 255, 256, 2**16]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 0.3, 1.0]),
)
def test_commit(given, largest, momentum, overlap, alpha):
    assert agrees(runs.commit, gpu, "cuda", given, largest, momentum, overlap, alpha)


@pytest.mark.parametrize("stretch", [0.0, 1.4])
@pytest.mark.parametrize(
    ("value", "position"), [(torch.nan, 0), (torch.inf, 4287), (-torch.inf, 4689), (1e30, 77)]
)
def test_a_nonfinite_or_huge_value_is_found_anywhere(value, position, stretch):
    assert runs.peak(gpu, "cuda", value, position, stretch) > MAX_VALUE


def test_the_trial_of_triton_does_not_follow_the_default_dtype():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert device.has_triton.__wrapped__(torch.device("cuda", 0))
    finally:
        torch.set_default_dtype(torch.float32)


def test_kernels_that_compute_wrong_results_are_not_used(monkeypatch):
    monkeypatch.setattr(gpu, "surplus", lambda *_: None)
    with pytest.warns(UserWarning, match="Triton fails"):
        assert not device.has_triton.__wrapped__(torch.device("cuda", 0))


def launch_all():
    """For `test_compile`."""
    case, empty = runs.Case("cpu", [(70, 67)], 0, 1e-3), torch.empty
    with mock.patch.object(torch, "empty", lambda *a, pin_memory=None, **k: empty(*a, **k)):
        for largest, overlap in (0, False), (1, True):
            deltas = gpu.stage(case.table, case.deltas(0, largest), case.where)
            for deltas.shift in -1, 7:
                gpu.add(case.table, case.residual, [(deltas, 0.3)])
            gpu.land(case.table, case.anchor, case.weights, case.out if overlap else None, 0.0)
    for has_residual in False, True:
        runs.surplus(gpu, case, 1.4, has_residual)
    gpu.sample(case.layout.samples, case.anchor, case.weights, None)
    gpu.step(case.table, case.anchor, [], Sgd(torch.ones(1, 3), Tensors(case.local), 3.0))
    gpu.read(case.table, case.weights, case.out)
    runs.estimates(gpu, case)
    gpu.quantize(case.table, case.residual, torch.ones(1), 7)
