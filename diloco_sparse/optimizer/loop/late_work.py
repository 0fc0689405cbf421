"""Keeps what an island has trained while the others closed rounds without it.

The movement is put on top of the new anchor and proposed again from there. So no update is ever
decoded against weights that it was not made for.
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.chunks import Param
from diloco_sparse.optimizer.loop.live_model import LiveModel
from diloco_sparse.optimizer.state.ledger import last_update
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState

logger = logging.getLogger("diloco_sparse")


class _Aside(NamedTuple):
    moved: dict[Param, Tensor]
    """`local - anchor`, on the host."""
    unsent: set[int]
    round: int
    last_update: bytes


class LateWork:
    """An island's unsent movement, from before it catches up until afterwards."""

    def __init__(
        self, shared: SharedState, private: PrivateState, model: LiveModel, max_staleness: int
    ) -> None:
        self._shared, self._private, self._model = shared, private, model
        self.max_staleness = max_staleness
        """How many syncs of the whole model the movement may have missed."""
        self._aside: _Aside | None = None
        self._missed = 0
        """How many rounds it has missed before this catch-up."""

    def set_aside(self) -> None:
        """Copy the movement, because the model is about to be given newer shared weights."""
        shared, unsent = self._shared, self._private.progress.unsent
        if self.max_staleness and unsent:
            moved = {param: _movement(param) for param in shared.params.values()}
            last = last_update(shared.ledger, self._private.name)
            self._aside = _Aside(moved, set(unsent), shared.round, last)

    def discard(self) -> None:
        self._aside = None

    def note_taken(self) -> None:
        """Learn that a round takes this island's update."""
        self._missed = 0

    def restore(self) -> None:
        """Add the movement to the model, if it is still of use. All ranks call this together."""
        aside, self._aside = self._aside, None
        if not self.max_staleness:
            return
        keeps = aside is not None and self._is_usable(aside)
        if not all(self._model.ownership.ranks.all_gather(keeps, bool)) or aside is None:
            return
        with self._model.committing(None):
            for param, moved in aside.moved.items():
                param.local.copy_(param.local.cpu() + moved)  # The GPU may have no room for it.
        self._private.progress.unsent |= aside.unsent

    def _is_usable(self, aside: _Aside) -> bool:
        shared, name = self._shared, self._private.name
        missed, self._missed = self._missed + max(shared.round - aside.round, 0), 0
        if last_update(shared.ledger, name) != aside.last_update:
            return False  # A round has taken an update of this island, which may hold the movement.
        if missed > self.max_staleness * len(shared.fragments):
            logger.warning("%r drops steps that have missed %d rounds", name, missed)
            return False
        self._missed = missed
        return True


def _movement(param: Param) -> Tensor:
    """A 16-bit parameter set out from the rounded anchor, and that rounding is not movement."""
    return param.local.to("cpu", torch.float32) - param.anchor.to("cpu", param.local.dtype)
