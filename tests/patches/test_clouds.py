"""A publisher and its followers, through moto's S3 server and through Azurite, on loopback."""

import re
import socket

import obstore
import pytest
from obstore.store import from_url

from diloco_sparse import Follower, MismatchError, Publisher, StoreError
from diloco_sparse.keys import followers_key
from diloco_sparse.patches.publications import Manifest, Store
from tests.support.clouds import ONE_TRY, SECRET, point_at
from tests.support.golden import KEY
from tests.support.islands import noise
from tests.support.patches import (
    downloads,
    identical,
    publish,
    step,
)


@pytest.fixture(autouse=True)
def without_a_key(monkeypatch):
    monkeypatch.setenv("DILOCO_SPARSE_KEY", "none")


@pytest.fixture
def url(bucket_url):
    return bucket_url


def objects(url):
    """Each object's bytes, by its path."""
    store = from_url(url)
    paths = [meta["path"] for meta in obstore.list(store).collect()]
    return {path: bytes(obstore.get(store, path).bytes()) for path in paths}


def test_a_chain_is_followed_and_pruned(url, monkeypatch):
    seen, publisher = downloads(monkeypatch), Publisher(url, snapshot_every=3)
    follower = Follower(url, weights := step(0))
    assert follower.update() is None
    for seed in range(1, 12):
        assert publish(publisher, seed) == follower.update() and identical(weights, step(seed))
    assert seen == ["snapshot"] + 10 * ["patch"]
    kept = sorted(int(re.search(r"\d{12}", path)[0]) for path in objects(url))
    assert kept == [7, 7, 7, 8, 8, 9, 9, 10, 10, 10, 11, 11]
    assert Follower(url, late := step(0)).update().number == 11 and identical(late, step(11))
    assert seen[11:] == ["snapshot", "patch"]


def test_a_snapshot_that_is_uploaded_in_parts(cloud, url):
    weights = {"w": noise(0, 1.0, (2500, 2048))}
    with Publisher(url, dtype=None) as publisher:
        publisher.publish(weights)
    (snapshot,) = obstore.list(from_url(url), "data").collect()
    assert snapshot["size"] > 2 * 2**23
    assert cloud.scheme != "s3" or snapshot["e_tag"].strip('"').endswith("-3")
    Follower(url, served := {"w": weights["w"] * 0}).update()
    assert identical(served, weights)


def test_the_server_refuses_a_number_that_is_taken(url):
    publish(Publisher(url), 1)
    before, store = objects(url), Store(url, None)
    assert not store.claim(Manifest(1, 1, 99, bytes(16), ()))
    assert objects(url) == before
    assert store.claim(store.manifests()[1])  # A repeat of the same claim has still won.


def test_a_publisher_that_is_overtaken_takes_the_next_number(url, monkeypatch):
    first, second, upload = Publisher(url), Publisher(url), Store.upload

    def overtaken(store, *arguments):
        monkeypatch.setattr(Store, "upload", upload)
        publish(second, 1)
        return upload(store, *arguments)

    monkeypatch.setattr(Store, "upload", overtaken)
    assert (publish(first, 2).number, second.flush().number, len(objects(url))) == (2, 1, 4)
    follower = Follower(url, weights := step(0))
    for number in (1, 2):
        assert follower.update(to=number).step == number and identical(weights, step(number))


def assert_one_clear_error(url, cause):
    for use in (
        lambda: publish(Publisher(url, store_options=ONE_TRY), 1),
        Follower(url, step(0), store_options=ONE_TRY).update,
    ):
        with pytest.raises(StoreError, match=cause) as caught:
            use()
        (line,) = str(caught.value).splitlines()
        assert line.startswith(url) and SECRET not in line and "<" not in line


def test_a_missing_bucket(cloud):
    assert_one_clear_error(f"{cloud.scheme}://absent/run", "does not exist")


def test_a_refused_connection(cloud, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(cloud._replace(port=deaf.getsockname()[1]), monkeypatch)
        assert_one_clear_error(f"{cloud.scheme}://weights/run", "(?i)refused")


def test_a_sealed_bucket_shows_no_weights_and_opens_only_to_the_key(url):
    publish(Publisher(url, key=KEY), 1, 2)
    publish(Publisher(plain := f"{url}-plain"), 1)
    (clear,) = (data for path, data in objects(plain).items() if path.startswith("data"))
    assert not any(clear[5000:5032] in data for data in objects(url).values())
    assert Follower(url, weights := step(0), key=followers_key(KEY)).update().number == 2
    assert identical(weights, step(2))
    for where, key in ((url, None), (url, bytes(32)), (plain, KEY)):
        with pytest.raises(MismatchError, match="wrong key"):
            Follower(where, step(0), key=key).update()


def test_a_bucket_is_read_without_a_key_but_written_only_by_choice(url, monkeypatch):
    monkeypatch.delenv("DILOCO_SPARSE_KEY")
    with pytest.raises(ValueError, match="there is no key"):
        Publisher(url)
    assert publish(Publisher(url, key="none"), 1) == Follower(url, step(0)).update()


def test_the_server_keeps_a_bucket_for_its_first_run(url):
    publish(Publisher(url), 2, run="a")
    before = objects(url)
    with pytest.raises(MismatchError, match="another run"), Publisher(url) as publisher:
        publisher.publish(step(1), run="b")
    assert objects(url) == before
