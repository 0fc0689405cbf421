"""A publisher and its followers, through a folder."""

import copy
import shutil
import threading

import obstore
import pytest
import torch
from obstore.exceptions import GenericError
from torch import nn

from diloco_sparse import Follower, FormatError, MismatchError, Publisher, StoreError
from diloco_sparse.keys import followers_key
from diloco_sparse.patches import publisher as publisher_module
from diloco_sparse.patches.publications import Item, Manifest, Store
from diloco_sparse.patches.tensors import TorchBytes
from diloco_sparse.wire import envelope
from tests.support.golden import KEY
from tests.support.islands import (
    Site,
    cluster,
    flat,
    mlp,
    noise,
    same_bits,
    seeded,
    together,
)
from tests.support.patches import (
    clone,
    downloads,
    flip,
    identical,
    publish,
    step,
)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(publisher_module, "_PAUSES", (0, 0))


def path_of(url, number, kind):
    items = Store(url, None).manifests()[number].items
    return url / next(item.path for item in items if bool(item.base) == (kind == "patch"))


def test_a_follower_takes_the_cheapest_route(url, monkeypatch):
    seen, publisher, weights = downloads(monkeypatch), Publisher(url, snapshot_every=4), step(1)
    follower = Follower(url, weights)
    assert follower.update() is None
    publish(publisher, 1, 2, 3, 4, 5, 6)
    assert follower.update().number == 6 and identical(weights, step(6)) and seen == 5 * ["patch"]
    assert follower.update() == publisher.flush() and len(seen) == 5
    assert Follower(url, late := step(0)).update().step == 6 and identical(late, step(6))
    assert seen[5:] == ["snapshot", "patch"]


def test_masters_are_cast_and_buffers_and_marked_tensors_are_exact(url):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        model[2].weight = model[0].weight
        return model

    trainer, served = seeded(build), seeded(build, 1)
    served[0].bfloat16(), served[2].bfloat16()
    publisher, follower = Publisher(url, keep_dtype=["1.*"]), Follower(url, served)
    for seed in range(3):
        trainer(noise(seed, 1.0, (4, 8)))
        trainer[0].weight.data += 1e-3
        publisher.publish(torch.compile(trainer, backend="eager"))
        assert publisher.flush() == follower.update()
        expected = copy.deepcopy(trainer)
        expected[0].bfloat16(), expected[2].bfloat16()
        assert identical(served.state_dict(), expected.state_dict())
    with pytest.raises(MismatchError, match=r"'0\.bias' is F32 \[8\] in the model, but BF16"):
        Follower(url, build()).update()


@pytest.mark.parametrize("fault", [flip, lambda p: p.unlink(), lambda p: p.write_bytes(b"DLC")])
@pytest.mark.parametrize("victim", ["patch", "manifest"])
def test_a_damaged_object_is_named_and_a_snapshot_mends_it(url, fault, victim):
    publisher, weights = Publisher(url, snapshot_every=4), step(1)
    follower = Follower(url, weights)
    publish(publisher, 1, 2, 3, 4)
    fault(path_of(url, 3, "patch") if victim == "patch" else url / "versions/000000000003")
    with pytest.raises(
        FormatError, match="publication 4 cannot be reached until the next snapshot"
    ):
        follower.update()
    assert follower.publication.number == 2 and identical(weights, step(2))
    publish(publisher, 5, 6)
    assert follower.update().number == 6 and identical(weights, step(6))


def test_swapped_patches_and_a_damaged_snapshot_are_gone_around(url):
    publish(Publisher(url, snapshot_every=3), 1, 2, 3, 4, 5)
    flip(path_of(url, 4, "snapshot"))
    assert Follower(url, weights := step(0)).update().number == 5 and identical(weights, step(5))
    shutil.copy(path_of(url, 2, "patch"), path_of(url, 3, "patch"))
    with pytest.raises(FormatError):
        Follower(url, weights := step(0)).update()
    assert identical(weights, step(2))


@pytest.mark.parametrize("failing", ["data", "versions", "the answer"])
def test_a_failed_upload_shows_nothing_and_loses_nothing(url, failing, monkeypatch):
    publisher, put = Publisher(url), obstore.put
    publish(publisher, 1)

    def broken(store, path, *rest, **options):
        if not path.startswith(failing):
            put(store, path, *rest, **options)
        if path.startswith(failing.replace("the answer", "versions")):
            raise GenericError("the link is down")

    follower = Follower(url, weights := step(0))
    with monkeypatch.context() as patch:
        patch.setattr(obstore, "put", broken)
        if failing != "the answer":
            with pytest.raises(StoreError, match="the link is down"):
                publish(publisher, 2, 3)
            assert follower.update().number == 1
        else:
            publish(publisher, 2, 3)
    assert publish(publisher, 4).number == 4 == follower.update().number
    assert identical(weights, step(4))


