"""GRPO as an island's task. It requests samples ahead of time, and trains on them in order."""

import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing.connection import Connection
from queue import SimpleQueue
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import torch

from diloco_recipes.corpus import Prompt, Prompts
from diloco_recipes.errors import RolloutError, one_line, with_type
from diloco_recipes.grpo import Group, Sampler, grpo_loss
from diloco_recipes.job import Job, cause_of_death, exit_with_parent
from diloco_recipes.logger import Published, RunLogger
from diloco_recipes.model import autocast, load_model, pick_device, uses_bf16
from diloco_recipes.schema import Config
from diloco_recipes.sites import SiteData
from diloco_recipes.task import StepResult
from diloco_sparse import (
    DiLoCoError,
    Follower,
    Publication,
    Publisher,
    SparseDiLoCo,
    WaitTimeoutError,
)
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import Manifest, SavedView, Store

logger = logging.getLogger(__name__)

_TRIES = 3
"""How many workers may be lost on one request before it is given up."""


class Setup(NamedTuple):
    """What a rollout worker's process is started with."""

    config: Config
    store: str
    key: bytes | None
    slot: int
    threads: int


class Request(NamedTuple):
    """A request for samples. It determines them fully, so any worker can repeat a lost one."""

    publication: int
    prompts: Sequence[Prompt]
    seed: int


class Rollout(NamedTuple):
    version: int
    """The round whose shared weights gave these samples."""
    groups: list[Group]


class _Policy:
    def __init__(self, setup: Setup) -> None:
        device = pick_device(setup.config, setup.slot)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dtype = torch.bfloat16 if uses_bf16(setup.config, device) else torch.float32
        model = load_model(setup.config.model, dtype, text_only=setup.config.text_only)
        model.to(device).eval()
        self._model, self._sampler = model, Sampler(setup.config, model)
        self._names: set[str] = set()
        # The follower patches its own copy, because the model may have another dtype.
        self._follower = Follower(setup.store, self._load, key=setup.key or NO_KEY)

    def _load(self, changes: list[Any]) -> None:
        # A snapshot names every tensor, and a stopped run's store may have the names of release 1.
        names = {name for name, *_ in changes}
        self._names = names if len(names) >= len(self._names) else self._names
        view = SavedView(self._model, self._names)
        for name, tensor, _ in changes:
            view.tensors[name].copy_(tensor)
        view.write_back()

    def roll_out(self, request: Request) -> Rollout:
        held = self._follower.publication
        if held is None or held.number != request.publication:
            held = self._follower.update(to=request.publication)
        assert held is not None
        torch.manual_seed(request.seed)
        return Rollout(held.step, self._sampler.groups(request.prompts))


