"""The store of publications, which is a folder or a bucket with these objects:

versions/000000000007           a manifest; writing it is what publishes version 7
data/000000000007-<random>      a patch, a snapshot or the other files, uploaded before the manifest
ended                           names the publication with which the run has ended
owner                           the run of a store of version 1, whose manifests name none
"""

import re
import secrets
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.patches.files import Files
from diloco_sparse.patches.format import Patch, Record, unwrap
from diloco_sparse.patches.tensors import spool
from diloco_sparse.store import Location, ObjectStore, Options
from diloco_sparse.wire import envelope
from diloco_sparse.wire.primitives import Bytes, concatenate, digest, pack, unpack

VERSION = 2
PENDING = "(pending)"
"""The run of islands that have yet to agree on an id. It publishes only where no run has."""
_MAX_RECORD, _MAX_IN_MEMORY = 4096, 2**22
_MANIFEST, _DATA = "versions/{:012d}", r"data/\d{12}-[0-9a-f]{16}"


@dataclass(frozen=True)
class Publication:
    """One published version of the weights."""

    number: int
    """Its number, which rises with each publication to a store, whatever the trainer does."""
    step: int
    """The trainer's own count, which falls when it resumes from an older checkpoint."""
    digest: str
    """The digest of the weights, in hexadecimal."""


class Status(NamedTuple):
    newest: Publication
    age: float
    ended: bool


class Item(Record, frozen=True):
    """A patch, a snapshot or a model's other files in the store."""

    path: Annotated[str, msgspec.Meta(pattern=rf"\A{_DATA}\Z")]
    size: Annotated[int, msgspec.Meta(ge=1)]
    base: bytes | None
    """The digest of a patch's base, or of the files themselves. None for a snapshot."""


class Manifest(Record, frozen=True):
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
Route = tuple[tuple[Item, Manifest], ...]
"""The patches and snapshots that lead to a publication."""


