"""Finds out which sites have the same data, so that they can divide it among them.

Each site posts the checksums of its data in its own TCPStore before it joins a round. After a
round it reads those of the other contributors. It keeps them in `sites.json` in the island's
folder, so that a resumed run draws the same batches as an unbroken one.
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

from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.commands import probe
from diloco_sparse.training.config.address import split_address
from diloco_sparse.training.inputs.corpus import Checksums, DataShare
from diloco_sparse.training.records.run_dir import read_versioned, write_whole
from diloco_sparse.training.runtime.job import Job

VERSION = 1
_KEY = f"diloco_sparse/data/{VERSION}"
_TRIES = 3
_SECONDS = 10.0
_MEMBER = re.compile(r"<b>([^<]*):[^<:]*</b>.*?TCPStore: (\S+)", re.DOTALL)
"""Matches the name and the store of each member on the lighthouse's status page."""

logger = logging.getLogger(__name__)

Sites = dict[str, Checksums]


class _Saved(msgspec.Struct):
    version: int
    sites: Sites = {}


class SiteData:
    """What one rank knows of the other sites' data. Local islands always have the same."""

    def __init__(self, job: Job, ranks: RankGroup) -> None:
        self._job, self._ranks = job, ranks
        self._between_sites = job.config.site.lighthouse is not None
        self._own = job.corpus.checksums() if self._between_sites else None
        self._sites = read_sites(job.folder)
        """The other sites' checksums, or None until the first round."""
        self._answered, self._tries = {job.name}, Counter[str]()
        self._announced: object = None

    @property
    def settled(self) -> bool:
        """Whether this island has had a chance to ask the other sites for their checksums."""
        return not self._between_sites or self._sites is not None

    @property
    def share(self) -> DataShare:
        return share_among(self._job, self._own, self._sites)

    @property
    def other_held_out(self) -> list[str]:
        """The sites whose held-out data differs from this site's."""
        return differing_held_out(self._own, self._sites)

    def post(self, manager: Any) -> None:
        """Put this site's checksums in its Manager's store, for the other sites to read."""
        if self._between_sites and self._job.rank == 0:
            manager._store.set(_KEY, msgspec.json.encode(self._own))

    def ask_peers(self, names: Collection[str]) -> None:
        """Fetch the checksums that are missing for these islands. Every rank calls this."""
        if not self._between_sites or not names:
            return
        new = [name for name in names if name not in self._answered and self._tries[name] < _TRIES]
        self._tries.update(new)
        if not new and self._announced is not None:
            return
        lighthouse = str(self._job.config.site.lighthouse)
        answers = _fetch_checksums(lighthouse, new) if new and self._job.rank == 0 else {}
        answers = self._ranks.all_gather(answers, Sites)[0]
        self._answered.update(answers)
        self._sites = (self._sites or {}) | answers
        for name in new:
            if name not in answers and self._tries[name] == _TRIES:
                logger.warning("%r does not say what data it has; the two may overlap", name)
        if (summary := (self.share, self.other_held_out)) != self._announced:
            self._announced = summary
            logger.info("this site trains on %s", describe_share(self._job, self.share))
            if self.other_held_out:
                logger.warning("%s", held_out_warning(self.other_held_out))
        if self._job.rank == 0:
            saved = msgspec.json.encode(_Saved(VERSION, self._sites))
            write_whole(self._job.folder / "sites.json", saved.decode())


def read_sites(folder: Path) -> Sites | None:
    """Read sites.json, or None if it is missing or damaged. The next round writes it again."""
    saved = read_versioned(folder / "sites.json", _Saved, VERSION)
    return None if saved is None else saved.sites


def share_among(job: Job, own: Checksums | None, sites: Sites | None) -> DataShare:
    """The island's share of its data. Until it knows better, it assumes that all have the same."""
    names = job.config.island_names
    if own is None or sites is None:
        return DataShare(job.index, len(names))
    same = {job.name} | {name for name, theirs in sites.items() if theirs.train == own.train}
    vacant = tuple(index for index, name in enumerate(names) if name not in same)
    return DataShare(job.index, len(names), vacant)


def differing_held_out(own: Checksums | None, sites: Sites | None) -> list[str]:
    if own is None or sites is None:
        return []
    return sorted(name for name, theirs in sites.items() if theirs.held_out != own.held_out)


def describe_share(job: Job, share: DataShare) -> str:
    count, names = len(job.corpus.train), job.config.island_names
    items = "prompts" if job.config.rl.reward else "sequences"
    sharers = [names[index] for index in share.sharers if index != job.index]
    if not sharers:
        return f"all {count:,} of its {items}: no site that it has met has the same"
    return f"{share.size(count):,} of its {count:,} {items}; the rest go to {', '.join(sharers)}"


def held_out_warning(others: list[str]) -> str:
    return (
        f"the held-out data differs at {', '.join(others)}, so each site's result is its own; "
        "for one result, give every site the same data.held_out"
    )


def _fetch_checksums(lighthouse: str, names: Collection[str]) -> Sites:
    """Read the checksums from the stores of the named sites, skipping any that do not answer."""
    try:
        page = probe.fetch(*split_address(lighthouse), "/status", _SECONDS).decode(errors="replace")
    except OSError:
        return {}
    stores = {html.unescape(name): html.unescape(store) for name, store in _MEMBER.findall(page)}
    answers: Sites = {}

    def read(name: str) -> None:
        with suppress(RuntimeError, ValueError, msgspec.DecodeError):
            # Not `split_address`: torchft writes an IPv6 host without brackets.
            host, _, port = stores[name].rpartition(":")
            limit = timedelta(seconds=_SECONDS)
            store = TCPStore(host.strip("[]"), int(port), timeout=limit, wait_for_workers=False)
            if store.check([_KEY]):
                answers[name] = msgspec.json.decode(store.get(_KEY), type=Checksums)

    # Use threads, because a TCPStore client can overrun its timeout if the server has frozen.
    threads = [threading.Thread(target=read, args=[n], daemon=True) for n in names if n in stores]
    deadline = time.monotonic() + _SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(answers)
