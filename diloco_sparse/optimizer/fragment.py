"""A fragment, which is the parameters and buffers that one round syncs, and that round's commit."""

import struct
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.base import Blocks, Compressor, Deltas, Reader
from diloco_sparse.compress.chunks import Chunk, Param, kernels_for, sweep
from diloco_sparse.compress.surplus import ErrorFeedback, Preparation, Transfer, WeightedDeltas, add
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Pending, Terms
from diloco_sparse.optimizer import statistics
from diloco_sparse.optimizer.buffers import Buffer, is_finite
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.storage import Storage
from diloco_sparse.ranks import RankGroup
from diloco_sparse.wire import payload as wire
from diloco_sparse.wire.payload import EMPTY, Payload, Table
from diloco_sparse.wire.primitives import Bytes, digest, pack

_CHUNKS_IN_USE = 32
"""A bound on the tensors of a chunk's size that a commit holds at once. The most seen is 22."""


class LocalWeights(NamedTuple):
    """What an update is made from: the live parameters, or with overlap a snapshot of them."""

    tensors: Mapping[str, Tensor]
    buffers: Mapping[int, Tensor]
    """The buffers that have changed, by their index in the fragment."""
    is_snapshot: bool
    preparation: Preparation = Preparation()


class Contribution(NamedTuple):
    """What the island in `slot` sent, and its weight in the sum."""

    payload: Payload
    slot: int
    weight: float


class Accepted(NamedTuple):
    """This island's update, which a round has taken, and the residual that it must leave."""

    local: LocalWeights
    sent: Contribution
    absorbed: Sequence[Contribution]
    feedback: ErrorFeedback
    keeps_overlap: bool
    """Whether the model keeps how far it has moved since the snapshot in `local`."""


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
    whole_sizes: list[int]
    """Those of all the fragment's whole tensors, whichever ranks hold them."""


