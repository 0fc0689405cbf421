"""A follower's target that is a Hugging Face folder, which holds exactly one publication."""

import fcntl
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from diloco_sparse.atomic import replacing
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches import files as checkpoints
from diloco_sparse.patches.codec import digest_of
from diloco_sparse.patches.files import ADAPTER_CONFIG, CONFIG, SINGLE, WEIGHTS, Files
from diloco_sparse.patches.models import WITH_TOKENIZER, has_tokenizer
from diloco_sparse.patches.publications import Publication
from diloco_sparse.patches.targets import Step, Target, rebuild_all
from diloco_sparse.patches.tensors import Weights, writing_to
from diloco_sparse.wire.primitives import digest

logger = logging.getLogger("diloco_sparse")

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


class FolderTarget(Target):
    """New files are built beside the old, and then take their places."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._staging = path, path / ".staging"

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Also lock out the folder's other followers, and learn what has changed in it."""
        with super().updating(), ExitStack() as stack:
            with writing_to(self._path):
                self._path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._path / _LOCK).open("a")), fcntl.LOCK_EX)
            try:
                marker = msgspec.json.decode((self._path / MARKER).read_bytes(), type=_Marker)
            except FileNotFoundError:
                marker = _Marker(0, 0, 0, "", whole=False)
            except msgspec.MsgspecError as error:
                raise FormatError(f"{self._path / MARKER} is malformed: {error}") from None
            self._marker = marker
            self.last_number, self.last_step, self.run = marker.number, marker.step, marker.run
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
        with writing_to(self._path), ExitStack() as stack:
            shutil.rmtree(self._staging, ignore_errors=True)
            self._staging.mkdir()
            stack.callback(shutil.rmtree, self._staging)
            present = _stamps(self._path)
            kept = self._to_keep(present, files)
            self._build_weights(steps, files, present.keys() - kept)
            if b'"vocab_size"' in files.get(CONFIG, b"") and not has_tokenizer([*files, *kept]):
                # Given no tokenizer, transformers makes an empty one. It refuses this file.
                files = {"tokenizer_config.json": _NO_TOKENIZER.encode()} | files
                if not self.last_number:
                    logger.warning("%s: %s", self._path, _NO_TOKENIZER)
            for name in files.keys() - {MARKER}:
                checkpoints.place(self._staging, name).write_bytes(files[name])
            with self.moving_to(goal):
                self._swap(goal, present, kept)

    def _holds(self, publication: Publication | None) -> bool:
        """Whether the folder is just as a follower left it at this publication."""
        marker = self._marker
        stamps = {stamp for name, stamp in _stamps(self._path).items() if name not in marker.kept}
        marked = Publication(marker.number, marker.step, marker.digest)
        return marker.whole and marked == publication and stamps == marker.written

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
            if leaving and unrelated and not has_config and not self.last_number:
                raise MismatchError(f"name an empty folder: {self._path} holds something else")
            is_adapter = ADAPTER_CONFIG in (files or _stamps(self._path))
            path = self._staging / (_ADAPTER if is_adapter else SINGLE)
            result = checkpoints.create_weights({path: checkpoints.header_for(schema)}, stack)
            if steps:
                rebuild_all(steps, current, result)
            else:  # The weights are right, but they may be the user's, or in another layout.
                current.copy_to(result)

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
            if not self.last_number:  # Otherwise a snapshot will replace the damaged files.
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
