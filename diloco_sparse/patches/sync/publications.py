"""The store of publications, which is a folder or a bucket with these objects:

owner                           the run that the store belongs to, if a publisher has named one
versions/000000000007           a manifest; writing it is what publishes version 7
data/000000000007-<random>      a patch or a snapshot, uploaded before its manifest
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import LocalStore, from_url

from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.patches.codec import container
from diloco_sparse.patches.codec.container import Patch
from diloco_sparse.patches.files import open_patch
from diloco_sparse.patches.sync.disk import writing_temporary_files
from diloco_sparse.wire import envelope
from diloco_sparse.wire.byte_arrays import Bytes, concatenate
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.headers import pack, unpack

VERSION = 1
RUN = re.compile(r"[\w.-]{1,128}", re.ASCII)
"""What the id of a run looks like."""
_OWNER = "owner"
_OWNER_ID = MessageId("owner", 0, 0, "", b"")
_MAX_RECORD, _MAX_IN_MEMORY = 4096, 2**22
_MANIFEST, _DATA = re.compile(r"versions/(\d{12})"), re.compile(r"data/(\d{12})-[0-9a-f]{16}")


@dataclass(frozen=True)
class Publication:
    """One published version of the weights."""

    number: int
    """Its number, which rises with each publication to a store, whatever the trainer does."""
    step: int
    """The trainer's own count, which falls when it resumes from an older checkpoint."""
    digest: str
    """The digest of the weights, in hexadecimal."""


