"""Moves tensors between the host and a GPU, waiting for the GPU as seldom as possible.

All work goes to the caller's stream, so it runs in the order in which it is written.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`, unless it is there. A pinned one must not change until `wait`."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        # Pinning costs nothing if it is pinned already. A copy from pageable memory would wait.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def write_back(home: Tensor | None, values: Tensor | None) -> None:
    """Copy `values` back to `home`, which they were uploaded from. Read `home` after `wait`."""
    if home is not None and values is not None and values is not home:
        home.copy_(values, non_blocking=values.is_cuda)


def download(tensor: Tensor) -> Tensor:
    """Start to copy a tensor to the host. The copy may be read after the next `wait`."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=tensor.is_cuda)


def wait(devices: Iterable[torch.device]) -> None:
    """Wait until these devices have finished their queued work."""
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one wait for all of them."""
    copies = [download(tensor) for tensor in tensors]
    wait(tensor.device for tensor in tensors)
    return copies
