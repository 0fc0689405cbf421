"""Publishes a run's shared weights for `SparseDiLoCo.publish_to`.

The leader of a round publishes it. Every island sees to it that the first and the last are there.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from torch import nn

from diloco_sparse.optimizer.island import Island
from diloco_sparse.patches import PENDING, Publication, Publisher
from diloco_sparse.patches.convert import Deferred
from diloco_sparse.patches.models import has_adapters, pretrained

_PATIENCE, _WEIGHTS_A_SECOND = 10.0, 10**7
"""An island waits so many seconds for the leader's last upload, and longer for more weights."""


class Publishing:
    """An island's publishers. All of its ranks call each method together."""

    def __init__(self, island: Island) -> None:
        self._island, self._model, self._ranks = island, island.model, island.ranks
        self.publishers: dict[Publisher, nn.Module] = {}
        self._begun_as: str | None = None
        self._leads = False
        self._ahead: set[Publication] = set()
        """What was ahead of the island at its start, perhaps from before a rollback."""

    def add(self, publisher: Publisher, model: nn.Module) -> None:
        """Parameters that `precision_by_name` sets apart as FP32 are published as they are."""
        shared = self._model.shared
        if getattr(shared.fragment.compressor, "precision", "fp32") != "fp32":
            held = {**shared.borrowed, **{n: param.parameter for n, param in shared.params.items()}}
            own = [name for name, param in shared.params.items() if param.precision == "fp32"]
            exact = set().union(*self._ranks.all_gather(own, list[str]))
            publisher.keep_exact(held[name] for name in exact & held.keys())
        self.publishers[publisher], self._begun_as = model, None

    def begin(self, round: int, run: str | None) -> None:
        """Publish the weights that training starts from, unless the store is further on."""
        run = run or PENDING
        if self._begun_as in (None, PENDING) and self._begun_as != run:
            self._publish(round, run, unless=partial(self._is_behind, round, run))
            self._begun_as = run

    def after_round(self, round: int, run: str | None, *, leads: bool) -> None:
        """Publish a committed round, if this island has the lowest name among its members."""
        self._begun_as, self._leads = run, leads
        if leads:
            self._publish(round, run)

    def finish(self, round: int, run: str | None) -> None:
        """Return once the store has the run's last round, from the leader or else from here."""
        self._publish(round, run, unless=partial(self._await_end, round, run or PENDING))
        for publisher in self.publishers:
            publisher.flush()

    def _is_behind(self, round: int, run: str, publisher: Publisher) -> bool:
        newest = publisher.newest(run)
        if newest is not None and newest.step > round:
            self._ahead.add(newest)
        return newest in self._ahead

    def _await_end(self, round: int, run: str, publisher: Publisher) -> bool:
        publisher.flush()
        model = self.publishers[publisher]
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        deadline = time.monotonic() + _PATIENCE + trained / _WEIGHTS_A_SECOND
        while not (newest := publisher.newest(run)) or newest.step < round or newest in self._ahead:
            if self._leads or time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True

    def _publish(
        self, round: int, run: str | None, unless: Callable[[Publisher], bool] | None = None
    ) -> None:
        is_first = self._ranks.rank == 0
        for publisher, model in self.publishers.items():
            needed = False
            try:
                needed = is_first and not (unless and unless(publisher))
            finally:
                needed = self._ranks.all_gather(needed, bool)[0]
            if not needed:
                continue
            # No one of several ranks has all anchors, and peft may compute from the model itself.
            swaps = self._ranks.size > 1 or has_adapters(pretrained(model))
            with self._model.shared_weights() if swaps else nullcontext():
                try:
                    if is_first or not self._model.ownership.replicas:
                        publisher.publish(self._deferred(model), round, run=run)
                finally:
                    self._island.guard.readers += publisher.taking
                    # The other ranks wait here, on Gloo, where no NCCL watchdog runs out.
                    self._ranks.all_gather(None, None)

    def _deferred(self, model: nn.Module) -> Deferred:
        """The shared state stands still until its next change, which waits for its readers."""
        shared = self._model.shared
        still = {b.live: b.shared for b in shared.buffers.values() if b.shared is not None}
        still |= {param.parameter: param.anchor for param in shared.params.values()}
        start = partial(self._island.start_aside, name="diloco-sparse-publish")
        return Deferred(model, start, still if self._ranks.size == 1 else {})
