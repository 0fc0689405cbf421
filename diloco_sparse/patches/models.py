"""A model's tensors as transformers and peft save them, which is how engines load them.

transformers fuses a mixture's experts when it loads them, and peft saves only its adapters.
"""

import copy
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diloco_sparse import naming, shards
from diloco_sparse.patches.files import ADAPTER_CONFIG, CONFIG, Files, read_files
from diloco_sparse.patches.tensors import Model, Tensors, Weights

_VOCABULARY = r"(tokenizer|vocab|tekken)\.\w+|[^/]*\.(model|tiktoken)"
WITH_TOKENIZER = re.compile(
    r"(\w*(tokenizer|processor)_config|special_tokens_map|added_tokens)\.json|merges\.txt|\w+\.py|"
    r"tokenizer\.model\.\w+|chat_template\.\w+|additional_chat_templates(/.*)?|" + _VOCABULARY
)
"""The names of a tokenizer's files, and of others that a model cannot save, such as its code."""
NAMES = "names.json"
_CHECKPOINT = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_PROCESSORS = "processor", "preprocessor", "video_preprocessor", "audio_tokenizer"
_PROCESSOR_FILES = *(f"{kind}_config.json" for kind in _PROCESSORS), "chat_template.json"


def pretrained(module: nn.Module) -> Any:
    """The transformers or peft model inside any wrappers, or None."""
    outermost = (each for prefix, each in naming.modules(module) if not prefix)
    return next((each for each in outermost if hasattr(type(each), "save_pretrained")), None)


def renamed(model: Any, tensors: Tensors) -> Tensors:
    """Whole layers of a model's tensors as it saves them. Where possible they are views."""
    if not hasattr(model, "_keys_to_ignore_on_save") or not tensors:  # It is not transformers'.
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    saved = {n: t for n, t in tensors.items() if n not in (model._keys_to_ignore_on_save or ())}
    with _WithoutCopies():
        return dict(revert_weight_conversion(model, saved))


class _WithoutCopies(TorchFunctionMode):
    """transformers makes each part of a split contiguous, which would copy all the experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def by_layer(tensors: Mapping[str, Tensor]) -> Iterable[Tensors]:
    """Group the tensors by their layer. No conversion spans two of the groups."""
    layers: dict[str | None, Tensors] = {}
    for name, tensor in tensors.items():
        numbered = re.match(r".*?\.\d+\.", name)
        layers.setdefault(numbered and numbered[0], {})[name] = tensor
    return layers.values()


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class SavedView:
    """A live model's tensors under the names of a store, to be written in place.

    A store that an earlier release or a `state_dict` filled has the module's own names.
    """

    def __init__(self, model: Model, published: Collection[str] = ()) -> None:
        self._model = pretrained(model) if isinstance(model, nn.Module) else None
        own = Weights.of(naming.tensors(model) if isinstance(model, nn.Module) else model)
        # A tied name counts only if it was published, as when a cast `state_dict` lost the tie.
        unsent = own.ties().keys() - published
        untied = {name: tensor for name, tensor in own.tensors().items() if name not in unsent}
        self.tensors, self._joined = untied, Tensors()
        if published and own.keys() >= {*published}:
            return
        if has_adapters(self._model):
            self.tensors = SavedView(adapter_tensors(self._model, own.tensors()), published).tensors
            return
        fitting = (m for m in _as_loaded(self._model) if {*renamed(m, untied)} == {*published})
        self._model = next(fitting, self._model) if published else self._model
        self.tensors = renamed(self._model, untied)
        viewed = set(map(storage_of, self.tensors.values()))
        self._joined = {name: t for name, t in untied.items() if storage_of(t) not in viewed}

    def write_back(self) -> None:
        """Carry the writes into those of the module's tensors that are saved as joined copies."""
        for layer in by_layer(self._joined):
            # The same conversion on the elements' numbers shows where each has gone.
            flat = torch.cat([tensor.flatten() for tensor in layer.values()])
            sizes = [tensor.numel() for tensor in layer.values()]
            numbers = torch.arange(len(flat), device=flat.device).split(sizes)
            places = {n: part.view_as(layer[n]) for n, part in zip(layer, numbers, strict=True)}
            for name, place in renamed(self._model, places).items():
                flat[place] = self.tensors[name]
            with torch.inference_mode():
                for name, tensor in layer.items():
                    tensor.copy_(flat[places[name]])


