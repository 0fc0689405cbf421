"""`Bucket`, and an island's place in the run that one holds: how it joins, and catches up."""

import os
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import torch.distributed as dist

from diloco_sparse.errors import FormatError, MismatchError, require_number
from diloco_sparse.keys import KeySource, load_key
from diloco_sparse.store import SetupError, at_once
from diloco_sparse.transport import bucket_log, snapshots
from diloco_sparse.transport.base import Record, Replica, Standing, Update
from diloco_sparse.transport.bucket_log import (
    Log,
    Manifest,
    MaybeRecord,
    Offer,
    Part,
    Seat,
    Snapshot,
    StoredRecord,
    record_path,
    settings_path,
    update_path,
)
from diloco_sparse.transport.quorum import Quorum, comparable, difference
from diloco_sparse.transport.roster import Lockstep, Roster
from diloco_sparse.wire.primitives import Bytes, digest, pack

_MAX_NOTES, _MAX_NOTE, _AT_ONCE = 32, 256, 8
_LONGEST_REPLAY = 64
"""An island that is further behind a snapshot loads that, even if the log would do."""
_PRECISION = "compressor's precision"
_NOT_IN_VERSION_1 = (
    "format of updates",
    *(f"compressor's {key}" for key in ("adaptive", "spacings", "displacements")),
)
"""What is not compared with a run of format version 1. No update depends on these."""


@dataclass(frozen=True, eq=False)
class Bucket:
    """An object store or a shared folder through which islands run their rounds.

    Give it to `SparseDiLoCo` in place of a Manager. An island then needs no open port.

    Args:
        url: `s3://`, `az://` or `gs://` with a bucket and a path, or a folder. It holds one run.
        min_islands: How many islands a round needs. It is required, unless `read_only`.
        grace: Seconds for which a round that has enough islands waits for the other live ones.
        lease: Seconds without a heartbeat after which an island counts as gone.
        snapshot_every: The most rounds between two copies of the shared state in the bucket.
            Updates from before the last two copies are deleted.
        island_group: This island's ranks, if the model does not show them, as it does under FSDP2
            or when it is passed inside its DDP wrapper.
        read_only: Whether this island only follows the run by `catch_up`, and writes nothing.
        store_options: Keywords for obstore's `from_url`.
    """

    url: str | os.PathLike[str] = field(repr=False)
    _: KW_ONLY
    min_islands: int | None = None
    grace: float = 60.0
    lease: float = 30.0
    snapshot_every: int = 500
    island_group: dist.ProcessGroup | None = None
    read_only: bool = False
    store_options: Mapping[str, Any] | None = field(default=None, repr=False)
    _notes: dict[str, float | str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.url, str | os.PathLike):
            raise ValueError(f"url must be a store's URL or a folder, not {type(self.url)}")
        if self.min_islands is None and not self.read_only:
            raise ValueError(
                "Bucket needs min_islands, how many islands a round waits for, or the first to "
                "start would train alone. Pass the number of sites, or a majority of them"
            )
        for name in ["snapshot_every"] if self.read_only else ["min_islands", "snapshot_every"]:
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        require_number("grace", self.grace, 0)
        require_number("lease", self.lease, 0.1)

    def note(self, **values: float | str) -> None:
        """Add values to this island's heartbeats, for `diloco-sparse status`, such as `loss`."""
        notes = {k: v if isinstance(v, str) else float(v) for k, v in values.items()}
        too_long = any(len(f"{name}{value}") > _MAX_NOTE for name, value in notes.items())
        if too_long or len(self._notes | notes) > _MAX_NOTES:
            raise ValueError(f"an island has up to {_MAX_NOTES} notes of {_MAX_NOTE} characters")
        self._notes.update(notes)

    def check(self, key: KeySource = None) -> None:
        """Raise now if the store cannot carry rounds, or if its run has another key."""
        log = Log(self.url, load_key(key), self.store_options)
        log.require_create_only_puts()
        log.manifest()

    def sites(self, key: KeySource = None) -> list[Seat]:
        """The last heartbeat of each island that has been in the run."""
        log = Log(self.url, load_key(key), self.store_options)
        return list(log.seats().values()) if log.manifest() else []

    def settings(self, key: KeySource = None) -> dict[str, str]:
        """What the run's islands have agreed on, by label. It is empty if there is no run."""
        log = Log(self.url, load_key(key), self.store_options)
        return _stored_settings(log, manifest, 0) if (manifest := log.manifest()) else {}


