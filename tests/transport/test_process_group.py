"""Waiting for a peer on a plain process group."""

import subprocess
import sys
import threading

import pytest
import torch.distributed as dist

from diloco_sparse import ExchangeError, WaitTimeoutError
from diloco_sparse.transport import base as deadline
from diloco_sparse.transport import process_group
from tests.support.islands import Site, gloo, in_group, same_bits, together


def test_a_peer_that_is_gone_raises_at_once():
    store = dist.HashStore()
    groups = together(*(lambda rank=rank: gloo(store, rank, 2) for rank in range(2)))
    groups.pop()
    with pytest.raises(ExchangeError, match="the exchange failed"):
        together(lambda: Site(groups[0], 0).train(3))


def test_a_late_peer_is_waited_for_past_the_timeout_of_the_group(monkeypatch):
    overdue = threading.Event()
    monkeypatch.setattr(deadline, "_FIRST_NOTICE", 3.0)
    monkeypatch.setattr(deadline.logger, "warning", lambda *_: overdue.set())

    def island(group, rank):
        site = Site(group, rank)
        assert rank == 0 or overdue.wait(60)
        return site.train(3)

    in_group(2, lambda group, rank: Site(group, rank).train(3))  # This compiles the kernels.
    a, b = in_group(2, island, timeout=2)
    assert a.diloco.round == 1 and same_bits(a.weights(), b.weights())


@pytest.mark.parametrize("delay", [0, 1])
def test_islands_that_gave_up_in_turn_meet_later_and_lose_nothing(delay):
    options = {"fragment_sync_delay": delay}
    a, b, c = sites = in_group(3, lambda g, rank: Site(g, rank, max_wait=0.2, **options))
    for site in sites:
        with pytest.raises(WaitTimeoutError, match=r"max_wait = 0\.2 s, waiting for rank \d"):
            site.train(3)
        assert site.diloco.round == 0 and site.diloco.state_dict()["inner_steps"] == 3

    # New wrappers take over from the saved state, on groups that still hold the old messages.
    def resume(site):
        site.diloco.__exit__(RuntimeError)
        resumed = Site(site.manager, site.index, model=site.model, **options)
        resumed.inner.load_state_dict(site.inner.state_dict())
        resumed.diloco.load_state_dict(site.diloco.state_dict())
        return resumed.finish()

    a, b, c = together(*(lambda site=site: resume(site) for site in sites))
    expected, *_ = in_group(3, lambda g, rank: Site(g, rank, **options).train(3).finish())
    assert same_bits(expected.weights(), a.weights(), b.weights(), c.weights())


def test_interrupt_ends_a_wait_and_the_round_is_tried_again():
    a, b = sites = in_group(2, Site)
    for site in (a, b, a, b):
        site.diloco.interrupt()
        with pytest.raises(WaitTimeoutError, match="interrupted while waiting for rank"):
            site.train(3 if site.steps == 0 else 1)
    together(*(lambda site=site: site.train(1) for site in sites))
    assert a.reports[-1].contributors == ("0", "1") and same_bits(a.weights(), b.weights())


@pytest.mark.parametrize("delay", [0, 1])
def test_a_round_that_was_cut_short_is_retried_without_another_step(delay):
    a, b = sites = in_group(2, lambda group, rank: Site(group, rank, fragment_sync_delay=delay))
    assert not a.diloco.retry_round()
    for site in sites:
        site.diloco.interrupt()
        with pytest.raises(WaitTimeoutError):
            site.train(3)
    assert together(a.diloco.retry_round, b.diloco.retry_round) == [True, True]
    assert not a.diloco.retry_round()
    unbroken = in_group(2, lambda g, rank: Site(g, rank, fragment_sync_delay=delay).train(3))
    for site, expected in zip(sites, unbroken, strict=True):
        assert site.diloco.round == 1 and same_bits(expected.weights(), site.weights())
    assert (a.diloco.name, a.diloco.ranks) == ("0", 1)


def test_a_peer_that_falls_silent_in_an_exchange_is_given_up_on(monkeypatch):
    monkeypatch.setattr(process_group, "_MIN_SILENCE", 0.5)
    store = dist.HashStore()
    groups = together(*(lambda rank=rank: gloo(store, rank, 2, timeout=3600) for rank in range(2)))
    transports = [process_group.ProcessGroupTransport(group, []) for group in groups]
    mine, _ = together(*(lambda k=k: k.join(0, deadline.Deadline("", 1, 2)) for k in transports))
    with pytest.raises(ExchangeError, match="silent for 2 s"):
        together(lambda: mine.all_to_all({}, 0))


SCRIPT = """
import sys, torch, torch.distributed as dist
from diloco_sparse import SparseDiLoCo, WaitTimeoutError

rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
model = torch.nn.Linear(4, 4)
inner, outer = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))

# Like an NCCL group, this one cannot move the host's memory.
group = dist.new_group(backend="cuda:gloo")
with SparseDiLoCo(group, [model], inner, outer, 2, fragment_sync_delay=1) as diloco:
    inner.step(), inner.step()
assert diloco.round == 2  # The step of the overlap has gone into a last one.

# The loop's own collectives may run beside a round in WORLD.
with SparseDiLoCo(dist.group.WORLD, [model], inner, outer, 2, fragment_sync_delay=1) as diloco:
    for _ in range(20):
        inner.step()
        dist.all_reduce(total := torch.ones(1))
        assert total == 2

if rank == 0:
    with SparseDiLoCo(dist.group.WORLD, [model], inner, outer, 1, max_wait=0.1):
        try:
            inner.step()
        except WaitTimeoutError:
            store.set("gave up", "")
store.wait(["gave up"])
total = torch.ones(1)
dist.all_reduce(total)
assert total == 2
"""


@pytest.mark.process
def test_a_gpu_group_gets_a_gloo_twin_and_giving_up_leaves_collectives_and_exit_alone(tmp_path):
    def run(rank):
        command = [sys.executable, "-c", SCRIPT, str(rank), tmp_path / "store"]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    for result in together(lambda: run(0), lambda: run(1)):
        assert result.returncode == 0, result.stderr
