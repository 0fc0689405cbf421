"""What an island knows, and the few ways in which that changes.

**Shared** state is the same on every island, and is what a heal copies: the round, the anchors,
the agreed buffers, the outer optimizers' state and the ledger. **Private** state never leaves its
island: the residuals, the steps and their marks, and the receipt for its last update.
"""

import math
import secrets
import signal
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diloco_sparse import shards
from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.admission import Seniority
from diloco_sparse.optimizer.fragment import Fragment
from diloco_sparse.optimizer.history import History, Record, Update
from diloco_sparse.optimizer.ledger import Entry, Ledger, slots, update_id
from diloco_sparse.optimizer.plan import Company
from diloco_sparse.optimizer.propose import Proposal
from diloco_sparse.optimizer.share import Addends, Share
from diloco_sparse.optimizer.weight import Piece, Weight
from diloco_sparse.wire import tree
from diloco_sparse.wire.buffers import Bytes, as_bytes, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.envelope import Place
from diloco_sparse.wire.payload import Payload

RUN_ID_SIZE = 8


class Offer(NamedTuple):
    """This island's update for the round under way."""

    proposal: Proposal
    payload: Payload
    """What goes to every island: all that is proposed, or with relays the pieces that it owns."""
    body: Bytes


class Receipt(NamedTuple):
    """How to undo this island's last update, should the history that took it be abandoned."""

    previous: bytes
    fragment: Fragment
    flows: dict[Piece, Addends]


