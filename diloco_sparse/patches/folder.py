"""A follower's target that is a Hugging Face folder, which holds exactly one publication."""

import fcntl
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from diloco_sparse.atomic import replacing
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches import adapters, safetensors_file
from diloco_sparse.patches.apply import digest_of
from diloco_sparse.patches.disk import copy, writing_to
from diloco_sparse.patches.model_files import CONFIG, Files, goes_with_tokenizer, has_tokenizer
from diloco_sparse.patches.publications import Publication
from diloco_sparse.patches.safetensors_file import SINGLE, holds_weights, place
from diloco_sparse.patches.targets import PatchStep, Target, rebuild_all
from diloco_sparse.patches.tensor_bytes import Weights, schema_of
from diloco_sparse.wire.primitives import digest

logger = logging.getLogger("diloco_sparse")

MARKER = "publication.json"
_LOCK, _STAGING, _ASIDE = ".lock", ".staging", ".replaced"
_ADAPTER = "adapter_model.safetensors"
_NO_TOKENIZER = "no tokenizer is published; give the Publisher files=, or copy one to this folder"


class _Marker(msgspec.Struct, omit_defaults=True):
    version: int
    number: int
    step: int
    digest: str
    whole: bool
    """False while the files are being swapped."""
    run: str | None = None
    written: list[str] = []
    """The stamps of what a follower wrote. Nothing else is ever deleted."""
    kept: list[str] = []
    """The names of the user's files that stand in for those that the publication lacks."""


