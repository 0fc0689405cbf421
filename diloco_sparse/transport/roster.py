"""Who is in a bucket's run, by their heartbeats, and how an island waits for the store.

Whether an island is alive is judged on the observer's own clock. It decides only how long a round
waits.
"""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace
from tenacity import Retrying, retry_if_exception, wait_exponential

from diloco_sparse.errors import MismatchError, StoreError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.bucket_log import Log, Seat
from diloco_sparse.wire.primitives import pack

T = TypeVar("T")

_BEATS, _GOODBYE_SECONDS = 4, 5.0
"""The heartbeats in one lease, and how long the last one is waited for."""
_MOST_USURPED = 3
"""An island gives way to a later process of its name that has been in more rounds in its place."""
FIRST_PAUSE, _GROWTH, LONGEST_PAUSE = 0.005, 1.3, 2.0


class Lockstep:
    """Runs work that uses the store on all of an island's ranks, until the deadline passes."""

    def __init__(self, ranks: RankGroup, deadline: Deadline, lease: float) -> None:
        self.ranks, self._deadline, self._lease = ranks, deadline, lease
        self._pause, self._longest_pause = FIRST_PAUSE, min(lease / 8, LONGEST_PAUSE)
        self.final: tuple[type[StoreError], ...] = ()
        """The errors that are not waited out."""

    def each(self, work: Callable[[], T], kind: Any) -> list[T]:
        """Run `work` on every rank, and return all results, which have the type `kind`."""
        with self.ranks.failing_together():
            result = self.outwait(work)
        return self.ranks.all_gather(result, kind)

    def first(self, work: Callable[[], T], kind: Any) -> T:
        """Run `work` on the first rank, and return its result on all."""
        return self.each(lambda: [] if self.ranks.rank else [work()], list[kind])[0][0]

    def wait(self, cause: str) -> None:
        """Pause before the next poll, longer each time, or raise `WaitTimeoutError`."""
        with self.ranks.failing_together():
            self._deadline.check(cause)
        time.sleep(self._pause)
        self._pause = min(_GROWTH * self._pause, self._longest_pause)

    def patiently(self, look: Callable[[], T], cause: str) -> T:
        """Poll for a true result, for one lease at most. `look` gives the same on all ranks."""
        until = time.monotonic() + self._lease
        while not (found := look()) and self.first(lambda: time.monotonic() < until, bool):
            self.wait(cause)
        return found

    def note_progress(self) -> None:
        """Poll quickly again, as one change in the bucket is often followed by another."""
        self._pause = FIRST_PAUSE

    def outwait(self, work: Callable[[], T]) -> T:
        """Run `work` on this rank alone."""

        def is_outwaited(error: BaseException) -> bool:
            if passing := isinstance(error, StoreError) and not isinstance(error, self.final):
                self._deadline.check(f"the store: {error}")
            return passing

        pauses = wait_exponential(FIRST_PAUSE, self._longest_pause, _GROWTH)
        return Retrying(retry=retry_if_exception(is_outwaited), wait=pauses)(work)


class StoreClock:
    """A clock that runs only while the store answers, so that an outage expires nothing."""

    def __init__(self, longest_gap: float) -> None:
        self.seconds, self._longest_gap, self._last = 0.0, longest_gap, time.monotonic()

    def tick(self) -> float:
        """Count the time since the last answer, and return the total."""
        last, self._last = self._last, time.monotonic()
        self.seconds += min(self._last - last, self._longest_gap)
        return self.seconds


class _Watched(NamedTuple):
    """A seat, and when by the roster's clock it last beat and last showed progress."""

    seat: Seat
    beat_at: float
    moved_at: float


