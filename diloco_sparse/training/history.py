"""metrics.jsonl: one line for each attempt at a round and each evaluation, across restarts."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from diloco_sparse import MismatchError, RoundReport

VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    round: int
    """As `SparseDiLoCo.round` counts them: once for each fragment."""
    step: int
    held_out_loss: float


@dataclass(frozen=True)
class History:
    reports: list[RoundReport]
    evaluations: list[Evaluation]


def append_history(folder: Path, entry: RoundReport | Evaluation) -> None:
    kind = "round" if isinstance(entry, RoundReport) else "evaluation"
    line = json.dumps({"version": VERSION, "kind": kind, **asdict(entry)}) + "\n"
    with (folder / "metrics.jsonl").open("a+b") as file:
        # A crash may have cut the last line short.
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            line = "\n" + line
        file.write(line.encode())


def read_history(folder: Path) -> History:
    """Every whole line, in order. Rounds that were run again after a crash appear twice."""
    history = History([], [])
    path = folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if row["version"] != VERSION:
            raise MismatchError(f"{path} has format {row['version']}; this release reads {VERSION}")
        if row["kind"] == "round":
            history.reports.append(msgspec.convert(row, RoundReport))
        else:
            history.evaluations.append(msgspec.convert(row, Evaluation))
    return history


def bytes_moved(report: RoundReport, compressor: str) -> int:
    """Sent plus received. Dense is charged only what a ring all-reduce needs, its best case."""
    return (
        dense_bytes(report) if compressor == "dense" else report.bytes_sent + report.bytes_received
    )


def dense_bytes(report: RoundReport) -> int:
    """What dense DiLoCo would have moved. It is charged nothing for a failed or an empty round."""
    return report.dense_bytes if report.committed and report.contributors else 0
