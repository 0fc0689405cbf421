"""The contents of an island's checkpoint.

Learning rates, dropout and batches are functions of the step, unless the data is streamed.
"""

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
    cursor: Cursor | None = None

    def state_dict(self) -> dict[str, Any]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        return {
            "model": {name: t for name, t in self.model.state_dict().items() if name not in frozen},
            **{key: optimizer.state_dict() for key, optimizer in self.inner.items()},
            "diloco": self.diloco.state_dict(),
            "position": asdict(self.progress),
            **({self._cursor_key: self.cursor.state_dict()} if self.cursor else {}),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | saved["model"])
        for key, optimizer in self.inner.items():
            optimizer.load_state_dict(saved[key])
        self.diloco.load_state_dict(saved["diloco"])
        vars(self.progress).update(saved["position"])
        if self.cursor is not None:
            self.cursor.load_state_dict(saved[self._cursor_key])

    @property
    def _cursor_key(self) -> str:
        """Of the values that ranks save under one key, a distributed checkpoint keeps one."""
        return f"stream of rank {self.ranks.rank}"
