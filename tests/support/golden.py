"""Where the golden files lie, and the inputs that they were made from."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch

GOLDEN = Path(__file__).parents[1] / "golden"
KEY = bytes(range(32))
SHAPE = (65, 67)
SIZE = 65 * 67


def pattern(label, scale):
    """Numbers that depend on no library's random generator."""
    raw = np.frombuffer(hashlib.shake_128(label.encode()).digest(2 * SIZE), "<i2")
    return torch.from_numpy(raw * np.float32(scale / 2**15)).view(SHAPE)


START, MOVE = pattern("start", 2**-4), pattern("move", 2**-12)
MOVE[0, :3] = torch.tensor([2**-7, -(2**-6), 2**-9])
LOUD = MOVE.clone()
LOUD[:, 9] *= 16  # In version 1, the first row and this column got scales.


def fingerprint(*tensors):
    raw = b"".join(tensor.detach().contiguous().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(raw).hexdigest()[:16]


def result_of(name):
    """What the release that wrote a golden file made of it."""
    results = (json.loads(path.read_text()) for path in GOLDEN.glob("results-*.json"))
    return next(each[name] for each in results if name in each)


def golden_pair():
    dtypes = {"a": torch.bfloat16, "b": torch.float16, "c": torch.float32}
    old = {name: START.to(dtype) for name, dtype in dtypes.items()} | {"d": torch.arange(3)}
    new = {name: (START + MOVE / 16).to(dtype) for name, dtype in dtypes.items()}
    return old, new | {"c": old["c"], "d": -torch.arange(3)}


def narrow_pair():
    """FP8, packed 4-bit values that change rarely, and bytes that change in a pattern."""

    def side(weights, flipped):
        return {
            "a": (weights * 2**12).to(torch.float8_e4m3fn),
            "b": (weights * 2**7 + 8).to(torch.uint8),
            "c": (START * 2**11).to(torch.int8) ^ flipped,
        }

    return side(START, 0), side(START + MOVE / 2, 5)
