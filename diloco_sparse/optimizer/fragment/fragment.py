"""Fragments: the parameters and buffers that one round syncs, as found in the user's modules."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import naming, shards
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.base import Assignment, Reader
from diloco_sparse.compress.chunks import Chunk, Param, kernels_for, sweep
from diloco_sparse.compress.delta import Delta, WeightedDeltas
from diloco_sparse.compress.preparation import Preparation
from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Pending
from diloco_sparse.optimizer.fragment import statistics
from diloco_sparse.optimizer.fragment.buffers import Buffer, is_finite
from diloco_sparse.optimizer.fragment.outer import Outer
from diloco_sparse.optimizer.fragment.ownership import Ownership
from diloco_sparse.optimizer.fragment.plan import Budget, Participants, Plan
from diloco_sparse.optimizer.fragment.storage import Storage
from diloco_sparse.wire import payload as wire
from diloco_sparse.wire.payload import EMPTY, Block, Payload, Table
from diloco_sparse.wire.primitives import Bytes, digest, pack

_CHUNKS_IN_USE = 32
"""A bound on the tensors of a chunk's size that a commit holds at once. The most seen is 22."""
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class LocalWeights(NamedTuple):
    """What an update is made from: the live parameters, or with overlap a snapshot of them."""

    tensors: Mapping[str, Tensor]
    buffers: Mapping[int, Tensor]
    """The buffers that have changed, by their index in the fragment."""
    is_snapshot: bool
    preparation: Preparation = Preparation()


