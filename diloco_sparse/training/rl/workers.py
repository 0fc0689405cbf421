"""Rollout workers that follow the store, and their pool, which replaces any that fails."""

import logging
import multiprocessing
import signal
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import torch

from diloco_sparse import DiLoCoError, Follower
from diloco_sparse.patches.models.saved import SavedView
from diloco_sparse.patches.sync.live import Changed
from diloco_sparse.training.config.errors import RolloutError, one_line, with_type
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import load_model, pick_device, uses_bf16
from diloco_sparse.training.inputs.prompts import Prompt
from diloco_sparse.training.rl.grpo import Group, Sampler
from diloco_sparse.training.runtime.process import cause_of_death, exit_with_parent
from diloco_sparse.wire.keys import NO_KEY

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

    def _load(self, changes: list[Changed]) -> None:
        # A snapshot names every tensor, and a stopped run's store may have the names of release 1.
        names = {change.name for change in changes}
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
