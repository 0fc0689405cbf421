"""Where an island's state lies, and the stream on which a round works beside training."""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diloco_sparse.kernels.device import has_triton
from diloco_sparse.wire.primitives import Bytes

_LINE = 16
"""The FP32 values in a cache line."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""
_MOST_OF_THE_ROOM = 1 / 3
"""The share that the state may take by default of the GPU memory that is left for activations."""


class Storage:
    """Allocates the state of these weights, which takes so many bytes for each.

    Without a `device`, it lies on their GPU if it fits. Where no kernels run, the host takes it.
    """

    def __init__(
        self, weights: Sequence[Tensor], device: torch.device | None, nbytes: int, *, pin: bool
    ) -> None:
        places = list({tensor.device for tensor in weights})
        self._gpu = places[0] if [place.type for place in places] == ["cuda"] else None
        if device is None and self._gpu:
            free = torch.cuda.mem_get_info(self._gpu)[0] + torch.cuda.memory_reserved(self._gpu)
            to_come = 3 * sum(tensor.nbytes for tensor in weights)  # Gradients and Adam's moments.
            room = free - torch.cuda.memory_allocated(self._gpu) - to_come
            fits = nbytes * sum(tensor.numel() for tensor in weights) <= _MOST_OF_THE_ROOM * room
            device = self._gpu if fits else None
        self.device = device if device and has_triton(device) else torch.device("cpu")
        self._pins = pin and self._gpu is not None and self.device.type == "cpu"
        self._snapshot, self._arrival = self.zeros(0), list[Any]()

    def zeros(self, size: int, *, crosses_bus: bool = False) -> Tensor:
        """A new flat FP32 tensor."""
        if self.device.type != "cpu" or not size:
            return torch.zeros(size, dtype=torch.float32, device=self.device)
        if self._pins and crosses_bus:
            return torch.from_numpy(_pinned(4 * size, self._gpu).view(np.float32))
        block = np.zeros(size + _LINE, np.float32)  # Unlike torch, numpy asks for huge pages.
        return torch.from_numpy(block[-block.ctypes.data // 4 % _LINE :][:size])

    def snapshot(self, size: int) -> Tensor:
        """The buffer for a copy of a fragment's local weights. All fragments use it, in turn."""
        if len(self._snapshot) < size:
            self._snapshot = self.zeros(size, crosses_bus=True)
        return self._snapshot

    def copy(self, targets: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Copy weights to the snapshot. Neither may be touched until `wait`."""
        if self._pins:
            with self.aside():
                torch._foreach_copy_(list(targets), list(weights), non_blocking=True)
                self._arrival = [self._stream.record_event()]
        elif targets:
            torch._foreach_copy_(list(targets), list(weights))

    def wait(self) -> None:
        for event in self._arrival:
            event.synchronize()
        self._arrival = []

    def aside(self) -> AbstractContextManager[Any]:
        """A block for any thread. Its work for the GPU follows only what has been queued by now."""
        if self._gpu is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._gpu))
        return torch.cuda.stream(self._stream)

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._gpu)  # type: ignore[no-untyped-call]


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
