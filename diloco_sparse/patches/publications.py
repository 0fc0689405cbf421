"""The store of publications, which is a folder or a bucket with these objects:

versions/000000000007           a manifest; writing it is what publishes version 7
data/000000000007-<random>      a patch, a snapshot or the other files, uploaded before the manifest
owner                           the run of a store of version 1, whose manifests name none
"""

import os
import re
import secrets
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from diloco_sparse.errors import FormatError
from diloco_sparse.patches import container
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.disk import Scratch
from diloco_sparse.patches.model_files import Files
from diloco_sparse.store import ObjectStore
from diloco_sparse.wire import envelope
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, concatenate, digest, pack, unpack

VERSION = 2
RUN = re.compile(r"[\w.-]{1,128}", re.ASCII)
"""What the id of a run looks like."""
PENDING = "(pending)"
"""The run of islands that have yet to agree on an id. It publishes only where no run has."""
_OWNER_ID, _FILES_ID = (MessageId(purpose, 0, 0, "", b"") for purpose in ("owner", "files"))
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
    """A patch, a snapshot or a model's other files in the store."""

    path: Annotated[str, msgspec.Meta(pattern=rf"\A{_DATA.pattern}\Z")]
    size: Annotated[int, msgspec.Meta(ge=1)]
    base: bytes | None
    """The digest of a patch's base, or of the files themselves. None for a snapshot."""


