"""A module's tensors under the names that `save_pretrained` writes, which engines load by.

transformers fuses a mixture's experts when it loads them, and peft saves only its adapters.
"""

import copy
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diloco_sparse import naming
from diloco_sparse.patches.models import adapters
from diloco_sparse.patches.tensors.tensor_bytes import find_ties, wrap_tensors

Tensors = dict[str, Tensor]


def pretrained(module: nn.Module) -> Any:
    """The transformers or peft model inside any wrappers, or None."""
    outermost = (each for prefix, each in naming.modules(module) if not prefix)
    return next((each for each in outermost if hasattr(type(each), "save_pretrained")), None)


def config_files(model: Any, dtype: torch.dtype | None) -> dict[str, bytes]:
    """The files that make a followed folder loadable."""
    files = {}
    for name in ("config", "generation_config"):
        config: Any = getattr(model, name, None)
        if hasattr(config, "to_json_string"):
            values = json.loads(config.to_json_string())
            if name == "config":
                # Engines know no subclass of a user's, so a name that fits the model is kept.
                classes = [each.__name__.removeprefix("FSDP") for each in type(model).__mro__]
                named = [each for each in values.get("architectures") or () if each in classes]
                values["architectures"] = named or classes[:1]
                if dtype is not None and values.get("dtype") in (None, "float32", "float64"):
                    values["dtype"] = str(dtype).removeprefix("torch.")
            files[f"{name}.json"] = json.dumps(values, indent=2).encode()
    return files


def renamed(model: Any, tensors: Tensors) -> Tensors:
    """Whole layers of a model's tensors as it saves them. Where possible they are views."""
    loading = sys.modules.get("transformers.core_model_loading")  # transformers 4 has none.
    if loading is None or not hasattr(model, "config") or not tensors:
        return tensors
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    with _WithoutCopies():
        return dict(
            loading.revert_weight_conversion(
                model, {name: tensor for name, tensor in tensors.items() if name not in unsaved}
            )
        )


def by_layer(names: Collection[str]) -> list[list[str]]:
    """Group the names by their layer. No conversion spans two of the groups."""
    layers: dict[str, list[str]] = {}
    for name in names:
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered[0] if numbered else "", []).append(name)
    return list(layers.values())


class _WithoutCopies(TorchFunctionMode):
    """transformers makes each part of a split contiguous, which would copy all the experts."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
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
            fitting = (
                m for m in _as_loaded(self._model) if renamed(m, untied).keys() == {*published}
            )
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
    if hasattr(model, "config") and (mapping := sys.modules.get("transformers.conversion_mapping")):
        legacy = mapping.get_model_conversion_mapping(model, add_legacy=True)
        for conversions in (None, [c for c in legacy if type(c).__name__ != "PrefixChange"]):
            (twin := copy.copy(model))._weight_conversions = conversions
            yield twin


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
