"""Loads a Hugging Face model, picks where and how it computes, and cuts it into fragments."""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from diloco_sparse.training.config import Config
from diloco_sparse.training.errors import InputError, one_line


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    return cast(PreTrainedTokenizerBase, _load(AutoTokenizer, name))


def load_model(name: str) -> PreTrainedModel:
    """The model in FP32: at a fine-tuning rate, most steps would round away in BF16 weights."""
    return cast(PreTrainedModel, _load(AutoModelForCausalLM, name, dtype=torch.float32))


def check_model(config: Config) -> None:
    """Downloads the model once for all islands, and refuses settings that it cannot meet."""
    model = _load(AutoModelForCausalLM, config.model, dtype="auto")
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and config.data.seq_len > limit:
        raise InputError(f"data.seq_len={config.data.seq_len}: the model takes at most {limit}")
    if config.fragments > (count := len(list(model.parameters()))):
        raise InputError(f"fragments={config.fragments}: the model has only {count} tensors")


def _load(auto: Any, name: str, **options: Any) -> Any:
    """Tries the cache first, so that a cached model needs no network."""
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.is_dir():
        raise InputError(f"model={name}: no such folder")
    source = str(path) if path.is_dir() else name
    options["trust_remote_code"] = False
    transformers.logging.disable_progress_bar()
    # A cache that lacks a file fails in many ways, and a download mends them all.
    with suppress(Exception):
        # By its folder: given a name, even `local_files_only` asks the Hub about adapters.
        if isinstance(config := try_to_load_from_cache(source, "config.json"), str):
            return auto.from_pretrained(Path(config).parent, **options)
    if not path.is_dir():
        transformers.logging.enable_progress_bar()
    try:
        return auto.from_pretrained(source, **options)
    except Exception as error:
        raise InputError(f"model={name} cannot be loaded: {one_line(error)[:300]}") from error


def pick_device(config: Config, slot: int) -> torch.device:
    """The device of this machine's `slot`-th island."""
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", slot % torch.cuda.device_count())
    if config.device == "cuda":
        raise InputError("device=cuda: torch sees no GPU here")
    return torch.device("cpu")


def uses_bf16(config: Config, device: torch.device) -> bool:
    """Emulated BF16 is many times slower than FP32, so `auto` asks for real instructions."""
    if config.compute != "auto":
        return config.compute == "bf16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def split_model(model: nn.Module, count: int) -> list[nn.Module]:
    """`count` runs of consecutive parameters, of similar sizes, that keep the model's names."""
    if count == 1:
        return [model]
    left = list(model.named_parameters())
    fragments: list[nn.Module] = []
    for remaining in range(count, 0, -1):
        fragment = nn.Module()
        room = sum(parameter.numel() for _, parameter in left) / remaining
        while len(left) >= remaining and (room > 0 or remaining == 1):
            name, parameter = left.pop(0)
            _attach(fragment, name, parameter)
            room -= parameter.numel()
        fragments.append(fragment)
    return fragments


def _attach(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    *parents, leaf = name.split(".")
    for parent in parents:
        if not hasattr(module, parent):
            module.add_module(parent, nn.Module())
        module = module.get_submodule(parent)
    module.register_parameter(leaf, parameter)
