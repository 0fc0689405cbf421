"""Runs each kernel on awkward numbers. What comes back can be compared between the backends."""

import math

import torch
from hypothesis import strategies as st

from diloco_sparse.compress import visible
from diloco_sparse.kernels import device, reference
from diloco_sparse.kernels.reference import GROUP, SgdParams, Terms
from tests.support.islands import same_bits

AWKWARD = [0.0, -0.0, 1e-45, -1e-40, 2.0**-126, 2.0**-14, 2.0**-24, 1.00390625, 1.01171875, 65504.0]
sizes = st.sampled_from([0, 1, 63, 255, 256, 257, 1000, 4099])
seeds = st.integers(0, 2**32 - 1)
leads = st.sampled_from([0, 1, 64, 255])
steps = st.builds(math.ldexp, st.just(1.0) | st.floats(1, 2, width=32), st.integers(-100, 2))
movements = st.sampled_from([0, 1e-42, 1e-8, 1e-6, 1e-3, 1e3])


def weights(size, seed, movement):
    """An anchor of many magnitudes, with ties, signed zeros and subnormals; local; residual."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(4, size, generator=generator)
    anchor = noise[0] * 10 ** (noise[1] - 2)
    anchor[::3] = torch.tensor(AWKWARD).repeat(size)[: len(anchor[::3])]
    moved = movement * noise[2] * (torch.arange(size) % 7 > 0)
    return anchor, anchor + moved, movement * noise[3] * (torch.arange(size) % 2)


def phases_of(size, seed, lead=0):
    """Every other group has dithers that are whole 256ths, so that 0 and ties are among them."""
    phases = torch.from_numpy(visible.group_phases(-(-(lead + size) // GROUP), seed, 0))
    phases[::2] &= -(2**24)
    return phases


def arrived(pending, where):
    device.wait([torch.device(where)])
    return pending()


def quantize(kernels, where, tensors, seed, step, lead=0):
    size = len(tensors[0])
    terms = Terms(*(tensor.to(where) for tensor in tensors), capacity=size)
    found = arrived(
        kernels.quantize(terms, phases_of(size, seed, lead).to(where), lead, step), where
    )
    return found and found[:2]


def commit(kernels, where, size, seed, movement, with_residual, nesterov, islands):
    tensors = *weights(size, seed, movement), *weights(size, seed ^ 1, movement)[1:]
    anchor, local, residual, momentum_buffer, total = (tensor.to(where) for tensor in tensors)
    kernels.accumulate(total, None, local, 0.3)
    kernels.accumulate(total, torch.arange(0, size, 2).int().to(where), anchor[::2].clone(), 3.0)
    kernels.carry(Terms(anchor, local, residual, 0.95))
    terms = Terms(anchor, local, residual if with_residual else residual[:0], 0.95)
    momentum = None if nesterov is None else momentum_buffer
    sgd = SgdParams(islands, 0.7, 0.9, bool(nesterov))
    checksum = arrived(kernels.commit(terms, momentum, total, sgd), where)
    assert checksum == arrived(kernels.checksum(anchor), where)
    sum_of_squares = arrived(kernels.sum_of_squares(residual), where)
    expected = residual.double().square().sum().item()
    assert abs(sum_of_squares - expected) <= 1e-4 * expected + 1e-36
    tensors = anchor, local, residual, momentum_buffer, total, torch.tensor(checksum)
    return [tensor.cpu() for tensor in tensors]


def agrees(run, kernels, where, *arguments):
    """Whether a backend gives the bits that the reference gives on the host."""
    fast, plain = run(kernels, where, *arguments), run(reference, "cpu", *arguments)
    return len(fast) == len(plain) and all(map(same_bits, fast, plain))


def refuses(kernels, where, value, position):
    tensors = weights(3000, 0, 1e-3)
    tensors[1][position] = value
    return quantize(kernels, where, tensors, 0, 2.0**-8) is None
