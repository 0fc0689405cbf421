"""Runs kernels on several chunks at once. They release the GIL, so threads are enough."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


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
