"""The numba kernels give the bits of the plain torch ones."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from diloco_sparse.kernels import cpu, offsets, reference
from diloco_sparse.kernels.reference import Descent
from tests.islands import same_bits

AWKWARD = [0.0, -0.0, 1e-45, -1e-40, 2.0**-126, 2.0**-14, 2.0**-24, 1.00390625, 1.01171875, 65504.0]
sizes = st.sampled_from([0, 1, 63, 255, 256, 257, 1000, 4099])
seeds = st.integers(0, 2**32 - 1)


def weights(size, seed, movement):
    """An anchor of many magnitudes, with ties, signed zeros and subnormals; local; residual."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(4, size, generator=generator)
    anchor = noise[0] * 10 ** (noise[1] - 2)
    anchor[::3] = torch.tensor(AWKWARD).repeat(size)[: len(anchor[::3])]
    moved = movement * noise[2] * (torch.arange(size) % 7 > 0)
    return anchor, anchor + moved, movement * noise[3] * (torch.arange(size) % 2)


def phases_of(size, seed):
    return torch.from_numpy(offsets.phases(size, seed, 0))


@given(sizes, seeds, st.sampled_from([0, 1e-6, 1e-3, 1e3]), st.integers(-30, 2), st.integers(3, 23))
def test_quantize_and_dequantize(size, seed, movement, exponent, mantissa):
    anchor, local, residual = weights(size, seed, movement)
    step = 2.0**exponent, 2.0**-mantissa
    fast = cpu.quantize(anchor, local, residual, phases_of(size, seed), *step)
    plain = reference.quantize(anchor, local, residual, phases_of(size, seed), *step)
    assert all(map(same_bits, fast, plain))
    assert same_bits(
        cpu.dequantize(anchor, *fast, *step), reference.dequantize(anchor, *fast, *step)
    )


@given(sizes, seeds, st.sampled_from([0, 1e-8, 1e-5, 1e-2]), st.sampled_from([3, 7, 10, 23]))
def test_gate(size, seed, movement, mantissa):
    arguments = *weights(size, seed, movement), mantissa, 2.0**-14 if mantissa == 10 else 0.0
    assert all(map(same_bits, cpu.gate(*arguments), reference.gate(*arguments)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "mantissa", "smallest"), [(torch.bfloat16, 7, 0.0), (torch.float16, 10, 2.0**-14)]
)
def test_the_gate_is_the_round_trip_also_when_compiled(dtype, mantissa, smallest, compiled):
    anchor, local, residual = weights(50_000, 0, 1e-6)
    after = anchor - ((anchor - local) + residual)
    expected = (anchor.to(dtype) != after.to(dtype)).nonzero()[:, 0]
    gate = torch.compile(reference.gate) if compiled else reference.gate
    assert 0 < len(expected) < 40_000
    assert gate(anchor, local, residual, mantissa, smallest)[0].tolist() == expected.tolist()


@given(sizes, seeds, st.booleans(), st.sampled_from([None, False, True]), st.integers(1, 7))
def test_commit(size, seed, with_residual, nesterov, islands):
    outcomes = []
    for kernels in (cpu, reference):
        anchor, local, residual = weights(size, seed, 1e-3)
        _, velocity, total = weights(size, seed ^ 1, 1e-3)
        kernels.accumulate(total, None, local, 0.3)
        kernels.accumulate(total, torch.arange(size).int()[::2].clone(), anchor[::2].clone(), 3.0)
        kernels.carry(anchor, local, residual, 0.95)
        optional = residual if with_residual else None, None if nesterov is None else velocity
        descent = Descent(islands, 0.7, 0.9, bool(nesterov))
        kernels.commit(anchor, local, *optional, total, 0.95, descent)
        assert same_bits(anchor, local) and not total.any()
        outcomes.append(torch.cat([anchor, residual, velocity]))
    assert same_bits(*outcomes)
    assert cpu.energy(residual) == pytest.approx(reference.energy(residual), rel=1e-4)


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("position", [0, 255, 299])
def test_a_wild_value_is_found_anywhere(kernels, value, position):
    anchor, local, residual = weights(300, 0, 1e-3)
    assert kernels.bounded(local)
    local[position] = value
    assert not kernels.bounded(local)
    assert kernels.quantize(anchor, local, residual, phases_of(300, 0), 2.0**-8, 2.0**-7) is None
    assert kernels.gate(anchor, local, residual, 7, 0.0) is None


@pytest.mark.parametrize("fraction", [-0.4, -0.01, 0.003, 0.25, 1.7])
def test_rounding_is_unbiased_from_the_first_round(fraction):
    zeros = torch.zeros(2**16)
    _, levels = cpu.quantize(zeros, zeros - fraction, zeros, phases_of(2**16, 1), 1.0, 2.0**-7)
    assert levels.sum().item() / 2**16 == pytest.approx(fraction, abs=5e-4)


@given(sizes, seeds, seeds)
def test_keys_are_a_permutation_of_positions(size, seed, shift):
    positions, phases = np.arange(size, dtype=np.int32), offsets.phases(size, seed, shift)
    keys, carried = offsets.to_keys(positions, positions, phases, size)
    assert keys.tolist() == positions.tolist()
    assert offsets.to_positions(keys, phases, size).tolist() == carried.tolist()
