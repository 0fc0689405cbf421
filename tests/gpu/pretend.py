"""A pretend GPU for a CPU build of torch, which refuses what could go wrong on a real one.

Its tensors are host tensors whose storages `pretend_device` knows. A function mode makes them look
like CUDA tensors from Python, a dispatch mode checks and counts each operator, and Triton's
interpreter runs the kernels. It has no NCCL, CUDA graphs, autocast or second GPU, and its rounding
is the host's. `torch.cuda.is_available()` still tells whether there is a real one.
"""

import gc
import math
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import FunctionType, SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from tests.gpu.pretend_device import CUDA, ON_GPU, SMALL, Device, Event, GpuFault, Stream, unseen

aten = torch.ops.aten
EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
METADATA = {aten.set_, aten._unsafe_view, aten.is_same_size, aten.is_set_to}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITING = {aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
WAITING |= {aten._unique2, aten.unique_dim, aten.unique_consecutive}
"""The host needs the result of these, or its size."""
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
FOREACH_ELEMENTS, FOREACH_TENSORS = 2**24, 100
"""What one launch of a `_foreach` operation takes at most."""


class Call(threading.local):
    """What the function mode tells the dispatch mode about this thread's call into torch."""

    place = None
    """Where new tensors belong. Torch's own code would put them beside its arguments."""
    is_python = False


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def place_of(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


def on_meta(op, args, kwargs):
    def blank(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, blank, (args, kwargs))
    return op(*args, **kwargs | ({"device": "meta"} if signature(op).makes else {}))


@cache
def signature(op):
    arguments, kind = op._schema.arguments, op.overloadpacket
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return SimpleNamespace(
        names=[argument.name for argument in arguments],
        written=[a.name for a in arguments if a.alias_info and a.alias_info.is_write],
        makes=kind is not aten._to_copy and any(a.name == "device" for a in arguments),
        is_free=op.is_view or kind in METADATA or torch.Tag.inplace_view in op.tags,
        is_foreach=kind.__name__.startswith(("_foreach", "_fused", "_amp_foreach")),
        is_composite=op.namespace == "aten" and has_kernel(op.name(), "CompositeImplicitAutograd"),
    )


class Operators(TorchDispatchMode):
    """Checks, counts and runs the operators that touch the GPU."""

    def __init__(self, gpu, call):
        super().__init__()
        self.gpu, self.call = gpu, call

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or each operator would pass through `torch.compiler.disable`.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            tensors = [*tensors_in(args), *tensors_in(kwargs.values())]
            place = "cuda" if any(map(ON_GPU.of, tensors)) else "cpu"
            if signature(op).makes:
                asked = kwargs.get("device")
                place = asked.type if asked and asked.type != "cpu" else self.call.place or place
            elif op is aten.lift_fresh.default and self.call.is_python:
                place = self.call.place or place
            is_virtual = self.gpu.only_counts and op.overloadpacket in EMPTY | ZEROS
            is_ours = place in ("cuda", "pinned") or (is_virtual and place == "cpu")
            if not (is_ours and self.gpu.is_open):
                return op(*args, **kwargs)
            if signature(op).is_composite:  # Inference mode leaves these whole.
                with pushed(self):
                    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            with self.gpu.lock:
                if signature(op).makes:
                    return self._make(op, args, kwargs | {"device": torch.device("cpu")}, place)
                return self._operate(op, args, kwargs, tensors)

    def _make(self, op, args, kwargs, place):
        gpu, kind = self.gpu, op.overloadpacket
        if place == "cuda" and kind not in EMPTY:
            gpu.enqueue({"launches": 1})
        if kind in EMPTY or (gpu.only_counts and (place == "cuda" or kind in ZEROS)):
            return gpu.empty(on_meta(op, args, kwargs), place)
        return gpu.place(op(*args, **kwargs), place)

    def _operate(self, op, args, kwargs, tensors):
        gpu, kind = self.gpu, op.overloadpacket
        if kind is aten.lift_fresh and not ON_GPU.of(args[0]):
            return gpu.copy(gpu.place(torch.empty_like(args[0]), "cuda"), args[0])
        if signature(op).is_free:
            result = op(*args, **kwargs)
            if kind is aten.resize_:
                gpu.adopt(result)
            return result
        if kind is aten._local_scalar_dense:
            return gpu.copy(torch.empty_like(args[0]), args[0]).item()
        if kind is aten.copy_ and not all(map(ON_GPU.of, tensors)):
            return gpu.copy(*args, **kwargs)
        if kind is aten._foreach_copy_ and not all(map(ON_GPU.of, tensors)):
            with pushed(self):
                for target, source in zip(*args[:2], strict=True):
                    target.copy_(source, *args[2:], **kwargs)
            return None
        return self._launch(op, args, kwargs, tensors)

    def _launch(self, op, args, kwargs, tensors):
        gpu, kind = self.gpu, op.overloadpacket
        named = dict(zip(signature(op).names, args, strict=False)) | kwargs
        written = [*tensors_in(named.get(name) for name in signature(op).written)]
        indices = [*tensors_in(args[1])] if kind in INDEXING else []
        is_written = {id(tensor) for tensor in written}
        for tensor in tensors:
            may_be_on_host = not tensor.ndim or any(tensor is index for index in indices)
            if not ON_GPU.of(tensor) and (id(tensor) in is_written or not may_be_on_host):
                raise RuntimeError(f"{op} needs all tensors on the same device, not cuda:0 and cpu")
        for index in indices:
            if not ON_GPU.of(index):
                gpu.copy(gpu.place(torch.empty_like(index), "cuda"), index)
        launches = 1
        if signature(op).is_foreach:
            firsts = [*tensors_in(args[:1])]
            elements = sum(tensor.numel() for tensor in firsts)
            launches = math.ceil(max(elements / FOREACH_ELEMENTS, len(firsts) / FOREACH_TENSORS))
        gpu.enqueue({"launches": launches})
        for tensor in filter(ON_GPU.of, tensors):
            gpu.use_tensor(tensor, id(tensor) in is_written, op)
        result = self._skip(op, args, kwargs, written) if gpu.only_counts else op(*args, **kwargs)
        for tensor in tensors_in([result]):
            gpu.adopt(tensor)
        has_mask = any(index.dtype == torch.bool for index in indices)
        is_fill = kind is not aten.index and has_mask and args[2].numel() == 1
        if kind in WAITING or (has_mask and not is_fill):
            gpu.stream.synchronize()
        return result

    def _skip(self, op, args, kwargs, written):
        """A result of the right shape, as if all memory held zeros."""
        if op.overloadpacket in (aten.equal, aten.allclose):
            return True
        if op.overloadpacket is aten.nonzero:
            return torch.empty(0, args[0].ndim, dtype=torch.int64)
        if not op._schema.returns:
            return None
        if written and all(result.alias_info for result in op._schema.returns):
            return written[0] if len(op._schema.returns) == 1 else tuple(written)
        shapes = on_meta(op, args, kwargs)
        return tree_map_only(Tensor, lambda like: self.gpu.empty(like, "cuda"), shapes)


class Functions(TorchFunctionMode):
    """Answers for the device in Python, where the operators below see only the host."""

    def __init__(self, gpu, call):
        super().__init__()
        self.gpu, self.call = gpu, call

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if not self.gpu.is_open:
            return function(*args, **kwargs)
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ATTRIBUTES and ON_GPU.of(args[0]):
                return ATTRIBUTES[attribute]
            return function(*args)
        if function is getattr(Tensor, name, None) and hasattr(self, method := f"on_{name}"):
            return getattr(self, method)(*args, **kwargs)
        place = None
        if kwargs.get("device") is not None:
            place = place_of(kwargs["device"])
            kwargs = kwargs | {"device": "cpu"} if place == "cuda" else kwargs
        elif any(map(ON_GPU.of, tensors_in([*args, *kwargs.values()]))):
            place = "cuda"
        if kwargs.get("pin_memory"):
            if place == "cuda":
                raise RuntimeError("only tensors on the host can be pinned")
            place, kwargs = "pinned", kwargs | {"pin_memory": False}
        if place in ("cpu", "cuda", "pinned") and (function in FROM_DATA or name == "new_tensor"):
            return self._from_data(function, args, kwargs, place)
        with self._placing(place, is_python=isinstance(function, FunctionType)):
            return function(*args, **kwargs)

    @contextmanager
    def _placing(self, place, is_python=False):
        before = self.call.place, self.call.is_python
        self.call.place, self.call.is_python = place, is_python
        try:
            yield
        finally:
            self.call.place, self.call.is_python = before

    def _from_data(self, function, args, kwargs, place):
        tensor = function(*args, **{k: v for k, v in kwargs.items() if k != "requires_grad"})
        tensor = self.on_pin_memory(tensor) if place == "pinned" else self.on_to(tensor, place)
        return tensor.requires_grad_() if kwargs.get("requires_grad") else tensor

    def on_to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], int):
            args = CUDA, *args[1:]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        here = "cuda" if ON_GPU.of(tensor) else tensor.device.type
        there = "cuda" if any(map(ON_GPU.of, tensors_in(args))) else device.type if device else here
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        if "cuda" not in (here, there):
            return tensor.to(*args, copy=copy, **kwargs)
        if here == there:
            return tensor.to(copy=copy, **options)
        if there == "meta":
            return torch.empty_like(tensor, device=there, **options)
        with self._placing("pinned" if there == "cpu" and non_blocking else there):
            result = torch.empty_like(tensor, device="cpu", **options)
        return result.copy_(tensor, non_blocking)

    def on_cpu(self, tensor, **options):
        return self.on_to(tensor, "cpu", **options)

    def on_cuda(self, tensor, device=None, non_blocking=False, **options):
        return self.on_to(tensor, CUDA, non_blocking=non_blocking, **options)

    def on_type_as(self, tensor, other):
        return self.on_to(tensor, other)

    def on_get_device(self, tensor):
        return 0 if ON_GPU.of(tensor) else tensor.get_device()

    def on_tolist(self, tensor):
        return self.on_cpu(tensor.detach()).tolist()

    def on_numpy(self, tensor, *, force=False):
        if ON_GPU.of(tensor) and not force:
            raise TypeError("can't convert a cuda:0 tensor to numpy; copy it to the host first")
        return self.on_cpu(tensor).numpy(force=force)

    def on___array__(self, tensor, dtype=None):
        return np.asarray(self.on_numpy(tensor), dtype)

    def on___deepcopy__(self, tensor, memo):
        if ON_GPU.of(tensor):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return tensor.__deepcopy__(memo)

    def on___repr__(self, tensor, **options):
        with unseen():
            return tensor.__repr__(**options) + (" on cuda:0" if ON_GPU.of(tensor) else "")

    def on_is_pinned(self, tensor):
        with self.gpu.lock:
            return self.gpu.is_pinned(tensor)

    def on_pin_memory(self, tensor):
        if ON_GPU.of(tensor):
            raise RuntimeError("only tensors on the host can be pinned")
        if self.on_is_pinned(tensor):
            return tensor
        with self._placing("pinned"):
            pinned = torch.empty_like(tensor)
        is_unread = self.gpu.only_counts and tensor.nbytes > SMALL
        return pinned if is_unread else pinned.copy_(tensor)


