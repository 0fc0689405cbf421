"""The next-token objective. All ranks of an island call `backward` and `evaluate` together."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch

from diloco_recipes.corpus import Batch, DataShare
from diloco_recipes.job import Job
from diloco_recipes.model import autocast, balancing_loss, router_weight
from diloco_recipes.sites import SiteData
from diloco_recipes.tokens import Cursor
from diloco_sparse.ranks import RankGroup


class StepResult(NamedTuple):
    tokens: int  # Over all of the island's ranks.
    metrics: dict[str, float]


@dataclass
class NextToken:
    job: Job
    ranks: RankGroup
    site_data: SiteData
    device: torch.device
    model: torch.nn.Module
    wrapped: Any  # The model inside its DDP wrapper, if any.
    cursors: Sequence[Cursor]

    def backward(self, step: int) -> StepResult:
        """Each batch counts by its tokens, so the gradients are those of one large batch."""
        count, ranks = self.job.config.data.accumulate, self.ranks
        batches = [
            self._batch(share, (at * ranks.size + ranks.rank) * count + index)
            for share, at in self.job.batches_at(step, self.site_data.share)
            for index in range(count)
        ]
        targets, mean = sum(batch.targets for batch in batches), 0.0
        # DDP need only average the sum. FSDP2 would hold whole gradients until then.
        is_ddp = isinstance(self.wrapped, torch.nn.parallel.DistributedDataParallel)
        for batch in batches:
            with self.wrapped.no_sync() if is_ddp and batch is not batches[-1] else nullcontext():
                with autocast(self.job.config, self.device):
                    loss, plain = self._forward(self.wrapped, batch)
                (loss * (batch.targets / targets)).backward()
            mean += (plain * (batch.targets / targets)).item()
        losses, counts = zip(*ranks.all_gather((mean, targets), tuple[float, int]), strict=True)
        return StepResult(sum(counts), {"train_loss": fmean(losses)})

    def evaluate(self) -> float:
        """The loss on the whole held-out set, so that it does not change when an island leaves."""
        batches, ranks, total = self.job.corpus.held_out_batches(), self.ranks, 0.0
        for first in range(0, len(batches), ranks.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = batches[min(first + ranks.rank, len(batches) - 1)]
            loss = self._forward(self.model, batch)[1].item()
            total += loss * batch.targets if first + ranks.rank < len(batches) else 0
        return sum(ranks.all_gather(total, float)) / self.job.corpus.held_out_size

    def _batch(self, share: DataShare, number: int) -> Any:
        if not self.cursors:
            return self.job.corpus.batch(share.island, share.islands, number, share.vacant)
        place, ranks = share.sharers.index(share.island), self.ranks
        reader, readers = place * ranks.size + ranks.rank, len(share.sharers) * ranks.size
        cursor = self.cursors[place if len(self.cursors) > 1 else 0]
        return Batch.of(cursor.take(self.job.corpus.batch_size, reader, readers))

    def _forward(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss to train on, and the same without a mixture's balancing loss."""
        input_ids, labels = (tensor.to(self.device) for tensor in batch)
        routing = {"output_router_logits": True} if (weight := router_weight(self.model)) else {}
        output = model(input_ids=input_ids, labels=labels, use_cache=False, **routing)
        plain = output.loss - weight * output.get("aux_loss", 0)
        return plain + weight * balancing_loss(self.model, output) if weight else plain, plain
