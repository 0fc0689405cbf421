"""Counts training steps when each is made of calls to several optimizers."""

import torch
from torch.optim import Optimizer

_MISSES = 16
"""After this many steps without the closing optimizer, another one takes its place."""


class StepCounter:
    """Learns which optimizer closes a training step, so that rounds run between whole steps.

    The order of the calls is not known beforehand. Any optimizer may also be left out: for a step,
    as `GradScaler` does after an overflow, or for good, if its parameters get no gradient.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._never_called = set(optimizers)
        self._closer: Optimizer | None = None
        self._replaced: Optimizer | None = None
        """A closer that was given up on. It may only be slow, as a GAN's generator is."""
        self._allowed_misses = _MISSES
        self._open_step: list[Optimizer] = []
        """The optimizers that have been called in the step that is under way."""
        self._unclosed = 0
        """How many steps have gone by without a call of the closer."""
        self._backlog = 0
        """Steps that went by while no optimizer closed them, to be counted with the next."""
        self._graph_nodes = _graph_nodes()
        self._since_forward: set[Optimizer] = set()
        """The optimizers that have been called since the last forward pass."""

    def count(self, optimizer: Optimizer) -> int:
        """Note a call of `optimizer.step()`, and return how many training steps it closes."""
        first_call = optimizer in self._never_called
        self._never_called.discard(optimizer)
        if self._follows_closer(optimizer):
            self._closer = optimizer  # The old closer has counted this training step already.
            return 0
        if optimizer in self._open_step:
            self._note_unclosed_step()
        if optimizer is self._replaced:
            self._closer, self._replaced = optimizer, None
            self._allowed_misses *= _MISSES
        if first_call and not self._never_called:
            self._closer = optimizer
        if optimizer is not self._closer:
            self._open_step.append(optimizer)
            return 0
        steps = 1 + self._backlog
        self._open_step, self._unclosed, self._backlog = [], 0, 0
        return steps

    def _follows_closer(self, optimizer: Optimizer) -> bool:
        """Whether this call comes after the closer's, on the gradients of the same forward pass."""
        if (nodes := _graph_nodes()) != self._graph_nodes:
            self._graph_nodes, self._since_forward = nodes, set()
        follows = self._closer in self._since_forward and optimizer not in self._since_forward
        self._since_forward.add(optimizer)
        return follows

    def _note_unclosed_step(self) -> None:
        """An optimizer is called a second time, so a step has ended without the closer."""
        self._unclosed += 1
        if self._closer is None or self._unclosed >= self._allowed_misses:
            self._replaced, self._closer = self._closer, self._open_step[-1]
            self._backlog, self._unclosed = self._backlog + self._unclosed, 0
        self._open_step = []


def _graph_nodes() -> int:
    """How many nodes autograd has made on this thread. Every training forward pass adds some."""
    return torch._C._autograd._get_sequence_nr()
