"""What a run stores in its bucket, and how those objects are read and written.

An island uploads its update and then its **offer**. Once enough offers are there, any island may
close the round by creating its **record**. The first record stands, so there is one history.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import takewhile
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from diloco_sparse.errors import FormatError, MismatchError, logger
from diloco_sparse.store import RETRIES, Location, ObjectStore, Options, SetupError, at_once
from diloco_sparse.transport.quorum import RUN_ID_SIZE, Hello, Member, Terms, read_outer
from diloco_sparse.wire import envelope
from diloco_sparse.wire.communicator import Traffic
from diloco_sparse.wire.envelope import MAX_OVERHEAD, MessageId
from diloco_sparse.wire.primitives import Bytes, BytesLike, as_bytes, pack, unpack

T = TypeVar("T")
Natural = Annotated[int, Meta(ge=0, lt=2**48)]

VERSION = 4
"""Version 3 has no forks, and 2 no adoptions or origins. 1 also has other settings and updates."""
MANIFEST, SNAPSHOTS = "run", "latest"
_BY_ROUND = "log", "offers", "updates", "snapshots"
"""The folders whose objects' names begin with a round."""
_SMALL, _AT_ONCE, _MAX_SEATS = 2**24, 16, 4096
_FEW_TRIES = {"max_retries": 2, **RETRIES}
"""Callers try again for as long as they may wait. obstore's own tries cannot be interrupted."""


class Manifest(Struct, frozen=True):
    """What the run's first island found to be true. It is written once."""

    version: int
    run: bytes = b""
    first_round: Natural = 0
    settings: tuple[bytes, ...] = ()
    """The digest of the settings that all islands must share: one for each rank, if those pair."""
    fork: dict[str, float] | None = None
    """If the run began as a fork of another: what that one's islands had noted of its rounds."""


class Seat(Struct, frozen=True):
    """An island's heartbeat. Each name has one, which it overwrites."""

    name: str
    life: bytes
    """A random id of the process that holds the seat."""
    generation: Natural = 0
    """How many processes held it before."""
    beat: Natural = 0
    time: float = 0.0
    """When this was written, by the island's clock. No round depends on it."""
    lease: float = 0.0
    round: Natural = 0
    left: bool = False
    needs_snapshot: bool = False
    """Whether the island cannot get past its `round` by the log."""
    refused_snapshot: str = ""
    """The token of the newest snapshot, if the island could not load that."""
    sent: Natural = 0
    received: Natural = 0
    since: Natural = 0
    """The round at which this process had first caught up."""
    lacks_room: bool = False
    """Whether its last snapshot did not fit its disk."""
    notes: dict[str, float | str] = {}
    outlook: tuple[Natural, Natural, Natural] | None = None
    """If the island has planned its steps: what is left of that plan after `round`."""
    steps: Natural = 0
    """The inner steps that this process has taken."""
    origin: bytes = b""
    """The digest of the state with which the name first came, if that was untrained."""
    reached: Natural = 0
    """The furthest round of the processes that held it before."""
    is_late: bool = False
    """Whether its update keeps coming just after the rounds have closed."""
    stepped: float = 0.0
    """The `time` of its last inner step or catch-up."""
    step_seconds: float = 0.0

    @property
    def is_beating(self) -> bool:
        """Whether this heartbeat is recent, if the island's clock agrees with this machine's."""
        return not self.left and time.time() - self.time < self.lease


class Part(Struct, frozen=True, array_like=True):
    """One rank's update."""

    id: Annotated[bytes, Meta(max_length=32)]
    size: Natural

    def path(self, round: int) -> str:
        return f"updates/{round:012}-{self.id.hex()}"


class Offer(Struct, frozen=True, array_like=True):
    """An island's entry for a round. Its updates are in the bucket before it is."""

    name: str
    seat: Natural
    base: bytes
    """The digest of the island's shared state, over all its ranks."""
    seniority: Natural
    hello: bytes
    settings: bytes
    """The digest of the fixed settings, to which a user may add at any time."""
    outer: bytes
    slot: Natural
    """The slot whose dither the updates were made with."""
    parts: tuple[Part, ...]
    """There are none if the island has nothing to send."""

    def member(self, round: int) -> Member:
        hello = Hello.unpack(self.hello, self.name)
        if bool(hello.weight) != bool(self.parts):
            raise FormatError(f"the offer of {self.name!r} has a weight or an update, but not both")
        terms = Terms({"settings (digest)": self.settings.hex()}, self.outer)
        return Member(self.name, round, self.base, self.seniority, hello, terms, self.seat)


