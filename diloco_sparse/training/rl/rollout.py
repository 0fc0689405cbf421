"""A rollout worker: a process that follows the store, and answers its island's requests."""

import logging
import signal
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from diloco_sparse import DiLoCoError, Follower
from diloco_sparse.patches.models.saved import SavedView
from diloco_sparse.patches.sync.live import Changed
from diloco_sparse.training.config.errors import one_line, with_type
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import load_model, pick_device, uses_bf16
from diloco_sparse.training.inputs.prompts import Prompt
from diloco_sparse.training.rl.grpo import Group
from diloco_sparse.training.rl.sampler import Sampler
from diloco_sparse.training.runtime.process import exit_with_parent
from diloco_sparse.wire.keys import NO_KEY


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