class Fragment:
    """One rank's part of a fragment, and the layout of its updates. All of it is shared state."""

    def __init__(self, members: Members, outer: Outer, compressor: Compressor) -> None:
        params, buffers, whole_sizes = members
        self.params, self.buffers, self.outer, self.compressor = params, buffers, outer, compressor
        self.chunks = [chunk for param in params for chunk in param.chunks]
        self.sizes = tuple(chunk.size for chunk in self.chunks)
        self.size = sum(self.sizes)
        layout = statistics.Layout(params, whole_sizes)
        self.statistics = statistics.Statistics(layout)
        parts = [(param.number, param.corner, tuple(param.anchor.shape)) for param in params]
        self._table = Table(
            chunks=compressor.key_limits(self.chunks),
            buffers=[buffer.spec.nbytes for buffer in buffers],
            statistics=layout.sizes,
            parts=b"" if self.size == sum(whole_sizes) else pack(parts),
        )
        self._readers = {wire.VERSION: compressor, 1: compressor.version_1}
        self._table_1 = Table(self._readers[1].key_limits(self.chunks), self._table.buffers)
        self.max_payload = self._table.max_size
        self.least_payload = self._table.bare_size + self.size // 4096
        self.least_payload += statistics.LEAST_BYTES * outer.is_own
        """To make an update smaller than this, the step sizes would have to be absurd."""
        self.budget: Budget | None = None
        self.digest = b""
        """The digest of the anchors."""

    def local_weights(self, snapshot_in: Storage | None = None) -> LocalWeights:
        """The live weights by reference, or a snapshot of them in the given storage."""
        tensors = {param.name: param.local for param in self.params}
        if snapshot_in is not None:
            tensors = {name: snapshot_in.snapshot(tensor) for name, tensor in tensors.items()}
            device.wait(param.parameter.device for param in self.params)
        changes = {index: buffer.change() for index, buffer in enumerate(self.buffers)}
        changed = {index: value for index, value in changes.items() if value is not None}
        return LocalWeights(tensors, changed, is_snapshot=snapshot_in is not None)

    def filled(self, payload: Payload, blocks: Blocks) -> Payload:
        """A payload with these blocks in place of its own, and nothing for the other chunks."""
        return payload._replace(blocks=[blocks.get(chunk, EMPTY) for chunk in self.chunks])

    def blocks(self, payload: Payload) -> Blocks:
        return {c: b for c, b in zip(self.chunks, payload.blocks, strict=True) if not b.is_empty}

    def terms(self, *sums: Iterable[Contribution]) -> list[dict[Chunk, WeightedDeltas]]:
        """What each sum adds to each chunk. A payload that is in several is decoded once."""
        decoded: dict[int, Deltas] = {}
        results: list[Any] = [{chunk: [] for chunk in self.chunks} for _ in sums]
        for contributions, terms in zip(sums, results, strict=True):
            for payload, slot, weight in contributions:
                if id(payload) not in decoded:
                    decoded[id(payload)] = self.reader(payload).decode(self.blocks(payload), slot)
                for chunk, delta in decoded[id(payload)].items():
                    terms[chunk].append((delta, weight))
        return results

    def reader(self, *payloads: Payload) -> Reader:
        """What gives these payloads their meaning. The oldest format among them decides."""
        return self._readers[min((payload.version for payload in payloads), default=wire.VERSION)]

    def encode(self, payload: Payload) -> Bytes:
        return wire.encode(payload, self._table)

    def decode(self, body: Bytes) -> Payload:
        """Decode a peer's update, and check all that a commit relies on."""
        payload = wire.decode(body, self._table, self._table_1)
        if not self.reader(payload).accepts(self.blocks(payload)):
            raise FormatError("the update is not this compressor's")
        if not 0 < statistics.step_fraction(payload.statistics) <= 1:
            raise FormatError("the update's share of the steps is not between 0 and 1")
        for index, raw in payload.buffers.items():
            if not is_finite(self.buffers[index].parse(raw)):
                raise FormatError(f"buffer {self.buffers[index].name!r} is not finite")
        return payload

    def make_room(self) -> None:
        """Run out of memory now, if a commit would. What is freed stays in torch's cache for it."""
        whole = self.outer.allocate(self.params)
        passing = _CHUNKS_IN_USE * max(self.sizes, default=0)
        homes = {param.anchor.device for param in self.params}
        for where in homes | {param.parameter.device for param in self.params}:
            if where.type == "cuda":
                torch.empty(passing + whole * (where in homes), dtype=torch.float32, device=where)

    def restart(self) -> None:
        """Give the model the shared weights."""
        for param in self.params:
            param.local.copy_(param.anchor)
        for buffer in self.buffers:
            buffer.restart()

    def update_digest(self, checksums: Iterable[Pending[int]] | None = None) -> None:
        """Bring `digest` up to date, from each chunk's checksum if a commit has computed those."""
        if checksums is None:
            checksums = sweep(lambda c: kernels_for(c.anchor).checksum(c.anchor), self.chunks)
        self.digest = digest(*(struct.pack("<i", checksum()) for checksum in checksums))


