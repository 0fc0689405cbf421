"""The entry point of a rank's process: its signals, its log file and its pipe to the launcher."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from diloco_sparse import WaitTimeoutError
from diloco_sparse.training.config.errors import describe
from diloco_sparse.training.island.loop import train_island
from diloco_sparse.training.runtime.job import Event, Failed, Job, LogEvent, Outcome
from diloco_sparse.training.runtime.process import exit_with_parent
from diloco_sparse.wire.keys import NO_KEY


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
