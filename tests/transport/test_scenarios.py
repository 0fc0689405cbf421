"""One table of faults for all transports: a process group, torchft, and buckets."""

import secrets
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
import torch
from torch import nn

from diloco_sparse import (
    Bucket,
    DiLoCoError,
    Follower,
    MismatchError,
    Publisher,
    Visible,
    WaitTimeoutError,
)
from diloco_sparse.optimizer import pace as balance
from tests.support.clouds import point_at
from tests.support.faults import train_all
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
    same_bits,
    together,
)
from tests.training.outputs import wait_for

KEY, ZEROS = bytes(range(32)), torch.zeros(128, 128)
KINDS = [
    pytest.param("torchft", marks=pytest.mark.lighthouse),
    "folder",
    pytest.param("s3", marks=pytest.mark.slow),
    pytest.param("azure", marks=pytest.mark.process),
]
elastic = pytest.mark.parametrize("run", KINDS, indirect=True)
"""For scenarios in which islands come and go, which a process group cannot do."""


@pytest.fixture(params=["group", *KINDS])
def run(request, tmp_path, monkeypatch):
    """`run(min_islands)` gives a function that makes an island of a new run, by its name."""
    kind = request.param
    if kind in ("s3", "azure"):
        point_at(cloud := request.getfixturevalue(kind), monkeypatch)
        monkeypatch.setenv("DILOCO_SPARSE_KEY", "none")

    def new_run(min_islands, grace=20):
        url = tmp_path / (name := f"run-{secrets.token_hex(4)}")
        if kind == "group":
            groups = in_group(min_islands, lambda group, _: group)
            connect = dict(zip("abc", groups, strict=False)).get
        elif kind == "torchft":
            connect = stack.enter_context(cluster(min_islands, grace)).manager
        else:
            if kind != "folder":
                urlopen(cloud.creation(name), timeout=30).close()
                url = f"{cloud.scheme}://{name}/run"

            def connect(_):
                return Bucket(url, min_islands=min_islands, grace=grace, lease=2)

        def island(name, *arguments, build=Site, **options):
            made = build(connect(name), *arguments or [ord(name) - ord("a")], name=name, **options)
            stack.callback(made.diloco.__exit__, RuntimeError)
            return made

        return island

    with ExitStack() as stack:
        yield new_run


@pytest.mark.parametrize(
    ("run", "compressor"),
    [  # A store does not look into an update, so the clouds need only one compressor.
        *(pytest.param("torchft", name, marks=pytest.mark.lighthouse) for name in COMPRESSORS),
        *(("folder", name) for name in COMPRESSORS),
        ("s3", "visible"),
        pytest.param("azure", "visible", marks=pytest.mark.process),
    ],
    indirect=["run"],
)
def test_the_bits_are_those_of_a_process_group(run, compressor):
    options = {"compressor": compressor, "key": KEY, "fragments": 3, "max_staleness": 0}
    options |= {"fragment_sync_delay": 1, "outer": nesterov if compressor == "pulse" else None}
    names = "ab" if compressor == "dense" else "abc"  # More would be relayed, and round otherwise.
    expected = in_group(len(names), lambda g, r: Site(g, r, **options).train(13).finish())[0]
    island = run(len(names))
    sites = [island(name, **options) for name in names]
    together(*(lambda site=site: site.train(13).finish() for site in sites))
    assert same_bits(expected.weights(), *(site.weights() for site in sites))
    assert {report.contributors for site in sites for report in site.reports} == {tuple(names)}


def test_an_island_that_runs_out_of_data_holds_nobody_up_and_training_can_go_on(run):
    island = run(2)
    a, b = island("a"), island("b")
    for _ in range(2):
        together(lambda: a.train(4).finish(), lambda: b.train(10).finish())
        assert same_bits(a.weights(), b.weights())
    assert [report.contributors for report in b.reports] == 2 * (2 * [("a", "b")] + 2 * [("b",)])


def test_other_initial_weights_are_replaced(run):
    island = run(2)
    sites = [island(name, model=mlp(seed)) for seed, name in enumerate("ab")]
    train_all(sites, 9)
    assert same_bits(*(site.weights() for site in sites))
    assert [report.healed for report in sites[1].reports if report.healed] == ["copy"]
    assert sites[0].reports[-1].contributors == ("a", "b")


def test_nan_and_garbage_sit_out(run):
    island = run(3)
    sites = [island(name) for name in "abc"]
    train_all(sites, 4)
    sites[1].model[0].weight.data[0, 0] = torch.nan
    sites[2].model[0].weight.data *= 1000
    train_all(sites, 5)
    assert [r.contributors for r in sites[0].reports] == [tuple("abc"), ("a",), tuple("abc")]
    assert "outlier" in sites[2].reports[1].error
    assert same_bits(*(site.weights() for site in sites)) and sites[0].weights().abs().max() < 1


def test_a_site_whose_rate_rises_for_good_sits_out_once(run):
    island = run(2)
    a, b = train_all([island(name, lr=1e-5, sync_every=8) for name in "ab"], 16)
    b.inner.param_groups[0]["lr"] = 1e-3
    train_all([a, b], 32)
    assert [len(report.contributors) for report in a.reports] == [2, 2, 1, 2, 2, 2]


@pytest.mark.parametrize("factor", [1000, torch.nan])
def test_a_site_that_is_never_sound_stops_with_an_error(run, factor):
    island = run(2)
    a, b = train_all([island(name) for name in "ab"], 3)
    b.inner.register_step_pre_hook(lambda *_: b.model[0].weight.data.mul_(factor).grad)

    def fail():
        with pytest.raises(DiLoCoError, match="'b' has sat out 5 rounds in a row"):
            b.train(15)

    together(lambda: a.train(15), fail)
    assert {report.contributors for report in a.reports[1:]} == {("a",)}
    assert same_bits(a.weights(), b.weights())


