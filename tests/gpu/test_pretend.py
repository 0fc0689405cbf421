"""The pretend GPU refuses what a real one could get wrong, and counts what a real one would do."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import triton
import triton.language as tl
from torch import nn

from tests.gpu.pretend_device import GpuFault

pytestmark = pytest.mark.usefixtures("pretend")


@triton.jit
def _increment(table, length, atomic: tl.constexpr):
    """Each of two addresses in the table has `length` floats."""
    starts = tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.float32))
    offsets = tl.arange(0, 8)[None, :]
    pointers, inside = starts[:, None] + offsets, offsets < length
    if atomic:
        tl.atomic_add(pointers, 1.0, inside)
    else:
        tl.store(pointers, tl.load(pointers, inside) + 1, inside)


def ones(size=4):
    return torch.ones(size, device="cuda")


def table_of(*tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device="cuda")


def forked():
    """A stream that follows all the work so far."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def test_tensors_know_their_device():
    host = torch.arange(4.0)
    made = [ones(), host.cuda(), host.to(ones()), host.new_zeros(2, device=0), ones().double()[1:]]
    made += [torch.tensor([1], device="cuda"), ones().new_tensor([2]), copy.deepcopy(ones())]
    made += [torch.where(ones() > 0, 1, 2), *torch.unravel_index(ones().long(), (2, 2))]
    with torch.inference_mode():
        made.append(ones(6).view(2, 3).T.reshape(-1))
    with torch.device("cuda"):
        made.append(torch.zeros(3))
    assert all(t.is_cuda and not t.is_cpu and t.device == torch.device("cuda:0") for t in made)
    assert ones().cpu().is_cpu and torch.zeros_like(ones(), device="cpu").is_cpu
    assert made[1].to("cuda") is made[1] and made[1].tolist() == [0, 1, 2, 3]


def test_numpy_and_mixed_devices_are_refused():
    for convert in torch.Tensor.numpy, np.asarray:
        with pytest.raises(TypeError, match="numpy"):
            convert(ones())
    for mix in torch.add, lambda *both: torch.cat(both), lambda a, b: b[a.long()]:
        with pytest.raises(RuntimeError, match="same device"):
            mix(ones(), torch.ones(4))
    assert (ones() * torch.tensor(3.0))[torch.tensor([0, 1])].tolist() == [3, 3]
    with pytest.raises(ValueError, match="host tensor"):
        _increment[1,](table_of(ones(), ones()).cpu(), 4, False)


def test_empty_memory_holds_garbage():
    assert torch.empty(4, device="cuda").isnan().all() and ones().new_empty(2).isnan().all()


def test_a_download_is_garbage_until_the_host_waits_for_its_stream():
    source, side = ones(), forked()
    with torch.cuda.stream(side):
        before = side.record_event()
        first = source.to("cpu", non_blocking=True)
        between = side.record_event()
        second = source.to("cpu", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    before.synchronize()
    assert first.isnan().all()
    between.synchronize()
    assert first.tolist() == [1] * 4 and second.isnan().all()
    torch.cuda.current_stream().wait_stream(side)
    assert second.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert second.tolist() == [1] * 4


def registered():
    tensor = torch.zeros(4)
    assert torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0) == 0
    return tensor


@pytest.mark.parametrize(
    "pinned",
    [lambda: torch.zeros(4).pin_memory(), lambda: torch.empty(4, pin_memory=True), registered],
)
def test_pinned_memory_must_not_change_during_its_upload(pinned):
    host = pinned().fill_(2)
    assert host[1:].is_pinned() and not host.clone().is_pinned()
    uploaded = host.to("cuda", non_blocking=True)
    host[3] = 5
    with pytest.raises(GpuFault, match="pinned memory changed"):
        uploaded.cpu()


def test_copies_through_one_pinned_buffer_keep_their_streams_order():
    host = torch.zeros(4, pin_memory=True)
    host.copy_(host.to("cuda", non_blocking=True) + 1, non_blocking=True)
    again = host.to("cuda", non_blocking=True)
    assert host.isnan().all()
    with torch.cuda.Stream(), pytest.raises(GpuFault, match="pinned memory"):
        host.to("cuda", non_blocking=True)
    assert again.tolist() == host.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("first", "second"), [("zero_", "sum"), ("sum", "zero_"), ("zero_", "zero_"), ("zero_", "cpu")]
)
def test_two_streams_may_not_race(first, second):
    tensor, side = ones(), forked()
    getattr(tensor[:3], first)()
    with torch.cuda.stream(side), pytest.raises(GpuFault, match="a wait is missing"):
        getattr(tensor[2:], second)()


def test_two_streams_may_share_reads_and_write_apart():
    tensor, side = ones(6), forked()
    tensor[:2].add_(tensor[4:])
    with torch.cuda.stream(side):
        tensor[2:4].add_(tensor[4:])
    torch.cuda.synchronize()
    assert tensor.tolist() == [2, 2, 2, 2, 1, 1]


@pytest.mark.parametrize(
    "order",
    [
        lambda main, side: side.wait_stream(main),
        lambda main, side: side.wait_event(main.record_event()),
        lambda main, side: main.record_event().wait(side),
        lambda main, side: side.wait_stream(forked()),
        lambda main, side: main.record_event().synchronize(),
        lambda main, side: main.synchronize(),
        lambda main, side: torch.cuda.synchronize(),
        lambda main, side: ones(1).item(),
    ],
)
def test_a_wait_orders_only_the_work_before_it(order):
    early, late, side = ones(), ones(), torch.cuda.Stream()
    order(torch.cuda.current_stream(), side)
    late.zero_()
    with torch.cuda.stream(side):
        early.zero_()
        with pytest.raises(GpuFault, match="a wait is missing"):
            late.sum()


