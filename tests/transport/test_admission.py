"""A run belongs to itself, and an island that does not fit it is refused alone."""

import copy
from collections import namedtuple
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from diloco_sparse import MismatchError, Visible
from diloco_sparse.transport.base import Deadline
from diloco_sparse.transport.collective import HELLO_VERSION
from diloco_sparse.transport.quorum import (
    Conflict,
    Hello,
    Member,
    Seniority,
    Terms,
    admit,
    losers,
    tag,
)
from diloco_sparse.transport.torchft import TorchftTransport
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import as_bytes
from tests.support.faults import after_requests, lose_vote, train_all
from tests.support.islands import (
    Site,
    alone,
    cluster,
    in_group,
    mlp,
    nesterov,
    rescheduled,
    same_bits,
    together,
)

pytestmark = pytest.mark.lighthouse

KEY = bytes(range(32))
Applicant = namedtuple("Applicant", "rank name seniority round")


def restore(site, saved):
    site.model.load_state_dict(saved.model.state_dict())
    site.diloco.load_state_dict(copy.deepcopy(saved.diloco.state_dict()), as_newcomer=True)
    return site


def refuse(veterans, newcomer, cause):
    """The newcomer is in time for the veterans' next round. They take that one and another."""

    def apply():
        with pytest.raises(MismatchError, match=cause):
            newcomer.train(9)
        newcomer.manager.shutdown(wait=False)

    together(apply, *(lambda site=site: after_requests(site).train(6) for site in veterans))


