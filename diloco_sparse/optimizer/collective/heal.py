"""Brings the islands that are behind, or on the losing side of a fork, to the canonical state.

A donor that still has the missed rounds sends those, and the receiver replays them. Otherwise it
sends a copy of the shared state. Nothing is used until all of it has arrived and been checked.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import DiLoCoError, ExchangeError, FormatError
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.optimizer.fragment.outer import Settings
from diloco_sparse.optimizer.protocol import state_transfer
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import MAX_WEIGHT, MIN_WEIGHT, Member, Quorum, names
from diloco_sparse.optimizer.protocol.shared_config import read_settings
from diloco_sparse.optimizer.protocol.state_transfer import Package
from diloco_sparse.optimizer.report import HealKind
from diloco_sparse.optimizer.state.ledger import Ledger
from diloco_sparse.optimizer.state.replay_log import Record
from diloco_sparse.wire import pytree
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, as_bytes, digest, pack, tensor_bytes, unpack

logger = logging.getLogger("diloco_sparse")
_Install = Callable[[], list[Settings]]
"""Moves the shared state to the donor's, and returns each outer optimizer's final settings."""
_BYTES_PER_WEIGHT, _SLACK = 64, 2**30
"""Room in a heal for state that a fresh island lacks. Momentum and AdamW take 12 bytes a weight."""
_MALFORMED = (AttributeError, LookupError, DiLoCoError, RuntimeError, TypeError, ValueError)


class UserState:
    """Splits the registered states into skeletons and tensors, and puts them together again.

    A heal by copy carries all of them. A heal by replay carries only single values, such as a
    learning rate, and the receiver keeps its own larger tensors.
    """

    def __init__(self, island: Island, coordinator: Coordinator) -> None:
        self._island, self._coordinator, shared = island, coordinator, island.shared
        parameters: list[Tensor] = [param.parameter for param in shared.params.values()]
        parameters += [*shared.frozen.values(), *shared.borrowed.values()]
        self._sharded = list(filter(shards.is_sharded, parameters))

    def flatten(self, *, only_settings: bool = False) -> tuple[dict[str, bytes], dict[str, Tensor]]:
        """This island's skeletons by key, and their tensors by path."""
        skeletons: dict[str, bytes] = {}
        tensors: dict[str, Tensor] = {}
        for key, state in self._coordinator.user_state().items():
            try:
                skeletons[key], found = pytree.flatten(state, f"state {key!r}")
            except TypeError as error:
                raise ValueError(f"no heal could carry what the Manager holds: {error}") from None
            tensors |= {p: t for p, t in found.items() if not only_settings or _is_setting(p, t)}
        return skeletons, tensors

    def unflatten(
        self, skeletons: Mapping[str, bytes], tensors: dict[str, Tensor]
    ) -> dict[str, Any]:
        """A donor's states, from all of its tensors."""
        return {k: pytree.unflatten(each, tensors, self._sharded) for k, each in skeletons.items()}

    def with_settings(
        self, skeletons: Mapping[str, bytes], settings: dict[str, Tensor]
    ) -> dict[str, Any]:
        """A donor's states, from its single values and this island's larger tensors."""
        (own, tensors), states = self.flatten(), {}
        for key in own:
            try:
                states[key] = pytree.unflatten(skeletons[key], tensors | settings, self._sharded)
            except (KeyError, FormatError):
                logger.warning("%r keeps its own state %r after a replay", self._island.name, key)
        return states

    def load(self, states: Mapping[str, Any]) -> None:
        with ExitStack() as stack:
            # An outer optimizer that is registered too would cast its state as it loads.
            for outer in self._island.shared.outers:
                stack.enter_context(outer.protected())
            self._coordinator.load_user_state(states)