@elastic
def test_a_site_that_is_late_for_every_round_counts_every_time(run):
    island, done = run(2, grace=0.1), threading.Event()
    fast, slow, other = map(island, "abc")

    def hurry(site):
        while not done.wait(0.01):
            site.train(3)
        site.finish()

    def dawdle():
        for _ in range(3):
            late_by = slow.train(2).diloco.round + 6
            wait_for(lambda late_by=late_by: fast.diloco.round > late_by)
            slow.train(1)
        done.set()
        slow.finish()

    together(dawdle, lambda: hurry(fast), lambda: hurry(other))
    # The steps that it took before it had met the run may be too old.
    assert ["b" in report.contributors for report in slow.committed()][1:3] == [True, True]
    assert same_bits(fast.weights(), slow.weights())


def test_buffers_budgets_and_publishing(run, tmp_path):
    def model(seed=0):
        return nn.Sequential(nn.BatchNorm1d(64), mlp(seed, width=256))

    island = run(2)
    sites = [island(name, model=model(), compressor=Visible(max_bytes=6000)) for name in "ab"]
    for site in sites:
        site.diloco.publish_to(Publisher(tmp_path / "served"))
    together(*(lambda site=site: site.train(9).finish() for site in sites))
    assert all(2000 < report.payload_bytes < 6000 for report in sites[0].reports)
    (served := model(1))[1].bfloat16()
    for parameter in served[0].parameters():
        parameter.data = parameter.data.bfloat16()
    assert Follower(tmp_path / "served", served).update().step == 3
    for name, tensor in served.state_dict().items():
        assert same_bits(tensor, *(s.model.state_dict()[name].to(tensor.dtype) for s in sites))


@elastic
@pytest.mark.parametrize(
    ("options", "cause"),
    [({"compressor": "dense", "key": KEY}, "differ in the compressor"), ({}, "wrong key")],
)
def test_a_newcomer_with_a_wrong_setting_is_refused_and_the_run_goes_on(run, options, cause):
    island = run(1)
    a = island("a", key=KEY).train(3)
    b, refused = island("b", **options), []

    def intrude():
        with pytest.raises(MismatchError, match=cause) as caught:
            b.train(3)
        refused.append(caught)

    def go_on():
        while not refused:
            a.train(3)

    together(intrude, go_on)
    assert a.train(3).reports[-1].contributors == ("a",) and b.diloco.round == 0


def test_a_wait_that_ends_loses_nothing(run):
    island = run(2)
    a = island("a", ZEROS, build=Pushed, compressor="dense", max_wait=1)
    with pytest.raises(WaitTimeoutError, match="max_wait"):
        a.push(noise(0, 1.0))
    b = island("b", ZEROS, build=Pushed, compressor="dense")

    def resume():
        while a.diloco.round == 0:
            with suppress(WaitTimeoutError):
                a.diloco.retry_round()

    together(resume, lambda: b.push(noise(1, 1.0)))
    assert same_bits(a.anchor, b.anchor, -(noise(0, 1.0) + noise(1, 1.0)) / 2)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_the_steps_of_an_overlap_count_if_they_may_be_stale(run, max_staleness):
    island = run(1)
    options = {"compressor": "dense", "max_staleness": max_staleness}
    site = island("a", fragment_sync_delay=1, **options).train(6).finish()
    plain = Site(alone(), 0, **options).train(6)
    assert torch.allclose(site.weights(), plain.weights(), atol=1e-6) == bool(max_staleness)


@elastic
@pytest.mark.parametrize("max_staleness", [0, None])
def test_an_island_that_misses_rounds_keeps_its_work_if_it_may(run, max_staleness):
    island, move = run(2, grace=0.1), noise(0, 1e-2)
    options = {"build": Pushed, "compressor": "dense", "reject_outliers": False}
    a, b, late = (island(name, ZEROS, max_staleness=max_staleness, **options) for name in "abc")
    back = threading.Event()

    def go_on(site):
        while not back.wait(0.05):
            site.push(ZEROS)
        site.diloco.finish()

    def come_late():
        late.push(ZEROS)  # A newcomer that is given a copy has trained from other weights.
        late_by = late.diloco.round + 6
        wait_for(lambda: a.diloco.round >= late_by)
        late.push(move)
        back.set()
        late.diloco.finish()

    together(lambda: go_on(a), lambda: go_on(b), come_late)
    assert same_bits(a.anchor, b.anchor, late.anchor)
    shares = [0] if max_staleness == 0 else [1, 1 / 2, 1 / 3]  # By how many were in its round.
    assert any(torch.allclose(a.anchor, -share * move) for share in shares)


def test_a_slow_island_takes_fewer_steps_and_weighs_less(run, monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(balance, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    island = run(2)
    sites = [island(name, sync_every=12, balance_steps=True) for name in "ab"]

    def train(site, seconds_a_step):
        clock.now, taken = 0.0, Counter()
        while (round := site.diloco.round) < len(seconds_a_step):
            clock.now += seconds_a_step[round]
            taken[round] += 1
            site.train(1)
        return list(taken.values())

    fast, slow = together(
        lambda: train(sites[0], 9 * [1]), lambda: train(sites[1], 3 * [3] + 6 * [1])
    )
    assert fast == 9 * [12] and slow[:4] == [12, 4, 4, 4] and slow[-1] >= 11
    weights = [weight for _, weight, _ in sites[0].diloco._shared.replay_log[1].updates]
    assert weights == pytest.approx([1, 1 / 3])
    assert same_bits(*(site.weights() for site in sites))
