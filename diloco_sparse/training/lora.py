"""LoRA, through peft, which is imported only if it is used."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from diloco_sparse.training.config import Config
from diloco_sparse.training.errors import InputError, one_line


def add_adapters(model: Any, config: Config) -> Any:
    """Freezes the model. The adapters follow from the seed, so all islands start alike."""
    if find_spec("peft") is None:
        raise InputError("lora.rank needs peft: pip install peft")
    import peft

    lora = config.lora
    assert lora.rank is not None
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=lora.targets or "all-linear",
    )
    torch.manual_seed(config.seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft mends that by itself.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"lora.targets={lora.targets}: {one_line(error)[:300]}") from None


def merge_adapters(model: Any, keep_in: Path) -> Any:
    """The plain model that computes the same. The adapters by themselves go to a folder."""
    # Left to decide this, peft would ask the Hub about the base model.
    model.save_pretrained(keep_in, save_embedding_layers=False)
    return model.merge_and_unload()
