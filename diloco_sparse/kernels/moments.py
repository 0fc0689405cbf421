"""Samples a tensor on the host, and sums over the sample. Each call stands for many of numpy's."""

import numpy as np
from numpy import float32, float64
from numpy.typing import NDArray

from diloco_sparse.kernels.arrays import Floats
from diloco_sparse.kernels.jit import kernel


@kernel
def gather(anchor: Floats, local: Floats, run: int, stride: int) -> tuple[Floats, Floats]:
    """The anchor and `anchor - local`, in runs of this length that start `stride` apart."""
    count = (len(anchor) - run) // stride + 1
    anchors, movements = np.empty(count * run, float32), np.empty(count * run, float32)
    for nth in range(count):
        for k in range(run):
            source, target = np.uint64(nth * stride + k), np.uint64(nth * run + k)
            anchors[target], movements[target] = anchor[source], anchor[source] - local[source]
    return anchors, movements


@kernel
def products(anchor: Floats, movement: Floats) -> tuple[float, float, float]:
    """The anchor's dot product with itself, the movement's with itself, and that of the two."""
    anchors = movements = mixed = 0.0
    for i in range(len(anchor)):
        anchors += float64(anchor[i]) ** 2
        movements += float64(movement[i]) ** 2
        mixed += float64(anchor[i]) * float64(movement[i])
    return anchors, movements, mixed


@kernel
def fold(values: Floats, sums: NDArray[float64]) -> None:
    """Cut `values` into rows as long as `sums`, and add the whole ones to it."""
    for start in range(0, len(values) - len(sums) + 1, len(sums)):
        for k in range(len(sums)):
            sums[k] += values[np.uint64(start + k)]
