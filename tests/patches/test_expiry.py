"""A store whose objects expire, as under a bucket's lifecycle rule."""

import pytest

from diloco_sparse import Follower, Publisher, StoreError
from tests.support.patches import identical, publish, step


def expire(url, pattern):
    paths = [path for path in url.glob(pattern) if path.is_file()]
    assert [path.unlink() for path in paths]


@pytest.mark.parametrize("restarts", [False, True])
def test_followers_go_on_after_all_has_expired(url, tmp_path, restarts):
    publisher, live = Publisher(url), Follower(url, weights := step(0))
    publish(publisher, 1, 2, 3), live.update(), Follower(url, tmp_path / "served").update()
    expire(url, "*/*")
    with pytest.raises(StoreError, match="has lost publication 3, of step 3"):
        live.update()
    last = publish(Publisher(url) if restarts else publisher, 4)
    assert (last.number, last.step) == (1 if restarts else 4, 4)
    assert last == live.update() == Follower(url, tmp_path / "served").update()
    assert identical(weights, step(4))


def test_a_follower_never_goes_back_unasked(url):
    follower = Follower(url, weights := step(0))
    publish(Publisher(url), 1, 2, 3), follower.update()
    expire(url, "versions/*3")
    with pytest.raises(StoreError, match="no later step"):
        follower.update()
    assert identical(weights, step(3))
    assert follower.update(to=1).step == 1 and identical(weights, step(1))


@pytest.mark.parametrize("lost", ["data/*1-*", "data/*2-*", "versions/*1", "the files"])
def test_the_next_publication_can_be_followed_from_nothing(url, tmp_path, lost):
    (files := tmp_path / "files").mkdir(), (files / "config.json").write_text("{}")
    publish(publisher := Publisher(url, files=files), 1, 2)
    smallest = min(url.glob("data/*"), key=lambda path: path.stat().st_size)
    expire(url, lost.replace("the files", f"data/{smallest.name}"))
    assert publisher.newest("run") is None
    assert publish(publisher, 3) == Follower(url, tmp_path / "served").update()
    assert (tmp_path / "served/config.json").read_text() == "{}"
