"""LoRA, through peft, which is imported only if it is used."""

import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.config.schema import Config


def add_adapters(model: Any, config: Config) -> Any:
    """Freeze the model and add adapters. They are seeded, so all islands start alike."""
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
            # peft corrects that setting itself.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # The merge unties them.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"lora.targets={lora.targets}: {one_line(error)[:300]}") from None


def save_adapters(model: Any, folder: Path) -> None:
    # With its default for the embeddings, peft would ask the Hub about the base model.
    model.save_pretrained(folder, save_embedding_layers=False)


def merge_adapters(model: Any) -> Any:
    """Merge the adapters into the base model, in place, and return that model."""
    _untie_adapted_weights(model)
    return model.merge_and_unload()


def _untie_adapted_weights(model: Any) -> None:
    """Gives each adapted layer a weight of its own, if it shares one.

    An adapter on a tied head changes the head alone. Merged into the shared tensor, it would
    change the embedding too.
    """
    from peft.tuners.lora import LoraLayer

    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    layers: list[Any] = [
        module.get_base_layer() for module in model.modules() if isinstance(module, LoraLayer)
    ]
    tied = [layer for layer in layers if uses[id(layer.weight)] > 1]
    for layer in tied:
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    if tied:  # Otherwise loading the folder would tie them again.
        config = model.get_base_model().config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
