"""The state that has the same bits on every island, and that a heal copies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from diloco_sparse import shards
from diloco_sparse.compress.chunks import Param
from diloco_sparse.errors import MismatchError
from diloco_sparse.optimizer.fragment.commit import Accepted, Commit
from diloco_sparse.optimizer.fragment.fragment import Contribution, Fragment, Layout
from diloco_sparse.optimizer.fragment.outer import Outer
from diloco_sparse.optimizer.fragment.plan import Participants, Plan
from diloco_sparse.optimizer.state.ledger import Entry, Ledger, slots, update_id
from diloco_sparse.optimizer.state.replay_log import Record, ReplayLog, Update
from diloco_sparse.wire import pytree
from diloco_sparse.wire.payload import Payload
from diloco_sparse.wire.primitives import as_bytes, digest, pack, tensor_bytes, unpack
from diloco_sparse.wire.pytree import check_tensors


class SharedState:
    """The round's number, the anchors, the agreed buffers, the outer optimizers and the ledger."""

    def __init__(self, layout: Layout) -> None:
        self.fragments, self.frozen, self.borrowed = layout
        self.params = {p.name: p for fragment in self.fragments for p in fragment.params}
        self.buffers = {b.name: b for fragment in self.fragments for b in fragment.buffers}
        self.outers = list(dict.fromkeys(fragment.outer for fragment in self.fragments))
        self.size = sum(fragment.size for fragment in self.fragments)
        self.replay_log = ReplayLog(self.size)
        """The last rounds that this island took. Only this may differ between islands."""
        self.round = 0
        """How many rounds the shared weights have taken."""
        self.ledger: Ledger = {}
        self.constants_digest = b""
        """The digest of the frozen parameters and the buffers as they were at the start."""
        self._frozen_digests: list[bytes] = []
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

    def digest(self) -> bytes:
        """A hash of this state. Outer momentum shows in it one round later, through the anchor."""
        return digest(
            pack([self.round, sorted(self.ledger.items()), self.constants_digest]),
            *(fragment.digest for fragment in self.fragments),
            *(buffer.digest for buffer in self.buffers.values()),
        )

    def plan(self, participants: Participants) -> Plan:
        """The plan for the next round."""
        return self.fragment.plan(participants, slots(self.ledger, participants.weights))

    def decode(self, updates: Sequence[Update], known: Mapping[str, Payload]) -> list[Contribution]:
        """Decode and check the next round's updates, except those whose payload is `known`."""
        slot = slots(self.ledger, (update.island for update in updates))
        contributions = []
        for update in updates:
            payload = known.get(update.island) or self.fragment.decode(as_bytes(update.body))
            contributions.append(Contribution(payload, slot[update.island], update.weight))
        return contributions

    def commit(
        self,
        updates: list[Update],
        contributions: list[Contribution],
        own: Accepted | None = None,
        alpha: float = 0.0,
    ) -> None:
        """Take the next round. Its updates are in the order of the islands' names."""
        base, fragment = self.digest(), self.fragment
        settings, _ = pytree.flatten(fragment.outer.settings())
        Commit(fragment, contributions, own).run(alpha)
        pairs = list(zip(updates, contributions, strict=True))
        if fragment.outer.is_own:
            fragment.statistics.hear([(u.island, u.weight, c.payload.statistics) for u, c in pairs])
        for update, contribution in pairs:
            self.ledger[update.island] = Entry(contribution.slot, update_id(base, update.body))
        self.replay_log.append(Record(base, settings, updates))
        self.reloaded = False
        self.round += 1

    def capture(self, round: int) -> None:
        """Take the model's weights as the start."""
        self.round = round
        self.hash_frozen(always=True)
        constants = (buffer.digest for buffer in self.buffers.values() if buffer.shared is None)
        self.constants_digest = digest(*self._frozen_digests, *constants)
        self._copy_to_anchors(self.params.values())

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
            self._frozen_digests = [digest(tensor_bytes(parameter)) for parameter in frozen]
            self._frozen_versions = versions

    def untrained_digest(self) -> bytes:
        """The digest of the frozen parameters as they were last hashed, and the agreed buffers."""
        return digest(*self._frozen_digests, *(buffer.digest for buffer in self.buffers.values()))

    def frozen_digest(self) -> bytes:
        """What islands compare in each round, as no round carries a frozen parameter."""
        return reduce(digest, self._frozen_digests, self.constants_digest)[:8]

    def recapture(self, loaded: Collection[Param]) -> None:
        """Take these parameters as a new start, without the old one's momentum and statistics."""
        for outer in self.outers:
            for param in outer.group_of.keys() & loaded:
                outer.optimizer.state.pop(param.parameter, None)
        for fragment in self.fragments:
            fragment.statistics.forget()
        self.replay_log.clear()
        self.reloaded = True
        self._copy_to_anchors(loaded)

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
            fragment.statistics.check(statistics)
        for text in (saved["constants"], *(entry[1] for entry in saved["buffers"])):
            bytes.fromhex(text)
        if type(saved["round"]) is not int or saved["round"] < 0:
            raise ValueError(f"the round is {saved['round']!r}")
        return unpack(bytes.fromhex(saved["ledger"]), Ledger, "ledger")

    def load(self, saved: Mapping[str, Any], ledger: Ledger) -> None:
        """Load a state that has passed `check`. The model is left as it is."""
        self.round, self.ledger = saved["round"], ledger
        self.constants_digest = bytes.fromhex(saved["constants"])
        for name, param in self.params.items():
            param.anchor.copy_(saved["anchor"][name])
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
        for fragment in self.fragments:
            fragment.update_digest()

    def _outer_state(self, outer: Outer) -> dict[str, Any]:
        """The own outer step has one `Outer` for each fragment, whose statistics are its state."""
        if not outer.is_own:
            return outer.state_dict()
        statistics = self.fragments[self.outers.index(outer)].statistics
        return outer.state_dict() | {"statistics": statistics.state_dict()}

    def _statistics_in(self, saved: Mapping[str, Any]) -> list[tuple[Fragment, Any]]:
        pairs = zip(self.fragments, saved["outer"], strict=False)
        return [(fragment, outer["statistics"]) for fragment, outer in pairs if outer.get("own")]

    def _copy_to_anchors(self, params: Iterable[Param]) -> None:
        for param in params:
            param.anchor.copy_(param.local)
        for fragment in self.fragments:
            fragment.update_digest()
