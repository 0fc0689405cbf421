"""How a site tells the others what data it has: in its bucket, or in its Manager's TCPStore."""

import html
import re
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any

import msgspec
from torch._C._distributed_c10d import TCPStore

from diloco_sparse import Bucket, DiLoCoError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.training.config.address import split_address
from diloco_sparse.training.runtime import probe
from diloco_sparse.training.runtime.job import Job

_KEY, _SECONDS = "diloco_sparse/data/2", 10.0
_MEMBER = re.compile(r"<b>([^<]*):[^<:]*</b>.*?TCPStore: (\S+)", re.DOTALL)
"""Matches the name and the store of each member on the lighthouse's status page."""


class Post(msgspec.Struct):
    """The checksums of a site's data."""

    train: str
    held_out: str
    place: Annotated[int, msgspec.Meta(ge=0, lt=4096)]
    """The site's index in its own list of islands."""


def post(peers: Any, own: Post) -> None:
    """Leave this site's post with its Bucket or Manager, before it joins a round."""
    if isinstance(peers, Bucket):
        peers.note(**msgspec.structs.asdict(own))
    else:
        peers._store.set(_KEY, msgspec.json.encode(own))


def read_posts(job: Job, names: Collection[str]) -> dict[str, Post] | None:
    """The posts of the named sites, or None in an outage. A bucket gives those of all sites."""
    site = job.config.site
    try:
        if site.bucket is None:
            return _from_stores(str(site.lighthouse), names)
        (objects := RunObjects(site.bucket, job.key)).manifest()
        seats = [seat for seat in read_seats(objects) if seat and seat.name != job.name]
    except (DiLoCoError, OSError):
        return None
    posts = {}
    for seat in seats:
        with suppress(msgspec.ValidationError):
            posts[seat.name] = msgspec.convert(seat.notes, Post, strict=False)
    return posts


def _from_stores(lighthouse: str, names: Collection[str]) -> dict[str, Post]:
    page = probe.fetch(*split_address(lighthouse), "/status", _SECONDS).decode(errors="replace")
    stores = {html.unescape(name): html.unescape(store) for name, store in _MEMBER.findall(page)}
    posts: dict[str, Post] = {}

    def read(name: str) -> None:
        with suppress(RuntimeError, ValueError, msgspec.DecodeError):
            # Not `split_address`: torchft writes an IPv6 host without brackets.
            host, _, port = stores[name].rpartition(":")
            limit = timedelta(seconds=_SECONDS)
            store = TCPStore(host.strip("[]"), int(port), timeout=limit, wait_for_workers=False)
            if store.check([_KEY]):
                posts[name] = msgspec.json.decode(store.get(_KEY), type=Post)

    # Use threads, because a TCPStore client can overrun its timeout if the server has frozen.
    threads = [threading.Thread(target=read, args=[n], daemon=True) for n in names if n in stores]
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(posts)
