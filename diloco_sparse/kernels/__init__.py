"""The loops over weights, three times: `reference` for any device, `cpu` and `gpu` for speed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import TypeVar

import torch

from diloco_sparse.kernels import cpu, device, reference

T = TypeVar("T")
R = TypeVar("R")


def on(tensor: torch.Tensor) -> ModuleType:
    """The fastest kernels for this tensor's device."""
    if device.has_kernels(tensor):
        from diloco_sparse.kernels import gpu

        return gpu
    return cpu if tensor.is_cpu else reference


def parallel_map(function: Callable[[T], R], items: Sequence[T], *, wide: bool = True) -> list[R]:
    """Map on as many threads as torch is set to use, or on this one unless `wide`."""
    threads = min(torch.get_num_threads(), len(items)) if wide else 1
    if threads <= 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, "diloco-sparse") as pool:
        return list(pool.map(function, items))


def parallel_stream(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `parallel_map`, but only as far ahead of its consumer as keeps the threads busy."""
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
