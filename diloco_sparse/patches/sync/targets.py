"""The interface of what a follower keeps current, and the steps between publications."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec.apply import rebuild
from diloco_sparse.patches.codec.container import Patch
from diloco_sparse.patches.sync.publications import Publication
from diloco_sparse.patches.sync.rwlock import ReadWriteLock
from diloco_sparse.patches.tensors.schema import Hashes, require_same
from diloco_sparse.patches.tensors.tensor_bytes import Weights, schema_of


class PatchStep(NamedTuple):
    """A downloaded patch or snapshot, and the publication that it leads to."""

    patch: Patch
    publication: Publication


class StepError(Exception):
    """A step could not be applied: either its patch or the target's weights are wrong."""

    def __init__(self, step: PatchStep, cause: Exception) -> None:
        super().__init__(str(cause))
        self.step = step


class Target(ABC):
    def __init__(self) -> None:
        self.lock = ReadWriteLock()
        self.publication: Publication | None = None
        """The publication that the weights hold, if that is known."""
        self.last_number = 0
        """The number of the last publication that they were known to hold."""
        self.run: str | None = None
        """The id of the run that they have followed, if its store named one."""

    @abstractmethod
    def digest(self) -> bytes | None:
        """Compute the digest of the weights, or return None if there are none."""

    @abstractmethod
    def follow(self, steps: Sequence[PatchStep]) -> None:
        """Apply these steps. Readers see only whole versions, none older than `last_number`."""

    def mark(self, publication: Publication) -> None:
        self.publication, self.last_number = publication, publication.number


def rebuild_all(steps: Sequence[PatchStep], start: Weights, output: Weights) -> Hashes:
    """Apply the steps to `start`, write the result to `output`, and return its chunks' hashes."""
    for step in steps:
        with attribute_errors(step):
            require_same(schema_of(output), step.patch.schema, "the result", "the patch")
            hashes = rebuild(step.patch, None if step.patch.base is None else start, output)
        start = output
    return hashes


@contextmanager
def attribute_errors(step: PatchStep) -> Iterator[None]:
    try:
        yield
    except (FormatError, MismatchError) as error:
        raise StepError(step, error) from error