class Store:
    """Reads and writes the publications of one store."""

    def __init__(self, url: Location, key: bytes | None, options: Options = None) -> None:
        self.objects, self.key = ObjectStore(url, options), key
        self.name, self._salt = self.objects.name, secrets.token_bytes(16)
        self._manifest = lru_cache(2**14)(self._read_manifest)

    def manifests(self) -> Listing:
        """List and read the manifests. Any thread may call this."""
        found: Listing = {}
        for meta in self.objects.listing("versions"):
            if number := _number(meta["path"]):
                try:
                    found[number] = self._manifest(number, meta["e_tag"], meta["last_modified"])
                except FormatError as error:
                    found[number] = FormatError(f"the manifest of publication {number}: {error}")
                except FileNotFoundError:  # It was pruned since the listing.
                    continue
        return dict(sorted(found.items()))

    def owner(self, listed: Listing | None = None) -> str | None:
        """The id of the run that the store belongs to, or None if no publisher has named one."""
        manifests = readable(self.manifests() if listed is None else listed)
        if manifests and manifests[-1].version > 1:
            return manifests[-1].run
        try:
            return unpack(self._read("owner", "owner"), tuple[Literal[1], str], "record")[1]
        except FileNotFoundError:
            return None
        except FormatError as error:
            raise FormatError(f"{self.name}/owner is damaged, so delete it: {error}") from None

    def head(self, listed: Listing) -> Manifest | None:
        """The newest manifest, if all the objects that a new follower needs for it are there."""
        stored = {meta["path"] for meta in self.objects.listing("data")}
        items = {item for each in readable(listed) for item in (*each.items, each.files) if item}
        newest = max(listed, default=0)
        best = furthest(listed, newest, None, {item for item in items if item.path not in stored})
        return best[0] if best and best[0].number == newest else None

    def status(self) -> Status | None:
        if not (listed := self.manifests()):
            return None
        if isinstance(newest := listed[max(listed)], FormatError):
            raise newest
        times = (meta["last_modified"].timestamp() for meta in self.objects.listing("versions"))
        age, ended = max(time.time() - max(times, default=0), 0), False
        # The mark of an earlier publication is out of place, as the run has gone on since.
        with suppress(FileNotFoundError, FormatError, MismatchError):
            ended = bytes(self._read("ended", "ended", newest.number)) == pack([1, newest.digest])
        return Status(newest.publication, age, ended)

    def end_with(self, last: Publication) -> None:
        mark, place = pack([1, bytes.fromhex(last.digest)]), _message_id("ended", last.number)
        self.objects.upload("ended", envelope.wrap(mark, place, self.key).data)

    def upload(self, number: int, data: memoryview, base: bytes | None, result: bytes) -> Item:
        """Upload an object. Another try takes the same path, and so leaves no orphan."""
        path = f"data/{number:012d}-{digest(self._salt, pack([base, result]))[:8].hex()}"
        self.objects.upload(path, data)
        return Item(path, len(data), base)

    def upload_files(self, number: int, files: Files) -> Item:
        message = envelope.wrap(pack(files), _message_id("files"), self.key)
        return self.upload(number, message.data, files_digest(files), b"")

    def claim(self, manifest: Manifest) -> bool:
        """Publish under the manifest's number, unless another publisher has taken it."""
        message = envelope.wrap(pack(manifest), _message_id("manifest", manifest.number), self.key)
        created = self.objects.create(_MANIFEST.format(manifest.number), message.tobytes())
        # What is there may be this very manifest, if the answer to an earlier try was lost.
        return created or self.manifests().get(manifest.number) == manifest

    def download_files(self, item: Item) -> Files:
        files = unpack(self._read(item.path, "files", limit=item.size), Files, "table of files")
        if files_digest(files) != item.base:
            raise FormatError("these are not the files that its manifest names")
        return files

    def download(self, item: Item) -> Patch:
        """Download a patch or a snapshot. Raises `FileNotFoundError` if it has been pruned."""
        pieces = self.objects.download(item.path, item.size)
        is_small = item.size <= _MAX_IN_MEMORY  # A long chain of files would use up descriptors.
        return Patch(concatenate(pieces) if is_small else spool(pieces), self.key)

    def prune(self, manifests: list[Manifest], keep: int) -> None:
        """Delete what is older than the last `keep` snapshots: the manifests, and then all data."""
        snapshots = [m.number for m in manifests if any(item.base is None for item in m.items)]
        for prefix in ("versions", "data") if snapshots else ():
            self.objects.prune(prefix, lambda path: 0 < _number(path) < snapshots[-keep:][0])

    def _read(self, path: str, purpose: str, number: int = 0, limit: int = _MAX_RECORD) -> Bytes:
        message = concatenate([self.objects.fetch(path, limit)])
        return unwrap(message, _message_id(purpose, number), self.key)[0]

    def _read_manifest(self, number: int, *_cache_key: object) -> Manifest:
        body = self._read(_MANIFEST.format(number), "manifest", number)
        manifest = unpack(body, Manifest, "manifest")
        if not 1 <= manifest.version <= VERSION or manifest.number != number:
            raise FormatError(f"it has version {manifest.version} and number {manifest.number}")
        return manifest


def readable(listed: Listing) -> list[Manifest]:
    return [manifest for manifest in listed.values() if isinstance(manifest, Manifest)]


def furthest(
    listed: Listing, goal: int, start: bytes | None, lost: Container[object]
) -> tuple[Manifest, Route] | None:
    """The last manifest up to `goal` that can be reached from `start`, and the cheapest way."""
    routes: dict[bytes | None, tuple[int, Route]] = {None: (0, ()), start: (0, ())}
    best = None
    for manifest in (each for each in readable(listed) if each.number <= goal):
        options = [routes[manifest.digest]] if manifest.digest in routes else []
        for item in manifest.items:
            if item not in lost and item.base in routes:
                size, route = routes[item.base]
                options.append((size + item.size, (*route, (item, manifest))))
        if options:
            routes[manifest.digest] = cheapest = min(options, key=lambda option: option[0])
            best = best if manifest.files in lost else (manifest, cheapest[1])
    return best


def files_digest(files: Files) -> bytes | None:
    return digest(pack(sorted(files.items()))) if files else None


def _number(path: str) -> int:
    """The publication that an object belongs to, or 0 for a stranger's object."""
    is_ours = re.fullmatch(rf"versions/\d{{12}}|{_DATA}", path)
    return int(path.partition("/")[2][:12]) if is_ours else 0


def _message_id(purpose: str, number: int = 0) -> envelope.MessageId:
    return envelope.MessageId(purpose, number, 0, "", b"")
