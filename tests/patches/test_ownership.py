"""Two runs are never mixed in one store."""

import json
import shutil
import threading
from contextlib import suppress

import pytest
from safetensors.torch import load_file

from diloco_sparse import Follower, FormatError, MismatchError, Publisher
from diloco_sparse.keys import followers_key
from diloco_sparse.patches.publications import Store
from tests.support.golden import GOLDEN, KEY
from tests.support.patches import (
    flip,
    identical,
    publish,
    step,
)


def objects(url):
    return {path: path.read_bytes() for path in url.rglob("*") if path.is_file()}


def newest(url, **options):
    publication = Follower(url, weights := step(0), **options).update()
    return publication.step, weights


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize(
    ("other", "message"), [("b", "another run: a, .* of run b"), (None, "run: a, .* name no run")]
)
def test_another_run_is_refused_before_it_writes_or_prunes(url, key, other, message):
    publish((owner := Publisher(url, key=key, snapshot_every=1)), 1, 2, run="a")
    before, intruder = objects(url), Publisher(url, key=key, keep_snapshots=1)
    with pytest.raises(MismatchError, match=message):
        publish(intruder, 7, run=other)
    with pytest.raises(MismatchError, match=message):
        intruder.publish(step(8), 8)  # A trainer that never flushes is told too.
    assert objects(url) == before
    assert publish(owner, 3, run="a").number == 3
    assert identical(newest(url, key=key and followers_key(key))[1], step(3))


def test_a_refused_run_goes_on_once_the_store_is_emptied(url):
    publish(Publisher(url), 1, run="a")
    with pytest.raises(MismatchError):
        publish(second := Publisher(url), 5, run="b")
    for path in objects(url):
        path.unlink()
    assert publish(second, 6, run="b").number == 2 and identical(newest(url)[1], step(6))


def test_of_two_runs_that_find_the_store_empty_one_gets_it(url, monkeypatch):
    both_found_it_empty, claim = threading.Barrier(2, timeout=60), Store.claim

    def at_once(store, manifest):
        both_found_it_empty.wait()
        return claim(store, manifest)

    monkeypatch.setattr(Store, "claim", at_once)
    seeds, publishers = {"a": 1, "b": 2}, {"a": Publisher(url), "b": Publisher(url)}
    for run, seed in seeds.items():
        publishers[run].publish(step(seed), seed, run=run)
    for publisher in publishers.values():
        with suppress(MismatchError):
            publisher.flush()
    winner = Store(url, None).owner()
    with pytest.raises(MismatchError, match=f"another run: {winner}"):
        publishers["ab".replace(winner, "")].flush()
    assert publishers[winner].flush().number == 1 and len(objects(url)) == 2
    assert identical(newest(url)[1], step(seeds[winner]))


def test_publishers_of_one_run_take_over_from_each_other_and_may_go_back(url):
    first, second, follower = Publisher(url), Publisher(url), Follower(url, weights := step(0))
    for number, (publisher, seed) in enumerate([(first, 5), (second, 3), (first, 4)], 1):
        assert publish(publisher, seed, run="a").number == follower.update().number == number
        assert identical(weights, step(seed))


@pytest.mark.parametrize("successor", ["b", None])
def test_a_follower_stays_with_its_run_when_the_store_is_used_again(url, tmp_path, successor):
    publish(Publisher(url), 1, run="a")
    live, folder = Follower(url, weights := step(0)), tmp_path / "served"
    live.update(), Follower(url, folder).update()
    assert json.loads((folder / "publication.json").read_text())["run"] == "a"
    shutil.rmtree(url)
    publish(Publisher(url), 5, 6, run=successor)
    for use in (live.update, live.resync, Follower(url, folder).update):
        with pytest.raises(MismatchError, match="followed run a, and it now belongs to"):
            use()
    assert identical(weights, step(1))
    assert identical(load_file(folder / "model.safetensors"), step(1))


@pytest.mark.parametrize(("name", "key"), [("owner-v1.bin", None), ("owner-v1-sealed.bin", KEY)])
def test_an_owner_of_version_1(tmp_path, name, key):
    shutil.copy(GOLDEN / name, tmp_path / "owner")
    assert Store(tmp_path, key).owner() == "0123456789abcdef"
    with pytest.raises(MismatchError, match="wrong key"):
        Store(tmp_path, bytes(32)).owner()


def test_a_run_with_no_name_is_continued_only_by_its_id(url):
    publish(first := Publisher(url), 1, run=None)
    with pytest.raises(MismatchError, match=r"call publish\(..., run='unnamed-") as refusal:
        publish(Publisher(url), 7, run=None)
    assert publish(first, 2, run=None).number == 2
    assert publish(Publisher(url), 3, run=str(refusal.value).split("'")[-2]).number == 3


@pytest.mark.parametrize("owner", [None, "0123456789abcdef"])
def test_a_store_of_version_1_is_continued_only_by_a_named_run(url, owner):
    shutil.copytree(GOLDEN / "store-v1", url)
    if owner:
        shutil.copy(GOLDEN / "owner-v1.bin", url / "owner")
    for stranger in (None, owner and "b"):
        with pytest.raises(MismatchError, match="belongs to another run"):
            publish(Publisher(url), 1, run=stranger)
    assert publish(Publisher(url), 1, run=owner or "a").number == 3
    assert Store(url, None).owner() == (owner or "a")


def test_a_damaged_owner_is_named(tmp_path):
    shutil.copy(GOLDEN / "owner-v1.bin", tmp_path / "owner"), flip(tmp_path / "owner")
    with pytest.raises(FormatError, match="owner is damaged, so delete it"):
        Follower(tmp_path, step(0)).update()


@pytest.mark.parametrize("run", ["", "a b", "a\n", 129 * "a", 7])
def test_a_malformed_run_is_refused(url, run):
    with pytest.raises(ValueError, match="run must be"):
        Publisher(url).publish(step(1), run=run)
