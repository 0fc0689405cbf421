"""Transfers that outlast one request, and the errors of a store."""

import multiprocessing
import os
import random
from datetime import timedelta

import pytest
from tenacity import Retrying, stop_after_attempt

from benchmarks.flaky_s3 import Faults, FlakyS3
from diloco_sparse import FormatError, StoreError
from diloco_sparse import store as objects
from diloco_sparse.store import ObjectStore
from diloco_sparse.transport import bucket_log as formats
from diloco_sparse.transport.bucket_log import Log
from tests.support.clouds import ONE_TRY, S3, point_at

LARGE = random.Random(0).randbytes(2**20) * 18 + b"end"


@pytest.fixture
def server(monkeypatch):
    with FlakyS3() as running:
        point_at(S3(running.server_port), monkeypatch)
        yield running


def holding(server, data, options=ONE_TRY):
    server.objects["run/object"], server.visible_from["run/object"] = data, 0
    return ObjectStore("s3://bucket/run", options)


def test_an_object_arrives_that_no_single_request_could_bring(server):
    store, server.faults.cut_after = holding(server, LARGE, None), 2**21
    assert b"".join(store.download("object", len(LARGE))) == LARGE


@pytest.mark.parametrize("size", [3 * 2**20 + 1, len(LARGE)])
def test_a_request_that_is_repeated_keeps_what_has_arrived(server, size):
    store, server.faults.cut_after = holding(server, LARGE[:size]), 2**20
    with pytest.raises(StoreError):
        store.read("object", size)
    server.served, outwait = 0, Retrying(stop=stop_after_attempt(20))
    assert store.fetch("object", size + 100, outwait) == LARGE[:size]
    assert server.served < 1.1 * size and server.requests["HEAD"] <= 1


def test_only_silence_ends_a_request_and_an_upload_may_be_silent_for_longer(server, monkeypatch):
    monkeypatch.setattr(objects, "_SILENCE", timedelta(seconds=1))
    store, server.faults.trickle = holding(server, LARGE[: 2**15]), 0.05
    assert store.fetch("object", 2**15) == LARGE[: 2**15]
    server.faults = Faults(latency=2)
    store.upload("new", memoryview(LARGE[: 2**22]))
    assert server.objects["run/new"] == LARGE[: 2**22]
    with pytest.raises(StoreError):
        store.read("object", 2**15)


@pytest.mark.parametrize(
    "faults",
    [
        Faults(down=True),
        Faults(cut_after=10),
        *(Faults(refusal=(status, b"")) for status in (400, 403, 503)),
        Faults(refusal=(404, b"<Error><Code>NoSuchBucket</Code></Error>")),
    ],
)
def test_an_outage_is_neither_a_missing_nor_a_damaged_object(server, faults):
    store, server.faults = holding(server, LARGE[:100]), faults
    for read in (store.read, store.fetch, lambda *given: list(store.download(*given))):
        with pytest.raises(StoreError):
            read("object", 100)


@pytest.mark.parametrize("how", ["moved", "unmounted"])
def test_a_folder_that_is_gone_is_not_an_empty_store(tmp_path, monkeypatch, how):
    mounts = {root := tmp_path.resolve() / "store", root.parents[-1]}
    monkeypatch.setattr(os.path, "ismount", mounts.__contains__)
    (store := ObjectStore(root)).create("log/1", b"one")
    root.rename(away := tmp_path / "away")
    if how == "unmounted":
        root.mkdir(), mounts.remove(root)
    for use in (
        lambda: store.read("log/1", 3),
        lambda: store.listing("log"),
        lambda: store.create("log/1", b"two"),
    ):
        with pytest.raises(StoreError, match="is gone: mount it again"):
            use()
    away.rename(root), mounts.add(root)
    assert store.read("log/1", 3) == b"one"


