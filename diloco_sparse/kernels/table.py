"""What kernels are given: tables of chunks and of tensors, and arrays that run through all chunks.

An island's state is flat, but a model's tensors lie anywhere. Kernels reach those by address.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse.kernels import device

GROUP = 256
"""How many consecutive weights share a random phase. Their dithers spread evenly over [0, 1)."""
STRIDE = 157
"""The gap between neighbours' dithers, in 256ths. It is odd, and near the golden ratio."""
INVERSE_STRIDE = pow(STRIDE, -1, GROUP)
MAX_LEVEL = 2**15 - 1
"""The most steps that one weight sends in one round. The rest waits in the residual."""
MAX_VALUE = 2.0**60
"""A surplus past this counts as non-finite, so that no sum of accepted updates can overflow."""
MIXERS = 0x2C1B3C6D, 0x297A2D39
"""The odd multipliers of the checksum."""
PRODUCTS, FOLDS = 5, 32
"""How many sums of each kind `sample` gives."""
PLAIN = Tensor, torch.nn.Parameter
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""How many of FP32's mantissa bits a dtype lacks."""


class Row(NamedTuple):
    """One chunk. As a matrix, it has the element (r, c) at `r * down + c * across`."""

    number: int
    """Its index in arrays that have an item for each chunk."""
    tensor: int
    begin: int
    """Where it begins in its tensor, flattened."""
    offset: int
    """Where it begins in the flat state. A kernel is given only the table's `span` of that."""
    size: int
    lead: int = 0
    """How many weights of its first group of the dither come before it."""
    seed: int = 0
    """What is hashed for the phase of that group. Later groups count on from it."""
    row: int = 0
    """The index of its matrix's first row among all of the fragment's."""
    height: int = 1
    width: int = 1
    down: int = 1
    across: int = 1
    first: int = 0
    """The position at which `checksum` begins to count."""


class Table:
    """Chunks that follow one another in the flat state."""

    def __init__(self, rows: Sequence[Row]) -> None:
        start, stop = (rows[0].offset, rows[-1].offset + rows[-1].size) if rows else (0, 0)
        self.span, self.size = slice(start, stop), stop - start
        self.rows = [row._replace(offset=row.offset - start) for row in rows]
        array = np.array(self.rows, np.int64).reshape(-1, len(Row._fields))
        self.records: Any = array.view([(name, np.int64) for name in Row._fields]).ravel()
        self.on = cache(torch.from_numpy(array).to)
        """The table on a device. The copy waits, as any stream may read it from then on."""


class Tensors:
    """A tensor, or None, for each of a fragment's parameters. `dtypes` are the parameters' own."""

    def __init__(self, tensors: Sequence[Any], dtypes: Sequence[torch.dtype] = ()) -> None:
        self.tensors, self.dtypes = tensors, dtypes or [torch.float32] * len(tensors)
        given = [tensor for tensor in tensors if tensor is not None]
        places, stored = {t.device for t in given}, {t.dtype for t in given}
        self.device: torch.device = places.pop() if given else torch.device("cpu")
        readable = {torch.float32, torch.bfloat16 if self.device.type == "cuda" else None}
        is_plain = all(type(t) in PLAIN and t.is_contiguous() and t.data_ptr() for t in given)
        self.is_plain = is_plain and stored <= readable and not places
        """Whether a compiled kernel on their device could work on them where they lie."""
        self._addresses: Tensor | None = None

    @property
    def kernels(self) -> Any:
        return kernels_on(self.device if self.is_plain else None)

    def addresses(self) -> Tensor:
        """For each: its address or 0, whether it is BF16, and the bits that its parameter drops."""
        if self._addresses is None:
            addresses = [0 if t is None else t.data_ptr() for t in self.tensors]
            halves = [t is not None and t.dtype is torch.bfloat16 for t in self.tensors]
            dropped = [DROPPED_BITS.get(dtype, 0) for dtype in self.dtypes]
            rows = np.array([addresses, halves, dropped], np.int64).T.copy()
            self._addresses = device.put(rows, self.device)
        return self._addresses


class Ragged(NamedTuple):
    """An array for each chunk, end to end."""

    flat: NDArray[Any]
    offsets: NDArray[np.int64]
    """Where each begins, and where the last ends."""

    @classmethod
    def sized(cls, flat: NDArray[Any], sizes: Any) -> "Ragged":
        return cls(flat, np.cumsum(np.append(0, sizes), dtype=np.int64))

    @classmethod
    def of(cls, arrays: Sequence[NDArray[Any]], dtype: type) -> "Ragged":
        return cls.sized(np.concatenate([np.empty(0, dtype), *arrays]), list(map(len, arrays)))

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)


@dataclass(eq=False)
class Deltas:
    """What an island sent: for each chunk, `values` times its scale, at distinct `positions`.

    Without positions, a chunk has a value for every weight, or none. Those outside it are ignored.
    """

    positions: Ragged
    values: Ragged
    scales: device.Floats
    shift: int = -1
    """If this is a shift of the dither, `positions` holds the keys that `quantize` gave for it."""
    staged: Any = field(default=None, init=False)
    """What the kernel `stage` has made of them."""

    @classmethod
    def of(cls, parts: Iterable[tuple[device.Ints, device.Floats]]) -> Self:
        """Make them of each chunk's positions and values."""
        pairs = list(parts)
        positions = Ragged.of([positions for positions, _ in pairs], np.int32)
        values = Ragged.of([values for _, values in pairs], np.float32)
        return cls(positions, values, np.ones(len(pairs), np.float32))


Terms = Sequence[tuple[Deltas, float]]
"""A weighted sum, which is taken in this order."""


class Shaping(NamedTuple):
    """The local weights, and how their movement becomes an update, as `rule.py` has it."""

    weights: Tensors
    stretches: Tensor
    """For each tensor, its stretch and the share of it that weight decay took, or else zeros."""
    row_weights: Tensor
    scale: float
    """A last factor on the update."""
    keep: float
    """The factor on the residual."""


class Sgd(NamedTuple):
    """One step of SGD on the gradient `sum / divisor`."""

    settings: Tensor
    """For each tensor, its learning rate, its momentum, and 1 for Nesterov's."""
    momenta: Tensors
    divisor: float


def kernels_on(where: torch.device | None) -> Any:
    """The fastest of `gpu`, `cpu` and `reference` that works on a device."""
    name = "cpu" if where and where.type == "cpu" else "reference"
    return import_module(f"{__package__}.{'gpu' if where and device.has_triton(where) else name}")
