"""Finds out which sites have the same data, so that they can divide it among them.

Each site posts the checksums of its data before it joins a round: in its bucket, or in each
quorum's TCPStore. After a round it reads those of the other contributors. It keeps them in
`sites.json` in its folder, so that a resumed run draws the same batches as an unbroken one.
"""

import logging
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec

from diloco_recipes.corpus import Checksums, DataShare
from diloco_recipes.job import Job
from diloco_recipes.runs import read_versioned, write_whole
from diloco_sparse import Bucket, DiLoCoError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.ranks import RankGroup

VERSION = 1
_KEY = "diloco_sparse/data/2"
_TRIES = 3

logger = logging.getLogger(__name__)


class Post(msgspec.Struct):
    """The checksums of a site's data."""

    train: str
    held_out: str
    place: Annotated[int, msgspec.Meta(ge=0, lt=4096)]
    """The site's index in its own list of islands."""


class Sites(msgspec.Struct):
    """What a site has learnt of the others."""

    version: int
    checksums: dict[str, Checksums] = msgspec.field(default_factory=dict, name="sites")
    places: dict[str, int] = {}
    """Each site's index in its own list of islands, which may be longer than this site's."""


class SiteData:
    """What one rank knows of the other sites' data. Local islands always have the same."""

    def __init__(self, job: Job, ranks: RankGroup) -> None:
        self._job, self._ranks = job, ranks
        self._own = job.corpus.checksums() if job.config.between_sites else None
        self._sites = read_sites(job.folder)
        """None until the first round."""
        self._answered, self._tries = {job.name}, Counter[str]()
        self._heard: dict[str, Post] = {}
        self._announced: object = None

    @property
    def settled(self) -> bool:
        """Whether this island has had a chance to ask the other sites for their checksums."""
        return self._own is None or self._sites is not None

    @property
    def share(self) -> DataShare:
        return share_among(self._job, self._own, self._sites)

    @property
    def other_held_out(self) -> list[str]:
        """The sites whose held-out data differs from this site's."""
        return differing_held_out(self._own, self._sites)

    def post(self, peers: Any) -> None:
        """Leave this site's post with its Bucket or Manager, before it joins a round."""
        if self._own is None or self._job.rank > 0:
            return
        own = Post(*self._own, self._job.index)
        if isinstance(peers, Bucket):
            peers.note(**msgspec.structs.asdict(own))
        else:
            peers._pg._create_pg = partial(self._swap_posts, own, peers._pg._create_pg)

    def _swap_posts(self, own: Post, connect: Any, store: Any, rank: int, size: int) -> Any:
        """Connect to a new quorum. Its members post first, so by then all their posts are there."""
        store.set(f"{_KEY}/{rank}", msgspec.json.encode({self._job.name: own}))
        group = connect(store, rank, size)
        for key in (f"{_KEY}/{member}" for member in range(size)):
            with suppress(msgspec.DecodeError):
                text = store.get(key) if store.check([key]) else b"{}"
                self._heard |= msgspec.json.decode(text, type=dict[str, Post])
        return group

    def _read_posts(self, names: Collection[str]) -> dict[str, Post] | None:
        """The posts of these sites. A bucket gives those of all sites, or in an outage None."""
        if (url := self._job.config.site.bucket) is None:
            return {name: self._heard[name] for name in names if name in self._heard}
        try:
            (objects := RunObjects(url, self._job.key)).manifest()
            seats = read_seats(objects)
        except DiLoCoError:
            return None
        for seat in (seat for seat in seats if seat and seat.name != self._job.name):
            with suppress(msgspec.ValidationError):
                self._heard[seat.name] = msgspec.convert(seat.notes, Post, strict=False)
        return self._heard

    def ask_peers(self, names: Collection[str]) -> None:
        """Fetch the checksums that are missing for these islands. Every rank calls this."""
        if self._own is None or not names:
            return
        new = [name for name in names if name not in self._answered]
        if not new and self._announced is not None:
            return
        answers = self._read_posts(new) if new and self._job.rank == 0 else {}
        if (answers := self._ranks.all_gather(answers, dict[str, Post] | None)[0]) is None:
            return
        self._answered.update(answers)
        self._sites = sites = self._sites or Sites(VERSION)
        for name, answer in answers.items():
            sites.checksums[name] = Checksums(answer.train, answer.held_out)
            sites.places[name] = answer.place
        if self.share != self._announced:
            self._announced = self.share
            logger.info("this site trains on %s", self._describe_share())
        if self._job.rank == 0:
            write_whole(self._job.folder / "sites.json", msgspec.json.encode(sites).decode())
        self._tries.update(name for name in new if name not in answers)
        if silent := [name for name in new if self._tries[name] >= _TRIES]:
            raise DiLoCoError(
                f"{silent[0]!r} does not say what data it has, so the data cannot be divided; "
                "start every site with `run`, from the same release"
            )

    def _describe_share(self) -> str:
        job, share, names = self._job, self.share, _all_names(self._job, self._sites)
        count, items = job.corpus.count, "prompts" if job.config.rl.reward else "sequences"
        sharers = ", ".join(names[index] for index in share.sharers if index != share.island)
        if count is None:
            return f"its part of a stream that it shares with {sharers or 'no other site'}"
        if not sharers:
            return f"all {count:,} of its {items}: no site that it has met has the same"
        return f"{share.size(count):,} of its {count:,} {items}; the rest go to {sharers}"


def read_sites(folder: Path) -> Sites | None:
    """Read sites.json, or None if it is missing or damaged. The next round writes it again."""
    return read_versioned(folder / "sites.json", Sites, VERSION)


def _all_names(job: Job, sites: Sites | None) -> list[str]:
    """The islands of this site's list, and those that were added since, in one order everywhere."""
    listed = {name: place for place, name in enumerate(job.config.island_names)}
    places = (sites.places if sites else {}) | listed
    # A site that was added may know of others before it, which have not come yet.
    unknown = {f"/{place}": place for place in {*range(max(places.values()))} - {*places.values()}}
    places |= unknown
    return sorted(places, key=lambda name: (places[name], name))


def share_among(job: Job, own: Checksums | None, sites: Sites | None) -> DataShare:
    """The island's share of its data. Until it knows better, it assumes that all have the same."""
    names = _all_names(job, sites)
    if own is None or sites is None:
        return DataShare(job.index, len(names))
    same = {job.name} | {n for n, theirs in sites.checksums.items() if theirs.train == own.train}
    vacant = tuple(index for index, name in enumerate(names) if name not in same)
    return DataShare(names.index(job.name), len(names), vacant)


def differing_held_out(own: Checksums | None, sites: Sites | None) -> list[str]:
    if own is None or sites is None:
        return []
    return sorted(n for n, theirs in sites.checksums.items() if theirs.held_out != own.held_out)
