"""Chooses the kernels for a tensor's device."""

import warnings
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from diloco_sparse.kernels import cpu, reference


def kernels_for(tensor: Tensor) -> ModuleType:
    """The fastest of `gpu`, `cpu` and `reference` that can work on this tensor."""
    if has_gpu_kernels(tensor):
        from diloco_sparse.kernels import gpu

        return gpu
    return cpu if tensor.is_cpu else reference


def has_gpu_kernels(tensor: Tensor) -> bool:
    """Whether the Triton kernels can work on this tensor."""
    return tensor.is_cuda and _triton_works(tensor.device)


@cache
def _triton_works(device: torch.device) -> bool:
    """Try a kernel: Triton may be absent, lack a C compiler, or not know the GPU."""
    try:
        from diloco_sparse.kernels import gpu

        gpu.checksum(torch.ones(1, dtype=torch.float32, device=device))
    except Exception as error:
        warnings.warn(
            f"Triton does not work on {device}, so slower code runs: {error}", stacklevel=1
        )
        return False
    return True