class State:
    def __init__(
        self,
        name: str,
        fragments: list[Fragment],
        frozen: dict[str, Tensor],
        borrowed: dict[str, Tensor],
    ) -> None:
        self.name, self.fragments, self.frozen = name, fragments, frozen
        self.borrowed = borrowed
        """The trainable parameters that another rank of the island syncs."""
        self.weights = {w.name: w for fragment in fragments for w in fragment.weights}
        self.buffers = {b.name: b for fragment in fragments for b in fragment.buffers}
        self.outers = list(dict.fromkeys(fragment.outer for fragment in fragments))
        self.size = sum(fragment.size for fragment in fragments)
        self.history = History(self.size)
        self.round = 0
        """How many rounds the shared weights have taken."""
        self.ledger: Ledger = {}
        self.constants = b""
        """The digest of the frozen parameters and the buffers as they were at the start."""
        self.missed = 0
        """How many rounds went by without this island. Its schedulers may be that far behind."""
        self.company = Company({}, 2)
        """Of the last attempt at a round: the best guess at the next."""
        self.run = b""
        """The id of the run, once the islands have met."""
        self.proposed_run = secrets.token_bytes(RUN_ID_SIZE)
        self.usual = [0.0] * len(fragments)
        """How far this island usually moves in a round of each fragment."""
        self.active = False
        """Whether it has taken a round since it was built or loaded."""
        self.reloaded = False
        """Whether weights have been loaded as a new start since the last round."""
        self.torn = False
        self._receipt: Receipt | None = None

    @property
    def seniority(self) -> Seniority:
        if not self.ledger:
            return Seniority.FRESH
        return Seniority.ACTIVE if self.active else Seniority.RESTORED

    @property
    def fragment_index(self) -> int:
        """Of the fragment that the next round syncs."""
        return self.round % len(self.fragments)

    @property
    def turn(self) -> int:
        """How often that fragment has been synced."""
        return self.round // len(self.fragments)

    @property
    def fragment(self) -> Fragment:
        return self.fragments[self.fragment_index]

    @property
    def residual_norm(self) -> float:
        return math.sqrt(sum(fragment.energy for fragment in self.fragments))

    def digest(self) -> bytes:
        """Of the shared state. Outer momentum shows in it one round later, through the anchor."""
        return digest(
            pack([self.round, sorted(self.ledger.items()), self.constants]),
            *(fragment.digest for fragment in self.fragments),
            *(buffer.digest for buffer in self.buffers.values()),
        )

    def place(self, purpose: str, part: int = 0) -> Place:
        """Where a message from this island belongs."""
        return Place(purpose, self.round, self.fragment_index, self.name, self.digest(), part)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds Ctrl-C back while the state is half changed. Any other error leaves it `torn`."""
        caught: list[int] = []
        on_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT) if on_main else None
        if callable(handler):
            signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        self.torn = True
        try:
            yield
            self.torn = False
        finally:
            if callable(handler):
                signal.signal(signal.SIGINT, handler)
                if caught:
                    handler(signal.SIGINT, None)

    def capture(self, round: int) -> None:
        """Take the model's weights as the start."""
        self.round = round
        for weight in self.weights.values():
            weight.anchor.copy_(weight.local)
        self.constants = digest(
            *(digest(tensor_bytes(shards.local(parameter))) for parameter in self.frozen.values()),
            *(buffer.digest for buffer in self.buffers.values()),
        )
        self._measure()

    def recapture(self, loaded: Collection[Tensor]) -> None:
        """Take these parameters as a new start, without the old one's residual and momentum."""
        for fragment in self.fragments:
            for weight in fragment.weights:
                if weight.parameter in loaded:
                    weight.anchor.copy_(weight.local)
                    fragment.outer.optimizer.state.pop(weight.parameter, None)
                    _forget(weight)
        self.history.clear()
        self.reloaded = True
        self._receipt, self.usual = None, [0.0] * len(self.fragments)
        self._measure()

    def start(self) -> None:
        """Stop following what is loaded into the model."""
        for buffer in self.buffers.values():
            buffer.start()

    def restart(self) -> None:
        """Give the model the shared weights."""
        for fragment in self.fragments:
            fragment.restart()

    def shares(self, updates: Sequence[Update], offer: Offer | None) -> list[Share]:
        """Decode and check the next round's updates, which are in the order of their names."""
        slot = slots(self.ledger, (update.island for update in updates))
        return [
            Share(
                offer.payload
                if offer is not None and update.island == self.name
                else self.fragment.decode(as_bytes(update.body)),
                slot[update.island],
                update.weight,
            )
            for update in updates
        ]

    def commit(
        self, updates: list[Update], shares: list[Share], offer: Offer | None, alpha: float
    ) -> None:
        """Take the next round. `offer` is this island's, if it is among the updates."""
        base, fragment = self.digest(), self.fragment
        settings, _ = tree.flatten(fragment.outer.settings())
        flows = fragment.commit(shares, offer and offer.proposal, alpha)
        if offer is not None:
            self._receipt = Receipt(self._last_update(self.ledger), fragment, flows)
        for update, share in zip(updates, shares, strict=True):
            self.ledger[update.island] = Entry(share.slot, update_id(base, update.body))
        self.history.append(Record(base, settings, updates))
        self.reloaded = False
        self.round += 1

    def settle(self, ledger: Ledger, offers: Iterable[Offer]) -> None:
        """Make the residual true for another history, before moving to it.

        The residual is all that the island moved, less what the shared weights took of it. So it
        depends on which of the island's updates that history took last.
        """
        taken, receipt = self._last_update(ledger), self._receipt
        if taken == self._last_update(self.ledger):
            return
        self._receipt = None
        pending = {update_id(self.digest(), offer.body): offer.proposal for offer in offers}
        if taken in pending:
            self.fragment.settle(pending[taken])  # A split round: the others committed.
        elif receipt is not None and taken == receipt.previous:
            receipt.fragment.take_back(receipt.flows)  # A fork: only this island committed.
        else:
            self.forget()  # An old checkpoint, whose residual was sent since, or a long fork.
        self._measure()

    def forget(self) -> None:
        """Drop the private state, as a newcomer has none."""
        for weight in self.weights.values():
            _forget(weight)

    def shared(self) -> dict[str, Any]:
        """The shared state, by reference.

        What varies in structure is a tuple or text. torch.distributed.checkpoint loads those whole,
        whereas it fills in only the keys that a fresh object's dicts already have.
        """
        return {
            "round": self.round,
            "anchor": {name: weight.anchor for name, weight in self.weights.items()},
            "outer": tuple(outer.state_dict() for outer in self.outers),
            "buffers": tuple((name, b.digest.hex(), b.shared) for name, b in self.buffers.items()),
            "ledger": pack(self.ledger).hex(),
            "constants": self.constants.hex(),
        }

    def check_shared(self, shared: Mapping[str, Any]) -> Ledger:
        """Refuse shared state that does not fit this model, and return its ledger."""
        check_tensors("anchor", shared["anchor"], {n: w.anchor for n, w in self.weights.items()})
        live = {name: buffer.live for name, buffer in self.buffers.items()}
        buffers = {n: live.get(n) if value is None else value for n, _, value in shared["buffers"]}
        check_tensors("buffer", buffers, live)
        if len(shared["outer"]) != len(self.outers):
            raise MismatchError("the number of outer optimizers differs")
        for outer, saved in zip(self.outers, shared["outer"], strict=True):
            outer.check(saved)
        for text in (shared["constants"], *(entry[1] for entry in shared["buffers"])):
            bytes.fromhex(text)
        if type(shared["round"]) is not int or shared["round"] < 0:
            raise ValueError(f"the round is {shared['round']!r}")
        return unpack(bytes.fromhex(shared["ledger"]), Ledger, "ledger")

    def load_shared(self, shared: Mapping[str, Any], ledger: Ledger) -> None:
        """Take over state that `check_shared` passed. The model is left as it is."""
        self.round, self.ledger = shared["round"], ledger
        self.constants = bytes.fromhex(shared["constants"])
        for name, weight in self.weights.items():
            weight.anchor.copy_(shared["anchor"][name])
        for name, text, value in shared["buffers"]:
            buffer = self.buffers[name]
            buffer.digest = bytes.fromhex(text)
            buffer.shared = None if value is None else buffer.spec.empty().copy_(value)
        for outer, saved in zip(self.outers, shared["outer"], strict=True):
            outer.load_state_dict(saved)
        self.history.clear()
        self._receipt, self.reloaded = None, False
        self._measure()

    def _last_update(self, ledger: Ledger) -> bytes:
        return ledger[self.name].update if self.name in ledger else b""

    def _measure(self) -> None:
        for fragment in self.fragments:
            fragment.measure()


def _forget(weight: Weight) -> None:
    weight.exponent, weight.budgeted = None, {}
    for tensor in (weight.residual, weight.marks):
        if tensor is not None:
            tensor.zero_()


def check_tensors(what: str, given: Mapping[str, Any], expected: Mapping[str, Tensor]) -> None:
    """Refuse an unknown name, a missing name or another shape."""
    for name in given:
        if name not in expected:
            raise MismatchError(f"{what} {name!r} is unknown to this model")
    for name, tensor in expected.items():
        if name not in given:
            raise MismatchError(f"{what} {name!r} is missing")
        if not torch.is_tensor(given[name]) or given[name].shape != tensor.shape:
            found = list(getattr(given[name], "shape", ()))
            raise MismatchError(f"{what} {name!r} has shape {found}, not {list(tensor.shape)}")
