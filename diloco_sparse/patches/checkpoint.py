"""Turns what a trainer holds into the checkpoint that is published."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diloco_sparse import naming, shards
from diloco_sparse.patches import adapters, fp8, saved
from diloco_sparse.patches.adapters import Tensors
from diloco_sparse.patches.tensor_bytes import TorchBytes, find_ties, wrap_tensors

Files = dict[str, bytes]


@dataclass(frozen=True)
class Checkpoint:
    """One version of the weights, which are converted a layer at a time."""

    files: Files
    sources: Mapping[str, Tensor]
    """The trainer's tensors, which may be sharded."""
    convert: Callable[[Tensors], dict[str, TorchBytes]]
    """Gives what is published of a layer's whole tensors."""

    def layers(self) -> Iterator[Tensors]:
        """Each layer's whole tensors. If they are sharded, every rank must go through them all."""
        for names in saved.by_layer(self.sources):
            yield {name: shards.whole(self.sources[name]) for name in names}


class _Source:
    """What is published of a module or of named tensors, and under which names."""

    def __init__(self, weights: nn.Module | Mapping[str, Tensor], merge: bool) -> None:
        self.model: Any = None
        """The transformers model, unless only an adapter is published."""
        self.files: Files = {}
        """The adapter's config, if that is what is published."""
        self._merger: adapters.Merger | None = None
        if isinstance(weights, nn.Module):
            shards.reshard([weights])
            model = saved.pretrained(weights)
            if not adapters.has_adapters(model):
                self.model = model
            elif merge:
                self._merger = adapters.Merger(model)
                weights = self.model = self._merger.base
            else:
                base = saved.architecture(adapters.base_of(model))
                self.files, tensors = adapters.adapter_files(model, base), naming.tensors(weights)
                weights = adapters.adapter_tensors(model, tensors)
                adapters.require_all_that_is_trained(model, tensors, weights)
        self.module = weights if isinstance(weights, nn.Module) else None
        self.tensors = naming.tensors(weights) if isinstance(weights, nn.Module) else weights
        if not isinstance(self.tensors, Mapping):
            raise ValueError(f"expected a module or named tensors, not {type(weights).__name__}")
        if not self.tensors:
            raise ValueError("there are no tensors to publish")
        parts = {n: shards.local(t) if shards.is_sharded(t) else t for n, t in self.tensors.items()}
        ties = find_ties(wrap_tensors(parts))  # A rank whose shard is empty sees no tie.
        names = self._merger.names if self._merger else {name: name for name in self.tensors}
        # A merge changes an adapted layer's weight, and not the one that it is tied to.
        same = {n: n if ".base_layer." in own else ties.get(own, own) for own, n in names.items()}
        # A tied tensor is left out only if its loader will tie it again, which peft's does not.
        retied = {} if self.files else getattr(self.model, "all_tied_weights_keys", ties)
        self.untied = any(same.get(target) != same.get(source) for target, source in retied.items())
        self.names = {own: n for own, n in names.items() if self.untied or n not in retied}

    def as_saved(self, layers: Tensors) -> Tensors:
        layers = self._merger(layers) if self._merger else layers
        chosen = {self.names[name]: tensor for name, tensor in layers.items() if name in self.names}
        return saved.renamed(self.model, chosen)

    def shapes(self, names: Collection[str]) -> dict[str, torch.Size]:
        """What some tensors are saved as. On the meta device the conversion costs nothing."""
        kept = self.names.keys() & names
        outline = {self.names[n]: torch.empty(self.tensors[n].shape, device="meta") for n in kept}
        return {name: tensor.shape for name, tensor in saved.renamed(self.model, outline).items()}


