"""Transfers that outlast one request, and the errors of a store."""

import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from diloco_sparse import FormatError, StoreError
from diloco_sparse.store import objects
from diloco_sparse.store.objects import ObjectStore
from tests.support.clouds import ONE_TRY, S3, point_at

LARGE = random.Random(0).randbytes(2**20) * 18 + b"end"


class Impatient(BaseHTTPRequestHandler):
    """Serves `LARGE` as a slow link would: no answer gets past its first 5 MiB."""

    def do_HEAD(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first, last = map(int, asked.groups()) if asked else (0, len(LARGE) - 1)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(LARGE)}")
        self.send_header("Content-Length", last + 1 - first)
        self.send_header("Last-Modified", self.date_time_string(0))
        self.send_header("ETag", '"1"')
        self.end_headers()
        return LARGE[first : last + 1]

    def do_GET(self):
        self.wfile.write(self.do_HEAD()[: 5 * 2**20])

    def log_message(self, *_):
        pass


class InAnotherRegion(Impatient):
    def do_GET(self):
        self.send_response(301)
        self.send_header("Content-Length", 0)
        self.end_headers()


@pytest.fixture
def serve(monkeypatch):
    servers = []

    def start(handler):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(S3(server.server_port), monkeypatch)
        return ObjectStore("s3://bucket/run", ONE_TRY)

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_an_object_arrives_that_no_single_request_could_bring(serve):
    store = serve(Impatient)
    with pytest.raises(StoreError):
        store.read("large", limit=len(LARGE))
    assert b"".join(store.download("large", len(LARGE))) == LARGE


@pytest.fixture(params=["folder", "file"])
def folder_url(request, tmp_path):
    return tmp_path / "store" if request.param == "folder" else (tmp_path / "store").as_uri()


def round_trip(store, tmp_path):
    (file := tmp_path / "file").write_bytes(LARGE)
    store.upload("data/large", file)
    assert b"".join(store.download("data/large", len(LARGE))) == LARGE
    for wrong in (len(LARGE) - 1, 10):
        with pytest.raises(FormatError, match=f"should have {wrong}"):
            next(store.download("data/large", wrong))
    assert [store.create("data/small", data) for data in (b"one", b"two")] == [True, False]
    assert store.read("data/small", limit=3) == b"one"
    with pytest.raises(FormatError, match="past the limit"):
        store.read("data/small", limit=2)
    store.delete("data/large")
    assert [meta["path"] for meta in store.listing("data")] == ["data/small"]
    with pytest.raises(FileNotFoundError):
        next(store.download("data/large", len(LARGE)))


def test_objects_in_a_bucket(bucket_url, tmp_path):
    round_trip(ObjectStore(bucket_url), tmp_path)


def test_objects_in_a_folder_are_flushed_with_the_folders_above_them(
    folder_url, tmp_path, monkeypatch
):
    flushed = []
    monkeypatch.setattr(objects, "fsync", flushed.append)
    round_trip(ObjectStore(folder_url), tmp_path)
    names = ["data/large", "data", ".", "data/small", "data", "."]
    assert flushed == [tmp_path / "store" / name for name in names]


def test_a_bucket_in_another_region(serve):
    with pytest.raises(StoreError, match="Set AWS_REGION to the bucket's region"):
        serve(InAnotherRegion).read("small", limit=10)


def test_an_endpoint_over_http(cloud, bucket_url, monkeypatch):
    monkeypatch.delenv(variable := {"s3": "AWS", "az": "AZURE"}[cloud.scheme] + "_ALLOW_HTTP")
    with pytest.raises(StoreError, match=f"set {variable}=true"):
        ObjectStore(bucket_url, ONE_TRY).listing("data")


def test_a_store_without_create_only_puts(s3, monkeypatch):
    point_at(s3, monkeypatch)
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    with pytest.raises(StoreError, match="needs create-only puts"):
        ObjectStore("s3://bucket/run").create("small", b"")
