"""Allocates the anchor, the residual, the outer optimizer's state and the snapshots for overlap."""

import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from diloco_sparse.kernels.device import Floats
from diloco_sparse.wire.primitives import Bytes

_LINE, _BLOCK = 16, 2**25
"""The FP32 values in a cache line, and in a block of the host's storage."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""


@dataclass
class Storage:
    """Where the anchor, the residual and the outer optimizer's state are kept."""

    device: torch.device
    pinned: bool
    gpu: torch.device | None = None
    """The GPU to pin through, so that no CUDA context is opened on another."""
    _unused: Floats = field(default_factory=lambda: np.empty(0, np.float32), init=False)
    _idle: dict[int, list[Bytes]] = field(default_factory=lambda: defaultdict(list), init=False)
    """The pinned buffers of earlier snapshots that nothing refers to any more, by size."""

    @classmethod
    def for_model(cls, modules: Iterable[nn.Module], device: torch.device, *, pin: bool) -> Self:
        """Storage on `device`, which is pinned only if a parameter is on a GPU."""
        gpu = next((p.device for m in modules for p in m.parameters() if p.is_cuda), None)
        return cls(device, pin and device.type == "cpu" and gpu is not None, gpu)

    def zeros(self, shape: torch.Size) -> Tensor:
        """A new FP32 tensor."""
        size = shape.numel()
        if self.device.type != "cpu" or not size:
            return torch.zeros(shape, dtype=torch.float32, device=self.device)
        if self.pinned:
            return torch.from_numpy(_pinned(4 * size, self.gpu).view(np.float32)).view(shape)
        # A pass over all weights runs much faster on huge pages. numpy asks for them, but only for
        # large arrays, so tensors are cut from those, each starting on a cache line.
        if size > len(self._unused):
            block = np.zeros(max(size, _BLOCK) + _LINE, np.float32)
            self._unused = block[-block.ctypes.data // 4 % _LINE :]
        taken, self._unused = self._unused[:size], self._unused[size + -size % _LINE :]
        return torch.from_numpy(taken).view(shape)

    def snapshot(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor, in its own dtype. It is whole after the next `device.wait`.

        Pinning is slow, so a pinned buffer is used again, but only when the last tensor that views
        it has gone. A `state_dict` may hold a snapshot long after its round.
        """
        if not self.pinned or not tensor.numel():
            # An asynchronous copy to the host would make torch pin the result.
            return tensor.to(self.device, copy=True, non_blocking=self.device.type == "cuda")
        idle = self._idle[tensor.nbytes]
        buffer = idle.pop() if idle else _pinned(tensor.nbytes, self.gpu)
        lease = buffer.view()
        weakref.finalize(lease, idle.append, buffer)
        copy = torch.from_numpy(lease).view(tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor, non_blocking=True)


def _pinned(size: int, gpu: torch.device | None) -> Bytes:
    """Zeroed bytes on the host, which are pinned for as long as anything views them.

    torch's own pinned allocator rounds each tensor up to a power of two, and keeps what is freed.
    This rounds up to a page. The mapping is a shared one, as CUDA's own are: private pages that are
    pinned would be copied for each process that a data loader forks.
    """
    buffer = np.frombuffer(mmap.mmap(-1, size), np.uint8)
    address = buffer.ctypes.data
    with torch.cuda.device(gpu):
        status = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))
    if status != 0:
        raise RuntimeError(
            f"{size:,} more bytes of host memory could not be pinned (CUDA error {status}); "
            "pass pin_memory=False to do without"
        )
    # numpy runs this before it lets go of the mapping. At exit, CUDA may already be gone.
    finalizer = weakref.finalize(buffer, _unpin, address, gpu, os.getpid())
    finalizer.atexit = False
    return buffer


def _unpin(address: int, gpu: torch.device | None, process: int) -> None:
    if os.getpid() == process:  # A forked child must not call CUDA.
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(address)
