"""What the four compressors have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from diloco_sparse.kernels import device
from diloco_sparse.kernels.cpu import Floats, Ints
from diloco_sparse.kernels.marks import Marks
from diloco_sparse.kernels.reference import Found, Pending
from diloco_sparse.wire.payload import MIN_EXPONENT, Block

TILE = 64
"""The side of the squares that `TopK` selects from. Chunks are cut between rows of them."""
MANTISSA_BITS = {"bf16": 7, "fp16": 10, "fp8": 3, "fp32": 23}


class Chunk(NamedTuple):
    """A run of one tensor's weights, small enough to stay in cache while it is worked on."""

    anchor: Tensor
    """The shared weights: flat FP32."""
    shape: torch.Size
    """The shape of the whole tensor."""
    precision: str
    """The format in which the forward pass reads the tensor."""
    seed: int
    """A hash of the tensor's name and the chunk's start."""
    marks: tuple[Marks, Marks] | None = None
    """How often this island halves the step in each of the chunk's rows, and in each column."""

    @property
    def keys(self) -> int:
        """The keys of its block lie below this."""
        return self.anchor.numel() + sum(map(len, self.marks or ()))


class Sample(NamedTuple):
    """Some of a tensor's shared weights, and how far the island moved them."""

    anchor: Floats
    movement: Floats


class Sent(NamedTuple):
    """The values that a block stands for."""

    positions: Tensor | None
    """Distinct, in any order. None means all of the chunk."""
    values: Tensor

    def map(self, move: Callable[[Tensor], Tensor]) -> "Sent":
        return Sent(None if self.positions is None else move(self.positions), move(self.values))


class Compressor(ABC):
    """Chooses what to send of `surplus = anchor - local + decay * residual`.

    On commit the residual becomes `surplus - sent`. The methods are pure, and internal: only the
    subclasses' fields are public.
    """

    relayed_from: ClassVar[float] = math.inf
    """From this many contributors on, their updates are summed on the way: see `Plan`."""

    @property
    def ceiling(self) -> int | None:
        """The most bytes that an island may send in a round."""
        return None

    @property
    def retention(self) -> float | None:
        """The residual's decay for each round, or None if nothing is ever held back."""
        return 1.0

    def takes_marks(self, shape: torch.Size) -> bool:
        """Whether a tensor's steps differ by row and column."""
        return False

    def precisions(self, tensors: Sequence[Sequence[str]]) -> list[str]:
        """The precision of each tensor, given all the names that it goes by."""
        return ["fp32"] * len(tensors)

    def exponent(self, chunk: Chunk, sample: Sample, held: int | None) -> int:
        """The exponent of the step for `chunk`'s tensor. The least stands for no rounding."""
        return MIN_EXPONENT

    @abstractmethod
    def select(
        self, chunk: Chunk, local: Tensor, residual: Tensor, exponent: int, slot: int, room: int
    ) -> Pending[Found | None]:
        """Find what to send, on the chunk's device; or None if the surplus is not finite."""

    @abstractmethod
    def block(self, chunk: Chunk, found: Found, exponent: int, slot: int) -> Block:
        """Put what `select` found in its form for the wire, on the host."""

    @abstractmethod
    def fits(self, chunk: Chunk, block: Block) -> bool:
        """Whether a peer's block is of the kind that `select` makes."""

    @abstractmethod
    def expand(self, chunk: Chunk, block: Block, slot: int) -> Sent:
        """What a block from the island in `slot` stands for."""

    def count(self, chunk: Chunk, block: Block) -> int:
        """For how many weights a block has a value."""
        return len(block.keys) or len(block.floats)


@dataclass(frozen=True)
class Gated(Compressor):
    """A compressor that knows the format in which the forward pass reads each tensor."""

    precision: str = "bf16"
    precision_by_name: Mapping[str, str] | Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        # Pairs, unlike a dict, keep the settings frozen and hashable.
        by_name = dict(self.precision_by_name)
        object.__setattr__(self, "precision_by_name", tuple(by_name.items()))
        for precision in (self.precision, *by_name.values()):
            if precision not in MANTISSA_BITS:
                raise ValueError(
                    f"precision must be one of {', '.join(MANTISSA_BITS)}, not {precision!r}"
                )

    def precisions(self, tensors: Sequence[Sequence[str]]) -> list[str]:
        chosen: dict[int, str] = {}
        for pattern, precision in dict(self.precision_by_name).items():
            matches = [
                index
                for index, names in enumerate(tensors)
                if any(fnmatchcase(name, pattern) for name in names)
            ]
            if not matches:
                raise ValueError(f"precision_by_name: {pattern!r} matches no trainable parameter")
            chosen = dict.fromkeys(matches, precision) | chosen
        return [chosen.get(index, self.precision) for index in range(len(tensors))]


def require_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (low <= float(value) <= high and math.isfinite(value))
    ):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")


def beside(chunk: Chunk, array: Ints | Floats) -> Tensor:
    """An array as a tensor on the chunk's device."""
    return device.upload(torch.from_numpy(array), chunk.anchor.device)