class Session:
    """One rank's place in the log. Only the first rank uses the roster and the small objects."""

    def __init__(self, bucket: Bucket, replica: Replica, log: Log) -> None:
        self.bucket, self.replica, self.log = bucket, replica, log
        self.roster = Roster(log, replica.name, bucket.lease, bucket._notes)
        weakref.finalize(self, self.roster.leave, wait=False)
        self._manifest: Manifest | None = None
        self.run, self.first_round, self.round = b"", 0, -1
        self.previous: StoredRecord | None = None
        """The record that led to `round`."""
        self.sitting = 0
        """How often all islands are known to have finished after `round`."""
        self.ends_seen = 0
        """How many of those ends came before the island's unsent steps."""
        self.at_end: float | None = None
        """When `round` was last known to be the end of the log."""
        self.offered: set[tuple[Part, ...]] = set()
        """The updates that this process has offered for the next round."""
        self._updates: dict[Part, tuple[Bytes, Any]] = {}
        """This rank's part of the updates for the next round, as far as they have been checked."""

    def enter(self, steps: Lockstep) -> None:
        """Join the run, or check that this island still belongs to it, as after a load."""
        standing, origin = self.replica.standing(), b""
        if self._manifest is None:
            steps.final = (
                SetupError,
            )  # Mid-run even a wrong login is outwaited: it may be renewed.
            self._manifest = self._open(steps)
            steps.final = ()
        if (standing.run, standing.round) != (self.run, self.round):
            self._find_run(steps, standing)
            if not (standing.slots or self.bucket.read_only or self.at_end):
                origin = self.base(steps)
                self._require_same_experiment(steps, origin)
            self._find_place(steps)
            self.at_end = None
        self.roster.says.setdefault(
            "outlook", standing.outlook
        )  # No seat is seen without its plan.
        while not (self.bucket.read_only or steps.first(partial(self.roster.sit, origin), bool)):
            steps.wait("a seat in the bucket")

    def base(self, steps: Lockstep) -> bytes:
        """The digest of the shared state over all ranks."""
        return digest(*steps.ranks.all_gather(self.replica.standing().base, bytes))

    def advance(self, record: StoredRecord | None, round: int) -> None:
        """Learn that the island has come to `round`, by this record."""
        self.round, self.previous, self.sitting, self.ends_seen = round, record, 0, 0
        self.offered, self._updates = set(), {}
        self.roster.say(round)
        self.roster.says["outlook"] = self.replica.standing().outlook

    def add_own(self, update: Update) -> Part:
        part = Part(digest(self.replica.standing().base, update.body), len(update.body))
        self._updates[part] = update.body, update.decoded
        return part

    def fetch(self, steps: Lockstep, offers: Iterable[Offer]) -> dict[str, str]:
        """Download what these offers name. Returns the flaws that any rank found, by island."""
        ranks, standing = steps.ranks, self.replica.standing()

        def flaw_of(offer: Offer) -> str:
            if len(offer.parts) != ranks.size:
                return f"{offer.name!r} has {len(offer.parts)} ranks"
            if (part := offer.parts[ranks.rank]) in self._updates:
                return ""
            path = update_path(self.round, part)
            try:
                body = self.log.download(path, min(part.size, standing.max_update), steps.outwait)
                with self.log.naming(path):
                    if digest(standing.base, body) != part.id:
                        raise FormatError(f"it is not the update that {offer.name!r} offered")
                    self._updates[part] = body, self.replica.decode(body)
            except FormatError as error:
                return str(error)
            return ""

        wanted = [offer for offer in offers if offer.parts]
        by_rank = steps.each(lambda: list(at_once(flaw_of, wanted, _AT_ONCE)), list[str])
        pairs = (pair for flaws in by_rank for pair in zip(wanted, flaws, strict=True))
        return {offer.name: flaw for offer, flaw in pairs if flaw}

    def as_record(self, stored: StoredRecord, rank: int) -> Record:
        """The round that a record describes. `fetch` must have found no flaw in its offers."""
        members = [offer.member(self.round) for offer in stored.offers]
        quorum = Quorum(members, (), stored.outliers, stored.outer)
        weights, updates = quorum.participants.weights, self._updates
        taken = [Update(o.name, weights[o.name], *updates[o.parts[rank]]) for o in stored.taken]
        return Record(quorum, taken)

    def catch_up(self, steps: Lockstep) -> bool:
        """Follow the log to its end, and return whether the others finished without the island."""
        start, obstacle, refused = self.round, "", dict[str, int]()
        while True:
            try:
                sitting, record = steps.first(self._next_record, tuple[int, MaybeRecord])
                if record is None:
                    break
                if record.adopted:
                    self._find_run(steps, self.replica.standing())
                    steps.wait("the round that the log begins with")
                elif self.round > start or not self._load_snapshot(steps, _LONGEST_REPLAY, refused):
                    self._replay(steps, record)
                    steps.note_progress()
            except FormatError as error:
                if not self._load_snapshot(steps, 0, refused):
                    self._ask_for_snapshot(steps, str(error), obstacle == str(error), refused)
                obstacle = str(error)
        is_news, self.ends_seen, self.at_end = sitting > self.ends_seen, sitting, time.monotonic()
        self.roster.says.setdefault("since", self.round)
        self.roster.say(self.round)
        if self.round > start:
            self.roster.beat_now()
        return is_news and not steps.first(partial(self._ended_with_it, self.round, sitting), bool)

    def _open(self, steps: Lockstep) -> Manifest:
        """Read the run's manifest, or write it as the first island, and compare the settings."""
        log, standing, settings = self.log, self.replica.standing(), self.replica.settings({})
        digests = tuple(steps.ranks.all_gather(digest(pack(sorted(settings.items()))), bytes))
        if not self.bucket.read_only:
            steps.first(log.require_create_only_puts, None)

        def read() -> Manifest | None:
            manifests = steps.each(log.manifest, Manifest | None)
            return manifests[0] if all(manifests) else None

        while not (manifest := read()):
            if self.bucket.read_only:
                raise SetupError(f"{log.store.name} holds no run")
            if not steps.first(lambda: any(map(log.store.listing, ("log", "islands"))), bool):
                # The settings come first, for the islands that start with this one.
                path = settings_path(digests[steps.ranks.rank])
                steps.each(partial(log.create, path, settings), bool)
                proposed = Manifest(bucket_log.VERSION, standing.run, standing.round, digests)
                steps.first(partial(log.create, bucket_log.MANIFEST, proposed), bool)
                steps.wait("the run's manifest")
            elif not steps.patiently(read, "the run's manifest"):
                raise MismatchError(
                    f"{log.describe(bucket_log.MANIFEST)} was deleted or has expired, and a run "
                    "that began anew there would mix with the old one. Give all islands a new path"
                )
        if manifest.settings != digests:
            rank = steps.ranks.rank * (len(manifest.settings) == steps.ranks.size)
            steps.each(partial(self._require_same_settings, manifest, rank), None)
        return manifest

    def _require_same_settings(self, manifest: Manifest, rank: int) -> None:
        name = self.log.store.name
        if not (stored := _stored_settings(self.log, manifest, rank)):
            raise MismatchError(f"the settings differ from those of {name}")
        own, theirs = comparable([self.replica.settings(stored), stored])
        for label in _NOT_IN_VERSION_1 if manifest.version == 1 else ():
            own[label] = theirs[label] = ""
        if own.get(_PRECISION) == "'fp16'":  # It decodes alike, and older runs in FP16 say bf16.
            theirs[_PRECISION] = own[_PRECISION]
        if own != theirs:
            cause = difference(own, f"on {self.replica.name!r}", theirs, f"in the run at {name}")
            raise MismatchError(f"{cause}. A run with other settings needs a path of its own")

    def _find_run(self, steps: Lockstep, standing: Standing) -> None:
        """Learn the path's run. Until it has a round, that is the most trained island's."""
        log, manifest = self.log, self._manifest
        assert manifest is not None

        def claim_path() -> bool:
            """The record competes with that of the first round, so only one of them stands."""
            path = record_path(self.first_round, 0)
            if log.horizon(self.first_round) > (self.first_round, 0):
                return False
            if is_free := not log.read_sound([path], StoredRecord)[0]:
                log.create(path, StoredRecord(adopted=standing.run, replay_from=standing.round))
            return is_free

        may_claim = bool(standing.slots) and not self.bucket.read_only
        while True:
            self.run, self.first_round = steps.first(lambda: log.start(manifest), tuple[bytes, int])
            is_ours = self.run == standing.run or not self.first_round
            if not (may_claim and is_ours and standing.round > self.first_round):
                break
            # If the path is not free, another island may just have claimed it. So look once more.
            may_claim = steps.first(claim_path, bool)
            steps.wait("the round that the log begins with")
        if standing.slots and standing.run != self.run:
            raise MismatchError(
                f"{self.replica.name!r} has trained in run {standing.run.hex()}, and "
                f"{log.store.name} holds run {self.run.hex()}. Give each run a path of its own, "
                "or start this island again with no state"
            )
        self.replica.join(self.run)

    def _require_same_experiment(self, steps: Lockstep, origin: bytes) -> None:
        """Refuse an island with no state that would take an earlier experiment for its own."""
        log, first_round = self.log, self.first_round
        assert self._manifest is not None
        knows_origins = self._manifest.version > 2

        def objection() -> str:
            round, _ = log.horizon(first_round)
            paths = [record_path(first_round, 0), record_path(max(round - 1, 0), 0)]
            first, last = log.read_sound(paths, StoredRecord)
            if round == first_round and not (first and first.taken):
                return ""
            origins = {seat.origin for seat in log.seats().values() if seat.origin}
            origins |= {first.base} if first and not first_round else set()
            if last and not last.total_bytes:  # They only compared weights.
                return ""
            if origins and origin not in origins:
                return "a run that began with other weights"
            sitting, record = log.record(round)
            finished = knows_origins and not record and self._ended_with_it(round, sitting)
            return f"a run that {self.replica.name!r} has finished" if finished else ""

        def seated() -> list[Seat]:
            return [seat for seat in log.seats().values() if not seat.left]

        def is_running() -> bool:
            seats = steps.first(seated, list[Seat])
            return any(seat.round > first_round and seat not in before for seat in seats)

        if held := steps.first(objection, str):
            before = steps.first(seated, list[Seat])
            if not (before and steps.patiently(is_running, "a trained island")):
                raise MismatchError(
                    f"{log.store.name} holds {held}. Give a new experiment a path of its own. To "
                    "go on with that run, load a checkpoint, or start a site that has one first"
                )

    def _ended_with_it(self, round: int, sitting: int) -> bool:
        """Whether all have finished after `round`, the last time with an island of this name."""
        paths = [record_path(round, sitting - 1)] if sitting else []
        marks = self.log.read_sound(paths, StoredRecord)
        return any(mark and self.replica.name in mark.names for mark in marks)

    def _find_place(self, steps: Lockstep) -> None:
        """Find the record that led to the island's round, which it came to by a load."""
        log, round, previous = self.log, self.replica.standing().round, None

        def look() -> StoredRecord | None:
            return steps.first(lambda: log.record(round - 1)[1], MaybeRecord)

        try:
            if round > self.first_round and not (previous := look()):
                is_behind = steps.first(lambda: log.horizon(round) > (round, 0), bool)
                if not (is_behind or (previous := steps.patiently(look, f"round {round}"))):
                    raise MismatchError(
                        f"{self.replica.name!r} has taken round {round}, which {log.store.name} "
                        "has no record of. To go on from this state, give all islands a new path"
                    )
        except FormatError as error:
            log.warn(f"{error}; this island is past it")
        self.advance(previous, round)

    def _next_record(self) -> tuple[int, StoredRecord | None]:
        if self.round < self.first_round:
            raise FormatError(f"the log begins after round {self.first_round}")
        sitting, record = self.log.record(self.round)
        if record is None and self.log.horizon(self.round) > (self.round, sitting):
            if (found := self.log.record(self.round)) != (sitting, None):  # It has just come.
                return found
            raise FormatError(f"{self.log.describe(record_path(self.round, sitting))} is missing")
        return sitting, record

    def _replay(self, steps: Lockstep, stored: StoredRecord) -> None:
        """Take a record's round, or raise `FormatError` and change nothing."""
        name = self.replica.name
        if stored.base != self.base(steps):
            if any(steps.ranks.all_gather(self.replica.standing().reloaded, bool)):
                raise MismatchError(
                    f"{name!r} loaded weights after round {self.round} that the other islands do "
                    "not have; load the same weights on every island"
                )
            raise FormatError(f"round {self.round + 1} builds on other weights than these")
        if flaws := self.fetch(steps, stored.taken):
            raise FormatError("; ".join(flaws.values()))
        if self.at_end and {o.parts for o in stored.taken if o.name == name} - self.offered:
            # A process of this name has died since that offer, or else it still writes.
            look = partial(
                steps.first, partial(self.roster.require_own_name, is_suspect=True), None
            )
            steps.patiently(look, f"another island with the name {name!r} to fall silent")
        self.replica.take(self.as_record(stored, steps.ranks.rank))
        self.advance(stored, self.round + 1)

    def _load_snapshot(self, steps: Lockstep, ahead: int, refused: dict[str, int]) -> bool:
        """Load the newest sound snapshot that is over `ahead` rounds ahead, if there is one."""
        for snapshot in steps.first(self.log.snapshots, list[Snapshot]):
            if snapshot.round <= self.round + ahead or snapshot.token in refused:
                continue
            try:
                with steps.ranks.failing_together():
                    entry = self.replica.read(snapshots.download(self.log, snapshot, steps))
            except FormatError as error:
                self.log.warn(f"the snapshot of round {snapshot.round} is not used: {error}")
                continue
            finally:
                refused[snapshot.token] = snapshot.round  # None is tried twice.
            self.replica.take(entry)
            self._find_place(steps)
            return True
        return False

    def _ask_for_snapshot(
        self, steps: Lockstep, obstacle: str, is_repeated: bool, refused: Mapping[str, int]
    ) -> None:
        """An object that only lags is there at the second look."""
        if is_repeated and self.bucket.read_only:
            raise FormatError(f"{obstacle}, and no snapshot leads past that")
        if is_repeated and ("damaged" in obstacle or "missing" in obstacle):
            self.log.warn(f"{obstacle}; a snapshot is needed")
        before = dict(self.roster.says)
        newest = max(reversed([*refused]), key=refused.__getitem__, default="")
        self.roster.say(self.round, needs_snapshot=True, refused=newest)
        if self.roster.says != before:
            self.roster.beat_now()
        steps.wait(f"a snapshot from another island, because {obstacle}")


def _stored_settings(log: Log, manifest: Manifest, rank: int) -> dict[str, str]:
    paths = map(settings_path, manifest.settings[rank : rank + 1])
    return next(iter(log.read_sound(paths, dict[str, str])), None) or {}
