"""The device behind the pretend GPU: its memory, its streams and its bus.

Work runs at once, and vector clocks say what a real GPU would have been free to reorder. A clock
maps each stream to the number of its operations that are known to have finished. All threads share
the host's clock, since locks and queues pass on what one thread has waited for.
"""

import bisect
import ctypes
import mmap
import threading
import weakref
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

CUDA = torch.device("cuda", 0)
GARBAGE = 0xFF
"""A NaN in every float, and -1 in every signed integer."""
SMALL = 2**16
"""Up to this many bytes, memory is real even while the GPU only counts."""
MAP_NORESERVE = 0x4000


class GpuFault(RuntimeError):
    """The program may give wrong results on a real GPU."""


@dataclass(eq=False)
class Block:
    """The addresses of one storage."""

    start: int
    stop: int
    stream: "Stream | None" = None
    """The stream that allocated it, and that may reuse it as soon as it is freed."""
    recorded: set = field(default_factory=set)
    """The streams that `record_stream` has told the allocator of."""


class Blocks:
    """The live storages of one kind, which can be found by an address within them."""

    def __init__(self, attribute):
        self._attribute, self._sorted, self._dead = attribute, [], deque()

    def of(self, tensor):
        if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not _PLAIN:
            return None
        return getattr(tensor.untyped_storage(), self._attribute, None)

    def add(self, storage, stream=None):
        if old := getattr(storage, self._attribute, None):  # The storage was resized.
            old.free()
        block = Block(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), stream)
        # A storage can die on any thread at any time, so its finalizer only leaves a note.
        block.free = weakref.finalize(storage, self._dead.append, block)
        setattr(storage, self._attribute, block)
        if block.stop > block.start:
            bisect.insort(self._sorted, block, key=_start)
        return block

    def at(self, address):
        for index in reversed(range(bisect.bisect_right(self._sorted, address, key=_start))):
            if (block := self._sorted[index]).free.alive:
                return block if address < block.stop else None
        return None

    def collect(self):
        """Forget the blocks that were freed since the last call, and yield them."""
        while self._dead:
            block = self._dead.popleft()
            if block.stop > block.start:
                first = bisect.bisect_left(self._sorted, block.start, key=_start)
                del self._sorted[self._sorted.index(block, first)]
            yield block


_PLAIN = Tensor.__torch_dispatch__
# These belong to the process, since a cached tensor outlives the test that made it.
ON_GPU, PINNED = Blocks("gpu_block"), Blocks("pinned_block")


def _start(block):
    return block.start


def _join(clock, other):
    for stream, time in other.items():
        clock[stream] = max(time, clock.get(stream, 0))


