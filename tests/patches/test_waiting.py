"""A follower waits for a step, and tells a store's age and whether its run has ended."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from diloco_recipes.cli import app
from diloco_sparse import Bucket, Follower, Publisher, StoreError, WaitTimeoutError
from diloco_sparse.keys import followers_key
from diloco_sparse.store import ObjectStore, SetupError
from tests.support.golden import GOLDEN, KEY
from tests.support.islands import Site, alone, mlp, together
from tests.support.patches import flip, identical, publish, step


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # `follow` would keep pytest's signals.


def test_a_follower_waits_for_a_step_or_a_later_one():
    follower, publisher = Follower("store", weights := step(0)), Publisher("store")
    assert follower.status() is None
    with pytest.raises(WaitTimeoutError, match=r"step 0 was not published within 0\.1 s"):
        follower.wait_for(0, timeout=0.1)
    held, last = together(lambda: follower.wait_for(3), lambda: publish(publisher, 1, 2, 4))
    assert held == last == follower.wait_for(1, timeout=0) and identical(weights, step(4))


def test_only_finish_ends_a_run_and_a_later_publication_reopens_it():
    follower = Follower("store", step(0), key=followers_key(KEY))
    with Publisher("store", key=KEY) as publisher:
        publisher.finish()
        last = publish(publisher, 1, 2)
    assert not follower.status().ended
    publisher.finish()
    assert follower.status().ended and follower.wait_for(2) == last
    with pytest.raises(StoreError, match="the run ended at step 2, before step 3"):
        follower.wait_for(3)

    assert publish(publisher, 1, 2).digest == last.digest  # It was rolled back, and goes on.
    assert not follower.status().ended
    publisher.finish(), flip(Path("store/ended"))
    assert not follower.status().ended and follower.update().number == 4


@pytest.mark.parametrize("shift", [3600, -3600])
def test_the_stores_clock_gives_the_age_and_decides_nothing(shift):
    last = publish(Publisher("store"), 1, 2)
    for path in Path("store").glob("*/*"):
        os.utime(path, (time.time() - shift,) * 2)
    newest, age, ended = (follower := Follower("store", step(0))).status()
    assert (newest, ended) == (last, False) and follower.wait_for(2) == last
    assert age == pytest.approx(max(shift, 0), abs=300)


def test_a_wait_outlasts_a_store_that_fails_for_a_while(monkeypatch):
    last, listing = publish(Publisher("store"), 1), ObjectStore.listing
    errors = [SetupError("the login is wrong"), StoreError("the link broke")]

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return listing(*arguments)

    monkeypatch.setattr(ObjectStore, "listing", flaky)
    with pytest.raises(StoreError, match="login"):
        Follower("store", step(0)).wait_for(1)
    assert Follower("store", step(0)).wait_for(1) == last


def test_islands_end_the_run_when_they_finish():
    follower, bucket = Follower("store", mlp().bfloat16()), Bucket("bucket", min_islands=2)

    def island(rank):
        site = Site(bucket, rank, name="ab"[rank])
        site.diloco.publish_to(publisher := Publisher("store"))
        site.train(3), publisher.flush()
        assert not follower.status().ended
        site.train(3).finish()
        assert follower.status().ended

    together(lambda: island(0), lambda: island(1))
    assert follower.wait_for(2).step == 2


def test_an_island_that_fails_does_not_end_the_run():
    site = Site(alone(), 0)
    site.diloco.publish_to(publisher := Publisher("store"))
    site.train(3).diloco.__exit__(KeyboardInterrupt), publisher.flush()
    newest, _, ended = Follower("store", "served").status()
    assert (newest.step, ended) == (1, False)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_has_ended_only_with_its_mark(version):
    shutil.copytree(GOLDEN / f"store-v{version}", "store")
    follower = Follower("store", "served", key=KEY if version == 2 else None)
    assert follower.status().newest.step == 20 and not follower.status().ended
    shutil.copy(GOLDEN / "ended-v1.bin", "store/ended")  # It is of the store of version 2.
    assert follower.status().ended == (version == 2)


def test_the_commands():
    def run(line):
        return CliRunner().invoke(app, line.split())

    assert "store holds no run" in run("status store").stderr and not Path("store").exists()
    publisher = Publisher("store")
    assert "store holds no run" in run("status store").stderr
    waiting = "follow store served --wait-for 5 --once"
    waited, _ = together(lambda: run(waiting), lambda: publish(publisher, 4, 5))
    assert waited.stdout.startswith("publication 2: step 5")
    newest, age, state = run("status store").stdout.splitlines()
    assert newest == "newest   publication 2, of step 5" and age.startswith("age      0:")
    assert state == "state    the run has not ended"
    publisher.finish()
    assert "the run has ended" in run("status store").stdout
    late = run("follow store served --wait-for 6")
    assert late.exit_code == 1 and "the run ended at step 5" in late.stderr

    publish(Publisher("sealed", key=KEY), 1)
    assert "wrong key" in run("status sealed").stderr
