"""Hooks into the inner optimizers to count their steps, and looks after their state."""

import gc
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from diloco_sparse import shards
from diloco_sparse.kernels import device
from diloco_sparse.optimizer import arguments

_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__
_DECAYS_BY_RATE = re.compile(r"(Paged)?(AdamW|Lion)|SGD$")
_KEEPS_STEPS = re.compile("master|kahan|compensation|stochastic")
_SCHEDULE_FREE_COPIES = frozenset("xyz")
_MISSES = 16
"""After this many steps without the closing optimizer, another one takes its place."""
_WATCHED = 2
"""For this many steps a scheduler is watched, to tell one that steps by batch from one by epoch."""
_graph_nodes = torch._C._autograd._get_sequence_nr
"""How many nodes autograd has made on this thread. Every training forward pass adds some."""


class Inner:
    """The inner optimizers of one island.

    Some keep copies of the weights in their state, from which they rewrite the parameters. Those
    with master weights do so in each step, and schedule-free ones in `eval()` and `train()` too.
    """

    def __init__(self, given: Optimizer | Sequence[Optimizer]) -> None:
        self.given = arguments.optimizers("inner_optimizer", given)
        self._optimizers = list(map(_unwrap, self.given))
        self._schedule_free: list[Any] = list(filter(_is_schedule_free, self._optimizers))
        self.rewrites_weights = bool(self._schedule_free)
        """Whether an optimizer may change the parameters outside its steps."""
        self._counter = StepCounter(self._optimizers)
        self.schedules = Schedules(self._optimizers)
        self._hooks: list[RemovableHandle] = []

    def attach(self, before: Callable[[], None], after: Callable[[int, Optimizer], None]) -> None:
        """Run these around every call of `step()`. `after` is told how many steps that closed."""
        if self._hooks:
            raise RuntimeError("this SparseDiLoCo is already in use by a `with` block")

        def pre_hook(*_: object) -> None:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "an optimizer step that a CUDA graph replays cannot start a round; capture "
                    "the forward and backward passes, and call step() outside the graph"
                )
            before()

        def post_hook(optimizer: Optimizer, *_: object) -> None:
            if not _is_nested(optimizer):
                after(self._counter.count(optimizer), optimizer)

        for optimizer in self._optimizers:
            self._hooks += [
                optimizer.register_step_pre_hook(torch.compiler.disable(pre_hook)),
                optimizer.register_step_post_hook(torch.compiler.disable(post_hook)),
            ]

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def fetch(self) -> None:
        """Bring the model up to date, if it only stands in for the weights that are trained."""

    def store(self, *, frozen: bool = False) -> None:
        """Pass on what has been written to such a model, with `frozen` to all of its parameters."""

    def scrub(self, start: int = 0, stride: int = 1) -> bool:
        """Reset non-finite state in a slice of the parameters, and return whether there was any."""
        tensors = [
            (optimizer, parameter, value)
            for optimizer in self._optimizers
            for parameter, state in islice(optimizer.state.items(), start, None, stride)
            if isinstance(state, dict)  # MADGRAD keeps a step count beside the parameters' states.
            for value in state.values()
            if torch.is_tensor(value) and value.is_floating_point()
        ]
        sums = device.fetch([_plain(value).sum(dtype=torch.float32) for *_, value in tensors])
        broken = [each for each, total in zip(tensors, sums, strict=True) if not total.isfinite()]
        for optimizer, parameter, _ in broken:
            _reset(optimizer, parameter)
        return bool(broken)

    def reset(self) -> None:
        """Forget the gradients so far, which may have been garbage."""
        for optimizer in self._optimizers:
            # A schedule-free optimizer could not correct the bias of a new second moment.
            if optimizer not in self._schedule_free:
                for parameter in filter(torch.is_tensor, list(optimizer.state)):
                    _reset(optimizer, parameter)

    def second_moments(self) -> Callable[[nn.Parameter], Tensor | None]:
        """What gives each parameter's second moment. All ranks call this together."""
        return self._second_moment

    def _second_moment(self, parameter: nn.Parameter) -> Tensor | None:
        """Adam's running mean of the squared gradient, if the optimizer keeps one."""
        for optimizer in self._optimizers:
            mean = optimizer.state.get(parameter, {}).get("exp_avg_sq")
            if torch.is_tensor(mean) and mean.shape == parameter.shape:
                return _plain(mean)
        return None

    def trained(self) -> list[Tensor]:
        """All that the optimizers step. A master copy may have a gradient without requiring one."""
        held = (p for each in self._optimizers for g in each.param_groups for p in g["params"])
        return [p for p in held if p.requires_grad or p.grad is not None]

    def rates(self) -> dict[nn.Parameter, float]:
        """Each parameter's learning rate. Some optimizers choose their own, and state none."""
        rates: dict[nn.Parameter, float] = {}
        for group in (group for each in self._optimizers for group in each.param_groups):
            if group.get("lr") is not None:
                rates |= dict.fromkeys(group["params"], float(group["lr"]))
        return rates

    def top_rate(self) -> float:
        return max(self.rates().values(), default=1.0)

    def keeps_small_steps(self) -> bool:
        """Whether a master copy, a Kahan sum or stochastic rounding saves what rounds away."""
        tables = (t for each in self._optimizers for t in (vars(each), *each.state.values()))
        items = (item for table in tables if isinstance(table, dict) for item in table.items())
        return any(_KEEPS_STEPS.search(k) for k, v in items if v is True or torch.is_tensor(v))

    def muon_parameters(self) -> frozenset[nn.Parameter]:
        """What Muon trains. Optimizers that join it to Adam mark their groups with `use_muon`."""
        return frozenset(
            parameter
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if group.get("use_muon", "muon" in type(optimizer).__name__.lower())
            for parameter in group["params"]
        )

    def rebase(self) -> None:
        """Start the optimizers' copies of the weights again from the model's."""
        for parameter, copy in self._weight_copies():
            copy.copy_(parameter)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Move the optimizers' copies of the weights as far as this block moves the model's."""
        with ExitStack() as afterwards:
            for parameter, copy in self._weight_copies():
                copy.sub_(parameter)
                afterwards.callback(copy.add_, parameter)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within this block `eval()` does nothing, and afterwards the mode is as it was."""
        with ExitStack() as afterwards:
            for group in (group for each in self._schedule_free for group in each.param_groups):
                afterwards.callback(group.update, train_mode=group["train_mode"])
                group["train_mode"] = False
            yield

    def _weight_copies(self) -> Iterator[tuple[Tensor, Tensor]]:
        for optimizer in self._optimizers:
            keys = _SCHEDULE_FREE_COPIES if optimizer in self._schedule_free else ()
            for parameter, state in optimizer.state.items():
                for key, copy in state.items() if isinstance(state, dict) else ():
                    master = "master" in key and torch.is_tensor(copy) and copy.is_floating_point()
                    if key in keys or (master and copy.shape == parameter.shape):
                        yield shards.local(parameter), shards.local(copy)


