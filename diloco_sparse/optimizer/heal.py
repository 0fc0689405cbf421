"""What a heal or a snapshot carries, and the checks on it. None of it is used before they pass.

A donor that still has the missed rounds sends those, to be replayed. Otherwise it sends a copy of
the shared state. With either goes the state that the user has registered with a Manager: all of it
with a copy, and with a replay only single values, such as a learning rate.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import DiLoCoError, FormatError, logger
from diloco_sparse.optimizer.state import Ledger, LoggedRound, SharedState
from diloco_sparse.transport.base import Record, Transport, Update
from diloco_sparse.transport.quorum import Member, OuterSettings, Quorum, read_outer
from diloco_sparse.wire import pytree
from diloco_sparse.wire.primitives import Bytes, as_bytes, pack, tensor_bytes, unpack

_BYTES_PER_WEIGHT, _SLACK = 64, 2**30
"""Room for state that a fresh island lacks. Momentum and AdamW take 12 bytes a weight."""
_PER_PARAMETER = re.compile(r"\['state'\]\[.+\]\[")
_MALFORMED = (AttributeError, LookupError, DiLoCoError, RuntimeError, TypeError, ValueError)


class Copy(NamedTuple):
    """Another island's `SharedState.state_dict`, which has passed `SharedState.check`."""

    state: Mapping[str, Any]
    ledger: Ledger


class Heal(NamedTuple):
    """What brings an island to another's state."""

    entries: Sequence[Record | Copy]
    settings: Sequence[OuterSettings] = ()
    """Each outer optimizer's, after the entries."""
    constants: Mapping[str, Tensor] = {}
    """The frozen parameters and the buffers, if they differ. No round carries those."""
    users: Mapping[str, bytes] = {}
    """The skeleton of each registered state."""
    tensors: Mapping[str, Tensor] = {}


def write(shared: SharedState, transport: Transport, receiver: Member | None) -> Iterator[Bytes]:
    """The pieces of a heal for `receiver`, or of a snapshot for any island."""
    log, base = list(shared.replay_log), receiver and receiver.base
    missed = next((log[i:] for i, each in enumerate(log) if each.base == base), [])
    # On a tiny model the log can outweigh the anchor and the momentum.
    if replay := bool(missed) and sum(each.nbytes for each in missed) < 8 * shared.size:
        rounds = torch.frombuffer(bytearray(pack(missed)), dtype=torch.uint8)
        state = {"rounds": rounds, "settings": [outer.settings() for outer in shared.outers]}
    else:
        state = shared.state_dict()
        if receiver and receiver.hello.constants_digest != shared.frozen_digest():
            state["fixed"] = _constants(shared)
    users, tensors = flatten_user_state(transport)
    skeleton, own = pytree.flatten(state | {"users": users}, "shared")
    # Adam's `step` lies under its optimizer's "state", and stays with the moments that it counts.
    single = {p: t for p, t in tensors.items() if t.numel() == 1 and not _PER_PARAMETER.search(p)}
    return pytree.to_pieces(skeleton, own | (single if replay else tensors))


def read(shared: SharedState, transport: Transport, pieces: Iterator[Bytes]) -> Heal:
    """Undo `write`, and check all that the shared state will take."""
    registered = sum(tensor.nbytes for tensor in flatten_user_state(transport)[1].values())
    skeleton, tensors = pytree.from_pieces(pieces, limit(shared) + registered)
    return check(shared, pytree.unflatten(skeleton, tensors), tensors)


def limit(shared: SharedState) -> int:
    weights = sum(each.numel() for each in (*shared.trained.values(), *shared.frozen.values()))
    return _BYTES_PER_WEIGHT * weights + _SLACK


def check(shared: SharedState, state: Any, tensors: Mapping[str, Tensor]) -> Heal:
    try:
        entries = list[Record | Copy]()
        if "rounds" in state:
            rounds = unpack(tensor_bytes(state["rounds"]), list[LoggedRound], "missed rounds")
            entries += (_record(shared, *each) for each in enumerate(rounds, shared.round))
            settings = state["settings"]
        else:
            entries.append(Copy(state, shared.check(state)))
            settings = [outer["settings"] for outer in state["outer"]]
        for outer, final in zip(shared.outers, settings, strict=True):
            outer.check_settings(final)
        if constants := state.get("fixed", {}):
            pytree.check_tensors("fixed tensor", constants, _constants(shared))
        return Heal(entries, settings, constants, dict(state.get("users", {})), tensors)
    except _MALFORMED as error:
        raise FormatError(f"the state is malformed: {error!r}") from None


def install_rest(shared: SharedState, transport: Transport, heal: Heal) -> None:
    """Load what a heal has beside its entries. The island keeps the tensors that it lacks."""
    for name, tensor in _constants(shared).items() if heal.constants else ():
        tensor.copy_(heal.constants[name])
    parameters: list[Tensor] = [param.parameter for param in shared.params.values()]
    parameters += [*shared.frozen.values(), *shared.borrowed.values()]
    sharded, states = list(filter(shards.is_sharded, parameters)), {}
    tensors = flatten_user_state(transport)[1] | dict(heal.tensors)
    for key, skeleton in heal.users.items():
        try:
            states[key] = pytree.unflatten(skeleton, tensors, sharded)
        except FormatError:
            logger.warning("this island keeps its own state %r after a heal", key)
    with ExitStack() as stack:
        for outer in shared.outers:  # One that is registered too would cast its state as it loads.
            stack.callback(setattr, outer.optimizer, "state", outer.optimizer.state)
        transport.load_user_state(states)
    for outer, settings in zip(shared.outers, heal.settings, strict=False):
        outer.adopt(settings)


def flatten_user_state(transport: Transport) -> tuple[dict[str, bytes], dict[str, Tensor]]:
    """The skeletons of the registered states by key, and their tensors by path."""
    skeletons, tensors = {}, dict[str, Tensor]()
    for key, state in transport.user_state().items():
        try:
            skeletons[key], found = pytree.flatten(state, f"state {key!r}")
        except TypeError as error:
            raise ValueError(f"no heal could carry what the Manager holds: {error}") from None
        tensors |= found
    return skeletons, tensors


def _record(shared: SharedState, round: int, logged: LoggedRound) -> Record:
    fragment, updates = shared.fragments[round % len(shared.fragments)], []
    fragment.outer.check_settings(read_outer(logged.outer))
    for name, weight, raw in logged.updates:
        updates.append(Update(name, weight, body := as_bytes(raw), fragment.decode(body)))
    return Record(Quorum(outer=logged.outer), updates)


def _constants(shared: SharedState) -> dict[str, Tensor]:
    frozen = {name: shards.local(parameter) for name, parameter in shared.frozen.items()}
    return frozen | {name: buffer.live.data for name, buffer in shared.buffers.items()}
