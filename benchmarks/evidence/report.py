"""The tables, from whichever runs have finished."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

from benchmarks.evidence.plan import DENSE, Arm, Regime
from benchmarks.evidence.results import Result
from benchmarks.evidence.runs import Run
from diloco_sparse.training.records.comparison import Group, gap


@dataclass(frozen=True)
class Row:
    arm: Arm
    seeds: Mapping[int, Result]

    def mean(self, field: str) -> float:
        return fmean(getattr(result, field) for result in self.seeds.values())

    @property
    def first(self) -> Result:
        return self.seeds[min(self.seeds)]

    @property
    def group(self) -> Group:
        """The runs as `diloco-sparse compare` and `report` judge them."""
        return Group(self.arm.name, {seed: result.arm for seed, result in self.seeds.items()})

    @property
    def range(self) -> tuple[float, float]:
        ends = [result.end for result in self.seeds.values()]
        return min(ends), max(ends)


def best_rows(runs: Iterable[Run], results: Mapping[str, Result]) -> list[Row]:
    """One row for each arm's name, at the rates that did best with the first seed."""
    by_arm: dict[Arm, dict[int, Result]] = {}
    for run in runs:
        if run.name in results:
            by_arm.setdefault(run.arm, {})[run.seed] = results[run.name]
    best: dict[str, Row] = {}
    for row in (Row(arm, seeds) for arm, seeds in by_arm.items()):
        best[row.arm.name] = max(best.get(row.arm.name, row), row, key=lambda r: r.first.merit)
    return list(best.values())


def table(regimes: Mapping[Regime, list[Row]]) -> str:
    """A Markdown table for the models that start from random weights, and one for the others."""
    tables = []
    for tuned in (False, True):
        header = ["Regime, and the start", "Arm", "Held-out loss" + " or reward" * tuned]
        header += ["Gain kept", "Other text"] if tuned else ["Against dense"]
        header += ["Fewer bytes", "Late", "Bits", "Error"]
        lines = [header, ["---"] * len(header)]
        for regime, rows in regimes.items():
            if isinstance(regime.model, str) == tuned:
                dense = next((row for row in rows if row.arm.name == DENSE.name), None)
                labels = [f"`{regime.name}`, {rows[0].first.start:.3f}"] + [""] * (len(rows) - 1)
                cells = (_cells(row, dense, tuned) for row in rows)
                lines += [[label, *rest] for label, rest in zip(labels, cells, strict=True)]
        tables.append("".join(f"| {' | '.join(line)} |\n" for line in lines))
    return "\n".join(tables)


def _cells(row: Row, dense: Row | None, tuned: bool) -> list[str]:
    spread = " ({:.4f} to {:.4f})".format(*row.range) if len(row.seeds) > 1 else ""
    apart, kept = _comparison(row, dense)
    other = row.first.other_text
    compressed = row.mean("saving") > 0 and not row.arm.name.startswith(DENSE.name)
    error = f"{row.mean('error_to_movement'):.1f}, {row.mean('error_to_weights'):.2f}"
    return [
        f"`{row.arm.name}`" + (row.arm.rates and f", {row.arm.rates}"),
        f"{row.mean('end'):.4f}{spread}",
        *([kept, f"{other[1] - other[0]:+.4f}" if other else ""] if tuned else [apart]),
        *(_times(row.mean(field)) if compressed else "" for field in ("saving", "late_saving")),
        f"{row.mean('bits'):.2g}" if row.mean("bits") else "",
        error if compressed else "",
    ]


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def _comparison(row: Row, dense: Row | None) -> tuple[str, str]:
    """How far the arm ends from dense, and the share of dense's gain that it kept."""
    if dense is None or row is dense or not (found := gap(row.group, dense.group)):
        return "", ""
    (low, high), (dense_low, dense_high) = row.range, dense.range
    margin = "" if found.margin is None else f" ± {found.margin:.1%}"
    alike = " ≈" if len(dense.seeds) > 1 and low <= dense_high and dense_low <= high else ""
    return f"{found.excess:+.2%}{margin}{alike}", "" if found.kept is None else f"{found.kept:.1%}"
