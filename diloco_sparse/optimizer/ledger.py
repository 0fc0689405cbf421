"""Which update of each island the shared weights took last."""

from collections.abc import Iterable

import msgspec

from diloco_sparse.wire.buffers import BytesLike, digest


class Entry(msgspec.Struct, array_like=True, frozen=True):
    slot: int
    """Shifts the island's rounding offsets. It lasts, because a new shift causes a burst."""
    update: bytes


Ledger = dict[str, Entry]
"""By island name. It is part of the shared state, so every history has its own."""


def update_id(base: bytes, body: BytesLike) -> bytes:
    """Names an update by its content and the state that it was made against.

    That state includes the ledger, so an id stands for the island's whole line of updates. An
    island restarted from nothing or from an old checkpoint cannot be mistaken for its past self.
    """
    return digest(base, body)


def slots(ledger: Ledger, names: Iterable[str]) -> dict[str, int]:
    """The slot of each contributor. Newcomers take the next ones, in the order of their names."""
    known = {name: entry.slot for name, entry in ledger.items()}
    for name in sorted(names):
        known.setdefault(name, len(known))
    return known
