"""Gathers what `rule.py` needs to know of an island's inner steps."""

import math
from dataclasses import replace

from torch.optim import Optimizer

from diloco_sparse.compress.preparation import Preparation
from diloco_sparse.optimizer.fragment.fragment import LocalWeights
from diloco_sparse.optimizer.fragment.statistics import Training
from diloco_sparse.optimizer.loop.inner import Inner, decay_rates
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState
from diloco_sparse.ranks import RankGroup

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

    @property
    def stretches(self) -> bool:
        """Whether updates differ from movements. What `alpha` keeps would be stretched again."""
        return self._shared.fragment.outer.is_own and not self._alpha

    def note_step(self, optimizer: Optimizer) -> None:
        """Add a step's weight decay. Call this before the fragments are marked as unsent."""
        progress = self._private.progress
        if not self.stretches:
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
        fragment = self._shared.fragment
        agreement = self._agreement() if fragment.outer.is_own else 0.0
        if local is None:
            return None
        preparation = Preparation()
        if self.stretches:
            progress, name = self._private.progress, self._private.name
            decays = {p.name: progress.decays.get(p.name, 0.0) for p in fragment.params}
            training = Training(name, weight, share, decays, self._inner.second_moment, self._muon)
            most = self._most_changes()
            preparation = fragment.statistics.prepare(training, local.tensors, agreement, most)
        known = self._inner.rates()
        rates = {p.name: known[p.parameter] for p in fragment.params if p.parameter in known}
        return local._replace(preparation=replace(preparation, rates=rates))

    def _agreement(self) -> float:
        """The mean product of two islands' signs in the last round, over all ranks' samples."""
        pairs = self._ranks.all_gather(self._shared.fragment.statistics.pairs, tuple[float, float])
        products, magnitudes = map(math.fsum, zip(*pairs, strict=True))
        return products / magnitudes if magnitudes > 0 else 0.0

    def _most_changes(self) -> int | None:
        """How many rows' levels a budget has room for, even if the round is relayed."""
        if (budget := self._shared.fragment.budget) is None:
            return None
        room = budget.per_peer(self._private.name, 3 * self._private.participants.members)
        return (room - budget.least) // _BYTES_PER_CHANGE
