"""Lets the ranks of an island wait for a store together."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, wait_exponential

from diloco_sparse.errors import FormatError, MismatchError, StoreError, WaitTimeoutError
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.store.objects import SetupError

T = TypeVar("T")

_SHARED_ERRORS = FormatError, WaitTimeoutError, StoreError, MismatchError
"""The errors that all ranks raise if one does. A later one takes precedence."""
_FIRST_PAUSE, _GROWTH = 0.005, 1.3
LONGEST_PAUSE = 2.0


class Lockstep:
    """Runs work that uses the store, until the store lets it through or the deadline passes."""

    def __init__(self, ranks: RankGroup, deadline: Deadline, lease: float) -> None:
        self._ranks, self._deadline = ranks, deadline
        self._longest_pause = min(lease / 8, LONGEST_PAUSE)
        self._pause = _FIRST_PAUSE
        self.final: tuple[type[StoreError], ...] = ()
        """Errors that are not waited out. Mid-run there are none: even a key can be renewed."""

    def each(self, work: Callable[[], T], kind: Any) -> list[T]:
        """Run `work` on every rank, and return all results, which have the type `kind`."""
        if self._ranks.size == 1:
            return [self.outwait(work)]
        outcome: tuple[int, str, T | None]
        try:
            outcome = -1, "", self.outwait(work)
        except _SHARED_ERRORS as error:
            index = next(i for i, each in enumerate(_SHARED_ERRORS) if isinstance(error, each))
            outcome = index, str(error), None
        optional = None if kind is None else kind | None
        outcomes = self._ranks.all_gather(outcome, tuple[int, str, optional])  # type: ignore[valid-type]
        index, message, _ = max(outcomes, key=lambda each: each[0])
        if index >= 0:
            raise _SHARED_ERRORS[index](message)
        results: list[Any] = [result for *_, result in outcomes]
        return results

    def first(self, work: Callable[[], T], kind: Any) -> T:
        """Run `work` on the first rank, and return its result on all."""
        result: Any = self.each(lambda: None if self._ranks.rank else work(), kind)[0]
        return result  # type: ignore[no-any-return]

    def wait(self, cause: str) -> None:
        """Pause before the next poll, longer each time, or raise `WaitTimeoutError`."""
        with self._ranks.giving_up_together():
            self._deadline.check(cause)
        time.sleep(self._pause)
        self._pause = min(_GROWTH * self._pause, self._longest_pause)

    def note_progress(self) -> None:
        """Poll quickly again, as one change in the bucket is often followed by another."""
        self._pause = _FIRST_PAUSE

    def outwait(self, work: Callable[[], T]) -> T:
        """Run `work` on this rank alone."""

        def is_outwaited(error: BaseException) -> bool:
            if passing := isinstance(error, StoreError) and not isinstance(error, self.final):
                self._deadline.check(f"the store: {error}")
            return passing

        pauses = wait_exponential(_FIRST_PAUSE, self._longest_pause, _GROWTH)
        return Retrying(retry=retry_if_exception(is_outwaited), wait=pauses)(work)

    def refusing_bad_setups(self) -> "Lockstep":
        """A twin for the first contact, where a wrong URL or key is the user's to mend now."""
        twin = Lockstep(self._ranks, self._deadline, 8 * self._longest_pause)
        twin.final = (SetupError,)
        return twin