def test_a_folder_is_opened_before_a_miss_is_believed(tmp_path, monkeypatch):
    """An NFS client shows another's new name only once it has opened the folder that holds it."""
    root, scandir = tmp_path.resolve(), os.scandir
    unseen = {root: (root / "log").mkdir, root / "log": (root / "log/1").touch}
    monkeypatch.setattr(os, "scandir", lambda path: unseen.pop(path)() or scandir(path))
    assert ObjectStore(root).read("log/1", 0) == b""


def test_pruning_removes_what_killed_writers_left_and_spares_a_live_one(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("1", "1#1", "2#1", "2#2", "3", "4#1"):
        (tmp_path / "data" / name).touch()
    ObjectStore(tmp_path).prune("data", {"data/1", "data/2"}.__contains__)
    assert {path.name for path in tmp_path.glob("data/*")} == {"3", "4#1"}


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_process_is_told_to_use_spawn(tmp_path):
    (inherited := ObjectStore(tmp_path)).listing("data")

    def work():
        for store in (inherited, ObjectStore(tmp_path)):
            with pytest.raises(RuntimeError, match="spawn"):
                store.listing("data")

    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join(60), child.kill()
    assert child.exitcode == 0 and inherited.listing("data") == []


@pytest.fixture(params=["folder", "file"])
def folder_url(request, tmp_path):
    return tmp_path / "store" if request.param == "folder" else (tmp_path / "store").as_uri()


def round_trip(store):
    store.upload("data/large", memoryview(LARGE))
    assert b"".join(store.download("data/large", len(LARGE))) == LARGE
    for wrong in (len(LARGE) - 1, 10):
        with pytest.raises(FormatError, match=f"past the limit, {wrong} bytes"):
            next(store.download("data/large", wrong))
    assert [store.create("data/small", data) for data in (b"one", b"two")] == [True, False]
    assert store.read("data/small", limit=3) == b"one"
    with pytest.raises(FormatError, match="past the limit"):
        store.read("data/small", limit=2)
    store.delete("data/large")
    assert [meta["path"] for meta in store.listing("data")] == ["data/small"]
    with pytest.raises(FileNotFoundError):
        next(store.download("data/large", len(LARGE)))


def test_objects_in_a_bucket(bucket_url):
    round_trip(ObjectStore(bucket_url))


def test_objects_in_a_folder_are_flushed_with_the_folders_above_them(
    folder_url, tmp_path, monkeypatch
):
    flushed = []
    monkeypatch.setattr(objects, "fsync", flushed.append)
    round_trip(ObjectStore(folder_url))
    names = ["data/large", "data", ".", *2 * ["data/small", "data", "."]]
    assert flushed == [tmp_path / "store" / name for name in names]


def test_a_bucket_in_another_region(server):
    server.faults.refusal = 301, b""
    with pytest.raises(StoreError, match="Set AWS_REGION to the bucket's region"):
        holding(server, b"").read("object", limit=10)


def test_an_endpoint_over_http(cloud, bucket_url, monkeypatch):
    monkeypatch.delenv(variable := {"s3": "AWS", "az": "AZURE"}[cloud.scheme] + "_ALLOW_HTTP")
    with pytest.raises(StoreError, match=f"set {variable}=true"):
        ObjectStore(bucket_url, ONE_TRY).listing("data")


def test_a_store_without_create_only_puts(s3, monkeypatch):
    point_at(s3, monkeypatch)
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    with pytest.raises(StoreError, match="needs create-only puts"):
        ObjectStore("s3://bucket/run").create("small", b"")


def test_settings_that_were_written_before_the_manifest_are_read_after_it(tmp_path):
    run = Log(tmp_path, None)
    for path in ("settings/00", "log/0"):
        run.create(path, {"compressor": "visible"})
    run.create(formats.MANIFEST, formats.Manifest(formats.VERSION, b"run")), run.manifest()
    assert run.read("settings/00", dict[str, str]) == {"compressor": "visible"}
    with pytest.raises(FormatError, match="belongs to another run"):
        run.read("log/0", dict[str, str])
