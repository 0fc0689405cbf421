"""Turns what a trainer holds into the checkpoint that is published, a layer at a time."""

import json
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from diloco_sparse import naming, shards
from diloco_sparse.patches import models
from diloco_sparse.patches.files import ADAPTER_CONFIG, CONFIG, Files
from diloco_sparse.patches.tensors import Model, Tensors, TorchBytes, Weights

_FP8, _LARGEST, _BLOCKS = torch.float8_e4m3fn, 448, (128, 64, 32)
_WIDE = torch.float32, torch.float64
_HEADROOM, _SLACK = 2, 16
"""A new scale leaves room for a block to double. It is kept until the block is 16 times too small.

FP8 is a floating-point format, so a factor of two moves no value but the very smallest.
"""
_IN_LAYER = re.compile(r"(^|\.)\d+\.(.*\.)?weight$")
_KEPT = re.compile(r"(\.|_)(gate|router)\.(\w+\.)?weight$|vision|visual|audio|projector")
_FUSED = re.compile(r"(?<=\.experts)\..*|\b([qkv]|q_a|gate|up)_proj\..*|kv_a_proj_with_mqa\..*")
"""Names that differ only in this belong to one module of an engine, which has one precision."""
_SCALE = re.compile(r"(scale|absmax|amax|quant_map)[^.]*$")
Shapes = dict[str, torch.Size]
Layers = Iterable[Weights]


class Deferred(NamedTuple):
    """A model that trains on while it is published, on the thread that `start` starts."""

    model: nn.Module
    start: Callable[[Callable[[], None]], Future[None]]
    still: Mapping[Tensor, Tensor]
    """What that thread reads in place of the trained tensors. With none, all is copied first."""


class _Source:
    """What is published of a module or of named tensors, and under which names."""

    def __init__(self, weights: Model, merge: bool) -> None:
        self.model: Any = None
        """The transformers model, unless only an adapter is published."""
        self.adapter_files, self.merger = Files(), None
        if isinstance(weights, nn.Module):
            shards.reshard([weights])
            if not models.has_adapters(model := models.pretrained(weights)):
                self.model = model
            elif merge:
                self.merger = models.Merger(model)
                weights = self.model = self.merger.base
            else:
                weights, self.adapter_files = models.adapter_alone(model, naming.tensors(weights))
        self.module = weights if isinstance(weights, nn.Module) else None
        self.tensors = naming.tensors(weights) if isinstance(weights, nn.Module) else weights
        if not isinstance(self.tensors, Mapping) or not self.tensors:
            raise ValueError(f"this {type(weights).__name__} has no named tensors to publish")
        parts = {n: shards.local(t) if shards.is_sharded(t) else t for n, t in self.tensors.items()}
        ties = Weights.of(parts).ties()  # A rank whose shard is empty sees no tie.
        names = self.merger.names if self.merger else {name: name for name in self.tensors}
        # A merge changes an adapted layer's weight, and not the one that it is tied to.
        same = {n: n if ".base_layer." in own else ties.get(own, own) for own, n in names.items()}
        # A tied tensor is left out only if its loader will tie it again, which peft's does not.
        retied = {} if self.adapter_files else getattr(self.model, "all_tied_weights_keys", ties)
        self._untied = any(same.get(name) != same.get(source) for name, source in retied.items())
        self.names = {own: n for own, n in names.items() if self._untied or n not in retied}

    def files(self, dtype: torch.dtype | None) -> Files:
        return self.adapter_files | models.config_files(self.model, dtype, untied=self._untied)

    def layers(self, casts: Mapping[str, Any]) -> Iterator[Tensors]:
        """Each layer's whole tensors. If they are sharded, every rank must go through them all."""
        for layer in models.by_layer(self.tensors):
            yield {n: shards.whole(t.detach().to(casts.get(n, t))) for n, t in layer.items()}

    def as_saved(self, layer: Tensors) -> Tensors:
        layer = self.merger(layer) if self.merger else layer
        chosen = {self.names[name]: tensor for name, tensor in layer.items() if name in self.names}
        return models.renamed(self.model, chosen)

    def shapes(self, names: Collection[str]) -> Shapes:
        """What some tensors are saved as. On the meta device the conversion costs nothing."""
        kept = self.names.keys() & names
        outline = {self.names[n]: torch.empty(self.tensors[n].shape, device="meta") for n in kept}
        return {name: tensor.shape for name, tensor in models.renamed(self.model, outline).items()}


def saved_form(model: nn.Module, *, merge_adapters: bool, keep: bool) -> tuple[Files, Tensors]:
    """A model's files and tensors for safetensors. Every rank calls this, and one `keep`s them."""
    source, tensors = _Source(model, merge_adapters), Tensors()
    for layer in source.layers({}):
        saved = source.as_saved(layer) if keep else {}
        tensors |= {name: tensor.cpu().contiguous() for name, tensor in saved.items()}
    # safetensors refuses tensors that share memory.
    tensors |= {name: tensors[name].clone() for name in Weights.of(tensors).ties()}
    return models.processor_files(source.model) | source.files(None), tensors


