"""Brings the islands that are behind, or on the losing side of a fork, to the state that stands.

A donor that still has the missed rounds sends those, and the laggard replays them. Otherwise it
sends a copy of the shared state. Nothing is used until all of it has arrived and been checked.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import DiLoCoError, FormatError
from diloco_sparse.exchange.group import Group
from diloco_sparse.exchange.link import Link
from diloco_sparse.optimizer import parcel
from diloco_sparse.optimizer.history import Record
from diloco_sparse.optimizer.ledger import Ledger
from diloco_sparse.optimizer.meeting import MAX_WEIGHT, MIN_WEIGHT, Meeting, Member, read_settings
from diloco_sparse.optimizer.outer import Settings
from diloco_sparse.optimizer.parcel import Parcel
from diloco_sparse.optimizer.report import HealKind
from diloco_sparse.optimizer.state import Offer, State, check_tensors
from diloco_sparse.wire import tree
from diloco_sparse.wire.buffers import Bytes, as_bytes, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.envelope import Place

logger = logging.getLogger("diloco_sparse")

_Install = Callable[[], list[Settings]]
"""Moves the shared state to the donor's, and returns each outer optimizer's final settings."""
_BYTES_PER_WEIGHT, _SLACK = 64, 2**30
"""Room in a heal for state that a fresh island lacks. Momentum and AdamW take 12 bytes a weight."""


class _Note(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    kind: HealKind
    ours: bytes
    """The skeleton of the shared state, or of what a replay needs beside the rounds."""
    users: dict[str, bytes]
    """The skeleton of each state that the user registered with the Manager."""


class Heal:
    """One island's part in a heal: donor, laggard or bystander."""

    def __init__(self, state: State, link: Link, meeting: Meeting, key: bytes | None) -> None:
        self._state, self._link, self._key = state, link, key
        parameters = [*(w.parameter for w in state.weights.values()), *state.frozen.values()]
        parameters += state.borrowed.values()
        self._sharded = list(filter(shards.is_sharded, parameters))
        # The live model of an island that has just failed may not be fit to copy.
        fit = [m for m in meeting.leaders if not (m.greeting.trouble or m.name in meeting.outliers)]
        donors = fit or meeting.leaders
        pairs = [(donors[i % len(donors)], m) for i, m in enumerate(meeting.laggards)]
        self._laggards = [laggard for donor, laggard in pairs if donor.name == state.name]
        self._me = next(member for member in meeting.members if member.name == state.name)
        self._donor = next((donor for donor, laggard in pairs if laggard is self._me), None)

    def transfer(self, group: Group) -> Parcel | None:
        """Move the parcels, in step with every island. Returns this island's, if it needs one."""
        streams = {
            laggard.rank: parcel.send(self._prepare(laggard), _place(self._me, laggard), self._key)
            for laggard in self._laggards
        }

        def arrivals() -> Iterator[Bytes]:
            while True:
                messages = {rank: next(stream, as_bytes(b"")) for rank, stream in streams.items()}
                received = group.swap(messages, parcel.MAX_MESSAGE)
                if received is None:
                    return
                if self._donor is not None:
                    yield received[self._donor.rank]

        messages, received = arrivals(), None
        if self._donor is not None:
            place = _place(self._donor, self._me)
            received = parcel.receive(messages, place, self._key, self._limit())
        for _ in messages:  # Other heals may take longer.
            pass
        return received

    def apply(
        self, received: Parcel, offers: Iterable[Offer], moving: Callable[[], None]
    ) -> HealKind:
        """Move to the donor's state. `moving` is called once nothing can be refused any more."""
        assert self._donor is not None
        state, before = self._state, self._state.round
        note = unpack(received.note, _Note, "heal")
        ours = tree.unflatten(note.ours, received.tensors)
        with _checking(self._donor):
            ledger, install = (self._replay if note.kind == "replay" else self._copy)(ours)
        copied = note.users if note.kind == "copy" else {}
        users = {
            key: tree.unflatten(bones, received.tensors, self._sharded)
            for key, bones in copied.items()
        }
        with state.changing():
            moving()
            state.settle(ledger, offers)
            settings = install()
            self._load_users(users or self._with_own_tensors(note.users, received.tensors))
            for outer, final in zip(state.outers, settings, strict=True):
                outer.adopt(final)
            state.restart()
            state.missed += max(state.round - before, 0)
        if state.digest() != self._donor.place.base:
            raise FormatError(f"the heal from {self._donor.name!r} did not lead to its state")
        logger.warning(
            "%r %s: it took a %s from %r",
            state.name,
            f"was {state.round - before} rounds behind"
            if state.round > before
            else f"had other weights after round {before}",
            note.kind,
            self._donor.name,
        )
        return note.kind

    def _prepare(self, laggard: Member) -> Parcel:
        state = self._state
        records = state.history.since(laggard.place.base)
        # On a tiny model the log can outweigh the anchor and the momentum.
        replay = bool(records) and sum(record.nbytes for record in records) < 8 * state.size
        if replay:
            ours = {
                "rounds": torch.frombuffer(bytearray(pack(records)), dtype=torch.uint8),
                "ledger": pack(state.ledger),
                "settings": [tree.flatten(outer.settings())[0] for outer in state.outers],
            }
        else:
            ours = state.shared()
            if laggard.greeting.constants != self._me.greeting.constants:
                ours["fixed"] = self._fixed()
        skeleton, tensors = tree.flatten(ours, "shared")
        users = {}
        for key, (bones, theirs) in self._flat_users().items():
            users[key] = bones
            tensors |= {path: t for path, t in theirs.items() if not replay or _is_setting(path, t)}
        return Parcel(pack(_Note("replay" if replay else "copy", skeleton, users)), tensors)

    def _replay(self, ours: Mapping[str, Any]) -> tuple[Ledger, _Install]:
        state = self._state
        records = unpack(tensor_bytes(ours["rounds"]), list[Record], "missed rounds")
        final = [read_settings(settings) for settings in ours["settings"]]
        for outer, settings in zip(state.outers, final, strict=True):
            outer.check_settings(settings)
        for ahead, record in enumerate(records):
            fragment = state.fragments[(state.round + ahead) % len(state.fragments)]
            fragment.outer.check_settings(read_settings(record.settings))
            for update in record.updates:
                if not MIN_WEIGHT <= update.weight <= MAX_WEIGHT:
                    raise ValueError(f"an update has a weight of {update.weight}")
                fragment.decode(as_bytes(update.body))

        def install() -> list[Settings]:
            for record in records:
                state.fragment.outer.adopt(read_settings(record.settings))
                state.commit(record.updates, state.shares(record.updates, None), None, alpha=0.0)
            return final

        return unpack(ours["ledger"], Ledger, "ledger"), install

    def _copy(self, ours: Mapping[str, Any]) -> tuple[Ledger, _Install]:
        ledger, fixed = self._state.check_shared(ours), ours.get("fixed", {})
        if fixed:
            check_tensors("fixed tensor", fixed, self._fixed())

        def install() -> list[Settings]:
            self._state.load_shared(ours, ledger)
            for name, tensor in self._fixed().items():
                if name in fixed:
                    tensor.copy_(fixed[name])
            return [saved["settings"] for saved in ours["outer"]]

        return ledger, install

    def _fixed(self) -> dict[str, Tensor]:
        """What no round carries unless it changes."""
        frozen = {name: shards.local(parameter) for name, parameter in self._state.frozen.items()}
        return frozen | {name: buffer.live.data for name, buffer in self._state.buffers.items()}

    def _with_own_tensors(
        self, skeletons: Mapping[str, bytes], settings: dict[str, Tensor]
    ) -> dict[str, Any]:
        """A replay brings the donor's single values, such as a learning rate, and no more."""
        users = {}
        for key, (_, tensors) in self._flat_users().items():
            try:
                users[key] = tree.unflatten(skeletons[key], tensors | settings, self._sharded)
            except (KeyError, FormatError):
                logger.warning("%r keeps its own state %r after a replay", self._state.name, key)
        return users

    def _flat_users(self) -> dict[str, tuple[bytes, dict[str, Tensor]]]:
        flat = {}
        for key, value in self._link.user_state().items():
            try:
                flat[key] = tree.flatten(value, f"state {key!r}")
            except TypeError as error:
                logger.error("a heal leaves out one of %r's states: %s", self._state.name, error)
        return flat

    def _load_users(self, users: Mapping[str, Any]) -> None:
        with ExitStack() as stack:
            for outer in self._state.outers:  # If it is registered too, it would load lossily.
                stack.enter_context(outer.protected())
            self._link.load_user_state(users)

    def _limit(self) -> int:
        weights = self._state.size + sum(p.numel() for p in self._state.frozen.values())
        own = [tensor for _, tensors in self._flat_users().values() for tensor in tensors.values()]
        return _BYTES_PER_WEIGHT * weights + sum(tensor.nbytes for tensor in own) + _SLACK


def _is_setting(path: str, tensor: Tensor) -> bool:
    """Whether a registered tensor is a single value that describes no parameter's past.

    Adam's `step` lies under the optimizer's "state", and must stay with the moments that it counts.
    """
    return tensor.numel() == 1 and not re.search(r"\['state'\]\[.+\]\[", path)


def _place(donor: Member, laggard: Member) -> Place:
    """A heal leads from one laggard's state to the donor's, and is good for nothing else."""
    base = digest(donor.place.base, laggard.place.base, laggard.name.encode())
    return msgspec.structs.replace(donor.place, purpose="heal", base=base, part=0)


@contextmanager
def _checking(donor: Member) -> Iterator[None]:
    try:
        yield
    except (
        AttributeError,
        LookupError,
        DiLoCoError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FormatError(f"the heal from {donor.name!r} is malformed: {error!r}") from None
