"""A follower's targets in memory: tensors, or an engine behind a callback."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diloco_sparse import naming
from diloco_sparse.patches.codec import gpu
from diloco_sparse.patches.codec.apply import Verified, digest_of
from diloco_sparse.patches.codec.section import Change
from diloco_sparse.patches.sync.publications import Publication
from diloco_sparse.patches.sync.targets import Hop, Target, blaming, rebuild_all
from diloco_sparse.patches.tensors import tensor_bytes as slabs
from diloco_sparse.patches.tensors.tensor_bytes import Table, TensorSlab


class Live(Target):
    """Tensors that are patched where they lie."""

    def __init__(self, weights: nn.Module | Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._published: Table = {}

    def digest(self) -> bytes | None:
        return digest_of(self._slabs())

    def follow(self, hops: Sequence[Hop]) -> None:
        self._published = hops[-1].patch.table
        live = self._slabs()
        if live:
            slabs.require_same(slabs.table_of(live), hops[-1].patch.table, "the model", "the store")
        if hops[0].patch.base is None or hops[0].publication.number < self.floor:
            scratch = slabs.allocate(hops[-1].patch.table)
            slabs.require_tied(live, rebuild_all(hops, live, scratch))
            with self._moving_to(hops[-1].publication):
                self._replace(scratch)
            return
        for hop in hops:
            with blaming(hop):
                patch = Verified(hop.patch, live, budget=float("inf"))
            self._apply(patch, hop.publication)

    @contextmanager
    def _moving_to(self, publication: Publication) -> Iterator[None]:
        """Holders wait, and if the writes fail the weights are no known publication."""
        with self.gate.closed():
            self.publication = None
            yield
            self.mark(publication)

    def _apply(self, patch: Verified, publication: Publication) -> None:
        with self._moving_to(publication):
            patch.write()

    def _replace(self, new: dict[str, TensorSlab]) -> None:
        live = self._slabs()
        with torch.inference_mode():
            for name, slab in live.items():
                slab.tensor.copy_(new[name].tensor, non_blocking=gpu.holds(slab))
        gpu.settle(live)

    def _slabs(self) -> dict[str, TensorSlab]:
        weights = self._weights
        found = slabs.of_tensors(
            naming.tensors(weights) if isinstance(weights, nn.Module) else weights
        )
        # Casting a `state_dict` unties it, so a publisher may have sent an alias too.
        unsent = slabs.ties(found).keys() - self._published.keys()
        return {name: slab for name, slab in found.items() if name not in unsent}


class Changed(NamedTuple):
    """One tensor for an engine to load."""

    name: str
    tensor: Tensor
    """All of the new tensor, on the host. The follower owns it."""
    indices: Tensor | None
    """The flat indices of the elements that changed, in any order; None if any may have."""


class Engine(Live):
    """Weights in a layout of their own, known only through a copy on the host."""

    def __init__(self, load: Callable[[list[Changed]], object]) -> None:
        self._copy: dict[str, Tensor] = {}
        super().__init__(self._copy)
        self._load = load

    def digest(self) -> bytes | None:
        # Unless the last load is known to have worked, the copy says nothing about the engine.
        return super().digest() if self.publication is not None else None

    def _apply(self, patch: Verified, publication: Publication) -> None:
        found: dict[str, list[np.ndarray] | None] = {}
        for chunk, edit in patch.all_edits():
            parts = found.setdefault(chunk.name, [])
            if (
                parts is None
                or not isinstance(edit, Change)
                or self._copy[chunk.name].itemsize != 2
            ):
                found[chunk.name] = None
            else:
                parts.append(edit.positions.astype(np.int64) + chunk.start // 2)
        changes = [
            Changed(
                name,
                self._copy[name],
                None if parts is None else torch.from_numpy(np.concatenate(parts)),
            )
            for name, parts in found.items()
        ]
        with self._moving_to(publication):
            patch.write()
            self._load(changes)

    def _replace(self, new: dict[str, TensorSlab]) -> None:
        self._copy.update({name: slab.tensor for name, slab in new.items()})
        self._load([Changed(name, tensor, None) for name, tensor in self._copy.items()])