class Commit:
    """One round's change to one fragment. `own` is None if this island did not contribute.

    The residual is updated in the same pass as the anchor, because the surplus is measured from
    the anchor as it was.
    """

    def __init__(
        self, fragment: Fragment, contributions: Sequence[Contribution], own: Accepted | None
    ) -> None:
        self._fragment, self._contributions = fragment, contributions
        total_weight = sum(contribution.weight for contribution in contributions)
        # Each update stands for a full round's steps, even if no contributor took that many.
        fractions = [statistics.step_fraction(each.payload.statistics) for each in contributions]
        self._divisor = total_weight / max(fractions, default=1.0)
        self._live = {param.name: param.local for param in fragment.params}
        self._local = own.local.tensors if own else self._live
        self._keeps_overlap = own is not None and own.keeps_overlap
        self._feedback: ErrorFeedback | None = None
        self._preparation, own_sums = Preparation(), list[Sequence[Contribution]]([(), ()])
        if own is not None and own.feedback.residuals:
            self._feedback, self._preparation = own.feedback, own.local.preparation
            own_sums = [own.absorbed, [own.sent]]
        # All is decoded first, as an update may depend on the anchor as it was.
        updates = [(fragment.blocks(each.payload), each.weight) for each in contributions]
        means = fragment.reader(*(each.payload for each in contributions)).average(updates)
        summed = contributions if means is None else ()
        self._deltas, absorbed, sent = fragment.terms(summed, *own_sums)
        self._deltas |= {c: [(mean, total_weight)] for c, mean in (means or {}).items()}
        self._transfers = {c: Transfer(absorbed[c], sent[c]) for c in fragment.chunks}
        self._scratch = threading.local()

    def run(self, alpha: float) -> None:
        """Step the anchor, and restart the model from it but for `alpha` of the local weights."""
        fragment = self._fragment
        if not self._contributions:
            fragment.restart()
        elif fragment.outer.fusable:
            fragment.outer.step_fused(lambda: fragment.update_digest(self._step_fused(alpha)))
        else:
            self._step_any(alpha)
            fragment.update_digest()
        for index, buffer in enumerate(fragment.buffers):
            if senders := [each for each in self._contributions if index in each.payload.buffers]:
                values = [buffer.parse(sender.payload.buffers[index]) for sender in senders]
                buffer.merge(values, [sender.weight for sender in senders])
            buffer.restart()

    def update_residual(self) -> None:
        """Update the residual in a pass of its own. The anchor must not have moved yet."""

        def work(chunk: Chunk) -> None:
            if self._feedback is not None:
                local = self._preparation.apply(chunk, chunk.read(self._local[chunk.name]))
                terms = Terms(chunk.anchor, local, local[:0])
                with self._feedback.accepting(chunk, terms, self._transfers[chunk]) as terms:
                    kernels_for(local).carry(terms)

        sweep(work, self._fragment.chunks, self._local.values())

    def _step_fused(self, alpha: float) -> list[Pending[int]]:
        """Plain SGD: one kernel does everything to a chunk while it is in cache, or on the GPU."""
        outer, chunks, feedback = self._fragment.outer, self._fragment.chunks, self._feedback
        steps = {p.name: outer.sgd(p, self._divisor) for p in self._fragment.params}

        def step(home: Chunk) -> Pending[int]:
            live, (sgd, momenta) = self._live[home.name], steps[home.name]
            chunk = home.near(live)
            anchor, where = chunk.anchor, chunk.anchor.device
            stored_momentum = None if momenta is None else momenta[chunk.span]
            momentum = None if stored_momentum is None else device.upload(stored_momentum, where)
            total = add(self._zeros_like(anchor), self._deltas[chunk])
            transfer = self._transfers[chunk]
            trained = chunk.read(live).clone() if alpha else None
            local = chunk.read(self._local[chunk.name])
            ahead = chunk.read(live).to(local) - local if self._keeps_overlap else None
            local = self._preparation.apply(chunk, local)
            own = Terms(anchor, local, local[:0])
            # The residual remembers its chunk, which must not be a copy that holds GPU memory.
            with feedback.accepting(home, own, transfer) if feedback else nullcontext(own) as terms:
                checksum: Pending[int] = kernels_for(anchor).commit(terms, momentum, total, sgd)
            # The kernel has left the new anchor in `local`.
            if ahead is not None:
                local = local + ahead
            chunk.write(live, local if trained is None else local.lerp_(trained, alpha))
            device.write_back(home.anchor, anchor)
            device.write_back(stored_momentum, momentum)
            return checksum

        return sweep(step, chunks, self._live.values())

    def _step_any(self, alpha: float) -> None:
        """Any other optimizer may need whole tensors, so the outer gradient is built whole."""
        params = self._fragment.params
        gradients = {param.name: torch.zeros_like(param.anchor) for param in params}

        def average(chunk: Chunk) -> None:
            total = add(gradients[chunk.name].view(-1)[chunk.span], self._deltas[chunk])
            total /= total.new_full((), self._divisor)

        self.update_residual()
        sweep(average, self._fragment.chunks)
        self._fragment.outer.step({param: gradients[param.name] for param in params})
        for param in params:
            live, shared = param.local, param.anchor
            if self._keeps_overlap:
                shared = shared + (live.to(shared) - self._local[param.name].to(shared))
            live.copy_(shared.lerp(live.to(shared), alpha) if alpha else shared)

    def _zeros_like(self, anchor: Tensor) -> Tensor:
        """Zeros that this thread uses for every chunk, as the kernel clears what it has read."""
        by_device, key, size = vars(self._scratch), str(anchor.device), anchor.numel()
        if key not in by_device or by_device[key].numel() < size:
            by_device[key] = torch.zeros_like(anchor)
        zeros: Tensor = by_device[key][:size]
        return zeros


def _framing(name: str) -> int:
    """A bound on the bytes of an island's hello and envelopes to one peer."""
    return 768 + 3 * len(name.encode())
