"""Runs this machine's islands as processes, and ends them together."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess

import torch

from diloco_sparse.training.errors import IslandError, StoppedError
from diloco_sparse.training.job import Event, Failed, Finished, Job, Outcome
from diloco_sparse.training.worker import work

GRACE_SECONDS = 600
"""How long an island has to save its state once it is asked to stop."""

Signals = list[tuple[int, float]]
"""The signals that this process has received, each with its time."""


@dataclass
class _Island:
    job: Job
    process: BaseProcess
    pipe: Connection
    """Open for as long as the process lives."""
    outcome: Outcome | None = None

    def send(self, number: signal.Signals) -> None:
        if not self.pipe.closed and self.process.pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


def run_islands(
    jobs: Sequence[Job], on_event: Callable[[Job, Event], None], signals: Signals
) -> list[Finished]:
    """Returns when all have finished. Raises, once all have ended, if one failed or on a signal."""
    context = _process_context()
    islands: list[_Island] = []
    try:
        for job in jobs:
            pipe, theirs = context.Pipe(duplex=False)
            process = context.Process(target=work, args=(job, theirs), name=job.name)
            process.start()
            theirs.close()
            islands.append(_Island(job, process, pipe))
        first_to_quit = _supervise(islands, on_event, signals)
    finally:
        for island in islands:
            island.send(signal.SIGKILL)
        for island in islands:
            island.process.join()

    finished = [island.outcome for island in islands if isinstance(island.outcome, Finished)]
    if len(finished) == len(islands):
        return finished
    for island in [first_to_quit] if first_to_quit else islands:
        where = f"(its log is {island.job.folder / 'island.log'})"
        if isinstance(island.outcome, Failed):
            raise IslandError(f"{island.job.name}: {island.outcome.reason} {where}")
        if island.outcome is None and not signals:
            raise IslandError(f"{island.job.name} {_death(island.process.exitcode)} {where}")
    raise StoppedError("stopped")


def _supervise(
    islands: list[_Island], on_event: Callable[[Job, Event], None], signals: Signals
) -> _Island | None:
    """Relays events until every island has ended, and returns the one that ended the run."""
    first_to_quit = None
    deadline = None
    while running := [island for island in islands if not island.pipe.closed]:
        ready = wait([island.pipe for island in running], timeout=0.1)
        for island in (island for island in running if island.pipe in ready):
            try:
                event = island.pipe.recv()
            except (EOFError, OSError):
                island.pipe.close()
                if deadline is None and not isinstance(island.outcome, Finished):
                    first_to_quit = first_to_quit or island
                continue
            if isinstance(event, Outcome):
                island.outcome = event
            on_event(island.job, event)

        if deadline is None and (signals or first_to_quit):
            deadline = time.monotonic() + GRACE_SECONDS
            for island in islands:
                island.send(signal.SIGTERM)
        # Wrappers such as `make` can repeat one Ctrl-C at once. A person takes longer.
        insisted = any(n == signal.SIGINT and at > signals[0][1] + 0.5 for n, at in signals)
        if deadline is not None and (insisted or time.monotonic() > deadline):
            break
    return first_to_quit


def _death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


@contextmanager
def noting_signals() -> Iterator[Signals]:
    """Within the block, a signal to stop is only noted, for `run_islands` to act on."""
    noted: Signals = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    earlier = [signal.signal(n, lambda n, _: noted.append((n, time.monotonic()))) for n in numbers]
    try:
        yield noted
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


def _process_context() -> ForkServerContext | SpawnContext:
    """Never a plain fork, which crashes beside a lighthouse's threads."""
    # glibc would hand each step's large buffers back to the kernel, and fault them in again.
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**32))
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    # A fork server pays for the slow imports once, not once for each island of each arm.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [work.__module__, "transformers.masking_utils", "transformers.generation.utils"]
    )
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)  # For the server to inherit.
    forkserver.ensure_running()
    signal.signal(signal.SIGINT, earlier)
    return context