class Converter:
    """The rules of one publisher, and the FP8 scales that it holds from version to version."""

    def __init__(self, dtype: torch.dtype | None, keep_dtype: Sequence[str], merge: bool) -> None:
        self._quantizes, self._merge = dtype == fp8.DTYPE, merge
        self._dtype = torch.bfloat16 if self._quantizes else dtype
        self._keep_dtype = list(keep_dtype)
        self._quantizer: fp8.Quantizer | None = None
        self._processor: Files = {}
        self.exact: set[Tensor] = set()
        """Further parameters that are not cast."""

    def __call__(self, weights: nn.Module | Mapping[str, Tensor], files: Files) -> Checkpoint:
        """`files` are those that travel with the weights, unless the model has its own."""
        source = _Source(weights, self._merge)
        exact = self._not_cast(source)
        if source.model is not None:  # Loaders would take the folder for an adapter.
            files = {name: data for name, data in files.items() if name != adapters.CONFIG}
        configs = saved.config_files(source.model, self._dtype, untied=source.untied)
        self._processor = self._processor or saved.processor_files(source.model)
        files = self._processor | files | source.files | configs
        if self._quantizes:  # Without this, a loader would take the codes for the weights.
            config = json.loads(files.get("config.json", b"{}"))
            config["quantization_config"] = self._plan_fp8(source, exact)
            files["config.json"] = json.dumps(config, indent=2).encode()
        return Checkpoint(files, source.tensors, partial(self._convert, source.as_saved, exact))

    def _not_cast(self, source: _Source) -> set[str]:
        """Their saved names. A pattern of `keep_dtype` may match either form of a name."""
        tensors, patterns = source.tensors, self._keep_dtype
        own = {name for name, tensor in tensors.items() if tensor in self.exact}
        own |= fp8.scales_among(tensors) | _matching(patterns, tensors)
        if source.module is not None:
            own |= {name for name, t in tensors.items() if not isinstance(t, nn.Parameter)}
        saved_names = source.shapes(tensors) if patterns else {}
        for pattern in patterns:
            if not _matching([pattern], [*tensors, *saved_names]):
                raise ValueError(f"keep_dtype: {pattern!r} matches no tensor")
        return {*source.shapes(own), *_matching(patterns, saved_names)}

    def _plan_fp8(self, source: _Source, exact: set[str]) -> dict[str, object]:
        """Choose the matrices to quantize, and return the config that says so."""
        if source.files:
            raise ValueError("an adapter is not published in FP8: set merge_adapters=True")
        names = {n for n, t in source.tensors.items() if t.is_floating_point() and t.itemsize > 1}
        names &= names if source.module is None else fp8.quantizable(source.module)
        matrices = {n: size for n, size in source.shapes(source.tensors).items() if len(size) > 1}
        block, chosen = fp8.plan(matrices, source.shapes(names).keys() - exact)
        if self._quantizer is None or self._quantizer.shapes != chosen:
            self._quantizer = fp8.Quantizer(block, chosen)
        # Loaders look for experts under their name in memory, which the saved ones may lack.
        experts = (n for n in source.names if ".experts." in n and source.tensors[n].ndim > 2)
        kept = {source.names[n] for n in experts if chosen.keys().isdisjoint(source.shapes([n]))}
        return self._quantizer.config(kept | (matrices.keys() - chosen.keys()))

    def _convert(
        self, as_saved: Callable[[Tensors], Tensors], exact: set[str], layer: Tensors
    ) -> dict[str, TorchBytes]:
        """What had to be computed is moved to the host. The rest is cast as it is read."""
        published: dict[str, TorchBytes] = {}
        own = {tensor.untyped_storage().data_ptr() for tensor in layer.values()}
        for name, tensor in as_saved(layer).items():
            if self._quantizer is not None and name in self._quantizer.shapes:
                parts = self._quantizer(name, tensor)
                published |= wrap_tensors({key: part.cpu() for key, part in parts.items()})
                continue
            narrow = tensor.dtype in (torch.float32, torch.float64) and name not in exact
            dtype = self._dtype if narrow and self._dtype else tensor.dtype
            if tensor.untyped_storage().data_ptr() not in own:
                tensor = tensor.to("cpu", dtype)
            published[name] = TorchBytes(name, tensor, dtype)
        return published


def _matching(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def saved_form(model: nn.Module, *, merge_adapters: bool, keep: bool) -> tuple[Files, Tensors]:
    """A model's files and tensors for safetensors. Every rank calls this, and one `keep`s them."""
    checkpoint, tensors = Converter(None, (), merge_adapters)(model, {}), Tensors()
    for layer in checkpoint.layers():
        converted = checkpoint.convert(layer) if keep else {}
        tensors |= {name: each.tensor.cpu().contiguous() for name, each in converted.items()}
    ties = find_ties(wrap_tensors(tensors))  # safetensors refuses tensors that share memory.
    return checkpoint.files, tensors | {name: tensors[name].clone() for name in ties}
