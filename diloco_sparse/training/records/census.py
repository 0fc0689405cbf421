"""Which other sites have the same data as this one, and so share it out with it.

Each site posts the checksums of its data in its own TCPStore before it joins a round. After a
round it reads those of the sites that it has met there. What it has learnt is kept in `sites.json`
in the island's folder, so that a resumed run deals its batches as an unbroken one does.
"""

import html
import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
from torch._C._distributed_c10d import TCPStore

from diloco_sparse import MismatchError
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.commands import probe
from diloco_sparse.training.config.address import split_address
from diloco_sparse.training.inputs.corpus import Checksums, Seat
from diloco_sparse.training.records.run_dir import write_whole
from diloco_sparse.training.runtime.job import Job

VERSION = 1
_KEY = f"diloco_sparse/data/{VERSION}"
_TRIES = 3
_SECONDS = 10.0
_MEMBER = re.compile(r"<b>([^<]*):[^<:]*</b>.*?TCPStore: (\S+)", re.DOTALL)
"""A member of the last quorum on the lighthouse's status page: its name, and its store."""

logger = logging.getLogger(__name__)

Sites = dict[str, Checksums]


class _Saved(msgspec.Struct):
    version: int
    sites: Sites = {}


class Census:
    """What one rank knows of the other sites' data. Local islands always have the same."""

    def __init__(self, job: Job, team: RankGroup) -> None:
        self._job, self._team = job, team
        self._between_sites = job.config.site.lighthouse is not None
        self._own = job.corpus.checksums() if self._between_sites else None
        self._sites = read_sites(job.folder)
        """None until the first round."""
        self._answered, self._tries = {job.name}, Counter[str]()
        self._announced: object = None

    @property
    def settled(self) -> bool:
        """Whether this island has had a chance to hear from the others."""
        return not self._between_sites or self._sites is not None

    @property
    def seat(self) -> Seat:
        return seat_among(self._job, self._own, self._sites)

    @property
    def other_held_out(self) -> list[str]:
        """The sites whose held-out figure is measured on other data than this one's."""
        return differing_held_out(self._own, self._sites)

    def post(self, manager: Any) -> None:
        if self._between_sites and self._job.rank == 0:
            manager._store.set(_KEY, msgspec.json.encode(self._own))

    def meet(self, names: Collection[str]) -> None:
        """Asks those of a round's islands that have not answered yet. Every rank calls this."""
        if not self._between_sites or not names:
            return
        new = [name for name in names if name not in self._answered and self._tries[name] < _TRIES]
        self._tries.update(new)
        if not new and self._announced is not None:
            return
        lighthouse = str(self._job.config.site.lighthouse)
        answers = _ask(lighthouse, new) if new and self._job.rank == 0 else {}
        answers = self._team.all_gather(answers, Sites)[0]
        self._answered.update(answers)
        self._sites = (self._sites or {}) | answers
        for name in new:
            if name not in answers and self._tries[name] == _TRIES:
                logger.warning("%r does not say what data it has; the two may overlap", name)
        if (news := (self.seat, self.other_held_out)) != self._announced:
            self._announced = news
            logger.info("this site trains on %s", describe_share(self._job, self.seat))
            if self.other_held_out:
                logger.warning("%s", held_out_warning(self.other_held_out))
        if self._job.rank == 0:
            saved = msgspec.json.encode(_Saved(VERSION, self._sites))
            write_whole(self._job.folder / "sites.json", saved.decode())


def read_sites(folder: Path) -> Sites | None:
    """None if the file is missing or damaged. The next round makes it again."""
    try:
        saved = msgspec.json.decode((folder / "sites.json").read_bytes(), type=_Saved)
    except (OSError, msgspec.DecodeError):
        return None
    if saved.version != VERSION:
        raise MismatchError(
            f"{folder / 'sites.json'} has format {saved.version}; this release reads {VERSION}"
        )
    return saved.sites


def seat_among(job: Job, own: Checksums | None, sites: Sites | None) -> Seat:
    """Until a site has met the others, it keeps to its shard as if all had its data."""
    names = job.config.island_names
    if own is None or sites is None:
        return Seat(job.index, len(names))
    same = {job.name} | {name for name, theirs in sites.items() if theirs.train == own.train}
    vacant = tuple(index for index, name in enumerate(names) if name not in same)
    return Seat(job.index, len(names), vacant)


def differing_held_out(own: Checksums | None, sites: Sites | None) -> list[str]:
    if own is None or sites is None:
        return []
    return sorted(name for name, theirs in sites.items() if theirs.held_out != own.held_out)


def describe_share(job: Job, seat: Seat) -> str:
    count, names = len(job.corpus.train), job.config.island_names
    items = "prompts" if job.config.rl.reward else "sequences"
    sharers = [names[index] for index in seat.sharers if index != job.index]
    if not sharers:
        return f"all {count:,} of its {items}: no site that it has met has the same"
    return f"{seat.size(count):,} of its {count:,} {items}; the rest go to {', '.join(sharers)}"


def held_out_warning(others: list[str]) -> str:
    return (
        f"the held-out data differs at {', '.join(others)}, so each site's figure is its own; "
        "for one figure, give every site the same data.held_out"
    )


def _ask(lighthouse: str, names: Collection[str]) -> Sites:
    """The checksums of those that answer in time."""
    try:
        page = probe.fetch(*split_address(lighthouse), "/status", _SECONDS).decode(errors="replace")
    except OSError:
        return {}
    stores = {html.unescape(name): html.unescape(store) for name, store in _MEMBER.findall(page)}
    answers: Sites = {}

    def read(name: str) -> None:
        with suppress(RuntimeError, ValueError, msgspec.DecodeError):
            host, _, port = stores[name].rpartition(":")
            limit = timedelta(seconds=_SECONDS)
            store = TCPStore(host.strip("[]"), int(port), timeout=limit, wait_for_workers=False)
            if store.check([_KEY]):
                answers[name] = msgspec.json.decode(store.get(_KEY), type=Checksums)

    # On threads, as a store's client can outwait its timeout if the other side has frozen.
    threads = [threading.Thread(target=read, args=[n], daemon=True) for n in names if n in stores]
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(answers)
