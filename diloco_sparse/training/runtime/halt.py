"""Collects the reasons to end a run early, for the loop to act on between steps."""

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
"""With fewer free bytes than this, an ENOSPC without a path is blamed on the island's disk."""


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    """The message of the first failure, or an empty string."""


class Halt:
    """Records one rank's stop signal and first failure.

    Raising at once could interrupt a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, ranks: RankGroup, folder: Path) -> None:
        self._ranks, self._folder = ranks, folder
        self._signalled, self._failure = False, ""

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """Record SIGTERM from now on, and call `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    def note(self, error: Exception) -> None:
        # Unlike a print, logging does not raise if the disk is full.
        logging.error("the island must stop", exc_info=error)
        self._failure = self._failure or self._describe(error)

    def _describe(self, error: Exception) -> str:
        """Describe an error, adding the folder if a write by logging or wandb gave no path."""
        if isinstance(error, OSError) and error.errno == errno.ENOSPC and not error.filename:
            with suppress(OSError):
                if shutil.disk_usage(self._folder).free < _NEARLY_FULL:
                    return f"cannot write in {self._folder}: {error.strerror}"
        return describe(error)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Record an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self.note(error)

    def reasons(self) -> Reasons:
        """Combine the reasons of all the island's ranks. All ranks call this together."""
        gathered = self._ranks.all_gather(Reasons(self._signalled, self._failure), Reasons)
        failures = (rank.failure for rank in gathered if rank.failure)
        return Reasons(any(rank.signalled for rank in gathered), next(failures, ""))

    def requested(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this together."""
        return any(self.reasons())