class Fragment:
    """One rank's part of a fragment, and the layout of its updates. All of it is shared state."""

    def __init__(
        self,
        params: list[Param],
        buffers: list[Buffer],
        outer: Outer,
        compressor: Compressor,
        whole_sizes: Sequence[int],
    ) -> None:
        """`whole_sizes` has those of the fragment's whole tensors, whichever ranks hold them."""
        self.params, self.buffers, self.outer, self.compressor = params, buffers, outer, compressor
        self.chunks = [chunk for param in params for chunk in param.chunks]
        self._sizes = tuple(chunk.size for chunk in self.chunks)
        self.size = sum(self._sizes)
        layout = statistics.Layout(params, whole_sizes)
        self.statistics = statistics.Statistics(layout)
        parts = [(param.number, param.corner, tuple(param.anchor.shape)) for param in params]
        self._table = Table(
            chunks=[compressor.key_limit(chunk) for chunk in self.chunks],
            buffers=[buffer.spec.nbytes for buffer in buffers],
            statistics=layout.sizes,
            parts=b"" if self.size == sum(whole_sizes) else pack(parts),
        )
        self._readers = {wire.VERSION: compressor, 1: compressor.version_1}
        self._table_1 = Table(
            list(map(self._readers[1].key_limit, self.chunks)), self._table.buffers
        )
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

    def plan(self, participants: Participants, slots: Mapping[str, int]) -> Plan:
        return Plan(participants, slots, self.compressor.relayed_from, self._sizes)

    def assignment(self, plan: Plan, name: str) -> Assignment:
        """What a plan asks of one island."""
        max_bytes = None
        if self.budget is not None:
            peers = plan.participants.members - 1
            # An update that is relayed leaves once, and then about twice as much goes out in sums.
            max_bytes = self.budget.per_peer(name, peers) * (peers // 3 if plan.relayed else 1)
        return Assignment(plan.slots[name], plan.owned(name), plan.coarser, max_bytes)

    def filled(self, payload: Payload, blocks: Mapping[Chunk, Block]) -> Payload:
        """A payload with these blocks in place of its own, and nothing for the other chunks."""
        return payload._replace(blocks=[blocks.get(chunk, EMPTY) for chunk in self.chunks])

    def reader(self, *payloads: Payload) -> Reader:
        """What gives these payloads their meaning. The oldest format among them decides."""
        return self._readers[min((payload.version for payload in payloads), default=wire.VERSION)]

    def encode(self, payload: Payload) -> Bytes:
        return wire.encode(payload, self._table)

    def decode(self, body: Bytes) -> Payload:
        """Decode a peer's update, and check all that a commit relies on."""
        payload = wire.decode(body, self._table, self._table_1)
        reader = self.reader(payload)
        for chunk, block in zip(self.chunks, payload.blocks, strict=True):
            if not block.is_empty and not reader.accepts(chunk, block):
                raise FormatError(f"the update of {chunk.name!r} is not this compressor's")
        if not 0 < statistics.step_fraction(payload.statistics) <= 1:
            raise FormatError("the update's share of the steps is not between 0 and 1")
        for index, raw in payload.buffers.items():
            if not is_finite(self.buffers[index].parse(raw)):
                raise FormatError(f"buffer {self.buffers[index].name!r} is not finite")
        return payload

    def density(self, payload: Payload) -> float:
        """The share of the weights for which a payload has a value."""
        return sum(map(self.compressor.count, self.chunks, payload.blocks)) / max(self.size, 1)

    def make_room(self) -> None:
        """Run out of memory now, if a commit would. What is freed stays in torch's cache for it."""
        whole = self.outer.allocate(self.params)
        passing = _CHUNKS_IN_USE * max(self._sizes, default=0)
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


class Contribution(NamedTuple):
    """What the island in `slot` sent, and its weight in the sum."""

    payload: Payload
    slot: int
    weight: float


def decode_chunk(
    fragment: Fragment, chunk: Chunk, *sums: Iterable[Contribution]
) -> list[WeightedDeltas]:
    """The terms that each sum has for a chunk. A block that is in several is decoded once."""
    decoded: dict[int, Delta] = {}
    results: list[WeightedDeltas] = [[] for _ in sums]
    for contributions, deltas in zip(sums, results, strict=True):
        for payload, slot, weight in contributions:
            block = payload.blocks[chunk.index]
            if block.is_empty:
                continue
            if id(block) not in decoded:
                decoded[id(block)] = fragment.reader(payload).decode(chunk, block, slot)
            deltas.append((decoded[id(block)], weight))
    return results


class Layout(NamedTuple):
    """One rank's view of the model."""

    fragments: list[Fragment]
    frozen: dict[str, Tensor]
    """The parameters that this rank owns and that are not trained."""
    borrowed: dict[str, Tensor]
    """The trainable parameters that another rank of the island syncs."""


def build_fragments(
    modules: Sequence[nn.Module],
    optimizers: Sequence[Optimizer] | None,
    compressor: Compressor,
    storage: Storage,
    ownership: Ownership,
) -> Layout:
    """Make one fragment of each module, with its outer optimizer or else the library's own step.

    A tensor that several modules share belongs to the first. With several fragments, names begin
    with the fragment's index, as in `1/weight`.
    """
    prefixes = [f"{index}/" if len(modules) > 1 else "" for index in range(len(modules))]
    homes: dict[nn.Parameter, int] = {}
    aliases: dict[nn.Parameter, list[str]] = {}
    buffers: list[list[Buffer]] = [[] for _ in modules]
    seen: set[tuple[nn.Module, str]] = set()
    for index, (module, prefix) in enumerate(zip(modules, prefixes, strict=True)):
        for parameter, names in naming.parameters(module).items():
            homes.setdefault(parameter, index)
            aliases.setdefault(parameter, []).extend([*(prefix + n for n in names), *names])
        for attribute, name in naming.buffers(module).items():
            if attribute not in seen and ownership.owns(getattr(*attribute)):
                seen.add(attribute)
                buffers[index].append(Buffer(prefix + name, *attribute))

    trainable = [parameter for parameter in homes if parameter.requires_grad]
    if not trainable:
        raise ValueError("model_fragments have no trainable parameter")
    precisions = compressor.precisions([aliases[parameter] for parameter in trainable])
    params: list[list[Param]] = [[] for _ in modules]
    whole_sizes: list[list[int]] = [[] for _ in modules]
    last_chunks, ranks = dict[int, Chunk](), ownership.ranks
    for parameter, precision in zip(trainable, precisions, strict=True):
        name, home = aliases[parameter][0], homes[parameter]
        _check(name, parameter)
        if ownership.owns(parameter):
            param = Param(
                name,
                parameter,
                storage.zeros(shards.local(parameter).shape),
                precision,
                rank=ranks.rank,
                number=len(whole_sizes[home]),
                previous=last_chunks.get(home),
            )
            params[home].append(param)
            if param.chunks:
                last_chunks[home] = param.chunks[-1]
        whole_sizes[home].append(parameter.numel())

    outers = _outers(optimizers, params, storage)
    fragments = [
        Fragment(params[index], buffers[index], outers[index], compressor, whole_sizes[index])
        for index in range(len(modules))
    ]
    if (limit := compressor.byte_limit) is not None:
        for fragment in fragments:
            fragment.budget = Budget.of_rank(limit, fragment.size, fragment.least_payload, ranks)
    frozen: dict[str, Tensor] = {
        aliases[p][0]: p for p in homes if not p.requires_grad and ownership.owns(p)
    }
    borrowed: dict[str, Tensor] = {aliases[p][0]: p for p in trainable if not ownership.owns(p)}
    return Layout(fragments, frozen, borrowed)


def _outers(
    optimizers: Sequence[Optimizer] | None, params: Sequence[list[Param]], storage: Storage
) -> list[Outer]:
    """The outer step of each fragment. Several may share an optimizer."""
    if optimizers is None:
        return [Outer(None, own, storage) for own in params]
    stepped: dict[Optimizer, list[Param]] = {}
    for optimizer, own in zip(optimizers, params, strict=True):
        stepped.setdefault(optimizer, []).extend(own)
    outers = {optimizer: Outer(optimizer, own, storage) for optimizer, own in stepped.items()}
    return [outers[optimizer] for optimizer in optimizers]


def _check(name: str, parameter: nn.Parameter) -> None:
    if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
        raise ValueError(f"parameter {name!r} has no values yet; materialise the model first")
    if getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False):
        raise ValueError(
            f"parameter {name!r} is managed by FullyShardedDataParallel (FSDP1), which is not "
            "supported; shard the model with torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    if parameter.dtype not in _DTYPES:
        raise ValueError(f"parameter {name!r} is {parameter.dtype}, which cannot be synced")
