"""Runs this machine's islands, with a process for each rank, and ends them together."""

import logging
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from diloco_recipes.corpus import Corpus, Prompts
from diloco_recipes.errors import IslandError, StoppedError, describe, system_cause
from diloco_recipes.island import lighthouse_url
from diloco_recipes.job import (
    Event,
    Failed,
    Finished,
    Job,
    LogEvent,
    Outcome,
    Stopped,
    cause_of_death,
    exit_with_parent,
    find_torchrun,
)
from diloco_recipes.loop import train_island
from diloco_recipes.schema import Config
from diloco_sparse import WaitTimeoutError
from diloco_sparse.keys import NO_KEY


def work(job: Job, launcher: Connection) -> None:
    """Train, send the outcome to the launcher, and exit."""
    # A terminal signals the whole process group. The launcher answers by sending SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    if job.key is None:  # The command has settled this, so the library must not look for a key.
        os.environ["DILOCO_SPARSE_KEY"] = NO_KEY
    torch.set_num_threads(job.threads)
    lock = threading.Lock()

    def emit(event: Event) -> None:
        with lock:
            launcher.send(event)

    outcome: Outcome
    try:
        _redirect_output(job, emit)
        outcome = (job.main or train_island)(job, emit)
    except Exception as error:
        logging.exception("the island failed")
        outcome = Failed(describe(error), only_waited=isinstance(error, WaitTimeoutError))
    emit(outcome)
    # Exit without joining threads: torchft may be waiting for a quorum that will never come.
    os._exit(0)


class _Forwarder(logging.Handler):
    """Sends log records to the launcher."""

    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        # The command prints the hint on `wandb sync` itself, once for all islands.
        if not record.getMessage().startswith("wandb has no login"):
            self._emit(LogEvent(record.levelno, record.getMessage()))


def _redirect_output(job: Job, emit: Callable[[Event], None]) -> None:
    """Send all output to the log file, even native code's, and rank 0's log to the launcher too."""
    job.folder.mkdir(parents=True, exist_ok=True)
    log = job.log.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = log
    logging.basicConfig(stream=log, format="%(asctime)s %(name)s: %(message)s", force=True)
    logger = logging.getLogger("diloco_sparse")
    logger.setLevel(logging.INFO)
    if job.rank == 0:
        logger.addHandler(_Forwarder(emit))


GRACE_SECONDS = 600
"""How long an island has to save its state once it is asked to stop."""
_ORPHAN_SECONDS = 20
"""How long a rank may outlive a failed rank of its island. Under NCCL it would hang for ever."""

Signals = list[tuple[int, float]]
"""The signals that this process has received, each with its time."""


@dataclass
class _Rank:
    """The supervisor's handle on one rank's process."""

    job: Job
    process: BaseProcess
    pipe: Connection
    """The pipe on which the rank sends events. It closes when the process ends."""
    outcome: Outcome | None = None
    deadline: float = math.inf
    """The time at which the process is killed, if it is still running."""

    def send(self, number: signal.Signals) -> None:
        if not self.pipe.closed and self.process.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def receive(self) -> list[Event]:
        """Read all pending events, so that a death is noticed before the failures it causes."""
        events = []
        try:
            while self.pipe.poll():
                events.append(event := self.pipe.recv())
                if isinstance(event, Outcome):
                    self.outcome = event
        except (EOFError, OSError):
            self.pipe.close()
        return events

    def kill_after(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)


