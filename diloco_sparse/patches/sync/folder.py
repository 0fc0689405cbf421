"""A follower's target on disk."""

import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.codec.apply import digest_of
from diloco_sparse.patches.sync.disk import writing_to
from diloco_sparse.patches.sync.publications import Publication
from diloco_sparse.patches.sync.targets import Hop, Target, blaming, rebuild_all
from diloco_sparse.patches.tensors import safetensors_file as checkpoint
from diloco_sparse.patches.tensors import tensor_bytes as slabs

logger = logging.getLogger("diloco_sparse")

MARKER = "publication.json"
_STAGING, _ASIDE = ".staging", ".replaced"


class _Marker(msgspec.Struct, omit_defaults=True):
    version: int
    number: int
    step: int
    digest: str
    whole: bool
    """False while the files are being swapped."""
    run: str | None = None


class Folder(Target):
    """A Hugging Face folder. New files are built beside the old, and then take their places."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        path.mkdir(parents=True, exist_ok=True)
        try:
            marker = msgspec.json.decode((path / MARKER).read_bytes(), type=_Marker)
            self.floor, self.run = marker.number, marker.run
        except FileNotFoundError:
            pass
        except msgspec.MsgspecError as error:
            raise FormatError(f"{path / MARKER} is malformed: {error}") from None

    def digest(self) -> bytes | None:
        with ExitStack() as stack:
            current = self._open(stack)
            return current and digest_of(current.slabs)

    def follow(self, hops: Sequence[Hop]) -> None:
        with writing_to(self._path):
            self._follow(hops)

    def mark(self, publication: Publication) -> None:
        with writing_to(self._path):
            self._write_marker(publication, whole=True)
        super().mark(publication)

    def _follow(self, hops: Sequence[Hop]) -> None:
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
                with blaming(hops[0]):
                    for name, data in first.files.items():
                        if checkpoint.checked_name(name) != MARKER and not name.endswith(
                            checkpoint.SUFFIX
                        ):
                            (staging / name).write_bytes(data if isinstance(data, bytes) else b"")
                result = checkpoint.create(staging, headers, last.patch.table, stack)
                rebuild_all(hops, current.slabs, result.slabs)
            with self.gate.closed():
                self._set_aside(self._in_the_way(staging, current.headers, headers))
                self._write_marker(last.publication, whole=False)
                for path in sorted(staging.iterdir()):
                    path.replace(self._path / path.name)
                self.mark(last.publication)
        finally:
            shutil.rmtree(staging)

    def _in_the_way(self, staging: Path, old: Iterable[str], new: Collection[str]) -> list[Path]:
        """Weights in another layout, and before there is a marker, what would be overwritten."""
        names = set(old)
        if checkpoint.SINGLE in new:  # Some engines would load the shards in its place.
            names.add(checkpoint.INDEX)
            names.update(path.name for path in self._path.glob(f"model-*{checkpoint.SUFFIX}"))
        names.difference_update(new)
        if not (self._path / MARKER).exists():
            names.update(path.name for path in staging.iterdir())
        return [self._path / name for name in sorted(names) if (self._path / name).exists()]

    def _set_aside(self, paths: list[Path]) -> None:
        """They may be the user's, so they are not deleted, and nor is an earlier set."""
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
        draft = self._path / f".{MARKER}"
        marker = _Marker(1, **vars(publication), whole=whole, run=self.run)
        draft.write_bytes(msgspec.json.encode(marker) + b"\n")
        draft.replace(self._path / MARKER)

    def _open(self, stack: ExitStack) -> checkpoint.Checkpoint | None:
        try:
            return checkpoint.read(self._path, stack) if checkpoint.shards(self._path) else None
        except (FormatError, FileNotFoundError):
            if not self.floor:
                raise
            return None  # The follower's own files are damaged, and a snapshot will replace them.
