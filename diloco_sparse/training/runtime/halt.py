"""The reasons to end a run early. They are noted where they arise, and acted on between steps."""

import errno
import logging
import shutil
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import describe

_NEARLY_FULL = 2**24
"""With fewer free bytes, the island's own disk is taken to be the one that filled."""


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    """The first that occurred, or nothing."""


class Halt:
    """One rank's reasons to stop.

    Raising at once could tear a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, team: RankGroup, folder: Path) -> None:
        self._team, self._folder = team, folder
        self._signalled, self._failure = False, ""

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """From now on SIGTERM is noted, and calls `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    def note(self, error: Exception) -> None:
        # Unlike a print, logging does not raise if the disk is full.
        logging.error("the island must stop", exc_info=error)
        self._failure = self._failure or self._describe(error)

    def _describe(self, error: Exception) -> str:
        """A failed write to the log, or one of wandb's, comes without its path."""
        if isinstance(error, OSError) and error.errno == errno.ENOSPC and not error.filename:
            with suppress(OSError):
                if shutil.disk_usage(self._folder).free < _NEARLY_FULL:
                    return f"cannot write in {self._folder}: {error.strerror}"
        return describe(error)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """An error in the block is noted, and not raised."""
        try:
            yield
        except Exception as error:
            self.note(error)

    def reasons(self) -> Reasons:
        """Those of the whole island. All its ranks call this together."""
        ranks = self._team.all_gather(Reasons(self._signalled, self._failure), Reasons)
        failures = (rank.failure for rank in ranks if rank.failure)
        return Reasons(any(rank.signalled for rank in ranks), next(failures, ""))

    def requested(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this together."""
        return any(self.reasons())
