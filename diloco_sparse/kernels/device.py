"""Where kernels run and their state lies: on the host with numba's threads, or on a GPU.

Work for a GPU goes to the caller's stream, so it runs in the order in which it is written. The host
waits for it as seldom as possible.
"""

import mmap
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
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
LINE = 16
"""The FP32 values in a cache line."""
_PORTABLE = 1
"""cudaHostRegisterPortable: the memory counts as pinned for every GPU."""
_MOST_OF_THE_ROOM = 1 / 3
"""The share that the state may take by default of the GPU memory that is left for activations."""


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
        yield from map(Future.result, pending)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device`, unless it is there. A pinned one must not change until `wait`."""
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


class Storage:
    """Allocates the state of a rank that trains these weights: `each` bytes for the `owned` ones.

    Without a `device`, it lies on their GPU if it fits. Where no kernels run, the host takes it.
    """

    def __init__(
        self, weights: Sequence[Tensor], owned: int, each: int, device: Any, pin: bool
    ) -> None:
        places = list({tensor.device for tensor in weights})
        self._gpu = places[0] if [place.type for place in places] == ["cuda"] else None
        if device is None and self._gpu:
            free = torch.cuda.mem_get_info(self._gpu)[0] + torch.cuda.memory_reserved(self._gpu)
            to_come = 3 * sum(tensor.nbytes for tensor in weights)  # Gradients and Adam's moments.
            room = free - torch.cuda.memory_allocated(self._gpu) - to_come
            device = self._gpu if owned * each <= _MOST_OF_THE_ROOM * room else None
        self.device: torch.device = device if device and has_triton(device) else torch.device("cpu")
        self._pins = pin and self._gpu is not None and self.device.type == "cpu"
        self._snapshot, self._arrival = self.zeros(0), list[Any]()

    def zeros(self, size: int, *, crosses_bus: bool = False) -> Tensor:
        """A new flat FP32 tensor."""
        if self.device.type != "cpu" or not size:
            return torch.zeros(size, dtype=torch.float32, device=self.device)
        if self._pins and crosses_bus:
            return torch.from_numpy(_pinned(4 * size, self._gpu).view(np.float32))
        block = np.zeros(size + LINE, np.float32)  # Unlike torch, numpy asks for huge pages.
        return torch.from_numpy(block[-block.ctypes.data // 4 % LINE :][:size])

    def snapshot(self, size: int) -> Tensor:
        """The buffer for a copy of a fragment's local weights. All fragments use it, in turn."""
        if len(self._snapshot) < size:
            self._snapshot = self.zeros(size, crosses_bus=True)
        return self._snapshot

    @torch.no_grad()
    def copy(self, targets: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        """Copy weights to the snapshot. Neither may be touched until `wait`."""
        if self._pins and targets:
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
        return torch.cuda.Stream(self._gpu)


def _pinned(size: int, gpu: torch.device | None) -> NDArray[np.uint8]:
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
