"""The interface between the training loop and an objective, and the next-token objective."""

from collections.abc import Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diloco_recipes.corpus import Batch, Corpus, DataShare
from diloco_recipes.job import Job
from diloco_recipes.model import autocast, balancing_loss, router_weight
from diloco_recipes.sites import SiteData
from diloco_recipes.tokens import Cursor, Reader
from diloco_sparse.ranks import RankGroup


class StepResult(NamedTuple):
    """The result of one forward and backward pass, over all of the island's ranks."""

    tokens: int
    metrics: dict[str, float]
    """Metrics by name. Their means over a round are logged."""


class Task(Protocol):
    """A training objective.

    All ranks of an island make each call together, and run the same number of forward passes.
    """

    def backward(self, step: int) -> StepResult:
        """Compute the gradients of the island's step with this number."""

    def evaluate(self) -> float:
        """Compute the held-out metric, which is the same on every rank."""


class NextToken:
    """Next-token prediction on a corpus. `wrapped` is the model inside its DDP wrapper, if any."""

    def __init__(
        self,
        job: Job,
        ranks: RankGroup,
        site_data: SiteData,
        device: torch.device,
        model: nn.Module,
        wrapped: nn.Module,
        cursors: Sequence[Cursor],
    ) -> None:
        assert isinstance(job.corpus, Corpus)
        self._job, self._corpus, self._ranks, self._device = job, job.corpus, ranks, device
        self._site_data, self._model, self._wrapped = site_data, model, wrapped
        self._cursors = cursors

    def backward(self, step: int) -> StepResult:
        """Each batch counts by its tokens, so the gradients are those of one large batch."""
        count, ranks = self._job.config.data.accumulate, self._ranks
        batches = [
            self._batch(share, (at * ranks.size + ranks.rank) * count + index)
            for share, at in self._job.batches_at(step, self._site_data.share)
            for index in range(count)
        ]
        targets, mean = sum(batch.targets for batch in batches), 0.0
        for batch in batches:
            # DDP need only average the sum. FSDP2 would hold whole gradients until then.
            later = isinstance(self._wrapped, DistributedDataParallel) and batch is not batches[-1]
            with cast(Any, self._wrapped).no_sync() if later else nullcontext():
                with autocast(self._job.config, self._device):
                    loss, plain = self._forward(self._wrapped, batch)
                (loss * (batch.targets / targets)).backward()
            mean += (plain * (batch.targets / targets)).item()
        gathered = ranks.all_gather((mean, targets), tuple[float, int])
        losses, counts = zip(*gathered, strict=True)
        return StepResult(sum(counts), {"train_loss": fmean(losses)})

    def _batch(self, share: DataShare, number: int) -> Batch:
        if not self._cursors:
            return self._corpus.batch(share.island, share.islands, number, share.vacant)
        place, ranks = share.sharers.index(share.island), self._ranks
        reader = Reader(place * ranks.size + ranks.rank, len(share.sharers) * ranks.size)
        cursor = self._cursors[place if len(self._cursors) > 1 else 0]
        return Batch.of(cursor.take(self._corpus.batch_size, reader))

    def evaluate(self) -> float:
        """The loss on the whole held-out set, so that it does not change when an island leaves."""
        batches, ranks = list(self._corpus.held_out_batches()), self._ranks
        total = 0.0
        for first in range(0, len(batches), ranks.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = batches[min(first + ranks.rank, len(batches) - 1)]
            loss = self._forward(self._model, batch)[1].item()
            total += loss * batch.targets if first + ranks.rank < len(batches) else 0
        return sum(ranks.all_gather(total, float)) / sum(batch.targets for batch in batches)

    def _forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to train on, and the same without a mixture's balancing loss."""
        input_ids, labels = (tensor.to(self._device) for tensor in batch)
        routing = {"output_router_logits": True} if (weight := router_weight(self._model)) else {}
        output = model(input_ids=input_ids, labels=labels, use_cache=False, **routing)
        plain = output.loss - weight * output.get("aux_loss", 0)
        return plain + weight * balancing_loss(self._model, output) if weight else plain, plain
