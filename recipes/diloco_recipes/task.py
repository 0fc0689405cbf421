"""The two objectives. All ranks of an island call their `backward` and `evaluate` together."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from queue import SimpleQueue
from statistics import fmean
from typing import Any, NamedTuple

import torch

from diloco_recipes.corpus import NO_DATA, Batch, Prompt, batched
from diloco_recipes.grpo import Group, Sampler, Worker, grpo_loss
from diloco_recipes.job import Job
from diloco_recipes.logger import Published, RunLogger
from diloco_recipes.model import autocast, balancing_loss, router_weight
from diloco_recipes.sites import DataShare, SiteData
from diloco_recipes.tokens import Cursor
from diloco_sparse import Publisher, SparseDiLoCo, WaitTimeoutError
from diloco_sparse.patches import Manifest, Store
from diloco_sparse.ranks import RankGroup

logger = logging.getLogger(__name__)
Rollout = tuple[int, list[Group]]  # The round whose shared weights gave the samples, and those.


class StepResult(NamedTuple):
    tokens: int  # Over all of the island's ranks.
    metrics: dict[str, float]


@dataclass
class NextToken:
    job: Job
    ranks: RankGroup
    sites: SiteData
    device: torch.device
    model: torch.nn.Module
    wrapped: Any  # The model inside its DDP wrapper, if any.
    cursors: Sequence[Cursor]

    def backward(self, step: int) -> StepResult:
        """Each batch counts by its tokens, so the gradients are those of one large batch."""
        count, ranks = self.job.config.data.accumulate, self.ranks
        batches = [
            self._batch(share, (at * ranks.size + ranks.rank) * count + index)
            for share, at in self.sites.batches_at(step)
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
        size = 2 * self.job.config.data.batch_size  # With no activations to keep, more fit.
        batches, ranks, total = batched(self.job.corpus.held_out, size), self.ranks, 0.0
        for first in range(0, len(batches), ranks.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = Batch.of(batches[min(first + ranks.rank, len(batches) - 1)])
            loss = self._forward(self.model, batch)[1].item()
            total += loss * batch.targets if first + ranks.rank < len(batches) else 0
        return sum(ranks.all_gather(total, float)) / self.job.corpus.held_out_size

    def _batch(self, share: DataShare, number: int) -> Batch:
        train, size = self.job.corpus.train, self.job.config.data.batch_size
        if not self.cursors:
            return Batch.of(train[share.indices(len(train), number, size, self.job.config.seed)])
        place, ranks = share.sharers.index(share.island), self.ranks
        reader, readers = place * ranks.size + ranks.rank, len(share.sharers) * ranks.size
        cursor = self.cursors[place if len(self.cursors) > 1 else 0]
        return Batch.of(cursor.take(size, reader, readers))

    def _forward(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss to train on, and the same without a mixture's balancing loss."""
        input_ids, labels = (tensor.to(self.device) for tensor in batch)
        routing = {"output_router_logits": True} if (weight := router_weight(self.model)) else {}
        output = model(input_ids=input_ids, labels=labels, use_cache=False, **routing)
        plain = output.loss - weight * output.get("aux_loss", 0)
        return plain + weight * balancing_loss(self.model, output) if weight else plain, plain


