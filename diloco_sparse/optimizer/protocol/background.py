"""Runs an attempt at a round behind the inner steps, for `fragment_sync_delay`."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.protocol.attempt import Attempt

_GRACE = 5.0
"""How many seconds `pause` waits for the thread."""
_RELAXED_CAPTURE = 2


class Background:
    """At most one attempt on another thread."""

    def __init__(self) -> None:
        self._future: Future[Attempt] | None = None

    def start(self, work: Callable[[], Attempt]) -> None:
        """Start `work`, unless an attempt is running or has a result waiting."""
        if self._future is not None:
            return
        future = self._future = Future[Attempt]()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def run() -> None:
            try:
                if gpu is not None:  # Each thread has its own current device.
                    torch.cuda.set_device(gpu)
                    _spare_graph_captures()
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="diloco-sparse-round", daemon=True).start()

    def result(self) -> Attempt | None:
        """Wait for the attempt, if one was started."""
        attempt = None if self._future is None else self._future.result()
        self._future = None
        return attempt

    def pause(self, deadline: Deadline) -> None:
        """Stop an attempt that is still waiting for islands.

        One that has met the others is left to end and is kept, because they may commit it.
        """
        if (future := self._future) is not None:
            deadline.interrupted = True
            ended = bool(wait([future], _GRACE).done)
            if ended and (future.exception() or not future.result().met):
                self._future = None
        deadline.interrupted = False


def _spare_graph_captures() -> None:
    """By default, a wait on any thread spoils a CUDA graph that the training thread captures."""
    if torch.version.cuda:
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
