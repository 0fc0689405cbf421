"""Publishes a run's shared weights for `SparseDiLoCo.publish_to`."""

from typing import TYPE_CHECKING

from torch import nn

from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.optimizer.loop.live_model import LiveModel

if TYPE_CHECKING:
    from diloco_sparse.patches import Publisher


class Publishing:
    """An island's publishers. All of its ranks call each method together."""

    def __init__(self, model: LiveModel, ranks: RankGroup, exact: set[nn.Parameter]) -> None:
        self._model, self._ranks = model, ranks
        self._exact = exact
        """The parameters that `precision_by_name` sets apart, which are published as they are."""
        self._publishers: list[tuple[Publisher, nn.Module]] = []

    def __len__(self) -> int:
        return len(self._publishers)

    def add(self, publisher: "Publisher", model: nn.Module) -> None:
        publisher._converter.exact |= self._exact
        self._publishers.append((publisher, model))

    def begin(self, round: int, run: str | None) -> None:
        """Called before each inner step and by `catch_up`, when the model holds the run's weights."""

    def after_round(self, round: int, run: str | None, *, leads: bool) -> None:
        """Publish a committed round, if this island has the lowest name among its members."""
        for publisher, model in self._publishers if leads else ():
            with self._model.shared_weights():
                try:
                    if self._ranks.rank == 0 or not self._model.ownership.replicas:
                        publisher.publish(model, round, run=run)
                finally:
                    # The other ranks wait here, on Gloo, where no NCCL watchdog runs out.
                    self._ranks.all_gather(None, None)

    def finish(self, round: int, run: str | None) -> None:
        """Wait for the uploads, after the run's last round."""
        for publisher, _ in self._publishers:
            publisher.flush()
