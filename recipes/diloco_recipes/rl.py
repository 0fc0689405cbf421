"""GRPO as an island's task. Workers follow the published weights, and sample ahead of training."""

import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import SimpleQueue
from statistics import fmean
from typing import Any

import torch

from diloco_recipes.corpus import NO_DATA, Prompt, batched
from diloco_recipes.errors import RolloutError, describe
from diloco_recipes.grpo import Group, Sampler, grpo_loss
from diloco_recipes.job import Job, cause_of_death, exit_with_parent
from diloco_recipes.logger import Published, RunLogger
from diloco_recipes.model import autocast, load_model, pick_device, uses_bf16
from diloco_recipes.sites import SiteData
from diloco_recipes.task import StepResult
from diloco_sparse import Follower, Publisher, SparseDiLoCo, WaitTimeoutError
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import Manifest, SavedView, Store

logger = logging.getLogger(__name__)
_TRIES = 3  # How many workers may be lost on one request before it is given up.
Rollout = tuple[int, list[Group]]  # The round whose shared weights gave the samples, and those.


class Policy:
    """A copy of the model that follows the store."""

    def __init__(self, job: Job) -> None:
        if (device := pick_device(job.config, job.slot)).type == "cuda":
            torch.cuda.set_device(device)
        dtype = torch.bfloat16 if uses_bf16(job.config, device) else torch.float32
        self._model = load_model(job.config.model, dtype, text_only=job.config.text_only).to(device)
        self._sampler, self._names = Sampler(job.config, self._model.eval()), set[str]()
        # The follower patches its own copy, because the model may have another dtype.
        self._follower = Follower(str(job.store), self._load, key=job.key or NO_KEY)

    def roll_out(self, publication: int, prompts: Sequence[Prompt], seed: int) -> list[Group]:
        """The arguments determine the samples, so any worker can repeat a lost request."""
        if (held := self._follower.publication) is None or held.number != publication:
            self._follower.update(to=publication)
        torch.manual_seed(seed)
        return self._sampler.groups(prompts)

    def _load(self, changes: list[Any]) -> None:
        # A snapshot names every tensor, and a stopped run's store may have the names of release 1.
        self._names = max({name for name, *_ in changes}, self._names, key=len)
        view = SavedView(self._model, self._names)
        for name, tensor, _ in changes:
            view.tensors[name].copy_(tensor)
        view.write_back()


def _serve(job: Job, island: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A stopping island may still need rollouts.
    exit_with_parent()
    torch.set_num_threads(job.threads)
    policy = None
    while request := island.recv():
        try:
            policy = policy or Policy(job)
            island.send(policy.roll_out(*request))
        except Exception as error:
            logging.exception("the rollout failed")  # Unlike a print, it survives a full disk.
            island.send(RolloutError(f"{describe(error)} (in a rollout worker)"))


class Worker:
    """A `Policy` in a process of its own, which is replaced if it dies or freezes."""

    def __init__(self, job: Job) -> None:
        self._job, self._lock, self._closed = job, threading.Lock(), False
        self._start()

    def roll_out(self, *request: Any) -> list[Group]:
        seconds = self._job.config.rl.timeout
        for tries_left in reversed(range(_TRIES)):
            # Use a timer, not `poll`: a frozen worker can also block `send`, or stop in mid-reply.
            watchdog, start = threading.Timer(seconds, self._process.kill), time.monotonic()
            watchdog.start()
            try:
                self._pipe.send(request)
                if isinstance(reply := self._pipe.recv(), list):
                    return reply
                raise reply
            except (EOFError, OSError):
                late = time.monotonic() - start >= seconds
            finally:
                watchdog.cancel()
            with self._lock:
                self._kill()
                silence = f"gave no answer within rl.timeout={seconds:g} s"
                cause = silence if late else cause_of_death(self._process.exitcode)
                if self._closed or not tries_left:
                    break
                logger.warning("a rollout worker %s; starting another", cause)
                self._start()
        raise RolloutError(f"{_TRIES} rollout workers in a row were lost; the last {cause}")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # The island has threads, and maybe CUDA.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._job, theirs))
        self._process.start()
        theirs.close()

    def _kill(self) -> None:
        self._process.kill()
        self._process.join()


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


@dataclass
class Grpo:
    """A step of round r trains on samples of round r - `rl.staleness`, whichever side is faster.

    A later round, up to r, is used only if the store lacks that one.
    """

    job: Job
    site_data: SiteData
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
        count, self._idle, self._closed = self._rl.workers, SimpleQueue[Worker](), False
        first = len(job.config.local_islands) + job.slot * count  # GPUs that follow the islands'.
        theirs = replace(job, corpus=NO_DATA, threads=max(job.threads // count, 1))
        workers = [Worker(replace(theirs, slot=first + index)) for index in range(count)]
        self._threads = ThreadPoolExecutor(count)
        for worker in workers:
            self._idle.put(worker)
        try:
            # A site that is behind does not publish: that would rewind other sites' workers.
            if job.config.site.island is None and self._newest() > self._first_round:
                self._publish()
            yield self
            self._count_patches()
        finally:
            self._closed = True
            for worker in workers:
                worker.close()
            self._threads.shutdown(cancel_futures=True)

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
        earlier, self._requested = self._requested, {}
        for ahead in range(step, (step // period + lag + 1) * period):
            if (round := now + ahead // period - step // period) >= job.config.last_round:
                break
            rounds, prompts = range(max(round - lag, 0), round + 1), []
            for share, at in job.batches_at(ahead, self.site_data.share):
                prompts += job.corpus.batch(share.island, share.islands, at, share.vacant)
            self._requested[ahead, round] = earlier.pop((ahead, round), []) or [
                self._threads.submit(self._roll_out, rounds, part, job.seed(f"{ahead}/{index}"))
                for index, part in enumerate(batched(prompts, self._rl.rollout_prompts))
            ]
        for future in (future for futures in earlier.values() for future in futures):
            future.cancel()

    def _roll_out(self, rounds: range, prompts: Sequence[Prompt], seed: int) -> Rollout | None:
        seconds = self._rl.timeout
        found = first_of(
            self._store, rounds, seconds, lambda: self._closed or self.stop_requested()
        )
        worker = self._idle.get()
        try:
            return found and (found.step, worker.roll_out(found.number, prompts, seed))
        finally:
            self._idle.put(worker)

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
