"""What a follower keeps current: the interface, tensors in memory, and an engine's callback."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec import Decoder, digest_of
from diloco_sparse.patches.files import Files
from diloco_sparse.patches.format import Patch
from diloco_sparse.patches.models import SavedView
from diloco_sparse.patches.publications import Item, Publication
from diloco_sparse.patches.tensors import Hashes, Model, SparseWrite, Tensors, Weights, require_same


class Step(NamedTuple):
    """A downloaded patch or snapshot, and the publication that it leads to."""

    patch: Patch
    publication: Publication
    item: Item


class Changed(NamedTuple):
    """One tensor for an engine to load."""

    name: str
    tensor: Tensor
    """The whole new tensor, on the host. The follower owns it."""
    indices: Tensor | None
    """The flat indices of the elements that changed, in any order; None if any may have."""


class ItemError(Exception):
    """An item that could not be read or applied, and why. The target's weights may be to blame."""


@contextmanager
def blaming(item: Item) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, FormatError, MismatchError) as error:
        raise ItemError(item, f"{item.path}: {error}") from error


def rebuild_all(steps: Sequence[Step], start: Weights, output: Weights) -> Hashes:
    """Apply the steps to `start`, write the result to `output`, and return its chunks' hashes."""
    for step in steps:
        with blaming(step.item):
            require_same(output.schema(), step.patch.schema, "the result", "the patch")
            hashes = Decoder(step.patch, start if step.patch.base else output).rebuild(output)
        start = output
    return hashes


class Target(ABC):
    """Weights that admit many readers or one writer. A waiting writer goes first."""

    def __init__(self) -> None:
        self._updating, self._changed = threading.Lock(), threading.Condition()
        self._readers: list[int] = []
        self._writer: int | None = None
        self.publication: Publication | None = None
        """The publication that the weights hold, if that is known."""
        self.last_number = self.last_step = 0
        """The number and the step of the last publication that they were known to hold."""
        self.run: str | None = None
        """The id of the run that they have followed, if its store named one."""

    @abstractmethod
    def digest(self) -> bytes | None:
        """Compute the digest of the weights, or return None if there are none."""

    @abstractmethod
    def follow(self, steps: Sequence[Step], goal: Publication, fetch: Callable[[], Files]) -> None:
        """Apply any steps to `goal`. Readers see whole versions, none before `last_number`."""

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The block of one update, which excludes all others."""
        if threading.get_ident() in self._readers:
            raise RuntimeError("the weights cannot be updated inside `with follower.hold()`")
        with self._updating:
            yield

    @contextmanager
    def reading(self) -> Iterator[Publication | None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._writer in (None, me) or me in self._readers)
            self._readers.append(me)
        try:
            yield self.publication
        finally:
            with self._changed:
                self._readers.remove(me)
                self._changed.notify_all()

    @contextmanager
    def moving_to(self, goal: Publication) -> Iterator[None]:
        """Lock out readers during the writes. If those fail, the publication is left unknown."""
        with self._changed:
            self._writer = threading.get_ident()
            try:
                self._changed.wait_for(lambda: not self._readers)
                self.publication = None
                yield
                self.publication, self.last_number, self.last_step = goal, goal.number, goal.step
            finally:
                self._writer = None
                self._changed.notify_all()


class TensorTarget(Target):
    """A module or named tensors, which are patched in place."""

    def __init__(self, weights: Model) -> None:
        super().__init__()
        self._weights, self._published = weights, dict[str, Any]()

    def digest(self) -> bytes | None:
        return digest_of(self._live()[0])

    def follow(self, steps: Sequence[Step], goal: Publication, fetch: object) -> None:
        if not steps:
            return
        self._published = steps[-1].patch.schema
        live, self._write_back = self._live()
        if live:
            require_same(live.schema(), self._published, "the model", "the store")
        # A route through a snapshot or an older version is built aside: readers see only its end.
        if steps[0].patch.base is None or steps[0].publication.number < self.last_number:
            new = Weights.empty(self._published)
            live.require_tied(rebuild_all(steps, live, new))
            with self.moving_to(steps[-1].publication):
                self._replace(live, new.tensors())
            return
        for step in steps:
            with blaming(step.item):
                # If the result is wrong, the follower hashes the weights to find the cause.
                patch = Decoder(step.patch, live).verify(check_base=False)
            self._apply(patch, step.publication)

    def _apply(self, patch: Decoder, publication: Publication) -> None:
        with self.moving_to(publication):
            patch.write()
            self._write_back()

    def _replace(self, live: Weights, new: Tensors) -> None:
        with torch.inference_mode():
            for name, tensor in live.tensors().items():
                tensor.copy_(new[name], non_blocking=bool(live[name].gpu))
        live.wait()
        self._write_back()

    def _live(self) -> tuple[Weights, Callable[[], None]]:
        """The tensors under the store's names, and what to call after a write to them."""
        weights, write_back = self._weights, lambda: None
        if isinstance(weights, nn.Module):
            view = SavedView(weights, self._published)
            weights, write_back = view.tensors, view.write_back
        live = Weights.of(weights)
        # A tied name counts only if it was published, as when a cast `state_dict` lost the tie.
        for name in live.ties().keys() - self._published.keys():
            del live[name]
        return live, write_back


class EngineTarget(TensorTarget):
    """An engine that has its own layout. A copy on the host is patched and handed to `load`."""

    def __init__(self, load: Callable[[list[Changed]], object]) -> None:
        self._copy, self._load = Tensors(), load
        super().__init__(self._copy)

    def digest(self) -> bytes | None:
        # Unless the last load is known to have worked, the copy says nothing about the engine.
        return super().digest() if self.publication is not None else None

    def _apply(self, patch: Decoder, publication: Publication) -> None:
        sparse, dense = dict[str, list[Tensor]](), set()
        for index in patch.indices:
            for (name, start, _), edit in patch.edits(index).items():
                parts = sparse.setdefault(name, [])
                if isinstance(edit, SparseWrite) and self._copy[name].itemsize == 2:
                    parts.append(torch.from_numpy(edit.positions).long() + start // 2)
                else:  # The words that changed are not the tensor's elements.
                    dense.add(name)
        indices = {name: torch.cat(parts) for name, parts in sparse.items() if name not in dense}
        with self.moving_to(publication):
            patch.write()
            self._load([Changed(name, self._copy[name], indices.get(name)) for name in sparse])

    def _replace(self, live: Weights, new: Tensors) -> None:
        self._copy |= new
        self._load([Changed(name, tensor, None) for name, tensor in self._copy.items()])
