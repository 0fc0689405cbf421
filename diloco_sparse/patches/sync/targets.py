"""What a follower keeps current, and the hops that take it from one publication to another."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec.apply import rebuild
from diloco_sparse.patches.codec.container import Patch
from diloco_sparse.patches.sync.publications import Publication
from diloco_sparse.patches.sync.rwlock import Gate
from diloco_sparse.patches.tensors import tensor_bytes as slabs
from diloco_sparse.patches.tensors.tensor_bytes import Hashes, Slabs


class Hop(NamedTuple):
    """A downloaded patch or snapshot, and where it leads."""

    patch: Patch
    publication: Publication


class BadHop(Exception):
    def __init__(self, hop: Hop, cause: Exception) -> None:
        super().__init__(str(cause))
        self.hop = hop


class Target(ABC):
    def __init__(self) -> None:
        self.gate = Gate()
        self.publication: Publication | None = None
        """What the weights are, if that is known."""
        self.floor = 0
        """The number of the last publication that they were."""
        self.run: str | None = None
        """The id of the run that they have followed, if its store named one."""

    @abstractmethod
    def digest(self) -> bytes | None:
        """Read the weights, if there are any."""

    @abstractmethod
    def follow(self, hops: Sequence[Hop]) -> None:
        """Take these hops. At every moment the weights are whole, and no older than `floor`."""

    def mark(self, publication: Publication) -> None:
        self.publication, self.floor = publication, publication.number


def rebuild_all(hops: Sequence[Hop], start: Slabs, output: Slabs) -> Hashes:
    """Take the hops from `start` into `output`, and return the hashes of its chunks."""
    for hop in hops:
        with blaming(hop):
            slabs.require_same(slabs.table_of(output), hop.patch.table, "the result", "the patch")
            hashes = rebuild(hop.patch, None if hop.patch.base is None else start, output)
        start = output
    return hashes


@contextmanager
def blaming(hop: Hop) -> Iterator[None]:
    try:
        yield
    except (FormatError, MismatchError) as error:
        raise BadHop(hop, error) from error
