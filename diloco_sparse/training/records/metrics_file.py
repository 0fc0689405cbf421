"""metrics.jsonl: a line for each attempt at a round and each measurement, across restarts."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from diloco_sparse import MismatchError, RoundReport
from diloco_sparse.patches.sync.publications import Manifest
from diloco_sparse.training.config.errors import writing

VERSION = 1


class Evaluation(msgspec.Struct, frozen=True, omit_defaults=True):
    round: int
    """As `SparseDiLoCo.round` counts them: once for each fragment."""
    step: int
    held_out_loss: float | None = None
    held_out_reward: float | None = None


class Training(msgspec.Struct, frozen=True):
    round: int
    figures: dict[str, float]
    """Means over the steps that led up to the round."""


class Published(msgspec.Struct, frozen=True):
    round: int
    patch_bytes: int
    """What a follower downloads to get here from the round before."""
    patch_dense_bytes: int
    """What it would download without patches."""
    snapshot_bytes: int
    """What only a follower that starts here downloads."""

    @classmethod
    def of(cls, manifest: Manifest, dense: int) -> "Published":
        """The start counts on neither side. A later round with no patch costs its snapshot."""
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
class History:
    reports: list[RoundReport]
    evaluations: list[Evaluation]
    trainings: list[Training]
    publications: list[Published]


def append_history(folder: Path, entry: Entry) -> None:
    kind = next(name for name, form in _KINDS.items() if isinstance(entry, form))
    line = json.dumps({"version": VERSION, "kind": kind, **msgspec.to_builtins(entry)}) + "\n"
    path = folder / "metrics.jsonl"
    with writing(path), path.open("a+b") as file:
        # A crash may have cut the last line short.
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            line = "\n" + line
        file.write(line.encode())


def read_history(folder: Path) -> History:
    """Every whole line, in order. Rounds that were run again after a crash appear twice."""
    entries: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    path = folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if row["version"] != VERSION:
            raise MismatchError(f"{path} has format {row['version']}; this release reads {VERSION}")
        entries[row["kind"]].append(msgspec.convert(row, _KINDS[row["kind"]]))
    return History(*entries.values())


def patch_totals(publications: Collection[Published]) -> dict[str, int]:
    names = "patch_bytes", "patch_dense_bytes", "snapshot_bytes"
    return {name: sum(getattr(entry, name) for entry in publications) for name in names}


def bytes_moved(report: RoundReport) -> int:
    return report.bytes_sent + report.bytes_received


def dense_bytes(report: RoundReport) -> int:
    """What dense DiLoCo would have moved. It is charged nothing for a failed or an empty round."""
    return report.dense_bytes if report.committed and report.contributors else 0
