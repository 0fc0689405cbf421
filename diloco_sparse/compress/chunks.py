"""How one rank's part of a fragment is cut into chunks, and laid out as flat state."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from diloco_sparse import rule, shards
from diloco_sparse.kernels.device import LINE, parallel_map
from diloco_sparse.kernels.golomb import MAX_SIZE
from diloco_sparse.kernels.table import GROUP, Deltas, Row, Table, Tensors, kernels_on
from diloco_sparse.wire.primitives import digest

T = TypeVar("T")

# Both are part of the wire format.
CHUNK = 2**20
"""The most weights in a chunk, unless `TILE` rows of its matrix are longer."""
TILE = rule.BLOCK
"""A matrix is cut into chunks at multiples of this many rows."""

_LONGEST_STRIDE, _FEWEST_RUNS = 4099, 256
_GPU_BATCHES, _LEAST_GPU_BATCH = 8, 2**24
"""A GPU takes a fragment in so many batches, for each of which it needs 4 bytes a weight."""


class Param:
    """One trainable parameter and its anchor: the FP32 copy that all islands share.

    If it is sharded, both are this rank's shard. `number` counts the fragment's whole tensors.
    """

    anchor: Tensor
    span: slice
    """Where it lies in its fragment's flat state."""

    def __init__(self, name: str, parameter: nn.Parameter, number: int, precision: str) -> None:
        self.name, self.parameter, self.number, self.precision = name, parameter, number, precision
        self.shape, self.corner = self.local.shape, shards.corner(parameter)
        self.whole_shape, self.size = parameter.shape, self.shape.numel()

    @property
    def origin(self) -> int:
        """Where the part begins in the whole tensor, flattened."""
        return sum(at * self.whole_shape[i + 1 :].numel() for i, at in enumerate(self.corner))

    def find(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """Which of these positions in the whole tensor this rank holds, and where in its part."""
        shape, corner = self.shape or (1,), self.corner or (0,)
        indices = np.stack(np.unravel_index(positions, self.whole_shape or (1,)), 1) - corner
        held = np.asarray(((indices >= 0) & (indices < shape)).all(1))
        return held, np.ravel_multi_index(tuple(indices[held].T), shape)

    def view(self, flat: Tensor) -> Tensor:
        """The parameter's part of some flat state."""
        return flat[self.span].view(self.shape)

    @property
    def local(self) -> Tensor:
        """The live weights, which the inner optimizer trains."""
        return shards.local(self.parameter)


class Chunk(NamedTuple):
    """A run of one parameter's weights. An update has a block for each, in their order."""

    param: Param
    number: int
    begin: int
    size: int

    @property
    def anchor(self) -> Tensor:
        """The chunk's shared weights, as flat FP32."""
        return self.param.anchor.view(-1)[self.begin :][: self.size]


class Layout:
    """One rank's parameters of a fragment, end to end, and the tables by which kernels see them."""

    def __init__(self, params: Sequence[Param], rank: int, zeros: Callable[[int], Tensor]) -> None:
        self.params, self.rank = [param for param in params if param.size], rank
        """The parameters of which the rank holds any weight. Tables count by this list."""
        self.names, self.length = [param.name for param in self.params], 0
        for param in params:  # Each starts on a cache line.
            param.span = slice(self.length, self.length + param.size)
            self.length += param.size + -param.size % LINE
        self.anchor = zeros(self.length)
        for param in params:
            param.anchor = param.view(self.anchor)
        self.device, rows = self.anchor.device, list[Row]()
        for index, param in enumerate(self.params):
            _cut(param, index, rows)
        self.table, self.kernels = Table(rows), kernels_on(self.device)
        self.chunks = [Chunk(self.params[r.tensor], r.number, r.begin, r.size) for r in rows]
        self.samples = Table([_sample_of(param, index) for index, param in enumerate(self.params)])
        """For each parameter, evenly spread runs of it. They are enough for estimates."""
        on_gpu = max(self.length // _GPU_BATCHES, _LEAST_GPU_BATCH)
        length = CHUNK if self.anchor.is_cpu else on_gpu
        self.batches = [Table([*run]) for _, run in groupby(rows, lambda row: row.offset // length)]
        """The chunks that begin in each stretch of that length. The host's stay in its cache."""

    def sweep(self, work: Callable[[Table], T], *, in_place: bool = False) -> list[T]:
        """Map over the batches: on all cores, or for a GPU on this thread, which has the stream.

        A GPU takes all chunks at once if the work is `in_place`, and so needs no room.
        """
        if self.anchor.is_cpu:
            return parallel_map(work, self.batches)
        return list(map(work, [self.table] if in_place and self.chunks else self.batches))

    def stage(self, deltas: Deltas) -> Deltas:
        return cast(Deltas, self.kernels.stage(self.table, deltas, self.device))

    def live(self) -> Tensors:
        """The model's weights, where they lie."""
        held = (param.parameter for param in self.params)
        tensors = [each if type(each) is nn.Parameter else shards.local(each) for each in held]
        for param, tensor in zip(self.params, tensors, strict=True):
            if tensor.shape != param.shape:  # A kernel would write past its end.
                raise ValueError(f"parameter {param.name!r} was resized during a round")
        return Tensors(tensors, [tensor.dtype for tensor in tensors])

    def reaches(self, weights: Tensors) -> bool:
        """Whether one kernel can work on these weights and on the state."""
        return weights.is_plain and weights.device == self.device


def seed_of(text: str) -> int:
    return int.from_bytes(digest(text.encode())[:4])


def _cut(param: Param, index: int, rows: list[Row]) -> None:
    """Append a parameter's chunks. As a matrix, a vector is one row, and a narrow one is turned."""
    origin, shape, name_seed = param.origin, param.shape, seed_of(param.name)
    band = TILE * shape[-1] if len(shape) > 1 else 1
    length = max(CHUNK // band, 1) * band if band <= MAX_SIZE else CHUNK
    for begin in range(0, param.size, length):
        size, (group, lead) = min(length, param.size - begin), divmod(origin + begin, GROUP)
        width = next(n for n in (rule.columns(shape), *shape[-1:], size) if size % n == 0)
        height, row = size // width, rows[-1].row + rows[-1].height if rows else 0
        turned = width < min(rule.BLOCK, height)
        matrix = (width, height, 1, width) if turned else (height, width, width, 1)
        place = len(rows), index, begin, param.span.start + begin, size
        rows.append(Row(*place, lead, name_seed + group, row, *matrix))


def _sample_of(param: Param, index: int) -> Row:
    """Runs of one cache line, or all of a small tensor. An odd stride visits every column."""
    whole = Row(index, index, 0, param.span.start, param.size, width=param.size)
    if (stride := min(param.size // _FEWEST_RUNS | 1, _LONGEST_STRIDE)) <= LINE + 1:
        return whole
    return whole._replace(height=(param.size - LINE) // stride + 1, width=LINE, down=stride)