def test_a_stalled_store_does_not_stall_training_or_fill_the_disk(url, monkeypatch):
    monkeypatch.setattr(publisher_module, "_MIN_BACKLOG", 0)
    released, upload, publisher = threading.Event(), Store.upload, Publisher(url, snapshot_every=1)
    monkeypatch.setattr(Store, "upload", lambda *a: released.wait(60) and upload(*a))
    for seed in range(20):
        publisher.publish(step(seed), seed)
        assert len(publisher._queue) < 6
    released.set()
    assert publisher.flush().step == 19 and Follower(url, weights := step(0)).update().number < 8
    assert identical(weights, step(19))


def test_a_resumed_trainer_publishes_another_step_7_under_a_higher_number(url):
    publish(Publisher(url), 6, 7, 8)
    follower = Follower(url, weights := step(0))
    assert follower.update().step == 8
    with Publisher(url) as resumed:
        resumed.publish(other := step(7, 3e-5), step=7, run="run")
    assert (follower.update().number, follower.publication.step) == (4, 7)
    assert identical(weights, other)


def test_two_publishers_never_share_a_number_and_a_stale_one_yields(url, monkeypatch):
    first, second, upload = Publisher(url), Publisher(url), Store.upload
    publish(first, 1)

    def overtaken(store, *arguments):
        monkeypatch.setattr(Store, "upload", upload)
        publish(second, 2)
        return upload(store, *arguments)

    monkeypatch.setattr(Store, "upload", overtaken)
    assert publish(first, 3).number == 3  # Its patch no longer fits, so it sends a snapshot.
    assert publish(second, 9).number == 4 and publish(first, 4).number == 3
    assert Follower(url, weights := step(0)).update().step == 9 and identical(weights, step(9))


def test_pruning_during_a_slow_read(url, monkeypatch):
    publisher, download = Publisher(url, snapshot_every=2), Store.download
    publish(publisher, 1, 2)

    def slow(store, item):
        monkeypatch.setattr(Store, "download", download)
        patch = download(store, item)
        publish(publisher, *range(3, 11))
        return patch

    monkeypatch.setattr(Store, "download", slow)
    assert Follower(url, weights := step(0)).update().number == 10 and identical(weights, step(10))


def test_publishing_many_times_touches_nothing_and_storage_stays_bounded(url):
    master = {"w": noise(0, 0.05, (16, 16))}
    rng, publisher = torch.get_rng_state(), Publisher(url, snapshot_every=5)
    for seed in range(60):
        master["w"] += noise(seed, 1e-4, (16, 16))
        before = clone(master)
        publisher.publish(master)
        assert identical(master, before)
    assert publisher.flush().number == 60 and torch.equal(torch.get_rng_state(), rng)
    assert len([path for path in url.rglob("*") if path.is_file()]) <= 10 + 10 + 2
    Follower(url, served := {"w": torch.zeros(16, 16).bfloat16()}).update()
    assert same_bits(served["w"], master["w"].bfloat16())


def test_weights_changed_behind_the_followers_back(url):
    publisher, follower = Publisher(url), Follower(url, weights := step(0))
    publish(publisher, 1, 2)
    follower.update(), follower.verify()
    weights["w"][5, 5] += 1
    with pytest.raises(MismatchError, match="changed since publication 2"):
        follower.verify()
    assert follower.resync().number == 2 and identical(weights, step(2))
    weights["w"][5, 5] += 1
    publish(publisher, 3)
    assert follower.update().number == 3 and identical(weights, step(3))


def test_each_rollout_sees_one_version_and_knows_which(url):
    expected = {seed: step(seed) for seed in range(1, 25)}
    publisher, follower = Publisher(url, snapshot_every=5), Follower(url, weights := step(0))
    publish(publisher, 1), follower.update()
    done = threading.Event()

    def generate():
        seen = set()
        while not done.wait(0.001):
            with follower.hold() as publication:
                assert all(identical(weights, expected[publication.step]) for _ in range(3))
            seen.add(publication.step)
        return seen

    def follow():
        for seed in range(2, 25):
            publish(publisher, seed), follower.update()
        done.set()

    assert len(together(generate, generate, follow)[0]) > 1
    with follower.hold(), pytest.raises(RuntimeError, match="inside"):
        follower.update()


def test_an_engine_is_told_what_changed_and_is_reloaded_after_it_failed(url):
    engine, calls = {}, []

    def load(changes):
        calls.append({name: indices is not None for name, _, indices in changes})
        if len(calls) == 3:
            raise MemoryError
        for name, tensor, indices in changes:
            if indices is None:
                engine[name] = tensor.clone()
            else:
                engine[name].view(-1)[indices] = tensor.view(-1)[indices]

    publisher, follower = Publisher(url), Follower(url, load)
    for seed in (1, 2):
        publish(publisher, seed), follower.update()
        assert identical(engine, step(seed))
    publish(publisher, 3)
    with pytest.raises(MemoryError):
        follower.update()
    assert follower.publication is None and follower.update().number == 3
    assert identical(engine, step(3)) and [call["w"] for call in calls] == [
        False,
        True,
        True,
        False,
    ]


