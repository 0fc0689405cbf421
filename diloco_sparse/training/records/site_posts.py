"""How a site tells the others what data it has: in its bucket, or in its Manager's TCPStore."""

import html
import re
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from torch._C._distributed_c10d import TCPStore

from diloco_sparse import Bucket, DiLoCoError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.training.config.address import split_address
from diloco_sparse.training.inputs.corpus import Checksums
from diloco_sparse.training.runtime import probe
from diloco_sparse.training.runtime.job import Job

_CHECKSUMS, _PLACE = "diloco_sparse/data/1", "diloco_sparse/place/1"
_SECONDS, _MAX_PLACE = 10.0, 4096
_MEMBER = re.compile(r"<b>([^<]*):[^<:]*</b>.*?TCPStore: (\S+)", re.DOTALL)
"""Matches the name and the store of each member on the lighthouse's status page."""


class Post(NamedTuple):
    checksums: Checksums
    place: int
    """The site's index in its own list of islands."""


def post(peers: Any, own: Post) -> None:
    """Leave this site's post with its Bucket or Manager, before it joins a round."""
    if isinstance(peers, Bucket):
        peers.note(**own.checksums._asdict(), place=own.place)
    else:
        peers._store.set(_PLACE, str(own.place))
        peers._store.set(_CHECKSUMS, msgspec.json.encode(own.checksums))


def read_posts(job: Job, names: Collection[str]) -> dict[str, Post]:
    """The posts of the named sites that can be read now. A bucket gives those of all sites."""
    site = job.config.site
    if site.bucket is None:
        return _from_stores(str(site.lighthouse), names)
    posts = {}
    with suppress(DiLoCoError):
        (objects := RunObjects(site.bucket, job.key)).manifest()
        for seat in read_seats(objects):
            match seat and seat.name != job.name and seat.notes:
                case {"train": str(train), "held_out": str(held_out), "place": float(place)} if (
                    0 <= place < _MAX_PLACE
                ):
                    assert seat is not None
                    posts[seat.name] = Post(Checksums(train, held_out), int(place))
    return posts


def _from_stores(lighthouse: str, names: Collection[str]) -> dict[str, Post]:
    try:
        page = probe.fetch(*split_address(lighthouse), "/status", _SECONDS).decode(errors="replace")
    except OSError:
        return {}
    stores = {html.unescape(name): html.unescape(store) for name, store in _MEMBER.findall(page)}
    posts: dict[str, Post] = {}

    def read(name: str) -> None:
        with suppress(RuntimeError, ValueError, msgspec.DecodeError):
            # Not `split_address`: torchft writes an IPv6 host without brackets.
            host, _, port = stores[name].rpartition(":")
            limit = timedelta(seconds=_SECONDS)
            store = TCPStore(host.strip("[]"), int(port), timeout=limit, wait_for_workers=False)
            if store.check([_CHECKSUMS]):
                checksums = msgspec.json.decode(store.get(_CHECKSUMS), type=Checksums)
                # Release 1 posts no place, and is in every site's list.
                place = int(store.get(_PLACE)) if store.check([_PLACE]) else 0
                posts[name] = Post(checksums, min(place, _MAX_PLACE))

    # Use threads, because a TCPStore client can overrun its timeout if the server has frozen.
    threads = [threading.Thread(target=read, args=[n], daemon=True) for n in names if n in stores]
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(posts)
