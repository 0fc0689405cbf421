"""A trainable parameter with its anchor: the chunks that it is cut into, and samples of it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from diloco_sparse import rule, shards
from diloco_sparse.kernels import cpu, device, reference
from diloco_sparse.kernels.device import Floats, parallel_map
from diloco_sparse.kernels.golomb import MAX_SIZE
from diloco_sparse.kernels.reference import GROUP
from diloco_sparse.wire.primitives import digest

T = TypeVar("T")
Tensors = Mapping[str, Tensor]

# Both are part of the wire format.
CHUNK = 2**20
"""The most weights in a chunk, unless `TILE` rows of its matrix are longer."""
TILE = rule.BLOCK
"""A matrix is cut into chunks at multiples of this many rows."""

_LINE = 16
"""The number of FP32 values in a cache line."""
_LONGEST_STRIDE, _FEWEST_RUNS = 4099, 256


@dataclass(frozen=True, eq=False)
class Chunk:
    """A run of one tensor's weights, small enough to stay in cache while it is worked on."""

    name: str
    """The name of the tensor."""
    shape: torch.Size
    """The shape of this rank's part of the tensor."""
    precision: str
    """The format in which the forward pass reads the tensor."""
    index: int
    """The chunk's number within its fragment."""
    span: slice
    """Where the chunk lies in that part, flattened."""
    start: int
    """Where it begins in the whole tensor, flattened."""
    size: int
    """The number of its weights."""
    seed: int
    """A hash of the tensor's name."""
    label: str
    """What seeded the chunk's dither in format version 1."""
    rows: slice
    """Where the rows of `as_rows` lie among all of the fragment's."""
    anchor: Tensor
    """The chunk's shared weights, as flat FP32."""

    def __eq__(self, other: object) -> bool:
        """A chunk equals its copy on another device."""
        return isinstance(other, Chunk) and (self.name, self.index) == (other.name, other.index)

    def __hash__(self) -> int:
        return self.seed + self.index

    @property
    def lead(self) -> int:
        """How many weights of its first group of the dither come before the chunk."""
        return self.start % GROUP

    @property
    def groups(self) -> int:
        """How many groups of the dither the chunk touches."""
        return -(-(self.lead + self.size) // GROUP)

    def as_rows(self, flat: Tensor) -> Tensor:
        """The chunk's values as a matrix. A vector is one row, and a narrow matrix is turned."""
        width, turned = _rows_of(self.shape, self.size)
        return flat.view(-1, width).T if turned else flat.view(-1, width)

    def from_rows(self, matrix: Tensor) -> Tensor:
        """Undo `as_rows`."""
        return (matrix.T if _rows_of(self.shape, self.size)[1] else matrix).flatten()

    def near(self, tensor: Tensor) -> Self:
        """This chunk, or a passing copy of it on the GPU that `tensor` is on."""
        if not device.has_gpu_kernels(tensor):
            return self
        return replace(self, anchor=device.upload(self.anchor, tensor.device))

    def read(self, tensor: Tensor) -> Tensor:
        """The chunk's part of the local weights, as flat FP32. It is a view where possible."""
        if is_plain(tensor) and self.anchor.is_cpu:
            return self._view(tensor)
        if tensor.is_contiguous():
            flat = self._view(tensor)
        else:
            flat = tensor.take(self._positions(tensor))
        local = device.upload(flat, self.anchor.device).float()
        if tensor.element_size() >= 4:
            return local
        # A 16-bit parameter set out from the rounded anchor, and that rounding is not movement.
        return self.anchor - (self.anchor.to(tensor.dtype).float() - local)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Store values in the chunk's part of a tensor, unless they are a view of it."""
        if not tensor.is_contiguous():
            tensor[torch.unravel_index(self._positions(tensor), tensor.shape)] = values.to(tensor)
        elif tensor.data_ptr() + self.span.start * tensor.element_size() != values.data_ptr():
            self._view(tensor).copy_(values)

    def _view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((self.size,), (1,), tensor.storage_offset() + self.span.start)

    def _positions(self, tensor: Tensor) -> Tensor:
        return torch.arange(self.span.start, self.span.stop, device=tensor.device)


class Param:
    """One trainable parameter and its anchor: the FP32 copy that all islands share.

    If it is sharded, both are this rank's shard. `number` counts the fragment's whole tensors.
    """

    def __init__(self, name: str, parameter: nn.Parameter, anchor: Tensor, number: int = 0) -> None:
        self.name, self.parameter, self.anchor, self.number = name, parameter, anchor, number
        self.corner, self.chunks = shards.corner(parameter), list[Chunk]()

    def cut(self, precision: str, rank: int, previous: Chunk | None) -> None:
        """Make the chunks, which follow the last that the fragment has so far."""
        name, parameter, anchor, origin = self.name, self.parameter, self.anchor, 0
        for offset, length in zip(self.corner, parameter.shape, strict=True):
            origin = origin * length + offset
        label = f"{name}@{rank}" if shards.is_sharded(parameter) else name
        for span in _spans(anchor.shape):
            size, row = span.stop - span.start, previous.rows.stop if previous else 0
            width, turned = _rows_of(anchor.shape, size)
            previous = Chunk(
                name=name,
                shape=anchor.shape,
                precision=precision,
                index=previous.index + 1 if previous else 0,
                span=span,
                start=origin + span.start,
                size=size,
                seed=seed_of(name),
                label=f"{label}:{span.start}",
                rows=slice(row, row + (width if turned else size // width)),
                anchor=anchor.view(-1)[span],
            )
            self.chunks.append(previous)

    def find(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Which of these positions in the whole tensor this rank holds, and where in its part."""
        shape, corner = self.anchor.shape or (1,), self.corner or (0,)
        indices = np.stack(np.unravel_index(positions, self.parameter.shape or (1,)), 1) - corner
        held = np.asarray(((indices >= 0) & (indices < shape)).all(1))
        return held, np.ravel_multi_index(tuple(indices[held].T), shape)

    @property
    def local(self) -> Tensor:
        """The live weights, which the inner optimizer trains."""
        return shards.local(self.parameter)


class Sample(NamedTuple):
    """A tensor's anchor and its movement, `anchor - local`, at evenly spread positions.

    Step sizes and outlier checks need only estimates. A sample saves a pass over memory, and gives
    the same result on every device.
    """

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


def sample(params: Sequence[Param], weights: Tensors, residuals: Tensors) -> dict[Param, Sample]:
    """Sample each parameter, or all of a small one. Without `weights`, the live ones are taken."""
    weights, samples = weights or {param.name: param.local for param in params}, {}
    for param in params:
        if is_plain(local := weights[param.name]) and param.anchor.is_cpu:
            samples[param] = _in_place(param.anchor.numpy().ravel(), local.numpy().ravel())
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


def seed_of(text: str) -> int:
    return int.from_bytes(digest(text.encode())[:4])


def kernels_for(tensor: Tensor) -> ModuleType:
    """The fastest of `gpu`, `cpu` and `reference` that can work on this tensor."""
    if device.has_gpu_kernels(tensor):
        from diloco_sparse.kernels import gpu

        return gpu
    return cpu if tensor.is_cpu else reference


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is contiguous FP32 on the host, so that numba can work on it in place."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


def sweep(
    work: Callable[[Chunk], T], chunks: Sequence[Chunk], tensors: Iterable[Tensor] = ()
) -> list[T]:
    """Map `work` over chunks, then wait once for the GPUs that they or `tensors` are on."""
    devices = {chunk.anchor.device for chunk in chunks} | {tensor.device for tensor in tensors}
    try:
        # Other threads would not use this one's CUDA stream.
        return parallel_map(work, chunks, threaded=all(each.type == "cpu" for each in devices))
    finally:
        device.wait(devices)


def _rows_of(shape: torch.Size, size: int) -> tuple[int, bool]:
    """The length of a chunk's rows in memory, and whether they are so short that it is turned."""
    width = next(n for n in (rule.columns(shape), *shape[-1:], size) if size % n == 0)
    return width, width < min(rule.BLOCK, size // width)


def _spans(shape: torch.Size) -> list[slice]:
    size = shape.numel()
    band = TILE * shape[-1] if len(shape) > 1 and size else 1
    length = max(CHUNK // band, 1) * band if band <= MAX_SIZE else CHUNK
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def _stride(size: int) -> int:
    """The distance between runs of one cache line, or 0 if the whole tensor is taken.

    It is odd, so that the runs visit every column.
    """
    stride = min(size // _FEWEST_RUNS | 1, _LONGEST_STRIDE)
    return stride if stride > _LINE + 1 else 0


def _in_place(anchor: Floats, local: Floats) -> Sample:
    stride = _stride(len(anchor))
    return Sample.of(*cpu.gather(anchor, local, _LINE if stride else len(anchor), stride or 1))
