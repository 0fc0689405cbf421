"""Reads and writes the objects of a folder or a bucket, through obstore."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from operator import call
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import LocalStore, from_url

from diloco_sparse.atomic import fsync
from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.store import credentials
from diloco_sparse.store.explain import REFUSALS, explain, remedy

T = TypeVar("T")

_RANGE, _PART, _AT_ONCE = 5 * 2**20, 2**23, 4
"""The bytes in one request of a download and of an upload, and how many requests run together."""
_MAX_PARTS = 9000
"""S3 takes at most 10,000 parts for an object."""
_SILENCE, _SMALL_UPLOAD = timedelta(seconds=30), 2**18
"""How long a request waits for a byte. An upload hears none, so it gets that per so many bytes."""
RETRIES = {"retry_timeout": timedelta(minutes=14)}
"""A slow request is tried again for as long as its signature is valid."""
_VARIABLE_PREFIXES = {"s3": "AWS_", "azure": "AZURE_", "gcs": "GOOGLE_"}
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "timeout", "user_agent"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)
_FAILURES = BaseError, OSError, ValueError, NotImplementedError
_first_user = cache(os.getpid)


class SetupError(StoreError):
    """A store's error that waiting would not mend, such as a wrong key."""


class ObjectStore:
    """A folder or a bucket. A missing object raises `FileNotFoundError`, and all else `StoreError`.

    `options` are keywords for obstore's `from_url`.
    """

    def __init__(
        self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> None:
        location, options = os.fspath(url), dict(options or {})
        self.name = re.sub(r"(?s)(?<=://)[^/?]*@|\?.*", "", location)
        """The URL without the credentials that it may carry, for messages."""
        if not location or re.match(r"\w{2,}:/(?!/)|(?!\w+://).*://|memory:", location):
            raise SetupError("a store is a folder, or a URL with two slashes as in s3://bucket/run")
        if re.match(r"(?s)\w+://(?!/).*:.*@", location):
            raise SetupError("give credentials in the environment, and write a path's @ as %40")
        self._settings = {"url": location, **options}
        self._bucket = cache(partial(_connect, location, options))
        is_folder = "://" not in location or location.startswith("file://")
        with self._errors():
            self._folder = _Folder(location) if is_folder else None
            if not is_folder:
                self._bucket(_SILENCE)

    def listing(self, prefix: str) -> list[Any]:
        """obstore's description of each object under a prefix."""
        with self._request(prefix) as client:
            return list(obstore.list(client, prefix).collect())

    def read(self, path: str, limit: int) -> memoryview:
        """A small object, in one request. One of more than `limit` bytes is refused unread."""
        with self._request(path) as client:
            response = obstore.get(client, path)
            _checked(response.meta["size"], range(limit + 1))
            return memoryview(response.bytes())

    def size(self, path: str) -> int:
        with self._request(path) as client:
            return obstore.head(client, path)["size"]

    def fetch(self, path: str, limit: int, outwait: Callable[..., Any] = call) -> memoryview:
        """An object of up to `limit` bytes. `outwait` may repeat a request, which then resumes."""
        return memoryview(b"".join(self._ranges(path, range(limit + 1), outwait)))

    def download(self, path: str, size: int) -> Iterator[memoryview]:
        """The pieces of an object of a known size, in order."""
        return self._ranges(path, range(size, size + 1), call)

    def upload(self, path: str, data: memoryview) -> None:
        """Store an object, which appears whole or not at all."""
        part = max(data.nbytes // _MAX_PARTS, _PART)
        with self._request(path, sending=min(data.nbytes, part)) as client:
            obstore.put(client, path, data, chunk_size=part, max_concurrency=_AT_ONCE)

    def create(self, path: str, data: bytes) -> bool:
        """Store a small object, or return False if its path is taken."""
        taken = suppress(AlreadyExistsError, PreconditionError)
        with self._request(path, sending=len(data)) as client, taken:
            obstore.put(client, path, data, mode="create")
            return True
        return False

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._request(path) as client:
            obstore.delete(client, path)

    def prune(self, prefix: str, is_stale: Callable[[str], bool]) -> None:
        """Delete the stale paths under a prefix, and what killed writers have left of such."""
        paths = (entry["path"] for entry in self.listing(prefix))
        list(at_once(self.delete, filter(is_stale, paths), 8))
        with self._errors():
            # obstore writes a file as NAME#1, and neither lists nor deletes such names.
            for file in self._folder.root.glob(f"{prefix}/*#*") if self._folder else ():
                if is_stale(f"{prefix}/{file.name.partition('#')[0]}"):
                    file.unlink(missing_ok=True)

    def _ranges(self, path: str, sizes: range, outwait: Callable[..., Any]) -> Iterator[memoryview]:
        """Download an object, unless it has none of these sizes."""
        if (size := sizes[-1]) > _RANGE:
            size = _checked(outwait(partial(self.size, path)), sizes)

        def receive(start: int, data: bytearray) -> memoryview:
            first, end = start + len(data), min(start + _RANGE, size)
            options: Any = {"range": (first, end)} if end - first < size else None
            with self._request(path) as client:
                response = obstore.get(client, path, options=options)
                _checked(response.meta["size"], sizes)
                for chunk in [response.bytes()] if self._folder else response.stream(2**16):
                    data += chunk
            return memoryview(data)

        requests = (partial(receive, start, bytearray()) for start in range(0, size, _RANGE))
        yield from at_once(outwait, requests, _AT_ONCE)

    @contextmanager
    def _request(self, path: str, sending: int | None = None) -> Iterator[Any]:
        """Yield the client for a request. One that writes is `sending` so many bytes at a time."""
        if _first_user() != os.getpid():
            raise RuntimeError(
                "this process was forked from one that had used a store, whose threads it lacks. "
                'Start it with multiprocessing.get_context("spawn")'
            )
        with self._errors(may_be_missing=sending is None):
            if self._folder is None:
                yield self._bucket(_SILENCE * 2 ** ((sending or 0) // _SMALL_UPLOAD).bit_length())
            else:
                yield from self._folder.request(path, writing=sending is not None)

    @contextmanager
    def _errors(self, *, may_be_missing: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A panic in obstore has a type that cannot be imported.
            if not isinstance(error, _FAILURES) and type(error).__name__ != "PanicException":
                raise
            if may_be_missing and isinstance(error, FileNotFoundError) and not remedy(error):
                raise FileNotFoundError(f"{self.name} has no such object") from None
            self._bucket.cache_clear()  # The next client finds a login that has been renewed.
            kind = SetupError if isinstance(error, REFUSALS) or remedy(error) else StoreError
            raise kind(f"{self.name}: {explain(error, self._settings)}") from None


class _Folder:
    """Makes a folder as durable and as consistent as a bucket."""

    def __init__(self, location: str) -> None:
        url = location if "://" in location else Path(location).expanduser().absolute().as_uri()
        self._client = LocalStore.from_url(url, mkdir=True)
        self.root = Path(self._client.prefix or "/").resolve()
        self._mount = next(filter(os.path.ismount, (self.root, *self.root.parents)))

    def request(self, path: str, *, writing: bool) -> Iterator[LocalStore]:
        """Yield the client for one request, and then flush what that has written."""
        folders = [self.root / parent for parent in Path(path).parents]
        with suppress(OSError):
            for folder in reversed(folders):  # Until it is opened, NFS may answer from its cache.
                os.scandir(folder).close()
        if not (self.root.is_dir() and os.path.ismount(self._mount)):
            raise StoreError(f"{self.root} is gone: mount it again, or make it if it was deleted")
        yield self._client
        with suppress(FileNotFoundError):  # Another writer has pruned it already.
            for written in (self.root / path, *folders) if writing else ():
                fsync(written)


def at_once(work: Callable[[Any], T], items: Iterable[Any], limit: int) -> Iterator[T]:
    """`map`, up to `limit` items ahead. Unlike a pool's, its threads never hold up an exit."""

    def run(item: Any, future: Future[T]) -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    running: deque[Future[T]] = deque()
    for item in items:
        running.append(Future())
        Thread(target=run, args=(item, running[-1]), daemon=True).start()
        if len(running) == limit:
            yield running.popleft().result()
    yield from map(Future.result, running)


def _connect(url: str, options: dict[str, Any], silence: timedelta) -> Any:
    """A bucket's client, with the credentials that there are now."""
    if options.keys() <= {"client_options", "retry_config"}:
        options = options | credentials.discover(url)
    # Given any client option, obstore ignores those of the environment, such as AWS_ALLOW_HTTP.
    prefix = _VARIABLE_PREFIXES.get(obstore.parse_scheme(url))
    variables = {name: prefix and os.environ.get(prefix + name.upper()) for name in _CLIENT_OPTIONS}
    chosen = options.get("client_options") or {k: v for k, v in variables.items() if v}
    if "timeout" not in chosen:  # That one covers a whole answer, however steadily it arrives.
        chosen = {"timeout": "1d", "read_timeout": silence} | chosen
    options = {"retry_config": RETRIES, **options, "client_options": chosen}
    return from_url(url, **options)


def _checked(size: int, sizes: range) -> int:
    if size not in sizes:
        bound = f"should have {sizes[0]}" if sizes[0] else f"is past the limit, {sizes[-1]} bytes"
        raise FormatError(f"it has {size} bytes, and {bound}")
    return size