class Manifest(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    version: int
    number: int
    step: int
    digest: bytes
    items: tuple[Item, ...]
    """The patch and the snapshot, either of which leads to these weights."""
    run: str | None = None
    files: Item | None = None

    @property
    def publication(self) -> Publication:
        return Publication(self.number, self.step, self.digest.hex())


Listing = dict[int, Manifest | FormatError]
"""Manifests by rising number, with an error in place of one that is damaged."""


class Route(NamedTuple):
    """The patches and snapshots that lead to a publication, and their total size in bytes."""

    size: int
    items: tuple[tuple[Item, Manifest], ...]


class Store:
    """Reads and writes the publications of one store."""

    def __init__(
        self,
        url: str | os.PathLike[str],
        key: bytes | None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._objects, self.key = ObjectStore(url, options), key
        self.name = self._objects.name
        self._manifest = lru_cache(2**14)(self._read_manifest)
        self._salt = secrets.token_bytes(16)

    def manifests(self) -> Listing:
        """List and read the manifests. Any thread may call this."""
        found: Listing = {}
        for number, meta in sorted(self._list("versions", _MANIFEST), key=lambda pair: pair[0]):
            try:
                found[number] = self._manifest(number, meta["e_tag"], meta["last_modified"])
            except FormatError as error:
                found[number] = FormatError(f"the manifest of publication {number}: {error}")
            except FileNotFoundError:  # Pruned since the listing.
                continue
        return found

    def owner(self, listed: Listing | None = None) -> str | None:
        """The id of the run that the store belongs to, or None if no publisher has named one."""
        manifests = readable(self.manifests() if listed is None else listed)
        if manifests and manifests[-1].version > 1:
            return manifests[-1].run
        try:
            return unpack(self._read("owner", _OWNER_ID), tuple[Literal[1], str], "record")[1]
        except FileNotFoundError:
            return None
        except FormatError as error:
            raise FormatError(f"{self.name}/owner is damaged, so delete it: {error}") from None

    def head(self, listed: Listing) -> Manifest | None:
        """The newest manifest, if all the objects that a new follower needs for it are there."""
        stored = {meta["path"] for _, meta in self._list("data", _DATA)}
        items = {item for each in readable(listed) for item in (*each.items, each.files) if item}
        newest = max(listed, default=0)
        best = furthest(listed, newest, None, {item for item in items if item.path not in stored})
        return best[0] if best and best[0].number == newest else None

    def upload(self, number: int, data: memoryview, base: bytes | None, result: bytes) -> Item:
        """Upload an object. Another try takes the same path, and so leaves no orphan."""
        token = digest(self._salt, pack([base, result]))[:8].hex()
        item = Item(f"data/{number:012d}-{token}", len(data), base)
        self._objects.upload(item.path, data)
        return item

    def upload_files(self, number: int, files: Files) -> Item:
        message = envelope.wrap(pack(files), _FILES_ID, self.key)
        return self.upload(number, message.data, files_digest(files), b"")

    def claim(self, manifest: Manifest) -> bool:
        """Publish under the manifest's number, unless another publisher has taken it."""
        number = manifest.number
        message = envelope.wrap(pack(manifest), _message_id(number), self.key)
        created = self._objects.create(_manifest_path(number), message.tobytes())
        # What is there may be this very manifest, if the answer to an earlier try was lost.
        return created or self.manifests().get(number) == manifest

    def download_files(self, item: Item) -> Files:
        files = unpack(self._read(item.path, _FILES_ID, item.size), Files, "table of files")
        if files_digest(files) != item.base:
            raise FormatError("these are not the files that its manifest names")
        return files

    def download(self, item: Item) -> Patch:
        """Download a patch or a snapshot. Raises `FileNotFoundError` if it has been pruned."""
        pieces = self._objects.download(item.path, item.size)
        # A long chain of mapped files would use up the descriptors.
        if item.size <= _MAX_IN_MEMORY:
            return Patch(concatenate(list(pieces)), self.key)
        file = Scratch()
        for piece in pieces:
            file.append(piece)
        return Patch(file.contents(), self.key)

    def prune(self, before: int) -> None:
        """Delete the manifests below this number, and then all data below it, orphans too."""
        self._objects.prune("versions", partial(_is_below, before, _MANIFEST))
        self._objects.prune("data", partial(_is_below, before, _DATA))

    def delete(self, path: str) -> None:
        self._objects.delete(path)

    def _read(self, path: str, message_id: MessageId, limit: int = _MAX_RECORD) -> Bytes:
        message = concatenate([self._objects.fetch(path, limit)])
        return container.unwrap(message, message_id, self.key)[0]

    def _read_manifest(self, number: int, *_cache_key: object) -> Manifest:
        body = self._read(_manifest_path(number), _message_id(number))
        manifest = unpack(body, Manifest, "manifest")
        if not 1 <= manifest.version <= VERSION or manifest.number != number:
            raise FormatError(f"it has version {manifest.version} and number {manifest.number}")
        return manifest

    def _list(self, prefix: str, pattern: re.Pattern[str]) -> list[tuple[int, Any]]:
        listed = self._objects.listing(prefix)
        return [(int(match[1]), m) for m in listed if (match := pattern.fullmatch(m["path"]))]


def readable(listed: Listing) -> list[Manifest]:
    return [manifest for manifest in listed.values() if isinstance(manifest, Manifest)]


def furthest(
    listed: Listing, goal: int, start: bytes | None, lost: Container[object]
) -> tuple[Manifest, Route] | None:
    """The last manifest up to `goal` that can be reached from `start`, and the cheapest way."""
    routes, best = {None: Route(0, ()), start: Route(0, ())}, None
    for manifest in (each for each in readable(listed) if each.number <= goal):
        options = [routes[manifest.digest]] if manifest.digest in routes else []
        for item in manifest.items:
            if item not in lost and (before := routes.get(item.base)) is not None:
                options.append(Route(before.size + item.size, (*before.items, (item, manifest))))
        if options:
            routes[manifest.digest] = route = min(options, key=lambda route: route.size)
            best = best if manifest.files in lost else (manifest, route)
    return best


def files_digest(files: Files) -> bytes | None:
    return digest(pack(sorted(files.items()))) if files else None


def _is_below(number: int, pattern: re.Pattern[str], path: str) -> bool:
    return (match := pattern.fullmatch(path)) is not None and int(match[1]) < number


def _manifest_path(number: int) -> str:
    return f"versions/{number:012d}"


def _message_id(number: int) -> MessageId:
    return MessageId("manifest", number, 0, "", b"")
