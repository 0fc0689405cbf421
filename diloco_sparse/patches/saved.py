"""A module's tensors under the names that `save_pretrained` writes, which engines load by.

transformers fuses a mixture's experts when it loads them, and peft saves only its adapters.
"""

import copy
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diloco_sparse import naming
from diloco_sparse.patches import adapters
from diloco_sparse.patches.adapters import Tensors
from diloco_sparse.patches.tensor_bytes import find_ties, wrap_tensors

_PROCESSORS = "processor", "preprocessor", "video_preprocessor", "audio_tokenizer"
_PROCESSOR_FILES = *(f"{kind}_config.json" for kind in _PROCESSORS), "chat_template.json"


def pretrained(module: nn.Module) -> Any:
    """The transformers or peft model inside any wrappers, or None."""
    outermost = (each for prefix, each in naming.modules(module) if not prefix)
    return next((each for each in outermost if hasattr(type(each), "save_pretrained")), None)


def architecture(model: Any) -> type:
    """The model's class as loaders know it, and not FSDP's subclass or a user's."""
    classes = [each for each in type(model).__mro__ if not each.__name__.startswith("FSDP")]
    named = getattr(getattr(model, "config", None), "architectures", None) or ()
    return next((each for each in classes if each.__name__ in named), classes[0])


def config_files(model: Any, dtype: torch.dtype | None, *, untied: bool) -> dict[str, bytes]:
    """The files that make a followed folder loadable."""
    files = {}
    for name in ("config", "generation_config"):
        if to_json := getattr(getattr(model, name, None), "to_json_string", None):
            files[name] = json.loads(to_json())
    if config := files.get("config"):
        config["architectures"] = [architecture(model).__name__]
        for part in config, config.get("text_config") or {}:
            if untied:
                part["tie_word_embeddings"] = False
            if dtype is not None and part.get("dtype") in (None, "float32", "float64"):
                part["dtype"] = str(dtype).removeprefix("torch.")
    return {f"{name}.json": json.dumps(values, indent=2).encode() for name, values in files.items()}


def processor_files(model: Any, *, download: bool = False) -> dict[str, bytes]:
    """What prepares a multimodal model's images and sound, from where the model was loaded."""
    options = {"local_files_only": not download, "_raise_exceptions_for_missing_entries": False}
    paths = {}
    if getattr(model, "name_or_path", None) and model.config.sub_configs:
        from transformers.utils.hub import cached_file

        with suppress(OSError):  # It may have been loaded from a checkpoint that is gone.
            paths = {n: cached_file(model.name_or_path, n, **options) for n in _PROCESSOR_FILES}
    return {name: Path(path).read_bytes() for name, path in paths.items() if path}


def renamed(model: Any, tensors: Tensors) -> Tensors:
    """Whole layers of a model's tensors as it saves them. Where possible they are views."""
    if not hasattr(model, "_keys_to_ignore_on_save") or not tensors:  # It is not transformers'.
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    unsaved = model._keys_to_ignore_on_save or ()
    saved = {name: tensor for name, tensor in tensors.items() if name not in unsaved}
    with _WithoutCopies():
        return dict(revert_weight_conversion(model, saved))


def by_layer(names: Collection[str]) -> list[list[str]]:
    """Group the names by their layer. No conversion spans two of the groups."""
    layers: dict[str, list[str]] = {}
    for name in names:
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered[0] if numbered else "", []).append(name)
    return list(layers.values())


class _WithoutCopies(TorchFunctionMode):
    """transformers makes each part of a split contiguous, which would copy all the experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


class SavedView:
    """A live module's tensors under the names of a store, to be written in place.

    A store that an earlier release or a `state_dict` filled has the module's own names.
    """

    def __init__(self, module: nn.Module, published: Collection[str] = ()) -> None:
        self._model = pretrained(module)
        self._own = {name: tensor.detach() for name, tensor in naming.tensors(module).items()}
        self._copied: list[str] = []
        """The module's tensors that a conversion has joined, so that no view leads to them."""
        if published and self._own.keys() >= {*published}:
            self.tensors = self._own
        elif adapters.has_adapters(self._model):
            self.tensors = adapters.adapter_tensors(self._model, self._own)
        else:
            ties = find_ties(wrap_tensors(self._own))
            untied = {name: tensor for name, tensor in self._own.items() if name not in ties}
            fitting = (m for m in _as_loaded(self._model) if {*renamed(m, untied)} == {*published})
            self._model = next(fitting, self._model) if published else self._model
            self.tensors = renamed(self._model, untied)
            viewed = set(map(_storage, self.tensors.values()))
            self._copied = [name for name, own in self._own.items() if _storage(own) not in viewed]

    def write_back(self) -> None:
        """Carry what was written to the copies among `tensors` into the module."""
        for names in by_layer(self._copied):
            # The same conversion on the elements' numbers shows where each has gone.
            own = [self._own[name] for name in names]
            flat = torch.cat([tensor.flatten() for tensor in own])
            sizes = [tensor.numel() for tensor in own]
            numbers = torch.arange(len(flat), device=flat.device).split(sizes)
            places = {n: part.view_as(t) for n, part, t in zip(names, numbers, own, strict=True)}
            for name, place in renamed(self._model, places).items():
                flat[place] = self.tensors[name]
            with torch.inference_mode():
                for tensor, part in zip(own, flat.split(sizes), strict=True):
                    tensor.copy_(part.view_as(tensor))


def _as_loaded(model: Any) -> Iterator[Any]:
    """The model, and twins that save as if they had been built anew or loaded from old names."""
    yield model
    if hasattr(model, "_keys_to_ignore_on_save"):
        from transformers.conversion_mapping import get_model_conversion_mapping

        legacy = get_model_conversion_mapping(model, add_legacy=True)
        for conversions in (None, [c for c in legacy if type(c).__name__ != "PrefixChange"]):
            (twin := copy.copy(model))._weight_conversions = conversions
            yield twin


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
