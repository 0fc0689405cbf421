"""The store of publications, which is a folder or a bucket with these objects:

owner                           the run that the store belongs to, if a publisher has named one
versions/000000000007           a manifest; writing it is what publishes version 7
data/000000000007-<random>      a patch or a snapshot, uploaded before its manifest
"""

import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from diloco_sparse.errors import FormatError, StoreError
from diloco_sparse.patches.codec import container
from diloco_sparse.patches.codec.container import Patch
from diloco_sparse.patches.files import open_patch
from diloco_sparse.patches.sync.disk import writing_temporary_files
from diloco_sparse.store.objects import ObjectStore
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
    """Reads and writes the publications of one store."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        key: bytes | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        self._objects, self._key = ObjectStore(url, options), key
        self.name = self._objects.name
        self._cache: dict[tuple[object, ...], Manifest] = {}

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
        self._objects.upload(item.path, file)
        return item

    def claim(self, manifest: Manifest) -> bool:
        """Publish under the manifest's number, unless another publisher has taken it."""
        number = manifest.number
        created = self._create_record(_manifest_path(number), _message_id(number), manifest)
        # What is there may be this very manifest, if the answer to an earlier try was lost.
        return created or self.manifests().get(number) == manifest

    def download(self, item: Item) -> Patch:
        """Download a patch or a snapshot. Raises `FileNotFoundError` if it has been pruned."""
        pieces = self._objects.download(item.path, item.size)
        # A long chain of mapped files would use up the descriptors.
        if item.size <= _MAX_IN_MEMORY:
            return Patch(concatenate(list(pieces)), self._key)
        with (
            writing_temporary_files(),
            tempfile.TemporaryFile() as file,
            suppress(FileNotFoundError),  # That is no failure of the disk.
        ):
            file.writelines(pieces)
            file.flush()
            return open_patch(file, self._key)
        raise FileNotFoundError(item.path)

    def prune(self, before: int) -> None:
        """Delete the manifests below this number, and then all data below it, orphans too."""
        for prefix, pattern in (("versions", _MANIFEST), ("data", _DATA)):
            for number, meta in self._list(prefix, pattern):
                if number < before:
                    self.delete(meta["path"])

    def delete(self, path: str) -> None:
        self._objects.delete(path)

    def _create_record(self, path: str, message_id: MessageId, record: object) -> bool:
        """Write a manifest or the owner, and return False if the path is taken."""
        message = envelope.wrap(pack(record), message_id, self._key).tobytes()
        return self._objects.create(path, message)

    def _read_record(self, path: str, message_id: MessageId) -> Bytes:
        message = concatenate([self._objects.read(path, _MAX_RECORD)])
        return container.unwrap(message, message_id, self._key)[0]

    def _read_manifest(self, number: int) -> Manifest:
        body = self._read_record(_manifest_path(number), _message_id(number))
        manifest = unpack(body, Manifest, "manifest")
        if (manifest.version, manifest.number) != (VERSION, number):
            raise FormatError(f"it has version {manifest.version} and number {manifest.number}")
        return manifest

    def _list(self, prefix: str, pattern: re.Pattern[str]) -> list[tuple[int, Any]]:
        listed = self._objects.listing(prefix)
        return [(int(match[1]), m) for m in listed if (match := pattern.fullmatch(m["path"]))]


def _manifest_path(number: int) -> str:
    return f"versions/{number:012d}"


def _message_id(number: int) -> MessageId:
    return MessageId("manifest", number, 0, "", b"")
