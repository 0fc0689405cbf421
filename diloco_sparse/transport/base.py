"""What a transport must do, and what it may ask of an island. docs/internals.md shows one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from diloco_sparse.errors import WaitTimeoutError, logger
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.quorum import Member, Outlook, Participants, Quorum
from diloco_sparse.wire.communicator import Traffic
from diloco_sparse.wire.primitives import Bytes

PHASES = ("join", "heal", "propose", "encode", "exchange", "decode", "vote", "commit")
_FIRST_NOTICE, _LONGEST_SILENCE = 5.0, 60.0


class Update(NamedTuple):
    """One island's coded update, and its weight in the mean."""

    island: str
    weight: float
    body: Bytes
    decoded: Any
    """What `Replica.decode` made of the body. A transport only passes it on."""
    id: bytes = b""
    """What the ledger calls it, if not the hash of this rank's state and body."""


class Record(NamedTuple):
    """All that decides one round."""

    quorum: Quorum
    updates: Sequence[Update]
    """Those of the quorum's contributors, in the order of their names."""


class Behind(NamedTuple):
    """The round cannot be taken as it stands: this island or another has to catch up first."""


class Ended(NamedTuple):
    """There is no round to take, because the quorum is `all_done`."""

    quorum: Quorum


Outcome = Record | Behind | Ended


class Stopwatch:
    """Adds up wall time by phase."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - start

    def reset(self) -> dict[str, float]:
        """Start again, and return the times so far."""
        seconds, self.seconds = self.seconds, dict.fromkeys(PHASES, 0.0)
        return seconds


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
            ending = f"gave up after max_wait = {self.limit:g} s, waiting for {cause}"
            raise WaitTimeoutError(f"{self._subject} {ending}")
        if waited >= self._notice:
            logger.warning("%s has waited %.0f s for %s", self._subject, waited, cause)
            self._notice = waited + min(waited, _LONGEST_SILENCE)


class Standing(NamedTuple):
    """Where one rank of an island stands in its run."""

    round: int
    base: bytes
    """The digest of its shared state."""
    run: bytes
    """The id of its run, or its proposal for a new one."""
    slots: Mapping[str, int]
    """The slot of each island that has contributed. There are none until it has trained."""
    active: bool
    """Whether it has taken a round since it was built or loaded."""
    reloaded: bool
    outlook: Outlook | None
    step_seconds: float
    weights: int
    """How many weights it syncs."""
    max_update: int
    """A bound on the bytes of an update for its next round."""


class Replica(Protocol):
    """One rank of an island, as its transport sees it."""

    key: bytes | None
    clock: Stopwatch
    whole: Any
    """The island's `Whole`, by which it meets islands with other ranks."""
    files: Mapping[str, bytes]
    """What a model's folder has beside the weights."""

    @property
    def name(self) -> str: ...

    def standing(self) -> Standing: ...

    def decode(self, body: Bytes) -> Any:
        """Check a peer's update for the next round, or raise `FormatError`."""

    def write(self, receiver: Member | None) -> Iterator[Bytes]:
        """The pieces that heal `receiver`. For None, a snapshot, which lacks frozen parameters."""

    def read(self, pieces: Iterator[Bytes]) -> Any:
        """Check what another island's `write` gave, or raise `FormatError`. Nothing changes yet."""

    def start_aside(self, work: Callable[[], Any], name: str, holds: bool = False) -> Future[Any]:
        """Run `work` beside training. If it `holds` the shared state, a change waits for it."""

    def take(self, entry: Any) -> None:
        """Move on by a `Record`, or by what `read` returned. Call it only within `catch_up`."""

    def settings(self, stored: Mapping[str, str]) -> dict[str, str]:
        """What a log must hold for this island to join it, given what it holds, if anything."""

    def join(self, run: bytes) -> None:
        """Learn the id of the run that a log holds."""


class Bid(Protocol):
    """What an island brings to one attempt at a round."""

    member: Member
    spare_seconds: float
    """How much earlier its plan has brought it to the round than a full number of steps would."""
    bodies: dict[bytes, Bytes]
    """A transport that gives updates an `id` notes here what this rank has sent under each."""

    def admit(self, members: Iterable[Member]) -> Quorum:
        """Call `quorum.admit`, check that the byte budget has room for all, and join their run."""

    def propose(self, participants: Participants) -> Update:
        """The island's update for a round that has it among these contributors."""

    def hand_over(self, participants: Participants) -> dict[str, Bytes] | None:
        """What it has for each other contributor to pass on, or None if nothing is relayed."""

    def relay(self, received: Mapping[str, Bytes], spent: int) -> Update:
        """In place of `propose`: the update that passes on what the others have handed over."""


class Transport(ABC):
    """Settles which islands are in a round, and moves their bytes.

    All ranks of an island make each call together. Each exchanges its part of the model with the
    same rank of every other island, or through a bucket with those that hold the same weights.
    """

    name: str | None = None
    """The island's name, if the transport knows one."""
    has_log = False
    """Whether an island catches up by itself. Otherwise the others heal it, and wait for it."""
    survives_faults = False
    """Whether to try again after an `ExchangeError` or a `FormatError`."""
    healing = False
    """Whether `user_state` or `load_user_state` is running."""

    def __init__(self, ranks: RankGroup | None = None) -> None:
        self.ranks, self.traffic = ranks or RankGroup(), Traffic()

    @abstractmethod
    def decide(self, replica: Replica, bid: Bid, deadline: Deadline) -> Outcome:
        """Meet the other islands and settle the round. This may run behind training."""

    @abstractmethod
    def catch_up(self, replica: Replica, deadline: Deadline) -> bool:
        """Have the replica `take` what it has missed. This follows `Behind`, and the first step.

        Returns whether the others have finished without the island, so that its steps are too late.
        """

    def vote(self, result: Outcome | Exception) -> bool:
        """End an attempt, on whose result the ranks have agreed, and return whether it stands."""
        return True

    def read_plans(self, replica: Replica, deadline: Deadline) -> dict[str, Outlook] | None:
        """The other islands' plans, or None if only a round can tell them."""
        return None

    def first_round(self) -> int:
        """How many rounds came before this island's first, if it has no checkpoint."""
        return 0

    def fork(self, key: bytes | None) -> tuple[bytes, int] | None:
        """The run's id and its first round, if it began as a fork of another."""
        return None

    def user_state(self) -> dict[str, Any]:
        """What the user has registered to travel in a heal, by key."""
        return {}

    def load_user_state(self, state: Mapping[str, Any]) -> None:
        return

    def note_commit(self) -> None:
        """Learn that the island has taken the round that it last decided."""

    def note_step(self) -> None:
        """Learn that the island has taken an inner step, and so does not hang."""

    def flush(self, deadline: Deadline) -> None:
        """Wait for what is still being sent in the background."""

    def leave(self) -> None:
        """Tell the others not to wait for this island, until it next calls the transport."""


class Alone(Transport):
    """The least that a transport can be: that of an island with no peers."""

    def decide(self, replica: Replica, bid: Bid, deadline: Deadline) -> Outcome:
        quorum = bid.admit([bid.member])
        if quorum.all_done:
            return Ended(quorum)
        return Record(quorum, [bid.propose(quorum.participants) for _ in quorum.contributors])

    def catch_up(self, replica: Replica, deadline: Deadline) -> bool:
        return False
