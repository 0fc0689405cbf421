"""Islands that plan different numbers of steps spread them over the same rounds."""

import copy
import time
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from diloco_sparse import Bucket, FormatError, SparseDiLoCo
from diloco_sparse.optimizer import pace as balance
from diloco_sparse.transport.quorum import Hello, Outlook, Stage
from diloco_sparse.wire.primitives import pack
from tests.support.islands import (
    Site,
    alone,
    cluster,
    in_group,
    nesterov,
    plain_mean,
    same_bits,
    together,
)
from tests.training.outputs import wait_for

STEPS = {"a": 40, "b": 12, "c": 8}
"""Data in the ratio 5 : 1.5 : 1. At 4 steps a round, the run has 10 rounds."""


class Planner(Site):
    """An island under the library's own outer step, or else under `outer`."""

    def __init__(self, manager, name, outer=None, sync_every=4, **options):
        def wrapper(manager, parts, inner, outers, sync_every, **options):
            return SparseDiLoCo(manager, parts, inner, outer and outers, sync_every, **options)

        options |= {"name": name, "sync_every": sync_every, "on_round": self.note, "max_wait": 60}
        super().__init__(manager, ord(name), outer=outer or nesterov, wrapper=wrapper, **options)
        self.weights_by_round, self.steps_by_round = {}, {}

    def note(self, report):
        if report.committed:
            updates = self.diloco._shared.replay_log[-1].updates
            self.weights_by_round[report.round] = {name: weight for name, weight, _ in updates}
            self.steps_by_round[report.round] = self.steps - sum(self.steps_by_round.values())

    def run(self, steps, batch_size=1, stop=None):
        self.diloco.plan(steps, batch_size)
        return self.train(stop or steps).finish()

    def rounds_with(self, name):
        return [round for round, weights in self.weights_by_round.items() if name in weights]


def in_a_group(names, island):
    return in_group(len(names), lambda group, rank: island(group, list(names)[rank]))


def met_in(bucket, **plans):
    """Islands that have entered the bucket with these plans, one after the other."""
    sites = [Planner(bucket, name) for name in plans]
    for site, steps in zip(sites, plans.values(), strict=True):
        site.diloco.plan(steps)
        site.diloco.catch_up()
    return sites


def look(site):
    """The rounds of the other live islands, which it sees before its next heartbeat."""
    roster = site.diloco._transport._session.roster
    roster.look()
    return [seat.round for seat in roster.live().values()]


@pytest.fixture(params=["group", "bucket", pytest.param("torchft", marks=pytest.mark.lighthouse)])
def run(request, tmp_path):
    """`run(names, island)` calls `island(manager, name)` for each name, in a new run."""
    paths = (tmp_path / str(number) for number in count())

    def in_a_bucket(names, island):
        bucket = Bucket(next(paths), min_islands=len(names))
        return together(*(lambda name=name: island(bucket, name) for name in names))

    def with_torchft(names, island):
        with cluster(len(names)) as made:
            pairs = zip(made.managers(names), names, strict=True)
            return together(*(lambda pair=pair: island(*pair) for pair in pairs))

    return {"group": in_a_group, "bucket": in_a_bucket, "torchft": with_torchft}[request.param]


def test_every_site_counts_from_the_first_round_to_the_last(run):
    a, b, c = run(STEPS, lambda manager, name: Planner(manager, name).run(STEPS[name]))
    assert list(a.steps_by_round.values()) == 10 * [4]
    assert list(b.steps_by_round.values()) == 2 * [2, 1, 1, 1, 1]
    assert list(c.steps_by_round.values()) == 2 * [1, 1, 1, 1, 0]
    assert a.rounds_with("b") == [*range(1, 11)] and a.rounds_with("c") == [1, 2, 3, 4, 6, 7, 8, 9]
    # An update of c holds a whole step, which is a quarter of a's.
    assert a.weights_by_round[1] == pytest.approx({"a": 1, "b": 0.3, "c": 0.25})
    for name in "bc":
        total = sum(weights.get(name, 0) for weights in a.weights_by_round.values())
        assert total == pytest.approx(STEPS[name] / 4, rel=0.1)
    assert same_bits(a.weights(), b.weights(), c.weights())


def test_equal_plans_change_no_bit():
    planned, _ = in_a_group("ab", lambda group, name: Planner(group, name).run(10, batch_size=6))
    plain, _ = in_a_group("ab", lambda group, name: Planner(group, name).train(10).finish())
    assert planned.weights_by_round == plain.weights_by_round
    assert same_bits(planned.weights(), plain.weights())


def test_under_the_plain_mean_every_sample_counts_once():
    """Each step moves the island's own weight by 1, so the result says how much each counted."""
    plans = [(40, 2), (10, 2), (20, 1)]

    def island(group, rank):
        (steps, batch_size), model = plans[rank], nn.ParameterList([torch.zeros(3)])
        inner, outer = plain_mean(model.parameters()), plain_mean(model.parameters())
        with SparseDiLoCo(group, [model], inner, outer, 4, compressor="dense") as diloco:
            diloco.plan(steps, batch_size)
            model[0].grad = -torch.eye(3)[rank]
            for _ in range(steps):
                inner.step()
            diloco.finish()
        return model[0].tolist()

    assert in_group(3, island)[0] == pytest.approx([80 / 5, 20 / 5, 20 / 5])


