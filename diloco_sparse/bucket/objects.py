"""Reads and writes a run's objects. Each is sealed, and bound to its path and to the run."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any, TypeVar

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Manifest, Record
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.store import RETRIES, ObjectStore, SetupError, at_once
from diloco_sparse.wire import envelope
from diloco_sparse.wire.communicator import Traffic
from diloco_sparse.wire.envelope import MAX_OVERHEAD, MessageId
from diloco_sparse.wire.primitives import Bytes, BytesLike, as_bytes, pack, unpack

logger = logging.getLogger("diloco_sparse")

T = TypeVar("T")

_SMALL, _AT_ONCE = 2**24, 16
_FEW_TRIES = {"max_retries": 2, **RETRIES}
"""Callers try again for as long as they may wait. obstore's own tries cannot be interrupted."""


class RunObjects:
    """The objects of one run. A missing one reads as None, and a bad one raises `FormatError`."""

    def __init__(
        self,
        url: str | PathLike[str],
        key: bytes | None,
        options: Mapping[str, Any] | None = None,
        writer: str = "",
    ) -> None:
        self.store = ObjectStore(url, {"retry_config": _FEW_TRIES, **(options or {})})
        self._key, self._writer, self._run = key, writer, b""
        self.traffic = Traffic()
        """The bytes of all objects so far."""
        self._lock = threading.Lock()
        self._warnings: set[str] = set()

    def require_create_only_puts(self) -> None:
        """Refuse a store that ignores the condition. Two islands could both close a round there."""
        if all(self.store.create(formats.PROBE, b"") for _ in range(2)):
            raise SetupError(
                f"{self.store.name} overwrote an object in a create-only put, so it cannot "
                "carry rounds. Use a store that honours If-None-Match, as S3, Azure and GCS do"
            )

    def manifest(self) -> Manifest | None:
        """Read the manifest. From then on, every other object must be of its run."""
        try:
            message = as_bytes(self.store.read(formats.MANIFEST, _SMALL))
            message_id, body = envelope.unwrap(message, self._key)
            manifest = unpack(body, Manifest, "manifest")
        except FileNotFoundError:
            return None
        except (FormatError, MismatchError) as error:
            raise type(error)(f"{self.describe(formats.MANIFEST)}: {error}") from None
        if message_id.purpose != formats.MANIFEST:
            raise FormatError(f"{self.describe(formats.MANIFEST)} is not a run's manifest")
        if not 1 <= manifest.version <= formats.VERSION:
            raise MismatchError(
                f"{self.store.name} has format version {manifest.version}, "
                f"not 1 to {formats.VERSION}"
            )
        self._run = manifest.run
        return manifest

    def read(self, path: str, kind: type[T]) -> T | None:
        with self.naming(path):
            try:
                return unpack(self._open(path, self.store.read(path, _SMALL)), kind, "object")
            except FileNotFoundError:
                return None

    def read_sound(self, paths: Iterable[str], kind: type[T]) -> list[T | None]:
        """Read several objects at once. A bad one is named in a warning, and reads as missing."""

        def read(path: str) -> T | None:
            try:
                return self.read(path, kind)
            except FormatError as error:
                self.warn(f"{error}; it is ignored")
                return None

        return list(at_once(read, paths, _AT_ONCE))

    def record(self, round: int) -> tuple[int, Record | None]:
        """How often all islands have finished after `round` rounds, and the next round's record."""
        sitting = 0
        while (record := self.read(formats.record_path(round, sitting), Record)) is not None:
            if not record.all_done:
                break
            sitting += 1
        return sitting, record

    def download(self, path: str, limit: int, outwait: Callable[..., Any]) -> Bytes | None:
        """The body of an object that may be large, but not larger than `limit`."""
        with self.naming(path):
            try:
                return self._open(path, self.store.fetch(path, limit + MAX_OVERHEAD, outwait))
            except FileNotFoundError:
                return None

    def write(self, path: str, value: object) -> None:
        self.upload(path, pack(value))

    def upload(self, path: str, body: BytesLike) -> None:
        self.store.upload(path, self._seal(path, body).data)

    def create(self, path: str, value: object) -> bool:
        """Write an object unless its path is taken. After False, only a read tells whose it is."""
        return self.store.create(path, self._seal(path, pack(value)).tobytes())

    def describe(self, path: str) -> str:
        return f"{self.store.name.rstrip('/')}/{path}"

    def warn(self, message: str) -> None:
        """Log a warning once, however often the cause is met."""
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    def _seal(self, path: str, body: BytesLike) -> Bytes:
        message_id = MessageId(path, 0, 0, self._writer, self._run)
        message = envelope.wrap(body, message_id, self._key)
        with self._lock:
            self.traffic.sent += len(message)
        return message

    def _open(self, path: str, data: BytesLike) -> Bytes:
        with self._lock:
            self.traffic.received += len(data)
        message_id, body = envelope.unwrap(as_bytes(data), self._key)
        # Settings are written before the run has an id. The manifest names them by their digest.
        if message_id.base != self._run and not path.startswith("settings/"):
            raise FormatError("it belongs to another run")
        if message_id.purpose != path:
            raise FormatError(f"it was written as {message_id.purpose!r}")
        return body

    @contextmanager
    def naming(self, path: str) -> Iterator[None]:
        """Put an object's URL into the errors that this block finds in it."""
        try:
            yield
        except (FormatError, MismatchError) as error:
            raise FormatError(f"{self.describe(path)} is damaged or foreign: {error}") from None
