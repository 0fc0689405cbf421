"""Gives each of this machine's ranks a process and its `Job`, and ends them together."""

import logging
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import xxhash
from rich.console import Console
from rich.progress import Progress

from diloco_recipes.corpus import Corpus
from diloco_recipes.errors import StoppedError, describe, system_cause
from diloco_recipes.network import has_torchft, serve_lighthouse, under_torchrun
from diloco_recipes.schema import Config
from diloco_sparse import DiLoCoError, WaitTimeoutError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import start_daemon

_GRACE_SECONDS = 600
"""How long an island has to save its state once it is asked to stop."""
_ORPHAN_SECONDS = 20
"""How long a rank may outlive a failed rank of its island. Under NCCL it would hang for ever."""
_AGREEMENT_SECONDS = 20
"""How long a rank waits, after an unexpected error, for the other ranks to reach the same point."""

OnStep = Callable[[int, float | None], None]  # It takes a step's number, and its loss or reward.
Main = Callable[["Job", OnStep], str]
Serve = Callable[["Job", Connection], None]


@dataclass(frozen=True)
class Job:
    """Everything that one rank's process needs in order to train."""

    config: Config
    corpus: Corpus
    key: bytes | None = field(repr=False)
    run_folder: Path
    pooled_curve: Mapping[int, float] = field(default_factory=dict)  # The results to beat, by step.
    index: int = 0  # The island's index in `config.islands`, which picks its shard of the data.
    rank: int = 0  # The process's rank within the island. Rank 0 writes the island's records.
    slot: int = 0  # The process's index on this machine, which picks its GPU.
    threads: int = 1
    lighthouse: str | None = None  # That of local islands. Without one they share a process group.
    rendezvous: str | None = None  # The folder in which process groups form, unless under torchrun.

    @property
    def name(self) -> str:
        return self.config.island_names[self.index]

    @property
    def label(self) -> str:
        return self.name if self.config.ranks == 1 else f"rank {self.rank} of {self.name}"

    @property
    def folder(self) -> Path:
        return self.run_folder / "islands" / self.name

    @property
    def log(self) -> Path:
        return self.folder / (f"rank-{self.rank}.log" if self.rank else "island.log")

    @property
    def leads(self) -> bool:
        """Whether this is the first of this machine's islands, which saves the model."""
        return self.name == self.config.local_islands[0]

    @property
    def steps_per_round(self) -> int:
        return self.config.steps_per_round(self.index)

    @property
    def period(self) -> int:
        """Inner steps from one fragment's sync to the next one's."""
        return self.steps_per_round // self.config.fragments

    @property
    def store(self) -> str | None:
        """Where rounds are published. Rollout workers need a store, so RL has one by default."""
        own = str(self.run_folder / "store") if self.config.rl.reward else None
        return self.config.publish or own

    def seed(self, purpose: object) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.config.seed}/{self.index}/{purpose}".encode())


class Reasons(NamedTuple):
    signalled: bool
    failure: str
    only_waited: bool  # Whether the failure was a wait that outlasted `max_wait`.


class Halt:
    """Records one rank's stop signal and first failure.

    Raising at once could interrupt a commit, or leave the island's other ranks in a collective.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks, self._signalled = ranks, False
        self._failure, self._only_waited = "", False

    def catch_sigterm(self, interrupt: Callable[[], None]) -> None:
        """Record SIGTERM from now on, and call `interrupt` to end any wait for other islands."""

        def take_note(*_: object) -> None:
            self._signalled = True
            interrupt()

        signal.signal(signal.SIGTERM, take_note)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Record an error in the block, and do not raise it."""
        try:
            yield
        except Exception as error:
            self._note(error)

    def attempt(self, stage: Callable[[], object]) -> bool:
        """Run a stage on every rank, record any error, and return whether it passed on all."""
        try:
            stage()
        except Exception as error:
            self._note(error)
            # All ranks raise a DiLoCoError together, or at a stage's end. After any other error,
            # the rest may be in a collective that only this process's exit will end.
            patience = None if isinstance(error, DiLoCoError) else _AGREEMENT_SECONDS
            agreed = futures.ThreadPoolExecutor().submit(self._passed_on_all_ranks, False)
            if not futures.wait([agreed], patience).done or agreed.exception():
                raise
            return False
        return self._passed_on_all_ranks(True)

    def reasons(self) -> Reasons:
        """Combine the reasons of all the island's ranks. All ranks call this together."""
        own = Reasons(self._signalled, self._failure, self._only_waited)
        gathered = self._ranks.all_gather(own, Reasons)
        first = next((rank for rank in gathered if rank.failure), own)
        return first._replace(signalled=any(rank.signalled for rank in gathered))

    def requested(self) -> bool:
        return any(self.reasons())

    def _note(self, error: Exception) -> None:
        logging.error("the island must stop", exc_info=error)  # A print would raise on a full disk.
        if not self._failure:
            self._failure, self._only_waited = describe(error), isinstance(error, WaitTimeoutError)

    def _passed_on_all_ranks(self, passed: bool) -> bool:
        # No other gather carries a list of booleans, so a rank in another cannot mistake this one.
        return all(map(all, self._ranks.all_gather([passed], list[bool])))


