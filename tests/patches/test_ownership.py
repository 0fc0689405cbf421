"""Two runs are never mixed in one store."""

import json
import shutil
import threading

import pytest
from safetensors.torch import load_file

from diloco_sparse import Follower, FormatError, MismatchError, Publisher
from diloco_sparse.patches.codec.container import followers_key
from diloco_sparse.patches.sync.publications import Store
from tests.support.golden import GOLDEN, KEY, golden_pair
from tests.support.patches import (
    flip,
    identical,
    publish,
    step,
)


def publish_as(run, publisher, *seeds):
    for seed in seeds:
        publisher.publish(step(seed), seed, run=run)
    return publisher.flush()


def objects(url):
    return {path: path.read_bytes() for path in url.rglob("*") if path.is_file()}


def newest(url, **options):
    publication = Follower(url, weights := step(0), **options).update()
    return publication.step, weights


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize(
    ("other", "message"), [("b", "another run: a, .* of run b"), (None, "run a, .* name no run")]
)
def test_another_run_is_refused_before_it_writes_or_prunes(url, key, other, message):
    publish_as("a", owner := Publisher(url, key=key, snapshot_every=1), 1, 2)
    before, intruder = objects(url), Publisher(url, key=key, keep_snapshots=1)
    with pytest.raises(MismatchError, match=message):
        publish_as(other, intruder, 7)
    with pytest.raises(MismatchError, match=message):
        intruder.publish(step(8), 8)  # A trainer that never flushes is told too.
    assert objects(url) == before
    assert publish_as("a", owner, 3).number == 3
    assert identical(newest(url, key=key and followers_key(key))[1], step(3))


def test_a_refused_run_goes_on_once_the_store_is_emptied(url):
    publish_as("a", Publisher(url), 1)
    with pytest.raises(MismatchError):
        publish_as("b", second := Publisher(url), 5)
    for path in objects(url):
        path.unlink()
    assert publish_as("b", second, 6).number == 2 and identical(newest(url)[1], step(6))


def test_of_two_runs_that_find_the_store_empty_one_gets_it(url, monkeypatch):
    both_found_it_empty, claim_for = threading.Barrier(2, timeout=60), Store.claim_for

    def at_once(store, run):
        both_found_it_empty.wait()
        return claim_for(store, run)

    monkeypatch.setattr(Store, "claim_for", at_once)
    seeds, publishers = {"a": 1, "b": 2}, {"a": Publisher(url), "b": Publisher(url)}
    for run, seed in seeds.items():
        publishers[run].publish(step(seed), seed, run=run)
    with pytest.raises(MismatchError, match="another run"):
        for publisher in publishers.values():
            publisher.flush()
    winner = Store(url, None, None).owner()
    assert publishers[winner].flush().number == 1 and len(objects(url)) == 3
    assert identical(newest(url)[1], step(seeds[winner]))


def test_publishers_of_one_run_take_over_from_each_other_and_may_go_back(url):
    first, second, follower = Publisher(url), Publisher(url), Follower(url, weights := step(0))
    for number, (publisher, seed) in enumerate([(first, 5), (second, 3), (first, 4)], 1):
        assert publish_as("a", publisher, seed).number == follower.update().number == number
        assert identical(weights, step(seed))


def test_a_trainer_may_publish_its_starting_weights_before_it_names_its_run(url):
    publish(first := Publisher(url), 0), publish_as("a", first, 1, 2)
    before, resumed = objects(url), Publisher(url)
    assert publish(resumed, 1).number == 2 and objects(url) == before
    assert publish_as("a", resumed, 3).number == 4

    late = Publisher(url)
    late.publish(step(8), 8)  # The store does not list these, so they wait for the name.
    assert publish_as("a", late, 9).number == 6 and identical(newest(url)[1], step(9))


@pytest.mark.parametrize("theirs", [1, 2, 3, 50])
def test_of_two_live_trainers_with_no_run_followers_do_not_go_back_to_the_first(url, theirs):
    first, second = Publisher(url), Publisher(url)
    publish(first, 1, 2)
    with pytest.raises(MismatchError, match=f"another run has taken over .* step {theirs + 1} "):
        for lead in range(2):
            second.publish(last := step(20 + lead), theirs + lead), second.flush()
        for seed in (3, 4):
            publish(first, seed)
    assert len(Store(url, None, None).manifests()) == 4 and identical(newest(url)[1], last)
    assert publish(second, 60).number == 5


def test_trainers_with_no_run_may_publish_the_same_weights_out_of_step(url):
    ahead, behind = Publisher(url), Publisher(url)
    publish(ahead, 1, 2, 3), publish(behind, 1)
    assert publish(ahead, 4).step == 4 and identical(newest(url)[1], step(4))


@pytest.mark.parametrize("successor", ["b", None])
def test_a_follower_stays_with_its_run_when_the_store_is_used_again(url, tmp_path, successor):
    publish_as("a", Publisher(url), 1)
    live, folder = Follower(url, weights := step(0)), tmp_path / "served"
    live.update(), Follower(url, folder).update()
    assert json.loads((folder / "publication.json").read_text())["run"] == "a"
    shutil.rmtree(url)
    publish_as(successor, Publisher(url), 5, 6)
    for use in (live.update, live.resync, Follower(url, folder).update):
        with pytest.raises(MismatchError, match="followed run a, and it now belongs to"):
            use()
    assert identical(weights, step(1))
    assert identical(load_file(folder / "model.safetensors"), step(1))


def test_a_store_with_no_owner_is_continued_by_its_resumed_run(tmp_path):
    shutil.copytree(GOLDEN / "store-v1", url := tmp_path / "store")
    follower = Follower(url, tmp_path / "served")
    follower.update()
    with Publisher(url, dtype=None) as resumed:
        resumed.publish(golden_pair()[0], 21, run="a")
    assert follower.update().number == 3 and Store(url, None, None).owner() == "a"
    assert identical(load_file(tmp_path / "served/model.safetensors"), golden_pair()[0])


@pytest.mark.parametrize(("name", "key"), [("owner-v1.bin", None), ("owner-v1-sealed.bin", KEY)])
def test_an_owner_of_version_1(tmp_path, name, key):
    shutil.copy(GOLDEN / name, tmp_path / "owner")
    assert Store(tmp_path, key, None).owner() == "0123456789abcdef"
    with pytest.raises(MismatchError, match="wrong key"):
        Store(tmp_path, bytes(32), None).owner()


def test_a_damaged_owner_is_named_and_can_be_deleted(url):
    publish_as("a", publisher := Publisher(url), 1)
    flip(url / "owner")
    for use in (Follower(url, step(0)).update, lambda: publish(publisher, 2)):
        with pytest.raises(FormatError, match="store/owner cannot be read"):
            use()
    (url / "owner").unlink()
    assert publisher.flush().step == 2 and Store(url, None, None).owner() == "a"


@pytest.mark.parametrize("run", ["", "a b", "a\n", 129 * "a", 7])
def test_a_malformed_run_is_refused(url, run):
    with pytest.raises(ValueError, match="run must be"):
        Publisher(url).publish(step(1), run=run)
