"""What a follower keeps current: tensors in memory, an engine behind a callback, or a folder."""

import fcntl
import itertools
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError, logger
from diloco_sparse.patches import files as checkpoints
from diloco_sparse.patches import tensors
from diloco_sparse.patches.codec import Decoder, digest_of
from diloco_sparse.patches.files import ADAPTER_CONFIG, CONFIG, SINGLE, WEIGHTS, Files
from diloco_sparse.patches.format import Patch
from diloco_sparse.patches.models import WITH_TOKENIZER, SavedView, has_tokenizer
from diloco_sparse.patches.publications import Item, Publication
from diloco_sparse.patches.tensors import Hashes, Model, Schema, SparseWrite, Tensors, Weights
from diloco_sparse.store import replacing
from diloco_sparse.wire.primitives import digest

MARKER = "publication.json"
_LOCK, _ASIDE, _ADAPTER = ".lock", ".replaced", "adapter_model.safetensors"
_NO_TOKENIZER = "no tokenizer is published; give the Publisher files=, or copy one to this folder"


class _Marker(msgspec.Struct, omit_defaults=True):
    version: int
    number: int
    step: int
    digest: str
    whole: bool
    """False while the files are being swapped."""
    run: str | None = None
    written: set[str] = set()
    """The stamps of what a follower wrote. Nothing else is ever deleted."""
    kept: set[str] = set()
    """The names of the user's files that stand in for those that the publication lacks."""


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


def _rebuild_all(steps: Sequence[Step], start: Weights, output: Weights) -> Hashes:
    """Apply the steps to `start`, write the result to `output`, and return its chunks' hashes."""
    for step in steps:
        with blaming(step.item):
            tensors.require_same(output.schema(), step.patch.schema, "the result", "the patch")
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
        self.last = Publication(0, 0, "")
        """The last publication that they were known to hold. Its number is 0 if there is none."""
        self.run: str | None = None
        """The id of the run that they have followed, if its store named one."""

    @abstractmethod
    def digest(self) -> bytes | None:
        """Compute the digest of the weights, or return None if there are none."""

    @abstractmethod
    def follow(self, steps: Sequence[Step], goal: Publication, fetch: Callable[[], Files]) -> None:
        """Apply any steps to `goal`. Readers see whole versions, none before `last`."""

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
                self.publication = self.last = goal
            finally:
                self._writer = None
                self._changed.notify_all()


class TensorTarget(Target):
    """A module or named tensors, which are patched in place."""

    def __init__(self, weights: Model) -> None:
        super().__init__()
        self._weights, self._published = weights, Schema()

    def digest(self) -> bytes | None:
        return digest_of(Weights.of(SavedView(self._weights, self._published).tensors))

    def follow(self, steps: Sequence[Step], goal: Publication, fetch: object) -> None:
        if not steps:
            return
        self._published = steps[-1].patch.schema
        self._view = SavedView(self._weights, self._published)
        if live := Weights.of(self._view.tensors):
            tensors.require_same(live.schema(), self._published, "the model", "the store")
        # A route through a snapshot or an older version is built aside: readers see only its end.
        if steps[0].patch.base is None or steps[0].publication.number < self.last.number:
            new = Weights.empty(self._published)
            live.require_tied(_rebuild_all(steps, live, new))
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
            self._view.write_back()

    def _replace(self, live: Weights, new: Tensors) -> None:
        with torch.inference_mode():
            for name, tensor in live.tensors().items():
                pins = bool(live[name].gpu)  # An upload from pageable memory would wait.
                tensor.copy_(new[name].pin_memory() if pins else new[name], non_blocking=pins)
        live.wait()
        self._view.write_back()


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


