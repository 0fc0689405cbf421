"""Keeps the learning-rate schedulers of an island that has missed rounds level with the run."""

import gc

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

_WATCHED = 2
"""For this many steps a scheduler is watched, to tell one that steps by batch from one by epoch."""


class Schedules:
    """Steps each scheduler as often as the missed rounds would have, unless something else has."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._skipped = self._watched = 0
        self._starts: dict[LRScheduler, int] = {}

    def follow(self, missed: int, position: int) -> None:
        """Call this after each step, with the steps that were missed and those of the whole run."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        if self._skipped and any((group.get("lr") or 0) < 0 for group in groups):
            cure = "end the loop by diloco.round, or give plan() the steps that are left"
            raise RuntimeError(f"a schedule that caught up with the run has passed its end: {cure}")
        if missed <= self._skipped:
            return
        if not self._watched:
            self._starts = {scheduler: scheduler.last_epoch for scheduler in self._schedulers()}
        self._watched += 1
        if self._watched > _WATCHED:
            for scheduler, start in self._starts.items():
                pace = (scheduler.last_epoch - start) // _WATCHED
                lag = pace * (position - 1) - scheduler.last_epoch  # This step's call is to come.
                for _ in range(min(lag, pace * (missed - self._skipped))):
                    scheduler.step()
            self._skipped, self._watched = missed, 0

    def _schedulers(self) -> list[LRScheduler]:
        """An optimizer does not refer to its schedulers, so only the garbage collector knows."""
        groups = {id(optimizer.param_groups) for optimizer in self._optimizers}
        found = [each for each in gc.get_objects() if LRScheduler in type(each).__mro__]
        own = [each for each in found if id(each.optimizer.param_groups) in groups]
        parts = {part for each in own for part in getattr(each, "_schedulers", ())}
        return [each for each in own if each not in parts and type(each) is not ReduceLROnPlateau]
