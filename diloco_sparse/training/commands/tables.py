"""The tables of results, as text cells for the terminal and for the page."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from diloco_sparse.training.records.comparison import Group, gap


class Cells(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Table:
        first, *others = self.header
        table = Table(first, *(Column(h, justify="right") for h in others), box=box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*row)
        return table


def results_tables(groups: Sequence[Group], references: Sequence[Group | None]) -> list[Cells]:
    """Each figure is a mean over the seeds. `references` has what each group is judged by."""
    first = groups[0].first
    metric, direction = ("reward", "rise") if first.rl else ("loss", "fall")
    columns = {f"{first.held_out_label}\n{metric}": [f"{fmean(g.ends):.4f}" for g in groups]}
    if any(len(group.arms) > 1 for group in groups):
        columns["lowest and\nhighest"] = [f"{min(g.ends):.4f}, {max(g.ends):.4f}" for g in groups]
    if (reference := next(filter(None, references), None)) and len(groups) > 1:
        name = reference.first.compressor
        gaps = [base and gap(group, base) for group, base in zip(groups, references, strict=True)]
        columns[f"against\n{name}"] = [f"{found.excess:+z.2%}" if found else "-" for found in gaps]
        columns[f"of its\n{direction}"] = [
            f"{found.kept:.1%}" if found and found.kept is not None else "-" for found in gaps
        ]
    if len({arm.curve[-1].step for group in groups for arm in group.arms.values()}) > 1:
        columns["steps"] = [_steps(group) for group in groups]
    if first.rl:
        columns["training reward,\nlast round"] = list(map(_training_reward, groups))
    else:
        columns["bytes for\neach island"] = [decimal(round(g.mean("bytes_moved"))) for g in groups]
        columns["fewer\nbytes"] = [group.saving for group in groups]
    columns["sync seconds\na round"] = [f"{group.mean('sync_seconds'):.2f}" for group in groups]
    rows = [[group.label, *cells] for group, *cells in zip(groups, *columns.values(), strict=True)]
    starts = {f"{fmean(arm.curve[0].held_out for arm in g.arms.values()):.4f}" for g in groups}
    if len(starts) == 1:
        rows.insert(0, ["start", *starts, *[""] * (len(columns) - 1)])
    return [Cells(["", *columns], rows), *([_channels(groups)] if first.rl else [])]


def _steps(group: Group) -> str:
    return ", ".join(map(str, sorted({arm.curve[-1].step for arm in group.arms.values()})))


def _training_reward(group: Group) -> str:
    ends = [
        arm.rl.train_reward[-1][1] for arm in group.arms.values() if arm.rl and arm.rl.train_reward
    ]
    return f"{fmean(ends):.4f}" if ends else "-"


def _channels(groups: Sequence[Group]) -> Cells:
    """The bytes of both channels in RL, with the first seed."""
    rows = []
    for group in (group for group in groups if group.first.compressor != "pooled"):
        arm = group.first
        assert arm.rl is not None
        for name, channel, moved, dense in (
            (group.label, "sync, each island", arm.bytes_moved, arm.dense_bytes),
            ("", "patches, each worker", arm.rl.patch_bytes, arm.rl.patch_dense_bytes),
        ):
            share = f"{moved / dense:.2%}" if dense > 0 else "-"
            rows.append([name, channel, decimal(round(moved)), decimal(round(dense)), share])
        rows.append(["", "snapshots, to start from", decimal(arm.rl.snapshot_bytes), "", ""])
    return Cells(["", "channel", "bytes", "dense bytes", "share"], rows)