def decay_rates(optimizer: Optimizer) -> Iterator[tuple[nn.Parameter, float]]:
    """The share of each parameter that weight decay took in the optimizer's last step.

    Only those that are known to take `lr * weight_decay` count. Decay that is missed passes for
    learning, which does little harm, but one that is overstated would make the weights grow.
    """
    known = any(_DECAYS_BY_RATE.match(kind.__name__) for kind in type(optimizer).__mro__)
    for group in () if _is_schedule_free(optimizer) else optimizer.param_groups:
        if group.get("weight_decay") and (known or group.get("decoupled_weight_decay")):
            rate = float(group["lr"]) * float(group["weight_decay"])
            # In 16 bits, a step of decay rounds away.
            yield from ((p, rate) for p in group["params"] if p.grad is not None and p.itemsize > 2)


def _is_schedule_free(optimizer: Optimizer) -> bool:
    return "train_mode" in optimizer.defaults


def _plain(state: Tensor) -> Tensor:
    """This rank's part of a state tensor. One that torchao has quantized is expanded."""
    part = state if type(state) is Tensor and not state.requires_grad else shards.local(state)
    return part if type(part) is Tensor else part.dequantize()


def _reset(optimizer: Optimizer, parameter: Tensor) -> None:
    """Return one parameter's state to what it is before the first step."""
    from_torch = any(
        kind is not Optimizer and kind.__module__.startswith("torch.optim.")
        for kind in type(optimizer).__mro__
    )
    # Zero is the start of torch's own state, and keeps the keys that a checkpoint expects.
    # Other optimizers may keep code books or copies of the weights, and build their state anew.
    if not from_torch:
        optimizer.state.pop(parameter, None)
        return
    for value in filter(torch.is_tensor, (state := optimizer.state[parameter]).values()):
        shards.local(value).zero_()
    if type(state.get("step")) is int:  # DeepSpeed's Adams count their steps in an int.
        state["step"] = 0


