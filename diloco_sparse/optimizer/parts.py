"""How islands with other ranks meet through a bucket.

They compare the settings and digests that a lone rank with the whole model would have. A rank holds
one run of each flattened tensor, and cuts that out of the updates and the states that overlap it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, lru_cache, partial, reduce
from itertools import chain, groupby
from operator import getitem
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from diloco_sparse import shards
from diloco_sparse.compress.base import Reader
from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import cpu, device
from diloco_sparse.kernels.table import Deltas, Row, Table
from diloco_sparse.optimizer import heal
from diloco_sparse.optimizer.fragment import Fragment, Members
from diloco_sparse.optimizer.state import SharedState
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import at_once
from diloco_sparse.transport.base import Update
from diloco_sparse.transport.quorum import Member
from diloco_sparse.wire import pytree
from diloco_sparse.wire.payload import Payload, parts_of
from diloco_sparse.wire.primitives import Bytes, Shape, as_bytes, digest, pack, tensor_bytes, unpack

_AT_ONCE = 8


class Part(Fragment):
    """What a rank with these `parts` holds of a fragment, laid out as there but with no state."""

    def __init__(self, own: Fragment, parts: bytes) -> None:
        tensors, buffers = own.all_params, own.all_buffers
        whole = [(p.number, [0] * len(p.shape), p.whole_shape) for p in tensors]
        boxes = unpack(parts or pack(whole), list[tuple[int, Shape, Shape]], "list of parts")
        for number, corner, shape in boxes:
            outer = tensors[number].whole_shape if 0 <= number < len(tensors) else None
            if (
                outer is None
                or not len(corner) == len(shape) == len(outer)
                or shape[1:] != outer[1:]
            ):
                raise FormatError(f"a part of tensor {number} is not some of its rows")
        params = [copy(tensors[number]).place(*box) for number, *box in boxes]
        layout = Layout(params, 0, partial(torch.empty, device="meta"))
        members = Members(params, buffers, tensors, buffers)
        super().__init__(members, layout, own.outer, own.compressor, own.storage)
        self.overlaps = []
        """An own chunk, one of the part, and where their common weights lie in each."""
        chunks = {name: [*run] for name, run in groupby(layout.chunks, lambda c: c.param.name)}
        rows: list[Any] = [np.empty((2, 0), int)]
        for here, mine in zip(own.layout.chunks, own.layout.table.rows, strict=True):
            for there in chunks.get(here.param.name, ()):
                shift = there.param.origin + there.begin - here.param.origin - here.begin
                if (start := max(shift, 0)) < (stop := min(shift + there.size, here.size)):
                    spans = slice(start, stop), slice(start - shift, stop - shift)
                    self.overlaps.append((here, there, *spans))
                    firsts, row = (
                        mine.down * np.arange(mine.height),
                        layout.table.rows[there.number],
                    )
                    held = np.flatnonzero((start <= firsts) & (firsts < stop))
                    theirs = (firsts[held] - shift) // row.down % row.height
                    rows.append((mine.row + held, row.row + theirs))
        self.rows = np.concatenate(rows, 1)
        """The own rows of statistics that begin in the part, and its rows in which they do."""
        self.common = sum(at.stop - at.start for _, _, at, _ in self.overlaps)

    def entries(self, payload: Payload, slot: int) -> Iterator[tuple[int, Any, Any]]:
        """For each overlap: the own chunk's number, and an update's positions and values in it."""
        deltas = self.reader(payload).decode(payload.blocks, self.layout, slot)
        staged = cpu.stage(self.layout.table, deltas, torch.device("cpu")).staged
        positions, values = (np.split(flat, ends[1:-1]) for flat, ends in (staged, deltas.values))
        for here, (_, n, *_), to, source in self.overlaps:
            at = positions[n] if len(positions[n]) else np.arange(len(values[n]), dtype=np.int32)
            held = (source.start <= at) & (at < source.stop)
            scaled = values[n][held].astype(np.float32) * deltas.scales[n]
            yield here.number, at[held] + (to.start - source.start), scaled


class Whole:
    """An island's ranks as one. Of what islands compare, the first rank's counts."""

    def __init__(self, shared: SharedState, ranks: RankGroup) -> None:
        self._shared, self._ranks, self._part = shared, ranks, cache(Part)
        self._checksums = lru_cache(2 * len(shared.fragments))(self._add_up)
        self._hashed, self._frozen = list[bytes](), list[bytes]()
        """The digests of this rank's frozen parameters, and from then those of the whole ones."""
        self.obstacle = self._find_obstacle()
        """Why a rank can only be paired with the same rank of an equal island, if that is so."""

    def _find_obstacle(self) -> str:
        shared, ends = self._shared, dict[str, float]()
        own = {name: (p.origin, p.size) for name, p in shared.params.items() if p.size}
        for held in self._ranks.all_gather(own, dict[str, tuple[int, int]]):
            for name, (origin, size) in held.items():
                ends[name] = origin + size if origin == ends.get(name, 0) else math.inf
        tensors = *shared.trained.values(), *shared.frozen.values()
        fits = ends == {name: p.numel() for name, p in shared.trained.items() if p.numel()}
        fits &= all(shards.local(tensor).shape[1:] == tensor.shape[1:] for tensor in tensors)
        if not all(self._ranks.all_gather(fits, bool)):
            return "this island is not one model whose tensors are whole or sharded by rows"
        if type(shared.fragment.compressor).average is not Reader.average:
            return "this compressor's mean depends on the chunks"
        if not all(outer.fusable for outer in shared.outers):
            return "this outer optimizer may round differently on other shards"
        return ""

    def settings(self, own: Mapping[str, str]) -> dict[str, str]:
        shared, whole = self._shared, {"number of ranks": "1"}
        for kind, tensors in ("", shared.trained), ("frozen ", shared.all_frozen):
            whole |= {f"shape of {kind}{name!r}": str(list(t.shape)) for name, t in tensors.items()}
        whole["order of tensors (digest)"] = digest(pack([*shared.trained, *shared.buffers])).hex()
        labels = (label for label in own if label.endswith("'s grouping (digest)"))
        for label, outer in zip(labels, shared.outers, strict=False):
            params = (p for f in shared.fragments if f.outer is outer for p in f.all_params)
            whole[label] = digest(pack([outer.indices.get(p.parameter, 0) for p in params])).hex()
        return {**whole, **own} | whole  # A reader builds the tensors in the labels' order.

    def member(self, own: Member) -> Member:
        frozen = self._shared.frozen_digest(self._frozen)
        hello = replace(own.hello, constants_digest=frozen, state_of_ranks=None)
        terms = replace(own.terms, fixed=self.settings(own.terms.fixed))
        return own._replace(hello=hello, terms=terms)

    def unite(self) -> bool:
        """Give the state the whole model's constants, and return whether the ranks can act as one.

        A state from paired ranks has each rank's, which cannot be replaced once buffers change.
        """
        shared, gather, own = self._shared, self._ranks.all_gather, self._shared.frozen_digests
        if self.obstacle or self._ranks.size == 1:
            return not self.obstacle
        if any(gather(own != self._hashed, bool)):
            self._hashed, self._frozen = own, list(map(self._hash, shared.all_frozen.values()))
        if all(gather(shared.constants_digest == shared.hash_constants(own), bool)):
            shared.constants_digest = gather(shared.hash_constants(self._frozen), bytes)[0]
        return len({*gather(shared.constants_digest, bytes)}) == 1

    def digest(self) -> bytes:
        shared, gather = self._shared, self._ranks.all_gather
        if self._ranks.size == 1:
            return shared.digest()
        self.unite()
        by_rank = gather([self._checksums(f, f.digest) for f in shared.fragments], list[list[int]])
        anchors = [digest(np.array(sums).sum(0, np.int32)) for sums in zip(*by_rank, strict=True)]
        return gather(shared.digest(anchors), bytes)[0]

    @property
    def max_update(self) -> int:
        """A bound on the bytes of any rank's update. A part may end within groups of the dither."""
        return (whole := self._part(self._shared.fragment, b"")).max_payload + 2**13 * len(
            whole.sizes
        )

    def decode(self, body: Bytes) -> tuple[Part, Payload]:
        part = self._part(self._shared.fragment, parts_of(body, self.max_update))
        return part, part.decode(body)

    def join(self, count: int, load: Callable[[int], tuple[Bytes, Any]]) -> tuple[Bytes, Payload]:
        """This rank's part of an update of `count` ranks. `load` gives one's body and `decode`."""
        own, rank, size = self._shared.fragment, self._ranks.rank, self._ranks.size
        near = range(rank * count // size, math.ceil((rank + 1) * count / size))
        (body, *_), found = map(list, zip(*at_once(load, near, _AT_ONCE), strict=True))
        others = sorted({*range(count)} - {*near}, key=lambda other: -abs(other - near.start))
        while missing := own.size - sum(part.common for part, _ in found):
            if missing < 0 or not others:
                raise FormatError("the parts of an update do not make up the whole tensors")
            found.append(load(others.pop())[1])

        def deltas(slot: int) -> Deltas:
            chunks: list[list[Any]] = [[] for _ in own.sizes]
            for number, *entries in chain(*(part.entries(sent, slot) for part, sent in found)):
                chunks[number].append(entries)
            return Deltas.of(map(_concatenated, chunks))

        if (first := found[0])[0].common == first[0].size == own.size:
            return body, first[1]
        statistics = own.statistics.join([(sent.statistics, part.rows) for part, sent in found])
        return body, first[1]._replace(statistics=statistics, joined=deltas)

    def share_buffers(self, updates: Sequence[Update]) -> list[Update]:
        """Give all ranks the buffers that the first has read, which are each first rank's."""
        own: Any = [{} if self._ranks.rank else update.decoded.buffers for update in updates]
        pairs = zip(updates, self._ranks.all_gather(own, list[dict[int, bytes]])[0], strict=True)
        return [each._replace(decoded=each.decoded._replace(buffers=b)) for each, b in pairs]

    def read(self, snapshot: Sequence[Iterator[Bytes]]) -> heal.Heal:
        """This rank's part of a snapshot, given the pieces of each rank's."""
        heads, limit = (
            [next(pieces, as_bytes(b"")) for pieces in snapshot],
            heal.limit(self._shared),
        )

        def load(rank: int) -> Any:
            return pytree.unflatten(
                *pytree.from_pieces(chain([heads[rank]], snapshot[rank]), limit)
            )

        return heal.check(self._shared, self.cut(list(map(pytree.outline, heads)), cache(load)), {})

    def cut(self, outlines: Sequence[Any], load: Callable[[int], Any]) -> dict[str, Any]:
        """This rank's part of some ranks' states. `load` gives one with more than its shapes."""
        shared, first, sources = self._shared, outlines[0], defaultdict[Param, list[Any]](list)

        def tensor(param: Param, *path: Any) -> torch.Tensor:
            runs = [
                reduce(getitem, path, load(rank)).view(-1)[at:][span]
                for rank, at, span in sources[param]
            ]
            room, _ = pytree.Spec("", "torch.float32", (param.size,)).mapped()
            return (torch.cat(runs, out=room) if runs else room).view(param.shape)

        def outer(index: int, saved: Any) -> Any:
            state, told = {}, []
            for param in shared.outers[index].group_of:
                held = (each["outer"][index]["state"].get(param.name, ()) for each in outlines)
                path = "outer", index, "state", param.name
                state[param.name] = {key: tensor(param, *path, key) for key in set().union(*held)}
            for rank, part in enumerate(parts[index]):
                if part.common and saved.get("own"):
                    told.append((load(rank)["outer"][index]["statistics"], part.rows))
            return saved | {
                "state": state,
                "statistics": shared.fragments[index].statistics.cut(told),
            }

        try:
            parts = [_stack(fragment, outlines) for fragment in shared.fragments]
            for rank, part in chain(*map(enumerate, parts)):
                for here, there, _, span in part.overlaps:
                    sources[here.param].append((rank, there.begin, span))
            has_values = shared.buffers and any(each[2] is not None for each in first["buffers"])
            state = {**first, "outer": [outer(*each) for each in enumerate(first["outer"])]}
            state["buffers"] = (
                (load(0) if has_values else first)["buffers"] if shared.buffers else ()
            )
            for key in ("anchor", "residual"):
                if any(each.get(key) for each in outlines):
                    state[key] = {name: tensor(p, key, name) for name, p in shared.params.items()}
            return state
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"the state is malformed: {error!r}") from None

    def _hash(self, tensor: torch.Tensor) -> bytes:
        """On the first rank, the digest of a whole tensor. Of its copies, any will do."""
        if not shards.is_sharded(tensor):
            return b"" if self._ranks.rank else digest(tensor_bytes(tensor))
        own = as_bytes(pack((shards.corner(tensor), tensor_bytes(shards.local(tensor)).data)))
        arrived = self._ranks.to_first(iter([own]))
        parts = (unpack(each, tuple[Shape, memoryview], "shard") for each in arrived)
        rows = {corner: data for corner, data in parts if data}
        return digest(*map(rows.__getitem__, sorted(rows)))

    def _add_up(self, fragment: Fragment, _digest: bytes) -> Any:
        """This rank's share of the whole tensors' checksums, which are sums over the weights."""
        layout, whole = fragment.layout, self._part(fragment, b"")
        rows: list[list[Row]] = [[] for _ in layout.chunks]
        for here, _, to, source in whole.overlaps:
            offset = here.param.span.start + here.begin + to.start
            rows[here.number].append(Row(0, 0, 0, offset, to.stop - to.start, first=source.start))

        def work(batch: Table) -> Any:
            pieces = Table([piece for row in batch.rows for piece in rows[row.number]])
            return layout.kernels.checksum(pieces, layout.anchor[batch.span])

        sums = np.zeros(len(whole.sizes), np.int32)
        found = np.concatenate([sums[:0], *device.fetch(layout.sweep(work))])
        np.add.at(sums, [there.number for _, there, *_ in whole.overlaps], found)
        return sums.tolist()


def _stack(own: Fragment, states: Sequence[Any]) -> list[Part]:
    """The parts of the ranks that have these states. Their rows follow one another."""
    boxes: list[list[Any]] = [[] for _ in states]
    for param in own.all_params:
        top = 0
        for held, anchors in zip(boxes, (state["anchor"] for state in states), strict=True):
            if param.name in anchors:
                shape = anchors[param.name].shape
                held.append((param.number, (top, *[0] * len(shape))[: len(shape)], shape))
                top += math.prod(shape[:1])
        if top != math.prod(param.whole_shape[:1]):
            raise FormatError(f"the state does not have the rows of {param.name!r}")
    return [Part(own, pack(held)) for held in boxes]


def _concatenated(entries: list[Any]) -> Any:
    return tuple(map(np.concatenate, zip(*entries, strict=True)))
