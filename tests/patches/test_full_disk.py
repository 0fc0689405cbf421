"""A publisher and a follower name a disk that is full, and go on when it has room."""

import gc
import os
import resource
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore
import pytest
import torch
import torch.distributed as dist
from obstore.exceptions import GenericError
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from diloco_sparse import Follower, Publisher, StoreError, shards
from diloco_sparse.patches import publications
from diloco_sparse.patches import publisher as publisher_module
from tests.support.islands import Site, alone, flat, mlp, same_bits
from tests.support.patches import (
    identical,
    publish,
    step,
)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(publisher_module, "_PAUSES", (0,))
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
        publisher.publish(step(3), 3, run="run")
    with full(temporary):
        publisher.flush()
    last = max((3, *then))
    assert publish(publisher, *then).step == last and holds(url, step(last))
    publish(publisher, 5)
    assert [item.base is None for item in newest_items(url)] == [False] and holds(url, step(5))


def newest_items(url):
    *_, newest = publications.Store(url, None).manifests().values()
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


def test_an_outage_leaves_only_the_newest_versions_on_disk(url, temporary, monkeypatch):
    def down(*_, **__):
        raise GenericError("the link is down")

    def open_files():
        gc.collect()
        paths = map(os.path.realpath, Path("/proc/self/fd").glob("*"))
        return sum(path.startswith(str(temporary)) for path in paths)

    monkeypatch.setattr(publisher_module, "_MAX_QUEUED", 2)
    publisher = Publisher(url, snapshot_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(obstore, "put", down)
        for seed in range(6):
            with suppress(StoreError):
                publish(publisher, seed)
        assert 0 < open_files() <= 4
    assert publisher.flush().step == 5 and holds(url, step(5))
    assert open_files() == 0 and not list(temporary.iterdir())


def test_a_store_needs_room_for_no_more_snapshots_than_it_keeps(url, monkeypatch):
    size = sum(tensor.nbytes for tensor in step(0).values())
    room, upload = 2.9 * size, publications.Store.upload

    def within_quota(store, number, data, *rest):
        if sum(path.stat().st_size for path in url.glob("data/*")) + len(data) > room:
            raise StoreError("the quota is used up")
        return upload(store, number, data, *rest)

    monkeypatch.setattr(publications.Store, "upload", within_quota)
    publish(publisher := Publisher(url, snapshot_every=2), *range(1, 9))
    room, before = 1.5 * size, {*url.glob("data/*")}
    for _ in range(3):
        with pytest.raises(StoreError, match="quota"):
            publish(publisher, 9)
    assert len({*url.glob("data/*")} - before) == 1  # Each try has sent the patch again.
    room = 2.9 * size
    assert publisher.flush().step == 9 and holds(url, step(9))


def test_a_sharded_model_is_gathered_in_bf16_and_only_its_patch_needs_room(url, monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, gathered, whole = init_device_mesh("cpu", (1,)), [], shards.whole
        monkeypatch.setattr(shards, "whole", lambda t: gathered.append(t.dtype) or whole(t))
        weights = {name: distribute_tensor(torch.ones(9999), mesh, [Shard(0)]) for name in "ab"}
        (publisher := Publisher(url)).converter.exact.add(weights["b"])
        publisher.publish(weights), publisher.flush()
        for tensor in weights.values():
            shards.local(tensor)[0] = 1 + 2**-7 + 2**-12
        with room_for(1000):
            publisher.publish(weights), publisher.flush()
    finally:
        dist.destroy_process_group()
    assert gathered == 2 * [torch.bfloat16, torch.float32]
    Follower(url, served := {"a": torch.zeros(9999).bfloat16(), "b": torch.zeros(9999)}).update()
    assert [served[name][0].item() for name in "ab"] == [1 + 2**-7, 1 + 2**-7 + 2**-12]


@pytest.mark.parametrize("call", ["flush", "the next round"])
def test_a_round_that_does_not_fit_is_reported_by_the_next_call(url, temporary, call, caplog):
    (site := Site(alone(), 0)).diloco.publish_to(publisher := Publisher(url)), publisher.flush()
    with full(temporary):
        site.train(3)
        publisher.flush() if call == "flush" else site.train(3)
    for thread in threading.enumerate():
        if thread.name == "diloco-sparse-publish":
            thread.join()
    assert "File too large" in caplog.text
    with suppress(StoreError):  # The second round may have been taken before there was room.
        publisher.flush()
    assert publisher.flush().step == site.diloco.round
    Follower(url, served := mlp(9).bfloat16()).update()
    assert same_bits(flat(served.parameters()), site.weights().bfloat16())


def test_a_follower_names_its_full_temporary_folder(url, temporary, monkeypatch):
    monkeypatch.setattr(publications, "_MAX_IN_MEMORY", 0)
    publish(Publisher(url), 1)
    follower = Follower(url, weights := step(0))
    with full(temporary):
        follower.update()
    assert identical(weights, step(0))
    assert follower.update().step == 1 and identical(weights, step(1))


@pytest.mark.parametrize("fault", [lambda path: path.write_bytes(b""), Path.unlink])
def test_a_large_object_that_is_empty_or_missing_is_gone_around(url, monkeypatch, fault):
    monkeypatch.setattr(publications, "_MAX_IN_MEMORY", 0)
    publish(Publisher(url, snapshot_every=1), 1, 2)
    fault(url / newest_items(url)[-1].path)
    assert holds(url, step(2))


def test_a_followed_folder_that_is_full_keeps_its_version(url, tmp_path):
    publisher, follower = Publisher(url), Follower(url, folder := tmp_path / "served")
    publish(publisher, 1), follower.update(), publish(publisher, 2)
    with full(folder):
        follower.update()
    assert follower.publication.step == 1
    assert identical(load_file(folder / "model.safetensors"), step(1))
    assert follower.update().step == 2
    assert identical(load_file(folder / "model.safetensors"), step(2))