def test_a_tensor_that_another_stream_uses_is_freed_only_after_record_stream():
    def free_in_use(record):
        tensor = ones()
        with torch.cuda.stream(side := forked()):
            tensor.zero_()
        if record:
            tensor.record_stream(side)

    free_in_use(record=True)
    ones()
    free_in_use(record=False)
    with pytest.raises(GpuFault, match="record_stream"):
        ones()


@pytest.mark.parametrize("atomic", [False, True])
def test_a_kernel_is_followed_through_a_table_of_addresses(atomic):
    first, second = ones(), ones()
    table, side = table_of(first, second), forked()
    _increment[1,](table, 3, atomic)
    with torch.cuda.stream(side):
        assert first[3].item() == second[3].item() == 1
        for tensor in first, second:
            with pytest.raises(GpuFault, match="still be writing"):
                tensor[2].item()
        with pytest.raises(GpuFault, match="the kernel _increment"):
            _increment[1,](table, 1, atomic)
    assert first.tolist() == second.tolist() == [2, 2, 2, 1]


@pytest.mark.parametrize("stray", ["past the end", "freed", "on the host"])
def test_a_kernel_must_stay_in_live_memory(stray):
    tensors = [ones(8), torch.ones(8) if stray == "on the host" else ones(7)]
    table = table_of(*tensors)
    if stray == "freed":
        tensors.pop()
    with pytest.raises(GpuFault, match="not in live GPU memory"):
        _increment[1,](table, 8 if stray == "past the end" else 4, False)


def test_memory_is_counted_and_runs_out(pretend):
    pretend.capacity = 1000
    kept = ones(100)
    (kept + kept)[:1].zero_()
    assert (pretend.allocated, pretend.peak) == (400, 800)
    assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 400
    assert torch.cuda.max_memory_allocated() == 800 and torch.cuda.mem_get_info() == (600, 1000)
    for allocate in kept.double, lambda: kept.new_empty(2**50), torch.ones(151).cuda:
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    assert pretend.allocated == 400


def test_launches_copies_waits_and_bytes_are_counted(pretend):
    tensor = torch.ones(4).pin_memory().to("cuda", non_blocking=True)
    tensor.view(2, 2).T[0].new_empty(5)
    assert pretend.counts == {"copies": 1, "bytes up": 16}
    table = table_of(tensor, tensor[2:])
    pretend.reset()
    _increment[1,](table, 2, False)
    assert tensor.sum().item() == 8
    assert pretend.counts == {"launches": 2, "copies": 1, "waits": 1, "bytes down": 4}
    for wait in tensor.nonzero, tensor.tolist, torch.ones(1).cuda, lambda: tensor[tensor > 0]:
        pretend.reset()
        wait()
        assert pretend.counts["waits"] == 1


def test_a_foreach_operation_counts_by_its_size(pretend):
    with pretend.counting_only():
        for tensors, size, launches in (100, 1, 1), (101, 1, 2), (3, 2**24, 3):
            group = [ones(size) for _ in range(tensors)]
            pretend.reset()
            torch._foreach_mul_(group, 2)
            assert pretend.counts == {"launches": launches}
    group, hosts = [ones(), ones()], [torch.empty(4, pin_memory=True) for _ in range(2)]
    pretend.reset()
    torch._foreach_copy_(hosts, group, non_blocking=True)
    assert pretend.counts == {"copies": 2, "bytes down": 32}


def test_each_thread_has_its_stream_and_its_counts(pretend):
    def work():
        assert ones().is_cuda
        return threading.current_thread(), torch.cuda.current_stream()

    with torch.cuda.stream(side := torch.cuda.Stream()), ThreadPoolExecutor(1) as pool:
        thread, stream = pool.submit(work).result()
        side.synchronize()
    assert stream is torch.cuda.current_stream() is not side
    assert pretend.by_thread == {thread: {"launches": 1}, threading.current_thread(): {"waits": 1}}
    assert pretend.by_stream == {stream: {"launches": 1}, side: {"waits": 1}}


def test_counting_takes_no_real_memory(pretend):
    before = psutil.Process().memory_info().rss
    with pretend.counting_only():
        weights = torch.randn(2**16, 2**17, device="cuda")
        halves = weights.bfloat16().mul_(2)
        _increment[1,](table_of(weights, weights), 4, False)
        host, small = halves.cpu(), torch.ones(2**15).copy_(weights[0, : 2**15])
        assert weights.sum(1).shape == (2**16,) and weights.max().item() == 0
    assert not host[-1].any() and not small.any() and pretend.peak >= 6 * 2**33
    assert pretend.counts["launches"] == 6 and pretend.counts["bytes down"] == 2**34 + 2**17 + 4
    assert psutil.Process().memory_info().rss - before < 2**28


def train(model, loss_of, where, **options):
    model = copy.deepcopy(model).to(where)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, torch.arange(8, device=where).view(2, 4)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert all(p.grad.device.type == p.device.type == where for p in model.parameters())
    return nn.utils.parameters_to_vector(model.parameters()).cpu()


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
def test_a_module_trains_as_on_the_host(options):
    def loss_of(model, tokens):
        return nn.functional.cross_entropy(model(tokens)[:, -1], tokens[:, 0])

    model = nn.Sequential(nn.Embedding(8, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 8))
    expected = train(model, loss_of, "cpu", **options)
    assert torch.allclose(train(model, loss_of, "cuda", **options), expected)


@pytest.mark.slow
def test_a_transformer_trains_as_on_the_host():
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss_of(model, tokens):
        return model(tokens, labels=tokens).loss

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
    assert torch.allclose(train(model, loss_of, "cuda"), train(model, loss_of, "cpu"))