class FolderTarget(Target):
    """A Hugging Face folder of exactly one publication. New files are built aside, then moved."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._staging = path, path / ".staging"

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Also lock out the folder's other followers, and learn what has changed in it."""
        with super().updating(), ExitStack() as stack:
            with tensors.writing_to(self._path):
                self._path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._path / _LOCK).open("a")), fcntl.LOCK_EX)
            try:
                marker = msgspec.json.decode((self._path / MARKER).read_bytes(), type=_Marker)
            except FileNotFoundError:
                marker = _Marker(0, 0, 0, "", whole=False)
            except msgspec.MsgspecError as error:
                raise FormatError(f"{self._path / MARKER} is malformed: {error}") from None
            self._marker, self.run = marker, marker.run
            self.last = Publication(marker.number, marker.step, marker.digest)
            if not self._holds(self.publication):
                self.publication = None
            yield

    def digest(self) -> bytes | None:
        with ExitStack() as stack:
            weights = self._open(stack)
            return digest_of(weights) if weights else None

    def follow(self, steps: Sequence[Step], goal: Publication, fetch: Callable[[], Files]) -> None:
        if not steps and self._holds(goal):
            return
        files = fetch()
        with tensors.writing_to(self._path), ExitStack() as stack:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            stack.callback(shutil.rmtree, self._staging)
            present = _stamps(self._path)
            kept = self._to_keep(present, files)
            self._build_weights(steps, files, present.keys() - kept)
            if b'"vocab_size"' in files.get(CONFIG, b"") and not has_tokenizer([*files, *kept]):
                # Given no tokenizer, transformers makes an empty one. It refuses this file.
                files = {"tokenizer_config.json": _NO_TOKENIZER.encode()} | files
                if not self.last.number:
                    logger.warning("%s: %s", self._path, _NO_TOKENIZER)
            for name in files.keys() - {MARKER}:
                checkpoints.place(self._staging, name).write_bytes(files[name])
            with self.moving_to(goal):
                self._swap(goal, present, kept)

    def _holds(self, publication: Publication | None) -> bool:
        """Whether the folder is just as a follower left it at this publication."""
        marker = self._marker
        stamps = {stamp for name, stamp in _stamps(self._path).items() if name not in marker.kept}
        return marker.whole and self.last == publication and stamps == marker.written

    def _to_keep(self, present: dict[str, str], files: Files) -> set[str]:
        """What stays: all but weights if no file is published, or else a tokenizer if none is."""
        names = {name for name in present if name not in files and not WEIGHTS.fullmatch(name)}
        if not files:
            return names
        users = {name for name in names if present[name] not in self._marker.written}
        lacking = has_tokenizer(users) and not has_tokenizer(files)
        return set(filter(WITH_TOKENIZER.fullmatch, users)) if lacking else set()

    def _build_weights(self, steps: Sequence[Step], files: Files, leaving: set[str]) -> None:
        with ExitStack() as stack:
            current = self._open(stack)
            schema = steps[-1].patch.schema if steps else current.schema()
            unrelated = current.keys().isdisjoint(schema) if current else leaving.isdisjoint(files)
            has_config = not current and (self._path / CONFIG).exists()
            if leaving and unrelated and not has_config and not self.last.number:
                raise MismatchError(f"name an empty folder: {self._path} holds something else")
            is_adapter = ADAPTER_CONFIG in (files or _stamps(self._path))
            path = self._staging / (_ADAPTER if is_adapter else SINGLE)
            result = checkpoints.create_weights({path: checkpoints.header_for(schema)}, stack)
            if steps:
                _rebuild_all(steps, current, result)
            else:  # The weights are right, but they may be the user's, or in another layout.
                for chunk in itertools.chain(*tensors.sections_of(schema)):
                    result[chunk.name].write(chunk, current[chunk.name].read(chunk))

    def _swap(self, goal: Publication, present: dict[str, str], kept: set[str]) -> None:
        new, written = _stamps(self._staging), self._marker.written
        if self._marker.version == 1:  # It has no stamps, but the weights are the follower's.
            written = {present[name] for name in present.keys() & {SINGLE, _ADAPTER}}
        version = partial(_Marker, 2, goal.number, goal.step, goal.digest, run=self.run)
        self._write_marker(version(whole=False, written={*written, *new.values()}, kept=kept))
        asides = (f"{_ASIDE}-{number}".removesuffix("-1") for number in itertools.count(1))
        aside = next(self._path / name for name in asides if not (self._path / name).exists())
        for name in sorted(present.keys() - kept):
            if present[name] not in written:
                logger.warning("%s is not published, and is moved to %s", name, aside)
                aside.mkdir(exist_ok=True)
                (self._path / name).rename(aside / name)
            elif not ((self._path / name).is_file() and (self._staging / name).is_file()):
                (self._path / name).rename(self._staging / f".{name}")
        for name in new:
            (self._staging / name).replace(self._path / name)
        # Some mounts give a file that is moved a new time.
        new = {name: stamp for name, stamp in _stamps(self._path).items() if name in new}
        written = written & {present[name] for name in kept}
        users = {name for name in kept if present[name] not in written}
        self._write_marker(version(whole=True, written={*written, *new.values()}, kept=users))

    def _write_marker(self, marker: _Marker) -> None:
        self._marker = marker
        with replacing(self._path / MARKER) as path:
            path.write_bytes(msgspec.json.encode(marker, order="deterministic") + b"\n")

    def _open(self, stack: ExitStack) -> Weights:
        try:
            return checkpoints.open_weights(self._path, stack)[0]
        except (FormatError, FileNotFoundError):
            if not self.last.number:  # Otherwise a snapshot will replace the damaged files.
                raise
        return Weights()


def _stamps(folder: Path) -> dict[str, str]:
    """For each visible file or subfolder, a digest of the names, sizes and times of its files."""
    stamps = {}
    for entry in folder.glob("[!.]*"):
        paths = (p for p in (entry, *entry.rglob("*")) if p.is_symlink() or not p.is_dir())
        facts = [(p.relative_to(folder), p.lstat().st_size, p.lstat().st_mtime_ns) for p in paths]
        if facts and entry.name != MARKER:
            stamps[entry.name] = digest(repr(sorted(facts)).encode()).hex()
    return stamps
