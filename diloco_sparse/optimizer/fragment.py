"""A fragment, which is the parameters and buffers that one round syncs, and that round's commit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.base import Compressor, Reader
from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.compress.surplus import Preparation, Surplus
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import device, reference
from diloco_sparse.kernels.device import Storage
from diloco_sparse.kernels.table import Deltas, Table, Tensors, Terms
from diloco_sparse.optimizer import statistics
from diloco_sparse.optimizer.buffers import Buffer, is_finite
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire import payload as wire
from diloco_sparse.wire.payload import Blocks, Payload
from diloco_sparse.wire.primitives import Bytes, digest, pack


class LocalWeights(NamedTuple):
    """What an update is made from."""

    weights: Tensors
    """The live parameters, or a copy of them beside the state."""
    buffers: Mapping[int, Tensor]
    """The buffers that have changed, by their index in the fragment."""
    is_snapshot: bool
    """Whether they are a copy that training goes on from, for overlap."""
    preparation: Preparation


class Contribution(NamedTuple):
    """What the island in `slot` sent, and its weight in the sum."""

    payload: Payload
    slot: int
    weight: float


class Accepted(NamedTuple):
    """This island's update, which a round has taken."""

    surplus: Surplus
    transfer: Sequence[Contribution]
    """What the residual gains beside the surplus: what the island relays, less what it sent."""
    keeps_overlap: bool
    """Whether the model keeps how far it has moved since the snapshot."""


