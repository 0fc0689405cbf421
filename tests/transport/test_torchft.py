"""The transport over a torchft Manager: islands that leave, connecting, wrappers and backends."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest

from diloco_sparse import DiLoCoError, ExchangeError, MismatchError, WaitTimeoutError, build_manager
from diloco_sparse.transport.base import Deadline
from tests.support.islands import Site, cluster, same_bits, together

torchft = pytest.importorskip("torchft")

from torchft import process_group  # noqa: E402
from torchft.coordination import LighthouseServer  # noqa: E402

from diloco_sparse.transport.departures import Roster  # noqa: E402
from diloco_sparse.transport.torchft import TorchftTransport  # noqa: E402

HOUR_MS = 3_600_000


def train_all(sites, steps):
    return together(*(lambda site=site: site.train(steps) for site in sites))


def join_all(transports):
    """Each transport's communicator. A join that has to outwait the lighthouse fails the test."""
    return together(
        *(lambda k=k: k.join(0, Deadline(k.name, 1, 3600)) for k in transports), timeout=60
    )


@contextmanager
def patient_lighthouse(min_islands):
    """Yields a function that builds Managers, for a lighthouse that waits an hour for anyone."""
    server = LighthouseServer("127.0.0.1:0", min_islands, HOUR_MS, 10, HOUR_MS)
    address, built = f"127.0.0.1:{server.address().rpartition(':')[2]}", []

    def manager(name):
        built.append(build_manager(name, address, min_islands=min_islands))
        return built[-1]

    try:
        yield manager
    finally:
        together(*(each.shutdown for each in built))
        server.shutdown()


def present(made, names):
    """Managers whose heartbeats have all reached the lighthouse."""
    managers = [made(name) for name in names]
    for manager in managers:
        client = torchft.coordination.LighthouseClient(manager._pg.lighthouse, timedelta(seconds=9))
        client.heartbeat(manager._store.get("replica_id").decode())
    return managers


def test_an_island_whose_lighthouse_is_on_loopback_listens_on_nothing_else():
    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before = listeners()
    with patient_lighthouse(2) as made:
        join_all([TorchftTransport(manager) for manager in present(made, "ab")])
        assert {address.ip for address in listeners() - before} == {"127.0.0.1"}


def test_nobody_waits_for_islands_that_shut_down_and_the_minimum_holds():
    with patient_lighthouse(2) as made:
        a, b, c, d = train_all([Site(m, i) for i, m in enumerate(present(made, "abcd"))], 3)
        a.manager.shutdown()
        train_all([b, c, d], 6)
        c.manager.shutdown()
        train_all([b, d], 6)
        assert [report.islands for report in b.reports] == [4, 3, 3, 2, 2]
        assert all(report.committed for report in b.reports)
        assert same_bits(b.weights(), d.weights())

        d.manager.shutdown()
        b.diloco.interrupt()
        with pytest.raises(WaitTimeoutError):
            b.train(3)
        assert b.diloco.round == 5


def test_an_island_that_left_comes_back_under_its_name():
    with patient_lighthouse(2) as made:
        a, b, c = train_all([Site(m, i) for i, m in enumerate(present(made, "abc"))], 3)
        a.manager.shutdown()
        back = Site(made("a"), 0)

        def until_it_contributes(site):
            while (
                not site.reports
                or site.reports[-1].round < 2
                or len(site.reports[-1].contributors) < 3
            ):
                site.train(3)

        together(*(lambda site=site: until_it_contributes(site) for site in (back, b, c)))
    assert back.reports[0].healed and same_bits(back.weights(), b.weights(), c.weights())


