"""The numba kernels give the bits of the plain torch ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diloco_sparse.kernels import cpu
from diloco_sparse.kernels.table import GROUP, MAX_VALUE, Row, Table
from tests.support import kernel_runs as runs
from tests.support import plain_kernels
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


@given(shapes, seeds, movements, dtypes, st.booleans())
def test_a_plain_surplus(shapes, seed, movement, dtype, has_residual):
    assert agrees(runs.surplus, cpu, "cpu", (shapes, seed, movement, dtype), 0.0, has_residual)


@given(shapes, seeds, st.sampled_from([0, 1e-6, 1e-3, 1e3]), st.sampled_from([1.0, 1.4, 4.0]))
def test_a_flattened_surplus(shapes, seed, movement, stretch):
    assert is_close(1e-3, runs.surplus, cpu, "cpu", (shapes, seed, movement), stretch)


@given(shapes, seeds, movements, dtypes)
def test_estimates(shapes, seed, movement, dtype):
    assert is_close(1e-5, runs.estimates, cpu, "cpu", (shapes, seed, movement, dtype))


@given(shapes, seeds, movements, steps, leads)
def test_quantize(shapes, seed, movement, step, lead):
    assert agrees(runs.quantize, cpu, "cpu", (shapes, seed, movement), step, lead)


@given(
    st.tuples(shapes, seeds, movements, st.sampled_from([torch.float32, torch.bfloat16])),
    st.sampled_from([0, 1, 255, 256, 2**16]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0.0, 0.3, 1.0]),
)
def test_commit(given, largest, momentum, overlap, alpha):
    assert agrees(runs.commit, cpu, "cpu", given, largest, momentum, overlap, alpha)


@pytest.mark.parametrize("stretch", [0.0, 1.4])
@pytest.mark.parametrize(
    ("value", "position"), [(torch.nan, 0), (torch.inf, 4287), (-torch.inf, 4689), (1e30, 77)]
)
def test_a_nonfinite_or_huge_value_is_found_anywhere(value, position, stretch):
    assert runs.peak(cpu, "cpu", value, position, stretch) > MAX_VALUE


def levels_by_position(values, row, shift=0):
    table, ones = Table([row]), torch.ones(1)
    _, keys, levels = (each.numpy() for each in cpu.quantize(table, values, ones, shift))
    positions = np.empty_like(keys)
    cpu.to_positions(table.records, keys, np.array([0, len(keys)]), shift, positions)
    return torch.zeros_like(values).index_put_(
        [torch.tensor(positions)], torch.tensor(levels).float()
    )


@given(seeds, seeds, st.integers(0, 999), st.integers(1, 999))
def test_a_part_of_a_tensor_is_rounded_as_it_is_within_the_whole(seed, shift, start, size):
    values, whole = runs.weights(2000, seed, 1.0)[2], Row(0, 0, 0, 0, 2000, 0, seed)
    expected = (values + plain_kernels.dither(whole, shift)[:2000]).floor()
    assert torch.equal(levels_by_position(values, whole, shift), expected)
    part = whole._replace(size=size, lead=start % GROUP, seed=seed + start // GROUP)
    found = levels_by_position(values[start:][:size], part, shift)
    assert torch.equal(found, expected[start:][:size])


@pytest.mark.parametrize("fraction", [-0.4, -0.01, 0.003, 0.25, 1.7])
def test_rounding_is_unbiased_from_the_first_round(fraction):
    levels = levels_by_position(torch.full((2**16,), fraction), Row(0, 0, 0, 0, 2**16, 0, 1))
    assert levels.mean().item() == pytest.approx(fraction, abs=5e-4)


def test_the_checksum_tells_apart_anchors_that_differ_by_a_few_last_bits():
    generator, checksums = torch.Generator().manual_seed(0), set()
    for _ in range(5000):
        bits = torch.full((256,), 0x3DCCCCCD, dtype=torch.int32)
        bits[torch.randperm(256, generator=generator)[:8]] += torch.tensor([1, -1]).repeat(4)
        checksums.add(cpu.checksum(Table([Row(0, 0, 0, 0, 256)]), bits.view(torch.float32)).item())
    assert len(checksums) == 5000
