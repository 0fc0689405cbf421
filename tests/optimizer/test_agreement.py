"""Islands that start differently, contribute differently, or must not train together."""

import pytest
import torch
from torch import nn

from diloco_sparse import MismatchError, Visible
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.process_group import ProcessGroupTransport
from diloco_sparse.wire import envelope
from diloco_sparse.wire.communicator import Communicator
from tests.support.islands import (
    COMPRESSORS,
    Pushed,
    Site,
    alone,
    cluster,
    in_group,
    mlp,
    nesterov,
    noise,
    rescheduled,
    same_bits,
    seeded,
    slower,
    together,
)

KEY = bytes(range(32))
ZEROS = torch.zeros(128, 128)


@pytest.mark.parametrize("delay", [0, 1])
def test_different_initial_weights_are_made_equal_once_frozen_ones_too(delay):
    def island(group, rank):
        model = mlp(seed=rank > 0)
        model[0].requires_grad_(False)
        return Site(group, rank, model=model, fragment_sync_delay=delay).train(9)

    sites = in_group(3, island)
    assert same_bits(*(site.saved("anchor") for site in sites))
    assert same_bits(sites[0].model[0].weight, mlp(1)[0].weight)  # The larger side won.
    heals = [[report.healed for report in site.committed()] for site in sites]
    assert heals == [["copy", None, None], [None] * 3, [None] * 3]
    assert sites[0].committed()[0].contributors == ("1", "2")


@pytest.mark.lighthouse
def test_equal_initial_weights_cost_no_transfer_even_with_init_sync():
    with cluster(2) as made:
        sites = [Site(m, i) for i, m in enumerate(made.managers("ab", init_sync=True))]
        together(*(lambda site=site: site.train(3) for site in sites))
    for (report,) in (site.reports for site in sites):
        assert report.contributors == ("a", "b") and report.bytes_received < 3000


@pytest.mark.lighthouse
def test_an_island_that_runs_out_of_data_holds_nobody_up():
    with cluster(2) as made:
        a, b = (Site(m, i) for i, m in enumerate(made.managers("ab")))
        together(lambda: a.train(4).finish(), lambda: b.train(13).finish())
    assert [r.contributors for r in b.reports] == 2 * [("a", "b")] + 3 * [("b",)]
    assert same_bits(a.weights(), b.weights())


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_nothing_moved_and_nobody_contributes(compressor):
    def island(group, rank):
        weights = iter([1, 1, 0])
        options = {"compressor": compressor, "outer": nesterov, "weight": weights.__next__}
        site = Pushed(group, ZEROS, **options).push(ZEROS)
        assert not site.anchor.any()
        moved = site.push(noise(rank, 1e-2)).anchor
        assert moved.any() and same_bits(site.push(noise(5, 1.0)).anchor, moved, site.model["w"])
        return site.reports[-1]

    assert all(r.committed and r.contributors == () for r in in_group(2, island))


def test_uneven_steps_and_weights():
    moves = [noise(rank, 1e-2) for rank in range(3)]
    sites = in_group(
        3, lambda g, r: Pushed(g, ZEROS, compressor="dense", weight=r * 300).push(moves[r])
    )
    torch.testing.assert_close(sites[0].anchor, -(moves[1] + 2 * moves[2]) / 3)
    sites = in_group(2, lambda g, r: Site(g, r, sync_every=2 + 5 * r).train(3 * (2 + 5 * r)))
    assert same_bits(*(site.weights() for site in sites)) and sites[0].diloco.round == 3


