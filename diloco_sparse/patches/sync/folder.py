"""A follower's target that is a Hugging Face folder."""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from diloco_sparse.atomic import replacing
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec.apply import digest_of
from diloco_sparse.patches.models import adapters
from diloco_sparse.patches.sync.disk import writing_to
from diloco_sparse.patches.sync.publications import Publication
from diloco_sparse.patches.sync.targets import PatchStep, Target, attribute_errors, rebuild_all
from diloco_sparse.patches.tensors import safetensors_file
from diloco_sparse.patches.tensors.safetensors_file import SINGLE, SUFFIX, Checkpoint
from diloco_sparse.patches.tensors.tensor_bytes import schema_of

logger = logging.getLogger("diloco_sparse")

MARKER = "publication.json"
_STAGING, _ASIDE, _ADAPTER = ".staging", ".replaced", "adapter_model.safetensors"


class _Marker(msgspec.Struct, omit_defaults=True):
    version: int
    number: int
    step: int
    digest: str
    whole: bool
    """False while the files are being swapped."""
    run: str | None = None


class FolderTarget(Target):
    """A Hugging Face folder. New files are built beside the old, and then take their places."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        path.mkdir(parents=True, exist_ok=True)
        try:
            marker = msgspec.json.decode((path / MARKER).read_bytes(), type=_Marker)
            self.last_number, self.run = marker.number, marker.run
        except FileNotFoundError:
            pass
        except msgspec.MsgspecError as error:
            raise FormatError(f"{path / MARKER} is malformed: {error}") from None

    def digest(self) -> bytes | None:
        with ExitStack() as stack:
            current = self._open(stack)
            return current and digest_of(current.weights)

    def follow(self, steps: Sequence[PatchStep]) -> None:
        with writing_to(self._path):
            self._follow(steps)

    def mark(self, publication: Publication) -> None:
        with writing_to(self._path):
            self._write_marker(publication, whole=True)
        super().mark(publication)

    def _follow(self, steps: Sequence[PatchStep]) -> None:
        staging, first, last = self._path / _STAGING, steps[0].patch, steps[-1]
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            with ExitStack() as stack:
                current = self._open(stack) or Checkpoint({}, {})
                schema = schema_of(current.weights)
                if schema and not self.last_number and schema.keys().isdisjoint(last.patch.schema):
                    raise MismatchError(f"{self._path} holds another model; name an empty folder")
                headers = current.headers
                if schema != last.patch.schema:
                    name = _ADAPTER if adapters.CONFIG in first.files else SINGLE
                    headers = {name: safetensors_file.header_for(last.patch.schema)}
                with attribute_errors(steps[0]):
                    for name, data in first.files.items():
                        safetensors_file.checked_name(name)
                        if name != MARKER and not name.endswith(SUFFIX):
                            (staging / name).write_bytes(data if isinstance(data, bytes) else b"")
                result = safetensors_file.create(staging, headers, last.patch.schema, stack)
                rebuild_all(steps, current.weights, result.weights)
            with self.lock.writing():
                self._set_aside(self._in_the_way(staging, current.headers, headers))
                self._write_marker(last.publication, whole=False)
                for path in sorted(staging.iterdir()):
                    path.replace(self._path / path.name)
                self.mark(last.publication)
        finally:
            shutil.rmtree(staging)

    def _in_the_way(self, staging: Path, old: Iterable[str], new: Collection[str]) -> list[Path]:
        """List weight files of another layout, and the user's files that would be overwritten."""
        names = set(old)
        if SINGLE in new:  # Some engines would load the shards in its place.
            names.add(safetensors_file.INDEX)
            names.update(path.name for path in self._path.glob(f"model-*{SUFFIX}"))
        names.difference_update(new)
        if _ADAPTER in names:  # Loaders would still take the folder for an adapter.
            names.add(adapters.CONFIG)
        if not (self._path / MARKER).exists():
            names.update(path.name for path in staging.iterdir())
        return [self._path / name for name in sorted(names) if (self._path / name).exists()]

    def _set_aside(self, paths: list[Path]) -> None:
        """Move files to a new subfolder. They may be the user's, so nothing is deleted."""
        if not paths:
            return
        aside, numbers = self._path / _ASIDE, itertools.count(2)
        while aside.exists():
            aside = self._path / f"{_ASIDE}-{next(numbers)}"
        aside.mkdir()
        for path in paths:
            logger.warning("%s is in the way, and is moved to %s", path, aside)
            path.rename(aside / path.name)

    def _write_marker(self, publication: Publication, *, whole: bool) -> None:
        marker = _Marker(1, **vars(publication), whole=whole, run=self.run)
        with replacing(self._path / MARKER) as partial:
            partial.write_bytes(msgspec.json.encode(marker) + b"\n")

    def _open(self, stack: ExitStack) -> Checkpoint | None:
        try:
            return (
                safetensors_file.read(self._path, stack)
                if safetensors_file.shards(self._path)
                else None
            )
        except (FormatError, FileNotFoundError):
            if not self.last_number:
                raise
            return None  # The follower's own files are damaged, and a snapshot will replace them.