@dataclass(frozen=True)
class Budget:
    """What one rank may send in a round of one fragment, to all its peers together."""

    total: int
    least: int
    """The size below which an update cannot be made."""

    @classmethod
    def of_rank(cls, limit: int, weights: int, least: int, ranks: RankGroup) -> "Budget":
        """Each rank gets its minimum, and a share of the rest in proportion to its `weights`."""
        minimum = least + _framing("")
        sizes, minima = zip(*ranks.all_gather((weights, minimum), tuple[int, int]), strict=True)
        if limit < sum(minima):
            raise ValueError(
                f"max_bytes must be at least {sum(minima)} for this model, not {limit}"
            )
        return cls(minimum + (limit - sum(minima)) * weights // max(sum(sizes), 1), least)

    def per_peer(self, name: str, peers: int, spent: int = 0) -> int:
        """How long a payload may be, if it goes to every peer and `spent` bytes go elsewhere."""
        # A thousandth is set aside for the framing of the transfer's windows.
        room = (self.total * 999 // 1000 - spent) // max(peers, 1)
        return max(room - _framing(name), self.least)

    def require(self, names: Iterable[str], peers: int, relayed: bool) -> None:
        """Refuse a round in which even the smallest updates would exceed the budget."""
        each = self.least + max(map(_framing, names), default=0)
        needed = each * peers * (3 if relayed else 1) * 1000 // 999
        if needed > self.total:
            raise MismatchError(
                f"max_bytes is too small for {peers + 1} islands: this rank's part of it is "
                f"{self.total}, and must be at least {needed}"
            )


class Members(NamedTuple):
    """What one rank holds of a fragment."""

    params: list[Param]
    buffers: list[Buffer]
    all_params: list[Param]
    all_buffers: list[Buffer]
    """These two have those that other ranks sync, too."""


class Fragment:
    """One rank's part of a fragment, and the layout of its updates. All of it is shared state."""

    def __init__(
        self, members: Members, layout: Layout, outer: Outer, rule: Compressor, storage: Storage
    ) -> None:
        self.params, self.buffers, self.all_params, self.all_buffers = members
        whole_sizes = [param.whole_shape.numel() for param in self.all_params]
        self.layout, self.outer, self.compressor, self.storage = layout, outer, rule, storage
        self.sizes = tuple(chunk.size for chunk in layout.chunks)
        self.size = sum(self.sizes)
        self.statistics = statistics.Statistics(layout, whole_sizes)
        parts = [(param.number, param.corner, tuple(param.shape)) for param in self.params]
        self._table = wire.Table(
            chunks=rule.key_limits(layout),
            buffers=[buffer.spec.nbytes for buffer in self.buffers],
            statistics=self.statistics.sizes,
            parts=b"" if self.size == sum(whole_sizes) else pack(parts),
        )
        self._readers = {wire.VERSION: rule, 1: rule.version_1}
        self._table_1 = wire.Table(self._readers[1].key_limits(layout), self._table.buffers)
        self.max_payload = self._table.max_size
        self.least_payload = self._table.bare_size + self.size // 4096
        self.least_payload += statistics.LEAST_BYTES * outer.is_own
        """To make an update smaller than this, the step sizes would have to be absurd."""
        self.budget: Budget | None = None
        self.digest = b""
        """The digest of the anchors."""
        self.decoded: dict[tuple[Blocks, int], Deltas] = {}
        """What the blocks of the round under way stand for, by their sender's slot."""
        self._copies: tuple[Tensor | None, list[Tensor]] = None, []

    def copy_of(self, weights: Tensors) -> Tensors:
        """Copy weights to the storage's snapshot, where they are whole after its `wait`."""
        layout, flat = self.layout, self.storage.snapshot(self.layout.length)
        if self._copies[0] is not flat:
            self._copies = flat, [param.view(flat) for param in layout.params]
        if layout.reaches(weights) and not flat.is_cpu:
            layout.kernels.read(layout.table, weights, flat)
        else:
            self.storage.copy(self._copies[1], weights.tensors)
        return Tensors(self._copies[1], [param.parameter.dtype for param in layout.params])

    def changed_buffers(self) -> dict[int, Tensor]:
        changes = {index: buffer.change() for index, buffer in enumerate(self.buffers)}
        return {index: value for index, value in changes.items() if value is not None}

    def terms(self, contributions: Iterable[Contribution]) -> Terms:
        """Their sum, ready for the kernels. A payload is decoded only once in a round."""
        terms = []
        for payload, slot, weight in contributions:
            if (key := (payload.blocks, slot)) not in self.decoded:
                decode = partial(self.reader(payload).decode, payload.blocks, self.layout)
                deltas = (payload.joined or decode)(slot)
                sizes = {len(deltas.positions.sizes), len(deltas.values.sizes), len(deltas.scales)}
                if sizes != {len(self.sizes)}:  # The kernels trust them.
                    raise ValueError("a compressor's `decode` must give deltas for every chunk")
                self.decoded[key] = self.layout.stage(deltas)
            terms.append((self.decoded[key], weight))
        return terms

    def reader(self, *payloads: Payload) -> Reader:
        """What gives these payloads their meaning. The oldest format among them decides."""
        return self._readers[min((payload.version for payload in payloads), default=wire.VERSION)]

    def encode(self, payload: Payload) -> Bytes:
        return wire.encode(payload, self._table)

    def decode(self, body: Bytes) -> Payload:
        """Decode a peer's update, and check all that a commit relies on."""
        payload = wire.decode(body, self._table, self._table_1)
        if not self.reader(payload).accepts(payload.blocks, self.layout):
            raise FormatError("the update is not this compressor's")
        if not 0 < statistics.step_fraction(payload.statistics) <= 1:
            raise FormatError("the update's share of the steps is not between 0 and 1")
        for index, raw in payload.buffers.items():
            if not is_finite(self.buffers[index].parse(raw)):
                raise FormatError(f"buffer {self.buffers[index].name!r} is not finite")
        return payload

    def make_room(self, payloads: Iterable[Payload] = ()) -> None:
        """Run out of memory now, if a commit would. What is freed stays in torch's cache for it."""
        layout, values = self.layout, self.outer.make_room(self.layout)
        if layout.device.type == "cuda":
            values += 2 * sum(len(p.blocks.keys.flat) + len(p.blocks.floats.flat) for p in payloads)
            layout.anchor.new_empty(values + max((b.size for b in layout.batches), default=0))
        for where in {param.parameter.device for param in layout.params} - {layout.device}:
            torch.empty(4 * max(self.sizes), dtype=torch.float32, device=where)

    def commit(self, updates: Sequence[Contribution], own: Accepted | None, alpha: float) -> None:
        """Step the anchor, and restart the model from it but for `alpha` of the local weights."""
        if not updates:
            self.restart()
            return
        layout, weights = self.layout, sum(each.weight for each in updates)
        # Each update stands for a full round's steps, even if no contributor took that many.
        divisor = weights / max(statistics.step_fraction(u.payload.statistics) for u in updates)
        # All is decoded first, as an update may depend on the anchor as it was.
        reader = self.reader(*(each.payload for each in updates))
        mean = reader.average([(each.payload.blocks, each.weight) for each in updates], layout)
        terms = self.terms(updates) if mean is None else [(layout.stage(mean), weights)]
        self.accept(own)
        snapshot = self._copies[0] if own and own.keeps_overlap else None
        if self.outer.fusable:
            self.outer.step_fused(partial(self._step, terms, divisor, snapshot, alpha))
        else:  # Any other optimizer may need whole tensors, so the outer gradient is built whole.
            gradient = torch.zeros_like(layout.anchor)
            layout.sweep(lambda batch: layout.kernels.add(batch, gradient[batch.span], terms))
            gradient /= gradient.new_full((), divisor)
            self.outer.step({param: param.view(gradient) for param in self.params})
            self.update_digest()
            self._land(layout.live(), snapshot, alpha)
        for index, buffer in enumerate(self.buffers):
            if senders := [each for each in updates if index in each.payload.buffers]:
                values = [buffer.parse(sender.payload.buffers[index]) for sender in senders]
                buffer.merge(values, [sender.weight for sender in senders])
            buffer.restart()

    def accept(self, own: Accepted | None) -> None:
        """Update the residual. The anchor, from which the surplus counts, must not have moved."""
        if own is not None:
            own.surplus.residual.accept(own.surplus, self.terms(own.transfer))
        self.decoded = {}

    def restart(self) -> None:
        """Give the model the shared weights."""
        self._land(self.layout.live(), None, 0.0)
        for buffer in self.buffers:
            buffer.restart()

    def update_digest(self, checksums: Sequence[Tensor] | None = None) -> None:
        """Bring `digest` up to date, from the chunks' checksums if a commit has computed those."""
        if checksums is None:
            layout = self.layout
            checksums = layout.sweep(lambda b: layout.kernels.checksum(b, layout.anchor[b.span]))
        self.digest = digest(*(each.numpy() for each in device.fetch(checksums)))

    def _step(self, terms: Terms, divisor: float, snapshot: Tensor | None, alpha: float) -> None:
        """Plain SGD. Where it can, the model takes the new anchor in the same pass."""
        layout, live, sgd = self.layout, self.layout.live(), self.outer.sgd(self.layout, divisor)
        at_once = layout.reaches(live) and not alpha

        def step(batch: Table) -> Any:
            model = (live, None if snapshot is None else snapshot[batch.span]) if at_once else ()
            return layout.kernels.step(batch, layout.anchor[batch.span], terms, sgd, *model)

        self.update_digest(layout.sweep(step))
        if not at_once:
            self._land(live, snapshot, alpha)

    def _land(self, live: Tensors, snapshot: Tensor | None, alpha: float) -> None:
        self.storage.wait()
        kernels = self.layout.kernels if self.layout.reaches(live) else reference
        kernels.land(self.layout.table, self.layout.anchor, live, snapshot, alpha)
        device.wait(tensor.device for tensor in live.tensors)


def _framing(name: str) -> int:
    """A bound on the bytes of an island's hello and envelopes to one peer."""
    return 768 + 3 * len(name.encode())
