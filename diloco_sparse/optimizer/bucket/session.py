"""An island's connection to its run's bucket, for which its ranks wait together."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, wait_exponential

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Manifest, Record, Seat
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import Roster
from diloco_sparse.bucket.settings import Bucket
from diloco_sparse.errors import FormatError, MismatchError, StoreError, WaitTimeoutError
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.protocol import admission, shared_config
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import SetupError
from diloco_sparse.wire.primitives import digest, pack

T = TypeVar("T")

_SHARED_ERRORS = FormatError, WaitTimeoutError, StoreError, MismatchError
"""The errors that all ranks raise if one does. A later one takes precedence."""
_FIRST_PAUSE, _GROWTH = 0.005, 1.3
LONGEST_PAUSE = 2.0
_PRECISION = "compressor's precision"


class Lockstep:
    """Runs work that uses the store, until the store lets it through or the deadline passes."""

    def __init__(self, ranks: RankGroup, deadline: Deadline, lease: float) -> None:
        self._ranks, self._deadline = ranks, deadline
        self._longest_pause = min(lease / 8, LONGEST_PAUSE)
        self._pause = _FIRST_PAUSE
        self.final: tuple[type[StoreError], ...] = ()
        """Errors that are not waited out. Mid-run there are none: even a key can be renewed."""

    def each(self, work: Callable[[], T], kind: Any) -> list[T]:
        """Run `work` on every rank, and return all results, which have the type `kind`."""
        if self._ranks.size == 1:
            return [self.outwait(work)]
        outcome: tuple[int, str, T | None]
        try:
            outcome = -1, "", self.outwait(work)
        except _SHARED_ERRORS as error:
            index = next(i for i, each in enumerate(_SHARED_ERRORS) if isinstance(error, each))
            outcome = index, str(error), None
        optional = None if kind is None else kind | None
        outcomes = self._ranks.all_gather(outcome, tuple[int, str, optional])  # type: ignore[valid-type]
        index, message, _ = max(outcomes, key=lambda each: each[0])
        if index >= 0:
            raise _SHARED_ERRORS[index](message)
        results: list[Any] = [result for *_, result in outcomes]
        return results

    def first(self, work: Callable[[], T], kind: Any) -> T:
        """Run `work` on the first rank, and return its result on all."""
        result: Any = self.each(lambda: None if self._ranks.rank else work(), kind)[0]
        return result  # type: ignore[no-any-return]

    def wait(self, cause: str) -> None:
        """Pause before the next poll, longer each time, or raise `WaitTimeoutError`."""
        with self._ranks.giving_up_together():
            self._deadline.check(cause)
        time.sleep(self._pause)
        self._pause = min(_GROWTH * self._pause, self._longest_pause)

    def note_progress(self) -> None:
        """Poll quickly again, as one change in the bucket is often followed by another."""
        self._pause = _FIRST_PAUSE

    def outwait(self, work: Callable[[], T]) -> T:
        """Run `work` on this rank alone."""

        def is_outwaited(error: BaseException) -> bool:
            if passing := isinstance(error, StoreError) and not isinstance(error, self.final):
                self._deadline.check(f"the store: {error}")
            return passing

        pauses = wait_exponential(_FIRST_PAUSE, self._longest_pause, _GROWTH)
        return Retrying(retry=retry_if_exception(is_outwaited), wait=pauses)(work)

    def refusing_bad_setups(self) -> "Lockstep":
        """A twin for the first contact, where a wrong URL or key is the user's to mend now."""
        twin = Lockstep(self._ranks, self._deadline, 8 * self._longest_pause)
        twin.final = (SetupError,)
        return twin


