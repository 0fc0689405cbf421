"""LoRA, through peft, which is imported only if it is used."""

import warnings
from typing import Any

import torch

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.config.schema import Config

_ROUTERS = "Llama4Router", "PhimoeTopKRouter"
"""They are linear layers that return several tensors, so peft would wrap them and then fail."""


def add_adapters(model: Any, config: Config) -> Any:
    """Freeze the model and add adapters. They are seeded, so all islands start alike."""
    import peft

    lora = config.lora
    assert lora.rank is not None
    routers = [name for name, each in model.named_modules() if type(each).__name__ in _ROUTERS]
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=lora.targets or "all-linear",
        exclude_modules=routers or None,
    )
    torch.manual_seed(config.seed)
    try:
        with warnings.catch_warnings():
            # peft corrects that setting itself.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # The merge unties them.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"lora.targets={lora.targets}: {one_line(error)[:300]}") from None