def _is_setting(path: str, tensor: Tensor) -> bool:
    """Whether a registered tensor is a single value that describes no parameter's past.

    Adam's `step` lies under the optimizer's "state", and must stay with the moments that it counts.
    """
    return tensor.numel() == 1 and not re.search(r"\['state'\]\[.+\]\[", path)


class HealDeferred(ExchangeError):
    """A heal has to wait. Every island raises this together, so even a process group can retry."""


class _Contents(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """What a heal's tensors are."""

    kind: HealKind
    shared: bytes
    """The skeleton of the shared state, or of the rounds to replay."""
    users: dict[str, bytes]
    """The skeleton of each state that the user registered with the Manager."""


class Heal:
    """One island's part in a heal, as a donor, a receiver or a bystander."""

    def __init__(self, island: Island, quorum: Quorum, users: UserState) -> None:
        if any(member.hello.overlapping for member in quorum.members):
            behind = names(quorum.behind)
            raise HealDeferred(f"{behind} must be healed first, which waits for the inner steps")
        self._island, self._shared, self._users = island, island.shared, users
        # The live model of an island that has just sat out may not be fit to copy.
        sound = [
            member
            for member in quorum.up_to_date
            if not member.hello.nonfinite_tensor and member.name not in quorum.outliers
        ]
        donors = sound or quorum.up_to_date
        pairs = [(donors[i % len(donors)], member) for i, member in enumerate(quorum.behind)]
        self._me = next(member for member in quorum.members if member.name == island.name)
        self._receivers = [receiver for donor, receiver in pairs if donor is self._me]
        self._donor = next((donor for donor, receiver in pairs if receiver is self._me), None)

    def run(self, peers: Communicator, own: OwnUpdate) -> HealKind | None:
        """Send or receive in step with all islands, and return how this one was healed."""
        key = self._island.key
        streams = {
            each.rank: state_transfer.send(self._package(each), _message_id(self._me, each), key)
            for each in self._receivers
        }

        def arrivals() -> Iterator[Bytes]:
            while True:
                messages = {rank: next(stream, as_bytes(b"")) for rank, stream in streams.items()}
                received = peers.all_to_all(messages, state_transfer.MAX_MESSAGE)
                if received is None:
                    return
                if self._donor is not None:
                    yield received[self._donor.rank]

        messages, package = arrivals(), None
        if self._donor is not None:
            message_id = _message_id(self._donor, self._me)
            package = state_transfer.receive(messages, message_id, key, self._size_limit())
        for _ in messages:  # Other islands' heals may take longer.
            pass
        if self._donor is None or package is None:
            return None
        return self._apply(self._donor, package, own)

    def _package(self, receiver: Member) -> Package:
        """What the donor sends to one receiver."""
        shared = self._shared
        records = shared.replay_log.since(receiver.message_id.base)
        # On a tiny model the log can outweigh the anchor and the momentum.
        replay = bool(records) and sum(record.nbytes for record in records) < 8 * shared.size
        if replay:
            state = {
                "rounds": torch.frombuffer(bytearray(pack(records)), dtype=torch.uint8),
                "ledger": pack(shared.ledger),
                "settings": [pytree.flatten(outer.settings())[0] for outer in shared.outers],
            }
        else:
            state = shared.state_dict()
            if receiver.hello.constants_digest != self._me.hello.constants_digest:
                state["fixed"] = self._constants()
        skeleton, tensors = pytree.flatten(state, "shared")
        users, user_tensors = self._users.flatten(only_settings=replay)
        contents = _Contents("replay" if replay else "copy", skeleton, users)
        return Package(pack(contents), tensors | user_tensors)

    def _apply(self, donor: Member, package: Package, own: OwnUpdate) -> HealKind:
        """Check the package, and only then move to the donor's state."""
        island, shared, before = self._island, self._shared, self._shared.round
        contents = unpack(package.contents, _Contents, "heal")
        state = pytree.unflatten(contents.shared, package.tensors)
        replay = contents.kind == "replay"
        with _blaming(donor):
            ledger, install = self._check_replay(state) if replay else self._check_copy(state)
        copied = None if replay else self._users.unflatten(contents.users, package.tensors)
        sent = own.may_be_taken
        for fragment in shared.fragments:
            fragment.make_room()
        if replay or shared.ledger:  # Otherwise it has trained from other weights than the run's.
            island.late_work.set_aside()
        with island.guard.changing():
            own.drop_for_heal()
            island.private.reconcile(shared, ledger, sent)
            settings = install()
            self._users.load(copied or self._users.with_settings(contents.users, package.tensors))
            for outer, final in zip(shared.outers, settings, strict=True):
                outer.adopt(final)
            island.model.copy_anchors()
            island.private.missed += max(shared.round - before, 0)
        if shared.digest() != donor.message_id.base:
            raise FormatError(f"the heal from {donor.name!r} did not lead to its state")
        why = f"had other weights after round {before}"
        if shared.round > before:
            why = f"was {shared.round - before} rounds behind"
        logger.warning("%r %s: it took a %s from %r", island.name, why, contents.kind, donor.name)
        return contents.kind

    def _check_replay(self, state: Mapping[str, Any]) -> tuple[Ledger, _Install]:
        shared = self._shared
        records = unpack(tensor_bytes(state["rounds"]), list[Record], "missed rounds")
        final = [read_settings(settings) for settings in state["settings"]]
        for outer, settings in zip(shared.outers, final, strict=True):
            outer.check_settings(settings)
        for number, record in enumerate(records, shared.round):
            fragment = shared.fragments[number % len(shared.fragments)]
            fragment.outer.check_settings(read_settings(record.settings))
            for update in record.updates:
                if not MIN_WEIGHT <= update.weight <= MAX_WEIGHT:
                    raise ValueError(f"an update has a weight of {update.weight}")
                fragment.decode(as_bytes(update.body))

        def install() -> list[Settings]:
            for record in records:
                shared.fragment.outer.adopt(read_settings(record.settings))
                shared.commit(record.updates, shared.decode(record.updates, known={}))
            return final

        return unpack(state["ledger"], Ledger, "ledger"), install

    def _check_copy(self, state: Mapping[str, Any]) -> tuple[Ledger, _Install]:
        ledger, constants = self._shared.check(state), state.get("fixed", {})
        if constants:
            pytree.check_tensors("fixed tensor", constants, self._constants())

        def install() -> list[Settings]:
            self._shared.load(state, ledger)
            self._island.private.undo_to = None
            for name, tensor in self._constants().items():
                if name in constants:
                    tensor.copy_(constants[name])
            return [outer["settings"] for outer in state["outer"]]

        return ledger, install

    def _constants(self) -> dict[str, Tensor]:
        """The frozen parameters and the buffers, which no round carries unless they change."""
        frozen = {name: shards.local(parameter) for name, parameter in self._shared.frozen.items()}
        return frozen | {name: buffer.live.data for name, buffer in self._shared.buffers.items()}

    def _size_limit(self) -> int:
        weights = self._shared.size + sum(p.numel() for p in self._shared.frozen.values())
        _, tensors = self._users.flatten()
        return _BYTES_PER_WEIGHT * weights + sum(t.nbytes for t in tensors.values()) + _SLACK


def _message_id(donor: Member, receiver: Member) -> MessageId:
    """An id that binds a heal to its receiver and to both islands' states."""
    base = digest(donor.message_id.base, receiver.message_id.base, receiver.name.encode())
    return msgspec.structs.replace(donor.message_id, purpose="heal", base=base, part=0)


@contextmanager
def _blaming(donor: Member) -> Iterator[None]:
    """Turn whatever goes wrong in this block into a `FormatError` that names the donor."""
    try:
        yield
    except _MALFORMED as error:
        raise FormatError(f"the heal from {donor.name!r} is malformed: {error!r}") from None
