"""Reads and writes the objects of a folder or a bucket. Each appears whole or not at all."""

import glob
import os
import re
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial
from importlib.util import find_spec
from operator import call
from os import getenv
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import LocalStore, from_url

from diloco_sparse.errors import FormatError, StoreError

T = TypeVar("T")
Retry = Callable[..., Any]
Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None
"""Keywords for obstore's `from_url`."""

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
_first_user = cache(os.getpid)
_REFRESH = timedelta(minutes=9)
"""boto3 hands out a temporary key until it has ten minutes left."""
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
"""obstore's names for the fields of Azure's connection string."""
_REMEDIES = {
    r"S3 error.*builder error": "The endpoint is plain HTTP: set AWS_ALLOW_HTTP=true",
    r"Azure error.*builder error": "The endpoint is plain HTTP: set AZURE_ALLOW_HTTP=true",
    r"GCS error.*builder error": "The endpoint is plain HTTP: set GOOGLE_ALLOW_HTTP=true",
    r"InvalidUri|RelativeUrl": "The endpoint must be a URL such as https://HOST, with no space",
    r"InvalidHeaderValue": "Remove the line break from the credentials",
    r"without LOCATION|AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region",
    r"S3 error.*/latest/(api/token|meta-data)": (
        "No credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or install "
        "boto3 to use a profile of ~/.aws"
    ),
    r"Azure error: (Account must be specified|Error performing token request)": (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with AZURE_STORAGE_KEY, "
        "AZURE_STORAGE_SAS_TOKEN or, after `az login`, AZURE_USE_AZURE_CLI=true"
    ),
    r"GCS error: Error performing token request": (
        "Set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file, or run "
        "`gcloud auth application-default login`"
    ),
    r"NoSuchBucket|ContainerNotFound": "There is no such bucket: create it",
    r"conditional put is disabled": "A store needs create-only puts: unset AWS_CONDITIONAL_PUT",
    r"Unable to rename file: Operation not (permitted|supported)": (
        "A folder must be on a file system with hard links, which make its puts create-only. For "
        "a mounted bucket, give the bucket's own URL"
    ),
}
"""What to do, by a pattern in the error's message. obstore has one type for nearly all of these."""
_REFUSALS = (
    *(exceptions.PermissionDeniedError, exceptions.UnauthenticatedError),
    *(exceptions.NotSupportedError, exceptions.UnknownConfigurationKeyError),
    *(FileNotFoundError, PermissionError, ValueError, NotImplementedError),
)
"""The errors whose cause is in the user's settings or rights, and not in the store's health."""
_SECRET = re.compile(r"(?is)key|token|credential|service_account|connection|authoriz|://.*[@?]")
"""What marks a setting as secret, in its name or its value."""


class SetupError(StoreError):
    """A store's error that waiting would not mend, such as a wrong key."""


