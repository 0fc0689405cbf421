"""What an island trains on, and how it is measured. The loop knows nothing else of the data."""

from typing import Protocol

import torch
from torch import Tensor, nn

from diloco_sparse.exchange.team import Team
from diloco_sparse.training.data import Batch
from diloco_sparse.training.job import Job


class Task(Protocol):
    """All of an island's ranks make each call together, and run as many forward passes."""

    def loss(self, model: nn.Module, draw: int) -> tuple[Tensor, int]:
        """The loss of the island's `draw`-th batch, and how many tokens it is a mean over."""

    def evaluate(self, model: nn.Module) -> float:
        """The held-out figure, the same on every rank."""


class NextToken:
    """Predicts the corpus."""

    def __init__(self, job: Job, team: Team, device: torch.device) -> None:
        self._job, self._team, self._device = job, team, device

    def loss(self, model: nn.Module, draw: int) -> tuple[Tensor, int]:
        job = self._job
        batch = job.corpus.batch(job.index, len(job.config.island_names), draw)
        return self._forward(model, batch), batch.targets

    def evaluate(self, model: nn.Module) -> float:
        """Every island measures the whole set, so the loss does not move when one leaves."""
        batches, team = list(self._job.corpus.held_out_batches()), self._team
        total = 0.0
        for first in range(0, len(batches), team.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = batches[min(first + team.rank, len(batches) - 1)]
            loss = self._forward(model, batch).item()
            total += loss * batch.targets if first + team.rank < len(batches) else 0
        return sum(team.gather(total, float)) / sum(batch.targets for batch in batches)

    def _forward(self, model: nn.Module, batch: Batch) -> Tensor:
        input_ids, labels = (tensor.to(self._device) for tensor in batch)
        loss: Tensor = model(input_ids=input_ids, labels=labels, use_cache=False).loss
        return loss
