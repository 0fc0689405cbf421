"""An island's state: the part with the same bits everywhere, and the part that never leaves it."""

import secrets
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.compress.chunks import Param
from diloco_sparse.compress.surplus import InnerLoop, Residual
from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.fragment import Accepted, Contribution, Fragment
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.transport import quorum
from diloco_sparse.transport.base import Update
from diloco_sparse.transport.quorum import Participants, assign_slots
from diloco_sparse.wire import pytree
from diloco_sparse.wire.primitives import BytesLike, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.pytree import check_tensors

_LOGGED_ROUNDS, _LEAST_LOG = 64, 4 * 2**20
"""The replay log keeps this many rounds, within a quarter of a byte a weight or this many bytes."""
_Weight = Annotated[float, msgspec.Meta(ge=quorum.MIN_WEIGHT, le=quorum.MAX_WEIGHT)]


class Entry(msgspec.Struct, array_like=True, frozen=True):
    """What the ledger holds for one island."""

    slot: int
    """A number that shifts the island's dither. It lasts, because a new shift causes a burst."""
    update: bytes
    """The id of the island's last update."""


Named = Mapping[str, Tensor]
Ledger = dict[str, Entry]
"""Which update of each island the shared weights took last. Every history has its own."""


def update_id(base: bytes, body: BytesLike) -> bytes:
    """A hash of an update's content and of the state that it was made against.

    That state includes the ledger, so an id stands for the island's whole line of updates. An
    island restarted from nothing or from an old checkpoint cannot be mistaken for its past self.
    """
    return digest(base, body)


def last_update(ledger: Ledger, name: str) -> bytes:
    """The id of an island's last update, or nothing if it has not contributed."""
    return ledger[name].update if name in ledger else b""