def _as_loaded(model: Any) -> Iterator[Any]:
    """The model, and twins that save as if they had been built anew or loaded from old names."""
    yield model
    if hasattr(model, "_keys_to_ignore_on_save"):
        from transformers.conversion_mapping import get_model_conversion_mapping

        legacy = get_model_conversion_mapping(model, add_legacy=True)
        for conversions in (None, [c for c in legacy if type(c).__name__ != "PrefixChange"]):
            (twin := copy.copy(model))._weight_conversions = conversions
            yield twin


def config_files(model: Any, dtype: torch.dtype | None, *, untied: bool) -> Files:
    """The files that make a followed folder loadable."""
    files = {}
    for name in ("config", "generation_config"):
        if to_json := getattr(getattr(model, name, None), "to_json_string", None):
            files[name] = json.loads(to_json())
    if config := files.get("config"):
        config["architectures"] = [_architecture(model).__name__]
        for part in config, config.get("text_config") or {}:
            if untied:
                part["tie_word_embeddings"] = False
            if dtype is not None and part.get("dtype") in (None, "float32", "float64"):
                part["dtype"] = str(dtype).removeprefix("torch.")
    return {f"{name}.json": json.dumps(values, indent=2).encode() for name, values in files.items()}


def _architecture(model: Any) -> type:
    """The model's class as loaders know it, and not FSDP's subclass or a user's."""
    classes = [each for each in type(model).__mro__ if not each.__name__.startswith("FSDP")]
    named = getattr(getattr(model, "config", None), "architectures", None) or ()
    return next((each for each in classes if each.__name__ in named), classes[0])


def _source_file(model: Any, name: str, *, download: bool = False) -> Path | None:
    """A file from where a transformers model was loaded. That may be a checkpoint that is gone."""
    options = {"local_files_only": not download, "_raise_exceptions_for_missing_entries": False}
    if source := getattr(model, "name_or_path", None):
        from transformers.utils.hub import cached_file

        with suppress(OSError):
            return Path(found) if (found := cached_file(source, name, **options)) else None
    return None


def unround(module: nn.Module, dtype: torch.dtype) -> None:
    """Give FP32 masters that were made from weights in `dtype` the values in their checkpoint.

    A rank's part is replaced only by values that round to it, so the forward pass sees no change.
    """
    from safetensors.torch import load_file

    config = not has_adapters(model := pretrained(module)) and _source_file(model, CONFIG)
    files = [f for f in config.parent.iterdir() if _CHECKPOINT.fullmatch(f.name)] if config else []
    stored = {n: t for file in files for n, t in load_file(file).items() if t.dtype != dtype}
    trained = {names[0]: p for p, names in naming.parameters(module).items() if p.requires_grad}
    for layer in by_layer(trained) if stored else ():
        whole = {n: torch.full(p.shape, torch.nan, dtype=torch.float32) for n, p in layer.items()}
        for name, view in renamed(model, whole).items():
            found = stored.get(name, stored.get(name.partition(".")[2]))  # It may lack the prefix.
            if found is not None and found.shape == view.shape:
                view.copy_(found)
        for name, parameter in layer.items():
            master, exact = shards.local(parameter), shards.cut([whole[name]], parameter)
            if torch.equal(exact.to(dtype).to(master), master):
                master.copy_(exact)


def processor_files(model: Any, *, download: bool = False) -> Files:
    """What prepares a multimodal model's images and sound, from where the model was loaded."""
    has_any = getattr(model, "name_or_path", None) and model.config.sub_configs
    paths = {n: _source_file(model, n, download=download) for n in _PROCESSOR_FILES if has_any}
    return {name: path.read_bytes() for name, path in paths.items() if path}


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(re.fullmatch(_VOCABULARY, name) for name in names)


def tokenizer_files(model: Any) -> Files:
    """The tokenizer from where a transformers model was loaded, unless that is outdated."""
    with suppress(OSError):
        if config := _source_file(model, CONFIG):
            stored, own = json.loads(config.read_bytes()), model.config.get_text_config()
            size = (stored.get("text_config") or stored).get("vocab_size")
            if size in (None, getattr(own, "vocab_size", size)):
                found = read_files(config.parent, WITH_TOKENIZER.fullmatch)
                has_code = "auto_map" in stored or any(b'"auto_map"' in d for d in found.values())
                return {n: data for n, data in found.items() if has_code or not n.endswith(".py")}
    return {}


