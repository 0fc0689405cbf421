"""Where kernels run: compiled by numba on the host's threads, or on a GPU.

Work for a GPU goes to the caller's stream, so it runs in the order in which it is written. The host
waits for it as seldom as possible.
"""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
R = TypeVar("R")

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

_RANGE = 2**18
"""How many entries are worth handing to a thread."""


def kernel(function: F, **options: Any) -> F:
    """Compile without the GIL and with strict IEEE arithmetic, cached on disk where possible."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return cast(F, numba.njit(**options)(function))


def cores() -> int:
    """As many as torch is set to use. Beside a GPU, all of the rank's: torchrun sets only one."""
    if not torch.cuda.is_initialized():
        return torch.get_num_threads()
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((usable or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.get_num_threads())


def parallel_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    if (threads := min(cores(), len(items))) <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, "diloco-sparse") as pool:
        return list(pool.map(function, items))


def parallel_ranges(function: Callable[[slice], R], offsets: NDArray[np.int64]) -> list[R]:
    """Map over ranges of chunks with about as many entries each, given where each one's begin."""
    cuts = np.unique(np.searchsorted(offsets, np.arange(_RANGE, offsets[-1], _RANGE)))
    return parallel_map(function, [slice(*ends) for ends in pairwise([0, *cuts, len(offsets) - 1])])


def parallel_stream(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `parallel_map`, but lazy: it runs only as far ahead as keeps the threads busy."""
    if (threads := min(cores(), len(items))) <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "diloco-sparse") as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`, unless it is there. A pinned one must not change until `wait`."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        # Pinning costs nothing if it is pinned already. A copy from pageable memory would wait.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def put(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array as a tensor on `device`."""
    return upload(torch.from_numpy(array), device)


def wait(devices: Iterable[torch.device]) -> None:
    """Wait until these devices have finished their queued work."""
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, with one wait for all of them."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    wait(tensor.device for tensor in tensors)
    return copies


@cache
def has_triton(device: torch.device) -> bool:
    """Try a kernel: Triton may be absent, lack a C compiler, or not know the GPU."""
    if device.type != "cuda":
        return False
    try:
        import_module(f"{__package__}.gpu").try_out(device)
    except Exception as error:
        warnings.warn(f"Triton fails on {device}, so the host does its work: {error}", stacklevel=1)
        return False
    return True