class StoredRecord(Struct, frozen=True, array_like=True):
    """All that decides one round. The first that is written for a round is the only one."""

    base: bytes = b""
    offers: tuple[Offer, ...] = ()
    """The round's members, in the order of their names."""
    outer: bytes = b""
    outliers: dict[str, float] = {}
    """The members whose updates are left out."""
    all_done: bool = False
    """Whether this only marks that all had finished. The round then has a further record."""
    total_bytes: Natural = 0
    """The size of all updates in this and the earlier rounds."""
    replay_from: Natural = 0
    """The earliest round from which the log alone is known to lead here."""
    time: float = 0.0
    adopted: Annotated[bytes, Meta(max_length=RUN_ID_SIZE)] = b""
    """In place of a path's first round: the id of the run that it holds, from `replay_from` on."""

    @property
    def names(self) -> set[str]:
        return {offer.name for offer in self.offers}

    @property
    def taken(self) -> list[Offer]:
        """The offers whose updates are averaged."""
        return [offer for offer in self.offers if offer.parts and offer.name not in self.outliers]


class Snapshot(Struct, frozen=True):
    """A whole copy of the shared state."""

    round: Natural
    token: Annotated[str, Meta(pattern="^[0-9a-f]{1,32}$")]
    pieces: tuple[Natural, ...]
    """How many objects each rank's part has."""
    total_bytes: Natural
    """That of the record before it."""
    is_deflated: bool = False

    def path(self, rank: int, piece: int) -> str:
        return f"snapshots/{self.round:012}-{self.token}-{rank}-{piece}"


def offer_path(round: int, sitting: int, seat: int) -> str:
    return f"offers/{round:012}-{sitting}-{seat}"


def record_path(round: int, sitting: int = 0) -> str:
    """`round` counts the earlier rounds, and `sitting` how often all have finished there."""
    return f"log/{round:012}-{sitting}"


def place_of(path: str) -> tuple[int, int]:
    """The round in an object's name, or -1, and the sitting if the object is a record."""
    found = re.match(r"\w+/(\d{12})-(\d{1,9}$)?", path)
    return (int(found[1]), int(found[2] or 0)) if found else (-1, 0)