def serve(setup: Setup, island: Connection) -> None:
    """Answer each request with a rollout or an error message, until the process is killed."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A stopping island may still need rollouts.
    exit_with_parent()
    torch.set_num_threads(setup.threads)
    policy = None
    while request := island.recv():
        try:
            policy = policy or _Policy(setup)
            island.send(policy.roll_out(request))
        except Exception as error:
            logging.exception("the rollout failed")  # Unlike a print, it survives a full disk.
            ours = isinstance(error, DiLoCoError)
            island.send(one_line(error) if ours else f"a rollout worker raised {with_type(error)}")


class _Lost(Exception):
    """A worker died or froze. The message gives the cause."""


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.start()

    def start(self) -> None:
        # Forking is unsafe: the island has threads, and maybe CUDA.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(self._setup, theirs))
        self._process.start()
        theirs.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def ask(self, request: Request) -> Rollout:
        seconds, late = self._setup.config.rl.timeout, threading.Event()

        def give_up() -> None:
            late.set()
            self._process.kill()

        # Use a timer, not `poll`: a frozen worker can also block `send`, or stop in mid-reply.
        watchdog = threading.Timer(seconds, give_up)
        watchdog.start()
        try:
            self._pipe.send(request)
            reply: Rollout | str = self._pipe.recv()
        except (EOFError, OSError):
            self.kill()
            if late.is_set():
                raise _Lost(f"gave no answer within rl.timeout={seconds:g} s") from None
            raise _Lost(cause_of_death(self._process.exitcode)) from None
        finally:
            watchdog.cancel()
        if isinstance(reply, str):
            raise RolloutError(reply)
        return reply


class Workers:
    """The pool. Several threads may call `roll_out` at once."""

    def __init__(self, setups: Sequence[Setup]) -> None:
        self._all, self._idle = [_Worker(setup) for setup in setups], SimpleQueue[_Worker]()
        self._lock, self.closed = threading.Lock(), False
        for worker in self._all:
            self._idle.put(worker)

    def roll_out(self, request: Request) -> Rollout:
        """Run a request on an idle worker. If that one is lost, replace it and try again."""
        for tries_left in reversed(range(_TRIES)):
            worker = self._idle.get()
            try:
                return worker.ask(request)
            except _Lost as lost:
                cause = str(lost)
                with self._lock:
                    if self.closed or not tries_left:
                        break
                    logger.warning("a rollout worker %s; starting another", cause)
                    worker.start()
            finally:
                self._idle.put(worker)
        raise RolloutError(
            f"{_TRIES} rollout workers in a row were lost over the same prompts; the last {cause}"
        )

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for worker in self._all:
                worker.kill()


T = TypeVar("T")
logger = logging.getLogger(__name__)


class Versions:
    """The versions in a store. A version is the round whose shared weights it holds."""

    def __init__(self, url: str, key: bytes | None) -> None:
        self._store = Store(url, key, None)

    def lineage(self) -> list[Manifest]:
        """The manifests by rising version, without those that a resumed trainer has superseded."""
        found: list[Manifest] = []
        for manifest in reversed(self._store.manifests().values()):
            if isinstance(manifest, Manifest) and (not found or manifest.step < found[-1].step):
                found.append(manifest)
        return found[::-1]

    def first_of(
        self, allowed: range, seconds: float, give_up: Callable[[], bool]
    ) -> Publication | None:
        """Wait for the earliest allowed version. Returns None if the store is past them all."""
        deadline, pause = time.monotonic() + seconds, 0.02
        while not (later := [m for m in self.lineage() if m.step >= allowed.start]):
            if give_up() or time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"round {allowed.start} was not published to {self._store.name} within "
                    f"rl.timeout={seconds:g} s; all islands must publish to the same store"
                )
            pause = min(pause * 1.2, 1)
            time.sleep(pause)
        return later[0].publication if later[0].step in allowed else None


class Grpo:
    """The GRPO objective. A step of round r trains on samples of version r - `rl.staleness`.

    A later version, up to r, is used only if the store lacks that one. So the workers sample for
    the next rounds while the island trains, and yet no result depends on which of them is faster.
    """

    def __init__(
        self,
        job: Job,
        site_data: SiteData,
        model: Any,
        diloco: SparseDiLoCo,
        publisher: Publisher,
        run_logger: RunLogger,
        stop_requested: Callable[[], bool],
    ) -> None:
        assert isinstance(job.corpus, Prompts) and job.store is not None
        self._job, self._model, self._diloco, self._run_logger = job, model, diloco, run_logger
        self._prompts, self._site_data, self._settings = job.corpus, site_data, job.config.rl
        self._publisher, self._stop_requested = publisher, stop_requested
        self._first_round = diloco.round
        self._sampler, self._versions = Sampler(job.config, model), Versions(job.store, job.key)
        count, islands = self._settings.workers, len(job.config.local_islands)
        slots = [islands + job.slot * count + index for index in range(count)]
        threads = max(job.threads // count, 1)
        self._workers = Workers([Setup(job.config, job.store, job.key, s, threads) for s in slots])
        self._threads = ThreadPoolExecutor(count)
        self._requested: dict[tuple[int, int], list[Future[Rollout | None]]] = {}
        """The pending rollouts, by step and by the round that the step will belong to."""

    @contextmanager
    def running(self) -> Iterator["Grpo"]:
        """Take the store back to a local run's checkpoint, and stop the workers after the block."""
        try:
            # A site that is behind does not publish: that would rewind other sites' workers.
            if self._job.config.site.island is None and self._newest() > self._first_round:
                self._publish()
            yield self
            self._count_patches()
        finally:
            self._workers.close()
            self._threads.shutdown(cancel_futures=True)

    def backward(self, step: int) -> StepResult:
        now, settings = self._diloco.round, self._settings
        self._request_ahead(step, now)
        rollouts = self._await(self._requested[step, now])
        self._count_patches()
        if not rollouts:
            logger.warning("step %d is skipped: the store no longer has round %d", step, now)
            return StepResult(0, {})

        groups = [group for rollout in rollouts for group in rollout.groups]
        samples = [sample for group in groups for sample in group.samples]
        tokens = sum(len(sample.answer.tokens) for sample in samples)
        informative = [group for group in groups if group.has_advantage]
        self._model.eval()  # Dropout would make the policy differ from the one that sampled.
        for part in _batched(informative, settings.train_prompts):
            with autocast(self._job.config, self._model.device):
                loss = grpo_loss(
                    self._model, part, temperature=settings.temperature, clip=settings.clip
                )
            (loss / tokens).backward()
        oldest = min(rollout.version for rollout in rollouts)
        metrics = {
            "train_reward": fmean(sample.reward for sample in samples),
            "teaching_groups": len(informative) / len(groups),
            "staleness": (now - oldest) / self._job.config.fragments,
        }
        return StepResult(tokens, metrics)

    def evaluate(self) -> float:
        """The mean reward of greedy answers to the held-out prompts."""
        parts = _batched(self._prompts.held_out, self._settings.rollout_prompts)
        groups = (group for part in parts for group in self._sampler.groups(part, greedy=True))
        return fmean(group.samples[0].reward for group in groups)

    def _await(self, futures: list[Future[Rollout | None]]) -> list[Rollout]:
        now = self._diloco.round
        overdue = time.monotonic() + (now > self._first_round) * self._settings.timeout / 4
        for future in futures:
            while not wait([future], timeout=1).done:
                if self._stop_requested():  # The step is taken again after a resume.
                    raise WaitTimeoutError("stopped while waiting for samples")
                # The leader has died with uploads waiting, or an island has rewound the store.
                if time.monotonic() > overdue and self._newest() < now:
                    self._publish()
        return [rollout for future in futures if (rollout := future.result())]

    def _newest(self) -> int:
        return max((manifest.step for manifest in self._versions.lineage()), default=-1)

    def _publish(self) -> None:
        with self._diloco.shared_weights():
            self._publisher.publish(self._model, self._diloco.round)
        self._publisher.flush()

    def _request_ahead(self, step: int, now: int) -> None:
        """Request samples for every step whose version exists by now, and drop earlier requests."""
        job, config, share = self._job, self._job.config, self._site_data.share
        period, lag = job.period, config.rl.staleness * config.fragments
        earlier, self._requested = self._requested, {}
        for ahead in range(step, (step // period + lag + 1) * period):
            round = now + ahead // period - step // period
            if round >= config.last_round:
                break
            allowed = range(max(round - lag, 0), round + 1)
            batch = [
                prompt
                for whose, at in job.batches_at(ahead, share)
                for prompt in self._prompts.batch(whose.island, whose.islands, at, whose.vacant)
            ]
            self._requested[ahead, round] = earlier.pop((ahead, round), []) or [
                self._threads.submit(self._roll_out, allowed, part, job.seed(f"{ahead}/{index}"))
                for index, part in enumerate(_batched(batch, config.rl.rollout_prompts))
            ]
        for futures in earlier.values():
            for future in futures:
                future.cancel()

    def _roll_out(self, allowed: range, prompts: Sequence[Prompt], seed: int) -> Rollout | None:
        publication = self._versions.first_of(
            allowed, self._settings.timeout, lambda: self._workers.closed or self._stop_requested()
        )
        if publication is None:
            return None
        return self._workers.roll_out(Request(publication.number, prompts, seed))

    def _count_patches(self) -> None:
        dense = 2 * sum(parameter.numel() for parameter in self._model.parameters())
        for manifest in self._versions.lineage():
            if manifest.step <= self._diloco.round:
                self._run_logger.on_publication(Published.of(manifest, dense))


def _batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
