"""The process around one rank: its signals, its log, and its line to the launcher."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from diloco_sparse.training.config.errors import describe
from diloco_sparse.training.island.loop import train_island
from diloco_sparse.training.runtime.job import Event, Failed, Job, Outcome, Said
from diloco_sparse.training.runtime.process import exit_with_parent


def work(job: Job, launcher: Connection) -> None:
    """Trains, sends its outcome and exits."""
    # A terminal signals the whole process group. The launcher answers by sending SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    torch.set_num_threads(job.threads)
    lock = threading.Lock()

    def emit(event: Event) -> None:
        with lock:
            launcher.send(event)

    outcome: Outcome
    try:
        _redirect_output(job, emit)
        outcome = train_island(job, emit)
    except Exception as error:
        logging.exception("the island failed")
        outcome = Failed(describe(error))
    emit(outcome)
    # A thread of torchft's may still be waiting for a quorum that will never come.
    os._exit(0)


class _Forwarder(logging.Handler):
    def __init__(self, emit: Callable[[Event], None]) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        # The command says how to sync wandb once, for all islands.
        if not record.name.endswith(".wandb"):
            self._emit(Said(record.levelno, record.getMessage()))


def _redirect_output(job: Job, emit: Callable[[Event], None]) -> None:
    """Everything goes to the log file, native libraries included. The first rank's is sent on."""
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
