"""The numba kernels give the bits of the plain torch ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diloco_sparse.kernels import cpu, dither, reference
from tests.support import kernel_runs as runs
from tests.support.kernel_runs import agrees, movements, seeds, sizes, weights, widths


@given(sizes, seeds, movements, st.integers(-100, 2), st.integers(3, 23), widths)
def test_quantize_and_dequantize(size, seed, movement, exponent, mantissa, width):
    tensors = weights(size, seed, movement)
    assert agrees(runs.quantize, cpu, "cpu", tensors, seed, 2.0**exponent, 2.0**-mantissa, width)


@given(sizes, seeds, movements, st.sampled_from([3, 7, 10, 23]))
def test_gate(size, seed, movement, mantissa):
    assert agrees(runs.gate, cpu, "cpu", weights(size, seed, movement), mantissa)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.process)])
@pytest.mark.parametrize(
    ("dtype", "mantissa", "smallest"), [(torch.bfloat16, 7, 0.0), (torch.float16, 10, 2.0**-14)]
)
def test_the_gate_rounds_as_a_cast_does_also_when_compiled(dtype, mantissa, smallest, compiled):
    values = weights(50_000, 0, 1e-6)[1].clamp(-6e4, 6e4)
    rounding = torch.compile(reference._round, dynamic=False) if compiled else reference._round
    assert torch.equal(rounding(values, mantissa, smallest), values.to(dtype).float())


@given(sizes, seeds, movements, st.booleans(), st.none() | st.booleans(), st.integers(1, 7))
def test_commit(size, seed, movement, with_residual, nesterov, islands):
    assert agrees(runs.commit, cpu, "cpu", size, seed, movement, with_residual, nesterov, islands)


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("position", [0, 255, 2999])
def test_a_nonfinite_or_huge_value_is_found_anywhere(kernels, value, position):
    assert runs.refuses(kernels, "cpu", value, position)
    assert not runs.refuses(kernels, "cpu", 1e15, position)


def test_the_checksum_tells_apart_anchors_that_differ_by_a_few_last_bits():
    generator, checksums = torch.Generator().manual_seed(0), set()
    for _ in range(5000):
        bits = torch.full((256,), 0x3DCCCCCD, dtype=torch.int32)
        bits[torch.randperm(256, generator=generator)[:8]] += torch.tensor([1, -1]).repeat(4)
        checksums.add(cpu.checksum(bits.view(torch.float32))())
    assert len(checksums) == 5000


@pytest.mark.parametrize("fraction", [-0.4, -0.01, 0.003, 0.25, 1.7])
def test_rounding_is_unbiased_from_the_first_round(fraction):
    zeros, phases = torch.zeros(2**16), torch.from_numpy(dither.phases(2**16, 1, 0))
    found = cpu.quantize(
        zeros, zeros - fraction, zeros, phases, reference.Grid(1.0, 2.0**-7), 2**16
    )()
    assert found.values.sum().item() / 2**16 == pytest.approx(fraction, abs=5e-4)


@given(sizes, seeds, seeds)
def test_keys_are_a_permutation_of_positions(size, seed, shift):
    positions, phases = np.arange(size, dtype=np.int32), dither.phases(size, seed, shift)
    keys, carried = dither.to_keys(positions, positions, phases, size)
    assert keys.tolist() == positions.tolist()
    assert dither.to_positions(keys, phases, size).tolist() == carried.tolist()
