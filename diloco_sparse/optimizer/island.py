"""One rank of an island: the one way in which its shared state moves on, and how it catches up.

A live round, a replay and a copy all end in `Island.apply`.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.compress.chunks import Param
from diloco_sparse.errors import FormatError, MismatchError, WaitTimeoutError, logger
from diloco_sparse.optimizer import heal
from diloco_sparse.optimizer.fragment import Accepted
from diloco_sparse.optimizer.heal import Copy, Heal
from diloco_sparse.optimizer.live_model import LiveModel
from diloco_sparse.optimizer.outer import SGD_SETTINGS, Outer
from diloco_sparse.optimizer.pace import Balance
from diloco_sparse.optimizer.parts import Whole
from diloco_sparse.optimizer.propose import OwnUpdate
from diloco_sparse.optimizer.report import HealKind
from diloco_sparse.optimizer.state import Guard, last_update, update_id
from diloco_sparse.store import start_daemon
from diloco_sparse.transport.base import Deadline, Record, Standing, Stopwatch, Transport
from diloco_sparse.transport.quorum import Member, Outlook, Terms, read_outer
from diloco_sparse.wire import payload, pytree
from diloco_sparse.wire.communicator import Traffic
from diloco_sparse.wire.payload import Payload
from diloco_sparse.wire.primitives import Bytes, digest, pack

_STALENESS_BEFORE_MEETING = 4
"""Steps from before an island met its run, as after a restart, may have missed this many syncs."""
_RELAXED_CAPTURE = 2


class Options(NamedTuple):
    """The arguments of `SparseDiLoCo` that rounds read."""

    key: bytes | None
    max_wait: float
    reject_outliers: bool
    max_staleness: int | None


class Island:
    """The objects that last from round to round. A transport knows it as a `Replica`."""

    def __init__(
        self, model: LiveModel, transport: Transport, balance: Balance, options: Options
    ) -> None:
        self.model, self.shared, self.private = model, model.shared, model.private
        self.transport, self.ranks, self.balance = transport, transport.ranks, balance
        self.options, self.key, self.guard = options, options.key, Guard()
        self.late_work = LateWork(model, options.max_staleness)
        self.whole = Whole(self.shared, self.ranks)
        self.fixed = self._fixed_settings()
        """What must be the same on every island, as text by label."""
        self.files: Mapping[str, bytes] = {}
        self.clock, self.reported = Stopwatch(), Traffic()
        self.healed: HealKind | None = None
        """These three keep what goes into the next report, as a catch-up has none of its own."""
        self._own: OwnUpdate | None = None
        self._taken: list[tuple[HealKind, bool]] = []
        """Of the catch-up under way: each entry's kind, and whether it brought constants."""

    @property
    def name(self) -> str:
        return self.private.name

    @property
    def stretches(self) -> bool:
        """Whether updates differ from movements. What `alpha` keeps would be stretched again."""
        return self.shared.fragment.outer.is_own and not self.private.loop.alpha

    def apply(
        self, entry: Record | Copy, own: OwnUpdate | None, alpha: float = 0.0, *, live: bool = False
    ) -> None:
        """Move the shared state on by a round or to a copy, and keep the residual true to that."""
        shared, self.private.progress.untouched = self.shared, {}
        if isinstance(entry, Copy):
            shared.fragment.accept(self._account(last_update(entry.ledger, self.name), own, live))
            shared.load(entry.state, entry.ledger)
            self.private.undo_to = None
            return
        taken = (update for update in entry.updates if update.island == self.name)
        ids = (update.id or update_id(shared.digest(), update.body) for update in taken)
        accepted = self._account(next(ids, last_update(shared.ledger, self.name)), own, live)
        settings = read_outer(entry.quorum.outer) if entry.quorum.outer else None
        if settings and not live:  # The island's own scheduler has stood still.
            shared.fragment.outer.adopt(settings)
        with shared.fragment.outer.using(settings):
            shared.commit(entry.updates, accepted, alpha)

    def _account(self, taken: bytes, own: OwnUpdate | None, live: bool) -> Accepted | None:
        """Prepare the residual for a history in which `taken` is this island's last update.

        The residual is all that the island moved, less what the shared weights took of it. So no
        update is counted twice, whichever islands committed it.
        """
        shared, private = self.shared, self.private
        if taken == (last := last_update(shared.ledger, self.name)):
            return None
        if own is None or (proposal := own.find(taken)) is None:
            if taken == private.undo_to:  # A fork: only this island committed its last update.
                for residual in private.residuals:
                    residual.undo()
            else:  # An old checkpoint, whose residual has been sent since, or a long fork.
                private.reset(shared.params)
            private.undo_to = None
            return None
        index, self.late_work.missed = shared.fragment_index, 0
        private.compressor_state |= proposal.state
        private.undo_to = last
        for residual in private.residuals:
            residual.last = ()
        private.usual[index] = own.movement.remembered(private.usual[index])
        private.progress.note_taken(proposal.surplus.preparation.decays)
        keeps_overlap = live and own.in_flight and self.options.max_staleness != 0
        return Accepted(proposal.surplus, proposal.transfer, keeps_overlap)

    def catch_up(self, own: OwnUpdate | None, deadline: Deadline) -> bool:
        """Take what the island has missed, on all ranks, and return whether there was any."""
        start, too_late, self._own, self._taken = self.shared.round, False, own, []
        try:
            with self.clock("heal"):
                too_late = self.transport.catch_up(self, deadline)
        except (MismatchError, FormatError, WaitTimeoutError):  # All ranks raise these together.
            self._resume_training(start, too_late)
            raise
        self._resume_training(start, too_late)
        self.late_work.has_met |= self.transport.has_log or bool(self._taken)
        return bool(self._taken)

    def take(self, entry: Record | Heal) -> None:
        shared, own = self.shared, self._own
        if isinstance(entry, Record):
            shared.fragment.outer.check_settings(read_outer(entry.quorum.outer or b""))
            if own is not None and (paces := entry.quorum.paces):  # It may never be a member.
                pace = max(self.ranks.all_gather(own.pace, float))
                self.balance.follow(self.name, paces | ({self.name: pace} if pace else {}))
            entry = Heal([entry])
        is_copy = any(isinstance(each, Copy) for each in entry.entries)
        records = (each for each in entry.entries if isinstance(each, Record))
        payloads = [update.decoded for record in records for update in record.updates]
        for fragment in shared.fragments:
            fragment.make_room(payloads)
        # An untrained island that needs a copy has set out from other weights than the run's.
        if not self._taken and (shared.ledger or not is_copy):
            self.late_work.set_aside()
        with self.guard.changing():
            for each in entry.entries:
                self.apply(each, own)
            heal.install_rest(shared, self.transport, entry)
            self._taken.append(("copy" if is_copy else "replay", bool(entry.constants)))
            if own is not None:
                own.withdraw()

    def _resume_training(self, start: int, too_late: bool) -> None:
        """Give the model the newest shared weights, and on top of them its own late steps."""
        progress, behind, self._own = self.private.progress, self.shared.round - start, None
        if too_late and progress.unsent:
            logger.warning("%r drops its last steps: the others have finished", self.name)
            self.late_work.aside = None
        elif not self._taken:
            return
        with self.guard.changing():
            has_constants = any(constants for _, constants in self._taken)
            self.model.restart(frozen=any(self.ranks.all_gather(has_constants, bool)))
            self.late_work.restore()
            self.private.missed += max(behind, 0)
            if self.transport.has_log and not progress.unsent:  # Otherwise the others are waiting.
                progress.steps = 0
        self.model.watch.note_versions()
        if self._taken:
            self.healed = min(kind for kind, _ in self._taken)
            why = f"was {behind} rounds behind" if behind > 0 else "had other weights"
            logger.warning("%r %s: it took a %s", self.name, why, self.healed)

    def follow_plans(self, outlooks: Mapping[str, Outlook]) -> None:
        """Spread this island's steps by the plans that the islands have after the last round."""
        others = {name: each for name, each in outlooks.items() if name != self.name}
        period, fragments = self.balance.period, len(self.shared.fragments)
        self.balance.plan.follow(others, self.shared.round * period, period, fragments)

    def standing(self) -> Standing:
        shared, private = self.shared, self.private
        return Standing(
            round=shared.round,
            base=shared.digest(),
            run=private.run or private.proposed_run,
            slots=shared.slots(),
            active=private.active,
            reloaded=shared.reloaded,
            outlook=self.balance.plan.outlook,
            step_seconds=self.balance.step_seconds,
            weights=shared.size,
            max_update=shared.fragment.max_payload,
        )

    def decode(self, body: Bytes) -> Payload:
        return self.shared.fragment.decode(body)

    def write(self, receiver: Member | None) -> Iterator[Bytes]:
        return heal.write(self.shared, self.transport, receiver)

    def read(self, pieces: Iterator[Bytes]) -> Heal:
        return heal.read(self.shared, self.transport, pieces)

    def start_aside(self, work: Callable[[], Any], name: str, holds: bool = False) -> Future[Any]:
        aside = self.shared.fragment.storage.aside()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def run() -> Any:
            if gpu is not None:  # Each thread has its own current device.
                torch.cuda.set_device(gpu)
            if gpu is not None and torch.version.cuda:  # Or its waits spoil a CUDA graph's capture.
                mode = ctypes.c_int(_RELAXED_CAPTURE)
                ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            with aside:
                return work()

        future = start_daemon(run, name)
        self.guard.readers += [future] if holds else []
        return future

    def join(self, run: bytes) -> None:
        self.private.run = run

    def terms(self) -> Terms:
        fixed = dict(self.fixed)  # These come first, and `require_same` has the last word.
        for label, outer in self.labelled_outers():
            fixed |= {f"{label} {key}": value for key, value in outer.describe().items()}
            fixed[f"{label} grouping (digest)"] = digest(pack([*outer.group_of.values()])).hex()
        return Terms(fixed | self.fixed, pytree.flatten(self.shared.fragment.outer.settings())[0])

    def settings(self, stored: Mapping[str, str]) -> dict[str, str]:
        """A fresh island that was given no outer optimizer takes the SGD of a stored run."""
        for label, outer in self.labelled_outers():
            if outer.is_own and not self.shared.ledger and stored.get(f"{label} class") == "SGD":
                texts = {key: stored.get(f"{label} {key}", "").lower() for key in SGD_SETTINGS}
                try:
                    read = msgspec.json.Decoder(float | bool).decode
                    outer.follow({key: read(text) for key, text in texts.items()})
                except msgspec.MsgspecError as error:
                    raise FormatError(f"malformed stored outer settings: {error}") from None
        # Unlike a heal, a snapshot does not carry the frozen parameters.
        constants = self.shared.constants_digest.hex()
        return {"frozen parameters and buffers (digest)": constants} | self.terms().fixed

    def labelled_outers(self) -> list[tuple[str, Outer]]:
        if len(outers := self.shared.outers) == 1:
            return [("outer optimizer's", outers[0])]
        return [(f"outer optimizer {index}'s", outer) for index, outer in enumerate(outers)]

    def _fixed_settings(self) -> dict[str, str]:
        """Describe all that would make two islands' rounds differ, except for the outer step."""
        shared, rule = self.shared, self.shared.fragment.compressor
        fixed = {"format of updates": str(payload.VERSION)} | rule.labels()
        fixed["number of ranks"] = str(self.ranks.size)
        fixed["number of fragments"] = str(len(shared.fragments))
        for name, param in shared.params.items():
            fixed[f"shape of {name!r}"] = shards.describe(param.parameter)
        for name, parameter in shared.frozen.items():
            fixed[f"shape of frozen {name!r}"] = shards.describe(parameter)
        for name, buffer in shared.buffers.items():
            fixed[f"type of buffer {name!r}"] = f"{buffer.spec.dtype} {list(buffer.spec.shape)}"
        fixed["order of tensors (digest)"] = digest(pack([*shared.params, *shared.buffers])).hex()
        fixed["setting reject_outliers"] = str(self.options.reject_outliers)
        return fixed | ({"setting balance_steps": "True"} if self.balance.enabled else {})


