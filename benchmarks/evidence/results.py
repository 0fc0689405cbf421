"""The figures of a finished run, and the file that keeps them."""

import math
from pathlib import Path
from statistics import fmean, median

import msgspec

from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.records.metrics_file import read_records
from diloco_sparse.training.records.summary import Arm, Point, read_summary


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    """Bytes are those that one island sent and received, as a mean over the islands."""

    run: str
    """The name of the run's folder, which ends in a hash of its settings."""
    measure: str
    """"loss" or "reward"."""
    curve: list[tuple[int, float]]
    """The bytes so far, and the held-out figure, at each evaluation."""
    saving: float = 0.0
    """A dense ring all-reduce's bytes over this run's."""
    late_saving: float = 0.0
    """The same, in the last quarter of the rounds."""
    bits: float = 0.0
    """What one island sent, in bits for each weight and inner step."""
    error_to_movement: float = 0.0
    error_to_weights: float = 0.0
    """The medians of the rounds' reports."""
    other_text: tuple[float, float] | None = None
    """The loss on text of another kind, before and after."""

    @property
    def start(self) -> float:
        return self.curve[0][1]

    @property
    def end(self) -> float:
        return self.curve[-1][1]

    @property
    def arm(self) -> Arm:
        """The run's start and end, in the form of a run's summary."""
        ends = [
            Point(index, moved, **{f"held_out_{self.measure}": figure})
            for index, (moved, figure) in enumerate((self.curve[0], self.curve[-1]))
        ]
        moved = ends[-1].bytes_moved
        sizes = {"bytes_moved": moved, "dense_bytes": moved * self.saving, "sync_seconds": 0}
        return Arm(compressor=self.run, compute="fp32", curve=ends, digests={}, **sizes)

    @property
    def merit(self) -> float:
        """More is better."""
        if math.isnan(self.end):
            return -math.inf
        return self.end if self.measure == "reward" else -self.end


def measure(folder: Path, config: Config, other_text: tuple[float, float] | None) -> Result:
    """Read the figures from a finished run's folder."""
    (arm,) = read_summary(folder)
    curve = [(round(point.bytes_moved), round(point.held_out, 5)) for point in arm.curve]
    if (islands := len(config.island_names)) == 1:
        return Result(folder.name, config.metric, curve, other_text=other_text)
    # A round that a crash made an island run again counts once.
    reports = {
        (island, report.round): report
        for island in folder.glob("islands/*")
        for report in read_records(island).reports
        if report.committed
    }.values()
    late = [report for report in reports if report.round > 0.75 * config.rounds]
    saving = arm.dense_bytes / arm.bytes_moved
    ring_bits = 32 * 2 * (islands - 1) / islands
    figures = (
        saving,
        fmean(r.dense_bytes for r in late) / fmean(r.bytes_sent + r.bytes_received for r in late),
        ring_bits / saving / config.steps_per_round(0),
        median(report.error_to_movement for report in reports),
        median(report.error_to_weights for report in reports),
    )
    rounded = (float(f"{figure:.5g}") for figure in figures)
    return Result(folder.name, config.metric, curve, *rounded, other_text)


def read_results(path: Path) -> dict[str, Result]:
    lines = path.read_bytes() if path.exists() else b""
    return {result.run: result for result in msgspec.json.Decoder(Result).decode_lines(lines)}


def append_result(path: Path, result: Result) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(result) + b"\n")
