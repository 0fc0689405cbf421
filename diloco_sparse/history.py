"""A run as its bucket holds it: which rounds are still there, forks from those, and trimming."""

import math
import re
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from torch.optim import SGD

from diloco_sparse import SparseDiLoCo
from diloco_sparse.errors import InputError
from diloco_sparse.keys import NO_KEY, KeySource, load_key, require_key
from diloco_sparse.optimizer.island import Island
from diloco_sparse.transport import bucket_log, snapshots
from diloco_sparse.transport.bucket_log import MANIFEST, Log, Manifest, Seat, StoredRecord, place_of
from diloco_sparse.transport.quorum import RUN_ID_SIZE
from diloco_sparse.wire.primitives import digest, pack

__all__ = ["History", "Seat", "StoredRecord"]

_FORKING = "snapshots/forking"
"""Until a fork has its manifest, this keeps islands from beginning a run at its path."""


class History:
    """Reads a run. A `reader` is an island of one rank on its `Bucket`, with `read_only`."""

    def __init__(self, url: str, key: KeySource = None) -> None:
        self.url, self.key = url, load_key(key)
        is_there = "://" in url or Path(url).expanduser().is_dir()  # A missing folder is not made.
        if not is_there or not (manifest := (log := Log(url, self.key)).manifest()):
            raise InputError(f"{log.store.name if is_there else url} holds no run")
        self.log, self.manifest, (self.id, self.first) = log, manifest, log.start(manifest)
        self.seats, self.settings = log.seats(), log.settings(manifest, 0)
        self.is_paired = len(manifest.settings) > 1 or manifest.version == 1
        """Whether only an island with the sites' ranks and settings can read the run."""
        self.newest, _ = log.horizon(max([0, *(seat.round for seat in self.seats.values())]))
        while (last := log.record(self.newest))[1] is not None:
            self.newest += 1
        self.sitting, self.offers = last[0], log.offers(self.newest, last[0], self.seats)
        self.has_finished = bool(self.sitting) and not self.offers
        self.fragments, self.planned = self._noted("fragments") or 1, self._noted("rounds")

    def shown(self, syncs: int) -> int:
        """A run may end with a further round, for the steps that its last one left unsent."""
        return min(syncs // self.fragments, self.planned or syncs)

    def records(self, count: int) -> list[StoredRecord]:
        """The records of the last `count` rounds, in order, without missing or damaged ones."""
        return list(filter(None, map(self.log.peek, range(self.first, self.newest)[-count:])))

    def open_since(self) -> datetime:
        """When the first offer for the next round came."""
        prefix = bucket_log.offer_path(self.newest, self.sitting, 0)[:-1]
        offers = self.log.store.listing("offers", after=prefix)
        return min((entry["last_modified"] for entry in offers), default=datetime.now(UTC))

    def contents(self) -> str:
        """The bucket's size, and the rounds that it can give by itself."""
        size = decimal(sum(entry["size"] for entry in self.log.store.listing("")))
        if not (whole := self.log.snapshots()):
            return f"{size}, with no copy of the weights"
        first, last = self.shown(whole[-1].round + self.fragments - 1), self.shown(self.newest)
        return f"{size}, with " + (f"rounds {first} to {last}" if first < last else f"round {last}")

    def files(self) -> dict[str, bytes]:
        """What the model's folder has beside the weights, as far as a site has stored that."""
        return self.log.read(snapshots.FILES, dict[str, bytes], 2**28) or {}

    def find(self, round: int | None, *, from_start: bool = False) -> int:
        """The `Bucket.until` for a round, or for the newest. A round that is gone is refused.

        A reader with the weights that the run began with can go `from_start`, with no snapshot.
        """
        name, whole = self.log.store.name, self.log.snapshots()
        is_last = round is None or round == self.shown(self.newest) == self.planned
        syncs = self.newest if is_last else (round or 0) * self.fragments
        updates = self.log.store.listing("updates") if from_start else []
        has_all = min((place_of(entry["path"])[0] for entry in updates), default=-1) == 0
        oldest = 1 if has_all else whole[-1].round if whole else math.inf
        if not oldest <= syncs <= self.newest:
            cure = ". Give `export` or `fork` the model that the run began with, by model=NAME"
            cure *= not (whole or from_start)
            raise InputError(f"that round is not there: {name} has {self.contents()}{cure}")
        return syncs

    def fork(
        self, reader: SparseDiLoCo, url: str, key: KeySource, labels: Any = None, sgd: Any = None
    ) -> None:
        """Begin a run at `url` from the reader's round. `labels` and `sgd` change its settings."""
        new = Log(url, require_key(key, re.sub("://.*", "://...", url)))
        labels = dict(labels or self.settings)
        if sgd and any(type(each.optimizer) is not SGD for each in reader._shared.outers):
            raise InputError("the run's outer optimizer is not SGD, and cannot be changed")
        paths = {entry["path"] for entry in new.store.listing("")} - {"probe"}
        if MANIFEST in paths or (paths and _FORKING not in paths):
            raise InputError(f"{new.store.name} is not empty, and a fork needs a path of its own")
        new.store.create(_FORKING, b"")
        island, new.seal_id = self._follow(reader), secrets.token_bytes(RUN_ID_SIZE)
        for label, outer in island.labelled_outers() if sgd else ():
            outer.follow(outer.settings()[0] | sgd)
            labels |= {f"{label} {name}": text for name, text in outer.describe().items()}
        name, notes = digest(pack(sorted(labels.items()))), {"fragments": float(self.fragments)}
        new.upload(f"settings/{name.hex()}", pack(labels))
        new.upload(snapshots.FILES, pack(self.files()))
        snapshots.upload(new, island, 0)
        manifest = Manifest(bucket_log.VERSION, new.seal_id, island.shared.round, (name,), notes)
        if not new.create(MANIFEST, manifest) and new.manifest() != manifest:
            raise InputError(f"another run has begun at {new.store.name} meanwhile")
        new.store.delete(_FORKING)

    def require_finished(self) -> None:
        if not self.has_finished or any(seat.is_beating for seat in self.seats.values()):
            raise InputError(f"the run at {self.log.store.name} has not finished")

    def trim(self, reader: SparseDiLoCo) -> None:
        """Delete all weights of a finished run from before the reader's round."""
        island, last = self._follow(reader), self.log.peek(reader.round - 1)
        History(self.url, self.key or NO_KEY).require_finished()  # It may have gone on since.
        snapshots.upload(self.log, island, last.total_bytes if last else 0)

    def _follow(self, reader: SparseDiLoCo) -> Island:
        reader.catch_up()
        if self.is_paired or reader.ranks > 1 or reader.run_id != self.id.hex():
            raise InputError(f"this is no reader of one rank for the run at {self.log.store.name}")
        return reader._island

    def _noted(self, note: str) -> int:
        notes: Any = self.manifest.fork or {}, *(seat.notes for seat in self.seats.values())
        values = (each.get(note) for each in notes)
        return int(max((v for v in values if isinstance(v, float) and 0 < v < 2**48), default=0))
