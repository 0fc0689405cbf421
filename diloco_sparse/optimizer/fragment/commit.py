"""The second pass over a fragment's weights: average the updates, and take the outer step."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.chunks import Chunk, kernels_for, sweep
from diloco_sparse.compress.delta import WeightedDeltas, add
from diloco_sparse.compress.feedback import ErrorFeedback, Transfer
from diloco_sparse.compress.preparation import Preparation
from diloco_sparse.kernels import device
from diloco_sparse.kernels.device import parallel_map
from diloco_sparse.kernels.reference import Pending
from diloco_sparse.optimizer.fragment.fragment import Contribution, Fragment, decode_chunk
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.fragment.statistics import step_fraction


class Accepted(NamedTuple):
    """This island's proposal, which a round has taken, and the residual that it must leave."""

    proposal: Proposal
    feedback: ErrorFeedback
    keeps_overlap: bool = False
    """Whether the model keeps how far it has moved since the proposal's snapshot."""


class Commit:
    """One round's change to one fragment. `own` is None if this island did not contribute.

    The residual is updated in the same pass as the anchor, because the surplus is measured from
    the anchor as it was.
    """

    def __init__(
        self, fragment: Fragment, contributions: Sequence[Contribution], own: Accepted | None
    ) -> None:
        self._fragment, self._contributions = fragment, contributions
        self._total_weight = sum(contribution.weight for contribution in contributions)
        # Each update stands for a full round's steps, even if no contributor took that many.
        fractions = [step_fraction(each.payload.statistics) for each in contributions]
        self._divisor = self._total_weight / max(fractions, default=1.0)
        self._live = {param.name: param.local for param in fragment.params}
        self._local = own.proposal.local.tensors if own else self._live
        self._keeps_overlap = own is not None and own.keeps_overlap
        self._feedback: ErrorFeedback | None = None
        self._absorbed: Sequence[Contribution] = ()
        self._sent: Sequence[Contribution] = ()
        self._preparation = Preparation()
        if own is not None and own.feedback.residuals:
            self._feedback, self._absorbed = own.feedback, own.proposal.absorbed
            self._sent = [Contribution(own.proposal.sent, own.proposal.assignment.slot, 1.0)]
            self._preparation = own.proposal.local.preparation
        self._reader = fragment.reader(*(each.payload for each in contributions))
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
        """Update the residual alone, for an update that the other islands have committed."""
        self._sweep_with_residual(lambda chunk, deltas: None)

    def _step_fused(self, alpha: float) -> list[Pending[int]]:
        """Plain SGD: one kernel does everything to a chunk while it is in cache, or on the GPU."""
        outer, chunks, feedback = self._fragment.outer, self._fragment.chunks, self._feedback
        steps = {p.name: outer.sgd(p, self._divisor) for p in self._fragment.params}
        # Python runs several times slower after a kernel has swept the caches, so this comes first.
        on_host = [chunk for chunk in chunks if self._live[chunk.name].is_cpu]
        decoded = dict(zip(on_host, parallel_map(self._decode, on_host), strict=True))

        def step(home: Chunk) -> Pending[int]:
            live, (sgd, momenta) = self._live[home.name], steps[home.name]
            chunk = home.near(live)
            anchor, where = chunk.anchor, chunk.anchor.device
            stored_momentum = None if momenta is None else momenta[chunk.span]
            momentum = None if stored_momentum is None else device.upload(stored_momentum, where)
            deltas, transfer = decoded.pop(chunk) if chunk in decoded else self._decode(chunk)
            total = add(self._zeros_like(anchor), deltas)
            trained = chunk.read(live).clone() if alpha else None
            local = chunk.read(self._local[chunk.name])
            ahead = chunk.read(live).to(local) - local if self._keeps_overlap else None
            local = self._preparation.apply(chunk, local)
            # The residual remembers its chunk, which must not be a copy that holds GPU memory.
            update = feedback.accepting(home, where, transfer) if feedback else nullcontext()
            decay = feedback.decay if feedback else 0.0
            with update as residual:
                checksum: Pending[int] = kernels_for(anchor).commit(
                    anchor, local, residual, momentum, total, decay, sgd
                )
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

        def average(chunk: Chunk, deltas: WeightedDeltas) -> None:
            total = add(gradients[chunk.name].view(-1)[chunk.span], deltas)
            total /= total.new_full((), self._divisor)

        self._sweep_with_residual(average)
        self._fragment.outer.step({param: gradients[param.name] for param in params})
        for param in params:
            live, shared = param.local, param.anchor
            if self._keeps_overlap:
                shared = shared + (live.to(shared) - self._local[param.name].to(shared))
            live.copy_(shared.lerp(live.to(shared), alpha) if alpha else shared)

    def _sweep_with_residual(self, use: Callable[[Chunk, WeightedDeltas], None]) -> None:
        """Update each chunk's residual, and pass its decoded contributions to `use`."""

        def work(chunk: Chunk) -> None:
            deltas, transfer = self._decode(chunk)
            if self._feedback is not None:
                local = self._preparation.apply(chunk, chunk.read(self._local[chunk.name]))
                self._feedback.accept(chunk, local, transfer)
            use(chunk, deltas)

        sweep(work, self._fragment.chunks, self._local.values())

    def _decode(self, chunk: Chunk) -> tuple[WeightedDeltas, Transfer]:
        """The contributions to a chunk, and its residual's change. Both need the old anchor."""
        blocks = [(each.payload.blocks[chunk.index], each.weight) for each in self._contributions]
        mean = self._reader.average(chunk, [pair for pair in blocks if not pair[0].is_empty])
        terms = self._contributions if mean is None else ()
        deltas, *own = decode_chunk(self._fragment, chunk, terms, self._absorbed, self._sent)
        return deltas if mean is None else [(mean, self._total_weight)], Transfer(*own)

    def _zeros_like(self, anchor: Tensor) -> Tensor:
        """Zeros that this thread uses for every chunk, as the kernel clears what it has read."""
        by_device, key, size = vars(self._scratch), str(anchor.device), anchor.numel()
        if key not in by_device or by_device[key].numel() < size:
            by_device[key] = torch.zeros_like(anchor)
        zeros: Tensor = by_device[key][:size]
        return zeros
