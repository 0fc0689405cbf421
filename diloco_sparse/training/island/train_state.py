"""The contents of an island's checkpoint.

Learning rates, dropout and batches are functions of the step, unless the data is streamed.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from diloco_sparse import SparseDiLoCo
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.inputs.stream import Cursor


@dataclass
class TrainProgress:
    """How far the training loop has come."""

    step: int = 0
    """How many inner steps have been taken."""
    tokens: int = 0
    """How many tokens the island has trained on since the last round."""
    in_round: bool = False
    """Whether the last step began a round but is missing from the optimizer's `inner_steps`.

    Only checkpoints of release 1 set this.
    """


@dataclass(frozen=True)
class TrainState:
    """The objects that are saved and loaded together. Frozen weights are left out."""

    model: nn.Module
    inner: dict[str, torch.optim.Optimizer]
    """The inner optimizers, by their keys in the state."""
    diloco: SparseDiLoCo
    progress: TrainProgress
    ranks: RankGroup
    cursors: Sequence[Cursor] = ()
    """The place in a stream: the island's own, or in pooled training that of each island."""

    def state_dict(self) -> dict[str, Any]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        return {
            "model": {name: t for name, t in self.model.state_dict().items() if name not in frozen},
            **{key: optimizer.state_dict() for key, optimizer in self.inner.items()},
            "diloco": self.diloco.state_dict(),
            "position": asdict(self.progress),
            **{key: cursor.state_dict() for key, cursor in self._cursors_by_key().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | saved["model"])
        for key, optimizer in self.inner.items():
            optimizer.load_state_dict(saved[key])
            for state in optimizer.state.values():  # These are still mapped from the file.
                state.update({name: tensor.clone() for name, tensor in state.items()})
        self.diloco.load_state_dict(saved["diloco"])
        vars(self.progress).update(saved["position"])
        for key, cursor in self._cursors_by_key().items():
            cursor.load_state_dict(saved[key])

    def _cursors_by_key(self) -> dict[str, Cursor]:
        """Of the values that ranks save under one key, a distributed checkpoint keeps one."""
        own, size = self.ranks.rank, self.ranks.size
        return {f"stream of rank {n * size + own}": each for n, each in enumerate(self.cursors)}