def test_a_slow_island_may_have_a_shorter_round_and_another_batch():
    def island(group, name):
        sync_every, batch_size = {"a": (4, 8), "b": (2, 4)}[name]
        return Planner(group, name, sync_every=sync_every).run(3 * sync_every, batch_size)

    a, b = in_a_group("ab", island)
    assert list(b.steps_by_round.values()) == [2, 2, 2]
    assert list(a.weights_by_round.values()) == 3 * [{"a": 1, "b": 0.25}]


def test_fragments_and_overlap_spread_the_steps_too(run):
    steps = {"a": 24, "b": 10, "c": 2}
    options = {"fragments": 3, "sync_every": 6, "fragment_sync_delay": 1}
    a, b, c = run(steps, lambda manager, name: Planner(manager, name, **options).run(steps[name]))
    assert a.rounds_with("b")[:12] == [*range(1, 13)]
    assert a.rounds_with("c") == [1, 2, 3, 7, 8, 9]  # Each step reaches every fragment.
    assert same_bits(a.weights(), b.weights(), c.weights())


@pytest.mark.parametrize("delay", [0, 2])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(delay):
    saved, stops = {}, {"a": 14, "b": 4, "c": 3}  # All lie within round 4.

    def parts(site):
        return site.model, site.inner, site.diloco

    def unbroken(group, name):
        site = Planner(group, name, fragment_sync_delay=delay)
        site.diloco.plan(STEPS[name])
        saved[name] = copy.deepcopy([part.state_dict() for part in parts(site.train(stops[name]))])
        return site.train(STEPS[name] - site.steps).finish()

    def resumed(group, name):
        site = Planner(group, name, fragment_sync_delay=delay)
        for part, state in zip(parts(site), saved[name], strict=True):
            part.load_state_dict(state)
        site.steps = stops[name]
        return site.run(STEPS[name] - site.steps)

    sites = in_a_group(STEPS, unbroken) + in_a_group(STEPS, resumed)
    assert same_bits(*(site.weights() for site in sites))


def test_the_others_speed_up_when_the_longest_plan_stops_early():
    def island(group, name):
        return Planner(group, name).run(STEPS[name], stop=8 if name == "a" else None)

    a, b = in_a_group("ab", island)
    assert list(b.steps_by_round.values()) == [2, 1, 1, 3, 4, 1]
    assert same_bits(a.weights(), b.weights())


def test_a_latecomer_spreads_its_steps_over_the_rounds_that_are_left(tmp_path):
    a = Planner(Bucket(tmp_path, min_islands=1), "a")
    a.diloco.plan(24)
    a.train(8)
    (b,) = met_in(Bucket(tmp_path, min_islands=1, lease=2), b=4)  # Its heartbeats come quickly.
    wait_for(lambda: look(a) == [2])
    together(lambda: a.train(16).finish(), lambda: b.train(4).finish())
    assert a.rounds_with("b") == [3, 4, 5, 6]
    assert same_bits(a.weights(), b.weights())


def test_the_plan_of_an_island_that_is_away_still_sets_the_end(tmp_path):
    a, b = met_in(Bucket(tmp_path, min_islands=1), a=24, b=6)
    together(lambda: a.train(4), lambda: b.train(1))
    a.diloco.__exit__(RuntimeError)
    wait_for(lambda: not look(b))
    b.train(5)
    assert list(b.steps_by_round.values()) == 6 * [1]
    assert b.weights_by_round[6] == {"b": 1}


def test_an_island_that_its_plan_makes_early_does_not_use_up_the_grace(tmp_path, monkeypatch):
    monkeypatch.setattr(balance, "time", SimpleNamespace(perf_counter=count(step=100).__next__))
    large, small = met_in(Bucket(tmp_path, min_islands=1, grace=0), b=8, a=2)

    def come_later():
        wait_for(lambda: any(tmp_path.glob("offers/*")))
        time.sleep(0.2)
        large.train(4)

    together(come_later, lambda: small.train(1))
    assert small.rounds_with("a") == small.rounds_with("b") == [1]


def test_bad_plans_are_refused():
    diloco = Planner(alone(), "a").diloco
    for arguments in ((-1,), (2.5,), (4, 0)):
        with pytest.raises(ValueError, match="must be a whole number"):
            diloco.plan(*arguments)
    with pytest.raises(ValueError, match="with balance_steps"):
        Planner(alone(), "a", balance_steps=True).diloco.plan(4)

    hello = Hello(1.0, Stage.TRAINING, False, "", outlook=Outlook(8, 4, 2))
    assert Hello.unpack(pack(hello), "a") == hello
    with pytest.raises(FormatError, match="claims the plan"):
        Hello.unpack(pack(replace(hello, outlook=Outlook(8, 0, 2))), "a")
