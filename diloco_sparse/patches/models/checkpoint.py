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
from diloco_sparse.patches.models import adapters, fp8, saved
from diloco_sparse.patches.models.saved import Tensors
from diloco_sparse.patches.tensors.tensor_bytes import TorchBytes, find_ties, wrap_tensors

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
        self.adapter_files: dict[str, bytes] = {}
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
                self.adapter_files = adapters.adapter_files(model)
                tensors = naming.tensors(weights)
                weights = adapters.adapter_tensors(model, tensors)
                adapters.require_all_that_is_trained(model, tensors, weights)
        self.module = weights if isinstance(weights, nn.Module) else None
        self.tensors = naming.tensors(weights) if isinstance(weights, nn.Module) else weights
        self._ties = _ties(self.tensors)

    def as_saved(self, layers: Tensors) -> Tensors:
        layers = {name: tensor for name, tensor in layers.items() if name not in self._ties}
        return saved.renamed(self.model, self._merger(layers) if self._merger else layers)

    def shapes(self, names: Collection[str]) -> dict[str, torch.Size]:
        """What some tensors are saved as. On the meta device the conversion costs nothing."""
        merged = {
            self._merger.merged_name(n) if self._merger else n: n for n in {*names} - self._ties
        }
        outline = {
            new: torch.empty(self.tensors[name].shape, device="meta")
            for new, name in merged.items()
            if new is not None
        }
        return {name: tensor.shape for name, tensor in saved.renamed(self.model, outline).items()}


class Converter:
    """The rules of one publisher, and the FP8 scales that it holds from version to version."""

    def __init__(self, dtype: torch.dtype | None, keep_dtype: Sequence[str], merge: bool) -> None:
        self._quantizes, self._merge = dtype == fp8.DTYPE, merge
        self._dtype = torch.bfloat16 if self._quantizes else dtype
        self._keep_dtype = list(keep_dtype)
        self._quantizer: fp8.Quantizer | None = None
        self.exact: set[Tensor] = set()
        """Further parameters that are not cast."""

    def __call__(self, weights: nn.Module | Mapping[str, Tensor], files: Files) -> Checkpoint:
        """`files` are those that travel with the weights, unless the model has its own."""
        source = _Source(weights, self._merge)
        exact = self._not_cast(source)
        files = files | source.adapter_files | saved.config_files(source.model, self._dtype)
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
            own |= {
                name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)
            }
        saved_names = source.shapes(tensors) if patterns else {}
        for pattern in patterns:
            if not _matching([pattern], [*tensors, *saved_names]):
                raise ValueError(f"keep_dtype: {pattern!r} matches no tensor")
        return {*source.shapes(own), *_matching(patterns, saved_names)}

    def _plan_fp8(self, source: _Source, exact: set[str]) -> dict[str, object]:
        """Choose the matrices to quantize, and return the config that says so."""
        if source.adapter_files:
            raise ValueError("an adapter is not published in FP8: set merge_adapters=True")
        names = {n for n, t in source.tensors.items() if t.is_floating_point() and t.itemsize > 1}
        names &= fp8.in_layers(names) if source.module is None else fp8.quantizable(source.module)
        shapes = source.shapes(names).items()
        chosen = {n: shape for n, shape in shapes if fp8.fits(n, shape) and n not in exact}
        if self._quantizer is None or self._quantizer.shapes != chosen:
            self._quantizer = fp8.Quantizer(chosen)
        matrices = {name for name, shape in source.shapes(source.tensors).items() if len(shape) > 1}
        return self._quantizer.config(matrices - chosen.keys())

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


def _ties(tensors: Mapping[str, Tensor]) -> set[str]:
    """The names of tied tensors, but for their first. A rank whose shard is empty sees no tie."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a module or named tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("there are no tensors to publish")
    parts = {name: shards.local(t) if shards.is_sharded(t) else t for name, t in tensors.items()}
    return set(find_ties(wrap_tensors(parts)))


def _matching(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}
