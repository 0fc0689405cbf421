"""The `Job` that a rank's process is given, and the `Halt` by which ranks stop together."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from diloco_recipes.corpus import Corpus
from diloco_recipes.errors import describe
from diloco_recipes.schema import Config
from diloco_sparse import DiLoCoError, WaitTimeoutError
from diloco_sparse.ranks import RankGroup

_AGREEMENT_SECONDS = 20
"""How long a rank waits, after an unexpected error, for the other ranks to reach the same point."""

OnStep = Callable[[int, float | None], None]  # It takes a step's number, and its loss or reward.


@dataclass(frozen=True)
class Job:
    """Everything that one rank's process needs in order to train."""

    config: Config
    corpus: Corpus
    key: bytes | None = field(repr=False)
    run_folder: Path
    pooled_curve: Mapping[int, float] = field(default_factory=dict)  # The results to beat, by step.
    index: int = 0  # The island's index in `config.islands`, which picks its shard of the data.
    rank: int = 0  # The process's rank within the island. Rank 0 writes the island's records.
    slot: int = 0  # The process's index on this machine, which picks its GPU.
    threads: int = 1
    lighthouse: str | None = None  # That of local islands. Without one they share a process group.
    rendezvous: str | None = None  # The folder in which process groups form, unless under torchrun.

    @property
    def name(self) -> str:
        return self.config.island_names[self.index]

    @property
    def label(self) -> str:
        return self.name if self.config.ranks == 1 else f"rank {self.rank} of {self.name}"

    @property
    def folder(self) -> Path:
        return self.run_folder / "islands" / self.name

    @property
    def log(self) -> Path:
        return self.folder / (f"rank-{self.rank}.log" if self.rank else "island.log")

    @property
    def leads(self) -> bool:
        """Whether this is the first of this machine's islands, which saves the model."""
        return self.name == self.config.local_islands[0]

    @property
    def steps_per_round(self) -> int:
        return self.config.steps_per_round(self.index)

    @property
    def period(self) -> int:
        """Inner steps from one fragment's sync to the next one's."""
        return self.steps_per_round // self.config.fragments

    @property
    def store(self) -> str | None:
        """Where rounds are published. Rollout workers need a store, so RL has one by default."""
        own = str(self.run_folder / "store") if self.config.rl.reward else None
        return self.config.publish or own

    def seed(self, purpose: object) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.config.seed}/{self.index}/{purpose}".encode())


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    only_waited: bool  # Whether the failure was a wait that outlasted `max_wait`.


class Halt:
    """Records one rank's stop signal and first failure.

    Raising at once could interrupt a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks, self._signalled = ranks, False
        self._failure, self._only_waited = "", False

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """Record SIGTERM from now on, and call `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Record an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self._note(error)

    def attempt(self, stage: Callable[[], object]) -> bool:
        """Run a stage on every rank, record any error, and return whether it passed on all."""
        try:
            stage()
        except Exception as error:
            self._note(error)
            # All ranks raise a DiLoCoError together, or at a stage's end. After any other error,
            # the rest may be in a collective that only this process's exit will end.
            patience = None if isinstance(error, DiLoCoError) else _AGREEMENT_SECONDS
            agreed = ThreadPoolExecutor().submit(self._passed_on_all_ranks, False)
            if not wait([agreed], patience).done or agreed.exception():
                raise
            return False
        return self._passed_on_all_ranks(True)

    def reasons(self) -> Reasons:
        """Combine the reasons of all the island's ranks. All ranks call this together."""
        own = Reasons(self._signalled, self._failure, self._only_waited)
        gathered = self._ranks.all_gather(own, Reasons)
        first = next((rank for rank in gathered if rank.failure), own)
        return first._replace(signalled=any(rank.signalled for rank in gathered))

    def requested(self) -> bool:
        return any(self.reasons())

    def _note(self, error: Exception) -> None:
        logging.error("the island must stop", exc_info=error)  # A print would raise on a full disk.
        if not self._failure:
            self._failure, self._only_waited = describe(error), isinstance(error, WaitTimeoutError)

    def _passed_on_all_ranks(self, passed: bool) -> bool:
        # No other gather carries a list of booleans, so a rank in another cannot mistake this one.
        return all(map(all, self._ranks.all_gather([passed], list[bool])))


def exit_with_parent() -> None:
    """Make this process exit when its parent does, even if the parent is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