class Converter:
    """The rules of one publisher, and what it remembers from version to version."""

    def __init__(
        self, dtype: torch.dtype | None, keep_dtype: Sequence[str], merge: bool, files: Files
    ) -> None:
        self._quantizer = _Quantizer() if dtype == _FP8 else None
        self._dtype = torch.bfloat16 if dtype == _FP8 else dtype
        self._patterns = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
        self._merge, self._given, self._files = merge, files, files
        self.exact: set[Tensor] = set()
        """Further parameters that are not cast."""

    def __call__(self, given: Model | Deferred) -> tuple[Layers, Files]:
        """The layers and the files. Layers that stand still are converted when they are read."""
        weights, still = (given.model, given.still) if isinstance(given, Deferred) else (given, {})
        source = _Source(weights, self._merge)
        exact, files = self._not_cast(source), self._files  # Named tensors keep the last config.
        if isinstance(weights, nn.Module):
            if not models.has_tokenizer(self._given):
                self._given = models.tokenizer_files(models.pretrained(weights)) | self._given
            files = self._given = models.processor_files(source.model) | self._given
        if source.model is not None:  # Loaders would take the folder for an adapter.
            files = {name: data for name, data in files.items() if name != ADAPTER_CONFIG}
        self._files = files = files | source.files(self._dtype)
        if self._quantizer:  # Without this, a loader would take the codes for the weights.
            config = json.loads(files.get(CONFIG, b"{}"))
            config["quantization_config"] = self._quantizer.plan(source, exact)
            files[CONFIG] = json.dumps(config, indent=2).encode()
        ranks = [min(shards.ranks(t)) for t in source.tensors.values() if shards.is_sharded(t)]
        # A stand-in takes its tensor's dtype, and for arithmetic its device too.
        tensors, computes = source.tensors, self._quantizer or source.merger
        casts = {name: tensor if computes else tensor.dtype for name, tensor in tensors.items()}
        for name, dtype in self._narrowed(source, exact).items():
            if ranks or still.get(tensors[name], tensors[name]).dtype == dtype:
                casts[name] = dtype
        if still:
            held = {t: t if isinstance(t, nn.Parameter) else t.clone() for t in tensors.values()}
            source.tensors = {n: shards.local(still.get(t, held[t])) for n, t in tensors.items()}
        # All else is copied, as it is gathered or training will change it before it is coded.
        stays = source.tensors.values() if still or (weights is given and not ranks) else ()
        layers, kept = source.layers(casts), set(map(models.storage_of, stays))
        converted = (self._convert(source, layer, exact, kept) for layer in layers)
        if still:
            return converted, files
        try:  # Only the first rank of a sharded model gets any weights.
            return [*converted] if not ranks or dist.get_rank() == min(ranks) else [], files
        finally:  # Each rank takes part in every collective, even after a failure.
            deque(layers, maxlen=0)

    def dtypes(self, model: nn.Module) -> dict[Tensor, torch.dtype]:
        """The dtype in which each tensor is gathered, or nothing if training must stand still."""
        source, own = _Source(model, self._merge), {*naming.tensors(model).values()}
        rebuilt = source.merger and any(type(m).__name__ == "ParamWrapper" for m in model.modules())
        if rebuilt or not own.issuperset(source.tensors.values()):
            return {}  # peft rebuilds layers in each pass, or computes what it saves.
        narrowed = self._narrowed(source, self._not_cast(source))
        return {tensor: narrowed.get(name, tensor.dtype) for name, tensor in source.tensors.items()}

    def _narrowed(self, source: _Source, exact: set[str]) -> dict[str, torch.dtype]:
        """The tensors that may be cast before they are gathered, so that half as much travels."""
        if self._dtype is None or self._quantizer or source.merger or self._patterns:
            return {}
        wide = {name for name, tensor in source.tensors.items() if tensor.dtype in _WIDE}
        return dict.fromkeys(wide - exact, self._dtype)

    def _not_cast(self, source: _Source) -> set[str]:
        """Their own and saved names. A pattern of `keep_dtype` may match either."""
        tensors = source.tensors
        own, saved = {name for name, tensor in tensors.items() if tensor in self.exact}, set[str]()
        dtypes = {tensor.dtype for tensor in tensors.values() if tensor.ndim > 1} - {torch.bool}
        if any(dtype.itemsize == 1 or dtype == torch.int32 for dtype in dtypes):
            own |= set(filter(_SCALE.search, tensors))  # The checkpoint is quantized already.
        if source.module is not None:
            own |= {name for name, t in tensors.items() if not isinstance(t, nn.Parameter)}
        saved_names = source.shapes(tensors).keys() if self._patterns else set[str]()
        for pattern in self._patterns:
            if not (found := {n for n in (*tensors, *saved_names) if fnmatchcase(n, pattern)}):
                raise ValueError(f"keep_dtype: {pattern!r} matches no tensor")
            own, saved = own | found, saved | (found & saved_names)
        return own | saved | source.shapes(own).keys()

    def _convert(self, source: _Source, layer: Tensors, exact: set[str], kept: set[int]) -> Weights:
        """What lies in the `kept` storages is cast as it is read. The rest goes to the host."""
        published = Weights()
        for name, tensor in source.as_saved(layer).items():
            if self._quantizer and name in self._quantizer.shapes:
                published |= Weights.of(self._quantizer(name, tensor))
                continue
            narrow = tensor.dtype in _WIDE and name not in exact
            dtype = self._dtype if narrow and self._dtype else tensor.dtype
            if models.storage_of(tensor) not in kept:
                tensor = tensor.to(dtype).to("cpu", copy=True)
            published[name] = TorchBytes(name, tensor, dtype)
        return published


