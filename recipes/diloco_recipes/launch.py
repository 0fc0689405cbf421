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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from logging.handlers import QueueHandler
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from types import SimpleNamespace

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from diloco_recipes.errors import IslandError, StoppedError, describe, system_cause
from diloco_recipes.job import Job, OnStep, cause_of_death, exit_with_parent
from diloco_recipes.network import has_torchft, serve_lighthouse, under_torchrun
from diloco_recipes.schema import join_address, split_address
from diloco_sparse import WaitTimeoutError

_GRACE_SECONDS = 600
"""How long an island has to save its state once it is asked to stop."""
_ORPHAN_SECONDS = 20
"""How long a rank may outlive a failed rank of its island. Under NCCL it would hang for ever."""

Main = Callable[[Job, OnStep], str]
"""What a rank's process does."""


@dataclass
class Stop:
    """Whether the command has been asked to stop, and why."""

    cause: Exception | None = None
    since: float = math.inf
    at_once: bool = False

    def ask(self, cause: Exception) -> None:
        self.cause, self.since = self.cause or cause, min(self.since, time.monotonic())


@dataclass
class _Rank:
    job: Job
    process: BaseProcess
    pipe: Connection
    """It carries log records, steps, and last the outcome. It closes when the process ends."""
    outcome: str | Exception | None = None
    deadline: float = math.inf
    """The time at which the process is killed, if it is still running."""


@contextmanager
def noting_signals() -> Iterator[Stop]:
    """Record stop signals during the block, for `launch` to act on."""
    stop = Stop()

    def take_note(number: int, _: object) -> None:
        # A second Ctrl-C kills the ranks, unless it comes at once: `make` repeats the first.
        stop.at_once |= number == signal.SIGINT and time.monotonic() > stop.since + 0.5
        stop.ask(StoppedError("stopped"))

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
        if config.site.lighthouse is not None:
            job = replace(job, lighthouse=join_address(*split_address(config.site.lighthouse)))
        elif config.site.bucket is None and has_torchft():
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


def launch(main: Main, job: Job, console: Console, stop: Stop) -> dict[str, str]:
    """Call `main` in a process for each rank, and return what it gives on each island.

    After a failure or a signal, wait for all to end, and raise one error that names the cause.
    """
    context, ranks = process_context(), list[_Rank]()
    with local_jobs(job) as jobs, ExitStack() as stack:
        for each in jobs:
            pipe, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(main, each, theirs), name=each.label)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            ranks.append(_Rank(each, process, pipe))
        ended_first = _supervise(ranks, stack.enter_context(_Display(console, stop)), stop)
    results = [(rank.job.name, rank.outcome) for rank in ranks if isinstance(rank.outcome, str)]
    if len(results) == len(ranks):
        return dict(results)
    # A signal kills a rank that is still starting up. Its island's other ranks then fail blameless.
    cut_short = {rank.job.name for rank in ranks if rank.outcome is None}
    suspects = ended_first or [rank for rank in ranks if rank.job.name not in cut_short]
    for rank in sorted(suspects, key=lambda rank: rank.outcome is not None):
        label, log = rank.job.label, f"(its log is {rank.job.log})"
        if rank.outcome is None:
            raise IslandError(f"{label} {cause_of_death(rank.process.exitcode)} {log}")
        if isinstance(rank.outcome, IslandError | WaitTimeoutError):
            raise type(rank.outcome)(f"{label}: {rank.outcome} {log}")
    raise stop.cause or StoppedError("stopped")


def process_context() -> ForkServerContext | SpawnContext:
    """The way to start ranks. It is never a plain fork, which crashes beside lighthouse threads."""
    # glibc would hand each step's large buffers back to the kernel, and fault them in again.
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**32))
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # A fork server pays for the slow start once, not once for each island of each arm.
    forkserver.set_forkserver_preload(["diloco_recipes.preload"])
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server inherits this.
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, earlier)
    return multiprocessing.get_context("forkserver")


class _Display(Progress):
    """A bar for each island, below the first island's log and everyone's warnings."""

    def __init__(self, console: Console, stop: Stop) -> None:
        name, note = TextColumn("{task.description}", markup=False), "steps {task.fields[note]}"
        columns = name, BarColumn(), MofNCompleteColumn(), note, TimeRemainingColumn()
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._stop = stop

    def show(self, job: Job, event: object) -> None:
        """If printing fails, the run stops in order, so that the islands save."""
        try:
            match event:
                case int(step), metric:
                    if not (bars := [t.id for t in self.tasks if t.description == job.name]):
                        total = job.config.rounds * job.steps_per_round
                        bars = [self.add_task(job.name, total=total, note="")]
                    note = "" if metric is None else f" {job.config.metric} {metric:.3f}"
                    self.update(bars[0], completed=step, note=note)
                case logging.LogRecord(msg=text) if text.startswith("wandb has no login"):
                    pass  # The command says how to upload, once for all islands.
                case logging.LogRecord(msg=text) if event.levelno >= logging.WARNING:
                    speaker = "" if repr(job.name) in text else f"{job.name}: "
                    self.console.print(f"  {speaker}{text}", style="yellow")
                case logging.LogRecord(msg=text) if job.leads:
                    self.console.print(f"  {text}")
        except (Exception, SystemExit) as error:  # rich exits if the pipe is closed.
            cause = f"cannot print ({system_cause(error)}), so the islands saved and stopped"
            self._stop.ask(IslandError(cause))


def _supervise(ranks: list[_Rank], display: _Display, stop: Stop) -> list[_Rank]:
    """Show events until all ranks have ended. Returns those that ended the run early, if any."""
    ended_first, stopping = list[_Rank](), False
    while (running := [rank for rank in ranks if not rank.pipe.closed]) and not stop.at_once:
        wait([rank.pipe for rank in running], timeout=0.1)
        for rank in running:
            _receive(rank, display)
            if rank.pipe.closed and not isinstance(rank.outcome, str):
                ended_first += [] if stopping else [rank]
            if rank.pipe.closed and not isinstance(rank.outcome, str | StoppedError):
                for other in (other for other in running if other.job.name == rank.job.name):
                    other.deadline = min(other.deadline, time.monotonic() + _ORPHAN_SECONDS)
            if time.monotonic() > rank.deadline:
                rank.process.kill()
        if not stopping and (stop.cause or ended_first):
            stopping = True
            for rank in running:
                rank.deadline = min(rank.deadline, time.monotonic() + _GRACE_SECONDS)
                rank.process.terminate()
    return ended_first


def _receive(rank: _Rank, display: _Display) -> None:
    """Read all pending events, so that a death is noticed before the failures that it causes."""
    try:
        while rank.pipe.poll():
            if isinstance(event := rank.pipe.recv(), str | Exception):
                rank.outcome = event
            elif rank.job.rank == 0:
                display.show(rank.job, event)
    except (EOFError, OSError):
        rank.pipe.close()
        rank.process.join()


def _work(main: Main, job: Job, launcher: Connection) -> None:
    # A terminal signals the whole process group. The launcher answers by sending SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    exit_with_parent()
    torch.set_num_threads(job.threads)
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
        kind = WaitTimeoutError if isinstance(error, WaitTimeoutError) else IslandError
        send(kind(describe(error)))
    os._exit(0)  # Join no thread: torchft may be waiting for a quorum that will never come.
