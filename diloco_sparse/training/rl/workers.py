"""A pool of rollout workers, which replaces any that dies or freezes."""

import logging
import multiprocessing
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from diloco_sparse.training.config.errors import RolloutError
from diloco_sparse.training.rl.rollout import Request, Rollout, Setup, serve
from diloco_sparse.training.runtime.process import cause_of_death

logger = logging.getLogger(__name__)

_TRIES = 3
"""How many workers may be lost on one request before it is given up."""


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
