"""`Bucket`, and an island's place in the run that one holds: how it joins, and catches up."""

import math
import os
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, reduce
from typing import Any

import torch.distributed as dist

from diloco_sparse.errors import FormatError, MismatchError, require_count, require_number
from diloco_sparse.keys import KeySource, load_key
from diloco_sparse.store import SetupError, at_once
from diloco_sparse.transport import bucket_log, snapshots
from diloco_sparse.transport.base import Bid, Record, Replica, Standing, Update
from diloco_sparse.transport.bucket_log import Log, Manifest, Offer, Part, Seat, StoredRecord
from diloco_sparse.transport.quorum import Participants, Quorum, comparable, difference
from diloco_sparse.transport.roster import Lockstep, Roster
from diloco_sparse.wire.primitives import Bytes, digest, pack

_MAX_NOTES, _MAX_NOTE, _AT_ONCE = 32, 256, 8
_LONGEST_REPLAY = 64
"""An island that is further behind a snapshot loads that, even if the log would do."""
_MOST_LOOKS = 16
"""How often a reader looks for an object that it needs, which may only lag: for over a second."""
_PRECISION = "compressor's precision"
_NOT_IN_VERSION_1 = [f"compressor's {key}" for key in ("adaptive", "spacings", "displacements")]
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
        until: If `read_only`, the round at which `catch_up` stops.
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
    until: float = math.inf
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
            require_count(name, getattr(self, name), 1)
        if self.until != math.inf and not self.read_only:
            raise ValueError("until needs read_only. To go on from an earlier round, fork the run")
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
        return log.settings(manifest, 0) if (manifest := log.manifest()) else {}