def test_a_large_update_pads_nobody_elses():
    sites = in_group(
        3, lambda g, r: Pushed(g, noise(0, 0.05), compressor="pulse").push(noise(r, r == 0))
    )
    large, small = sites[0].reports[0], sites[1].reports[0]
    assert large.payload_bytes > 60_000 and small.bytes_sent < 1000
    assert small.bytes_received < large.payload_bytes + 1000


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"model": mlp(width=81)}, r"shape of '0\.weight': \[80, 64\] on 'a', \[81, 64\] on 'c'"),
        ({"model": nn.Sequential(mlp())}, r"shape of '0\.weight': \[80, 64\] on 'a', absent on"),
        ({"compressor": "pulse"}, "compressor: visible on 'a', pulse on 'c'"),
        ({"compressor": Visible(step_scale=4)}, r"compressor's step_scale: 1\.0 on 'a', 4\.0"),
        ({"fragments": 3, "sync_every": 9}, "number of fragments"),
        ({"outer": slower}, r"outer optimizer's momentum: 0\.9 on 'a', 0\.5"),
        ({"outer": rescheduled}, r"outer lr of group 0: 0\.7 on 'a', 0\.1"),
        ({"outer": torch.optim.Adam}, "outer optimizer's class"),
        ({"outer": None}, "outer optimizer's class: SGD on 'a', None on 'c'"),
        ({"key": KEY}, "wrong key"),
        ({"name": "a"}, "2 islands have the name 'a'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_difference_is_refused_on_every_island_and_named(odd, cause):
    def island(group, rank):
        usual = {"name": "abc"[rank], "outer": nesterov}
        site = Site(group, rank, **usual | (odd if rank == 2 else {}))
        with pytest.raises(MismatchError, match=cause):
            site.train(3)
        return site

    for site in in_group(3, island):
        assert site.diloco.round == 0 and not site.reports[0].committed


@pytest.mark.parametrize(
    ("names", "keys", "cause"),
    [("aa", [KEY, KEY], "the name 'a'"), ("ab", [KEY, bytes(32)], "key")],
)
@pytest.mark.lighthouse
def test_a_manager_does_not_retry_a_mismatch(names, keys, cause):
    def island(manager, key):
        with pytest.raises(MismatchError, match=cause):
            Site(manager, 0, key=key).train(3)

    with cluster(2) as made:
        together(*(lambda p=p: island(*p) for p in zip(made.managers(names), keys, strict=True)))


def test_another_format_version_is_refused():
    greeting = envelope.wrap(b"", envelope.MessageId("greeting", 0, 0, "new", b""), None, version=9)

    def island(group, rank):
        if rank:
            newer = ProcessGroupTransport(group, []).join(0, Deadline("new", 1, 60))
            return newer.all_gather(greeting, 2**13), newer.barrier()
        with pytest.raises(MismatchError, match="format version differs: 9 there, 3 here"):
            return Site(group, rank).train(3)

    in_group(2, island)


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize(
    "options", [{"outer": nesterov}, {"fragments": 3, "fragment_sync_delay": 1}]
)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_island_is_named_sits_out_and_recovers(poison, options, compressor, caplog):
    def island(group, rank):
        site = Site(group, rank, compressor=compressor, **options).train(9)
        if rank:
            with site.model[2].weight.register_hook(lambda gradient: gradient * poison):
                site.train(1)
        return site.train(18 - rank)

    healthy, sick = in_group(2, island)
    assert [r.contributors for r in healthy.reports[3:5]] == [("0",), ("0", "1")]
    assert "non-finite values in" in sick.reports[3].error
    assert caplog.text.count("'1' sits out round 4: it has non-finite values in '") == 2
    assert same_bits(healthy.saved("anchor"), sick.saved("anchor"))
    state = sick.diloco.state_dict()
    tensors = [*state["anchor"].values(), *state["residual"].values()]
    for optimizer in (sick.inner, *(sick.outers or ())):
        tensors += [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_a_non_finite_buffer_stays_on_its_island():
    def island(group, rank):
        model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 4)))
        site = Site(group, rank, model=model).train(1)
        model[0].running_var[0] = torch.inf if rank else 1.0
        return site.train(5)

    first, second = in_group(2, island)
    assert second.reports[0].error == "it has non-finite values in '0.running_var'"
    assert same_bits(first.model[0].running_var, second.model[0].running_var)
    assert first.model[0].running_var.isfinite().all()


def test_a_key_changes_no_result_and_nothing_plain_crosses_the_link(monkeypatch, caplog):
    crossed, swap = [], Communicator.all_to_all
    monkeypatch.setattr(
        Communicator,
        "all_to_all",
        lambda self, m, limit: crossed.extend(m.values()) or swap(self, m, limit),
    )

    def run(key):
        crossed.clear()
        sites = in_group(2, lambda g, r: Site(g, r, model=mlp(r), key=key).train(6))
        weight = mlp(0)[0].weight.detach().numpy().tobytes()[:32]
        return sites[1], any(weight in message.tobytes() for message in crossed)

    (plain, readable), (sealed, leaked) = run(None), run(KEY)
    assert readable and not leaked and same_bits(plain.weights(), sealed.weights())
    told = caplog.text + repr(sealed.reports) + repr(sealed.diloco.state_dict())
    assert KEY.hex() not in told and repr(KEY) not in told


def test_the_scheduler_of_a_finished_island_may_stand_still():
    def island(group, rank):
        site, rates = Site(group, rank, outer=nesterov), []
        site.outers[0].register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
        for _ in range(2 + 3 * rank):
            site.train(3).outers[0].param_groups[0]["lr"] /= 2
        return site.finish().weights(), rates

    (first, early), (second, late) = in_group(2, island)
    assert same_bits(first, second) and early == late == [0.7 / 2**n for n in range(5)]


def test_a_second_moment_that_overflowed_is_found(caplog):
    site = Site(alone(), 0)
    with site.model[0].weight.register_hook(lambda gradient: gradient * 1e30):
        site.train(1)
    assert site.inner.state[site.model[0].weight]["exp_avg_sq"].isinf().any()
    assert site.train(3).inner.state[site.model[0].weight]["exp_avg_sq"].isfinite().all()
    assert "reset inner optimizer state" in caplog.text