def files_beside(module: nn.Module, tokenizer: Any) -> Files:
    """A model's config and tokenizer, but no code. An adapter has its tensors' `NAMES` too."""
    model, files = pretrained(module), Files()
    with TemporaryDirectory() as folder, suppress(Exception):  # Training needs none of them.
        if has_adapters(model):
            # peft would gather a sharded tensor, which takes all ranks. So it gets stand-ins.
            stand_in = cache(lambda t: torch.empty(2, 2).requires_grad_(t.requires_grad))
            tensors = {name: stand_in(tensor) for name, tensor in naming.tensors(module).items()}
            names = {id(tensor): name for name, tensor in reversed(tensors.items())}
            adapter, files = adapter_alone(model, tensors)
            files[NAMES] = json.dumps({n: names.get(id(t)) for n, t in adapter.items()}).encode()
        else:
            files = config_files(model, None, untied=False) | processor_files(model)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        else:
            files |= tokenizer_files(model)
        files |= read_files(Path(folder))
    return {name: data for name, data in files.items() if not name.endswith(".py")}


def has_adapters(model: Any) -> bool:
    """Whether it is a `PeftModel`, or a transformers model that `add_adapter` has given one."""
    return bool(getattr(model, "peft_config", None))


def adapter_tensors(model: Any, tensors: Tensors) -> Tensors:
    """The active adapter's tensors among a model's, under the names that peft saves."""
    from peft import get_peft_model_state_dict

    base, resized = _base_of(model), False
    with suppress(OSError, AttributeError):  # peft would ask the Hub, and not only its cache.
        source = base.config.from_pretrained(base.name_or_path, local_files_only=True)
        resized = source.get_text_config().vocab_size != base.config.get_text_config().vocab_size
    # peft would gather what is sharded. Of LoRA's tensors it only picks some, so stand-ins do.
    picks = model.peft_config[adapter := _active(model)].peft_type == "LORA"
    given = {n: torch.empty(0) if picks and shards.is_sharded(t) else t for n, t in tensors.items()}
    found = get_peft_model_state_dict(model, given, adapter, save_embedding_layers=resized)
    own = {id(given[name]): tensor for name, tensor in tensors.items()}
    prefix = "base_model.model." if base is model else ""
    return {prefix + name: own.get(id(tensor), tensor) for name, tensor in found.items()}


def adapter_alone(model: Any, tensors: Tensors) -> tuple[Tensors, Files]:
    """The active adapter's tensors and config, if those hold all of the training."""
    adapter, base = _active(model), _architecture(_base_of(model))
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    if re.match("pissa_niter|corda|astra|lora_ga", start := str(config.get("init_lora_weights"))):
        raise ValueError(f"{start} has changed the base for good: set merge_adapters=True")
    sent = set(map(id, (found := adapter_tensors(model, tensors)).values()))
    for name, tensor in tensors.items():
        if tensor.requires_grad and id(tensor) not in sent and adapter not in name.split("."):
            raise ValueError(
                f"{name!r} is trained, and is no part of the adapter. List its module in "
                "modules_to_save, set merge_adapters=True, or publish the model's state_dict()"
            )
    # Without a task, `AutoPeftModel` finds the base's class by this.
    config["auto_mapping"] = {"parent_library": base.__module__, "base_model_class": base.__name__}
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    return found, {ADAPTER_CONFIG: text.encode()}


class Merger:
    """Has peft merge the adapters into copies of their layers, and leaves the model as it is."""

    def __init__(self, model: Any) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer as Tuner

        self.base = _base_of(model)
        modules = dict(naming.modules(self.base))
        self._layers: dict[str, Any] = {p: m for p, m in modules.items() if isinstance(m, Tuner)}
        variants = [v for m in modules.values() for v in vars(m).get("lora_variant", {}).values()]
        linear = all("Dora" in type(variant).__name__ for variant in variants)
        if not self._layers or not linear or getattr(self.base, "is_quantized", False):
            raise ValueError(
                "merge_adapters: a quantized base, a learned prompt and the variants of LoRA other "
                "than DoRA cannot be merged; publish the adapter itself"
            )
        bases = [layer.get_base_layer() for layer in self._layers.values()]
        added = {t for layer in self._layers.values() for t in naming.tensors(layer).values()}
        added -= {tensor for layer in bases for tensor in naming.tensors(layer).values()}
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
                twin = naming.twin(layer, {})  # Go by names, as FSDP2 may be swapping parameters.
                for path, module in naming.modules(twin, prefix):
                    for name in [name for name in module._parameters if path + name in tensors]:
                        module._parameters[name] = nn.Parameter(tensors[path + name].clone(), False)
                twin.merge()
                tensors = tensors | {prefix + n: t.data for n, t in naming.tensors(twin).items()}
        return tensors


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _active(model: Any) -> str:
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise ValueError(f"one adapter must be active to be published, and these are: {active}")
    return str(active[0])
