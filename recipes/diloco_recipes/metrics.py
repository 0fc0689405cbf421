"""Reads and writes metrics.jsonl, which has a line for each event and outlives restarts."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from diloco_recipes.errors import writing
from diloco_recipes.runs import require_version
from diloco_sparse import RoundReport
from diloco_sparse.patches import Manifest

VERSION = 1


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    round: int
    """The round as `SparseDiLoCo.round` counts: each fragment's sync is one."""
    step: int
    held_out_loss: float | None = None
    held_out_reward: float | None = None


class Training(msgspec.Struct, frozen=True):
    round: int
    metrics: dict[str, float] = msgspec.field(name="figures")
    """Means over the steps that led up to the round."""


class Published(msgspec.Struct, frozen=True):
    round: int
    patch_bytes: int
    """What a follower downloads to get from the previous round to this one."""
    patch_dense_bytes: int
    """What the follower would download without patches."""
    snapshot_bytes: int
    """The size of the snapshot, which only a follower that starts at this round downloads."""

    @classmethod
    def of(cls, manifest: Manifest, dense: int) -> "Published":
        """The cost of a publication.

        Round 0 counts only as a snapshot. A later round without a patch costs its snapshot.
        """
        sizes = [item.size for item in manifest.items]
        if manifest.step == 0:
            return cls(0, 0, 0, sum(sizes))
        return cls(manifest.step, min(sizes), dense, sum(sizes) - min(sizes))


Entry = RoundReport | Evaluation | Training | Published
_KINDS: dict[str, type[Entry]] = {
    "round": RoundReport,
    "evaluation": Evaluation,
    "training": Training,
    "publication": Published,
}


@dataclass(frozen=True)
class Records:
    """The entries of one island's metrics.jsonl, by kind."""

    reports: list[RoundReport]
    evaluations: list[Evaluation]
    trainings: list[Training]
    publications: list[Published]


def append_record(folder: Path, entry: Entry) -> None:
    kind = next(name for name, form in _KINDS.items() if isinstance(entry, form))
    line = json.dumps({"version": VERSION, "kind": kind, **msgspec.to_builtins(entry)}) + "\n"
    path = folder / "metrics.jsonl"
    with writing(path), path.open("a+b") as file:
        # A crash may have cut the last line short.
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            line = "\n" + line
        file.write(line.encode())


def read_records(folder: Path) -> Records:
    """Read all complete lines, in order. A round that was rerun after a crash appears twice."""
    entries: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    path = folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        require_version(path, row["version"], VERSION)
        entries[row["kind"]].append(msgspec.convert(row, _KINDS[row["kind"]]))
    return Records(*entries.values())


def patch_totals(publications: Collection[Published]) -> dict[str, int]:
    names = "patch_bytes", "patch_dense_bytes", "snapshot_bytes"
    return {name: sum(getattr(entry, name) for entry in publications) for name in names}
