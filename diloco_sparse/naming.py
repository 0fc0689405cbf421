"""The names that a model's tensors have without wrappers such as DDP or `torch.compile`."""

from collections.abc import Iterator

from torch import Tensor, nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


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