def run_islands(
    jobs: Sequence[Job], on_event: Callable[[Job, Event], None], signals: Signals
) -> list[Finished]:
    """Run each job in a process. After a failure or a signal, wait for all to end and raise."""
    context = _process_context()
    ranks: list[_Rank] = []
    print_errors: list[BaseException] = []

    def show(job: Job, event: Event) -> None:
        """Show an event. If printing fails, stop the run in order, so that the islands save."""
        try:
            on_event(job, event)
        except (Exception, SystemExit) as error:  # rich exits if the pipe is closed.
            if not print_errors:
                signals.append((signal.SIGTERM, time.monotonic()))
            print_errors.append(error)

    try:
        for job in jobs:
            pipe, theirs = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(job, theirs), name=job.label)
            process.start()
            theirs.close()
            ranks.append(_Rank(job, process, pipe))
        culprit = _supervise(ranks, show, signals)
    finally:
        for rank in ranks:
            rank.send(signal.SIGKILL)
        for rank in ranks:
            rank.process.join()

    finished = [rank.outcome for rank in ranks if isinstance(rank.outcome, Finished)]
    if len(finished) == len(ranks):
        return finished
    # A signal kills a rank that is still starting up. The failures that this causes in its island
    # are not reported.
    cut_short = {rank.job.name for rank in ranks if rank.outcome is None}
    for rank in [culprit] if culprit else ranks:
        where = f"(its log is {rank.job.log})"
        if isinstance(rank.outcome, Failed) and (culprit or rank.job.name not in cut_short):
            kind = WaitTimeoutError if rank.outcome.only_waited else IslandError
            raise kind(f"{rank.job.label}: {rank.outcome.reason} {where}")
        if rank.outcome is None and not signals:
            raise IslandError(f"{rank.job.label} {cause_of_death(rank.process.exitcode)} {where}")
    if print_errors:
        error = print_errors[0]
        message = f"cannot print ({system_cause(error)}), so the islands saved and stopped"
        raise IslandError(message) from error
    raise StoppedError("stopped")


def _supervise(
    ranks: list[_Rank], on_event: Callable[[Job, Event], None], signals: Signals
) -> _Rank | None:
    """Relay events until all ranks have ended. Returns the one that ended the run early, if any."""
    ended_early: list[_Rank] = []
    stopping = False
    while running := [rank for rank in ranks if not rank.pipe.closed]:
        ready = wait([rank.pipe for rank in running], timeout=0.1)
        for rank in (rank for rank in running if rank.pipe in ready):
            for event in rank.receive():
                on_event(rank.job, event)
            if rank.pipe.closed:
                if not stopping and not isinstance(rank.outcome, Finished):
                    ended_early.append(rank)
                if not isinstance(rank.outcome, Finished | Stopped):
                    for other in (other for other in running if other.job.name == rank.job.name):
                        other.kill_after(_ORPHAN_SECONDS)

        if not stopping and (signals or ended_early):
            stopping = True
            for rank in ranks:
                rank.kill_after(GRACE_SECONDS)
                rank.send(signal.SIGTERM)
        # A second Ctrl-C kills the ranks, unless it comes at once: `make` repeats the first.
        if any(n == signal.SIGINT and at > signals[0][1] + 0.5 for n, at in signals):
            break
        for rank in (rank for rank in running if time.monotonic() > rank.deadline):
            rank.send(signal.SIGKILL)
    # Of ranks that ended together, blame one that died without an outcome.
    return min(ended_early, key=lambda rank: rank.outcome is not None, default=None)


@contextmanager
def noting_signals() -> Iterator[Signals]:
    """Record stop signals during the block, for `run_islands` to act on."""
    noted: Signals = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP.
        numbers.append(signal.SIGHUP)
    earlier = [signal.signal(n, lambda n, _: noted.append((n, time.monotonic()))) for n in numbers]
    try:
        yield noted
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


def _process_context() -> ForkServerContext | SpawnContext:
    """The way to start ranks. It is never a plain fork, which crashes beside lighthouse threads."""
    # glibc would hand each step's large buffers back to the kernel, and fault them in again.
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**32))
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # A fork server pays for the slow start once, not once for each island of each arm.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["diloco_recipes.preload"])
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server inherits this.
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, earlier)
    return context


@contextmanager
def local_jobs(
    config: Config, corpus: Corpus | Prompts, key: bytes | None, folder: Path
) -> Iterator[list[Job]]:
    """Yield a job for each rank that this command starts, while their rendezvous exists."""
    names, torchrun = config.island_names, find_torchrun(config)
    ranks = [torchrun.rank] if torchrun else range(config.ranks)
    here = [(names.index(name), rank) for name in config.local_islands for rank in ranks]
    with lighthouse_url(config) as lighthouse, tempfile.TemporaryDirectory() as stores:
        yield [
            Job(
                config=config,
                corpus=corpus,
                index=index,
                rank=rank,
                slot=torchrun.local_rank if torchrun else slot,
                threads=max(torch.get_num_threads() // len(here), 1),
                lighthouse=lighthouse,
                rendezvous=torchrun or Path(stores),
                run_folder=folder,
                key=key,
            )
            for slot, (index, rank) in enumerate(here)
        ]
