"""`Bucket`: where a run's islands meet, and how long they wait for one another."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

import torch.distributed as dist

from diloco_sparse.bucket.formats import Seat, settings_path
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.compress.settings import require_number
from diloco_sparse.keys import KeySource, load_key

_MAX_NOTES, _MAX_NOTE = 32, 256


@dataclass(frozen=True, eq=False)
class Bucket:
    """An object store or a shared folder through which islands run their rounds.

    Give it to `SparseDiLoCo` in place of a Manager. An island then needs no open port.

    Args:
        url: `s3://`, `az://` or `gs://` with a bucket and a path, or a folder. It holds one run.
        min_islands: How many islands a round needs. It is required, unless `read_only`.
        grace: Seconds for which a round that has enough islands waits for the other live ones.
        lease: Seconds without a heartbeat after which an island counts as gone.
        snapshot_every: The most rounds between two copies of the shared state in the bucket.
            Updates from before the last two copies are deleted.
        island_group: This island's ranks, if the model does not show them, as it does under FSDP2
            or when it is passed inside its DDP wrapper.
        read_only: Whether this island only follows the run by `catch_up`, and writes nothing.
        store_options: Keywords for obstore's `from_url`.
    """

    url: str | os.PathLike[str] = field(repr=False)
    _: KW_ONLY
    min_islands: int | None = None
    grace: float = 60.0
    lease: float = 30.0
    snapshot_every: int = 500
    island_group: dist.ProcessGroup | None = None
    read_only: bool = False
    store_options: Mapping[str, Any] | None = field(default=None, repr=False)
    _notes: dict[str, float | str] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.url, str | os.PathLike):
            raise ValueError(f"url must be a store's URL or a folder, not {type(self.url)}")
        if self.min_islands is None and not self.read_only:
            raise ValueError(
                "Bucket needs min_islands, how many islands a round waits for, or the first to "
                "start would train alone. Pass the number of sites, or a majority of them"
            )
        for name in ["snapshot_every"] if self.read_only else ["min_islands", "snapshot_every"]:
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        require_number("grace", self.grace, 0)
        require_number("lease", self.lease, 0.1)

    def note(self, **values: float | str) -> None:
        """Add values to this island's heartbeats, for `diloco-sparse status`, such as `loss`."""
        notes = {k: v if isinstance(v, str) else float(v) for k, v in values.items()}
        too_long = any(len(f"{name}{value}") > _MAX_NOTE for name, value in notes.items())
        if too_long or len(self._notes | notes) > _MAX_NOTES:
            raise ValueError(f"an island has up to {_MAX_NOTES} notes of {_MAX_NOTE} characters")
        self._notes.update(notes)

    def check(self, key: KeySource = None) -> None:
        """Raise now if the store cannot carry rounds, or if its run has another key."""
        objects = RunObjects(self.url, load_key(key), self.store_options)
        objects.require_create_only_puts()
        objects.manifest()

    def sites(self, key: KeySource = None) -> list[Seat]:
        """The last heartbeat of each island that has been in the run."""
        objects = RunObjects(self.url, load_key(key), self.store_options)
        return list(filter(None, read_seats(objects))) if objects.manifest() else []

    def settings(self, key: KeySource = None) -> dict[str, str]:
        """What the run's islands have agreed on, by label. It is empty if there is no run."""
        objects = RunObjects(self.url, load_key(key), self.store_options)
        if (manifest := objects.manifest()) and manifest.settings:
            return objects.read(settings_path(manifest.settings[0]), dict[str, str]) or {}
        return {}
