"""Reads and writes the objects of a folder or a bucket, through obstore."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import AzureStore, GCSStore, LocalStore, S3Store, from_url

from diloco_sparse.atomic import fsync
from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.store import credentials
from diloco_sparse.store.explain import explain, needs_setup

_RANGE, _PART, _AT_ONCE = 2**22, 2**23, 4
"""The bytes in one request of a download and of an upload, and how many requests run together.

obstore gives up on a request after three minutes, however healthy it is.
"""
_MAX_PARTS = 9000
"""S3 takes at most 10,000 parts for an object."""
_LARGE_UPLOAD, _UPLOAD_TIMEOUT = 2**20, "10m"
"""From this size on, an upload may need more than the 30 seconds that obstore gives a request."""
_VARIABLE_PREFIXES = {S3Store: "AWS_", AzureStore: "AZURE_", GCSStore: "GOOGLE_"}
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "timeout", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)


class SetupError(StoreError):
    """A store's error that waiting would not mend, such as a wrong key."""


class ObjectStore:
    """A folder or a bucket. A missing object raises `FileNotFoundError`, and all else `StoreError`.

    `options` are keywords for obstore's `from_url`.
    """

    def __init__(
        self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> None:
        location = os.fspath(url)
        self.name = re.sub(r"(?<=://)[^/@]*@|\?.*", "", location)
        """The URL without the credentials that it may carry, for messages."""
        if not location or re.match(r"\w{2,}:/(?!/)", location):
            raise SetupError("a store is a folder, or a URL with two slashes as in s3://bucket/run")
        with self._errors():
            self._client, self._patient_client = _connect(location, dict(options or {}))

    def listing(self, prefix: str) -> list[Any]:
        """obstore's description of each object under a prefix."""
        with self._errors():
            return list(obstore.list(self._client, prefix).collect())

    def read(self, path: str, limit: int) -> memoryview:
        """A small object, in one request. One of more than `limit` bytes is refused unread."""
        with self._errors():
            response = obstore.get(self._client, path)
            if response.meta["size"] > limit:
                raise FormatError(f"it is past the limit, {limit} bytes")
            return memoryview(response.bytes())

    def size(self, path: str) -> int:
        with self._errors():
            return obstore.head(self._client, path)["size"]

    def fetch(self, path: str, limit: int) -> memoryview:
        """An object of any size up to `limit` bytes, in memory."""
        if limit <= _RANGE:
            return self.read(path, limit)
        if (size := self.size(path)) > limit:
            raise FormatError(f"it is past the limit, {limit} bytes")
        return memoryview(b"".join(self.download(path, size)))

    def download(self, path: str, size: int) -> Iterator[memoryview]:
        """The pieces of an object of a known size, in order. A failure repeats only one piece."""
        with self._errors():
            if size <= _RANGE:
                response = obstore.get(self._client, path)
                _require_size(response.meta["size"], size)
                yield memoryview(response.bytes())
                return
            _require_size(obstore.head(self._client, path)["size"], size)

            def fetch(start: int) -> memoryview:
                end = min(start + _RANGE, size)
                return memoryview(obstore.get_range(self._client, path, start=start, end=end))

            with ThreadPoolExecutor(_AT_ONCE) as pool:
                running: deque[Future[memoryview]] = deque()
                for start in range(0, size, _RANGE):
                    running.append(pool.submit(fetch, start))
                    if len(running) == _AT_ONCE:
                        yield running.popleft().result()
                yield from (future.result() for future in running)

    def upload(self, path: str, file: Path | memoryview) -> None:
        """Store a file's contents, or bytes. The object appears whole or not at all."""
        size = file.stat().st_size if isinstance(file, Path) else file.nbytes
        client = self._patient_client if size >= _LARGE_UPLOAD else self._client
        part = max(size // _MAX_PARTS, _PART)
        with self._errors():
            obstore.put(client, path, file, chunk_size=part, max_concurrency=_AT_ONCE)
            self._flush(path)

    def create(self, path: str, data: bytes) -> bool:
        """Store a small object, or return False if its path is taken."""
        with self._errors(), suppress(AlreadyExistsError, PreconditionError):
            obstore.put(self._client, path, data, mode="create")
            self._flush(path)
            return True
        return False

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._errors():
            obstore.delete(self._client, path)

    def _flush(self, path: str) -> None:
        """Make an object in a folder survive a loss of power, as one in a bucket does."""
        if isinstance(self._client, LocalStore):
            with suppress(FileNotFoundError):  # Another writer has pruned it already.
                for written in (Path(path), *Path(path).parents):
                    fsync((self._client.prefix or Path("/")) / written)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (BaseError, OSError, ValueError, NotImplementedError) as error:
            kind = SetupError if needs_setup(error) else StoreError
            raise kind(f"{self.name}: {explain(error)}") from None


def _connect(location: str, options: dict[str, Any]) -> tuple[Any, Any]:
    """A client, and one with a longer timeout for large uploads."""
    if "://" not in location:
        folder = LocalStore(Path(location).expanduser().absolute(), mkdir=True)
        return folder, folder
    if options.keys() <= {"client_options", "retry_config"}:
        options |= credentials.discover(location)
    if location.startswith("file://"):
        options.setdefault("mkdir", True)
    client = from_url(location, **options)
    if (prefix := _VARIABLE_PREFIXES.get(type(client))) is None:
        return client, client
    # Given any client option, obstore ignores those of the environment, such as AWS_ALLOW_HTTP.
    variables = {name: os.environ.get(prefix + name.upper()) for name in _CLIENT_OPTIONS}
    chosen = options.get("client_options") or {k: v for k, v in variables.items() if v}
    options["client_options"] = {"timeout": _UPLOAD_TIMEOUT} | chosen
    return client, from_url(location, **options)


def _require_size(size: int, expected: int) -> None:
    if size != expected:
        raise FormatError(f"it has {size} bytes, and should have {expected}")
