"""The interface of what a follower keeps current, and the steps between publications."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.apply import rebuild
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.model_files import Files
from diloco_sparse.patches.publications import Item, Publication
from diloco_sparse.patches.schema import Hashes, require_same
from diloco_sparse.patches.tensor_bytes import Weights, schema_of


class ReadWriteLock:
    """Admits many readers or one writer. A waiting writer goes first, and reads may nest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[int] = []
        self._writer: int | None = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._writer in (None, me) or me in self._readers)
            self._readers.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(me)
                self._changed.notify_all()

    def require_not_reading(self) -> None:
        if threading.get_ident() in self._readers:
            raise RuntimeError("the weights cannot be updated inside `with follower.hold()`")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            self._writer = threading.get_ident()
            try:
                self._changed.wait_for(lambda: not self._readers)
                yield
            finally:
                self._writer = None
                self._changed.notify_all()


class PatchStep(NamedTuple):
    """A downloaded patch or snapshot, and the publication that it leads to."""

    patch: Patch
    publication: Publication
    item: Item


class ItemError(Exception):
    """An object could not be read, or not applied. Then the target's weights may be to blame."""

    def __init__(self, item: Item, cause: object) -> None:
        super().__init__(f"{item.path}: {cause}")
        self.item = item


class Target(ABC):
    def __init__(self) -> None:
        self.lock, self._updating = ReadWriteLock(), threading.Lock()
        self.publication: Publication | None = None
        """The publication that the weights hold, if that is known."""
        self.last_number = self.last_step = 0
        """The number and the step of the last publication that they were known to hold."""
        self.run: str | None = None
        """The id of the run that they have followed, if its store named one."""

    @contextmanager
    def updating(self) -> Iterator[None]:
        """The block of one update, which excludes all others."""
        self.lock.require_not_reading()
        with self._updating:
            yield

    @abstractmethod
    def digest(self) -> bytes | None:
        """Compute the digest of the weights, or return None if there are none."""

    @abstractmethod
    def follow(
        self, steps: Sequence[PatchStep], goal: Publication, fetch_files: Callable[[], Files]
    ) -> None:
        """Apply any steps to `goal`. Readers see whole versions, none before `last_number`."""

    def mark(self, publication: Publication) -> None:
        self.publication = publication
        self.last_number, self.last_step = publication.number, publication.step


def rebuild_all(steps: Sequence[PatchStep], start: Weights, output: Weights) -> Hashes:
    """Apply the steps to `start`, write the result to `output`, and return its chunks' hashes."""
    for step in steps:
        with blaming(step.item):
            require_same(schema_of(output), step.patch.schema, "the result", "the patch")
            hashes = rebuild(step.patch, None if step.patch.base is None else start, output)
        start = output
    return hashes


@contextmanager
def blaming(item: Item) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ItemError(item, "it is missing") from None
    except (FormatError, MismatchError) as error:
        raise ItemError(item, error) from error
