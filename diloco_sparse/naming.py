"""A model's tensors and settings by name, without wrappers such as DDP or `torch.compile`."""

import copy
import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from torch import Tensor, nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
SETTING = "model's setting "
"""Versions of a model's code differ, so islands compare only such labels as they all have."""
_LEAVES_OUTPUT_ALONE = re.compile(
    r"drop|noise|cache|checkpointing|^(output|return)_"
    r"|(rank|seed|device|dtype|version|token_id|architectures|name_or_path|problem_type)$"
)


def modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its name prefix. A shared module appears once for each path to it."""
    yield prefix, module
    parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, child in module._modules.items():
        if child is not None:
            hidden = name in _WRAPPED or (parallel and name == "module")
            yield from modules(child, prefix if hidden else f"{prefix}{name}.")


def parameters(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Map each parameter to its names. A tied parameter has several."""
    found: dict[nn.Parameter, list[str]] = {}
    for prefix, module in modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(parameter, []).append(prefix + name)
    return found


def buffers(model: nn.Module) -> dict[tuple[nn.Module, str], str]:
    """The name of each persistent buffer.

    The key is the module and the attribute, because a module may replace the tensor itself.
    """
    found: dict[tuple[nn.Module, str], str] = {}
    for prefix, module in modules(model):
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                found.setdefault((module, name), prefix + name)
    return found


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and the persistent buffers by name, in `state_dict` order and not detached."""
    found: dict[str, Tensor] = {}
    for prefix, module in modules(model):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                found[prefix + name] = tensor
    return found


def twin(module: nn.Module, parameters: Mapping[Any, nn.Parameter]) -> Any:
    """A copy of a module with other parameters and the same buffers. FSDP forbids `deepcopy`."""
    twins: dict[Any, Any] = {each: object.__new__(type(each)) for each in module.modules()}
    for each, made in twins.items():
        for key, value in vars(each).items():
            vars(made)[key] = copy.copy(value) if isinstance(value, dict | list) else value
        made._modules = {name: twins.get(child) for name, child in each._modules.items()}
        made._parameters = {name: parameters.get(own) for name, own in each._parameters.items()}
        made._buffers = each._buffers
    return twins[module]


def settings(model: nn.Module, prefix: str = "") -> dict[str, str]:
    """What shapes a model's output beside its tensors, such as `lora_alpha` or `rope_theta`.

    That is the numbers that its modules' `forward` reads, the other real numbers that its layers
    hold, and its config if transformers made it.
    """
    found: dict[str, object] = {}
    for path, module in modules(model, prefix):
        own = {} if "Dropout" in type(module).__name__ else vars(module)
        if module is not model:
            found |= {k: v for k, v in _leaves(own, path) if type(v) is float}
        forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
        read = {name: own[name] for name in own.keys() & _read_by(forward)}
        found |= {k: v for k, v in _leaves(read, path) if type(v) in (int, float)}
        config: Any = vars(module).get("config")
        if hasattr(config, "to_diff_dict"):
            found = dict(_leaves(config.to_dict(), "config.")) | found
    return {
        f"{SETTING}{path!r}": repr(float(value) if type(value) is int else value)
        for path, value in found.items()
        if not _LEAVES_OUTPUT_ALONE.search(path.rpartition(".")[2])
    }


@cache
def _read_by(forward: Any) -> set[str]:
    """The attributes that a module's `forward` reads and, unlike a counter, does not write."""
    code = list(dis.get_instructions(forward)) if inspect.isfunction(forward) else []
    written = {each.argval for each in code if each.opname == "STORE_ATTR"}
    return {each.argval for each in code if each.opname == "LOAD_ATTR"} - written


def _leaves(tree: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in tree.items():
        if not str(key).startswith("_"):
            name = f"{prefix}{key}"
            yield from _leaves(value, f"{name}.") if isinstance(value, dict) else [(name, value)]
