"""What a follower keeps current: live tensors, an engine behind a callback, or a folder."""

import logging
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from diloco_sparse import naming
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches import checkpoint, slabs
from diloco_sparse.patches.apply import Plan, rebuild
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.section import Change
from diloco_sparse.patches.slabs import Slabs, Table, TensorSlab
from diloco_sparse.patches.store import Publication

logger = logging.getLogger("diloco_sparse")

MARKER = "publication.json"
_STAGING, _ASIDE = ".staging", ".replaced"


class Hop(NamedTuple):
    """A downloaded patch or snapshot, and where it leads."""

    patch: Patch
    publication: Publication


class BadHop(Exception):
    def __init__(self, hop: Hop, cause: Exception) -> None:
        super().__init__(str(cause))
        self.hop = hop


class Gate:
    """Many threads may hold the weights still, or one may change them. A change goes first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holders: list[int] = []
        self._closer: int | None = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._closer in (None, me) or me in self._holders)
            self._holders.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._holders.remove(me)
                self._changed.notify_all()

    def require_free(self) -> None:
        if threading.get_ident() in self._holders:
            raise RuntimeError("the weights cannot be updated inside `with follower.hold()`")

    @contextmanager
    def closed(self) -> Iterator[None]:
        with self._changed:
            self._closer = threading.get_ident()
            try:
                self._changed.wait_for(lambda: not self._holders)
                yield
            finally:
                self._closer = None
                self._changed.notify_all()


class Target(ABC):
    def __init__(self) -> None:
        self.gate = Gate()
        self.publication: Publication | None = None
        """What the weights are, if that is known."""
        self.floor = 0
        """The number of the last publication that they were."""

    @abstractmethod
    def digest(self) -> bytes | None:
        """Read the weights, if there are any."""

    @abstractmethod
    def follow(self, hops: Sequence[Hop]) -> None:
        """Take these hops. At every moment the weights are whole, and no older than `floor`."""

    def mark(self, publication: Publication) -> None:
        self.publication, self.floor = publication, publication.number


class Live(Target):
    """Tensors that are patched where they lie."""

    def __init__(self, weights: nn.Module | Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._published: Table = {}

    def digest(self) -> bytes | None:
        return slabs.digest_of(self._slabs())

    def follow(self, hops: Sequence[Hop]) -> None:
        self._published = hops[-1].patch.table
        live = self._slabs()
        if live:
            slabs.require_same(slabs.table_of(live), hops[-1].patch.table, "the model", "the store")
        if hops[0].patch.base is None or hops[0].publication.number < self.floor:
            scratch = slabs.allocate(hops[-1].patch.table)
            _rebuild_all(hops, live, scratch)
            for alias, name in slabs.ties(live).items():
                if len({slabs.digest_of({"": scratch[key]}) for key in (alias, name)}) > 1:
                    raise MismatchError(
                        f"{alias!r} and {name!r} are tied here, but not in the store"
                    )
            with self.gate.closed():
                self._replace(scratch)
                self.mark(hops[-1].publication)
            return
        for hop in hops:
            with _blaming(hop):
                plan = Plan(hop.patch, live, budget=float("inf"))
            self._patch(plan, hop.publication)

    def _patch(self, plan: Plan, publication: Publication) -> None:
        with self.gate.closed():
            self.publication = None
            plan.write()
            self.mark(publication)

    def _replace(self, new: dict[str, TensorSlab]) -> None:
        self.publication = None
        with torch.inference_mode():
            for name, slab in self._slabs().items():
                slab.tensor.copy_(new[name].tensor)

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

    def _patch(self, plan: Plan, publication: Publication) -> None:
        found: dict[str, list[np.ndarray] | None] = {}
        for chunk, edit in plan.all_edits():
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
        with self.gate.closed():
            self.publication = None
            plan.write()
            self._load(changes)
            self.mark(publication)

    def _replace(self, new: dict[str, TensorSlab]) -> None:
        self.publication = None
        self._copy.update({name: slab.tensor for name, slab in new.items()})
        self._load([Changed(name, tensor, None) for name, tensor in self._copy.items()])


class _Marker(msgspec.Struct):
    version: int
    number: int
    step: int
    digest: str
    whole: bool
    """False while the files are being swapped."""


class Folder(Target):
    """A Hugging Face folder. New files are built beside the old, and then take their places."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        path.mkdir(parents=True, exist_ok=True)
        try:
            self.floor = msgspec.json.decode((path / MARKER).read_bytes(), type=_Marker).number
        except FileNotFoundError:
            pass
        except msgspec.MsgspecError as error:
            raise FormatError(f"{path / MARKER} is malformed: {error}") from None

    def digest(self) -> bytes | None:
        with ExitStack() as stack:
            current = self._open(stack)
            return current and slabs.digest_of(current.slabs)

    def follow(self, hops: Sequence[Hop]) -> None:
        staging, first, last = self._path / _STAGING, hops[0].patch, hops[-1]
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            with ExitStack() as stack:
                current = self._open(stack) or checkpoint.Checkpoint({}, {})
                table = slabs.table_of(current.slabs)
                if table and not self.floor and table.keys().isdisjoint(last.patch.table):
                    raise MismatchError(f"{self._path} holds another model; name an empty folder")
                headers = current.headers
                if table != last.patch.table:
                    headers = {checkpoint.SINGLE: checkpoint.header_for(last.patch.table)}
                with _blaming(hops[0]):
                    for name, data in first.files.items():
                        if checkpoint.checked_name(name) != MARKER and not name.endswith(
                            checkpoint.SUFFIX
                        ):
                            (staging / name).write_bytes(data if isinstance(data, bytes) else b"")
                result = checkpoint.create(staging, headers, last.patch.table, stack)
                _rebuild_all(hops, current.slabs, result.slabs)
            with self.gate.closed():
                self._clear_for(staging, headers, foreign=not self.floor and first.base is None)
                self._write_marker(last.publication, whole=False)
                for path in sorted(staging.iterdir()):
                    path.replace(self._path / path.name)
                self.mark(last.publication)
        finally:
            shutil.rmtree(staging)

    def mark(self, publication: Publication) -> None:
        self._write_marker(publication, whole=True)
        super().mark(publication)

    def _clear_for(self, staging: Path, shards: Mapping[str, bytes], *, foreign: bool) -> None:
        """Remove weights in another layout. Files that are not the store's are only set aside."""
        names = set()
        if checkpoint.SINGLE in shards:
            names = {
                checkpoint.INDEX,
                *(p.name for p in self._path.glob(f"model-*{checkpoint.SUFFIX}")),
            }
        if foreign:
            names |= {path.name for path in staging.iterdir()}
        for path in (self._path / name for name in names if (self._path / name).exists()):
            if foreign:
                (aside := self._path / _ASIDE).mkdir(exist_ok=True)
                logger.warning("%s is not the store's, and is moved to %s", path, aside)
                path.rename(aside / path.name)
            else:
                path.unlink()

    def _write_marker(self, publication: Publication, *, whole: bool) -> None:
        draft = self._path / f".{MARKER}"
        draft.write_bytes(msgspec.json.encode(_Marker(1, **vars(publication), whole=whole)) + b"\n")
        draft.replace(self._path / MARKER)

    def _open(self, stack: ExitStack) -> checkpoint.Checkpoint | None:
        try:
            return checkpoint.read(self._path, stack) if checkpoint.shards(self._path) else None
        except (FormatError, FileNotFoundError):
            if not self.floor:
                raise
            return None  # The follower's own files are damaged, and a snapshot will replace them.


def _rebuild_all(hops: Sequence[Hop], start: Slabs, output: Slabs) -> None:
    for hop in hops:
        with _blaming(hop):
            slabs.require_same(slabs.table_of(output), hop.patch.table, "the result", "the patch")
            rebuild(hop.patch, None if hop.patch.base is None else start, output)
        start = output


@contextmanager
def _blaming(hop: Hop) -> Iterator[None]:
    try:
        yield
    except (FormatError, MismatchError) as error:
        raise BadHop(hop, error) from error
