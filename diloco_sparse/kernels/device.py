"""Where kernels run: compiled by numba on the host's threads, or on a GPU.

Work for a GPU goes to the caller's stream, so it runs in the order in which it is written. The host
waits for it as seldom as possible.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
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


def kernel(function: F, **options: Any) -> F:
    """Compile without the GIL and with strict IEEE arithmetic, cached on disk where possible."""
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return cast(F, numba.njit(**options)(function))


def parallel_map(
    function: Callable[[T], R], items: Sequence[T], *, threaded: bool = True
) -> list[R]:
    """Map on as many threads as torch is set to use, or on this one unless `threaded`."""
    threads = min(torch.get_num_threads(), len(items)) if threaded else 1
    if threads <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, "diloco-sparse") as pool:
        return list(pool.map(function, items))


def parallel_stream(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `parallel_map`, but lazy: it runs only as far ahead as keeps the threads busy."""
    threads = min(torch.get_num_threads(), len(items))
    if threads <= 1:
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
