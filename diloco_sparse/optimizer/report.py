"""What `on_round` is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

HealKind = Literal["replay", "copy"]


@dataclass(frozen=True, kw_only=True)
class RoundReport:
    """One attempt at a round, as this island saw it. A failed attempt is reported, then retried."""

    round: int
    """The round's number, from 1. It jumps when the island catches up with the others."""
    fragment: int
    """The index of the fragment that the round syncs."""
    committed: bool
    """Whether the shared weights took the round."""
    islands: int
    """How many islands took part, contributing or not. 0 if the attempt failed before they met."""
    contributors: tuple[str, ...]
    """The names of the islands whose updates were averaged."""
    introductions: Mapping[str, str] = field(default_factory=dict)
    """What the islands that took part have given to `introduce`, by name."""
    density: float
    """The share of the fragment's weights for which this island sent a value."""
    payload_bytes: int
    """The size of this island's coded update."""
    bytes_sent: int
    """All that this island sent to its peers, headers and heals included."""
    bytes_received: int
    """All that it received from them."""
    dense_bytes: int
    """What a dense ring all-reduce would have sent plus received on this island."""
    residual_norm: float
    """The L2 norm of what this island still holds back, over all fragments. It is an estimate."""
    error_to_movement: float = 0.0
    """The compression's error beside the round's progress: the norm of the fragment's residual,
    over that of this island's pseudo-gradient. It is 0 if the island did not contribute."""
    error_to_weights: float = 0.0
    """The same error, over the norm of the fragment's weights."""
    seconds: Mapping[str, float]
    """Wall time by phase: join, heal, propose, encode, exchange, decode, vote and commit."""
    blocked_seconds: float
    """How long training stood still. With overlap it is less than the sum of `seconds`."""
    healed: HealKind | None = None
    """How this island caught up with the others, if it had to."""
    error: str | None = None
    """Why the attempt failed, or why this island sat the round out."""