class Session:
    """One rank's place in the log. Only the first rank uses the roster and the small objects."""

    def __init__(self, bucket: Bucket, replica: Replica, log: Log, steps: Lockstep) -> None:
        self.bucket, self.replica, self.log, self.steps = bucket, replica, log, steps
        steps.final = (SetupError,)
        self.manifest = self._open()
        steps.final = ()  # Mid-run even a wrong login is outwaited: it may be renewed.
        self.roster = roster = Roster(log, replica.name, bucket.lease, bucket._notes)
        weakref.finalize(self, roster.leave, wait=False)
        self.snapshots = snapshots.Snapshots(replica, roster, steps.ranks, bucket.snapshot_every)
        self.run, self.first_round, self.round = b"", 0, -1
        self.previous: StoredRecord | None = None
        """The record that led to `round`."""
        self.sitting = 0
        """How often all islands are known to have finished after `round`."""
        self.ends_seen = 0
        """How many of those ends came before the island's unsent steps."""
        self.at_end: float | None = None
        """When `round` was last known to be the end of the log."""
        self._uploaded: set[tuple[Part, ...]] = set()
        """The updates that this process has offered for the next round."""
        self._base = b""
        """The digest that this rank's updates are bound to, as `base` last found it."""
        self._updates: dict[tuple[Part, ...], tuple[Bytes, Any]] = {}
        """This rank's part of the updates for the next round, as far as they have been checked."""

    def enter(self, steps: Lockstep) -> None:
        """Join the run, or check that this island still belongs to it, as after a load."""
        self.steps, standing, origin = steps, self.replica.standing(), b""
        if (standing.run, standing.round) != (self.run, self.round):
            self._find_run(standing)
            if not (standing.slots or self.bucket.read_only or self.at_end):
                # A fork has its own start, so the weights with which islands come tell nothing.
                origin = self.base() if self.manifest.fork is None else b""
                self._require_same_experiment(origin)
            self._find_place()
            self.at_end = None
        while not (self.bucket.read_only or steps.first(partial(self.roster.sit, origin), bool)):
            steps.wait("a seat in the bucket")

    def base(self) -> bytes:
        """The digest of the shared state over all ranks."""
        self._base = self.whole.digest() if self.whole else self.replica.standing().base
        return digest(*self._of_ranks(self._base))

    def digests(self, settings: Mapping[str, str]) -> tuple[bytes, ...]:
        return self._of_ranks(digest(pack(sorted(settings.items()))))

    def advance(self, record: StoredRecord | None, round: int) -> None:
        """Learn that the island has come to `round`, by this record."""
        self.round, self.previous, self.sitting, self.ends_seen = round, record, 0, 0
        self._uploaded, self._updates = set(), {}
        standing, says = self.replica.standing(), self.roster.says
        says.update(round=round, outlook=standing.outlook, needs_snapshot=False)
        says.update(step_seconds=standing.step_seconds)

    def add_own(self, bid: Bid, among: Participants) -> tuple[Part, ...]:
        """Make and keep this rank's update, and return the parts that make up the island's."""
        _, _, body, decoded, _ = bid.propose(among)
        parts = tuple(self.steps.ranks.all_gather(Part(digest(self._base, body), len(body)), Part))
        self._updates[parts], bid.bodies[self._id(parts)] = (body, decoded), body
        return parts

    def post(self, offer: Offer) -> None:
        """Upload every rank's update, and only then the offer that names them."""
        steps, path = self.steps, bucket_log.offer_path(self.round, self.sitting, offer.seat)
        steps.first(self.roster.require_own_name, bool)
        if offer.parts and offer.parts not in self._uploaded:
            part, (body, _) = offer.parts[steps.ranks.rank], self._updates[offer.parts]
            steps.each(lambda: self.log.upload(part.path(self.round), body), None)
            self._uploaded.add(offer.parts)
        steps.first(lambda: self.log.upload(path, pack(offer)), None)
        if self.round == self.first_round:  # Who started with this one may be unseen yet.
            steps.first(self.roster.look, dict[int, Seat])
        steps.note_progress()

    def fetch(self, offers: Iterable[Offer]) -> dict[str, str]:
        """Download what these offers name. Returns the flaws that any rank found, by island."""
        steps, ranks, whole = self.steps, self.steps.ranks, self.whole
        limit = whole.max_update() if whole else self.replica.standing().max_update

        def load(offer: Offer, rank: int) -> tuple[Bytes, Any]:
            path = (part := offer.parts[rank]).path(self.round)
            body = self.log.download(path, min(part.size, limit), steps.outwait)
            with self.log.naming(path):
                if digest(self._base, body) != part.id:
                    raise FormatError(f"it is not the update that {offer.name!r} offered")
                return body, (whole or self.replica).decode(body)

        def flaw_of(offer: Offer) -> str:
            count, read = len(offer.parts), partial(load, offer)
            if count != ranks.size and not whole:
                return f"{offer.name!r} has {count} ranks"
            try:
                if offer.parts not in self._updates:
                    found = whole.join(count, read) if whole else read(ranks.rank)
                    self._updates[offer.parts] = found
            except FormatError as error:
                return str(error)
            return ""

        wanted = [offer for offer in offers if offer.parts]
        by_rank = steps.each(lambda: list(at_once(flaw_of, wanted, _AT_ONCE)), list[str])
        pairs = (pair for flaws in by_rank for pair in zip(wanted, flaws, strict=True))
        return {offer.name: flaw for offer, flaw in pairs if flaw}

    def as_record(self, stored: StoredRecord) -> Record:
        """The round that a record describes. `fetch` must have found no flaw in its offers."""
        members = [offer.member(self.round) for offer in stored.offers]
        quorum = Quorum(members, (), stored.outliers, stored.outer)
        weights, taken = quorum.participants.weights, []
        for offer in stored.taken:
            name, (body, decoded) = offer.name, self._updates[offer.parts]
            if self.whole:  # An island's buffers are its first rank's, which only the first reads.
                buffers = self.steps.ranks.all_gather(decoded.buffers, dict[int, bytes])[0]
                decoded = decoded._replace(buffers=buffers)
            taken.append(Update(name, weights[name], body, decoded, self._id(offer.parts)))
        return Record(quorum, taken)

    def catch_up(self) -> bool:
        """Follow the log to its end, and return whether the others finished without the island."""
        steps, start, looks, tried = self.steps, self.round, 0, dict[str, int]()
        while True:
            try:
                sitting, record = steps.first(self._next_record, tuple[int, StoredRecord | None])
                if record is None:
                    break
                if record.adopted:
                    self._find_run(self.replica.standing())
                    steps.wait("the round that the log begins with")
                elif self.round > start or not self._load_snapshot(_LONGEST_REPLAY, tried):
                    self._replay(record)
                looks = 0
            except FormatError as error:
                if (looks := looks + 1) > _MOST_LOOKS and self.bucket.read_only:
                    raise FormatError(f"{error}, and no snapshot leads past that") from None
                if not self._load_snapshot(0, tried):
                    newest = max(reversed([*tried]), key=tried.__getitem__, default="")
                    self.roster.tell(needs_snapshot=True, refused_snapshot=newest)
                    steps.wait(f"a snapshot from another island, because {error}")
        is_news, self.ends_seen, self.at_end = sitting > self.ends_seen, sitting, time.monotonic()
        self.roster.says.setdefault("since", self.round)
        self.roster.says["stepped"] = time.time()  # It may hang before its next step.
        self.roster.tell(needs_snapshot=False)
        return is_news and not steps.first(partial(self._ended_with_it, self.round, sitting), bool)

    def _of_ranks(self, own: bytes) -> tuple[bytes, ...]:
        """Each rank's digest. For a whole island, the first rank speaks."""
        return tuple(self.steps.ranks.all_gather(own, bytes)[: 1 if self.whole else None])

    def _id(self, parts: Sequence[Part]) -> bytes:
        """The id of the island's update, or in a run that pairs ranks, that of this rank's."""
        ids = [part.id for part in parts]
        return reduce(digest, ids) if self.whole else ids[self.steps.ranks.rank]

    def _open(self) -> Manifest:
        """Read the run's manifest, or write it as the first island, and compare the settings."""
        log, steps, ranks = self.log, self.steps, self.steps.ranks
        standing = self.replica.standing()
        if not self.bucket.read_only:
            steps.first(log.require_create_only_puts, None)

        def read() -> Manifest | None:
            manifests = steps.each(log.manifest, Manifest | None)
            return manifests[0] if all(manifests) else None

        manifest = read()
        is_paired = manifest and (len(manifest.settings) > 1 or manifest.version == 1)
        self.whole: Any = not is_paired and self.replica.whole.unite() and self.replica.whole
        """The island's `Whole`, unless the run pairs each rank with the same one of the others."""
        digests = self.digests(settings := self._settings({}))
        while not (manifest := manifest or read()):
            if self.bucket.read_only:
                raise SetupError(f"{log.store.name} holds no run")
            if not steps.first(log.is_used, bool):
                # The settings come first, for the islands that start with this one.
                create = partial(log.create, f"settings/{digests[ranks.rank % len(digests)].hex()}")
                (steps.first if self.whole else steps.each)(partial(create, settings), bool)
                proposed = Manifest(bucket_log.VERSION, standing.run, standing.round, digests)
                steps.first(partial(log.create, bucket_log.MANIFEST, proposed), bool)
                steps.wait("the run's manifest")
            elif not steps.patiently(read, "the run's manifest"):
                raise MismatchError(
                    f"{log.describe(bucket_log.MANIFEST)} was deleted or has expired, or a fork "
                    "has not ended. A new run would mix with the old one, so use a new path"
                )
        if manifest.settings != digests:
            steps.each(partial(self._require_same_settings, manifest), None)
        return manifest

    def _settings(self, stored: Mapping[str, str]) -> dict[str, str]:
        own = self.replica.settings(stored)
        return self.whole.settings(own) if self.whole else own

    def _require_same_settings(self, manifest: Manifest) -> None:
        name, ranks = self.log.store.name, self.steps.ranks
        rank = ranks.rank if len(manifest.settings) == ranks.size else 0
        if not (stored := self.log.settings(manifest, rank)):
            raise MismatchError(f"the settings differ from those of {name}")
        own, theirs = comparable([self._settings(stored), stored])
        for label in ("format of updates", *_NOT_IN_VERSION_1) if manifest.version == 1 else ():
            own[label] = theirs[label] = ""
        if own.get(_PRECISION) == "'fp16'":  # It decodes alike, and older runs in FP16 say bf16.
            theirs[_PRECISION] = own[_PRECISION]
        if self.whole:  # Older runs name the sharding even of a lone rank.
            theirs |= {k: t.split(" as [")[0] for k, t in theirs.items() if k.startswith("shape")}
        if own != theirs and not (self.whole and ranks.rank):
            why = self.replica.whole.obstacle or "the run began with ranks that pair one to one"
            there = f"in the run at {name}"
            cause = difference(own, f"on {self.replica.name!r}", theirs, there, f"as {why}")
            raise MismatchError(f"{cause}. A run with other settings needs a path of its own")

    def _find_run(self, standing: Standing) -> None:
        """Learn the path's run. Until it has a round, that is the most trained island's."""
        log, steps = self.log, self.steps
        adoption = StoredRecord(adopted=standing.run, replay_from=standing.round)

        def claim_path(first: int) -> bool:
            """The record competes with that of the first round, so only one of them stands."""
            if is_free := log.horizon(first) == (first, 0) and not log.peek(first):
                log.create(bucket_log.record_path(first), adoption)
            return is_free

        may_claim = bool(standing.slots) and not self.bucket.read_only
        while True:
            run, first = steps.first(lambda: log.start(self.manifest), tuple[bytes, int])
            if not (may_claim and (run == standing.run or not first) and standing.round > first):
                break
            # If the path is not free, another island may just have claimed it. So look once more.
            may_claim = steps.first(partial(claim_path, first), bool)
            steps.wait("the round that the log begins with")
        if standing.slots and standing.run != run:
            raise MismatchError(
                f"{self.replica.name!r} has trained in run {standing.run.hex()}, and "
                f"{log.store.name} holds run {run.hex()}. Give each run a path of its own, "
                "or start this island again with no state"
            )
        self.run, self.first_round = run, first
        self.replica.join(run)

    def _require_same_experiment(self, origin: bytes) -> None:
        """Refuse an island with no state that would take an earlier experiment for its own."""
        log, steps, first_round = self.log, self.steps, self.first_round

        def objection() -> str:
            round, _ = log.horizon(first_round)
            first, last = log.peek(first_round), log.peek(round - 1)
            if round == first_round and not (first and first.taken):
                return ""
            if last and not last.total_bytes:  # They only compared weights.
                return ""
            origins = {seat.origin for seat in log.seats().values() if seat.origin}
            origins |= {first.base} if first and not first_round else set()
            if origins and origin not in origins:
                return "a run that began with other weights"
            sitting, record = log.record(round)
            if record or self.manifest.version < 3 or not self._ended_with_it(round, sitting):
                return ""
            return f"a run that {self.replica.name!r} has finished"

        def seated() -> list[Seat]:
            seats = steps.first(log.seats, dict[int, Seat]).values()
            return [seat for seat in seats if not seat.left]

        def is_running() -> bool:
            return any(seat.round > first_round and seat not in before for seat in seated())

        held, before = steps.first(objection, str), seated()
        if held and not (bool(before) and steps.patiently(is_running, "a trained island")):
            raise MismatchError(
                f"{log.store.name} holds {held}. Give a new experiment a path of its own. To "
                "go on with that run, load a checkpoint, or start a site that has one first"
            )

    def _ended_with_it(self, round: int, sitting: int) -> bool:
        """Whether all have finished after `round`, the last time with an island of this name."""
        mark = self.log.peek(round, sitting - 1) if sitting else None
        return mark is not None and self.replica.name in mark.names

    def _find_place(self) -> None:
        """Find the record that led to the island's round, which it came to by a load."""
        log, steps, round, previous = self.log, self.steps, self.replica.standing().round, None
        look = partial(steps.first, lambda: log.record(round - 1)[1], StoredRecord | None)
        with suppress(FormatError):  # The island is past a damaged record.
            if round > self.first_round and not (previous := look()):
                is_behind = steps.first(lambda: log.horizon(round) > (round, 0), bool)
                if not (is_behind or (previous := steps.patiently(look, f"round {round}"))):
                    raise MismatchError(
                        f"{self.replica.name!r} has taken round {round}, which {log.store.name} "
                        "has no record of. To go on from this state, give all islands a new path"
                    )
        self.advance(previous, round)

    def _next_record(self) -> tuple[int, StoredRecord | None]:
        log, round = self.log, self.round
        if round < self.first_round:
            raise FormatError(f"the log begins after round {self.first_round}")
        if round >= self.bucket.until:
            return 0, None
        sitting, record = found = log.record(round)
        is_lost = record is None and log.horizon(round) > (round, sitting)
        if is_lost and (found := log.record(round)) == (sitting, None):  # It may just have come.
            raise FormatError(f"{log.describe(bucket_log.record_path(round, sitting))} is missing")
        return found

    def _replay(self, stored: StoredRecord) -> None:
        """Take a record's round, or raise `FormatError` and change nothing."""
        steps, name = self.steps, self.replica.name
        if stored.base != self.base():
            if any(steps.ranks.all_gather(self.replica.standing().reloaded, bool)):
                raise MismatchError(
                    f"{name!r} loaded weights after round {self.round} that the other islands do "
                    "not have; load the same weights on every island"
                )
            raise FormatError(f"round {self.round + 1} builds on other weights than these")
        if flaws := self.fetch(stored.taken):
            raise FormatError("; ".join(flaws.values()))
        is_seated = self.at_end and not self.bucket.read_only
        if is_seated and {o.parts for o in stored.taken if o.name == name} - self._uploaded:
            # A process of this name has died since that offer, or else it still writes.
            look = partial(self.roster.require_own_name, is_suspect=True)
            if steps.patiently(lambda: steps.first(look, bool), f"another {name!r} to fall silent"):
                self.log.warn(f"a second process has the name {name!r}, and will be refused")
        self.replica.take(self.as_record(stored))
        self.advance(stored, self.round + 1)
        steps.note_progress()

    def _load_snapshot(self, ahead: int, tried: dict[str, int]) -> bool:
        """Load the newest sound snapshot that is over `ahead` rounds ahead, if there is one."""
        until = self.bucket.until
        for snapshot in self.steps.first(self.log.snapshots, list[bucket_log.Snapshot]):
            if not self.round + ahead < snapshot.round <= until or snapshot.token in tried:
                continue
            tried[snapshot.token], ranks = snapshot.round, self.steps.ranks
            pieces = partial(snapshots.download, self.log, snapshot, self.steps)
            try:
                with ranks.failing_together():
                    if self.whole and max(len(snapshot.pieces), ranks.size) > 1:
                        entry = self.whole.read(list(map(pieces, range(len(snapshot.pieces)))))
                    else:
                        entry = self.replica.read(pieces(ranks.rank))
            except FormatError as error:
                self.log.warn(f"the snapshot of round {snapshot.round} is not used: {error}")
            else:
                self.replica.take(entry)
                self._find_place()
                return True
        return False
