"""A follower's targets in memory: tensors, or an engine behind a callback."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diloco_sparse.patches import gpu_chunks
from diloco_sparse.patches.apply import VerifiedPatch, digest_of
from diloco_sparse.patches.publications import Publication
from diloco_sparse.patches.saved import SavedView
from diloco_sparse.patches.schema import Schema, require_same
from diloco_sparse.patches.section import SparseWrite
from diloco_sparse.patches.targets import PatchStep, Target, blaming, rebuild_all
from diloco_sparse.patches.tensor_bytes import (
    TorchBytes,
    allocate,
    find_ties,
    require_tied,
    schema_of,
    wrap_tensors,
)


class TensorTarget(Target):
    """A module or named tensors, which are patched in place."""

    def __init__(self, weights: nn.Module | Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._published: Schema = {}
        self._view: SavedView | None = None

    def digest(self) -> bytes | None:
        return digest_of(self._wrap()[0])

    def follow(self, steps: Sequence[PatchStep], goal: Publication, fetch_files: object) -> None:
        if not steps:
            return
        self._published = steps[-1].patch.schema
        live, self._view = self._wrap()
        if live:
            require_same(schema_of(live), steps[-1].patch.schema, "the model", "the store")
        # A route through a snapshot or an older version is built aside: readers see only its end.
        if steps[0].patch.base is None or steps[0].publication.number < self.last_number:
            scratch = allocate(steps[-1].patch.schema)
            require_tied(live, rebuild_all(steps, live, scratch))
            with self._moving_to(steps[-1].publication):
                self._replace(live, scratch)
            return
        for step in steps:
            with blaming(step.item):
                # If the result is wrong, the follower hashes the weights to find the cause.
                patch = VerifiedPatch(step.patch, live, budget=float("inf"), check_base=False)
            self._apply(patch, step.publication)

    @contextmanager
    def _moving_to(self, publication: Publication) -> Iterator[None]:
        """Lock out readers during the writes. If those fail, the publication is left unknown."""
        with self.lock.writing():
            self.publication = None
            yield
            if self._view is not None:
                self._view.write_back()
            self.mark(publication)

    def _apply(self, patch: VerifiedPatch, publication: Publication) -> None:
        with self._moving_to(publication):
            patch.write()

    def _replace(self, live: dict[str, TorchBytes], new: dict[str, TorchBytes]) -> None:
        with torch.inference_mode():
            for name, weight in live.items():
                weight.tensor.copy_(new[name].tensor, non_blocking=gpu_chunks.is_on_gpu(weight))
        gpu_chunks.wait_for_writes(live)

    def _wrap(self) -> tuple[dict[str, TorchBytes], SavedView | None]:
        weights, view = self._weights, None
        if isinstance(weights, nn.Module):
            weights = (view := SavedView(weights, self._published)).tensors
        found = wrap_tensors(weights)
        # A tied name counts only if it was published, as it is when a cast `state_dict` lost the
        # tie.
        unsent = find_ties(found).keys() - self._published.keys()
        return {name: weight for name, weight in found.items() if name not in unsent}, view


class Changed(NamedTuple):
    """One tensor for an engine to load."""

    name: str
    tensor: Tensor
    """The whole new tensor, on the host. The follower owns it."""
    indices: Tensor | None
    """The flat indices of the elements that changed, in any order; None if any may have."""


class EngineTarget(TensorTarget):
    """An engine that has its own layout. A copy on the host is patched and handed to `load`."""

    def __init__(self, load: Callable[[list[Changed]], object]) -> None:
        self._copy: dict[str, Tensor] = {}
        super().__init__(self._copy)
        self._load = load

    def digest(self) -> bytes | None:
        # Unless the last load is known to have worked, the copy says nothing about the engine.
        return super().digest() if self.publication is not None else None

    def _apply(self, patch: VerifiedPatch, publication: Publication) -> None:
        sparse: dict[str, list[Tensor]] = {}
        dense = set()  # The tensors whose changes cannot be given as indices of elements.
        for chunk, edit in patch.all_edits():
            parts = sparse.setdefault(chunk.name, [])
            if isinstance(edit, SparseWrite) and self._copy[chunk.name].itemsize == 2:
                parts.append(torch.from_numpy(edit.positions).long() + chunk.start // 2)
            else:
                dense.add(chunk.name)
        changes = [
            Changed(name, self._copy[name], None if name in dense else torch.cat(parts))
            for name, parts in sparse.items()
        ]
        with self._moving_to(publication):
            patch.write()
            self._load(changes)

    def _replace(self, live: dict[str, TorchBytes], new: dict[str, TorchBytes]) -> None:
        self._copy.update({name: weight.tensor for name, weight in new.items()})
        self._load([Changed(name, tensor, None) for name, tensor in self._copy.items()])
