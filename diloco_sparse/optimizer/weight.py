"""One trainable parameter with its FP32 anchor and residual, cut into chunks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from diloco_sparse import kernels, shards
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.rule import TILE, Chunk, Sample
from diloco_sparse.kernels import device
from diloco_sparse.kernels.golomb import MAX_SIZE
from diloco_sparse.kernels.reference import Pending
from diloco_sparse.optimizer.storage import Storage
from diloco_sparse.wire.buffers import digest

T = TypeVar("T")

CHUNK = 2**20
"""Weights in a chunk, at most, unless one row of tiles is longer. Part of the wire format."""
_LINE = 16
"""The FP32 values in a cache line."""
_LONGEST_STRIDE, _FEWEST_RUNS = 4099, 256


class Weight:
    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        precision: str,
        storage: Storage,
        compressor: Compressor,
        rank: int,
        indices: Iterator[int],
    ) -> None:
        """`indices` numbers the pieces within their fragment."""
        self.name, self.parameter, self.precision = name, parameter, precision
        shape = self.local.shape
        self._label = f"{name}@{rank}" if shards.is_sharded(parameter) else name
        self._storage = storage
        self.anchor = storage.zeros(shape)
        self.residual = storage.zeros(shape) if compressor.retention is not None else None
        self.exponent: int | None = None
        """The step that `Visible` holds for this tensor."""
        self.budgeted: dict[int, int] = {}
        """The larger ones that a budget holds, by the index of the piece."""
        size = shape.numel()
        self.marks: Tensor | None = None
        """How often the step is halved in each row, and then in each column."""
        if compressor.takes_marks(shape):
            self.marks = torch.zeros(size // shape[-1] + shape[-1], dtype=torch.uint8, device="cpu")
        band = TILE * shape[-1] if len(shape) > 1 and size else 1
        length = max(CHUNK // band, 1) * band if band <= MAX_SIZE else CHUNK
        self.pieces = [
            self._piece(next(indices), slice(i, min(i + length, size)))
            for i in range(0, size, length)
        ]

    @property
    def local(self) -> Tensor:
        """The live weights that this rank holds."""
        return shards.local(self.parameter)

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A copy beside the anchor. It is whole after the next `device.wait`."""
        return self._storage.snapshot(tensor)

    def _piece(self, index: int, span: slice) -> "Piece":
        seed = int.from_bytes(digest(f"{self._label}:{span.start}".encode())[:4])
        chunk = Chunk(self.anchor.view(-1)[span], self.anchor.shape, self.precision, seed)
        if self.marks is not None:
            marks, width = self.marks.numpy(), self.anchor.shape[-1]
            rows = marks[span.start // width : span.stop // width]
            chunk = chunk._replace(marks=(rows, marks[-width:]))
        residual = None if self.residual is None else self.residual.view(-1)[span]
        return Piece(self, index, span, chunk, residual, span.stop - span.start)


class Measure(NamedTuple):
    checksum: Pending[int]
    """Of a piece's anchor."""
    energy: Pending[float]
    """Its residual's sum of squares."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A chunk, and the way between it and a tensor of any dtype, layout and device."""

    weight: Weight
    index: int
    span: slice
    chunk: Chunk
    residual: Tensor | None
    size: int

    def near(self, tensor: Tensor) -> "Piece":
        """The piece on the GPU that `tensor` is on: a passing copy, if the state lies elsewhere."""
        if not device.has_kernels(tensor):
            return self
        chunk = self.chunk._replace(anchor=device.upload(self.chunk.anchor, tensor.device))
        residual = None if self.residual is None else device.upload(self.residual, tensor.device)
        return replace(self, chunk=chunk, residual=residual)

    def keep(self, worked_on: "Piece") -> None:
        """Take over the state of a piece that `near` returned."""
        device.write_back(self.chunk.anchor, worked_on.chunk.anchor)
        device.write_back(self.residual, worked_on.residual)

    def measure(self, checksum: Pending[int] | None = None) -> Measure:
        backend = kernels.on(self.chunk.anchor)
        energy = (lambda: 0.0) if self.residual is None else backend.energy(self.residual)
        return Measure(checksum or backend.checksum(self.chunk.anchor), energy)

    def read(self, source: Tensor) -> Tensor:
        """The local weights as flat FP32 beside the anchor: a view where that is possible."""
        anchor = self.chunk.anchor
        flat = (
            source.view(-1)[self.span] if source.is_contiguous() else source.take(self._at(source))
        )
        local = device.upload(flat, anchor.device).float()
        if source.element_size() >= 4:
            return local
        # A narrow parameter set out from the rounded anchor. That rounding is not movement.
        return anchor - (anchor.to(source.dtype).float() - local)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Store values in the chunk's part of `target`, unless they are a view of it."""
        if not target.is_contiguous():
            target[torch.unravel_index(self._at(target), target.shape)] = values.to(target)
        elif (flat := target.view(-1)[self.span]).data_ptr() != values.data_ptr():
            flat.copy_(values)

    def _at(self, tensor: Tensor) -> Tensor:
        return torch.arange(self.span.start, self.span.stop, device=tensor.device)


def sweep(
    work: Callable[[Piece], T], pieces: Sequence[Piece], sources: Mapping[Weight, Tensor]
) -> list[T]:
    """Work on each piece and its source, and then wait for the GPU, once."""
    devices = {p.chunk.anchor.device for p in pieces} | {s.device for s in sources.values()}
    try:
        # Other threads would not use this one's CUDA stream.
        return kernels.parallel_map(work, pieces, wide=all(d.type == "cpu" for d in devices))
    finally:
        device.wait(devices)


def samples(sources: Mapping[Weight, Tensor]) -> dict[Weight, Sample]:
    """Each weight at evenly spread places; all of a small tensor.

    A step is a power of two, held within a factor of two, so an estimate will do. It saves a pass
    over memory, and is computed alike on every device.
    """
    runs = device.fetch([_runs(t) for w, local in sources.items() for t in (w.anchor, local)])
    return {
        w: Sample(anchor.numpy(), (anchor.to(w.parameter.dtype).float() - local.float()).numpy())
        for w, anchor, local in zip(sources, runs[::2], runs[1::2], strict=True)
    }


def _runs(tensor: Tensor) -> Tensor:
    """Runs of one cache line, an odd stride apart so that they visit every column."""
    flat = tensor.detach().reshape(-1)
    stride = min(flat.numel() // _FEWEST_RUNS | 1, _LONGEST_STRIDE)
    return flat if stride <= _LINE + 1 else flat.unfold(0, _LINE, stride).flatten()
