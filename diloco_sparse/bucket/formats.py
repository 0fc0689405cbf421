"""What a run stores in its bucket, and under which paths. docs/reference/formats.md is the spec."""

import time
from typing import Annotated

from msgspec import Meta, Struct

VERSION = 2
"""A run of version 1 has other settings, and begins with updates of format version 1."""

Natural = Annotated[int, Meta(ge=0, lt=2**48)]

MANIFEST, PROBE, SNAPSHOTS = "run", "probe", "latest"
PRUNED = "offers", "updates"
"""The folders of which a snapshot makes the older objects needless."""


class Manifest(Struct, frozen=True):
    """What the run's first island found to be true. It is written once."""

    version: int
    run: bytes = b""
    first_round: Natural = 0
    settings: tuple[bytes, ...] = ()
    """For each rank, the digest of the settings that all islands must share."""


class Seat(Struct, frozen=True):
    """An island's heartbeat. Each name has one, which it overwrites."""

    name: str
    life: bytes
    """A random id of the process that holds the seat."""
    generation: Natural = 0
    """How many processes held it before."""
    beat: Natural = 0
    time: float = 0.0
    """When this was written, by the island's clock. Only `status` reads it."""
    lease: float = 0.0
    round: Natural = 0
    left: bool = False
    needs_snapshot: bool = False
    """Whether the island cannot get past its `round` by the log."""
    refused_snapshot: str = ""
    """The token of the newest snapshot, if the island could not load that."""
    sent: Natural = 0
    received: Natural = 0
    since: Natural = 0
    """The round at which this process had first caught up."""
    lacks_room: bool = False
    """Whether its last snapshot did not fit its disk."""
    notes: dict[str, float | str] = {}
    outlook: tuple[Natural, Natural, Natural] | None = None
    """If the island has planned its steps: what is left of that plan after `round`."""

    @property
    def is_beating(self) -> bool:
        """Whether this heartbeat is recent, if the island's clock agrees with this machine's."""
        return not self.left and time.time() - self.time < self.lease


class Part(Struct, frozen=True, array_like=True):
    """One rank's update."""

    id: Annotated[bytes, Meta(max_length=32)]
    size: Natural


class Offer(Struct, frozen=True, array_like=True):
    """An island's entry for a round. Its updates are in the bucket before it is."""

    name: str
    seat: Natural
    base: bytes
    """The digest of the island's shared state, over all its ranks."""
    seniority: Natural
    hello: bytes
    settings: bytes
    """The digest of the fixed settings, to which a user may add at any time."""
    outer: bytes
    slot: Natural
    """The slot whose dither the updates were made with."""
    parts: tuple[Part, ...]
    """There are none if the island has nothing to send."""


class Record(Struct, frozen=True, array_like=True):
    """All that decides one round. The first that is written for a round is the only one."""

    base: bytes
    offers: tuple[Offer, ...]
    """The round's members, in the order of their names."""
    outer: bytes
    outliers: dict[str, float]
    """The members whose updates are left out."""
    all_done: bool
    """Whether this only marks that all had finished. The round then has a further record."""
    total_bytes: Natural
    """The size of all updates in this and the earlier rounds."""
    replay_from: Natural
    """The earliest round from which the log alone is known to lead here."""
    time: float

    @property
    def taken(self) -> list[Offer]:
        """The offers whose updates are averaged."""
        return [offer for offer in self.offers if offer.parts and offer.name not in self.outliers]


class Snapshot(Struct, frozen=True):
    """A whole copy of the shared state."""

    round: Natural
    token: Annotated[str, Meta(pattern="^[0-9a-f]{1,32}$")]
    pieces: tuple[Natural, ...]
    """How many objects each rank's part has."""
    total_bytes: Natural
    """That of the record before it."""


def settings_path(digest: bytes) -> str:
    return f"settings/{digest.hex()}"


def seat_path(seat: int) -> str:
    return f"islands/{seat}"


def offer_path(round: int, sitting: int, seat: int) -> str:
    return f"offers/{round:012}-{sitting}-{seat}"


def update_path(round: int, part: Part) -> str:
    return f"updates/{round:012}-{part.id.hex()}"


def record_path(round: int, sitting: int) -> str:
    """`round` counts the earlier rounds, and `sitting` how often all have finished there."""
    return f"log/{round:012}-{sitting}"


def piece_path(snapshot: Snapshot, rank: int, piece: int) -> str:
    return f"snapshots/{snapshot.round:012}-{snapshot.token}-{rank}-{piece}"


def round_of(path: str) -> int | None:
    """The round in a path that has one."""
    number = path.rpartition("/")[2].partition("-")[0]
    return int(number) if len(number) == 12 and number.isdecimal() else None
