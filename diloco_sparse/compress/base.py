"""The interface of a compression rule. docs/internals.md shows how to add one."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from fnmatch import translate
from typing import Any, ClassVar, NamedTuple

import numpy as np

from diloco_sparse.compress.chunks import Layout
from diloco_sparse.compress.surplus import Surplus
from diloco_sparse.kernels.table import Deltas
from diloco_sparse.wire.payload import Blocks

MANTISSA_BITS = {"bf16": 7, "fp16": 10, "fp8": 3, "fp32": 23}

State = Mapping[str, Any]
"""What a compressor remembers, as plain values by the tensor's name. Checkpoints hold it."""
Encoded = tuple[Blocks, State]


class Assignment(NamedTuple):
    """The part of a round's plan that one island's update depends on."""

    slot: int
    """The island's lasting number in the run."""
    owned: frozenset[int] = frozenset()
    """The indices of the chunks whose sum the island passes on, in a relayed round."""
    coarser: float = 1.0
    """The factor on the step size of those chunks."""
    max_bytes: int | None = None
    """The limit on the size of the coded update."""


class Reader(ABC):
    """Gives blocks their meaning. All islands must get the same bits from it."""

    @abstractmethod
    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        """Whether a peer's blocks have the form that `decode` relies on. Any may be empty."""

    @abstractmethod
    def decode(self, blocks: Blocks, layout: Layout, slot: int) -> Deltas:
        """The values in the blocks from the island in `slot`."""

    def average(self, updates: Sequence[tuple[Blocks, float]], layout: Layout) -> Deltas | None:
        """What a round makes of its weighted updates, or None for the mean of their values."""
        return None

    def key_limits(self, layout: Layout) -> list[int]:
        """The keys of each chunk's block lie below these."""
        return [chunk.size for chunk in layout.chunks]

    def count(self, blocks: Blocks) -> int:
        """For how many weights the blocks have a value."""
        keyless = np.repeat(blocks.keys.sizes == 0, blocks.floats.sizes)
        return len(blocks.keys.flat) + int(np.count_nonzero(blocks.floats.flat[keyless]))


@dataclass(frozen=True)
class Compressor(Reader):
    """A rule for what an island sends of its surplus. Error feedback keeps the rest.

    A subclass is a frozen dataclass, and islands refuse each other if its name or fields differ.
    Only those fields are public: the methods may change between releases.
    """

    relayed_from: ClassVar[float] = math.inf
    """From this many contributors on, updates are summed on the way and not sent to everyone."""

    @abstractmethod
    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        """Choose what to send, and return the next state. That is kept only if a round takes it."""

    def relay(self, surplus: Surplus, assignment: Assignment, state: State) -> Blocks:
        """Encode the owned chunks again, with the others' entries and the state that came next."""
        return self.encode(surplus, assignment, state)[0]

    def read_state(self, stored: State) -> State:
        """Check a checkpoint's state, which may be of an older format or another compressor."""
        return stored

    def coarseness(self, state: State) -> float:
        """How many times coarser than by default the user's settings have made the rounding."""
        return 1.0

    @property
    def error_decay(self) -> float | None:
        """The factor on the residual in each round, or None if nothing is ever held back."""
        return 1.0

    @property
    def byte_limit(self) -> int | None:
        """The most bytes that an island may send in a round."""
        return None

    @property
    def version_1(self) -> Reader:
        """The reader for this compressor's stored updates of format version 1."""
        return self

    def settings(self) -> dict[str, Any]:
        """The fields that islands compare."""
        return asdict(self)

    def labels(self) -> dict[str, str]:
        """Its name and those fields, as text by label."""
        fields = {f"compressor's {field}": repr(value) for field, value in self.settings().items()}
        return {"compressor": type(self).__name__.lower()} | fields

    def precisions(self, tensors: Sequence[Sequence[str]]) -> list[str]:
        """The precision of each tensor, given all the names that it goes by."""
        return ["fp32"] * len(tensors)


@dataclass(frozen=True)
class PrecisionAware(Compressor):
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
            is_match = re.compile(translate(pattern)).match
            matches = [i for i, names in enumerate(tensors) if any(map(is_match, names))]
            if not matches:
                raise ValueError(f"precision_by_name: {pattern!r} matches no trainable parameter")
            chosen = dict.fromkeys(matches, precision) | chosen
        return [chosen.get(index, self.precision) for index in range(len(tensors))]
