"""The `Job` that a rank's process is given, its place under torchrun, and the events it sends."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
import xxhash
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from diloco_recipes.corpus import Corpus, DataShare, Prompts
from diloco_recipes.errors import InputError, describe
from diloco_recipes.schema import Config, Pooled
from diloco_sparse import WaitTimeoutError
from diloco_sparse.ranks import RankGroup


def exit_with_parent() -> None:
    """Make this process exit when its parent does, even if the parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    """The message of the first failure, or an empty string."""
    only_waited: bool
    """Whether that failure was a wait that outlasted `max_wait`."""


class Halt:
    """Records one rank's stop signal and first failure.

    Raising at once could interrupt a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._signalled, self._failure, self._only_waited = False, "", False

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """Record SIGTERM from now on, and call `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    def note(self, error: Exception) -> None:
        # Unlike a print, logging does not raise if the disk is full.
        logging.error("the island must stop", exc_info=error)
        if not self._failure:
            self._failure = describe(error)
            self._only_waited = isinstance(error, WaitTimeoutError)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Record an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self.note(error)

    def reasons(self) -> Reasons:
        """Combine the reasons of all the island's ranks. All ranks call this together."""
        own = Reasons(self._signalled, self._failure, self._only_waited)
        gathered = self._ranks.all_gather(own, Reasons)
        first = next((rank for rank in gathered if rank.failure), own)
        return first._replace(signalled=any(rank.signalled for rank in gathered))

    def requested(self) -> bool:
        """Whether any rank has a reason to stop. All ranks call this together."""
        return any(self.reasons())


@dataclass(frozen=True)
class Torchrun:
    """What torchrun's environment says. It starts the `run` command once for each rank."""

    rank: int
    local_rank: int
    local_ranks: int
    """How many ranks this machine has."""
    store_address: tuple[str, int]
    attempt: str
    """The restart count. It prefixes the keys, because the store outlives a restart."""

    def store(self, timeout: timedelta) -> Store:
        store = TCPStore(*self.store_address, is_master=False, timeout=timeout)
        return PrefixStore(f"diloco_sparse/{self.attempt}", store)


def find_torchrun(config: Config) -> Torchrun | None:
    """Read torchrun's environment, or return None if torchrun did not start this command."""
    if not dist.is_torchelastic_launched():
        return None
    if not config.between_sites:
        raise InputError(
            "torchrun starts one site's island, with `run`, site.island and site.bucket or "
            "site.lighthouse; local islands start their own ranks, with ranks=N"
        )
    if (started := int(os.environ["WORLD_SIZE"])) != config.ranks:
        raise InputError(f"ranks={config.ranks}, but torchrun started {started}; make them equal")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise InputError("torchrun must share its store: use --rdzv-backend=static or c10d")
    return Torchrun(
        rank=int(os.environ["RANK"]),
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_ranks=int(os.environ["LOCAL_WORLD_SIZE"]),
        store_address=(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])),
        attempt=os.environ["TORCHELASTIC_RESTART_COUNT"],
    )


@dataclass(frozen=True, kw_only=True)
class Job:
    """Everything that one rank's process needs in order to train."""

    config: Config
    corpus: Corpus | Prompts
    index: int
    """The island's index in `config.islands`, which picks its shard of the data."""
    rank: int
    """The process's rank within the island. Rank 0 writes the island's records."""
    slot: int
    """The process's index on this machine, which picks its GPU."""
    threads: int
    lighthouse: str | None
    """The lighthouse's URL. Local islands without one share a process group."""
    rendezvous: Path | Torchrun
    """Where process groups form: in a temporary folder, or at torchrun's store."""
    run_folder: Path
    key: bytes | None = field(repr=False)
    pooled_curve: Mapping[int, float] = field(default_factory=dict)
    """In a comparison, the held-out results of pooled training, by step."""
    main: "Callable[[Job, Callable[[Event], None]], Outcome] | None" = None
    """What the process does, if it is not to train."""

    @property
    def name(self) -> str:
        return self.config.island_names[self.index]

    @property
    def folder(self) -> Path:
        return self.run_folder / "islands" / self.name

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def spans_machines(self) -> bool:
        """Whether some of the island's ranks run elsewhere."""
        place = self.rendezvous
        return isinstance(place, Torchrun) and place.local_ranks < self.config.ranks

    @property
    def label(self) -> str:
        return self.name if self.config.ranks == 1 else f"rank {self.rank} of {self.name}"

    @property
    def log(self) -> Path:
        return self.folder / (f"rank-{self.rank}.log" if self.rank else "island.log")

    @property
    def exports(self) -> bool:
        """Whether this island saves the model. Of those on one machine, the first does."""
        return self.index == 0 or self.config.site.island is not None

    @property
    def reports_to_sweep(self) -> bool:
        """Whether this is the one process whose wandb run a sweep gets: the last arm's first."""
        config = self.config
        last_seed = config.seeds[-1:] in ([], [config.seed])
        return self.exports and last_seed and config.compressors[-1:] in ([], [config.compressor])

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

    def batches_at(self, step: int, share: DataShare) -> list[tuple[DataShare, int]]:
        """The batches of a step, each as a share of the data and the step at which that has it.

        An island has its own. Pooled training has all that the islands take in the same time.
        """
        if not isinstance(self.config, Pooled):
            return [(share, step)]
        pool, own = self.config.pool, self.steps_per_round
        return [
            (DataShare(island, len(pool)), theirs)
            for island, steps in enumerate(pool)
            for theirs in range(step * steps // own, (step + 1) * steps // own)
        ]

    def seed(self, purpose: object) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.config.seed}/{self.index}/{purpose}".encode())


@dataclass(frozen=True)
class Stepped:
    """The rank has computed a step's gradients, with this training loss or reward."""

    step: int
    metric: float | None


@dataclass(frozen=True)
class LogEvent:
    """A log message for the launcher to print."""

    level: int
    text: str


@dataclass(frozen=True)
class Finished:
    digest: str
    """The digest of the final weights, which is the same on every island."""


@dataclass(frozen=True)
class Stopped:
    """The island was asked to stop, and has saved its state."""


@dataclass(frozen=True)
class Failed:
    reason: str
    only_waited: bool


Outcome = Finished | Stopped | Failed
Event = Stepped | LogEvent | Outcome