def extent(tensor):
    """The address of a tensor's first byte, and the one after its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


@contextmanager
def unseen():
    """Within this block, torch works on the host's memory as if there were no pretend GPU."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    gpu: "Device"
    device, device_index = CUDA, 0

    def __init__(self, device=None, priority=0):
        self.clock = {self: 0}

    def __enter__(self):
        self.gpu.thread.streams.append(self)
        return self

    def __exit__(self, *_):
        self.gpu.thread.streams.pop()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with self.gpu.lock:
            _join(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


class Event:
    """Stands in for `torch.cuda.Event`."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self.stream = {}, None

    def record(self, stream=None):
        with Stream.gpu.lock:
            self.stream = stream or Stream.gpu.stream
            self.clock = dict(self.stream.clock)

    def wait(self, stream=None):
        (stream or Stream.gpu.stream).wait_event(self)

    def synchronize(self):
        Stream.gpu.count({"waits": 1}, self.stream)
        Stream.gpu.reach(self.clock)

    def query(self):
        """A poll always finds the work finished. It orders like a wait, but counts as none."""
        Stream.gpu.reach(self.clock)
        return True


@dataclass(eq=False)
class Transfer:
    """A copy between the GPU and pinned memory that the host has not waited for."""

    host: Tensor
    start: int
    stop: int
    data: bytes
    is_upload: bool
    stream: Stream
    time: int

    def finish(self):
        if not self.is_upload:
            ctypes.memmove(self.start, self.data, len(self.data))
        elif ctypes.string_at(self.start, len(self.data)) != self.data:
            raise GpuFault("pinned memory changed before the host had waited for its upload")


class ThreadState(threading.local):
    def __init__(self, default_stream):
        self.streams = [default_stream]


class Device:
    """What the `pretend` fixture gives.

    Attributes:
        counts: The "launches", "copies", "waits", "bytes up" and "bytes down" so far.
        by_stream: The same for each stream. A wait counts for the stream that is waited for.
        by_thread: The same for each `threading.Thread`.
        capacity: The bytes past which an allocation fails.
    """

    def __init__(self):
        self.counts = Counter()
        self.by_stream, self.by_thread = defaultdict(Counter), defaultdict(Counter)
        self.capacity, self.peak = 80 * 2**30, 0
        self.only_counts, self.is_open = False, True
        self.default_stream = Stream()
        self.thread, self.lock = ThreadState(self.default_stream), threading.RLock()
        self.registered = {}
        self._allocated, self._blocks = 0, set()
        self._host_clock, self._streams, self._transfers = {}, set(), []
        self._uses = defaultdict(dict)
        """For each block and stream, the time of the last use by `(start, stop, writes)`."""
        self._freed_in_use = defaultdict(dict)
        """For each stream, the clock that it must reach before it reuses what it has freed."""

    @property
    def stream(self):
        """The current stream of this thread."""
        return self.thread.streams[-1]

    @property
    def allocated(self):
        """The bytes of the live tensors that were made on this device."""
        with self.lock:
            self._collect()
            return self._allocated

    def reset(self):
        """Start the counts and the peak afresh."""
        with self.lock:
            for counts in self.counts, self.by_stream, self.by_thread:
                counts.clear()
            self.peak = self.allocated

    @contextmanager
    def counting_only(self):
        """Within this block nothing is computed, memory is virtual, and downloads are zeros."""
        before, self.only_counts = self.only_counts, True
        try:
            yield self
        finally:
            self.only_counts = before

    def count(self, amounts, stream=None):
        with self.lock:
            self.counts.update(amounts)
            self.by_stream[stream or self.stream].update(amounts)
            self.by_thread[threading.current_thread()].update(amounts)

    def enqueue(self, amounts):
        """Start an operation on the current stream, after all that the host has waited for."""
        self.count(amounts)
        self._streams.add(stream := self.stream)
        _join(stream.clock, self._host_clock)
        stream.clock[stream] += 1

    def use(self, block, start, stop, writes, what):
        """Note that the current operation reads or writes these addresses."""
        if start == stop:
            return
        stream, uses = self.stream, self._uses[block]
        for other, spans in list(uses.items()):
            if (known := stream.clock.get(other, 0)) >= other.clock[other]:
                continue
            for (first, end, wrote), time in spans.items():
                if time > known and (writes or wrote) and first < stop and start < end:
                    raise GpuFault(
                        f"a wait is missing: {what} {'writes' if writes else 'reads'} memory that "
                        f"another stream may still be {'writing' if wrote else 'reading'}"
                    )
        uses.setdefault(stream, {})[start, stop, writes] = stream.clock[stream]

    def use_tensor(self, tensor, writes, what):
        self.use(self.adopt(tensor), *extent(tensor), writes, what)

    def use_addresses(self, addresses, size, writes, what):
        """The same for an array of the addresses of elements, which may lie in several blocks."""
        while addresses.size:
            start, stop = int(addresses.min()), int(addresses.max()) + size
            if not (block := ON_GPU.at(start)) or start + size > block.stop:
                raise GpuFault(f"{what} reaches {start:#x}, which is not in live GPU memory")
            if stop <= block.stop:
                self.use(block, start, stop, writes, what)
                return
            inside = addresses <= block.stop - size
            self.use(block, start, int(addresses[inside].max()) + size, writes, what)
            addresses = addresses[~inside]

    def synchronize(self, device=None):
        with self.lock:
            self.count({"waits": 1})
            self.reach({stream: stream.clock[stream] for stream in self._streams})

    def reach(self, clock):
        """Let the host learn that the work up to this clock has finished."""
        with self.lock:
            _join(self._host_clock, clock)
            done = [t for t in self._transfers if t.time <= self._host_clock.get(t.stream, 0)]
            self._forget(done)
            for transfer in done:
                transfer.finish()

    def _forget(self, transfers):
        if gone := set(transfers):
            self._transfers = [transfer for transfer in self._transfers if transfer not in gone]

    def empty(self, like, place):
        """A tensor with the layout of one on the meta device, on "cuda", "cpu" or "pinned"."""
        size = like.untyped_storage().nbytes()
        if place == "cuda":
            self._check_room(size)
        if self.only_counts and size > SMALL:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        else:
            storage = torch.UntypedStorage(size)
            ctypes.memset(storage.data_ptr(), 0 if self.only_counts else GARBAGE, size)
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
        return self.place(tensor.set_(storage, 0, like.shape, like.stride()), place)

    def place(self, tensor, place):
        """Declare where a new tensor lies."""
        if place == "cuda":
            self.adopt(tensor)
        elif place == "pinned":
            deque(PINNED.collect(), 0)
            PINNED.add(tensor.untyped_storage())
        return tensor

    def adopt(self, tensor):
        """The tensor's block of GPU memory, which is allocated now if it is new or resized."""
        storage, block = tensor.untyped_storage(), ON_GPU.of(tensor)
        start, size = storage.data_ptr(), storage.nbytes()
        if block and (block.start, block.stop) == (start, start + size):
            return block
        self._check_room(size)
        self._check_reuse()
        self._blocks.add(block := ON_GPU.add(storage, self.stream))
        self._allocated += size
        self.peak = max(self.peak, self.allocated)
        # The allocator may hand out memory that earlier work of this stream still uses.
        self.use(block, block.start, block.stop, True, "an allocation")
        return block

    def _check_room(self, size):
        if size > (free := self.capacity - self.allocated):
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size} bytes wanted, {free} free")

    def _check_reuse(self):
        for other, time in self._freed_in_use.pop(self.stream, {}).items():
            if time > max(self.stream.clock.get(other, 0), self._host_clock.get(other, 0)):
                raise GpuFault(
                    "a wait or record_stream is missing: this allocation may reuse the memory of "
                    "a tensor that was freed while another stream was using it"
                )

    def _collect(self):
        for block in ON_GPU.collect():
            for stream, spans in self._uses.pop(block, {}).items():
                if stream is not block.stream and stream not in block.recorded:
                    _join(self._freed_in_use[block.stream], {stream: max(spans.values())})
            if block in self._blocks:
                self._blocks.remove(block)
                self._allocated -= block.stop - block.start

    def is_pinned(self, tensor):
        start, stop = extent(tensor)
        if PINNED.of(tensor) or PINNED.at(start):
            return True
        return any(at <= start and stop <= at + size for at, size in [*self.registered.items()])

    def copy(self, target, source, non_blocking=False):
        """Copy across the bus."""
        if not target.numel():
            return target
        is_upload = bool(ON_GPU.of(target))
        host, remote = (source, target) if is_upload else (target, source)
        self.enqueue({"copies": 1, "bytes up" if is_upload else "bytes down": target.nbytes})
        self.use_tensor(remote, is_upload, "an upload" if is_upload else "a download")
        start, stop = extent(host)
        # Torch gathers or converts any other host tensor in pageable memory.
        is_direct = stop - start == host.nbytes and source.shape == target.shape
        is_direct &= host.is_contiguous() or host.stride() == remote.stride()
        is_direct &= host.dtype == target.dtype
        is_async = non_blocking and is_direct and self.is_pinned(host)
        if not self.only_counts:
            self._move(target, source, host, is_async)
        elif not is_upload:
            _zero(target)
        elif target.nbytes <= SMALL:  # The program may cache a table for later, real work.
            target.copy_(source)
        if non_blocking and is_upload and not is_async:
            self.count({"waits": 1})  # CUDA may wait for the stream here, but does not promise to.
        elif not is_async:
            self.stream.synchronize()
        return target

    def _move(self, target, source, host, is_async):
        stream, is_upload, (start, stop) = self.stream, host is source, extent(host)
        earlier = [t for t in self._transfers if t.start < stop and start < t.stop]
        earlier = [t for t in earlier if not (is_upload and t.is_upload)]
        if any(t.time > stream.clock.get(t.stream, 0) for t in earlier):
            raise GpuFault("a wait is missing: another stream still copies this pinned memory")
        # This copy sees the outcome of the earlier ones, although the host does not yet.
        for transfer in earlier:
            transfer.finish()
        self._forget(t for t in earlier if t.is_upload)
        target.copy_(source)
        spoiled = [t for t in earlier if not t.is_upload]
        if is_async and not (is_upload and earlier):
            data, time = ctypes.string_at(start, stop - start), stream.clock[stream]
            self._transfers.append(Transfer(host, start, stop, data, is_upload, stream, time))
            spoiled += [] if is_upload else self._transfers[-1:]
        elif not is_upload:  # The host waits for this download, so the earlier ones are over.
            self._forget(spoiled)
            spoiled = []
        for transfer in spoiled:
            ctypes.memset(transfer.start, GARBAGE, transfer.stop - transfer.start)


def _zero(tensor):
    """Zero a host tensor. A large one gives its pages back in place of touching them."""
    start, stop = extent(tensor)
    if tensor.nbytes > SMALL and tensor.is_contiguous():
        first, last = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        ctypes.memset(start, 0, first - start)
        ctypes.memset(last, 0, stop - last)
        # Only private, anonymous pages come back as zeros, which this byte tells.
        ctypes.memset(first, GARBAGE, 1)
        span = ctypes.c_void_p(first), ctypes.c_size_t(last - first)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
        if ctypes.string_at(first, 1) == b"\0":
            return
    tensor.zero_()
