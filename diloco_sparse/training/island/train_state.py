"""All that an island's checkpoint holds. Batches, rates and dropout follow from the position."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from diloco_sparse import SparseDiLoCo
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.schema import InnerConfig


@dataclass
class Position:
    """Where the loop stands."""

    step: int = 0
    """How many inner steps lie behind."""
    tokens: int = 0
    """What the island has trained on since the last round."""
    in_round: bool = False
    """Set only in checkpoints of release 1, whose last step began a round and was not counted."""


@dataclass(frozen=True)
class State:
    model: nn.Module
    inner: torch.optim.Optimizer
    diloco: SparseDiLoCo
    position: Position
    team: RankGroup

    def state_dict(self) -> dict[str, Any]:
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        return {
            "model": {name: t for name, t in self.model.state_dict().items() if name not in frozen},
            "inner": self.inner.state_dict(),
            "diloco": self.diloco.state_dict(),
            "position": asdict(self.position),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(self.model.state_dict() | saved["model"])
        self.inner.load_state_dict(saved["inner"])
        self.diloco.load_state_dict(saved["diloco"])
        vars(self.position).update(saved["position"])


def build_adamw(parameters: list[nn.Parameter], config: InnerConfig) -> torch.optim.AdamW:
    """With its state made at once: torch.distributed.checkpoint fills in only what is there."""
    adamw = torch.optim.AdamW(parameters, config.lr, weight_decay=config.weight_decay, fused=True)
    for parameter in parameters:
        adamw.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adamw
