"""What an island trains on, and how it is measured. The loop knows nothing else of the data."""

from statistics import fmean
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.inputs.corpus import Batch, Corpus
from diloco_sparse.training.inputs.model import autocast
from diloco_sparse.training.records.census import Census
from diloco_sparse.training.runtime.job import Job


class Lesson(NamedTuple):
    """What the island's ranks learnt from in one step."""

    tokens: int
    figures: dict[str, float]
    """By the names under which their means over a round are logged."""


class Task(Protocol):
    """All of an island's ranks make each call together, and run as many forward passes."""

    def backward(self, draw: int) -> Lesson:
        """Leaves the gradients of the island's `draw`-th batch in the model."""

    def evaluate(self) -> float:
        """The held-out figure, the same on every rank."""


class NextToken:
    """Predicts the corpus. `wrapped` is the model, in DDP's wrapper if it has one."""

    def __init__(
        self,
        job: Job,
        team: RankGroup,
        census: Census,
        device: torch.device,
        model: nn.Module,
        wrapped: nn.Module,
    ) -> None:
        assert isinstance(job.corpus, Corpus)
        self._job, self._corpus, self._team, self._device = job, job.corpus, team, device
        self._census, self._model, self._wrapped = census, model, wrapped

    def backward(self, draw: int) -> Lesson:
        job, seat = self._job, self._census.seat
        batch = self._corpus.batch(seat.island, seat.islands, draw, seat.vacant)
        with autocast(job.config, self._device):
            loss = self._forward(self._wrapped, batch)
        loss.backward()
        ranks = self._team.all_gather((loss.item(), batch.targets), tuple[float, int])
        losses, counts = zip(*ranks, strict=True)
        return Lesson(sum(counts), {"train_loss": fmean(losses)})

    def evaluate(self) -> float:
        """Every island measures the whole set, so the loss does not move when one leaves."""
        batches, team = list(self._corpus.held_out_batches()), self._team
        total = 0.0
        for first in range(0, len(batches), team.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = batches[min(first + team.rank, len(batches) - 1)]
            loss = self._forward(self._model, batch).item()
            total += loss * batch.targets if first + team.rank < len(batches) else 0
        return sum(team.all_gather(total, float)) / sum(batch.targets for batch in batches)

    def _forward(self, model: nn.Module, batch: Batch) -> Tensor:
        input_ids, labels = (tensor.to(self._device) for tensor in batch)
        loss: Tensor = model(input_ids=input_ids, labels=labels, use_cache=False).loss
        return loss