def undisturbed(**options):
    return in_group(2, lambda group, rank: Site(group, rank, **options).train(12))[0].weights()


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"key": KEY}, "wrong key"),
        ({"model": mlp(width=81)}, "shape of"),
        ({"compressor": Visible(max_bytes=10**5)}, "max_bytes"),
        ({"outer": nesterov}, "outer optimizer's class"),
        ({"reject_outliers": False}, "reject_outliers"),
        ({"name": "b"}, "2 islands have the name 'b'"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_newcomer_alone_gets_the_error(odd, cause, caplog):
    with cluster(2) as made:
        veterans = train_all([Site(m, i) for i, m in enumerate(made.managers("bc"))], 6)
        refuse(veterans, Site(made.manager("a"), 2, **odd), cause)
    assert same_bits(undisturbed(), *(site.weights() for site in veterans))
    assert f"the run goes on without {odd.get('name', 'a')!r}" in caplog.text


def test_a_newcomer_that_the_budget_has_no_room_for_is_refused_alone():
    options = {"compressor": Visible(max_bytes=1500)}
    with cluster(2) as made:
        veterans = train_all([Site(m, i, **options) for i, m in enumerate(made.managers("bc"))], 6)
        refuse(veterans, Site(made.manager("a"), 2, **options), "too small for 3 islands")
    assert same_bits(undisturbed(**options), *(site.weights() for site in veterans))


def test_the_budget_of_every_fragment_is_checked_when_a_newcomer_joins():
    options = {"compressor": Visible(max_bytes=1700), "fragments": 3}
    model = partial(mlp, width=600)  # Only the second fragment is too large for three islands.
    with cluster(2) as made:
        veterans = [Site(m, i, model=model(), **options) for i, m in enumerate(made.managers("bc"))]
        train_all(veterans, 9)
        refuse(veterans, Site(made.manager("a"), 2, model=model(), **options), "too small for 3")
    assert veterans[0].diloco.round == 5


def test_of_two_running_runs_the_older_stays_though_it_is_smaller():
    older = Applicant(0, "z", Seniority.ACTIVE, round=20)
    younger = [Applicant(rank, "abc"[rank - 1], Seniority.ACTIVE, round=1) for rank in (1, 2, 3)]
    assert losers([older, *younger], ["old", "new", "new", "new"]) == younger


def test_a_restored_island_with_another_outer_rate_is_refused_alone():
    with cluster(2) as made:
        veterans = [Site(m, i, outer=nesterov) for i, m in enumerate(made.managers("bc"))]
        train_all(veterans, 6)
        newcomer = restore(Site(made.manager("a"), 2, outer=rescheduled), veterans[0])
        newcomer.outers[0].param_groups[0]["lr"] = 0.1
        refuse(veterans, newcomer, "outer lr")
    assert same_bits(undisturbed(outer=nesterov), *(site.weights() for site in veterans))


def test_an_island_of_the_first_release_is_refused_alone():
    greeting = as_bytes((Path(__file__).parents[1] / "golden/greeting-v1.bin").read_bytes())

    def old_release(link):
        group: Communicator = link.join(0, Deadline("paris", 1, 60))
        group.all_gather(greeting, 2**13)
        group.barrier()
        link.commit(MismatchError("the format version differs"), [])
        manager.shutdown(wait=False)

    with cluster(2) as made:
        veterans = train_all([Site(m, i) for i, m in enumerate(made.managers("bc"))], 6)
        link = TorchftTransport(manager := made.manager("paris"))
        trainings = (lambda site=site: after_requests(site).train(6) for site in veterans)
        together(lambda: old_release(link), *trainings)
    assert same_bits(undisturbed(), *(site.weights() for site in veterans))
    expected = f"without 'paris', because the format version differs: 1 there, {HELLO_VERSION}"
    assert expected in veterans[0].reports[2].error


def test_settings_of_ones_own_are_compared():
    def island(group, rank):
        site = Site(group, rank)
        site.diloco.require_same({"tokenizer": ["gpt2", "llama"][rank]})
        with pytest.raises(MismatchError, match="the tokenizer: gpt2 on '0', llama on '1'"):
            site.train(3)

    in_group(2, island)


@pytest.mark.parametrize("rounds", [1, 2, 9], ids=["behind", "level", "ahead"])
def test_an_island_of_another_run_is_refused_though_it_had_the_same_start(rounds):
    foreign = Site(alone(), 7, name="a").train(3 * rounds)
    with cluster(2) as made:
        veterans = train_all([Site(m, i) for i, m in enumerate(made.managers("bc"))], 6)
        newcomer = restore(Site(made.manager("a"), 7), foreign)
        refuse(veterans, newcomer, "trained in different runs")
    assert same_bits(undisturbed(), *(site.weights() for site in veterans))
    assert same_bits(newcomer.saved("anchor"), foreign.weights())
    assert veterans[0].diloco.run_id == veterans[1].diloco.run_id != newcomer.diloco.run_id


def test_sites_that_began_anew_go_back_to_their_run_when_its_checkpoint_comes():
    old = in_group(3, lambda group, rank: Site(group, rank, name="abc"[rank]).train(12))[0]
    with cluster(2) as made:
        young = train_all([Site(m, i) for i, m in enumerate(made.managers("bc"))], 6)
        back = restore(Site(made.manager("a"), 2), old)
        together(lambda: back.train(6), *(lambda s=s: after_requests(s).train(6) for s in young))
    assert {(s.diloco.round, s.diloco.run_id) for s in (back, *young)} == {(6, old.diloco.run_id)}
    assert [report.contributors for report in back.reports] == [("a",), ("a", "b", "c")]
    assert same_bits(back.weights(), *(site.weights() for site in young))


def member(name, round=5, seniority=Seniority.ACTIVE, fixed=None, **hello):
    hello = Hello(**{"weight": 1.0, "run": b"run"} | hello)
    return Member(name, round, b"%d" % round, seniority, hello, Terms(fixed or {}, b""))


YOUNG, OLD = {"round": 2, "run": b"young"}, {"seniority": Seniority.RESTORED}


@pytest.mark.parametrize(
    ("members", "behind", "refused"),
    [
        ([member("a"), member("b", 4)], "b", ""),
        ([member("a", 9, Seniority.FRESH), member("b")], "a", ""),
        ([member("a"), member("b"), member("c", fixed={"k": "v"})], "", "c"),
        ([member("a"), member("b", fixed={"k": "v"})], "", "ab"),
        ([member("a", **OLD, partners=[tag("b")]), member("b", **YOUNG)], "b", ""),
        # The checkpoint is a stranger's, or is younger, or has other settings.
        ([member("a", **OLD, partners=[tag("x")]), member("b", **YOUNG)], "", "a"),
        ([member("a", 1, **OLD, partners=[tag("b")]), member("b", **YOUNG)], "", "a"),
        (
            [member("a", **OLD, fixed={"k": "v"}, partners=[tag("b")]), member("b", **YOUNG)],
            "",
            "a",
        ),
        # The young run was resumed on purpose.
        ([member("a", **OLD, partners=[tag("b")]), member("b", **YOUNG, partners=[])], "", "a"),
    ],
)
def test_admission_depends_on_the_hellos_alone_in_any_order(members, behind, refused):
    for order in permutations(members):
        try:
            found = admit(order).behind, []
        except Conflict as conflict:
            found = [], conflict.refused
        assert ["".join(sorted(m.name for m in each)) for each in found] == [behind, refused]


def test_a_running_island_outranks_more_restored_ones():
    foreign = in_group(2, lambda group, rank: Site(group, rank, name="ab"[rank]).train(9))
    with cluster(1) as made:
        running = Site(made.manager("z"), 0).train(3)
        intruders = [
            restore(Site(made.manager(n), 0), s) for n, s in zip("ab", foreign, strict=True)
        ]

        def intrude(site):
            with pytest.raises(MismatchError, match="different runs"):
                site.train(3)
            site.manager.shutdown(wait=False)

        together(
            lambda: after_requests(running, 2).train(3),
            *(lambda site=site: intrude(site) for site in intruders),
        )
    assert same_bits(running.weights(), Site(alone(), 0).train(6).weights())


def test_two_runs_with_equal_claims_both_stop_and_keep_their_state():
    runs = [Site(alone(), index, name=name).train(3 + 3 * index) for index, name in enumerate("ab")]

    def island(manager, saved):
        site = restore(Site(manager, 0), saved)
        with pytest.raises(MismatchError, match="different runs"):
            site.train(3)
        assert same_bits(site.saved("anchor"), saved.weights())

    with cluster(2) as made:
        together(*(lambda p=p: island(*p) for p in zip(made.managers("ab"), runs, strict=True)))


def test_a_fork_in_the_first_round_stays_one_run():
    with cluster(2, join_timeout=1.5) as made:
        a, b, c = sites = [Site(m, i) for i, m in enumerate(made.managers("abc"))]
        lose_vote(b.manager, 0)
        lose_vote(c.manager, 0)
        train_all(sites, 3)
        assert not same_bits(a.weights(), b.weights())
        together(lambda: a.train(3), *(lambda s=s: after_requests(s).train(3) for s in (b, c)))
    assert a.reports[-1].healed and same_bits(a.weights(), b.weights(), c.weights())


def test_a_managers_step_alone_never_replaces_training():
    trained = Site(alone(), 0, name="z").train(6)
    with cluster(2) as made:
        blank, veteran = Site(made.manager("a"), 1, model=mlp(5)), Site(made.manager("z"), 0)
        blank.manager.load_state_dict({"step": 100, "batches_committed": 100})
        train_all([blank, restore(veteran, trained)], 3)
    assert blank.diloco.round == 3 and blank.reports[0].contributors == ("z",)
    assert blank.diloco.run_id == trained.diloco.run_id


def as_version_1(state):
    return state | {"version": 1, "ledger": state["ledger"][0], "missed": state["missed"][0]}


def test_checkpoints_of_version_1_from_different_rounds_are_one_run(tmp_path):
    def before(group, rank):
        site = Site(group, rank, outer=nesterov).train(6)
        early = copy.deepcopy(site.diloco.state_dict())
        late = site.train(6).diloco.state_dict()
        return early if rank else late

    sites = []
    for rank, state in enumerate(in_group(2, before)):
        dcp.save({"diloco": as_version_1(state)}, checkpoint_id=tmp_path / str(rank), no_dist=True)
        site = Site(alone(), rank, name=str(rank))
        dcp.load({"diloco": site.diloco}, checkpoint_id=tmp_path / str(rank), no_dist=True)
        site.model.load_state_dict(state["anchor"])
        torch.testing.assert_close(site.diloco.state_dict()["residual"], state["residual"])
        sites.append(site)
    resumed = in_group(2, lambda group, rank: restore(Site(group, rank), sites[rank]).train(3))
    assert resumed[1].reports[0].healed and resumed[1].diloco.round == 5
    assert same_bits(*(site.weights() for site in resumed))
