"""Which update of each island the shared weights took last."""

from collections.abc import Iterable

import msgspec

from diloco_sparse.wire.primitives import BytesLike, digest


class Entry(msgspec.Struct, array_like=True, frozen=True):
    """What the ledger holds for one island."""

    slot: int
    """A number that shifts the island's dither. It lasts, because a new shift causes a burst."""
    update: bytes
    """The id of the island's last update."""


Ledger = dict[str, Entry]
"""The entries by island name. They are shared state, so every history has its own."""


def update_id(base: bytes, body: BytesLike) -> bytes:
    """A hash of an update's content and of the state that it was made against.

    That state includes the ledger, so an id stands for the island's whole line of updates. An
    island restarted from nothing or from an old checkpoint cannot be mistaken for its past self.
    """
    return digest(base, body)


def last_update(ledger: Ledger, name: str) -> bytes:
    """The id of an island's last update, or nothing if it has not contributed."""
    return ledger[name].update if name in ledger else b""


def slots(ledger: Ledger, names: Iterable[str]) -> dict[str, int]:
    """The slot of each contributor. Newcomers take the next ones, in the order of their names."""
    known = {name: entry.slot for name, entry in ledger.items()}
    for name in sorted(names):
        known.setdefault(name, len(known))
    return known