def test_nobody_waits_for_a_dismissed_member():
    def dismiss_first(transport):
        return transport.commit(ExchangeError("refused"), [0])

    with patient_lighthouse(2) as made:
        a, *others = transports = [TorchftTransport(manager) for manager in present(made, "abc")]
        join_all(transports)
        assert not any(
            together(
                *(lambda transport=transport: dismiss_first(transport) for transport in transports)
            )
        )
        for _ in range(2):
            assert [(group.rank, group.size) for group in join_all(others)] == [(0, 2), (1, 2)]
            assert all(transport.commit(None, []) for transport in others)
        with pytest.raises(MismatchError, match="refused this Manager"):
            join_all([a])


def test_stand_ins_do_not_make_a_majority():
    notice = Roster(["a", "b", "c"]).notice("a")
    roster = Roster(["a", "b", "c", notice, "new"])
    assert roster.valid and (roster.departed, roster.present) == (["a"], ["b", "c", "new"])
    assert not Roster(["a", "b", notice]).valid
    assert not Roster(["a", notice, "new"]).valid
    assert not Roster(["a", "b", "c", *roster.next_notices()]).valid  # Now "new" is needed too.


@pytest.mark.lighthouse
def test_connecting_ends_with_the_timeout_and_the_round_is_tried_again():
    release = threading.Event()
    with cluster(2) as made:
        a, b = sites = [Site(m, i) for i, m in enumerate(made.managers("ab", timeout=2))]
        group = a.manager._pg

        def hang(*_):
            del group._create_pg
            release.wait()

        group._create_pg = hang
        train_all(sites, 3)
        release.set()
    assert not a.reports[0].committed and "connected within 2 s" in a.reports[0].error
    assert a.diloco.round == 1 and same_bits(a.weights(), b.weights())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda group: process_group.ProcessGroupWrapper(pg=group),
        process_group.ErrorSwallowingProcessGroupWrapper,
        lambda group: process_group.FakeProcessGroupWrapper(
            process_group.ErrorSwallowingProcessGroupWrapper(group)
        ),
    ],
)
def test_a_wrapped_group_outlives_a_failed_vote(wrap):
    with cluster(2) as made:
        transports = []
        for manager in made.managers("ab"):
            manager._pg = wrap(manager._pg)
            transports.append(TorchftTransport(manager))
        join_all(transports)
        assert not any(transport.commit(ExchangeError("scripted"), []) for transport in transports)
        groups = join_all(transports)
        assert together(*(lambda g=g: g.all_to_all({}, 0) for g in groups)) == [None, None]
        assert all(transport.commit(None, []) for transport in transports)


@pytest.mark.parametrize(
    ("backend", "delay", "message"),
    [("torchft-nccl", 1, "can deadlock"), ("torchcomms:mccl", 0, "unequal sizes")],
)
@pytest.mark.lighthouse
def test_a_backend_that_cannot_work_is_refused(backend, delay, message):
    with cluster(1) as made:
        manager = made.manager("a")
        manager._pg.getBackendName = lambda: backend
        with pytest.raises(ValueError, match=message):
            Site(manager, 0, fragment_sync_delay=delay)


def test_a_torchft_that_has_moved_the_rendezvous_is_refused(monkeypatch):
    for owner in (process_group.ProcessGroupWrapper, process_group.ProcessGroup):
        monkeypatch.delattr(owner, "configure")
    with pytest.raises(DiLoCoError, match="nightly"):
        build_manager("a", "127.0.0.1:1", min_islands=1)


SCRIPT = """
import sys, diloco_sparse
manager = diloco_sparse.build_manager("a", sys.argv[1], min_islands=1)
manager.start_quorum()
manager.shutdown()
"""


@pytest.mark.process
@pytest.mark.parametrize("level", [None, "info"])
def test_build_manager_is_quiet_unless_a_log_level_is_set(level):
    environment = {name: value for name, value in os.environ.items() if name != "RUST_LOG"}
    environment |= {"RUST_LOG": level} if level else {}
    with cluster(1) as made:
        command = [sys.executable, "-c", SCRIPT, f"127.0.0.1:{made.port}"]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=100, check=True
        )
    assert ("[INFO]" in result.stderr) == bool(level)
    assert "flight recorder" not in result.stderr
