"""Logs rounds to Weights & Biases.

run = start_run(project="my-project", group="lr-1e-5", name="visible/east")
callback = WandbCallback(run, steps_per_round=8)
with SparseDiLoCo(..., on_round=callback):
    ...
    callback.log({"held_out_loss": loss})
"""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any

import wandb

from diloco_sparse import RoundReport
from diloco_sparse.integrations import byte_totals

__all__ = ["WandbCallback", "comparison_view", "start_run"]

logger = logging.getLogger(__name__)

_STEP, _BYTES = "diloco/step", "diloco/bytes"
_SECTIONS = {
    "Result": [
        ("by_step/{metric}_above_pooled", _STEP),
        ("by_step/held_out_{metric}", _STEP),
        ("by_bytes/held_out_{metric}", _BYTES),
        ("by_step/train_{metric}", _STEP),
    ],
    "Cost": [(_BYTES, _STEP), ("diloco/sync_share", _STEP), ("by_step/tokens_per_second", _STEP)],
    "Compression": [
        ("diloco/density", _STEP),
        ("diloco/error_to_movement", _STEP),
        ("diloco/error_to_weights", _STEP),
    ],
}


def start_run(**options: Any) -> wandb.Run:
    """`wandb.init`, but with no login or no answer from wandb it runs offline, and says so."""
    if options.get("mode") or os.environ.get("WANDB_MODE"):
        return wandb.init(**options)
    cause = "has no login"
    if wandb.login(prompt=False, verify=False):
        try:
            return wandb.init(**options)
        except wandb.errors.CommError as error:
            cause = f"cannot be reached ({error})"
    options["mode"] = "offline"
    run = wandb.init(**options)
    upload = f"wandb login && wandb sync {run.settings.sync_dir}"
    logger.warning("wandb %s, so this run is offline. To upload it: %s", cause, upload)
    return run


class WandbCallback:
    """An `on_round` callback that can share its run with a host trainer.

    wandb's own step belongs to the host: each row that is closed moves it on, and wandb then drops
    what the host logs at an earlier `step=`. So a round joins the row that is open, and closes it
    only if the host has not done so by the next round.

    Args:
        run: where to log. By default, the run that is active.
        steps_per_round: `sync_every` over the number of fragments, for the step axis.
    """

    def __init__(self, run: wandb.Run | None = None, *, steps_per_round: int = 1) -> None:
        run = run or wandb.run
        if run is None:
            raise ValueError("no wandb run is active: call start_run() or wandb.init() first")
        self._run = run
        self._steps_per_round = steps_per_round
        self._totals = {"round": 0, **byte_totals([])}
        self._open_row: int | None = None
        self._last_round, self._blocked = time.monotonic(), 0.0
        run.define_metric("diloco/*", step_metric="diloco/step")
        run.define_metric("by_step/*", step_metric="diloco/step")
        run.define_metric("by_bytes/*", step_metric="diloco/bytes")

    def record_settings(self, settings: Mapping[str, object]) -> None:
        """Record `SparseDiLoCo.settings` in the run's config. As `on_round`, this is called."""
        self._run.config.update({"diloco": dict(settings)}, allow_val_change=True)
        self._last_round = time.monotonic()

    def __call__(self, report: RoundReport) -> None:
        self._blocked += report.blocked_seconds
        for key, amount in byte_totals([report]).items():
            self._totals[key] += amount
        if not report.committed:
            return
        self.flush()
        self._totals["round"] = report.round
        elapsed, self._last_round = time.monotonic() - self._last_round, time.monotonic()
        sync_share, self._blocked = self._blocked / max(elapsed, self._blocked, 1e-9), 0.0
        row = {
            "fragment": report.fragment,
            "islands": report.islands,
            "contributors": len(report.contributors),
            "density": report.density,
            "payload_bytes": report.payload_bytes,
            "residual_norm": report.residual_norm,
            "error_to_movement": report.error_to_movement,
            "error_to_weights": report.error_to_weights,
            "blocked_seconds": report.blocked_seconds,
            "sync_share": sync_share,
            **{f"seconds_{phase}": seconds for phase, seconds in report.seconds.items()},
        }
        self._write({f"diloco/{key}": value for key, value in row.items()})

    def log(self, metrics: Mapping[str, float]) -> None:
        """Logs each value at the last round, once against steps and once against bytes."""
        charts = ("by_step", "by_bytes")
        row = {f"{chart}/{key}": value for chart in charts for key, value in metrics.items()}
        self._write(row)

    def flush(self) -> None:
        """Commit the last round's row now. Otherwise it goes out with the host's next row."""
        if self._open_row is not None and self._open_row == self._run.step:
            self._run.log({}, commit=True)
        self._open_row = None

    def state_dict(self) -> dict[str, int]:
        """The running totals. Save them with a checkpoint, and they go on after a resume."""
        return dict(self._totals)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._totals = {key: state[key] for key in self._totals}

    def _write(self, row: dict[str, float]) -> None:
        axes = self._totals | {"step": self._totals["round"] * self._steps_per_round}
        # A run that several processes share has no step counter to protect.
        shared = self._run.settings.mode == "shared"
        self._run.log(row | {f"diloco/{key}": value for key, value in axes.items()}, commit=shared)
        self._open_row = None if shared else self._run.step


def comparison_view(entity: str, project: str, metric: str = "loss") -> Any:
    """A view to save, with one line for each arm: the mean over its islands and seeds."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    def plot(name: str, axis: str) -> panels.LinePlot:
        name = name.format(metric=metric)
        return panels.LinePlot(
            title=name, x=axis, y=[name], log_x=axis == _BYTES, log_y=name == _BYTES
        )

    sections = [
        workspaces.Section(name=name, panels=[plot(*pair) for pair in plots], is_open=True)
        for name, plots in _SECTIONS.items()
    ]
    grouping = workspaces.RunsetSettings(groupby=[workspaces.Config("diloco.compressor")])
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Sparse against pooled and dense",
        sections=sections,
        runset_settings=grouping,
    )
