"""Block-scaled FP8, in the layout that transformers and vLLM load, with scales that hold still.

A weight is `code * scale`, with one scale for each square block. A fresh quantization takes that
from the block's largest weight, so every update would move it, and with it most of the codes.
"""

import math
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from diloco_sparse import naming

DTYPE = torch.float8_e4m3fn
_LARGEST, _BLOCK, _SMALLEST_BLOCK = 448, 128, 32
_HEADROOM, _SLACK = 2, 16
"""A new scale leaves room for a block to double. It is kept until the block is 16 times too small.

FP8 is a floating-point format, so a factor of two moves no value but the very smallest.
"""
_ROUTER = re.compile(r"(\.|_)(gate|router)\.(\w+\.)?weight$")
_SCALE = re.compile(r"scale|absmax|amax|quant_map")


def quantizable(module: nn.Module) -> set[str]:
    """The matrices of a model's layers and experts, without its embeddings, head and routers."""
    linear = {f"{p}weight" for p, each in naming.modules(module) if isinstance(each, nn.Linear)}
    experts = {n for n, t in naming.tensors(module).items() if ".experts." in n and t.ndim == 3}
    return in_layers(linear | experts)


def in_layers(names: Collection[str]) -> set[str]:
    return {name for name in names if re.search(r"(^|\.)\d+\.", name) and not _ROUTER.search(name)}


def scales_among(tensors: Mapping[str, Tensor]) -> set[str]:
    """The scales of a checkpoint that is quantized already, which must not be rounded."""
    matrices = (tensor for tensor in tensors.values() if tensor.ndim > 1)
    if not any(
        t.itemsize == 1 or t.dtype == torch.int32 for t in matrices if t.dtype != torch.bool
    ):
        return set()
    return {name for name in tensors if _SCALE.search(name.rpartition(".")[2])}


def fits(name: str, shape: torch.Size) -> bool:
    """Whether a saved tensor can be cut into whole blocks, which transformers needs."""
    whole = all(size and size % _SMALLEST_BLOCK == 0 for size in shape)
    return name.endswith(".weight") and len(shape) == 2 and whole


class Quantizer:
    """Quantizes the versions of one model."""

    def __init__(self, shapes: Mapping[str, torch.Size]) -> None:
        """`shapes` are those of the matrices to quantize. Blocks are smaller if they must be."""
        if not shapes:
            raise ValueError(
                "dtype=float8_e4m3fn: the model has no linear layer whose sizes are multiples of "
                f"{_SMALLEST_BLOCK}, so there is nothing to quantize"
            )
        self.shapes = dict(shapes)
        self._block = math.gcd(_BLOCK, *(size for shape in shapes.values() for size in shape))
        self._scales: dict[str, Tensor] = {}

    def config(self, others: Collection[str]) -> dict[str, object]:
        """The `quantization_config`, given the names of the matrices that are not quantized."""
        modules = {name.removesuffix(".weight") for name in others} | {"lm_head"}
        # transformers takes a layer's experts as one module.
        modules |= {n.partition(".experts.")[0] + ".experts" for n in others if ".experts." in n}
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [self._block, self._block],
            "modules_to_not_convert": sorted(modules),
        }

    def __call__(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """A matrix's codes and scales, under their names in a checkpoint."""
        blocks = weight.float().unflatten(1, (-1, self._block)).unflatten(0, (-1, self._block))
        largest = blocks.abs().amax((1, 3)).nan_to_num(0, posinf=0)
        fresh = (largest * (_HEADROOM / _LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
        held = self._scales.get(name, fresh).to(fresh.device)
        suits = (largest <= _LARGEST * held) & (_SLACK * largest >= _LARGEST * held)
        self._scales[name] = scales = torch.where(suits, held, fresh)
        codes = (blocks / scales[:, None, :, None]).to(DTYPE).reshape(weight.shape)
        return {name: codes, f"{name}_scale_inv": scales}
