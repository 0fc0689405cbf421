"""The last few rounds, kept so that an island that missed them can replay them."""

from collections import deque

import msgspec

_MAX_ROUNDS = 64
_MIN_BUDGET = 4 * 2**20


class Update(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """One island's coded update, and its weight in the mean."""

    island: str
    weight: float
    body: memoryview


class Record(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """All that decides one round."""

    base: bytes
    """The digest of the shared state before the round."""
    settings: bytes
    """The outer optimizer's settings."""
    updates: list[Update]

    @property
    def nbytes(self) -> int:
        return sum(len(update.body) for update in self.updates)


class ReplayLog:
    """The newest records: at most 64, within a quarter of a byte for each weight or 4 MiB."""

    def __init__(self, weights: int) -> None:
        self.budget = max(weights // 4, _MIN_BUDGET)
        self._records: deque[Record] = deque(maxlen=_MAX_ROUNDS)

    def append(self, record: Record) -> None:
        self._records.append(record)
        while sum(kept.nbytes for kept in self._records) > self.budget:
            self._records.popleft()

    def since(self, base: bytes) -> list[Record]:
        """The rounds that lead from the state with this digest to the current one, or none."""
        records = list(self._records)
        return next((records[i:] for i, record in enumerate(records) if record.base == base), [])

    def clear(self) -> None:
        self._records.clear()