@dataclass
class Grpo:
    """A step of round r trains on samples of round r - `rl.staleness`, whichever side is faster.

    A later round, up to r, is used only if the store lacks that one.
    """

    job: Job
    sites: SiteData
    model: Any
    diloco: SparseDiLoCo
    publisher: Publisher
    run_logger: RunLogger
    stop_requested: Callable[[], bool]

    @contextmanager
    def running(self) -> Iterator["Grpo"]:
        """Start the workers, and take the store back to a local run's checkpoint."""
        job, self._rl, self._first_round = self.job, self.job.config.rl, self.diloco.round
        self._sampler = Sampler(job.config, self.model)
        self._store = Store(str(job.store), job.key, None)
        self._requested: dict[tuple[int, int], list[Future[Rollout | None]]] = {}  # By step, round.
        count, self._idle, self._closed = self._rl.workers, SimpleQueue[Worker](), threading.Event()
        first = len(job.config.local_islands) + job.slot * count  # GPUs that follow the islands'.
        theirs = replace(job, corpus=NO_DATA, threads=max(job.threads // count, 1))
        with ThreadPoolExecutor(count) as self._threads, ExitStack() as stack:
            for slot in range(first, first + count):
                self._idle.put(stack.enter_context(closing(Worker(replace(theirs, slot=slot)))))
            stack.callback(self._closed.set)
            stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
            # A site that is behind does not publish: that would rewind other sites' workers.
            if job.config.site.island is None and self._newest() > self._first_round:
                self._publish()
            yield self
            self._count_patches()

    def backward(self, step: int) -> StepResult:
        now, rl = self.diloco.round, self._rl
        self._request_ahead(step, now)
        rollouts = self._await(self._requested[step, now], now)
        self._count_patches()
        if not rollouts:
            logger.warning("step %d is skipped: the store no longer has round %d", step, now)
            return StepResult(0, {})
        groups = [group for _, some in rollouts for group in some]
        answers = [answer for _, some in groups for answer in some]
        tokens = sum(len(answer.tokens) for answer in answers)
        teaching = [group for group in groups if len({answer.reward for answer in group[1]}) > 1]
        self.model.eval()  # Dropout would make the policy differ from the one that sampled.
        for part in batched(teaching, rl.train_prompts):
            with autocast(self.job.config, self.model.device):
                loss = grpo_loss(self.model, part, temperature=rl.temperature, clip=rl.clip)
            (loss / tokens).backward()
        metrics = {
            "train_reward": fmean(answer.reward for answer in answers),
            "teaching_groups": len(teaching) / len(groups),
            "staleness": max(now - round for round, _ in rollouts) / self.job.config.fragments,
        }
        return StepResult(tokens, metrics)

    def evaluate(self) -> float:
        """The mean reward of greedy answers to the held-out prompts."""
        parts = batched(self.job.corpus.held_out, self._rl.rollout_prompts)
        groups = (group for part in parts for group in self._sampler.groups(part, greedy=True))
        return fmean(answer.reward for _, (answer,) in groups)

    def _request_ahead(self, step: int, now: int) -> None:
        """Request samples for every step whose weights exist by now, and drop earlier requests."""
        job, period, lag = self.job, self.job.period, self._rl.staleness * self.job.config.fragments
        train, earlier, self._requested = job.corpus.train, self._requested, {}
        for ahead in range(step, (step // period + lag + 1) * period):
            if (round := now + ahead // period - step // period) >= job.config.last_round:
                break
            rounds, prompts = range(max(round - lag, 0), round + 1), []
            for share, at in self.sites.batches_at(ahead):
                indices = share.indices(len(train), at, job.config.data.batch_size, job.config.seed)
                prompts += [train[index] for index in indices]
            self._requested[ahead, round] = earlier.pop((ahead, round), []) or [
                self._threads.submit(self._roll_out, rounds, part, job.seed(f"{ahead}/{index}"))
                for index, part in enumerate(batched(prompts, self._rl.rollout_prompts))
            ]
        for future in (future for futures in earlier.values() for future in futures):
            future.cancel()

    def _roll_out(self, rounds: range, prompts: Sequence[Prompt], seed: int) -> Rollout | None:
        found = first_of(self._store, rounds, self._rl.timeout, self._is_over)
        worker = self._idle.get()
        try:
            return found and (found.step, worker.roll_out(found.number, prompts, seed))
        finally:
            self._idle.put(worker)

    def _is_over(self) -> bool:
        return self._closed.is_set() or self.stop_requested()

    def _await(self, futures: list[Future[Rollout | None]], now: int) -> list[Rollout]:
        overdue = time.monotonic() + (now > self._first_round) * self._rl.timeout / 4
        for future in futures:
            while not wait([future], timeout=1).done:
                if self.stop_requested():  # The step is taken again after a resume.
                    raise WaitTimeoutError("stopped while waiting for samples")
                # The leader has died with uploads waiting, or an island has rewound the store.
                if time.monotonic() > overdue and self._newest() < now:
                    self._publish()
        return [rollout for future in futures if (rollout := future.result())]

    def _newest(self) -> int:
        return max((manifest.step for manifest in lineage(self._store)), default=-1)

    def _publish(self) -> None:
        with self.diloco.shared_weights():
            self.publisher.publish(self.model, self.diloco.round)
        self.publisher.flush()

    def _count_patches(self) -> None:
        dense = 2 * sum(parameter.numel() for parameter in self.model.parameters())
        for manifest in lineage(self._store):
            if manifest.step <= self.diloco.round:
                self.run_logger.on_publication(Published.of(manifest, dense))


def lineage(store: Store) -> list[Manifest]:
    """The manifests by rising round, without those that a resumed trainer has superseded."""
    found: list[Manifest] = []
    for manifest in reversed(store.manifests().values()):
        if isinstance(manifest, Manifest) and (not found or manifest.step < found[-1].step):
            found.append(manifest)
    return found[::-1]


def first_of(store: Store, rounds: range, seconds: float, give_up: Callable[[], bool]) -> Any:
    """Wait for the manifest of the earliest of the rounds. None if the store is past them all."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (later := [each for each in lineage(store) if each.step >= rounds.start]):
        if give_up() or time.monotonic() > deadline:
            late = f"round {rounds.start} was not published within rl.timeout={seconds:g} s"
            raise WaitTimeoutError(f"{late}; all islands must publish to {store.name}")
        time.sleep(pause := min(pause * 1.2, 1))
    return later[0] if later[0].step in rounds else None
