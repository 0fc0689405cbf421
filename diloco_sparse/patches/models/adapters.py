"""A peft model as it is served: its adapter alone, or its base with the adapter merged in."""

import json
from collections import Counter
from typing import Any

from torch import Tensor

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

    # With its default for the embeddings, peft would ask the Hub about the base model.
    found = get_peft_model_state_dict(model, tensors, _active(model), save_embedding_layers=False)
    prefix = _PREFIX if base_of(model) is model else ""
    return {prefix + name: tensor for name, tensor in found.items()}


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
            is_lora = isinstance(layer, lora.Linear | lora.Embedding)
            if not is_lora or layer.lora_variant or getattr(config, "lora_bias", False):
                raise ValueError(f"merge_adapters takes only plain LoRA, and {prefix[:-1]} is not")
            if uses[id(layer.get_base_layer().weight)] > 1:
                raise ValueError(
                    f"merge_adapters: {prefix[:-1]} is adapted and tied to another layer; "
                    "publish the adapter itself"
                )

    def merged_name(self, name: str) -> str | None:
        """A tensor's name in the merged model, or None if it has no place there."""
        name = name.replace(f".modules_to_save.{self._adapter}.", ".").replace(".base_layer.", ".")
        gone = ".lora_", ".original_module.", ".modules_to_save."
        return None if any(part in name for part in gone) else name

    def __call__(self, tensors: Tensors) -> Tensors:
        """Merge whole layers of the base's tensors."""
        merged = {new: t for name, t in tensors.items() if (new := self.merged_name(name))}
        for prefix, layer in self._layers.items():
            if f"{prefix}weight" not in merged or self._adapter not in layer.scaling:
                continue
            embeds = self._adapter in layer.lora_embedding_A
            form = "{}lora_embedding_{}.{}" if embeds else "{}lora_{}.{}.weight"
            down, up = (tensors[form.format(prefix, part, self._adapter)].float() for part in "AB")
            delta = up @ down * layer.scaling[self._adapter]
            delta = delta.T if embeds or layer.fan_in_fan_out else delta
            weight = merged[f"{prefix}weight"]
            merged[f"{prefix}weight"] = (weight + delta).to(weight.dtype)
        return merged


def _active(model: Any) -> str:
    active = model.active_adapters
    active = active() if callable(active) else active
    if len(active) != 1:
        raise ValueError(f"one adapter must be active to be published, and these are: {active}")
    return str(active[0])
