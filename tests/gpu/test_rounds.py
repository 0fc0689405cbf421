"""Whole rounds on a GPU end with the bits of rounds on the host."""

from functools import partial

import pytest
import torch
from torch import nn

from diloco_sparse import Bucket, SparseDiLoCo, Visible
from diloco_sparse.compress import chunks
from tests.support.islands import (
    COMPRESSORS,
    Pushed,
    alone,
    flat,
    in_group,
    nesterov,
    noise,
    same_bits,
)

SHAPES = [(128, 64), (67, 65), (100,), (0, 4)]
pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
both_places = pytest.mark.parametrize("backup_device", [None, "cpu"])


@pytest.fixture(autouse=True)
def several_chunks_and_batches(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 4096)
    monkeypatch.setattr(chunks, "_LEAST_GPU_BATCH", 8192)


def run(where, peers=None, seed=0, *, dtype=torch.float32, turned=False, outer=None, **options):
    """Inner steps that only add, so that they round alike on every device."""
    starts = [noise(index, 0.05, shape).to(where, dtype) for index, shape in enumerate(SHAPES)]
    model, reports = nn.ParameterList(each.t() if turned else each for each in starts), []
    inner = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    # These are uploaded first, as a blocking copy in the loop would hide a wait that is missing.
    batches = [[noise(seed + step, 3e-4, p.shape).to(p) for p in model] for step in range(4)]
    arguments = peers or alone(), [model], inner, outer and outer(model.parameters()), 2
    with SparseDiLoCo(*arguments, on_round=reports.append, **options) as diloco:
        for gradients in batches:
            for parameter, gradient in zip(model, gradients, strict=True):
                parameter.grad = gradient
                parameter.grad[..., :1] *= 64  # So that some weights send several steps.
            inner.step()
    state = diloco.state_dict()
    assert all(
        report.payload_bytes and not (report.error or report.healed) for report in reports[:2]
    )
    anchors, residuals = ([t.cpu() for t in state[key].values()] for key in ("anchor", "residual"))
    return flat([*anchors, *(t.detach().cpu().float() for t in model)]), residuals


@pytest.mark.parametrize(
    "options",
    [
        *({"compressor": compressor} for compressor in COMPRESSORS),
        {"compressor": Visible(max_bytes=1500)},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"turned": True},
        {"fragment_sync_delay": 1},
        {"fragment_update_alpha": 0.5},
        {"pin_memory": False, "outer": nesterov},
        {"outer": lambda parameters: torch.optim.SGD(parameters, 1.0, maximize=True)},
    ],
    ids=lambda options: "{}={:.14}".format(*map(str, next(iter(options.items())))),
)
@both_places
def test_a_run_has_the_bits_of_one_on_the_host(backup_device, options):
    found, residuals = run("cuda", backup_device=backup_device, **options)
    expected, held_back = run("cpu", **options)
    if backup_device and "fragment_sync_delay" in options:  # The host adds in another order.
        torch.testing.assert_close([found, *residuals], [expected, *held_back], rtol=0, atol=1e-6)
    else:
        assert same_bits(found, expected) and all(map(same_bits, residuals, held_back))


@pytest.mark.parametrize(("islands", "delay"), [(2, 1), pytest.param(4, 0, marks=pytest.mark.slow)])
def test_islands_with_and_without_a_gpu_end_with_equal_bits(islands, delay):
    """From the second round on they flatten, and four of them relay."""

    def island(group, rank):
        place = {"backup_device": "cpu"} if rank == 2 else {}
        where = "cpu" if rank % 2 else "cuda"
        return run(where, group, 10 * rank, fragment_sync_delay=delay, **place)[0]

    assert same_bits(*in_group(islands, island))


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


@both_places
def test_the_own_outer_step_is_the_hosts_and_a_host_follows_it_to_the_bit(tmp_path, backup_device):
    site = take_turns("cuda", tmp_path / "gpu", backup_device=backup_device)
    reader = Bucket(tmp_path / "gpu", read_only=True)
    follower = Pushed(reader, noise(0, 0.05, (130, 67)), None, name="c")
    follower.diloco.catch_up()
    assert same_bits(follower.anchor, site.anchor.cpu()) and follower.diloco.round == 3
    # A real GPU rounds the matrix products differently, which may tip a weight over a threshold.
    host = take_turns("cpu", tmp_path / "host")
    for ours, theirs in (site.anchor, host.anchor), (site.residual, host.residual):
        assert torch.isclose(ours.cpu(), theirs, rtol=0, atol=2e-5).float().mean() > 0.998


@both_places
def test_a_round_that_is_under_way_resumes_on_another_device(backup_device):
    moves = [noise(seed, 1e-3, (70, 64)) for seed in range(1, 5)]
    options = {"sync_every": 2, "fragment_sync_delay": 1}
    first = Pushed(alone(), noise(0, 0.05, (70, 64)), **options).push(moves[0])
    second = Pushed(
        alone(), first.model["w"].detach().cuda(), backup_device=backup_device, **options
    )
    second.diloco.load_state_dict(first.diloco.state_dict())
    second.push(*(move.cuda() for move in moves[1:]))
    torch.testing.assert_close(
        second.anchor.cpu(), first.push(*moves[1:]).anchor, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("option", ["fused", "capturable", "foreach"])
def test_a_loaded_step_count_lies_where_the_outer_optimizer_reads_it(option):
    host = Pushed(alone(), noise(0, 1), torch.optim.AdamW).push(noise(1, 1e-3))
    site = Pushed(alone(), host.anchor.cuda(), partial(torch.optim.AdamW, **{option: True}))
    site.diloco.load_state_dict(host.diloco.state_dict())
    step = site.diloco.state_dict()["outer"][0]["state"]["w"]["step"]
    assert step.is_cuda == (option != "foreach")


@both_places
def test_a_rank_may_hold_nothing_of_a_fragment(backup_device):
    parts = [nn.ParameterList([noise(0, 1, shape).cuda()]) for shape in ((9,), (0, 4))]
    inner = torch.optim.SGD(weights := [part[0] for part in parts], lr=1.0)
    options = {"backup_device": backup_device, "fragment_sync_delay": 1, "compressor": "dense"}
    with SparseDiLoCo(alone(), parts, inner, None, 4, **options):
        for _ in range(4):
            weights[0].grad = torch.ones_like(weights[0])
            inner.step()
    torch.testing.assert_close(weights[0].detach().cpu(), noise(0, 1, (9,)) - 4)