class FolderTarget(Target):
    """New files are built beside the old, and then take their places."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Also lock out the folder's other followers, and learn what has changed in it."""
        with super().updating(), ExitStack() as stack:
            with writing_to(self._path):
                self._path.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._path / _LOCK).open("a")), fcntl.LOCK_EX)
            self._marker = marker = self._read_marker()
            self.last_number, self.last_step, self.run = marker.number, marker.step, marker.run
            if not self._holds(self.publication):
                self.publication = None
            yield

    def digest(self) -> bytes | None:
        with ExitStack() as stack:
            weights = self._open(stack)
            return digest_of(weights) if weights else None

    def follow(
        self, steps: Sequence[PatchStep], goal: Publication, fetch_files: Callable[[], Files]
    ) -> None:
        if not steps and self._holds(goal):
            return
        files, staging = fetch_files(), self._path / _STAGING
        with writing_to(self._path), ExitStack() as stack:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            stack.callback(shutil.rmtree, staging)
            present = _stamps(self._path)
            kept = self._to_keep(present, files)
            self._build_weights(staging, steps, files, present.keys() - kept)
            if b'"vocab_size"' in files.get(CONFIG, b"") and not has_tokenizer([*files, *kept]):
                # Given no tokenizer, transformers makes an empty one. It refuses this file.
                files = {"tokenizer_config.json": _NO_TOKENIZER.encode()} | files
                if not self.last_number:
                    logger.warning("%s: %s", self._path, _NO_TOKENIZER)
            for name in files.keys() - {MARKER}:
                place(staging, name).write_bytes(files[name])
            with self.lock.writing():
                self._swap(staging, goal, present, kept)

    def _holds(self, publication: Publication | None) -> bool:
        """Whether the folder is just as a follower left it at this publication."""
        marker = self._marker
        stamps = {stamp for name, stamp in _stamps(self._path).items() if name not in marker.kept}
        marked = Publication(marker.number, marker.step, marker.digest)
        return marker.whole and marked == publication and stamps == {*marker.written}

    def _to_keep(self, present: dict[str, str], files: Files) -> set[str]:
        """What stays: all but weights if no file is published, or else a tokenizer if none is."""
        names = {name for name in present if name not in files and not holds_weights(name)}
        if not files:
            return names
        users = {name for name in names if present[name] not in self._marker.written}
        lacking = has_tokenizer(users) and not has_tokenizer(files)
        return set(filter(goes_with_tokenizer, users)) if lacking else set()

    def _build_weights(
        self, staging: Path, steps: Sequence[PatchStep], files: Files, leaving: set[str]
    ) -> None:
        with ExitStack() as stack:
            current = self._open(stack)
            schema = steps[-1].patch.schema if steps else schema_of(current)
            unrelated = current.keys().isdisjoint(schema) if current else leaving.isdisjoint(files)
            has_config = not current and (self._path / CONFIG).exists()
            if leaving and unrelated and not has_config and not self.last_number:
                raise MismatchError(
                    f"{self._path} holds another model, or other files; name an empty folder"
                )
            is_adapter = adapters.CONFIG in (files or _stamps(self._path))
            headers = {_ADAPTER if is_adapter else SINGLE: safetensors_file.header_for(schema)}
            result = safetensors_file.create(staging, headers, schema, stack).weights
            if steps:
                rebuild_all(steps, current, result)
            else:  # The weights are right, but they may be the user's, or in another layout.
                copy(current, result)

    def _swap(
        self, staging: Path, goal: Publication, present: dict[str, str], kept: set[str]
    ) -> None:
        new, written = _stamps(staging), {*self._marker.written}
        if self._marker.version == 1:  # It has no stamps, but the weights are the follower's.
            written = {present[name] for name in present.keys() & {SINGLE, _ADAPTER}}
        self._write_marker(goal, {*written, *new.values()}, kept, whole=False)
        asides = (f"{_ASIDE}-{number}".removesuffix("-1") for number in itertools.count(1))
        aside = next(self._path / name for name in asides if not (self._path / name).exists())
        for name in sorted(present.keys() - kept):
            if present[name] not in written:
                logger.warning("%s is not published, and is moved to %s", name, aside)
                aside.mkdir(exist_ok=True)
                (self._path / name).rename(aside / name)
            elif not ((self._path / name).is_file() and (staging / name).is_file()):
                (self._path / name).rename(staging / f".{name}")
        for name in new:
            (staging / name).replace(self._path / name)
        # Some mounts give a file that is moved a new time.
        new = {name: stamp for name, stamp in _stamps(self._path).items() if name in new}
        written &= {present[name] for name in kept}
        users = {name for name in kept if present[name] not in written}
        self._write_marker(goal, {*written, *new.values()}, users, whole=True)
        self.mark(goal)

    def _read_marker(self) -> _Marker:
        try:
            return msgspec.json.decode((self._path / MARKER).read_bytes(), type=_Marker)
        except FileNotFoundError:
            return _Marker(0, 0, 0, "", whole=False)
        except msgspec.MsgspecError as error:
            raise FormatError(f"{self._path / MARKER} is malformed: {error}") from None

    def _write_marker(
        self, goal: Publication, written: set[str], kept: set[str], *, whole: bool
    ) -> None:
        self._marker = _Marker(
            2, goal.number, goal.step, goal.digest, whole, self.run, sorted(written), sorted(kept)
        )
        with replacing(self._path / MARKER) as partial:
            partial.write_bytes(msgspec.json.encode(self._marker) + b"\n")

    def _open(self, stack: ExitStack) -> Weights:
        try:
            if safetensors_file.shards(self._path):
                return safetensors_file.read(self._path, stack).weights
        except (FormatError, FileNotFoundError):
            if not self.last_number:  # Otherwise a snapshot will replace the damaged files.
                raise
        return {}


def _stamps(folder: Path) -> dict[str, str]:
    """For each visible file or subfolder, a digest of the names, sizes and times of its files."""
    stamps = {}
    for entry in folder.glob("[!.]*"):
        paths = (p for p in (entry, *entry.rglob("*")) if p.is_symlink() or not p.is_dir())
        facts = [(p.relative_to(folder), p.lstat().st_size, p.lstat().st_mtime_ns) for p in paths]
        if facts and entry.name != MARKER:
            stamps[entry.name] = digest(repr(sorted(facts)).encode()).hex()
    return stamps
