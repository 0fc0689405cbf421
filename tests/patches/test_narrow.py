"""Patches of 8-bit and packed 4-bit weights."""

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from diloco_sparse import FormatError, apply_patch, create_patch
from diloco_sparse.wire.primitives import tensor_bytes
from tests.support.golden import GOLDEN, narrow_pair
from tests.support.islands import noise
from tests.support.patches import identical

DTYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2", "uint8", "int8"]


def size_of_a_round_trip(old, new):
    patch, target = create_patch(old, new), {name: t.clone() for name, t in old.items()}
    apply_patch(target, patch)
    assert identical(target, new)
    return len(patch)


def xor_size(old, new):
    pairs = ((tensor_bytes(old[name]), tensor_bytes(new[name])) for name in new)
    return sum(len(zstandard.compress((a ^ b).data, 1)) for a, b in pairs)


@settings(max_examples=60)
@given(st.sampled_from(DTYPES), st.integers(0, 3000), st.sampled_from([0.002, 0.05, 0.3, 1]))
def test_any_bytes_round_trip(dtype, length, share):
    random = np.random.default_rng(length)
    old, other = random.integers(0, 256, (2, length), np.uint8)
    new = np.where(random.random(length) < share, other, old)
    size_of_a_round_trip(*({"w": torch.tensor(a).view(getattr(torch, dtype))} for a in (old, new)))


def test_fp8_takes_under_half_of_xor():
    weights = noise(0, 60.0, (1024, 1024))
    old, new = (
        {"w": w.to(torch.float8_e4m3fn)} for w in (weights, weights + noise(1, 3e-3, (1024, 1024)))
    )
    assert 2 * size_of_a_round_trip(old, new) < xor_size(old, new)


@pytest.mark.parametrize("step", [1e-3, 0.1, 1.0])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_packed_4_bit_weights_and_their_scales_take_no_more_than_xor(step, dtype):
    def quantized(weights):
        groups = weights.view(-1, 16)
        scales = (groups.abs().amax(1, keepdim=True) / 6).to(torch.float8_e4m3fn)
        ratios = groups / scales.float()
        codes = torch.bucketize(ratios.abs(), torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]))
        codes = (codes + 8 * (ratios < 0)).to(torch.uint8).flatten()
        return {"w": (codes[::2] | codes[1::2] << 4).view(dtype), "w_scale": scales}

    weights = noise(0, 1.0, (512, 1024))
    old, new = quantized(weights), quantized(weights + noise(1, step, weights.shape))
    assert size_of_a_round_trip(old, new) <= xor_size(old, new) + 512  # The patch's own frames.


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_patch_of_narrow_weights_applies(version):
    (old, new), patch = narrow_pair(), (GOLDEN / f"patch-v{version}-narrow.bin").read_bytes()
    assert patch[8] == version
    with pytest.raises(FormatError):
        apply_patch(old, patch[:8] + bytes([3 - version]) + patch[9:])
    apply_patch(old, patch)
    assert identical(old, new)