class Log:
    """The objects of one run. A missing one reads as None, and a bad one raises `FormatError`.

    Each is sealed, and bound to its path and to the manifest.
    """

    def __init__(self, url: Location, key: bytes | None, options: Options = None) -> None:
        self.store = ObjectStore(url, {"retry_config": _FEW_TRIES, **(options or {})})
        self.traffic, self._lock = Traffic(), threading.Lock()
        self._key, self.seal_id, self.writer = key, b"", ""
        self.warn = cache(partial(logger.warning, "%s"))
        """Logs a warning once, however often the cause is met."""

    def require_create_only_puts(self) -> None:
        """Refuse a store that ignores the condition. Two islands could both close a round there."""
        if all(self.store.create("probe", b"") for _ in range(2)):
            raise SetupError(
                f"{self.store.name} overwrote an object in a create-only put, so it cannot "
                "carry rounds. Use a store that honours If-None-Match, as S3, Azure and GCS do"
            )

    def manifest(self) -> Manifest | None:
        """Read the manifest. From then on, every other object must be of its run."""
        try:
            message = as_bytes(self.store.read(MANIFEST, _SMALL))
            message_id, body = envelope.unwrap(message, self._key)
            manifest = unpack(body, Manifest, "manifest")
        except FileNotFoundError:
            return None
        except (FormatError, MismatchError) as error:
            raise type(error)(f"{self.describe(MANIFEST)}: {error}") from None
        if message_id.purpose != MANIFEST:
            raise FormatError(f"{self.describe(MANIFEST)} is not a run's manifest")
        if not 1 <= manifest.version <= VERSION:
            found = f"format version {manifest.version}"
            raise MismatchError(f"{self.store.name} has {found}, not 1 to {VERSION}")
        self.seal_id = manifest.run
        return manifest

    def is_used(self) -> bool:
        """Whether the path has anything that is written only after a manifest."""
        return any(map(self.store.listing, ("islands", *_BY_ROUND)))

    def settings(self, manifest: Manifest, rank: int) -> dict[str, str]:
        """What the islands have agreed on for a rank. It is empty if that has been lost."""
        name = b"".join(manifest.settings[rank : rank + 1]).hex()
        return self.read_sound(f"settings/{name}", dict[str, str]) or {}

    def start(self, manifest: Manifest) -> tuple[bytes, int]:
        """The id of the run that the path holds, and the round with which its log begins."""
        run, round = manifest.run, manifest.first_round
        while (first := self.peek(round)) and first.adopted and first.replay_from > round:
            run, round = first.adopted, first.replay_from
        # The record that is missing may have been an adoption.
        if not first and (last := self.peek(self.horizon(round)[0] - 1)) and last.offers:
            run = last.offers[0].member(0).hello.run or run
        return run, round

    def peek(self, round: int, sitting: int = 0) -> StoredRecord | None:
        return self.read_sound(record_path(round, sitting), StoredRecord)

    def record(self, round: int) -> tuple[int, StoredRecord | None]:
        """How often all islands have finished after `round` rounds, and the next round's record."""
        sitting = 0
        while (record := self.read(record_path(round, sitting), StoredRecord)) and record.all_done:
            sitting += 1
        return sitting, record

    def horizon(self, round: int) -> tuple[int, int]:
        """The furthest round and sitting, from `round` on, of which the bucket has any trace.

        A missing record is the end of the log only if nothing lies beyond it. A listing may lag,
        and any object may have expired, so all the other objects bear witness too.
        """
        listings = (self.store.listing(each, after=f"{each}/{round:012}") for each in _BY_ROUND)
        places = [place_of(entry["path"]) for listing in listings for entry in listing]
        rounds = [max(seat.round, seat.reached) for seat in self.seats().values()]
        rounds += [snapshot.round for snapshot in self.snapshots()]
        return max([(max([round, *rounds]), 0), *places])

    def seats(self) -> dict[int, Seat]:
        """The heartbeats by seat. Those count from 0, so none is missed if the listing lags."""
        numbers = (entry["path"].partition("/")[2] for entry in self.store.listing("islands"))
        listed = max((int(n) + 1 for n in numbers if n.isdecimal()), default=0)

        def read(number: int) -> Seat | None:
            return self.read_sound(f"islands/{number}", Seat)

        seats = list(at_once(read, range(min(listed, _MAX_SEATS)), _AT_ONCE))
        seats += takewhile(bool, map(read, range(len(seats), _MAX_SEATS)))
        return {number: seat for number, seat in enumerate(seats) if seat}

    def offers(self, round: int, sitting: int, seats: dict[int, Seat]) -> list[Offer]:
        """The sound offers that these islands have made for a round."""

        def read(number: int) -> Offer | None:
            path, name = offer_path(round, sitting, number), seats[number].name
            if offer := self.read_sound(path, Offer):
                with suppress(FormatError), self.naming(path):
                    if offer.member(round).name != name:
                        raise FormatError(f"it is by {offer.name!r}, in the seat of {name!r}")
                    read_outer(offer.outer)
                    return offer
            return None

        return list(filter(None, at_once(read, seats, _AT_ONCE)))

    def snapshots(self) -> list[Snapshot]:
        """The whole snapshots, the newest first."""
        return self.read_sound(SNAPSHOTS, list[Snapshot]) or []

    def read(self, path: str, kind: type[T], limit: int = _SMALL) -> T | None:
        with self.naming(path):
            return unpack(self._open(path, self.store.read(path, limit)), kind, "object")
        return None

    def read_sound(self, path: str, kind: type[T]) -> T | None:
        """The same, but a bad object reads as missing."""
        with suppress(FormatError):
            return self.read(path, kind)
        return None

    def download(self, path: str, limit: int, outwait: Callable[..., Any]) -> Bytes:
        """The body of an object that must be there, and that may have up to `limit` bytes."""
        with self.naming(path):
            return self._open(path, self.store.fetch(path, limit + MAX_OVERHEAD, outwait))
        raise FormatError(f"{self.describe(path)} is missing")

    def upload(self, path: str, body: BytesLike) -> None:
        self.store.upload(path, self._seal(path, body).data)

    def create(self, path: str, value: object) -> bool:
        """Write an object unless its path is taken. After False, only a read tells whose it is."""
        return self.store.create(path, self._seal(path, pack(value)).tobytes())

    def describe(self, path: str) -> str:
        return f"{self.store.name.rstrip('/')}/{path}"

    @contextmanager
    def naming(self, path: str) -> Iterator[None]:
        """Name an object in this block's errors, and warn of those. A missing one ends it."""
        try:
            yield
        except FileNotFoundError:
            return
        except (FormatError, MismatchError) as error:
            self.warn(flaw := f"{self.describe(path)} is damaged or foreign: {error}")
            raise FormatError(flaw) from None

    def _seal(self, path: str, body: BytesLike) -> Bytes:
        message = envelope.wrap(body, MessageId(path, 0, 0, self.writer, self.seal_id), self._key)
        with self._lock:
            self.traffic.sent += len(message)
        return message

    def _open(self, path: str, data: BytesLike) -> Bytes:
        with self._lock:
            self.traffic.received += len(data)
        message_id, body = envelope.unwrap(as_bytes(data), self._key)
        # Settings are written before the run has an id. The manifest names them by their digest.
        if message_id.base != self.seal_id and not path.startswith("settings/"):
            raise FormatError("it belongs to another run")
        if message_id.purpose != path:
            raise FormatError(f"it was written as {message_id.purpose!r}")
        return body
