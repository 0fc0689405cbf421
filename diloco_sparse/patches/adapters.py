"""A peft model as it is served: its adapter alone, or its base with the adapter merged in."""

import copy
import json
import re
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from diloco_sparse import naming

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."

Tensors = dict[str, Tensor]


def has_adapters(model: Any) -> bool:
    """Whether it is a `PeftModel`, or a transformers model that `add_adapter` has given one."""
    return bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def adapter_tensors(model: Any, tensors: Tensors) -> Tensors:
    """The active adapter's tensors among a model's, under the names that peft saves."""
    from peft import get_peft_model_state_dict

    base, resized = base_of(model), False
    with suppress(OSError, AttributeError):  # peft would ask the Hub, and not only its cache.
        source = base.config.from_pretrained(base.name_or_path, local_files_only=True)
        resized = source.get_text_config().vocab_size != base.config.get_text_config().vocab_size
    found = get_peft_model_state_dict(model, tensors, _active(model), save_embedding_layers=resized)
    prefix = _PREFIX if base is model else ""
    return {prefix + name: tensor for name, tensor in found.items()}


def require_all_that_is_trained(model: Any, tensors: Tensors, published: Tensors) -> None:
    sent, adapter = set(map(id, published.values())), _active(model)
    for name, tensor in tensors.items():
        if tensor.requires_grad and id(tensor) not in sent and adapter not in name.split("."):
            raise ValueError(
                f"{name!r} is trained, and is no part of the adapter. List its module in "
                "modules_to_save, set merge_adapters=True, or publish the model's state_dict()"
            )


def adapter_files(model: Any, architecture: type) -> dict[str, bytes]:
    config = model.peft_config[_active(model)].to_dict() | {"inference_mode": True}
    if re.match("pissa_niter|corda|astra|lora_ga", start := str(config.get("init_lora_weights"))):
        raise ValueError(f"{start} has changed the base for good: set merge_adapters=True")
    # Without a task, `AutoPeftModel` finds the base's class by this.
    module, name = architecture.__module__, architecture.__name__
    config["auto_mapping"] = {"parent_library": module, "base_model_class": name}
    return {CONFIG: json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()}


class Merger:
    """Has peft merge the adapters into copies of their layers, and leaves the model as it is."""

    def __init__(self, model: Any) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer as Tuner

        self.base = base_of(model)
        modules = dict(naming.modules(self.base))
        self._layers: dict[str, Any] = {p: m for p, m in modules.items() if isinstance(m, Tuner)}
        variants = [v for m in modules.values() for v in vars(m).get("lora_variant", {}).values()]
        linear = all("Dora" in type(variant).__name__ for variant in variants)
        if not self._layers or not linear or getattr(self.base, "is_quantized", False):
            raise ValueError(
                "merge_adapters: a quantized base, a learned prompt and the variants of LoRA other "
                "than DoRA cannot be merged; publish the adapter itself"
            )
        added = {t for m in self._layers.values() for t in _held(m) - _held(m.get_base_layer())}
        kept = [name for name, tensor in naming.tensors(self.base).items() if tensor not in added]
        wrappers = rf"base_layer|token_adapter|original_module|modules_to_save\.{_active(model)}"
        # A module to save follows its original, and so takes the name from it.
        names = {re.sub(rf"\.({wrappers})(?=\.)", "", name): name for name in kept}
        self.names = {own: name for name, own in names.items() if ".modules_to_save." not in name}
        """The names that the base's tensors have in the merged model."""

    def __call__(self, tensors: Tensors) -> Tensors:
        """Merge whole layers of the base's tensors, under the names that they have."""
        for prefix, layer in self._layers.items():
            if not layer.merged and any(name.startswith(prefix) for name in tensors):
                own = naming.tensors(layer).items()
                twin = _twin(layer, {id(t): tensors[prefix + name] for name, t in own})
                twin.merge()
                tensors = tensors | {prefix + n: t.data for n, t in naming.tensors(twin).items()}
        return tensors


def _held(module: nn.Module) -> set[Tensor]:
    return {*naming.tensors(module).values()}


def _twin(module: Any, whole: dict[int, Tensor]) -> Any:
    """A copy of a module with these tensors. FSDP forbids `deepcopy`, and its tensors are parts."""
    twin = object.__new__(type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list) else value
    twin._modules.update({name: _twin(child, whole) for name, child in module.named_children()})
    for name, own in module.named_parameters(recurse=False):
        twin._parameters[name] = nn.Parameter(whole[id(own)].clone(), requires_grad=False)
    return twin


def _active(model: Any) -> str:
    active = model.active_adapters
    active = active() if callable(active) else active
    if len(active) != 1:
        raise ValueError(f"one adapter must be active to be published, and these are: {active}")
    return str(active[0])