@dataclass
class Stop:
    """Whether the command has been asked to stop, and why."""

    cause: Exception | None = None
    at_once: bool = False


@dataclass
class _Rank:
    job: Job
    process: BaseProcess
    pipe: Connection  # It carries log records, steps and the outcome, and closes at the exit.
    outcome: str | Exception | None = None
    kill_at: float = math.inf


@contextmanager
def noting_signals() -> Iterator[Stop]:
    """Record stop signals during the block, for `launch` to act on."""
    stop, times = Stop(), list[float]()

    def take_note(number: int, _: object) -> None:
        times.append(time.monotonic())
        stop.cause = stop.cause or StoppedError("stopped")
        # A second Ctrl-C kills the ranks, unless it comes at once: `make` repeats the first.
        stop.at_once |= number == signal.SIGINT and times[-1] > times[0] + 0.5

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # For nohup.
                stack.callback(signal.signal, number, signal.signal(number, take_note))
        yield stop


@contextmanager
def local_jobs(job: Job) -> Iterator[list[Job]]:
    """Yield a copy of `job` for each rank that this command starts, while they can meet."""
    config = job.config
    with ExitStack() as stack:
        if not config.between_sites and has_torchft():
            url = stack.enter_context(serve_lighthouse("127.0.0.1:0", config.min_islands))
            job = replace(job, lighthouse=url)
        islands = [config.island_names.index(name) for name in config.local_islands]
        if under_torchrun(config):
            places = {int(os.environ["LOCAL_RANK"]): (islands[0], int(os.environ["RANK"]))}
        else:
            places = dict(enumerate((i, rank) for i in islands for rank in range(config.ranks)))
            job = replace(job, rendezvous=stack.enter_context(tempfile.TemporaryDirectory()))
        job = replace(job, threads=max(torch.get_num_threads() // len(places), 1))
        yield [replace(job, slot=slot, index=i, rank=rank) for slot, (i, rank) in places.items()]


def launch(main: Main, job: Job, console: Console, stop: Stop | None = None) -> dict[str, str]:
    """Call `main` on each rank, and return its result by island, or raise why the run ended."""
    context, ranks = process_context(), list[_Rank]()
    with local_jobs(job) as jobs, ExitStack() as stack:
        stop = stop or stack.enter_context(noting_signals())
        for each in jobs:
            process, pipe = start_process(context, partial(_work, main), each)
            stack.callback(process.join)
            stack.callback(process.kill)
            ranks.append(_Rank(each, process, pipe))
        columns: Any = *Progress.get_default_columns(), "{task.fields[note]}"
        bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        ended_first = _supervise(ranks, stack.enter_context(bars), stop)
    results = [(rank.job.name, rank.outcome) for rank in ranks if isinstance(rank.outcome, str)]
    if len(results) == len(ranks):
        return dict(results)
    # A signal kills a rank that is still starting up. That is why its island's others then fail.
    cut_short = {rank.job.name for rank in ranks if rank.outcome is None}
    suspects = ended_first or [rank for rank in ranks if rank.job.name not in cut_short]
    for rank in sorted(suspects, key=lambda rank: rank.outcome is not None):
        label, log = rank.job.label, f"(its log is {rank.job.log})"
        if rank.outcome is None:
            raise DiLoCoError(f"{label} {cause_of_death(rank.process.exitcode)} {log}")
        if isinstance(rank.outcome, DiLoCoError):
            raise type(rank.outcome)(f"{label}: {rank.outcome} {log}")
    raise stop.cause or StoppedError("stopped")


def process_context() -> Any:
    """The way to start ranks. It is never a plain fork, which crashes beside lighthouse threads."""
    # glibc would hand each step's large buffers back to the kernel, and fault them in again.
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**32))
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # A fork server pays for the slow start once, not once for each island of each arm.
    forkserver.set_forkserver_preload(["diloco_recipes.experiment", "diloco_recipes.preload"])
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server inherits this.
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, earlier)
    return multiprocessing.get_context("forkserver")


