"""Watches the inner optimizers, and calls back once for each real step."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from diloco_sparse import shards
from diloco_sparse.kernels import device

_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__


class Inner:
    """A step is a call of `step()`. With several optimizers it ends with the one called last."""

    def __init__(
        self, optimizers: Sequence[Optimizer], before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        self._optimizers = [_unwrap(optimizer) for optimizer in optimizers]
        self._before, self._after = before, after
        self._unseen = list(self._optimizers)
        """Shrinks to the optimizer that ends a step."""
        self._hooks: list[RemovableHandle] = []

    def attach(self) -> None:
        if self._hooks:
            raise RuntimeError("this SparseDiLoCo is already in use by a `with` block")
        for optimizer in self._optimizers:
            self._hooks += [
                optimizer.register_step_pre_hook(torch.compiler.disable(self._pre_hook)),
                optimizer.register_step_post_hook(torch.compiler.disable(self._post_hook)),
            ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def scrub(self, start: int = 0, stride: int = 1) -> bool:
        """Zero each parameter's state that is not finite, in a slice of them. True if any was."""
        states = [
            [value for value in state.values() if torch.is_tensor(value)]
            for optimizer in self._optimizers
            for state in list(optimizer.state.values())[start::stride]
        ]
        pairs = [(state, tensor) for state in states for tensor in state]
        finite = device.fetch(
            [shards.local(tensor.sum(dtype=torch.float32).isfinite()) for _, tensor in pairs]
        )
        for (state, _), sound in zip(pairs, finite, strict=True):
            for tensor in [] if sound else state:
                tensor.zero_()
        return not all(finite)

    def squared_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        """Adam's running mean of it, or for other optimizers the last step's."""
        for optimizer in self._optimizers:
            mean = optimizer.state.get(parameter, {}).get("exp_avg_sq")
            if type(mean) is type(parameter.data) and mean.shape == parameter.shape:
                return shards.local(mean)
        gradient = parameter.grad
        return (
            None if gradient is None or gradient.is_sparse else shards.local(gradient).float() ** 2
        )

    def _pre_hook(self, *_: object) -> None:
        self._before()

    def _post_hook(self, optimizer: Optimizer, *_: object) -> None:
        if _is_nested(optimizer):
            return
        if self._unseen == [optimizer]:
            self._after()
        elif optimizer in self._unseen:
            self._unseen.remove(optimizer)


def _unwrap(optimizer: Optimizer) -> Optimizer:
    """Accelerate's and Lightning's wrappers have no hooks. They step an optimizer that does."""
    while "_optimizer_step_post_hooks" not in vars(optimizer):
        if not isinstance(wrapped := getattr(optimizer, "optimizer", None), Optimizer):
            kind = type(optimizer).__name__
            raise ValueError(f"inner_optimizer is a {kind}, which runs no step hooks to count by")
        optimizer = wrapped
    return optimizer


def _is_nested(optimizer: Optimizer) -> bool:
    """Whether this hook fires for a subclass's `super().step()`.

    The stack is asked, because a counter would stay raised for good after a step that threw.
    """
    frame, calls = inspect.currentframe(), 0
    while frame is not None:
        calls += frame.f_code is _RUNS_HOOKS and frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return calls > 1
