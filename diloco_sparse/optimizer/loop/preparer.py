"""Gathers what the library's own outer step needs to know of an island's inner steps."""

from torch.optim import Optimizer

from diloco_sparse.compress.preparation import Preparation
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.optimizer.fragment.fragment import LocalWeights
from diloco_sparse.optimizer.fragment.statistics import Training
from diloco_sparse.optimizer.loop.inner import Inner, decay_rates
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState

_BYTES_PER_CHANGE = 16
"""Under a budget, one level of a row may change for each of this many spare bytes."""


class Preparer:
    """Follows one rank's inner steps, and gives each of its updates a `Preparation`."""

    def __init__(
        self,
        shared: SharedState,
        private: PrivateState,
        inner: Inner,
        ranks: RankGroup,
        alpha: float,
    ) -> None:
        self._shared, self._private, self._inner, self._ranks = shared, private, inner, ranks
        self._alpha, self._muon = alpha, inner.muon_parameters()
        self._names = {param.parameter: name for name, param in shared.params.items()}

    def note_step(self, optimizer: Optimizer) -> None:
        """Add a step's weight decay. Call this before the fragments are marked as unsent."""
        progress = self._private.progress
        if not self._shared.fragment.outer.is_own:
            return
        for index, fragment in enumerate(self._shared.fragments):
            if index not in progress.unsent:
                for param in fragment.params:
                    progress.decays.pop(param.name, None)
        for parameter, rate in decay_rates(optimizer):
            if name := self._names.get(parameter):
                so_far = progress.decays.get(name, 0.0)
                progress.decays[name] = so_far + (1 - so_far) * rate

    def prepare(
        self, local: LocalWeights | None, weight: float, share: float
    ) -> LocalWeights | None:
        """The local weights with their preparation. All ranks call this together."""
        fragment, private = self._shared.fragment, self._private
        if not fragment.outer.is_own:
            return local
        pairs = self._ranks.all_gather(fragment.statistics.pairs, tuple[float, float])
        products, magnitudes = map(sum, zip(*pairs, strict=True))
        if local is None:
            return None
        if self._alpha:  # What a round keeps of the local weights would be stretched as movement.
            return local._replace(preparation=Preparation(share=share))
        decays = {p.name: private.progress.decays.get(p.name, 0.0) for p in fragment.params}
        training = Training(
            private.name, weight, share, decays, self._inner.second_moment, self._muon
        )
        most = None
        if (budget := fragment.budget) is not None:
            room = budget.per_peer(private.name, 3 * private.participants.members)
            most = (room - budget.least) // _BYTES_PER_CHANGE
        agreement = products / magnitudes if magnitudes > 0 else 0.0
        preparation = fragment.statistics.prepare(training, local.tensors, agreement, most)
        return local._replace(preparation=preparation)