class _Quantizer:
    """Block-scaled FP8, in the layout that transformers and vLLM load, with scales that hold still.

    A weight is `code * scale`, with one scale for each square block. A fresh quantization takes
    that from the block's largest weight, so every update would move it, and most of the codes.
    """

    def __init__(self) -> None:
        self._block, self._scales, self.shapes = 0, Tensors(), Shapes()

    def plan(self, source: _Source, exact: set[str]) -> dict[str, object]:
        """Choose the matrices to quantize, and return the `quantization_config` that says so."""
        if source.adapter_files:
            raise ValueError("an adapter is not published in FP8: set merge_adapters=True")
        experts = {n for n in source.names if ".experts." in n and source.tensors[n].ndim > 2}
        names = {n for n, t in source.tensors.items() if t.is_floating_point() and t.itemsize > 1}
        if source.module is not None:
            modules = naming.modules(source.module)
            names &= experts | {f"{p}weight" for p, m in modules if isinstance(m, nn.Linear)}
        matrices = {n: size for n, size in source.shapes(source.tensors).items() if len(size) > 1}
        block, chosen = _fit_blocks(matrices, source.shapes(names).keys() - exact)
        if chosen != self.shapes:
            self._block, self._scales, self.shapes = block, {}, chosen
        # Loaders look for experts under their name in memory, which the saved ones may lack.
        others = {source.names[n] for n in experts if chosen.keys().isdisjoint(source.shapes([n]))}
        others |= matrices.keys() - chosen.keys()
        exempt = {name.removesuffix(".weight") for name in others} | {"lm_head"}
        # transformers takes a layer's experts as one module.
        exempt |= {n.partition(".experts.")[0] + ".experts" for n in others if ".experts." in n}
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [self._block, self._block],
            "modules_to_not_convert": sorted(exempt),
        }

    def __call__(self, name: str, weight: Tensor) -> Tensors:
        """A matrix's codes and scales on the host, under their names in a checkpoint."""
        blocks = weight.float().unflatten(1, (-1, self._block)).unflatten(0, (-1, self._block))
        largest = blocks.abs().amax((1, 3)).nan_to_num(0, posinf=0)
        fresh = (largest * (_HEADROOM / _LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
        held = self._scales.get(name, fresh).to(fresh.device)
        suits = (largest <= _LARGEST * held) & (_SLACK * largest >= _LARGEST * held)
        self._scales[name] = scales = torch.where(suits, held, fresh)
        codes = (blocks / scales[:, None, :, None]).to(_FP8).reshape(weight.shape)
        return {name: codes.cpu(), f"{name}_scale_inv": scales.cpu()}


def _fit_blocks(matrices: Shapes, wanted: set[str]) -> tuple[int, Shapes]:
    """The size of a block, and the matrices to quantize. transformers needs whole blocks.

    Engines' fast kernels need 128, so a smaller block is taken only if most weights need it.
    """
    wanted = {name for name in wanted if _IN_LAYER.search(name) and not _KEPT.search(name)}
    sizes, plans = {n: math.gcd(*s) for n, s in matrices.items() if n in wanted and len(s) == 2}, {}
    for block in _BLOCKS:
        fitting = {name for name, size in sizes.items() if size % block == 0}
        unfit = {_FUSED.sub("", name) for name in matrices.keys() - fitting}
        plans[block] = {n: matrices[n] for n in fitting if _FUSED.sub("", n) not in unfit}
    weights = {block: sum(map(torch.Size.numel, plans[block].values())) for block in _BLOCKS}
    if not (most := max(weights.values())):
        raise ValueError("nothing can go in FP8: no linear layer's sizes are multiples of 32")
    return next((block, plans[block]) for block in _BLOCKS if 2 * weights[block] > most)
