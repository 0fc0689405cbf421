"""Who is in a run, by their heartbeats.

Seats are numbered from 0, so they are found without a listing, which may lag. Whether an island is
alive is judged on the observer's own clock, and decides only how long a round waits.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from diloco_sparse.bucket.formats import Seat, seat_path
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.errors import FormatError, MismatchError, StoreError

BEATS = 4
"""Heartbeats in one lease."""
_MAX_SEATS, _GOODBYE_SECONDS = 4096, 5.0


class StoreClock:
    """A clock that runs only while the store answers, so that an outage expires nothing."""

    def __init__(self, longest_gap: float) -> None:
        self.seconds, self._longest_gap, self._last = 0.0, longest_gap, time.monotonic()

    def tick(self) -> float:
        """Count the time since the last answer, and return the total."""
        last, self._last = self._last, time.monotonic()
        self.seconds += min(self._last - last, self._longest_gap)
        return self.seconds


def read_seats(objects: RunObjects, known: int = 0) -> list[Seat | None]:
    """Every seat, with None for one that cannot be read. The first `known` are read at once."""
    seats = objects.read_sound(map(seat_path, range(known)), Seat)
    for number in range(known, _MAX_SEATS):
        try:
            if (seat := objects.read(seat_path(number), Seat)) is None:
                break
            seats.append(seat)
        except FormatError as error:
            objects.warn(f"{error}; it is ignored")
            seats.append(None)
    return seats


@dataclass
class _Watched:
    seat: Seat
    silence: StoreClock


class Roster:
    """One island's heartbeat, and its view of the others'. A thread keeps both up to date."""

    def __init__(
        self, objects: RunObjects, name: str, lease: float, notes: Mapping[str, float | str]
    ) -> None:
        self._objects, self._lease, self._notes = objects, lease, notes
        self._own = Seat(name, secrets.token_bytes(8), lease=lease)
        self.seat = -1
        """This island's number, once it has one."""
        self._watched: dict[int, _Watched] = {}
        self._count = 0
        self._rival_beats: set[tuple[bytes, int]] = set()
        """What an earlier process of this name has written to the seat since this one took it."""
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._changes: dict[str, object] = {}
        self._beats = itertools.count(1)

    def sit(self) -> bool:
        """Take this name's seat or a new one, and start beating. False means try again."""
        if self._thread is not None:
            return True
        self._changes["left"] = False
        if self.seat < 0:
            seats = read_seats(self._objects)
            mine = [(n, s) for n, s in enumerate(seats) if s and s.name == self._own.name]
            if mine:
                self.seat, earlier = mine[0]
                self._own = replace(self._own, generation=earlier.generation + 1)
            elif self._objects.create(seat_path(len(seats)), self._next_beat()):
                self.seat = len(seats)
            else:
                return False
        self._beat()
        self.look()
        self._thread = threading.Thread(target=self._run, name="diloco-sparse-beat", daemon=True)
        self._thread.start()
        return True

    def say(
        self, *, round: int, needs_snapshot: bool = False, refused: str = "", urgent: bool = False
    ) -> None:
        """Change what the heartbeats say. If that is `urgent`, the next one is sent now."""
        before = dict(self._changes)
        self._changes.update(round=round, needs_snapshot=needs_snapshot, refused_snapshot=refused)
        if urgent and self._changes != before:
            self._wake.set()

    def note(self, **fields: object) -> None:
        """Change other fields of the `Seat`."""
        self._changes.update(fields)

    def leave(self, *, wait: bool = True) -> None:
        """Stop beating, after a last heartbeat that says so."""
        if (thread := self._thread) is not None:
            self._changes["left"], self._thread = True, None
            self._wake.set()
            if wait:
                thread.join(_GOODBYE_SECONDS)

    def look(self) -> None:
        """Read the seats."""
        seats = read_seats(self._objects, self._count)
        with self._lock:
            self._count = max(self._count, len(seats))
            for number, seat in enumerate(seats):
                self._watch(number, seat)

    def live(self) -> dict[int, Seat]:
        """The other islands that are beating, by seat."""
        with self._lock:
            return {
                number: each.seat
                for number, each in self._watched.items()
                if not each.seat.left and each.silence.seconds < max(each.seat.lease, self._lease)
            }

    def require_own_name(self) -> None:
        """Refuse to go on beside an older process of this name. One write may be a dead one's."""
        if len(self._rival_beats) > 1:
            raise MismatchError(
                f"another running island has the name {self._own.name!r}; give each its own"
            )

    def _watch(self, number: int, seat: Seat | None) -> None:
        if number == self.seat:
            if seat and seat.life != self._own.life and seat.generation <= self._own.generation:
                self._rival_beats.add((seat.life, seat.beat))
        elif (watched := self._watched.get(number)) and seat in (None, watched.seat):
            watched.silence.tick()
        elif seat is not None:
            self._watched[number] = _Watched(seat, StoreClock(1.5 * self._lease / BEATS))

    def _run(self) -> None:
        while True:
            self._wake.wait(self._lease / BEATS)
            self._wake.clear()
            leaving = self._thread is not threading.current_thread()
            # A round that needs the store names its errors. A pool cannot start at shutdown.
            with suppress(StoreError, RuntimeError):
                if not leaving:
                    self.look()
            with suppress(StoreError):
                self._beat()
            if leaving:
                return

    def _beat(self) -> None:
        self._objects.write(seat_path(self.seat), self._next_beat())

    def _next_beat(self) -> Seat:
        traffic = self._objects.traffic
        return replace(
            self._own,
            beat=next(self._beats),
            time=time.time(),
            sent=traffic.sent,
            received=traffic.received,
            notes=dict(self._notes),
            **self._changes,
        )
