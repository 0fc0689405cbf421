"""The numba kernels give the bits of the plain torch ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diloco_sparse.compress import visible
from diloco_sparse.kernels import cpu, reference
from tests.support import kernel_runs as runs
from tests.support.kernel_runs import agrees, leads, movements, seeds, sizes, steps, weights


@given(sizes, seeds, movements, steps, leads)
def test_quantize(size, seed, movement, step, lead):
    assert agrees(runs.quantize, cpu, "cpu", weights(size, seed, movement), seed, step, lead)


@given(seeds, steps, st.integers(0, 999), st.integers(0, 999))
def test_a_part_of_a_tensor_is_rounded_as_it_is_within_the_whole(seed, step, start, size):
    tensors, phases = weights(2000, seed, step), runs.phases_of(2000, seed)
    positions, levels = runs.quantize(cpu, "cpu", tensors, seed, step)
    first, lead = divmod(start, reference.GROUP)
    parts = (tensor[start : start + size] for tensor in tensors)
    found = cpu.quantize(reference.Terms(*parts), phases[first:], lead, step)()
    inside = (positions >= start) & (positions < start + size)
    assert torch.equal(found.positions + start, positions[inside])
    assert torch.equal(found.values, levels[inside])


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
    zeros, phases = torch.zeros(2**16), torch.from_numpy(visible.group_phases(2**8, 1, 0))
    found = cpu.quantize(reference.Terms(zeros, zeros - 0.3 * fraction, zeros), phases, 0, 0.3)()
    assert found.values.sum().item() / 2**16 == pytest.approx(fraction, abs=5e-4)


@given(sizes, seeds, seeds, leads)
def test_keys_rank_the_weights_by_their_dither_and_lead_back_to_them(size, seed, shift, lead):
    positions = np.arange(size, dtype=np.int32)
    phases = visible.group_phases(-(-(lead + size) // reference.GROUP), seed, shift)
    keys, carried = visible.to_keys(positions, positions, phases, lead)
    bands = (reference.dither(torch.from_numpy(phases)) * 256).floor()
    ranks = bands.argsort(stable=True).argsort()
    assert keys.tolist() == ranks[lead + carried].tolist() == sorted(keys)
    assert visible.to_positions(keys, phases, lead).tolist() == carried.tolist()
    assert sorted(carried) == positions.tolist()
