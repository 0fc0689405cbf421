"""How islands with different ranks meet through a bucket.

They compare the settings and digests that a lone rank with the whole model would have. A rank holds
some rows of each tensor, and cuts those out of the updates and the states that overlap them.
"""

import math
from collections import Counter, defaultdict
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
from diloco_sparse.transport.quorum import Member
from diloco_sparse.wire import pytree
from diloco_sparse.wire.payload import Payload, parts_of
from diloco_sparse.wire.primitives import Bytes, Shape, as_bytes, digest, pack, tensor_bytes, unpack

_AT_ONCE = 8


class Part(Fragment):
    """What a rank with these `parts` holds of a fragment, laid out as there but with no state."""

    def __init__(self, own: Fragment, parts: bytes) -> None:
        tensors, buffers = own.all_params, own.all_buffers
        whole = [(param.number, (), param.whole_shape) for param in tensors]
        boxes = unpack(parts, list[tuple[int, Shape, Shape]], "list of parts") if parts else whole
        by_number = {number: box for number, *box in boxes}
        params = [_rows_of(p, *by_number[p.number]) for p in tensors if p.number in by_number]
        layout = Layout(params, 0, partial(torch.empty, device="meta"))
        members = Members(params, buffers, tensors, buffers)
        super().__init__(members, layout, own.outer, own.compressor, own.storage)
        self.overlaps = []
        """An own chunk, one of the part, and where their common weights lie in each."""
        chunks = {name: [*run] for name, run in groupby(layout.chunks, lambda c: c.param.name)}
        rows: list[Any] = [np.empty((2, 0), int)]
        for here, mine in zip(own.layout.chunks, own.layout.table.rows, strict=True):
            origin, firsts = here.param.origin + here.begin, mine.down * np.arange(mine.height)
            for there in chunks.get(here.param.name, ()):
                shift = there.param.origin + there.begin - origin
                if (start := max(shift, 0)) < (stop := min(shift + there.size, here.size)):
                    spans = slice(start, stop), slice(start - shift, stop - shift)
                    self.overlaps.append((here, there, *spans))
                    held = np.flatnonzero((start <= firsts) & (firsts < stop))
                    row = layout.table.rows[there.number]
                    theirs = (firsts[held] - shift) // row.down % row.height
                    rows.append((mine.row + held, row.row + theirs))
        self.rows = np.concatenate(rows, 1)
        """The own rows of statistics that begin in the part, and its rows in which they do."""
        self.common = sum(to.stop - to.start for _, _, to, _ in self.overlaps)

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
        """A lone rank's settings. The tensors stand in their order, by which updates count them."""
        shared, whole = self._shared, {"number of ranks": "1"}
        for kind, tensors in ("", shared.trained), ("frozen ", shared.all_frozen):
            whole |= {f"shape of {kind}{name!r}": str(list(t.shape)) for name, t in tensors.items()}
        whole["order of tensors (digest)"] = digest(pack([*shared.trained, *shared.buffers])).hex()
        labels = (label for label in own if label.endswith("'s grouping (digest)"))
        for label, outer in zip(labels, shared.outers, strict=False):
            params = (p for f in shared.fragments if f.outer is outer for p in f.all_params)
            whole[label] = digest(pack([outer.indices.get(p.parameter, 0) for p in params])).hex()
        return whole | {label: text for label, text in own.items() if label not in whole}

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
        self.unite()  # A state may have been loaded.
        by_rank = gather([self._checksums(f, f.digest) for f in shared.fragments], list[list[int]])
        anchors = [digest(np.array(sums).sum(0, np.int32)) for sums in zip(*by_rank, strict=True)]
        return gather(shared.digest(anchors), bytes)[0]

    def max_update(self) -> int:
        """A bound on any rank's update. A part's chunks may cut groups of the dither in two."""
        whole = self._part(self._shared.fragment, b"")
        return whole.max_payload + 2**13 * len(whole.sizes)

    def decode(self, body: Bytes) -> tuple[Part, Payload]:
        part = self._part(self._shared.fragment, parts_of(body, self.max_update()))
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
            chunks: Any = [[np.empty(0, np.int32), np.empty(0, np.float32)] for _ in own.sizes]
            for number, *entries in chain(*(part.entries(sent, slot) for part, sent in found)):
                chunks[number] = list(map(np.append, chunks[number], entries))
            return Deltas.of(chunks)

        first, payload = found[0]
        if first.common == first.size == own.size:
            return body, payload
        statistics = own.statistics.join([(sent.statistics, part.rows) for part, sent in found])
        return body, payload._replace(statistics=statistics, joined=deltas)

    def read(self, snapshot: Sequence[Iterator[Bytes]]) -> heal.Heal:
        """This rank's part of a snapshot, given the pieces of each rank's."""
        heads = [next(pieces, as_bytes(b"")) for pieces in snapshot]

        @cache
        def load(rank: int) -> Any:
            pieces = chain([heads[rank]], snapshot[rank])
            return pytree.unflatten(*pytree.from_pieces(pieces, heal.limit(self._shared)))

        return heal.check(self._shared, self.cut(list(map(pytree.outline, heads)), load), {})

    def cut(self, outlines: Sequence[Any], load: Callable[[int], Any]) -> dict[str, Any]:
        """This rank's part of the states of an island's ranks. `load` gives one's values too."""
        shared, sources = self._shared, defaultdict[Param, list[Any]](list)

        def tensor(param: Param, *path: Any) -> torch.Tensor:
            held = ((reduce(getitem, path, load(rank)), *run) for rank, *run in sources[param])
            runs = [theirs.view(-1)[begin:][span].cpu() for theirs, begin, span in held]
            room, _ = pytree.Spec("", "torch.float32", (param.size,)).mapped()
            return (torch.cat(runs, out=room) if param.size else room).view(param.shape)

        def outer(index: int, saved: Any) -> Any:
            state = {}
            for param in shared.outers[index].group_of:
                held = (each["outer"][index]["state"].get(param.name, ()) for each in outlines)
                path = "outer", index, "state", param.name
                state[param.name] = {key: tensor(param, *path, key) for key in set().union(*held)}
            near = [(r, p) for r, p in enumerate(parts[index]) if p.common and saved.get("own")]
            told = [(load(rank)["outer"][index]["statistics"], part.rows) for rank, part in near]
            statistics = shared.fragments[index].statistics.cut(told)
            return saved | {"state": state, "statistics": statistics}

        try:
            parts = [list(self._stack(fragment, outlines)) for fragment in shared.fragments]
            for rank, part in chain(*map(enumerate, parts)):
                for here, there, _, span in part.overlaps:
                    sources[here.param].append((rank, there.begin, span))
            state = dict(outlines[0])
            state["outer"] = [outer(*each) for each in enumerate(state["outer"])]
            state["buffers"] = state["buffers"] if shared.buffers else ()
            if any(value is not None for *_, value in state["buffers"]):
                state["buffers"] = load(0)["buffers"]
            for key in ("anchor", "residual"):
                if any(each.get(key) for each in outlines):
                    state[key] = {name: tensor(p, key, name) for name, p in shared.params.items()}
            return state
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"the state is malformed: {error!r}") from None

    def _stack(self, own: Fragment, states: Sequence[Any]) -> Iterator[Part]:
        """The parts of the ranks that have these states. Their rows follow one another."""
        tops = Counter[Param]()
        for anchors in (state["anchor"] for state in states):
            shapes = {p: anchors[p.name].shape for p in own.all_params if p.name in anchors}
            part = self._part(own, pack([(p.number, [tops[p]], s) for p, s in shapes.items()]))
            tops.update({param: math.prod(shape[:1]) for param, shape in shapes.items()})
            unknown = anchors.keys() - self._shared.trained.keys()
            if unknown or [param.shape for param in part.params] != list(shapes.values()):
                raise FormatError("the state does not hold rows of this model's tensors")
            yield part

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
        layout, whole, rows = fragment.layout, self._part(fragment, b""), []
        for here, there, to, source in whole.overlaps:
            offset = here.param.span.start + here.begin + to.start
            rows.append(Row(there.number, 0, 0, offset, to.stop - to.start, first=source.start))
        sums, table = np.zeros(len(whole.sizes), np.int32), Table(rows)
        if rows:
            (found,) = device.fetch([layout.kernels.checksum(table, layout.anchor[table.span])])
            np.add.at(sums, table.records["number"], found.numpy())
        return sums.tolist()


def _rows_of(param: Param, corner: Shape, shape: Shape) -> Param:
    """The rows that a box begins and ends at. `Part.decode` refuses a box that is anything else."""
    part, whole, top = copy(param), param.whole_shape, sum(corner[:1])
    if whole:
        part.corner = top, *[0] * len(whole[1:])
        part.shape = torch.Size([len(range(whole[0])[top:][: sum(shape[:1])]), *whole[1:]])
    part.size = part.shape.numel()
    return part