class Session:
    """The run's objects, who is there, and where this island stands in the log.

    Only the first rank uses the roster, and reads and writes the small objects.
    """

    def __init__(self, bucket: Bucket, island: Island) -> None:
        self.bucket, self.island = bucket, island
        self.objects = RunObjects(bucket.url, island.key, bucket.store_options, island.name)
        self.roster = Roster(self.objects, island.name, bucket.lease, bucket._notes)
        weakref.finalize(self, self.roster.leave, wait=False)
        self._manifest: Manifest | None = None
        self._round: int | None = None
        """The round to which the next two belong."""
        self.previous: Record | None = None
        """The record that led to it."""
        self.sitting = 0
        """How often all islands are known to have finished there."""
        self.ends_seen = 0
        """How many of those ends came before the island's unsent steps."""

    @property
    def first_round(self) -> int:
        assert self._manifest is not None
        return self._manifest.first_round

    def enter(self, steps: Lockstep) -> None:
        """Join the run, or check that this island still belongs to it, as after a load."""
        island, first_contact = self.island, steps.refusing_bad_setups()
        if self._manifest is None:
            self._manifest = self._admit(first_contact)
        if island.shared.ledger and island.private.run != self._manifest.run:
            raise MismatchError(
                f"{island.name!r} has trained in run {island.private.run.hex()}, and "
                f"{self.objects.store.name} holds run {self._manifest.run.hex()}. Give each run a "
                "path of its own, or start this island again with no state"
            )
        island.private.run = self._manifest.run
        if self._round != island.shared.round:
            self.find_place(steps)
        if not (plan := island.balance.plan).met:  # Before it sits: no seat may be seen without.
            self.roster.note(outlook=plan.outlook)
        while not (self.bucket.read_only or steps.first(self.roster.sit, bool)):
            steps.wait("a seat in the bucket")

    def read_plans(self, steps: Lockstep) -> dict[str, Outlook]:
        """Wait for as many islands as a round needs, and read the plans in their heartbeats."""
        round, needed, outlooks = self.island.shared.round, self.bucket.min_islands or 1, {}

        def look() -> list[Seat]:
            self.roster.look()
            return list(self.roster.live().values())

        while len(seats := steps.first(look, list[Seat])) + 1 < needed:
            steps.wait(f"more islands ({len(seats) + 1} of the {needed} needed are here)")
        for seat in seats:
            if seat.outlook and (said := Outlook(*seat.outlook)).is_valid:
                since = (round - seat.round) * said.period
                outlooks[seat.name] = said._replace(steps=max(said.steps - since, 0))
        return outlooks

    def advance(self, record: Record, round: int) -> None:
        """Learn that the island has taken this record, and so has come to `round`."""
        self._round, self.previous, self.sitting, self.ends_seen = round, record, 0, 0
        self.roster.note(round=round, outlook=self.island.balance.plan.outlook)
        self.roster.say(round=round)

    def find_place(self, steps: Lockstep) -> None:
        """Find the record that led to the island's round, which it came to by a load."""
        round, previous = self.island.shared.round, None
        patient_until = time.monotonic() + self.bucket.lease  # A read may lag behind a write.

        def look() -> Record | None:
            record = self.objects.record(round - 1)[1]
            if record is None and time.monotonic() > patient_until:
                raise MismatchError(
                    f"{self.island.name!r} has taken round {round}, which "
                    f"{self.objects.store.name} has no record of. To go on from this state, give "
                    "all islands a new path"
                )
            return record

        try:
            while round > self.first_round and not (previous := steps.first(look, Record | None)):
                steps.wait(f"the record of round {round}")
        except FormatError as error:
            self.objects.warn(f"{error}; this island is past it")
        self._round, self.previous, self.sitting, self.ends_seen = round, previous, 0, 0
        self.roster.say(round=round)

    def state_digest(self) -> bytes:
        """The digest of the shared state over all ranks."""
        return digest(*self.island.ranks.all_gather(self.island.shared.digest(), bytes))

    def _admit(self, steps: Lockstep) -> Manifest:
        """Read the run's manifest, or write it as the first island, and compare the settings."""
        island, objects, private = self.island, self.objects, self.island.private
        settings = self._settings()
        digests = tuple(island.ranks.all_gather(digest(pack(sorted(settings.items()))), bytes))
        path = formats.settings_path(digests[island.ranks.rank])
        store_settings = partial(objects.create, path, settings)
        if self.bucket.read_only:
            if not all(manifests := steps.each(objects.manifest, Manifest | None)):
                raise SetupError(f"{objects.store.name} holds no run")
        else:
            steps.first(objects.require_create_only_puts, None)
            run = private.run or private.proposed_run
            proposed = Manifest(formats.VERSION, run, island.shared.round, digests)
            while not all(manifests := steps.each(objects.manifest, Manifest | None)):
                steps.each(store_settings, bool)  # First, for the islands that start with this one.
                steps.first(lambda: objects.create(formats.MANIFEST, proposed), bool)
                steps.wait("the run's manifest")
        manifest = manifests[0]
        assert manifest is not None
        if manifest.settings != digests:
            steps.each(lambda: self._compare_settings(manifest), None)
        return manifest

    def _settings(self) -> dict[str, str]:
        # Unlike a heal, a snapshot does not carry the frozen parameters.
        constants = self.island.shared.constants_digest.hex()
        fixed = shared_config.SharedConfig.of(self.island).fixed
        return fixed | {"frozen parameters and buffers (digest)": constants}

    def _compare_settings(self, manifest: Manifest) -> None:
        """Refuse settings that differ from the stored ones in a way that matters."""
        rank = self.island.ranks.rank if len(manifest.settings) == self.island.ranks.size else 0
        paths = map(formats.settings_path, manifest.settings[rank : rank + 1])
        if not (stored := next(iter(self.objects.read_sound(paths, dict[str, str])), None)):
            raise MismatchError(f"the settings differ from those of {self.objects.store.name}")
        shared_config.follow_stored_run(self.island.shared, stored)
        own, theirs = shared_config.comparable([self._settings(), stored], manifest.version)
        if own.get(_PRECISION) == "'fp16'":  # It decodes alike, and older runs in FP16 say bf16.
            theirs[_PRECISION] = own[_PRECISION]
        if own != theirs:
            field = admission.first_difference(own, theirs)
            raise MismatchError(
                f"the islands differ in the {field}: {own.get(field, 'absent')} on "
                f"{self.island.name!r}, {theirs.get(field, 'absent')} in the run at "
                f"{self.objects.store.name}. A run with other settings needs a path of its own"
            )
