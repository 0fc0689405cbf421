"""Samples of the weights and of their movement.

Step sizes and outlier checks need only estimates. A sample saves a pass over memory, and gives the
same result on every device.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from diloco_sparse.compress.chunks import Param
from diloco_sparse.kernels import device
from diloco_sparse.kernels.arrays import Floats

_LINE = 16
"""The number of FP32 values in a cache line."""
_LONGEST_STRIDE, _FEWEST_RUNS = 4099, 256


class Sample(NamedTuple):
    """A tensor's anchor and its movement, `anchor - local`, at evenly spread positions."""

    anchor: Floats
    movement: Floats


def sample(
    params: Sequence[Param], weights: Mapping[str, Tensor] | None = None
) -> dict[Param, Sample]:
    """Sample each parameter, or all of a small one. By default `weights` are the live weights."""
    weights = weights or {param.name: param.local for param in params}
    runs = device.fetch(
        [runs_of(t) for param in params for t in (param.anchor, weights[param.name])]
    )
    samples = {}
    for param, anchor, local in zip(params, runs[::2], runs[1::2], strict=True):
        start = anchor.to(param.parameter.dtype).float()
        samples[param] = Sample(anchor.numpy(), (start - local.float()).numpy())
    return samples


def runs_of(tensor: Tensor) -> Tensor:
    """Runs of one cache line, an odd stride apart so that they visit every column."""
    flat = tensor.detach().reshape(-1)
    stride = min(flat.numel() // _FEWEST_RUNS | 1, _LONGEST_STRIDE)
    return flat if stride <= _LINE + 1 else flat.unfold(0, _LINE, stride).flatten()
