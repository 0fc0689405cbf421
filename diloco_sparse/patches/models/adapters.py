"""A peft model as it is served: its adapter alone, or its base with the adapter merged in."""

import json
from collections import Counter
from typing import Any

from torch import Tensor

from diloco_sparse import naming, shards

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

    # With its default for the embeddings, peft would ask the Hub about the base model.
    found = get_peft_model_state_dict(model, tensors, _active(model), save_embedding_layers=False)
    prefix = _PREFIX if base_of(model) is model else ""
    return {prefix + name: tensor for name, tensor in found.items()}


def require_all_that_is_trained(model: Any, tensors: Tensors, published: Tensors) -> None:
    sent, adapter = set(map(id, published.values())), _active(model)
    for name, tensor in tensors.items():
        if tensor.requires_grad and id(tensor) not in sent and adapter not in name.split("."):
            raise ValueError(
                f"{name!r} is trained, and is no part of the adapter. List its module in "
                "modules_to_save, set merge_adapters=True, or publish the model's state_dict()"
            )


def adapter_files(model: Any) -> dict[str, bytes]:
    config = model.peft_config[_active(model)].to_dict() | {"inference_mode": True}
    return {CONFIG: json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()}


class Merger:
    """Adds a LoRA adapter to its base's tensors, and leaves the model as it is."""

    def __init__(self, model: Any) -> None:
        from peft.tuners import lora
        from peft.tuners.tuners_utils import BaseTunerLayer

        self._adapter, self.base = _active(model), base_of(model)
        self._layers: dict[str, Any] = {
            prefix: module
            for prefix, module in naming.modules(self.base)
            if isinstance(module, BaseTunerLayer)
        }
        config = model.peft_config[self._adapter]
        if not self._layers or getattr(config, "trainable_token_indices", None):
            raise ValueError("merge_adapters takes only plain LoRA; publish the adapter itself")
        uses = Counter(map(id, naming.tensors(self.base).values()))
        for prefix, layer in self._layers.items():
            is_lora = isinstance(layer, lora.Linear | lora.Embedding) or _wraps_parameter(layer)
            if not is_lora or layer.lora_variant or getattr(config, "lora_bias", False):
                raise ValueError(f"merge_adapters takes only plain LoRA, and {prefix[:-1]} is not")
            if _wraps_parameter(layer):
                if any(map(shards.is_sharded, layer.parameters())):
                    raise ValueError(
                        f"merge_adapters: the adapter of {prefix[:-1]} cannot be merged while it "
                        "is sharded; adapt only linear layers, or publish the adapter itself"
                    )
            elif uses[id(layer.get_base_layer().weight)] > 1:
                raise ValueError(
                    f"merge_adapters: {prefix[:-1]} is adapted and tied to another layer; "
                    "publish the adapter itself"
                )

    def merged_name(self, name: str) -> str | None:
        """A tensor's name in the merged model, or None if it has no place there."""
        name = name.replace(f".modules_to_save.{self._adapter}.", ".").replace(".base_layer", "")
        gone = ".lora_", ".original_module.", ".modules_to_save."
        return None if any(part in name for part in gone) else name

    def __call__(self, tensors: Tensors) -> Tensors:
        """Merge whole layers of the base's tensors."""
        merged = {new: t for name, t in tensors.items() if (new := self.merged_name(name))}
        for prefix, layer in self._layers.items():
            name = self.merged_name(prefix + getattr(layer, "parameter_name", "weight"))
            pending = self._adapter in layer.scaling and self._adapter not in layer.merged_adapters
            if name in merged and pending:
                weight = merged[name]
                merged[name] = (weight + self._delta(prefix, layer, tensors)).to(weight.dtype)
        return merged

    def _delta(self, prefix: str, layer: Any, tensors: Tensors) -> Any:
        """The layer's own parameters may be sharded, and `tensors` are whole."""
        if _wraps_parameter(layer):
            return layer.get_delta_weight(self._adapter).detach()
        embeds = self._adapter in layer.lora_embedding_A
        form = "{}lora_embedding_{}.{}" if embeds else "{}lora_{}.{}.weight"
        down, up = (tensors[form.format(prefix, part, self._adapter)].float() for part in "AB")
        delta = up @ down * layer.scaling[self._adapter]
        return delta.T if embeds or layer.fan_in_fan_out else delta


def _wraps_parameter(layer: Any) -> bool:
    """Whether it adapts a bare parameter, as peft does for fused experts and their routers."""
    return hasattr(layer, "parameter_name")


def _active(model: Any) -> str:
    active = model.active_adapters
    active = active() if callable(active) else active
    if len(active) != 1:
        raise ValueError(f"one adapter must be active to be published, and these are: {active}")
    return str(active[0])
