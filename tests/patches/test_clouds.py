"""A publisher and its followers, through moto's S3 server and through Azurite, on loopback."""

import base64
import hmac
import os
import re
import secrets
import shutil
import socket
import subprocess
from datetime import timedelta
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen

import obstore
import pytest
from moto.server import ThreadedMotoServer
from obstore.store import from_url

from diloco_sparse import Follower, MismatchError, Publisher, StoreError
from diloco_sparse.patches.codec.container import followers_key
from diloco_sparse.patches.sync import uploader
from diloco_sparse.patches.sync.publications import Manifest, Store
from tests.support.golden import KEY
from tests.support.islands import noise
from tests.support.patches import (
    downloads,
    identical,
    publish,
    step,
)

AZURITE = Path(__file__).parents[1] / "azurite/node_modules/azurite/dist/src/blob/main.js"
ACCOUNT, SECRET = "dummy", base64.b64encode(b"dummy").decode()
ONE_TRY = {
    "retry_config": {
        "max_retries": 0,
        "retry_timeout": timedelta(seconds=5),
        "backoff": {"init_backoff": timedelta(0), "max_backoff": timedelta(0), "base": 2},
    }
}


class S3(NamedTuple):
    port: int
    scheme = "s3"

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": ACCOUNT,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }

    def creation(self, bucket):
        return Request(f"http://127.0.0.1:{self.port}/{bucket}", method="PUT")


class Azure(NamedTuple):
    port: int
    scheme = "az"

    def environment(self):
        return {
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{self.port}/{ACCOUNT}",
            "AZURE_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": SECRET,
        }

    def creation(self, bucket):
        """obstore cannot create a container, so this signs the request with Shared Key."""
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *11 * [""], *(f"{name}:{value}" for name, value in headers.items())]
        lines += [f"/{ACCOUNT}/{ACCOUNT}/{bucket}", "restype:container"]
        signature = hmac.digest(base64.b64decode(SECRET), "\n".join(lines).encode(), "sha256")
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        url = f"http://127.0.0.1:{self.port}/{ACCOUNT}/{bucket}?restype=container"
        return Request(url, headers=headers, method="PUT")


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield S3(server.get_host_and_port()[1])
    server.stop()


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    if not (shutil.which("node") and AZURITE.exists()):
        pytest.skip("needs Azurite, which `make test` installs where there is npm")
    options = "--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --disableTelemetry --silent"
    with subprocess.Popen(
        ["node", AZURITE, *options.split(), "--skipApiVersionCheck"],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{SECRET}"},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            ready = next((line for line in server.stdout if "listens" in line), None)
            assert ready, "Azurite ended before it listened"
            yield Azure(int(re.search(r"127\.0\.0\.1:(\d+)", ready)[1]))
        finally:
            server.kill()


def point_at(cloud, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in (cloud.environment() | {"no_proxy": "*", "NO_PROXY": "*"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["s3", pytest.param("azure", marks=pytest.mark.process)])
def cloud(request, monkeypatch):
    point_at(cloud := request.getfixturevalue(request.param), monkeypatch)
    monkeypatch.setattr(uploader, "_PAUSES", (0,))
    return cloud


@pytest.fixture
def url(cloud):
    bucket = f"weights-{secrets.token_hex(4)}"
    urlopen(cloud.creation(bucket), timeout=30).close()
    return f"{cloud.scheme}://{bucket}/run"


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
    before, store = objects(url), Store(url, None, None)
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


def test_the_server_keeps_a_bucket_for_its_first_run(url):
    store = Store(url, None, None)
    assert store.owner() is None and [store.claim_for(run) for run in "aab"] == ["a", "a", "a"]
    before = objects(url)
    with pytest.raises(MismatchError, match="another run"), Publisher(url) as publisher:
        publisher.publish(step(1), run="b")
    assert objects(url) == before