def record_stream(tensor, stream):
    """Torch's own method would refuse our streams before any mode saw the call."""
    if not (block := ON_GPU.of(tensor)):
        raise NotImplementedError("record_stream needs a tensor on the GPU")
    block.recorded.add(stream)


@contextmanager
def pushed(operators):
    """Enter a dispatch mode without its `__enter__`, whose global flags threads would confuse."""
    torch._C._push_on_torch_dispatch_stack(operators)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def triton_patches(gpu):
    """Launch kernels on the current stream, and report the addresses that they reach."""
    builder, run = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    running = None

    def launch(kernel, *args, **kwargs):
        nonlocal running
        with gpu.lock, unseen():
            for tensor in tensors_in([*args, *kwargs.values()]):
                if not ON_GPU.of(tensor) and tensor.numel():
                    raise ValueError(f"the kernel {kernel.fn.__name__} was given a host tensor")
            gpu.enqueue({"launches": 1})
            if gpu.only_counts:
                return
            running = f"the kernel {kernel.fn.__name__}"
            try:
                run(kernel, *args, **kwargs)
            except interpreter.InterpreterError as error:
                cause = error
                while isinstance(cause, interpreter.InterpreterError):
                    cause = cause.__cause__
                if isinstance(cause, GpuFault):
                    raise cause from None
                raise

    def watch(name, pointers_at, mask_at, writes):
        access = getattr(builder, name)

        def watched(*args, **kwargs):
            addresses = args[pointers_at].data
            if mask_at is not None:
                addresses = addresses[args[mask_at].data.astype(bool, copy=False)]
            size = max(1, args[pointers_at].get_element_ty().primitive_bitwidth // 8)
            gpu.use_addresses(addresses, size, writes, running)
            return access(*args, **kwargs)

        return mock.patch.object(builder, name, watched)

    return [
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        watch("create_masked_load", 0, 1, writes=False),
        watch("create_masked_store", 0, 2, writes=True),
        watch("create_atomic_rmw", 1, 3, writes=True),
        watch("create_atomic_cas", 0, None, writes=True),
    ]


def cuda_module(gpu):
    """The replacements for the names in `torch.cuda`."""

    def register(address, size, flags):
        gpu.registered[address] = size
        return 0

    def unregister(address):
        del gpu.registered[address]
        return 0

    def set_stream(stream):
        gpu.thread.streams[-1] = stream

    def reset_peak(device=None):
        gpu.peak = gpu.allocated

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    return {
        "Event": Event,
        "Stream": Stream,
        "_lazy_init": lambda: None,
        "cudart": lambda: runtime,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: gpu.stream,
        "default_stream": lambda device=None: gpu.default_stream,
        "device": lambda device: nullcontext(),
        "device_of": lambda tensor: nullcontext(),
        "empty_cache": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: True,
        "max_memory_allocated": lambda device=None: gpu.peak,
        "mem_get_info": lambda device=None: (gpu.capacity - gpu.allocated, gpu.capacity),
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.allocated,
        "reset_peak_memory_stats": reset_peak,
        "set_device": lambda device: None,
        "set_stream": set_stream,
        "stream": lambda stream: stream or nullcontext(),
        "synchronize": gpu.synchronize,
    }


@contextmanager
def pretend_gpu():
    """Make "cuda" a device for this thread, and for the threads that start within the block."""
    gpu, call, bootstrap = Device(), Call(), threading.Thread._bootstrap_inner

    def with_modes(thread):
        with Functions(gpu, call), pushed(Operators(gpu, call)):
            bootstrap(thread)

    patches = [
        *triton_patches(gpu),
        mock.patch.multiple(torch.cuda, **cuda_module(gpu)),
        mock.patch.object(Tensor, "record_stream", record_stream),
        mock.patch.object(threading.Thread, "_bootstrap_inner", with_modes),
    ]
    Stream.gpu = gpu
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.callback(setattr, gpu, "is_open", False)
        with Functions(gpu, call), pushed(Operators(gpu, call)):
            yield gpu
            gc.collect()  # Finalizers unregister pinned memory, for which they need the runtime.
