"""Samples of the weights and of their movement.

Step sizes and outlier checks need only estimates. A sample saves a pass over memory, and gives the
same result on every device.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from torch import Tensor

from diloco_sparse.compress.chunks import Param, is_plain
from diloco_sparse.kernels import cpu, device
from diloco_sparse.kernels.device import Floats

_LINE = 16
"""The number of FP32 values in a cache line."""
_LONGEST_STRIDE, _FEWEST_RUNS = 4099, 256


class Sample(NamedTuple):
    """A tensor's anchor and its movement, `anchor - local`, at evenly spread positions."""

    anchor: Floats
    movement: Floats
    anchor_rms: float
    movement_rms: float
    mean_product: float
    """The mean of the anchor times the movement."""
    residual: Floats | None = None

    @classmethod
    def of(cls, anchor: Floats, movement: Floats) -> Self:
        anchors, movements, mixed = cpu.products(anchor, movement)
        size = max(len(anchor), 1)
        rms = math.sqrt(anchors / size), math.sqrt(movements / size)
        return cls(anchor, movement, *rms, mixed / size)

    @property
    def undoing(self) -> float:
        """The cosine between the movement and the residual."""
        if self.residual is None:
            return 0.0
        residuals, movements, mixed = cpu.products(self.residual, self.movement)
        return float(mixed / (math.sqrt(residuals * movements) or 1))


def sample(
    params: Sequence[Param],
    weights: Mapping[str, Tensor] | None = None,
    residuals: Mapping[str, Tensor] | None = None,
) -> dict[Param, Sample]:
    """Sample each parameter, or all of a small one. By default `weights` are the live weights."""
    weights = weights or {param.name: param.local for param in params}
    samples = {
        param: _in_place(param.anchor.numpy().ravel(), local.numpy().ravel())
        for param in params
        if is_plain(local := weights[param.name]) and param.anchor.is_cpu
    }
    others = [param for param in params if param not in samples]
    tensors = [tensor for param in others for tensor in (param.anchor, weights[param.name])]
    tensors += [residuals[param.name] for param in params if residuals]
    runs = iter(device.fetch(list(map(runs_of, tensors))))
    for param, anchor, local in zip(others, runs, runs, strict=False):
        start = anchor.to(param.parameter.dtype).float()
        samples[param] = Sample.of(anchor.numpy(), (start - local.float()).numpy())
    for param, residual in zip(params, runs, strict=False):
        samples[param] = samples[param]._replace(residual=residual.numpy())
    return {param: samples[param] for param in params}


def runs_of(tensor: Tensor) -> Tensor:
    """The sample of one tensor, on its own device."""
    flat = tensor.detach().reshape(-1)
    stride = _stride(len(flat))
    return flat.unfold(0, _LINE, stride).flatten() if stride else flat


def _stride(size: int) -> int:
    """The distance between runs of one cache line, or 0 if the whole tensor is taken.

    It is odd, so that the runs visit every column.
    """
    stride = min(size // _FEWEST_RUNS | 1, _LONGEST_STRIDE)
    return stride if stride > _LINE + 1 else 0


def _in_place(anchor: Floats, local: Floats) -> Sample:
    if stride := _stride(len(anchor)):
        return Sample.of(*cpu.gather(anchor, local, _LINE, stride))
    return Sample.of(*cpu.gather(anchor, local, len(anchor), 1))