def _unwrap(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper, which itself runs no hooks."""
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
    stack = traceback.walk_stack(inspect.currentframe())
    steps = (frame for frame, _ in stack if frame.f_code is _RUNS_HOOKS)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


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


class Schedules:
    """Steps each scheduler as often as an island's missed rounds would have, unless one has."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers
        self._skipped = self._watched = 0
        self._starts: dict[LRScheduler, int] = {}

    def follow(self, missed: int, position: int) -> None:
        """Call this after each step, with the steps that were missed and those of the whole run."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        if self._skipped and any((group.get("lr") or 0) < 0 for group in groups):
            cure = "end the loop by diloco.round, or give plan() the steps that are left"
            raise RuntimeError(f"a schedule that caught up with the run has passed its end: {cure}")
        if missed <= self._skipped:
            return
        if not self._watched:
            self._starts = {scheduler: scheduler.last_epoch for scheduler in self._schedulers()}
        self._watched += 1
        if self._watched > _WATCHED:
            for scheduler, start in self._starts.items():
                pace = (scheduler.last_epoch - start) // _WATCHED
                lag = pace * (position - 1) - scheduler.last_epoch  # This step's call is to come.
                for _ in range(min(lag, pace * (missed - self._skipped))):
                    scheduler.step()
            self._skipped, self._watched = missed, 0

    def rewind(self, share: float, taken: int = 0) -> None:
        """Take each scheduler to this share of its steps, or of those `taken`. Some must replay."""
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            group.update({"lr": deepcopy(group["initial_lr"])} if "initial_lr" in group else {})
        for scheduler in self._schedulers():
            parts = scheduler, *getattr(scheduler, "_schedulers", ())
            steps = round(share * (taken or max(getattr(part, "last_epoch", 0) for part in parts)))
            for part in parts:
                part.last_epoch, part._is_initial = -1, True
            scheduler.step()
            for part in parts:
                part._is_initial = False
            for _ in range(steps):
                scheduler.step()

    def _schedulers(self) -> list[LRScheduler]:
        """An optimizer does not refer to its schedulers, so only the garbage collector knows."""
        groups = {id(optimizer.param_groups) for optimizer in self._optimizers}
        kinds: list[type] = [LRScheduler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # A list of all objects would hold the tuples that other threads build, which then fail.
        found = [each for each in gc.get_referrers(*kinds) if LRScheduler in type(each).__mro__]
        own = [each for each in found if id(each.optimizer.param_groups) in groups]
        parts = {part for each in own for part in getattr(each, "_schedulers", ())}
        return [each for each in own if each not in parts and type(each) is not ReduceLROnPlateau]