def _show(progress: Progress, job: Job, event: object) -> None:
    """Show a bar for each island, below the first island's log and everyone's warnings."""
    match event:
        case int(step), metric:
            bars = [task.id for task in progress.tasks if task.description == job.name]
            total = job.config.rounds * job.steps_per_round
            note = "" if metric is None else f"{job.config.metric} {metric:.3f}"
            bar = bars[0] if bars else progress.add_task(job.name, total=total, note=note)
            progress.update(bar, completed=step, note=note)
        # The command says once, for all islands, how to upload offline runs.
        case logging.LogRecord(msg=text) if not text.startswith("wandb has no login"):
            if event.levelno >= logging.WARNING:
                speaker = "" if repr(job.name) in text else f"{job.name}: "
                progress.console.print(f"  {speaker}{text}", style="yellow")
            elif job.leads:
                progress.console.print(f"  {text}")


def _supervise(ranks: list[_Rank], progress: Progress, stop: Stop) -> list[_Rank]:
    """Show events until all ranks have ended. Returns those that ended the run early, if any."""
    ended_first, stopping = list[_Rank](), False
    while (running := [rank for rank in ranks if not rank.pipe.closed]) and not stop.at_once:
        wait([rank.pipe for rank in running], timeout=0.1)
        for rank in running:
            _receive(rank, progress, stop)
            if rank.pipe.closed and not stopping and not isinstance(rank.outcome, str):
                ended_first.append(rank)
            if rank.pipe.closed and not isinstance(rank.outcome, str | StoppedError):
                for other in (other for other in running if other.job.name == rank.job.name):
                    other.kill_at = min(other.kill_at, time.monotonic() + _ORPHAN_SECONDS)
            if time.monotonic() > rank.kill_at:
                rank.process.kill()
        if not stopping and (stop.cause or ended_first):
            stopping = True
            for rank in running:
                rank.kill_at = min(rank.kill_at, time.monotonic() + _GRACE_SECONDS)
                rank.process.terminate()
    return ended_first


def _receive(rank: _Rank, progress: Progress, stop: Stop) -> None:
    """Read all pending events, so that a death is noticed before the failures that it causes."""
    while rank.pipe.poll():
        try:
            event = rank.pipe.recv()
        except (EOFError, OSError):
            rank.pipe.close()
            rank.process.join()
            return
        try:
            if isinstance(event, str | Exception):
                rank.outcome = event
            elif rank.job.rank == 0:
                _show(progress, rank.job, event)
        except (Exception, SystemExit) as error:  # rich exits if its pipe is closed.
            stop.cause = stop.cause or DiLoCoError(f"stopped: cannot print ({system_cause(error)})")


def _work(main: Main, job: Job, launcher: Connection) -> None:
    # A terminal signals the whole process group. The launcher answers by sending SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lock = threading.Lock()

    def send(event: object) -> None:
        with lock:
            launcher.send(event)

    try:
        job.folder.mkdir(parents=True, exist_ok=True)
        sys.stdout = sys.stderr = log = job.log.open("a", buffering=1, encoding="utf-8")
        for descriptor in (1, 2):  # Native code writes to these.
            os.dup2(log.fileno(), descriptor)
        logging.basicConfig(stream=log, format="%(asctime)s %(name)s: %(message)s", force=True)
        for logger in map(logging.getLogger, ("diloco_sparse", "diloco_recipes")):
            logger.setLevel(logging.INFO)
            logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=send)))
        send(main(job, lambda *step: send(step)))
    except StoppedError as stopped:
        send(stopped)
    except Exception as error:
        logging.exception("the island failed")
        kind = WaitTimeoutError if isinstance(error, WaitTimeoutError) else DiLoCoError
        send(kind(describe(error)))
    os._exit(0)  # Join no thread: torchft may be waiting for a quorum that will never come.


def start_process(context: Any, serve: Serve, job: Job) -> tuple[BaseProcess, Connection]:
    """Call `serve` in a process that exits when this one does, and return it with its pipe."""
    pipe, theirs = context.Pipe()
    process = context.Process(target=_child, args=(serve, job, theirs), name=job.label)
    with theirs:
        process.start()
    return process, pipe


def _child(serve: Serve, job: Job, pipe: Connection) -> None:
    parent: Any = multiprocessing.parent_process()
    start_daemon(parent.join).add_done_callback(lambda _: os._exit(1))  # It may have been killed.
    torch.set_num_threads(job.threads)
    serve(job, pipe)


def cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"
