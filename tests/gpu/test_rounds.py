"""Whole rounds through the Triton kernels end with the bits of rounds on the host."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from diloco_sparse import Bucket, SparseDiLoCo, Visible
from diloco_sparse.compress import chunks, surplus
from diloco_sparse.kernels import device
from tests.support.islands import COMPRESSORS, Pushed, alone, flat, nesterov, noise, same_bits

SHAPES = [(128, 64), (67, 65), (100,), (0, 4)]


def run(where, *, shapes=SHAPES, dtype=torch.float32, steps=4, outer=None, **options):
    """Inner steps that only add, so that they round alike on every device."""
    starts = [noise(seed, 0.05, shape).to(where, dtype) for seed, shape in enumerate(shapes)]
    starts[1] = starts[1].T  # Not contiguous.
    model, reports = nn.ParameterList(starts), []
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    arguments = alone(), [model], inner, outer and outer(model.parameters()), 2
    with SparseDiLoCo(*arguments, on_round=reports.append, **options) as diloco:
        for step in range(steps):
            for parameter in model:
                parameter.grad = noise(100 + step, 3e-4, parameter.shape).to(parameter)
                parameter.grad[..., :1] *= 64  # So that some weights send several steps.
            inner.step()
    state = diloco.state_dict()
    tensors = *model, *state["anchor"].values(), *state["residual"].values()
    assert all(report.payload_bytes and not report.error for report in reports)
    return flat(t.cpu().float() for t in tensors), diloco._shared.digest()


def on_the_host(monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(device, "has_gpu_kernels", lambda _: False)
        patch.setattr(device, "upload", lambda tensor, _: tensor)
        return run("cpu", **options)


@pytest.mark.parametrize(
    "options",
    [
        *({"compressor": compressor} for compressor in COMPRESSORS),
        {"dtype": torch.bfloat16},
        {"fragment_sync_delay": 1},
        {"fragment_update_alpha": 1.0},
        {"pin_memory": False, "outer": nesterov},
        {"outer": lambda parameters: torch.optim.SGD(parameters, 1.0, maximize=True)},
    ],
    ids=lambda options: "{}={:.14}".format(*map(str, next(iter(options.items())))),
)
@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "resident"])
@pytest.mark.filterwarnings("ignore:only .* weights moved")
def test_a_run_has_the_bits_of_one_on_the_host(stand_in, monkeypatch, resident, options):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    expected, digest = on_the_host(monkeypatch, **options)
    if resident and stand_in.device == "cpu":
        monkeypatch.setattr(device, "upload", lambda tensor, _: tensor)
    found = run(stand_in.device, backup_device=stand_in.device if resident else None, **options)
    assert same_bits(found[0], expected) and found[1] == digest


def take_turns(where, url, **options):
    """Two islands in one thread. Each has heard the other, and so stretches its movement."""
    shape, sites = (130, 67), []
    for name in "ab":
        arguments = Bucket(url, min_islands=1, grace=0), noise(0, 0.05, shape).to(where), None
        sites.append(Pushed(*arguments, partial(torch.optim.AdamW, lr=1e-3), name=name, **options))
        sites[-1].diloco.__exit__(RuntimeError)
    for turn in range(3):
        site = sites[turn % 2]
        with site.diloco:
            site.diloco.catch_up()
            site.push((noise(turn + 1, 1, shape) * noise(turn + 9, 1, (130, 1))).to(where))
    return site


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "resident"])
def test_the_own_outer_step_is_the_hosts_and_a_host_follows_it_to_the_bit(
    stand_in, monkeypatch, tmp_path, resident
):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    if resident and stand_in.device == "cpu":
        monkeypatch.setattr(device, "upload", lambda tensor, _: tensor)
    site = take_turns(
        stand_in.device, tmp_path / "gpu", backup_device=stand_in.device if resident else None
    )
    monkeypatch.setattr(device, "has_gpu_kernels", lambda _: False)
    monkeypatch.setattr(device, "upload", lambda tensor, _: tensor)
    follower = Pushed(
        Bucket(tmp_path / "gpu", read_only=True), noise(0, 0.05, (130, 67)), None, name="c"
    )
    follower.diloco.catch_up()
    assert same_bits(follower.anchor, site.anchor.cpu()) and follower.diloco.round == 3
    # A real GPU rounds the matrix products differently, which may tip a weight over a threshold.
    host = take_turns("cpu", tmp_path / "host")
    for ours, theirs in (site.anchor, host.anchor), (site.residual, host.residual):
        assert torch.isclose(ours.cpu(), theirs, rtol=0, atol=1e-5).float().mean() > 0.998


def test_a_selection_that_outgrows_its_capacity_is_taken_again(stand_in, monkeypatch):
    fine = {"compressor": Visible(step_scale=0.2)}
    expected, _ = on_the_host(monkeypatch, **fine)
    stand_in.waits = 0
    run(stand_in.device, shapes=SHAPES[2:], **fine)
    with_room, stand_in.waits = stand_in.waits, 0
    monkeypatch.setattr(surplus, "_SPARE_CAPACITY", 0)
    assert same_bits(run(stand_in.device, **fine)[0], expected)
    assert stand_in.waits == with_room + 1


@pytest.mark.parametrize(("outer", "count"), [(nesterov, 5), (None, 6)])
def test_a_round_waits_a_few_times_however_many_tensors_there_are(stand_in, outer, count):
    def waits(tensors, rounds):
        stand_in.waits = 0
        run(stand_in.device, shapes=tensors * [(64, 64)], steps=2 * rounds, outer=outer)
        return stand_in.waits

    assert waits(2, 2) - waits(2, 1) == waits(12, 2) - waits(12, 1) == count


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backup_device", [None, "cuda"])
def test_no_operation_waits_for_the_gpu_unasked(backup_device):
    model = nn.ParameterList(noise(seed, 0.05).cuda() for seed in range(40))
    inner = torch.optim.SGD(model.parameters(), lr=1.0)
    for parameter in model:
        parameter.grad = noise(99, 1e-4).cuda()
    with SparseDiLoCo(alone(), [model], inner, nesterov(model.parameters()), 1, backup_device):
        inner.step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                inner.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(caught) <= 6


def test_no_copy_of_the_anchor_stays_on_the_gpu(stand_in, monkeypatch):
    copies, near = [], chunks.Chunk.near

    def watched(chunk, tensor):
        copy = near(chunk, tensor)
        copies.append(weakref.ref(copy.anchor))
        return copy

    monkeypatch.setattr(chunks.Chunk, "near", watched)
    site = Pushed(alone(), noise(0, 0.05, (64, 64)).to(stand_in.device))
    site.push(noise(1, 1e-3, (64, 64)).to(stand_in.device))
    gc.collect()
    assert site.diloco.round == 1 and copies
    assert all(copy() is None for copy in copies)
