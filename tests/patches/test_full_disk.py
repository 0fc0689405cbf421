"""A publisher and a follower name a disk that is full, and go on when it has room."""

import resource
import tempfile
import threading
from contextlib import contextmanager

import obstore
import pytest
import torch
import torch.distributed as dist
from obstore.exceptions import GenericError
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from diloco_sparse import Follower, Publisher, StoreError, shards
from diloco_sparse.patches.sync import publications, uploader
from tests.support.patches import (
    identical,
    publish,
    step,
)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(uploader, "_PAUSES", ())
    return folder


@contextmanager
def room_for(size):
    """The system refuses to let any file grow past this size. Unlike a mount, it needs no root."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def full(folder):
    with pytest.raises(StoreError, match=f"{folder}: File too large"), room_for(100):
        yield


def holds(url, weights):
    Follower(url, served := step(0)).update()
    return identical(served, weights)


@pytest.mark.parametrize("earlier", [(), (1, 2)], ids=["snapshot", "patch"])
@pytest.mark.parametrize("then", [(), (4,)], ids=["flush", "publish"])
def test_a_full_spool_loses_no_change(url, temporary, earlier, then):
    publish(publisher := Publisher(url), *earlier)
    with full(temporary):
        publisher.publish(step(3), 3)
    with full(temporary):
        publisher.flush()
    assert not any(path.is_file() for path in temporary.rglob("*"))
    last = max((3, *then))
    assert publish(publisher, *then).step == last and holds(url, step(last))
    publish(publisher, 5)
    assert [item.base is None for item in newest_items(url)] == [False] and holds(url, step(5))


def newest_items(url):
    *_, newest = publications.Store(url, None, None).manifests().values()
    return newest.items


def test_a_patch_goes_without_a_snapshot_that_does_not_fit(url, caplog):
    publish(publisher := Publisher(url, snapshot_every=1), 1)
    (changed := step(1))["w"][0, 0] += 1
    with room_for(50_000):
        publisher.publish(changed, 2), publisher.flush()
    assert "without its snapshot" in caplog.text and holds(url, changed)
    publish(publisher, 3)
    assert [item.base is None for item in newest_items(url)] == [False, True]


def test_versions_that_fill_the_spool_are_uploaded_when_the_store_is_back(
    url, temporary, monkeypatch
):
    def down(*_, **__):
        raise GenericError("the link is down")

    publisher, room, tried = Publisher(url), threading.Event(), threading.Event()
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="the link is down"):
        patch.setattr(obstore, "put", down)
        publish(publisher, 1)
    upload = publications.Store.upload
    monkeypatch.setattr(
        publications.Store, "upload", lambda *a: (tried.set(), room.wait(60), upload(*a))[2]
    )
    with full(temporary):
        publisher.publish(step(2), 2)
    room.set()
    assert tried.wait(60)
    assert publisher.flush().number == 2 and holds(url, step(2))


def test_a_sharded_model_is_gathered_to_the_end_and_must_be_published_again(
    url, temporary, monkeypatch
):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, gathered, whole = init_device_mesh("cpu", (1,)), [], shards.whole
        monkeypatch.setattr(shards, "whole", lambda t: gathered.append(t) or whole(t))

        def sharded(value):
            return {n: distribute_tensor(torch.full((999,), value), mesh, [Shard(0)]) for n in "ab"}

        publisher, second = Publisher(url, dtype=None), sharded(2.0)
        publisher.publish(sharded(1.0)), publisher.flush(), gathered.clear()
        with full(temporary):
            publisher.publish(second)
        assert len(gathered) == 2  # Other ranks would be waiting in each of these collectives.
        with pytest.raises(StoreError, match="must be published again"):
            publisher.flush()
        publisher.publish(second), publisher.flush()
    finally:
        dist.destroy_process_group()
    Follower(url, served := {name: torch.zeros(999) for name in "ab"}).update()
    assert all(tensor.eq(2).all() for tensor in served.values())


def test_a_follower_names_its_full_temporary_folder(url, temporary, monkeypatch):
    monkeypatch.setattr(publications, "_MAX_IN_MEMORY", 0)
    publish(Publisher(url), 1)
    follower = Follower(url, weights := step(0))
    with full(temporary):
        follower.update()
    assert identical(weights, step(0))
    assert follower.update().step == 1 and identical(weights, step(1))


def test_a_followed_folder_that_is_full_keeps_its_version(url, tmp_path):
    publisher, follower = Publisher(url), Follower(url, folder := tmp_path / "served")
    publish(publisher, 1), follower.update(), publish(publisher, 2)
    with full(folder):
        follower.update()
    assert follower.publication.step == 1
    assert identical(load_file(folder / "model.safetensors"), step(1))
    assert follower.update().step == 2
    assert identical(load_file(folder / "model.safetensors"), step(2))