def test_a_manifest_cannot_lead_outside_the_store(url):
    publish(Publisher(url), 1)
    Store(url, None).claim(Manifest(1, 2, 2, bytes(16), (Item("data/../../x", 1, None),)))
    with pytest.raises(FormatError, match="manifest of publication 2: malformed"):
        Follower(url, step(0)).update()


def test_sealed_publications(url, tmp_path):
    publish(Publisher(url, key=KEY), 1, 2)
    secret = step(1)["w"].view(torch.uint8).numpy().tobytes()[:32]
    assert not any(secret in path.read_bytes() for path in url.glob("*/*"))
    for key in (KEY, followers_key(KEY)):
        assert Follower(url, weights := step(0), key=key).update() and identical(weights, step(2))
    publish(Publisher(plain := tmp_path / "plain"), 1)
    for where, key in ((url, None), (url, bytes(32)), (plain, KEY)):
        with pytest.raises(MismatchError, match="wrong key"):
            Follower(where, step(0), key=key).update()
    with pytest.raises(MismatchError, match="wrong key"):
        publish(Publisher(url), 3)
    (key_file := tmp_path / "followers.key").write_text(followers_key(KEY).hex())
    assert Follower(url, step(0), key=key_file).update().step == 2
    with pytest.raises(ValueError, match="this is a followers' key"):
        Publisher(tmp_path / "other", key=key_file)
    forged = envelope.wrap(b"", envelope.MessageId("update", 0, 0, "a", b""), followers_key(KEY))
    with pytest.raises(MismatchError, match="wrong key"):
        envelope.unwrap(forged, KEY)


@pytest.mark.lighthouse
def test_one_island_publishes_each_round_and_another_takes_over(url):
    served, options = mlp().bfloat16(), {"fragments": 3, "fragment_update_alpha": 0.5}
    with cluster(2) as made:
        a, b, c = sites = [Site(m, i, **options) for i, m in enumerate(made.managers("abc"))]
        publishers = [Publisher(url) for _ in sites]
        for site, publisher in zip(sites, publishers, strict=True):
            site.diloco.publish_to(publisher, site.model)
        together(*(lambda site=site: site.train(6) for site in sites))
        steps = [getattr(publisher.flush(), "step", 0) for publisher in publishers]
        assert steps == [2, 0, 0]
        follower = Follower(url, served)
        assert follower.update().step == 2
        assert same_bits(flat(served.parameters()), a.saved("anchor").bfloat16())
        a.manager.shutdown()
        together(*(lambda site=site: site.train(4).finish() for site in (b, c)))
    assert follower.update().number - 1 == follower.publication.step == b.diloco.round
    assert same_bits(flat(served.parameters()), c.weights().bfloat16())


@pytest.mark.parametrize("mistyped", ["s3:/bucket/run", ""])
def test_a_mistyped_url_does_not_become_a_folder(mistyped, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="a URL with two slashes"):
        Publisher(mistyped)
    assert not list(tmp_path.iterdir())


def test_a_slow_first_upload_does_not_take_followers_back(url, monkeypatch):
    slow, upload = Publisher(url), Store.upload

    def overtaken(store, *arguments):
        monkeypatch.setattr(Store, "upload", upload)
        publish(Publisher(url), 6, 7)
        return upload(store, *arguments)

    monkeypatch.setattr(Store, "upload", overtaken)
    assert publish(slow, 5) is None and Follower(url, step(0)).update().step == 7
    assert publish(slow, 6).number == 3  # A trainer that goes on is not silenced.


def test_a_tied_model_follows_a_state_dict_that_casting_untied(url):
    served = {"a": (tied := step(0)["w"]), "b": tied}
    publisher, follower = Publisher(url), Follower(url, served)
    for seed in (1, 2):
        publisher.publish({name: step(seed)["w"] for name in "ab"})
        assert publisher.flush() == follower.update() and same_bits(tied, step(seed)["w"])
    with follower.hold():
        follower.verify()
    publisher.publish({"a": step(3)["w"], "b": step(4)["w"]}), publisher.flush()
    with pytest.raises(MismatchError, match="tied here"):
        Follower(url, served).update()
    assert same_bits(tied, step(2)["w"])


def test_an_interrupted_publish_leaves_no_torn_copy(url, monkeypatch):
    publisher, write = Publisher(url), TorchBytes.write
    publish(publisher, 1)

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TorchBytes, "write", interrupted)
        publisher.publish(step(2))
    publisher._respool()
    assert publisher.flush().number == 1 and publish(publisher, 3).number == 2
    assert Follower(url, weights := step(0)).update() and identical(weights, step(3))