class _Aside(NamedTuple):
    moved: dict[Param, Tensor]
    """`local - anchor`, in temporary files."""
    unsent: set[int]
    round: int
    last_update: bytes


class LateWork:
    """Keeps what an island has trained while the others closed rounds without it.

    The movement is put on top of the new anchor and proposed again from there. So no update is ever
    decoded against weights that it was not made for.
    """

    def __init__(self, model: LiveModel, max_staleness: int | None) -> None:
        self._model, self._shared, self._private = model, model.shared, model.private
        self._max_staleness, self.has_met = max_staleness, False
        self.aside: _Aside | None = None
        self.missed = 0
        """How many rounds the movement has missed in earlier catch-ups."""

    def set_aside(self) -> None:
        """Copy the movement, because the model is about to be given newer shared weights."""
        shared, unsent = self._shared, self._private.progress.unsent
        if self._max_staleness != 0 and unsent:
            moved = {param: _movement(param) for param in shared.params.values()}
            last = last_update(shared.ledger, self._private.name)
            self.aside = _Aside(moved, set(unsent), shared.round, last)

    def restore(self) -> None:
        """Add the movement to the model, if it is still of use. All ranks call this together."""
        aside, self.aside = self.aside, None
        keeps = aside is not None and self._is_usable(aside)
        if all(self._model.ownership.ranks.all_gather(keeps, bool)) and aside is not None:
            with self._model.committing(None):
                for param, moved in aside.moved.items():
                    param.local.copy_(moved.add_(param.local.cpu()))  # A GPU may have no room.
            self._private.progress.unsent |= aside.unsent

    def _is_usable(self, aside: _Aside) -> bool:
        shared, name = self._shared, self._private.name
        missed, self.missed = self.missed + max(shared.round - aside.round, 0), 0
        if last_update(shared.ledger, name) != aside.last_update:
            return False  # A round has taken an update of this island, which may hold the movement.
        syncs = self._max_staleness or (math.inf if self.has_met else _STALENESS_BEFORE_MEETING)
        if missed > syncs * len(shared.fragments):
            cause = "which is more than max_staleness allows"
            logger.warning("%r drops steps that have missed %d rounds, %s", name, missed, cause)
            return False
        self.missed = missed
        return True


def _movement(param: Param) -> Tensor:
    """A 16-bit parameter set out from the rounded anchor, and that rounding is not movement."""
    anchor = param.anchor.to("cpu", param.local.dtype)
    room, _ = pytree.Spec.of(param.name, anchor if anchor.itemsize > 4 else param.anchor).mapped()
    return torch.sub(param.local.to("cpu", torch.float32), anchor, out=room)
