"""Logs rounds to Weights & Biases."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import wandb

from diloco_sparse import DiLoCoError, Publisher, RoundReport
from diloco_sparse.errors import logger
from diloco_sparse.integrations import byte_totals
from diloco_sparse.patches.publications import readable
from diloco_sparse.store import start_daemon

STEP, BYTES = "diloco/step", "diloco/bytes"
COMPRESSION = "density", "error_to_movement", "error_to_weights"
_FIELDS = *COMPRESSION, "residual_norm", "fragment", "islands", "payload_bytes", "blocked_seconds"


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
    """An `on_round` callback that logs to `run` or the active one, which a trainer may share.

    `steps_per_round` scales the step axis: it is `sync_every` over the number of fragments.

    wandb's own step belongs to the trainer: each row that is closed moves it on, and wandb then
    drops what the trainer logs at an earlier `step=`. So a round joins the row that is open, and
    closes it only if the trainer has not done so by the next round.
    """

    def __init__(self, run: wandb.Run | None = None, *, steps_per_round: int = 1) -> None:
        if (run := run or wandb.run) is None:
            raise ValueError("no wandb run is active: call start_run() or wandb.init() first")
        self._run, self._steps_per_round = run, steps_per_round
        self._totals = {"round": 0, **byte_totals([])}
        self.publisher: Publisher | None = None  # With one, `log` adds a follower's `patch_bytes`.
        self._patches: dict[int, int] = {}
        self._open_row: int | None = None
        self._last_round, self._blocked = time.monotonic(), 0.0
        self._defined: set[str] = set()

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
        start_daemon(self.count_patches)
        self._totals["round"] = report.round
        elapsed, self._last_round = time.monotonic() - self._last_round, time.monotonic()
        sync_share, self._blocked = self._blocked / max(elapsed, self._blocked, 1e-9), 0.0
        row = {field: getattr(report, field) for field in _FIELDS}
        row |= {"contributors": len(report.contributors), "sync_share": sync_share}
        row |= {f"seconds_{phase}": seconds for phase, seconds in report.seconds.items()}
        self._write({f"diloco/{key}": value for key, value in row.items()})

    def log(self, metrics: Mapping[str, float]) -> None:
        """Log each value at the last round, once against steps and once against bytes."""
        if self.publisher is not None:
            metrics = {**metrics, "patch_bytes": sum(self._patches.values())}
        self._write({f"by_{x}/{key}": metrics[key] for x in ("step", "bytes") for key in metrics})

    def count_patches(self) -> None:
        """Update `patch_bytes` now. Each round does so in the background."""
        with suppress(DiLoCoError):  # The publisher reports what is wrong with its store.
            listed = readable(self.publisher.store.manifests()) if self.publisher else []
            self._patches |= {m.step: min(item.size for item in m.items) for m in listed if m.step}

    def flush(self) -> None:
        """Commit the last round's row now. Otherwise it goes out with the trainer's next row."""
        if self._open_row is not None and self._open_row == self._run.step:
            self._run.log({}, commit=True)
        self._open_row = None

    def state_dict(self) -> dict[str, Any]:
        """The running totals. Save them with a checkpoint, and they go on after a resume."""
        return self._totals | {"patches": dict(self._patches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals = {key: state[key] for key in self._totals}
        self._patches = dict(state.get("patches", {}))

    def _write(self, row: dict[str, float]) -> None:
        axes = self._totals | {"step": self._totals["round"] * self._steps_per_round}
        row = row | {f"diloco/{key}": value for key, value in axes.items()}
        # Each goes by name, as wandb takes any pattern that matches, and the Trainer defines "*".
        for name in {name for name in row if "*" not in name} - self._defined:
            axis = BYTES if name.startswith("by_bytes/") else STEP
            self._run.define_metric(name, step_metric=axis)
            self._defined.add(name)
        # A run that several processes share has no step counter to protect.
        shared = self._run.settings.mode == "shared"
        self._run.log(row, commit=shared)
        self._open_row = None if shared else self._run.step
