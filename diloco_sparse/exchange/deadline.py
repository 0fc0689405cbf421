"""The limit on how long a round may wait for other islands."""

import logging
import time

from diloco_sparse.errors import WaitTimeoutError

logger = logging.getLogger("diloco_sparse")

_FIRST_NOTICE, _LONGEST_SILENCE = 5.0, 60.0


class Deadline:
    """A round's limit on waiting. It counts from `start`; any thread can set `interrupted`."""

    def __init__(self, name: str, round: int, limit: float) -> None:
        self._subject, self.limit = f"round {round}: {name!r}", limit
        self._started: float | None = None
        self._notice = _FIRST_NOTICE
        self.interrupted = False

    def start(self) -> None:
        self._started = time.monotonic()

    def check(self, cause: str) -> None:
        """Raise if the time is up, and otherwise log now and then what the island waits for."""
        waited = 0.0 if self._started is None else time.monotonic() - self._started
        if self.interrupted:
            raise WaitTimeoutError(f"{self._subject} was interrupted while waiting for {cause}")
        if waited >= self.limit:
            raise WaitTimeoutError(
                f"{self._subject} gave up after max_wait = {self.limit:g} s, waiting for {cause}"
            )
        if waited >= self._notice:
            logger.warning("%s has waited %.0f s for %s", self._subject, waited, cause)
            self._notice = waited + min(waited, _LONGEST_SILENCE)
