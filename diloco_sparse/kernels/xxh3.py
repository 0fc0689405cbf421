"""XXH3-128 of runs of 16-bit words on a GPU, in Triton.

Beyond 240 bytes, XXH3 adds 64-byte stripes into eight accumulators, which it scrambles after each
block of 16 stripes. One program does that for one run, and the host merges the accumulators.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from diloco_sparse.kernels import device

_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671f"
    "cb79e64eccc0e578825ad07dccff7221b8084674f743248ee03590e6813a264c"
    "3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364"
    "eac5ac8334d3ebc3c581a0fffa1363eb170ddd51b7f0da49d316552629d4689e"
    "2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME_1, _PRIME_2, _MASK = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 2**64 - 1
_START = (
    *(0xC2B2AE3D, _PRIME_1, _PRIME_2, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)


def _secret(offset: int) -> list[int]:
    return list(np.frombuffer(_SECRET, "<u8", 8, offset).tolist())


@cache
def _constants(gpu: torch.device) -> Tensor:
    """Rows of keys: 0-15 for stripes, 16 to scramble, 17 for the last stripe; 18 is the start."""
    rows = np.array([*map(_secret, (*range(0, 128, 8), 128, 121)), _START], np.uint64)
    # Unlike `device.upload` this waits, as any stream may read them from now on.
    return torch.from_numpy(rows.view(np.int64)).to(gpu)


def spans(runs: Sequence[Tensor]) -> Tensor:
    """The address and the length of each run, so that one launch can serve many tensors."""
    table = np.array([(run.data_ptr(), len(run)) for run in runs], np.int64)
    return device.upload(torch.from_numpy(table), runs[0].device)


@triton.jit
def span(table: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's row of `spans`."""
    row = table + 2 * tl.program_id(0)
    return tl.load(row).to(tl.pointer_type(tl.int16)), tl.load(row + 1).to(tl.int32)


@triton.jit
def _lanes(words: tl.tensor, at: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Load 64 bits from each index in `at`, as four words, since a run is aligned only to those."""
    quarter = tl.arange(0, 4)[None, None, :]
    parts = tl.load(words + at[:, :, None] + quarter, used[:, :, None], 0)
    return tl.sum(parts.to(tl.uint16).to(tl.uint64) << (16 * quarter).to(tl.uint64), 2)


@triton.jit
def _stripes(words: tl.tensor, at: tl.tensor, used: tl.tensor, keys: tl.tensor) -> tl.tensor:
    keyed = _lanes(words, at, used) ^ keys
    terms = (keyed & 0xFFFFFFFF) * (keyed >> 32) + _lanes(words, at ^ 4, used)
    return tl.sum(tl.where(used, terms, 0), 0)


@triton.jit
def _accumulate(table: tl.tensor, constants: tl.tensor, results: tl.tensor) -> None:
    words, length = span(table)
    constants = constants.to(tl.pointer_type(tl.uint64))
    lane, stripe = tl.arange(0, 8), tl.arange(0, 16)[:, None]
    at, keys = 32 * stripe + 4 * lane[None, :], tl.load(constants + 8 * stripe + lane[None, :])
    scramble, sums = tl.load(constants + 8 * 16 + lane), tl.load(constants + 8 * 18 + lane)
    done = 0 * length
    while done + 512 < length:
        sums += _stripes(words + done, at, stripe < 16, keys)
        sums = (sums ^ sums >> 47 ^ scramble) * 0x9E3779B1
        done += 512
    sums += _stripes(words + done, at, done + 32 * stripe + 32 < length, keys)
    sums += _stripes(words + length - 32, at, stripe < 1, tl.load(constants + 8 * 17 + lane))
    tl.store(results + 8 * tl.program_id(0) + lane, sums.to(tl.int64))


def accumulate(runs: Sequence[Tensor]) -> Tensor:
    """The eight accumulators of each run, for `merge`. A run has more than 120 words."""
    where = runs[0].device
    results = torch.empty((len(runs), 8), dtype=torch.int64, device=where)
    with torch.cuda.device_of(results):
        _accumulate[len(runs),](spans(runs), _constants(where), results)
    return results


def merge(accumulators: Sequence[int], nbytes: int) -> bytes:
    """The hash of a run of this many bytes."""

    def half(total: int, keys: list[int]) -> bytes:
        keyed = [value & _MASK ^ key for value, key in zip(accumulators, keys, strict=True)]
        products = (a * b for a, b in zip(keyed[::2], keyed[1::2], strict=True))
        total = total + sum(product & _MASK ^ product >> 64 for product in products) & _MASK
        total = (total ^ total >> 37) * 0x165667919E3779F9 & _MASK
        return (total ^ total >> 32).to_bytes(8, "big")

    return half(~(nbytes * _PRIME_2), _secret(117)) + half(nbytes * _PRIME_1, _secret(11))
