"""Drives the outer optimizer, which was built on the model, over the FP32 anchors."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import SGD, Optimizer

from diloco_sparse.compress.chunks import Layout, Param
from diloco_sparse.errors import MismatchError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.device import Storage
from diloco_sparse.kernels.table import Sgd, Tensors
from diloco_sparse.transport.quorum import OuterSettings, show

_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
SGD_SETTINGS = "dampening", "lr", "maximize", "momentum", "nesterov", "weight_decay"
_MOMENTUM = "momentum_buffer"
_UNKNOWN_GAIN = 10.0
"""The gain that is assumed of an optimizer other than SGD, and the most that is followed."""


class Outer:
    """One outer optimizer and the parameters that it steps, which may span several fragments.

    Its state stays in `optimizer.state`, under the model's parameters, but is FP32 and lies beside
    the anchors. Its step hooks fire and its schedulers see a step, once for each round.

    Without an optimizer, this is the library's own outer step. The islands then do its work before
    they send, and what is left here is the plain mean.
    """

    def __init__(
        self, optimizer: Optimizer | None, params: Sequence[Param], storage: Storage
    ) -> None:
        self.is_own = optimizer is None
        if optimizer is None:
            optimizer = SGD([{"params": [param.parameter for param in params]}], lr=1.0)
        self.optimizer, self._storage = optimizer, storage
        indices = {p: i for i, group in enumerate(optimizer.param_groups) for p in group["params"]}
        for param in params:
            if param.parameter not in indices:
                raise ValueError(
                    f"parameter {param.name!r} is trainable, but its fragment's outer optimizer "
                    "does not hold it"
                )
        self.group_of, self.indices = {param: indices[param.parameter] for param in params}, indices
        self._checked: dict[Layout, tuple[list[int | None], Tensors]] = {}
        """For each fragment, the addresses of its momenta at the last check, and those momenta."""

    def make_room(self, layout: Layout) -> int:
        """Allocate the momentum, and return how many more values the next step may take."""
        if not self.fusable:  # The gradient, as much for temporaries, and at first two moments.
            return sum(param.size * (2 if self._state(param) else 4) for param in layout.params)
        self._momenta(layout)
        return 0

    def describe(self) -> dict[str, str]:
        """The class and its defaults, which every island must agree on."""
        if self.is_own:
            return {"class": "None"}
        defaults = _plain(self.optimizer.defaults)
        return {"class": type(self.optimizer).__name__} | {k: show(v) for k, v in defaults.items()}

    def follow(self, stored: Mapping[str, Any]) -> None:
        """Give up the own outer step for the SGD that a stored run was started with."""
        settings = {key: stored[key] for key in SGD_SETTINGS}
        self.is_own = False
        self.optimizer.defaults.update(settings)
        self.adopt([settings])

    def gains(self, layout: Layout) -> NDArray[np.float64]:
        """By how much an update of each tensor is multiplied, over all later rounds, at most."""

        def gain(group: Mapping[str, Any]) -> float:
            if not isinstance(self.optimizer, SGD):
                return _UNKNOWN_GAIN
            lr = max(float(group["lr"]), float(group.get("initial_lr", 0)))
            return min(max(lr / max(1 - float(group["momentum"]), 1e-6), 1.0), _UNKNOWN_GAIN)

        gains = list(map(gain, self.optimizer.param_groups))
        return np.array([gains[self.group_of[param]] for param in layout.params])

    def settings(self) -> OuterSettings:
        return [_plain(group) for group in self.optimizer.param_groups]

    def adopt(self, settings: OuterSettings) -> None:
        for group, values in zip(self.optimizer.param_groups, settings, strict=True):
            for key, value in _plain(values).items():
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value

    @contextmanager
    def using(self, settings: OuterSettings | None) -> Iterator[None]:
        """Step with other settings, then go back, unless a hook has set new ones meanwhile."""
        own = self.settings()
        if settings is not None:
            self.adopt(settings)
        yield
        if self.settings() == settings:
            self.adopt(own)

    @property
    def fusable(self) -> bool:
        """Whether the commit kernel can take the step."""
        return type(self.optimizer) is SGD and not any(
            group["weight_decay"] or group["dampening"] or group["maximize"]
            for group in self.optimizer.param_groups
        )

    def sgd(self, layout: Layout, divisor: float) -> Sgd:
        """The fused step for a fragment."""
        keys, groups = ("lr", "momentum", "nesterov"), self.optimizer.param_groups
        settings = np.array([[float(group[key]) for key in keys] for group in groups], np.float32)
        table = device.put(settings[[self.group_of[p] for p in layout.params]], layout.device)
        return Sgd(table, self._momenta(layout), divisor)

    def step_fused(self, work: Callable[[], None]) -> None:
        """Run `work` in place of the optimizer's own arithmetic, between its hooks."""
        if self.is_own:
            return work()
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None  # With no gradients, SGD's step does nothing.
            with self.optimizer.register_step_pre_hook(lambda *_: work()):
                self.optimizer.step()
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient

    def step(self, gradients: Mapping[Param, Tensor]) -> None:
        """Take the optimizer's own step on the anchors of these parameters, and no others."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        parameters = [group["params"] for group in groups]
        try:  # Meanwhile the optimizer holds the anchors in place of the parameters.
            for index, group in enumerate(groups):
                group["params"] = [p.anchor for p in gradients if self.group_of[p] == index]
            for param, gradient in gradients.items():
                state[param.anchor], param.anchor.grad = self._state(param), gradient
            self.optimizer.step()
        finally:
            for group, own in zip(groups, parameters, strict=True):
                group["params"] = own
            for param in gradients:
                state[param.parameter] = state.pop(param.anchor, state[param.parameter])
                param.anchor.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "own": self.is_own,
            "settings": self.settings(),
            "state": {param.name: dict(self._state(param)) for param in self.group_of},
        }

    def check_settings(self, settings: OuterSettings) -> None:
        """Refuse settings that `adopt` or the next step would fail on."""
        if len(settings) != len(self.optimizer.param_groups):
            raise MismatchError("the outer optimizer's number of parameter groups differs")
        for own, given in zip(self.settings(), settings, strict=True):
            for key, value in _plain(given).items():
                if isinstance(own.get(key), int | float) and not isinstance(value, int | float):
                    raise MismatchError(f"the outer optimizer's {key} is {value!r}, not a number")

    def check(self, saved: Mapping[str, Any]) -> None:
        if saved.get("own") and not self.is_own:
            raise MismatchError(
                "the state is of a run under the own outer step: pass outer_optimizer=None"
            )
        plain = all(group.keys() == set(SGD_SETTINGS) for group in saved["settings"])
        if self.is_own and not (saved.get("own") or plain):
            raise MismatchError("the state is of a run with an outer optimizer: pass that again")
        self.check_settings(saved["settings"])
        for param in self.group_of:
            if param.name not in saved["state"]:
                raise MismatchError(f"the outer optimizer's state lacks {param.name!r}")
        if self.fusable:
            _require_shapes({p: saved["state"][p.name].get(_MOMENTUM) for p in self.group_of})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Unlike `Optimizer.load_state_dict`, this does not cast to the parameters' dtype."""
        if self.is_own and not saved.get("own"):
            self.follow(saved["settings"][0])
        self.adopt(saved["settings"])
        for param in self.group_of:
            old, state = self._state(param), {}
            for key, value in saved["state"][param.name].items():
                per_weight = _is_per_weight(key, value)
                state[key] = self._copy(value, old.get(key)) if per_weight else copy.deepcopy(value)
            self.optimizer.state[param.parameter] = state

    def _momenta(self, layout: Layout) -> Tensors:
        """A fragment's momenta, fit for a kernel. A hook or a load may have replaced some."""
        state, groups = self.optimizer.state, self.optimizer.param_groups
        moving = [param for param in layout.params if groups[self.group_of[param]]["momentum"]]
        found = (state[param.parameter].get(_MOMENTUM) for param in moving)
        addresses = [None if momentum is None else momentum.data_ptr() for momentum in found]
        if layout not in self._checked or self._checked[layout][0] != addresses:
            self._checked.pop(layout, None)  # Free the old ones first.
            new = [param for param in moving if self._state(param).get(_MOMENTUM) is None]
            parts = self._storage.zeros(sum(sizes := [param.size for param in new])).split(sizes)
            for param, part in zip(new, parts, strict=True):
                state[param.parameter][_MOMENTUM] = part.view(param.shape)
            _require_shapes(held := {param: state[param.parameter][_MOMENTUM] for param in moving})
            addresses = [momentum.data_ptr() for momentum in held.values()]
            self._checked[layout] = addresses, Tensors([*map(held.get, layout.params)])
        return self._checked[layout][1]

    def _state(self, param: Param) -> dict[str, Any]:
        """A parameter's state, moved beside its anchor if the optimizer put it elsewhere."""
        state: dict[str, Any] = self.optimizer.state[param.parameter]
        place = param.anchor.device
        for key, value in state.items():
            if _is_per_weight(key, value):
                form = value.dtype, value.device, value.is_contiguous()
                state[key] = value if form == (torch.float32, place, True) else self._copy(value)
        # These kernels read the step count on the device. Heals and checkpoints bring it elsewhere.
        group = self.optimizer.param_groups[self.group_of[param]]
        counts_on_device = group.get("fused") or group.get("capturable")
        if counts_on_device and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(place, torch.float32)
        return state

    def _copy(self, tensor: Tensor, room: Tensor | None = None) -> Tensor:
        if room is None or room.shape != tensor.shape:
            room = self._storage.zeros(tensor.numel()).view(tensor.shape)
        return room.copy_(tensor)


def _require_shapes(momenta: Mapping[Param, Tensor | None]) -> None:
    for param, momentum in momenta.items():
        if momentum is not None and momentum.shape != param.shape:  # A kernel would overrun it.
            raise MismatchError(f"the outer momentum of {param.name!r} has another shape")


def _is_per_weight(key: str, value: object) -> bool:
    return key != "step" and isinstance(value, Tensor) and value.is_floating_point()


def _plain(group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as comparable Python values. Functions and other objects are left out."""

    def plain(value: Any) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        if hasattr(value, "tolist"):  # A tensor, or a numpy number from a scheduler.
            return plain(value.tolist())
        return value if isinstance(value, int | float | str | None) else None

    return {
        key: plain(value)
        for key, value in sorted(group.items())
        if key not in _NOT_SETTINGS and (value is None or plain(value) is not None)
    }
