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
_LARGEST, _BLOCKS = 448, (128, 64, 32)
_HEADROOM, _SLACK = 2, 16
"""A new scale leaves room for a block to double. It is kept until the block is 16 times too small.

FP8 is a floating-point format, so a factor of two moves no value but the very smallest.
"""
_IN_LAYER = re.compile(r"(^|\.)\d+\.(.*\.)?weight$")
_KEPT = re.compile(r"(\.|_)(gate|router)\.(\w+\.)?weight$|vision|visual|audio|projector")
_FUSED = re.compile(r"(?<=\.experts)\..*|\b([qkv]|q_a|gate|up)_proj\..*|kv_a_proj_with_mqa\..*")
"""Names that differ only in this belong to one module of an engine, which has one precision."""
_SCALE = re.compile(r"scale|absmax|amax|quant_map")
Shapes = Mapping[str, torch.Size]


def quantizable(module: nn.Module) -> set[str]:
    """The matrices of a model's linear layers and experts."""
    linear = {f"{p}weight" for p, each in naming.modules(module) if isinstance(each, nn.Linear)}
    experts = {n for n, t in naming.tensors(module).items() if ".experts." in n and t.ndim == 3}
    return linear | experts


def scales_among(tensors: Mapping[str, Tensor]) -> set[str]:
    """The scales of a checkpoint that is quantized already, which must not be rounded."""
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.ndim > 1} - {torch.bool}
    if not any(dtype.itemsize == 1 or dtype == torch.int32 for dtype in dtypes):
        return set()
    return {name for name in tensors if _SCALE.search(name.rpartition(".")[2])}


def plan(matrices: Shapes, wanted: Collection[str]) -> tuple[int, Shapes]:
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
        raise ValueError(
            "dtype=float8_e4m3fn: the model has no linear layer whose sizes are multiples of "
            f"{min(_BLOCKS)}, so there is nothing to quantize"
        )
    return next((block, plans[block]) for block in _BLOCKS if 2 * weights[block] > most)


class Quantizer:
    """Quantizes the versions of one model."""

    def __init__(self, block: int, shapes: Shapes) -> None:
        self._block, self.shapes = block, shapes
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