class Item(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """A patch or a snapshot in the store."""

    path: Annotated[str, msgspec.Meta(pattern=rf"\A{_DATA.pattern}\Z")]
    size: Annotated[int, msgspec.Meta(ge=1)]
    base: bytes | None
    """None for a snapshot."""


class Manifest(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    version: int
    number: int
    step: int
    digest: bytes
    items: tuple[Item, ...]
    """The patch and the snapshot, either of which leads to these weights."""

    @property
    def publication(self) -> Publication:
        return Publication(self.number, self.step, self.digest.hex())


class _Owner(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    version: int
    run: Annotated[str, msgspec.Meta(pattern=rf"\A{RUN.pattern}\Z")]


class Store:
    """Reads and writes the objects of one store through obstore."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        key: bytes | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        location = os.fspath(url)
        # A URL may carry credentials, which no message should repeat.
        self.name, self._key = re.sub(r"(?<=://)[^/@]*@|\?.*", "", location), key
        if not location or re.match(r"\w{2,}:/(?!/)", location):
            raise StoreError("a store is a folder, or a URL with two slashes as in s3://bucket/run")
        self._cache: dict[tuple[object, ...], Manifest] = {}
        with self._errors():
            if "://" in location:
                mkdir: Any = {"mkdir": True} if location.startswith("file://") else {}
                self._store: Any = from_url(location, **mkdir | dict(options or {}))
            else:
                self._store = LocalStore(Path(location).expanduser(), mkdir=True)

    def manifests(self) -> dict[int, Manifest | FormatError]:
        """Every manifest by rising number, with an error in place of one that is damaged."""
        found: dict[int, Manifest | FormatError] = {}
        cache, self._cache = self._cache, {}
        for number, meta in sorted(self._list("versions", _MANIFEST), key=lambda pair: pair[0]):
            identity = number, meta["e_tag"], meta["last_modified"]
            try:
                manifest = cache.get(identity) or self._read_manifest(number)
                found[number] = self._cache[identity] = manifest
            except FormatError as error:
                found[number] = FormatError(f"the manifest of publication {number}: {error}")
            except FileNotFoundError:  # Pruned since the listing.
                continue
        return found

    def owner(self) -> str | None:
        """The id of the run that the store belongs to, or None if no publisher has named one."""
        try:
            owner = unpack(self._read_record(_OWNER, _OWNER_ID), _Owner, "record")
            if owner.version != VERSION:
                raise FormatError(f"it has version {owner.version}; this release reads {VERSION}")
        except FileNotFoundError:
            return None
        except FormatError as error:
            raise FormatError(
                f"{self.name}/{_OWNER} cannot be read: {error}. If it is damaged, delete it, and "
                "the run's next publication writes it again"
            ) from None
        return owner.run

    def claim_for(self, run: str) -> str:
        """Make a run the owner unless the store has one by now, and return the owner."""
        self._create_record(_OWNER, _OWNER_ID, _Owner(VERSION, run))
        if (owner := self.owner()) is None:
            raise StoreError(f"{self.name}/{_OWNER} could not be created")
        return owner

    def upload(self, number: int, file: Path, base: bytes | None) -> Item:
        item = Item(f"data/{number:012d}-{secrets.token_hex(8)}", file.stat().st_size, base)
        # A multipart upload has at most 10,000 parts.
        part = max(item.size // 9000, 2**23)
        with self._errors():
            obstore.put(self._store, item.path, file, chunk_size=part, max_concurrency=4)
        return item

    def claim(self, manifest: Manifest) -> bool:
        """Publish under the manifest's number, unless another publisher has taken it."""
        number = manifest.number
        created = self._create_record(_manifest_path(number), _message_id(number), manifest)
        # What is there may be this very manifest, if the answer to an earlier try was lost.
        return created or self.manifests().get(number) == manifest

    def download(self, item: Item) -> Patch:
        """Download a patch or a snapshot. Raises `FileNotFoundError` if it has been pruned."""
        with self._errors():
            response = obstore.get(self._store, item.path)
            if (size := response.meta["size"]) != item.size:
                raise FormatError(f"it has {size} bytes, and its manifest says {item.size}")
            if size <= _MAX_IN_MEMORY:  # A long chain of mapped files would use up the descriptors.
                return Patch(concatenate([memoryview(response.bytes())]), self._key)
        with writing_temporary_files(), tempfile.TemporaryFile() as file:
            for piece in self._stream(response):
                file.write(piece)
            file.flush()
            return open_patch(file, self._key)

    def prune(self, before: int) -> None:
        """Delete the manifests below this number, and then all data below it, orphans too."""
        for prefix, pattern in (("versions", _MANIFEST), ("data", _DATA)):
            for number, meta in self._list(prefix, pattern):
                if number < before:
                    self.delete(meta["path"])

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), self._errors():
            obstore.delete(self._store, path)

    def _stream(self, response: Any) -> Iterator[Any]:
        """The pieces of a download. Only a failure to fetch one is blamed on the store."""
        with self._errors():
            yield from response.stream()

    def _create_record(self, path: str, message_id: MessageId, record: object) -> bool:
        """Write a manifest or the owner, and return False if the path is taken."""
        message = envelope.wrap(pack(record), message_id, self._key).tobytes()
        with self._errors(), suppress(AlreadyExistsError, PreconditionError):
            obstore.put(self._store, path, message, mode="create")
            return True
        return False

    def _read_record(self, path: str, message_id: MessageId) -> Bytes:
        with self._errors():
            response = obstore.get(self._store, path)
            if response.meta["size"] > _MAX_RECORD:
                raise FormatError(f"it is past the limit, {_MAX_RECORD} bytes")
            message = concatenate([memoryview(response.bytes())])
        return container.unwrap(message, message_id, self._key)[0]

    def _read_manifest(self, number: int) -> Manifest:
        body = self._read_record(_manifest_path(number), _message_id(number))
        manifest = unpack(body, Manifest, "manifest")
        if (manifest.version, manifest.number) != (VERSION, number):
            raise FormatError(f"it has version {manifest.version} and number {manifest.number}")
        return manifest

    def _list(self, prefix: str, pattern: re.Pattern[str]) -> list[tuple[int, Any]]:
        with self._errors():
            listed: Any = obstore.list(self._store, prefix).collect()
        return [(int(match[1]), m) for m in listed if (match := pattern.fullmatch(m["path"]))]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (BaseError, OSError, ValueError) as error:
            raise StoreError(f"{self.name}: {_one_line(str(error))}") from None


def _one_line(message: str) -> str:
    """Shorten obstore's message to one line, without the server's XML or a URL's signature.

    Its errors have no fields, and only their debug text gives a cause such as a refused connection.
    """
    summary, _, dump = message.partition("Debug source")
    summary = re.sub(r"(?s)<\?xml.*<Message>([^<\n]*).*", r"\1", summary)
    causes = re.findall(r'message: "([^"]*)"', dump)[-1:]
    return " ".join(re.sub(r"\?\S+", "", ": ".join([summary.strip(), *causes])).split())


def _manifest_path(number: int) -> str:
    return f"versions/{number:012d}"


def _message_id(number: int) -> MessageId:
    return MessageId("manifest", number, 0, "", b"")