class Roster:
    """One island's heartbeat, and its view of the others'. A thread keeps both up to date."""

    def __init__(self, log: Log, name: str, lease: float, notes: Mapping[str, float | str]) -> None:
        self.log, self._lease, self._notes = log, lease, notes
        self._own = Seat(name, secrets.token_bytes(8), lease=lease)
        self.seat = -1
        """This island's number, once it has one."""
        self.says: dict[str, Any] = {}
        """The fields of its `Seat` that the island has set, for the next heartbeat."""
        self._said: dict[str, Any] = {}
        self._rivals: set[tuple[int, int]] = set()
        """The generation and the beat of what others have written under its name since it sat."""
        self._usurped, self._wary_until = 0, 0.0
        """The rounds that a rival took, and until when the seat's last holder may yet be alive."""
        self._watched: dict[int, _Watched] = {}
        self._clock, self._beats = StoreClock(1.5 * lease / _BEATS), itertools.count(1)
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def sit(self, origin: bytes) -> bool:
        """Take this name's seat or a new one, and start beating. False means try again."""
        if self._thread is not None:
            return True
        self.says["left"] = False
        if self.seat < 0 and not self._find_seat(origin):
            return False
        self._beat()
        self.look()
        self._thread = threading.Thread(target=self._run, name="diloco-sparse-beat", daemon=True)
        self._thread.start()
        return True

    def tell(self, **fields: object) -> None:
        """Set fields, and beat at once if the island now says anything new."""
        self.says.update(fields)
        if self.says != self._said:
            self._wake.set()

    def leave(self, *, wait: bool = True) -> None:
        """Stop beating, after a last heartbeat that says so."""
        if (thread := self._thread) is not None:
            self.says["left"], self._thread = True, None
            self._wake.set()
            if wait:
                thread.join(_GOODBYE_SECONDS)

    def look(self) -> dict[int, Seat]:
        """Read the seats, and return the live islands."""
        self._watch(self.log.seats())
        return self.live()

    def is_past(self, round: int) -> bool:
        """Whether any island has gone past a round, even one that is no longer there."""
        return any(each.seat.round > round for each in self._watched.values())

    def live(self, idle: float = math.inf) -> dict[int, Seat]:
        """The others that are beating, and that have shown progress within `idle` seconds."""
        now, found = self._clock.seconds, {}
        for number, (seat, beat_at, moved_at) in self._watched.items():
            is_beating = not seat.left and now - beat_at < max(seat.lease, self._lease)
            if number != self.seat and is_beating and now - moved_at < idle:
                found[number] = seat
        return found

    def require_own_name(self, *, is_suspect: bool = False) -> bool:
        """Refuse the later of two processes of one name, and return whether there is another.

        One write may be a dead process's, unless a round has taken that one's update too.
        """
        if is_suspect or time.monotonic() < self._wary_until:
            self.look()
        older = sum(generation <= self._own.generation for generation, _ in set(self._rivals))
        self._usurped += is_suspect and bool(self._rivals)
        if older + is_suspect > 1 or self._usurped > _MOST_USURPED:
            self._thread = None  # It says no goodbye, which would be taken for the other's.
            name = self._own.name
            raise MismatchError(f"another running island has the name {name!r}; give each its own")
        return bool(self._rivals)

    def _find_seat(self, origin: bytes) -> bool:
        count = len(self.log.store.listing("islands"))  # This one has the damaged seats too.
        self._watch(seats := self.log.seats())
        for number, earlier in seats.items():
            if earlier.name == self._own.name:
                self.seat, reached = number, max(earlier.round, earlier.reached)
                past = {"generation": earlier.generation + 1, "origin": earlier.origin}
                self._own = replace(self._own, reached=reached, **past)
                self._wary_until = 0 if earlier.left else time.monotonic() + self._lease
                return True
        self._own = replace(self._own, origin=origin)
        number = max(count, max(seats, default=-1) + 1)
        if self.log.create(f"islands/{number}", self._next_beat()):
            self.seat = number
        return self.seat >= 0

    def _watch(self, seats: Mapping[int, Seat]) -> None:
        with self._lock:
            now, watched = self._clock.tick(), dict(self._watched)
            for number, seat in seats.items():
                last = watched.get(number)
                if seat.life == self._own.life or (last and seat == last.seat):
                    continue
                if self.seat >= 0 and (number == self.seat or seat.name == self._own.name):
                    self._rivals.add((seat.generation, seat.beat))
                elif last and _progress(seat) == _progress(last.seat):
                    watched[number] = _Watched(seat, now, last.moved_at)
                else:
                    watched[number] = _Watched(seat, now, now)
            self._watched = watched

    def _run(self) -> None:
        while True:
            self._wake.wait(self._lease / _BEATS)
            self._wake.clear()
            if self._thread is not threading.current_thread():
                break
            # A round that needs the store names its errors. A thread cannot start at shutdown.
            with suppress(StoreError, RuntimeError):
                self.look()
            with suppress(StoreError):
                self._beat()
        with suppress(StoreError):
            if self.says["left"]:
                self._beat()

    def _beat(self) -> None:
        self.log.upload(f"islands/{self.seat}", pack(self._next_beat()))

    def _next_beat(self) -> Seat:
        self._said = says = dict(self.says)
        news = {"beat": next(self._beats), "time": time.time(), "notes": dict(self._notes)}
        return replace(self._own, **news, **vars(self.log.traffic), **says)


def _progress(seat: Seat) -> object:
    return seat.life, seat.left, seat.round, seat.steps, seat.needs_snapshot
