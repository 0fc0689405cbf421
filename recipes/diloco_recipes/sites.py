"""How islands divide their data: which sites have the same, and what each one's batches hold.

Each site introduces itself with the checksums of its data, and keeps what it hears in `sites.json`.
Unless the corpus is streamed, a batch is a pure function of that, the seed, the step and the
island. So no loader has state to save, and an island can skip ahead.
"""

import logging
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec

from diloco_recipes.corpus import Checksums, shuffled
from diloco_recipes.launch import Job
from diloco_recipes.runs import WEIGHTS, read_json, write_json
from diloco_recipes.schema import Pooled
from diloco_sparse import DiLoCoError, RoundReport, SparseDiLoCo

_Introduction = tuple[Checksums, Annotated[int, msgspec.Meta(ge=0, lt=4096)]]

logger = logging.getLogger(__name__)


class DataShare(NamedTuple):
    """An island's share of its data: every `islands`-th item, from its own index on.

    The shards of islands with other data are `vacant`, and those with this data divide them.
    """

    island: int
    islands: int
    vacant: tuple[int, ...] = ()

    @property
    def sharers(self) -> list[int]:
        return [island for island in range(self.islands) if island not in self.vacant]

    def size(self, count: int) -> int:
        return sum(map(len, self._items(count)))

    def indices(self, count: int, step: int, size: int, seed: int) -> list[int]:
        """A step's items. Vacant shards come last in each pass, as they are found out late."""
        (own, extra), found = self._items(count), []
        for place in range(step * size, (step + 1) * size):
            epoch, at = divmod(place, len(own) + len(extra))
            if at < len(own):
                found.append(own[shuffled(len(own), seed, self.island, epoch)[at]])
            else:
                order = shuffled(len(extra), seed, self.island, epoch, 1)
                row, column = divmod(extra[order[at - len(own)]], len(self.vacant))
                found.append(row * self.islands + self.vacant[column])
        return found

    def _items(self, count: int) -> tuple[range, range]:
        """The island's shard, and its part of the vacant ones, as indices among their items."""
        spare = sum(len(range(island, count, self.islands)) for island in self.vacant)
        extra = range(self.sharers.index(self.island), spare, len(self.sharers))
        return range(self.island, count, self.islands), extra


class _Sites(msgspec.Struct):
    version: int = 1
    checksums: dict[str, Checksums] = msgspec.field(default_factory=dict, name="sites")
    places: dict[str, int] = {}  # Each site's index in its own list, which may be longer than ours.


class SiteData:
    """What an island knows of the other sites' data. Local islands always have the same."""

    def __init__(self, job: Job) -> None:
        self._job, self._file = job, job.folder / "sites.json"
        self._own = job.corpus.checksums() if job.config.between_sites else None
        saved = read_json(self._file, _Sites)
        self._sites, self._announced = saved or _Sites(), ""
        self.settled = self._own is None or saved is not None
        """Whether this island has had a chance to hear from the other sites."""

    @property
    def share(self) -> DataShare:
        """The island's share of its data. Until it knows better, it assumes all have the same."""
        names, known = self._names(), self._sites.checksums
        if self._own is None or not self.settled:
            return DataShare(self._job.index, len(names))
        same = {self._job.name} | {name for name in known if known[name].train == self._own.train}
        vacant = tuple(index for index, name in enumerate(names) if name not in same)
        return DataShare(names.index(self._job.name), len(names), vacant)

    @property
    def other_held_out(self) -> list[str]:
        """The sites whose held-out data differs from this site's."""
        known = self._sites.checksums
        return sorted(n for n in known if self._own and known[n].held_out != self._own.held_out)

    def batches_at(self, step: int) -> list[tuple[DataShare, int]]:
        """The batches of a step, each as a share of the data and the step at which that has it.

        An island has its own. Pooled training has all that the islands take in the same time.
        """
        if not isinstance(self._job.config, Pooled):
            return [(self.share, step)]
        pool, own = self._job.config.pool, self._job.steps_per_round
        spans = (range(step * steps // own, (step + 1) * steps // own) for steps in pool)
        return [(DataShare(n, len(pool)), at) for n, span in enumerate(spans) for at in span]

    def weight(self, steps: int) -> float:
        """The default weight of an update: the corpus's size, divided among those that have it."""
        job, config, sharers = self._job, self._job.config, len(self.share.sharers)
        size = (job.corpus.count or 1) * (1 if config.rl.reward else config.data.seq_len)
        # A slow island counts for less only if others make up for it with the same data.
        if config.balance_steps and sharers > 1:
            return size / sharers * max(steps, 1) / (job.period - config.delay)
        return size / sharers

    def introduce(self, diloco: SparseDiLoCo) -> None:
        """Tell the other sites what data this one has, and require weights in proportion."""
        if self._own is None:
            return
        diloco.introduce(msgspec.json.encode((self._own, self._job.index)).decode())
        cure = "unless all sites read this stream, turn data.streaming off or give all weight=equal"
        stream = f"the stream {self._own.train}, which is unknown ({cure})"
        if self._job.config.weight is None:
            whose = stream if self._job.corpus.count is None else "the data"
            diloco.require_same({WEIGHTS: f"by the size of {whose}"})

    def hear(self, report: RoundReport) -> None:
        """Take in the introductions of a round's members."""
        if self._own is None or not report.contributors:
            return
        sites, before = self._sites, msgspec.json.encode(self._sites)
        for name in report.introductions.keys() - {self._job.name}:
            with suppress(msgspec.DecodeError):
                heard = msgspec.json.decode(report.introductions[name], type=_Introduction)
                sites.checksums[name], sites.places[name] = heard
        is_news, self.settled = not self.settled or msgspec.json.encode(sites) != before, True
        if is_news and self._job.rank == 0:
            write_json(self._file, sites)
        if (share := self._describe_share()) != self._announced:
            self._announced = share
            logger.info("this site trains on %s", share)
        if silent := {*report.contributors} - {*sites.checksums, self._job.name}:
            why = f"{min(silent)!r} does not say what data it has, so the data cannot be divided"
            raise DiLoCoError(f"{why}; start every site with `run`, from the same release")

    def _names(self) -> list[str]:
        """The islands of this site's list and those added since, in one order everywhere."""
        listed = {name: place for place, name in enumerate(self._job.config.island_names)}
        places = self._sites.places | listed
        # A site that was added may know of others before it, which have not come yet.
        places |= {f"/{n}": n for n in {*range(max(places.values()))} - {*places.values()}}
        return sorted(places, key=lambda name: (places[name], name))

    def _describe_share(self) -> str:
        share, names, count = self.share, self._names(), self._job.corpus.count
        items = "prompts" if self._job.config.rl.reward else "sequences"
        sharers = ", ".join(names[index] for index in share.sharers if index != share.island)
        if count is None:
            return f"its part of a stream that it shares with {sharers or 'no other site'}"
        if not sharers:
            return f"all {count:,} of its {items}: no site that it has met has the same"
        return f"{share.size(count):,} of its {count:,} {items}; the rest go to {sharers}"