class ObjectStore:
    """A folder or a bucket. A missing object raises `FileNotFoundError`, all else `StoreError`."""

    def __init__(self, url: Location, options: Options = None) -> None:
        location, options = os.fspath(url), dict(options or {})
        self.name = re.sub(r"(?s)(?<=://)[^/?]*@|\?.*", "", location)
        """The URL without the credentials that it may carry, for messages."""
        if not location or re.match(r"\w{2,}:/(?!/)|(?!\w+://).*://|memory:", location):
            raise SetupError("a store is a folder, or a URL with two slashes as in s3://bucket/run")
        if re.match(r"(?s)\w+://(?!/).*:.*@", location):
            raise SetupError("give credentials in the environment, and write a path's @ as %40")
        self._settings = {"url": location, **options}
        self._bucket = cache(partial(_connect, location, options))
        self._root: Path | None = None
        with self._errors():
            if "://" not in location:
                location = Path(location).expanduser().absolute().as_uri()
            if location.startswith("file://"):
                self._local = LocalStore.from_url(location, mkdir=True)
                self._root = root = Path(self._local.prefix or "/").resolve()
                self._mount = next(filter(os.path.ismount, (root, *root.parents)))
            else:
                self._bucket(_SILENCE)

    def listing(self, prefix: str, after: str | None = None) -> list[Any]:
        """obstore's description of each object under a prefix, or of those `after` a path."""
        with self._request(prefix) as client:
            return list(obstore.list(client, prefix, offset=after).collect())

    def read(self, path: str, limit: int) -> memoryview:
        """A small object, in one request. One of more than `limit` bytes is refused unread."""
        with self._request(path) as client:
            return memoryview(_get(client, path, limit).bytes())

    def size(self, path: str) -> int:
        with self._request(path) as client:
            return obstore.head(client, path)["size"]

    def fetch(self, path: str, limit: int, outwait: Retry = call) -> memoryview:
        """An object of up to `limit` bytes. `outwait` may repeat a request, which then resumes."""
        return memoryview(b"".join(self.download(path, limit, outwait)))

    def download(self, path: str, limit: int, outwait: Retry = call) -> Iterator[memoryview]:
        """The same as `fetch`, in pieces."""
        size = limit if limit <= _RANGE else outwait(partial(self.size, path))

        def receive(start: int, data: bytearray) -> memoryview:
            first, end = start + len(data), min(start + _RANGE, size)
            options = {"range": (first, end)} if end - first < size else None
            with self._request(path) as client:
                response = _get(client, path, limit, options)
                for chunk in [response.bytes()] if self._root else response.stream(2**16):
                    data += chunk
            return memoryview(data)

        requests = (partial(receive, start, bytearray()) for start in range(0, size, _RANGE))
        yield from at_once(outwait, requests, _AT_ONCE)

    def upload(self, path: str, data: memoryview) -> None:
        """Store an object, which appears whole or not at all."""
        part = max(data.nbytes // _MAX_PARTS, _PART)
        with self._request(path, sending=min(data.nbytes, part)) as client:
            obstore.put(client, path, data, chunk_size=part, max_concurrency=_AT_ONCE)

    def create(self, path: str, data: bytes) -> bool:
        """Store a small object, or return False if its path is taken."""
        taken = suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError)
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
            for file in self._root.glob(f"{prefix}/*#*") if self._root else ():
                if is_stale(f"{prefix}/{file.name.partition('#')[0]}"):
                    file.unlink(missing_ok=True)

    @contextmanager
    def _request(self, path: str, sending: int | None = None) -> Iterator[Any]:
        """Yield the client for a request. One that writes is `sending` so many bytes at a time."""
        if _first_user() != os.getpid():
            raise RuntimeError(
                "this process was forked from one that had used a store, whose threads it lacks. "
                'Start it with multiprocessing.get_context("spawn")'
            )
        with self._errors(may_be_missing=sending is None):
            if self._root is None:
                yield self._bucket(_SILENCE * 2 ** ((sending or 0) // _SMALL_UPLOAD).bit_length())
            else:
                yield from self._in_folder(self._root, path, writing=sending is not None)

    @contextmanager
    def _errors(self, *, may_be_missing: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # A panic in obstore has a type that cannot be imported.
            is_ours = isinstance(error, (exceptions.BaseError, OSError, *_REFUSALS))
            if not is_ours and type(error).__name__ != "PanicException":
                raise
            message = str(error).partition("Debug source")[0]
            cures = [cure for sign, cure in _REMEDIES.items() if re.search(sign, message, re.S)]
            if may_be_missing and isinstance(error, FileNotFoundError) and not cures:
                raise FileNotFoundError(f"{self.name} has no such object") from None
            self._bucket.cache_clear()  # The next client finds a login that has been renewed.
            text = ". ".join([_one_line(error, self._settings), *cures[:1]])
            kind = SetupError if cures or isinstance(error, _REFUSALS) else StoreError
            raise kind(f"{self.name}: {text}") from None

    def _in_folder(self, root: Path, path: str, *, writing: bool) -> Iterator[LocalStore]:
        """Yield the client for a request that is as durable and as consistent as a bucket's."""
        folders = [root / parent for parent in Path(path).parents]
        with suppress(OSError):
            for folder in reversed(folders):  # Until it is opened, NFS may answer from its cache.
                os.scandir(folder).close()
        if not (root.is_dir() and os.path.ismount(self._mount)):
            raise StoreError(f"{root} is gone: mount it again, or make it if it was deleted")
        yield self._local
        with suppress(FileNotFoundError):  # Another writer has pruned it already.
            for written in (root / path, *folders) if writing else ():
                fsync(written)


@contextmanager
def replacing(path: Path, *, sole_writer: bool = True) -> Iterator[Path]:
    """Yield an unused path beside `path`, at which the block creates a file or a folder.

    If the block succeeds, that is flushed to disk and renamed to `path`. Otherwise it is removed.
    The rename replaces an existing file, but not a folder that has contents.
    What killed writers have left is removed first: by a `sole_writer` at once, else after a day.
    """
    prefix = f".{path.name}.partial-"
    for leftover in path.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(FileNotFoundError):
            if sole_writer or time.time() - leftover.stat().st_mtime > 24 * 3600:
                _remove(leftover)
    partial = path.with_name(prefix + secrets.token_hex(4))
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            fsync(written)
        partial.replace(path)
        fsync(path.parent)
    finally:
        _remove(partial)


def fsync(path: Path) -> None:
    """Flush a file, or a folder if its mount allows that: some network mounts do not."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    """Remove a file or a folder. It raises nothing, which would hide why the write failed."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def start_daemon(function: Callable[[], T], name: str | None = None) -> Future[T]:
    """Run a function on a thread that, unlike a pool's, never holds up an exit."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name=name, daemon=True).start()
    return future


def at_once(work: Callable[[Any], T], items: Iterable[Any], limit: int) -> Iterator[T]:
    """`map` on daemon threads, up to `limit` items ahead."""
    running: deque[Future[T]] = deque()
    for item in items:
        running.append(start_daemon(partial(work, item)))
        if len(running) == limit:
            yield running.popleft().result()
    yield from map(Future.result, running)


def _connect(url: str, options: dict[str, Any], silence: timedelta) -> Any:
    """A bucket's client, with the credentials that there are now."""
    if options.keys() <= {"client_options", "retry_config"}:
        options = options | discover(url)
    # Given any client option, obstore ignores those of the environment, such as AWS_ALLOW_HTTP.
    prefix = _VARIABLE_PREFIXES.get(obstore.parse_scheme(url))
    variables = {name: prefix and getenv(prefix + name.upper()) for name in _CLIENT_OPTIONS}
    chosen = options.get("client_options") or {k: v for k, v in variables.items() if v}
    if "timeout" not in chosen:  # That one covers a whole answer, however steadily it arrives.
        chosen = {"timeout": "1d", "read_timeout": silence} | chosen
    options = {"retry_config": RETRIES, **options, "client_options": chosen}
    return from_url(url, **options)


def discover(url: str) -> dict[str, Any]:
    """What the tools of AWS and Azure would use, unless obstore's own variables name an account."""
    scheme, host, *_ = urlsplit(url)
    unsigned = getenv("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    if scheme in ("s3", "s3a") and find_spec("boto3"):
        return {} if unsigned or getenv("AWS_ACCESS_KEY_ID") else _from_aws_profile()
    named = getenv("AZURE_STORAGE_ACCOUNT_NAME") or getenv("AZURE_STORAGE_USE_EMULATOR")
    is_azure = scheme in ("az", "azure", "abfs", "abfss")
    return _from_azure_variables() if is_azure and not named and "@" not in host else {}


def _from_aws_profile() -> dict[str, Any]:
    """What `~/.aws` says for the current profile: keys, SSO, a role, the region, the endpoint."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    found: dict[str, Any] = {}
    try:
        profile = (session := Session()).get_scoped_config()
        if "region" in profile and not (getenv("AWS_REGION") or getenv("AWS_DEFAULT_REGION")):
            found["region"] = profile["region"]
        if "endpoint_url" in profile and not (getenv("AWS_ENDPOINT") or getenv("AWS_ENDPOINT_URL")):
            found["endpoint"] = profile["endpoint_url"]
        if profile and session.get_credentials():
            found["credential_provider"] = Boto3CredentialProvider(session, ttl=_REFRESH)
    except (BotoCoreError, ValueError) as error:
        raise ValueError(f"the AWS profile cannot be used: {error}") from None
    return found


def _from_azure_variables() -> dict[str, Any]:
    if not (text := getenv("AZURE_STORAGE_CONNECTION_STRING")):
        variables = {"account_name": "AZURE_STORAGE_ACCOUNT", "account_key": "AZURE_STORAGE_KEY"}
        return {key: getenv(name) for key, name in variables.items() if getenv(name)}
    pairs = (field.partition("=") for field in text.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    found = {key: fields[name] for name, key in _CONNECTION_STRING.items() if name in fields}
    if "accountname" in fields and "endpointsuffix" in fields:
        host = f"{fields['accountname']}.blob.{fields['endpointsuffix']}"
        found.setdefault("endpoint", f"https://{host}")
    if "endpoint" in found:  # With a shared access signature, only this names the account.
        found.setdefault("account_name", urlsplit(found["endpoint"]).netloc.partition(".")[0])
    return found


def _one_line(error: BaseException, settings: Mapping[str, Any]) -> str:
    """An error's message without the server's XML, a URL's credentials or a secret setting."""
    clouds = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "AZURE_", "GOOGLE_"))}
    message, _, dump = _hide(clouds | dict(settings), str(error)).partition("Debug source")
    message = re.sub(r"(?s)<(?:\?xml|Error).*<Message>([^<\n]*).*", r"\1", message)
    cause = re.findall(r'message: "([^"]*)"', dump)[-1:]  # Only this has "Connection refused".
    line = re.sub(r"(?<=://)[^\s?]*@|\?\S+", "", ": ".join([message.strip(), *cause]))
    return " ".join(line.split()).rstrip(".")


def _hide(settings: Mapping[str, Any], text: str) -> str:
    """Put the names of the secret settings in place of their values."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            text = _hide(value, text)
        elif isinstance(value, str) and len(value) > 5 and _SECRET.search(f"{name} {value}"):
            text = text.replace(value, f"[{name}]")
    return text


def _get(client: Any, path: str, limit: int, options: Any = None) -> Any:
    """The answer to a GET, whose body is yet to be read."""
    response = obstore.get(client, path, options=options)
    if (size := response.meta["size"]) > limit:
        raise FormatError(f"it has {size} bytes, and is past the limit, {limit} bytes")
    return response