class LoggedRound(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A round that is kept so that an island that missed it can replay it."""

    base: bytes
    """The digest of the shared state before it."""
    outer: bytes
    updates: list[tuple[str, _Weight, memoryview]]

    @property
    def nbytes(self) -> int:
        return sum(len(body) for *_, body in self.updates)


class SharedState:
    """The round's number, the anchors, the agreed buffers, the outer optimizers and the ledger."""

    def __init__(self, fragments: list[Fragment], frozen: Named, owns: Callable[..., bool]) -> None:
        self.fragments, self.all_frozen = fragments, frozen
        self.trained = {p.name: p.parameter for each in fragments for p in each.all_params}
        self.frozen = {name: parameter for name, parameter in frozen.items() if owns(parameter)}
        self.borrowed = {name: each for name, each in self.trained.items() if not owns(each)}
        """Of the parameters, this rank owns the `frozen`, and other ranks sync the `borrowed`."""
        self.params = {p.name: p for fragment in self.fragments for p in fragment.params}
        self.buffers = {b.name: b for fragment in self.fragments for b in fragment.buffers}
        self.layouts = [fragment.layout for fragment in self.fragments]
        self.outers = list(dict.fromkeys(fragment.outer for fragment in self.fragments))
        self.size = sum(fragment.size for fragment in self.fragments)
        self.replay_log: deque[LoggedRound] = deque(maxlen=_LOGGED_ROUNDS)
        """The last rounds that this island took. Only this may differ between islands."""
        self.round = 0
        """How many rounds the shared weights have taken."""
        self.ledger: Ledger = {}
        self.constants_digest = b""
        """The digest of the frozen parameters and the buffers as they were at the start."""
        self.frozen_digests: list[bytes] = []
        self._frozen_versions: list[int] | None = None
        self.reloaded = False
        """Whether weights have been loaded as a new start since the last round."""

    @property
    def fragment_index(self) -> int:
        """The index of the fragment that the next round syncs."""
        return self.round % len(self.fragments)

    @property
    def fragment(self) -> Fragment:
        return self.fragments[self.fragment_index]

    def digest(self, anchors: Sequence[bytes] = ()) -> bytes:
        """A hash of this state. Outer momentum shows in it one round later, through the anchor."""
        return digest(
            pack([self.round, sorted(self.ledger.items()), self.constants_digest]),
            *anchors or (fragment.digest for fragment in self.fragments),
            *(buffer.digest for buffer in self.buffers.values()),
        )

    def slots(self, newcomers: Iterable[str] = ()) -> dict[str, int]:
        return assign_slots({name: entry.slot for name, entry in self.ledger.items()}, newcomers)

    def contributions(self, updates: Sequence[Update]) -> list[Contribution]:
        slots = self.slots(update.island for update in updates)
        return [Contribution(u.decoded, slots[u.island], u.weight) for u in updates]

    def commit(self, updates: Sequence[Update], own: Accepted | None, alpha: float) -> None:
        """Take the next round. Its updates are in the order of the islands' names."""
        base, fragment = self.digest(), self.fragment
        settings, _ = pytree.flatten(fragment.outer.settings())
        fragment.commit(contributions := self.contributions(updates), own, alpha)
        if fragment.outer.is_own:
            fragment.statistics.hear([(u.island, u.weight, u.decoded.statistics) for u in updates])
        for update, (_, slot, _) in zip(updates, contributions, strict=True):
            self.ledger[update.island] = Entry(slot, update.id or update_id(base, update.body))
        logged = [(update.island, update.weight, update.body.data) for update in updates]
        self.replay_log.append(LoggedRound(base, settings, logged))
        budget = max(self.size // 4, _LEAST_LOG)
        while sum(each.nbytes for each in self.replay_log) > budget:
            self.replay_log.popleft()
        self.reloaded = False
        self.round += 1

    def capture(self, round: int) -> None:
        """Take the model's weights as the start."""
        self.round = round
        self.hash_frozen(always=True)
        self.constants_digest = self.hash_constants(self.frozen_digests)
        self._set_anchors({param: param.local for param in self.params.values()})

    def hash_constants(self, frozen: Sequence[bytes]) -> bytes:
        return digest(*frozen, *(b.digest for b in self.buffers.values() if b.shared is None))

    def carry_buffers(self, like: "SharedState") -> None:
        """Let the buffers that have changed in another run differ at the start, as weights may."""
        for name, buffer in self.buffers.items():
            if like.buffers[name].shared is not None:
                buffer.shared = buffer.live.detach().to("cpu", copy=True)

    def hash_frozen(self, *, always: bool = False) -> None:
        """Hash the frozen parameters again if they were written to, which `.data` can hide."""
        versions = list(map(shards.version, self.frozen.values()))
        if always or versions != self._frozen_versions:
            frozen = map(shards.local, self.frozen.values())
            self.frozen_digests = [digest(tensor_bytes(parameter)) for parameter in frozen]
            self._frozen_versions = versions

    def untrained_digest(self) -> bytes:
        """The digest of the frozen parameters as they were last hashed, and the agreed buffers."""
        return digest(*self.frozen_digests, *(buffer.digest for buffer in self.buffers.values()))

    def frozen_digest(self, frozen: Sequence[bytes] = ()) -> bytes:
        """What islands compare in each round, as no round carries a frozen parameter."""
        return reduce(digest, frozen or self.frozen_digests, self.constants_digest)[:8]

    def recapture(self, loaded: Collection[Param]) -> None:
        """Take these parameters as a new start, without the old one's momentum and statistics."""
        for outer in self.outers:
            for param in outer.group_of.keys() & loaded:
                outer.optimizer.state.pop(param.parameter, None)
        for fragment in self.fragments:
            fragment.statistics.forget()
        self.replay_log.clear()
        self.reloaded = True
        self._set_anchors({param: param.local for param in loaded})

    def state_dict(self) -> dict[str, Any]:
        """This state, with its tensors by reference.

        What varies in structure is a tuple or text. torch.distributed.checkpoint loads those whole,
        whereas it fills in only the keys that a fresh object's dicts already have.
        """
        return {
            "round": self.round,
            "anchor": {name: param.anchor for name, param in self.params.items()},
            "outer": tuple(map(self._outer_state, self.outers)),
            "buffers": tuple((name, b.digest.hex(), b.shared) for name, b in self.buffers.items()),
            "ledger": pack(self.ledger).hex(),
            "constants": self.constants_digest.hex(),
        }

    def check(self, saved: Mapping[str, Any]) -> Ledger:
        """Refuse a saved state that does not fit this model, and return its ledger."""
        check_tensors("anchor", saved["anchor"], {n: p.anchor for n, p in self.params.items()})
        live = {name: buffer.live for name, buffer in self.buffers.items()}
        buffers = {n: live.get(n) if value is None else value for n, _, value in saved["buffers"]}
        check_tensors("buffer", buffers, live)
        if len(saved["outer"]) != len(self.outers):
            raise MismatchError("the number of outer optimizers differs")
        for outer, outer_state in zip(self.outers, saved["outer"], strict=True):
            outer.check(outer_state)
        for fragment, statistics in self._statistics_in(saved):
            fragment.statistics.read(statistics)
        for text in (saved["constants"], *(entry[1] for entry in saved["buffers"])):
            bytes.fromhex(text)
        if type(saved["round"]) is not int or saved["round"] < 0:
            raise ValueError(f"the round is {saved['round']!r}")
        return unpack(bytes.fromhex(saved["ledger"]), Ledger, "ledger")

    def load(self, saved: Mapping[str, Any], ledger: Ledger) -> None:
        """Load a state that has passed `check`. The model is left as it is."""
        self.round, self.ledger = saved["round"], ledger
        self.constants_digest = bytes.fromhex(saved["constants"])
        for name, text, value in saved["buffers"]:
            buffer = self.buffers[name]
            buffer.digest = bytes.fromhex(text)
            buffer.shared = None if value is None else buffer.spec.empty().copy_(value)
        for outer, outer_state in zip(self.outers, saved["outer"], strict=True):
            outer.load_state_dict(outer_state)
        for fragment, statistics in self._statistics_in(saved):
            fragment.statistics.load_state_dict(statistics)
        self.replay_log.clear()
        self.reloaded = False
        self._set_anchors({param: saved["anchor"][name] for name, param in self.params.items()})

    def _outer_state(self, outer: Outer) -> dict[str, Any]:
        """The own outer step has one `Outer` for each fragment, whose statistics are its state."""
        if not outer.is_own:
            return outer.state_dict()
        statistics = self.fragments[self.outers.index(outer)].statistics
        return outer.state_dict() | {"statistics": statistics.state_dict()}

    def _statistics_in(self, saved: Mapping[str, Any]) -> list[tuple[Fragment, Any]]:
        pairs = zip(self.fragments, saved["outer"], strict=False)
        return [(fragment, outer["statistics"]) for fragment, outer in pairs if outer.get("own")]

    def _set_anchors(self, values: Mapping[Param, Tensor]) -> None:
        for param, value in values.items():
            param.anchor.copy_(value)
        for fragment in self.fragments:
            fragment.update_digest()


@dataclass
class Progress:
    """Where the inner loop stands."""

    begun: bool = False
    """Whether the anchor has been taken from the model."""
    steps: int = 0
    """The inner steps since the last round."""
    unsent: set[int] = field(default_factory=set)
    """The indices of the fragments that have been trained since their last round."""
    decays: dict[str, float] = field(default_factory=dict)
    """The share that weight decay has taken of each of their tensors in that time, by name."""
    untouched: dict[Tensor, int] = field(default_factory=dict)
    """The parameters that have held the shared weights since the last step, at these versions."""

    def note_taken(self, decays: Mapping[str, float]) -> None:
        """Keep only the decay of the steps that came after an update that a round has taken."""
        for name in decays.keys() & self.decays.keys():
            self.decays[name] = (self.decays[name] - decays[name]) / (1 - decays[name] or 1)


class PrivateState:
    """One island's residual, its compressor's state, and what it remembers of the run."""

    def __init__(self, name: str, shared: SharedState, loop: InnerLoop) -> None:
        self.name, self.loop, self.progress = name, loop, Progress()
        decay = shared.fragment.compressor.error_decay
        self.residuals = [Residual(f.layout, decay, f.storage.zeros) for f in shared.fragments]
        self._fragments = shared.fragments
        self.compressor_state: dict[str, Any] = {}
        self.has_proposed = False
        self.run, self.proposed_run = b"", secrets.token_bytes(quorum.RUN_ID_SIZE)
        """The id of the run once the islands have met, and the one that this island proposes."""
        self.introduction = ""
        self.active = self.restored = False
        """Whether it has taken a round since it was built or loaded, and whether it was loaded."""
        self.missed = 0
        """How many rounds went by without this island. Its schedulers may be that far behind."""
        self.usual = [0.0] * len(shared.fragments)
        """How far this island usually moves in a round of each fragment."""
        self.sat_out = [0] * len(shared.fragments)
        """How many of its updates of each fragment in a row were bad."""
        self.participants = Participants({}, 2)
        """Who was in the last attempt at a round, which is the best guess for the next."""
        self.undo_to: bytes | None = None
        """The id of the update before this island's last one, while the last can be undone."""
        self.rewind: float | None = None
        """After a load at a fork: the fork's round, over the round that the state had reached."""

    def held_back(self) -> dict[str, Tensor]:
        """Each parameter's residual, by reference. A commit may put another in its place."""
        pairs = zip(self._fragments, (residual.flat for residual in self.residuals), strict=True)
        return {p.name: p.view(flat) for f, flat in pairs if flat is not None for p in f.params}

    def hold_back(self, values: Named) -> None:
        """Replace the residuals that have these names."""
        for name, residual in self.held_back().items():
            if name in values:
                residual.copy_(values[name])
        for each in self.residuals:
            each.changed()

    def reset(self, names: Collection[str]) -> None:
        """Drop the residual and the compressor's state of these parameters."""
        self.hold_back(dict.fromkeys(names, torch.zeros((), device="cpu")))
        self.compressor_state = {k: v for k, v in self.compressor_state.items() if k not in names}
        self.undo_to = None


class Guard:
    """Brackets every change of the state, which must not be saved while it is half changed."""

    def __init__(self) -> None:
        self.consistent = True
        """False during a change, and for good if an error cut one short."""
        self.readers: list[Future[Any]] = []
        """What the next change waits for, as it reads the shared state. Its owner takes errors."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Within this block, Ctrl-C is held back."""
        caught: list[int] = []
        on_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT) if on_main else None
        if callable(handler):
            signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        try:
            wait(self.readers)
            self.consistent, self.readers = False, []
            yield
            self.consistent = True
        finally:
            if callable(handler):
                signal.signal(signal.SIGINT, handler)
                if caught:
                    handler(signal.SIGINT, None)
