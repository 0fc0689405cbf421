"""Failures, scripted by island and round against a real lighthouse."""

import copy
import signal
import socket
import threading
import warnings
from contextlib import suppress
from datetime import timedelta

import pytest
import torch

from diloco_sparse import ExchangeError, FormatError, WaitTimeoutError, build_manager
from diloco_sparse.optimizer import state
from diloco_sparse.transport import base as deadline
from diloco_sparse.wire import pytree
from tests.support.faults import after_requests, break_collective, lose_vote, once, train_all
from tests.support.islands import (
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

pytestmark = pytest.mark.lighthouse

ZEROS = torch.zeros(128, 128)


def moves(island, count):
    return [noise(100 * island + round, 1e-3) for round in range(count)]


def assert_counted_once(sites, taken):
    """Two islands' residuals hold all that they moved, less what the shared weights took."""
    assert same_bits(*(site.anchor for site in sites))
    held = sum(site.residual for site in sites)
    torch.testing.assert_close(-2 * sites[0].anchor + held, sum(taken), rtol=0, atol=1e-7)


@pytest.mark.parametrize("nth", [0, 1, 2], ids=["greeting", "before the payload", "in it"])
@pytest.mark.parametrize("delay", [0, 1])
def test_a_failed_exchange_is_retried_and_loses_nothing(nth, delay):
    options = {"fragment_sync_delay": delay, "outer": nesterov if nth == 1 else None}
    expected, _ = in_group(2, lambda g, r: Site(g, r, **options).train(12))
    with cluster(2) as made:
        a, b = sites = [Site(m, i, **options) for i, m in enumerate(made.managers("ab"))]
        break_collective(b.manager, 1, nth)
        train_all(sites, 12)
    assert same_bits(expected.weights(), a.weights())
    assert same_bits(a.saved("anchor"), b.saved("anchor"))
    outcomes = [(report.round, report.committed) for report in b.reports]
    assert outcomes == [(1, True), (2, False), (2, True), (3, True), (4, True)]
    assert "the link broke" in b.reports[1].error


@pytest.mark.parametrize("key", [None, bytes(32)])
def test_a_changed_byte_is_named_and_the_round_is_tried_again(key):
    def flip(collective, target, source, *rest):
        source[len(source) // 2] ^= 1
        return collective(target, source, *rest)

    with cluster(2) as made:
        a, b = sites = [Site(m, i, key=key) for i, m in enumerate(made.managers("ab"))]
        once(a.manager._pg, "alltoall_base", lambda _, source, *__: len(source) > 300, flip)
        together(*(lambda site=site: site.train(9).finish() for site in sites))
    assert f"from 'a' fails {'authentication' if key else 'its checksum'}" in b.reports[0].error
    assert same_bits(a.weights(), b.weights())


@pytest.mark.parametrize("compressor", ["visible", "pulse"])
@pytest.mark.parametrize("kind", ["replay", "copy"])
def test_a_split_round_counts_the_update_once(kind, compressor, monkeypatch):
    monkeypatch.setattr(state, "_LOGGED_ROUNDS", 64 if kind == "replay" else 0)
    mine, theirs = moves(0, 5), moves(1, 4)
    mine[2] = ZEROS  # In that round it is the only contributor, which would change the divisor.
    with cluster(2) as made:
        weights = iter([1, 1, 0, 1, 1])
        a = Pushed(made.manager("a"), ZEROS, compressor=compressor, weight=weights.__next__)
        b = Pushed(made.manager("b"), ZEROS, compressor=compressor)
        lose_vote(b.manager, 1)
        together(lambda: a.push(*mine), lambda: b.push(*theirs))
    healed = next(report for report in b.reports if report.healed)
    assert (healed.round, healed.contributors) == (3, ())
    assert healed.healed == ("copy" if compressor == "pulse" else kind)  # Its log is the larger.
    assert_counted_once([a, b], mine + theirs)


def test_a_fork_goes_to_the_larger_side_and_the_loser_keeps_its_update():
    """`a` commits a round that `b` and `c` fail, and freezes. They commit their own."""
    pushes = [moves(index, 4) for index in range(3)]
    with cluster(2, join_timeout=1.5) as made:
        a, b, c = (Pushed(manager, ZEROS) for manager in made.managers("abc"))
        together(*(lambda s=s, p=p: s.push(p[0]) for s, p in zip((a, b, c), pushes, strict=True)))
        before = a.residual
        lose_vote(b.manager, 1)
        lose_vote(c.manager, 1)
        together(*(lambda s=s, p=p: s.push(p[1]) for s, p in zip((a, b, c), pushes, strict=True)))
        assert a.diloco.round == b.diloco.round == 2 and not same_bits(a.anchor, b.anchor)
        expected = b.anchor
        together(
            lambda: a.push(pushes[0][2]),
            *(lambda site=site: after_requests(site).push(ZEROS) for site in (b, c)),
        )
    assert a.reports[-1].healed == "copy" and a.reports[-1].contributors == ("b", "c")
    assert same_bits(a.anchor, b.anchor, c.anchor, expected)
    torch.testing.assert_close(a.residual, before + pushes[0][1], rtol=0, atol=1e-8)


def test_a_tied_fork_goes_to_the_lowest_name():
    origin = Pushed(alone(), ZEROS, name="x").push(ZEROS).diloco.state_dict()
    forks = [Pushed(alone(), ZEROS, name=name) for name in "zy"]
    for index, fork in enumerate(forks):
        fork.diloco.load_state_dict(origin, as_newcomer=True)
        fork.push(noise(index, 1e-3))

    def island(group, rank):
        site = Pushed(group, forks[rank].anchor, name="zy"[rank])
        site.diloco.load_state_dict(forks[rank].diloco.state_dict())
        return site.push(ZEROS)

    z, y = in_group(2, island)
    assert same_bits(z.anchor, y.anchor, forks[1].anchor) and not z.residual.any()


def test_an_island_that_has_only_its_managers_step_loses_a_tie():
    trained = Pushed(alone(), ZEROS, name="z").push(noise(0, 1e-3))
    with cluster(2) as made:
        blank, veteran = (Pushed(manager, ZEROS) for manager in made.managers("az"))
        blank.manager.load_state_dict({"step": 1, "batches_committed": 1})
        veteran.diloco.load_state_dict(trained.diloco.state_dict())
        veteran.model.load_state_dict(trained.model.state_dict())
        together(lambda: blank.push(ZEROS), lambda: veteran.push(ZEROS))
    assert same_bits(blank.anchor, veteran.anchor, trained.anchor)


def test_a_residual_from_an_old_checkpoint_is_not_sent_again():
    def before(group, rank):
        site = Pushed(group, ZEROS).push(*moves(rank, 2))
        old = copy.deepcopy(site.diloco.state_dict())
        return old, site.push(*moves(rank + 5, 3))

    (_, veteran), (old, _) = in_group(2, before)

    def after(group, rank):
        state = old if rank else veteran.diloco.state_dict()
        site = Pushed(group, state["anchor"]["w"])
        site.diloco.load_state_dict(state)
        return site.push(noise(9, 1e-3))

    current, restarted = in_group(2, after)
    assert old["residual"]["w"].any() and not restarted.residual.any()
    assert restarted.reports[0].healed and same_bits(current.anchor, restarted.anchor)


def join_late(veterans, newcomer, steps):
    """All train `steps` more, and the newcomer is in time for the first round."""
    together(
        lambda: newcomer.train(steps).finish(),
        *(lambda site=site: after_requests(site).train(steps).finish() for site in veterans),
    )


@pytest.mark.parametrize(
    ("fragments", "offset", "delay"),
    [*((1, k, 0) for k in range(3)), *((3, k, 0) for k in range(9)), (3, 3, 1), (3, 4, 1)],
)
def test_a_newcomer_heals_once_at_any_offset(fragments, offset, delay):
    options = {"fragments": fragments, "fragment_sync_delay": delay}
    options["outer"] = nesterov if offset % 4 == 2 else None
    with cluster(2) as made:
        veterans = [Site(m, i, **options) for i, m in enumerate(made.managers("bc"))]
        train_all(veterans, 9 + offset)
        residuals = []

        def on_round(report):
            newcomer.reports.append(report)
            residuals.append((newcomer.steps, report.residual_norm))

        newcomer = Site(made.manager("a"), 2, model=mlp(7), on_round=on_round, **options)
        join_late(veterans, newcomer, 12)
    assert same_bits(newcomer.weights(), *(site.weights() for site in veterans))
    first, *rest = newcomer.committed()
    assert (first.healed, first.contributors, first.residual_norm) == ("copy", ("b", "c"), 0)
    assert not any(report.healed for report in rest) and rest[0].contributors == ("a", "b", "c")
    assert all(steps % 3 == 0 for steps, _ in residuals)
    assert newcomer.manager.state_dict() == veterans[0].manager.state_dict()


def test_the_mean_follows_one_two_three_then_two_islands():
    def push(sites, *pushes):
        before = sites[0].anchor
        # The newest asks first, or the others would form a quorum without it.
        *others, (newest, move) = zip(sites, pushes, strict=True)
        jobs = [lambda s=s, p=p: after_requests(s).push(p) for s, p in others]
        together(lambda: newest.push(move), *jobs)
        assert same_bits(*(site.anchor for site in sites))
        return before - sites[0].anchor

    left, right = torch.ones(128, 128).tril(), torch.ones(128, 128).triu(1)
    with cluster(1) as made:
        a = Pushed(made.manager("a"), ZEROS, compressor="pulse", reject_outliers=False)
        assert torch.equal(push([a], left), left)
        b = Pushed(made.manager("b"), ZEROS, compressor="pulse", reject_outliers=False)
        assert torch.equal(push([a, b], right, left), (left + right) / 2)  # `b` heals, and counts.
        assert torch.equal(push([a, b], left, 3 * left), 2 * left)
        c = Pushed(made.manager("c"), ZEROS, compressor="pulse", reject_outliers=False)
        push([a, b, c], ZEROS, ZEROS, ZEROS)
        assert torch.equal(push([a, b, c], 3 * left, 6 * left, ZEROS), 3 * left)
        a.manager.shutdown()
        assert torch.equal(push([b, c], left, 3 * left), 2 * left)


class Registered(Site):
    """As in torchft's examples, the model, the inner optimizer and a scheduler are registered."""

    def __init__(self, made, name, index, register_outer=True, **options):
        manager = made.manager(name, state_dict=self.save, load_state_dict=self.load)
        super().__init__(manager, index, outer=nesterov, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(self.outers[0], lambda round: 0.9**round)
        self.outers[0].register_step_post_hook(lambda *_: scheduler.step())
        inner = torch.optim.lr_scheduler.StepLR(self.inner, 2, 0.9)
        self.inner.register_step_post_hook(lambda *_: inner.step())
        self.parts = {"model": self.model, "inner": self.inner, "inner scheduler": inner}
        if register_outer:
            self.parts |= {"scheduler": scheduler, "diloco": self.diloco}

    def save(self):
        return {key: part.state_dict() for key, part in self.parts.items()}

    def load(self, state):
        for key, part in self.parts.items():
            part.load_state_dict(state[key])


@pytest.mark.parametrize("register_outer", [True, False])
@pytest.mark.parametrize("kind", ["replay", "copy"])
def test_schedulers_and_registered_state_follow_a_heal(kind, register_outer, monkeypatch):
    monkeypatch.setattr(torch, "load", None)  # Which both of torchft's transports unpickle with.
    with cluster(2) as made:
        a, b = train_all([Registered(made, n, i, register_outer) for i, n in enumerate("bc")], 12)
        late = Registered(made, "a", 2, register_outer, model=mlp(kind == "copy"))
        join_late([a, b], late, 9)
    assert [report.healed for report in late.reports] == [kind, None, None]
    assert ("a" in late.reports[0].contributors) == (kind == "replay")  # Else it began elsewhere.
    assert same_bits(a.weights(), b.weights(), late.weights())
    assert late.inner.param_groups[0]["lr"] == a.inner.param_groups[0]["lr"]
    assert a.outers[0].param_groups[0]["lr"] == pytest.approx(0.7 * 0.9**7)
    steps = late.inner.state[late.model[0].weight]["step"]
    assert steps == (21 if kind == "copy" else 9)  # A replay moves none of the user's tensors.


def test_a_replay_is_a_small_part_of_a_copy(monkeypatch):
    def rejoin():
        with cluster(2) as made:
            a, b, c = (
                Site(m, i, model=mlp(width=400), lr=1e-5)
                for i, m in enumerate(made.managers("abc"))
            )
            train_all([a, b, c], 6)
            c.manager.shutdown()
            train_all([a, b], 15)
            back = Site(made.manager("c"), 2, model=c.model, lr=1e-5)
            back.diloco.load_state_dict(c.diloco.state_dict())
            join_late([a, b], back, 3)
        assert same_bits(back.weights(), a.weights())
        assert same_bits(back.saved("residual"), c.saved("residual"))
        return back.reports[0]

    replay = rejoin()
    monkeypatch.setattr(state, "_LOGGED_ROUNDS", 4)
    full = rejoin()
    assert (replay.healed, full.healed) == ("replay", "copy")
    assert replay.bytes_received < 0.1 * full.bytes_received


def test_a_donor_that_dies_in_a_heal_leaves_no_torn_state(monkeypatch):
    monkeypatch.setattr(pytree, "_PIECE", 4096)
    with cluster(2) as made:
        veterans = train_all([Site(m, i) for i, m in enumerate(made.managers("ab"))], 6)
        anchors = []
        late = Site(
            made.manager("c"),
            2,
            model=mlp(7),
            on_round=lambda _: anchors.append(late.saved("anchor")),
        )
        break_collective(veterans[0].manager, 2, nth=12)
        join_late(veterans, late, 3)
    assert same_bits(anchors[0], Site(alone(), 0, model=mlp(7)).weights())
    assert same_bits(anchors[1], late.weights(), *(site.weights() for site in veterans))


def test_below_the_minimum_islands_wait_say_for_whom_and_go_on(caplog, monkeypatch):
    """Two and two, where three are needed: neither pair commits."""
    monkeypatch.setattr(deadline, "_FIRST_NOTICE", 0.2)

    def give_up(site):
        with pytest.raises(WaitTimeoutError, match=r"gave up after max_wait = 2\.5 s"):
            site.train(3)

    def go_on(site):
        """The lighthouse may still hold an abandoned request, which can cost one more wait."""
        while site.diloco.round < 3:
            with suppress(WaitTimeoutError):
                site.train(1)

    with cluster(2) as made:
        managers = made.managers("abcd", min_replica_size=3)
        sites = train_all([Site(m, i, max_wait=2.5) for i, m in enumerate(managers)], 3)
        expected = sites[0].weights()
        for site in sites[2:]:
            site.manager.shutdown()
        together(*(lambda site=site: give_up(site) for site in sites[:2]))
        assert "round 2: 'a' has waited" in caplog.text
        assert "for 'c', 'd' (2 of the 3 needed are here)" in caplog.text
        for site in sites[:2]:
            assert site.diloco.round == 1 and same_bits(site.saved("anchor"), expected)
            assert not same_bits(site.weights(), expected)  # The inner steps are still there.
        back = Site(made.manager("c", min_replica_size=3), 2)
        together(*(lambda site=site: go_on(site) for site in (back, *sites[:2])))
    assert same_bits(back.weights(), *(site.weights() for site in sites[:2]))
    assert back.diloco.round == 3


def test_islands_outlive_a_lighthouse_restart():
    expected, _ = in_group(2, lambda g, r: Site(g, r).train(12))
    with cluster(2) as made:
        managers = made.managers("ab", quorum_timeout=timedelta(seconds=0.5))
        sites = train_all([Site(m, i) for i, m in enumerate(managers)], 6)
        made.lighthouse.shutdown()
        del made.lighthouse
        threading.Timer(1.5, made.start_lighthouse).start()
        train_all(sites, 6)
    assert same_bits(expected.weights(), *(site.weights() for site in sites))


@pytest.mark.parametrize("delay", [0, 1])
def test_interrupt_ends_a_wait(delay):
    with cluster(2) as made:
        site = Site(made.manager("a"), 0, fragment_sync_delay=delay)
        threading.Timer(0.3, site.diloco.interrupt).start()
        with pytest.raises(WaitTimeoutError, match="interrupted while waiting for the lighthouse"):
            site.train(3)
    state = site.diloco.state_dict()
    assert state["inner_steps"] == 3 and bool(state["in_flight"]) == bool(delay)


def test_overlap_trains_on_while_a_peer_is_late():
    trained = threading.Event()

    def island(group, rank):
        site = Site(group, rank, sync_every=4, fragment_sync_delay=3)
        if rank:
            assert trained.wait(30)
        site.train(3)
        trained.set()
        return site.train(1)

    assert same_bits(*(site.saved("anchor") for site in in_group(2, island)))


def test_max_retries_and_spares_keep_their_meaning():
    from torchft.manager import WorldSizeMode

    with cluster(1) as made:
        managers = made.managers("ab", world_size_mode=WorldSizeMode.FIXED_WITH_SPARES)
        a, b = train_all([Site(m, i) for i, m in enumerate(managers)], 3)
        assert b.reports[0].contributors == ("a",) and same_bits(a.weights(), b.weights())
    with cluster(1) as made:
        site = Site(made.manager("a", max_retries=0), 0)
        lose_vote(site.manager, 0)
        with pytest.raises(RuntimeError, match="max_retries"):
            site.train(3)


def test_the_stock_heal_server_is_closed_and_an_async_manager_is_refused():
    with cluster(1) as made:
        manager = made.manager(None)
        port = manager._checkpoint_transport._server.socket.getsockname()[1]
        assert Site(manager, 0).train(3).diloco.round == manager.current_step() == 1
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port), timeout=5)
        with pytest.raises(ValueError, match="use_async_quorum=False"):
            Site(made.manager("b", use_async_quorum=True), 0)


def test_build_manager():
    with cluster(2) as made:
        managers = [build_manager(name, f"127.0.0.1:{made.port}", min_islands=2) for name in "ab"]
        a, b = train_all([Site(m, i, model=mlp(i)) for i, m in enumerate(managers)], 6)
        for manager in managers:
            manager.shutdown()
        with pytest.raises(ValueError, match="lighthouse must be host:port"):
            build_manager("a", "127.0.0.1", min_islands=2)
    assert same_bits(a.weights(), b.weights()) and a.reports[1].contributors == ("a", "b")


def test_a_replay_reaches_state_that_a_fresh_outer_optimizer_lacks():
    with cluster(2) as made:
        a, b = train_all([Registered(made, name, i) for i, name in enumerate("bc")], 12)
        late = Registered(made, "a", 2)
        for site in (a, b, late):
            site.parts["outer"] = site.outers[0]
        join_late([a, b], late, 6)
    assert late.reports[0].healed == "replay" and same_bits(a.weights(), late.weights())
    assert late.inner.param_groups[0]["lr"] == a.inner.param_groups[0]["lr"]


def test_with_overlap_a_lagging_outer_scheduler_causes_no_fork():
    def scheduled(manager, index):
        site = Site(manager, index, outer=nesterov, fragment_sync_delay=1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(site.outers[0], lambda step: 0.99**step)
        site.inner.register_step_post_hook(lambda *_: scheduler.step())
        return site

    with cluster(2) as made, warnings.catch_warnings(action="ignore"):
        veterans = train_all([scheduled(m, i) for i, m in enumerate(made.managers("bc"))], 9)
        join_late(veterans, late := scheduled(made.manager("a"), 2), 15)
    assert [report.healed for report in late.committed()] == ["replay", *5 * [None]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_commit_is_whole_after_ctrl_c_and_is_not_saved_after_another_error(error, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def strike(*_):
        if error is MemoryError:
            raise error
        signal.raise_signal(signal.SIGINT)

    site = Site(alone(), 0, outer=nesterov)
    with site.outers[0].register_step_post_hook(strike), pytest.raises(error):
        site.train(3)
    if error is MemoryError:
        with pytest.raises(RuntimeError, match="not whole"):
            site.diloco.state_dict()
    else:
        unbroken = Site(alone(), 0, outer=nesterov).train(6)
        assert same_bits(site.train(3).weights(), unbroken.weights())


def test_a_replay_brings_a_learning_rate_that_is_a_tensor():
    with cluster(2) as made:
        a, b = (Registered(made, name, i, lr=torch.tensor(1e-3)) for i, name in enumerate("bc"))
        train_all([a, b], 12)
        late = Registered(made, "a", 2, lr=torch.tensor(1e-3))
        join_late([a, b], late, 6)
    assert late.reports[0].healed == "replay"
    assert late.inner.param_groups[0]["lr"] == a.inner.param_groups[0]["lr"] < 5e-4
    assert late.inner.state[late.model[0].weight]["step"] == 6


def without(key):
    return lambda ours: {name: value for name, value in ours.items() if name != key}


def with_settings(change):
    def damage(ours):
        if "rounds" in ours:
            return ours | {"settings": [change([{"lr": 0.7}])]}
        return ours | {"outer": (ours["outer"][0] | {"settings": change([{"lr": 0.7}])},)}

    return damage


@pytest.mark.parametrize("kind", ["replay", "copy"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda ours: None,
        lambda ours: without("rounds")(without("ledger")(ours)),
        lambda ours: ours | {"settings": [], "buffers": [()]},
        with_settings(lambda groups: 2 * groups),
        with_settings(lambda groups: [{"lr": "fast"}]),
        with_settings(lambda groups: [None]),
    ],
)
def test_a_malformed_heal_is_a_format_error_and_changes_nothing(damage, kind, monkeypatch):
    flatten = pytree.flatten

    def island(group, rank):
        site = Site(group, rank, outer=nesterov, max_wait=2)
        if rank == 0:
            site.train(3)
            with suppress(ExchangeError, WaitTimeoutError):
                site.train(3)
            return
        start = copy.deepcopy(site.diloco.state_dict())
        site.train(3).diloco.load_state_dict(start)
        site.model.load_state_dict(mlp(kind == "copy").state_dict())
        with pytest.raises(FormatError, match="the heal from '0' is bad: the state is malformed"):
            site.train(3)
        assert site.diloco.state_dict()["round"] == 0

    monkeypatch.setattr(
        pytree,
        "flatten",
        lambda node, path="": flatten(damage(node) if path == "shared" else node, path),
    )
    in_group(2, island, timeout=1)
