"""The interface of a compression rule. docs/internals.md shows how to add one.

A `Compressor` holds the settings that all islands share, and decodes their blocks. Its `Encoder`
makes one rank's blocks, and owns whatever private state that takes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.surplus import Surplus, Terms
from diloco_sparse.kernels.reference import Pending, Selection, selection_to_host
from diloco_sparse.wire.payload import Block


class InnerLoop(NamedTuple):
    """How an island trains between rounds."""

    sync_every: int
    muon: frozenset[nn.Parameter] = frozenset()
    """The parameters that Muon trains."""
    alpha: float = 0.0
    """The share of the local weights that is kept after a round."""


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


def select_all(chunk: Chunk, terms: Terms) -> Pending[Selection | None]:
    """Select the whole surplus: `values` has every weight's, and `positions` is empty."""
    surplus = terms.surplus()
    return selection_to_host(surplus, surplus[:0], surplus)


class Request(NamedTuple):
    """What an encoder is asked to compress."""

    surplus: Surplus
    chunks: Sequence[Chunk]
    assignment: Assignment
    gains: Mapping[str, float]
    """By how much the outer optimizer multiplies an update of each tensor, over all rounds."""
    size_of: Callable[[Mapping[Chunk, Block]], int]
    """Gives the size in bytes of an update with these blocks."""

    def compress(
        self,
        to_block: Callable[[Chunk, Selection], Block],
        select: Callable[[Chunk, Terms], Pending[Selection | None]] = select_all,
    ) -> dict[Chunk, Block]:
        """A block for each chunk: see `StatelessCompressor` for the two functions."""
        return self.surplus.compress(self.chunks, select, to_block)


class Encoding(NamedTuple):
    """An encoder's answer to a `Request`."""

    blocks: Mapping[Chunk, Block]
    choices: Any = None
    """What the encoder wants to remember, should the update be accepted."""


class Encoder(ABC):
    """Compresses one rank's surplus. An encoder without state needs only `encode`."""

    @property
    def coarseness(self) -> float:
        """How many times coarser than by default the user's settings have made the rounding."""
        return 1.0

    @abstractmethod
    def encode(self, request: Request) -> Encoding:
        """Choose the blocks to send, and change no state: the attempt may fail and be repeated."""

    def relay(self, request: Request, first: Encoding) -> Mapping[Chunk, Block]:
        """Choose the owned chunks' blocks again, now that the surplus holds the others' entries."""
        return self.encode(request).blocks

    def accept(self, encoding: Encoding) -> None:
        """Learn that the shared weights have taken an update."""
        return

    def reset(self, params: Iterable[Param]) -> None:
        """Forget all about these parameters."""
        return

    def state_dict(self) -> dict[str, Any]:
        """The entries that this encoder adds to the island's `state_dict`.

        What varies in structure must be a tuple, which torch.distributed.checkpoint loads whole.
        """
        return {}

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise if `load_state_dict` would fail. The state may be another compressor's."""
        return

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take this encoder's entries from the island's `state_dict`."""
        return


class Reader(ABC):
    """Gives blocks their meaning. All islands must get the same bits from it."""

    @abstractmethod
    def accepts(self, chunk: Chunk, block: Block) -> bool:
        """Whether a peer's block has the form that `decode` relies on."""

    @abstractmethod
    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        """The values in a block from the island in `slot`."""

    def average(self, chunk: Chunk, blocks: Sequence[tuple[Block, float]]) -> Delta | None:
        """What a round makes of its weighted blocks, or None for the mean of their values."""
        return None

    def key_limit(self, chunk: Chunk) -> int:
        """The keys of a chunk's block lie below this."""
        return chunk.size

    def count(self, chunk: Chunk, block: Block) -> int:
        """For how many weights a block has a value."""
        return max(len(block.keys), len(block.floats))


@dataclass(frozen=True)
class Compressor(Reader):
    """A rule for what an island sends of its surplus. Error feedback keeps the rest.

    A subclass is a frozen dataclass, and islands refuse each other if its name or fields differ.
    Only those fields are public: the methods may change between releases.
    """

    relayed_from: ClassVar[float] = math.inf
    """From this many contributors on, updates are summed on the way and not sent to everyone."""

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

    def precisions(self, tensors: Sequence[Sequence[str]]) -> list[str]:
        """The precision of each tensor, given all the names that it goes by."""
        return ["fp32"] * len(tensors)

    @abstractmethod
    def encoder(self, params: Sequence[Param], loop: InnerLoop) -> Encoder:
        """A new encoder for one rank's parameters."""


class StatelessCompressor(Compressor):
    """A rule that compresses each chunk by itself, and remembers nothing but the residual."""

    def select(self, chunk: Chunk, terms: Terms) -> Pending[Selection | None]:
        """Choose what to copy from the weights' device to the host. By default that is all."""
        return select_all(chunk, terms)

    @abstractmethod
    def to_block(self, chunk: Chunk, selection: Selection) -> Block:
        """Turn what `select` chose into the block that is sent."""

    def encoder(self, params: Sequence[Param], loop: InnerLoop) -> Encoder:
        return _StatelessEncoder(self)


class _StatelessEncoder(Encoder):
    def __init__(self, compressor: StatelessCompressor) -> None:
        self._compressor = compressor

    def encode(self, request: Request) -> Encoding:
        return Encoding(request.compress(self._compressor.to_block, self._compressor.select))
