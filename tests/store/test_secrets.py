"""No error of a store shows a secret, wherever that was given."""

import itertools
import traceback

import pytest

from benchmarks.flaky_s3 import FlakyS3
from diloco_sparse import Bucket, StoreError
from diloco_sparse.keys import followers_key
from diloco_sparse.store import ObjectStore, SetupError
from tests.support.clouds import NOWHERE, ONE_TRY, S3, point_at
from tests.support.islands import Site

HIDDEN = "hunter22"
HOST = NOWHERE.removeprefix("http://")
PLAIN = {"client_options": {"allow_http": True}}
AZURE = PLAIN | {"account_name": "dummy", "endpoint": NOWHERE}


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with FlakyS3() as running:
        point_at(S3(running.server_port), monkeypatch)
        yield running


def shown(url, options=None, kind=StoreError):
    with pytest.raises(kind) as caught:
        ObjectStore(url, ONE_TRY | (options or {})).read("object", 10)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("odd", ["", "/", "?", "#", "@", " ", "\n", "%", "://"])
@pytest.mark.parametrize("before", ["s3://id:", "s3://id:12", "az://id:", " gs://id:", "s3:/id:"])
def test_a_password_in_a_url_is_refused_unseen(server, before, odd):
    assert HIDDEN not in shown(f"{before}{odd}{HIDDEN}{odd}{HIDDEN}@bucket/run")
    assert not server.requests


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (f"ftp://{HIDDEN}@bucket/run?sig=a {HIDDEN}", {}),
        (f"{NOWHERE}/run?se=2000-01-01T00:00Z&sig=a/{HIDDEN}", PLAIN),
        (f"AccountKey={HIDDEN};BlobEndpoint={NOWHERE}", {}),
        ("s3://bucket/run", {"endpoint": f"http://id:{HIDDEN}@{HOST}"}),
        ("az://bucket/run", AZURE | {"sas_key": f"sv=1&sig={HIDDEN}"}),
        ("az://bucket/run", AZURE | {"endpoint": f"http://id:a/ {HIDDEN} @{HOST}"}),
        ("gs://bucket/run", {"config": {"service_account": f'{{"private_key": "{HIDDEN}"}}'}}),
    ],
    ids=itertools.count(),  # The URLs hold a port, which differs between pytest's workers.
)
def test_a_failure_shows_no_secret(url, options):
    assert HIDDEN not in shown(url, options)


def test_a_key_in_place_of_its_file_is_named_by_its_variable(monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", f'{{"private_key": "{HIDDEN}"}}')
    text = shown("gs://bucket/run")
    assert HIDDEN not in text and "from [GOOGLE_SERVICE_ACCOUNT]" in text


def test_a_missing_object_shows_no_signature(server):
    url = f"http://127.0.0.1:{server.server_port}/bucket/run?sig={HIDDEN}"
    assert HIDDEN not in shown(url, PLAIN, FileNotFoundError)


def test_what_a_server_echoes_is_not_shown(server):
    answer = f"<Error><Message>It has expired.</Message><Token-0>{HIDDEN}</Token-0></Error>"
    server.faults.refusal = 400, answer.encode()
    text = shown("s3://bucket/run")
    assert HIDDEN not in text and "It has expired" in text


def test_a_bucket_shows_neither_its_url_nor_its_options():
    url = f"az://bucket/run?sig={HIDDEN}"
    assert HIDDEN not in repr(Bucket(url, min_islands=1, store_options={"sas_key": HIDDEN}))
    with pytest.raises(ValueError) as caught:
        Bucket(url.encode(), min_islands=1)
    assert HIDDEN not in str(caught.value)


@pytest.mark.parametrize("path", ["ada@lab/run", "ada%40lab/run"])
def test_a_path_may_hold_an_at_sign(server, path):
    store = ObjectStore(f"s3://bucket/{path}")
    assert store.create("object", b"") and store.name == f"s3://bucket/{path}"
    assert list(server.objects) == ["ada@lab/run/object"]


@pytest.mark.parametrize(
    ("variable", "value", "cure"),
    [
        ("AWS_ENDPOINT_URL", HOST, "The endpoint must be a URL"),
        ("AWS_ENDPOINT_URL", f"{NOWHERE} ", "The endpoint must be a URL"),
        ("AWS_SESSION_TOKEN", f"{HIDDEN}\n", "Remove the line break"),
    ],
    ids=itertools.count(),
)
def test_a_setting_that_makes_obstore_panic_gets_its_cure(monkeypatch, variable, value, cure):
    monkeypatch.setenv(variable, value)
    text = shown("s3://bucket/run", kind=SetupError)
    assert cure in text and HIDDEN not in text


def test_islands_do_not_seal_their_rounds_with_the_followers_key(tmp_path):
    with pytest.raises(ValueError, match="this is a followers' key"):
        Site(Bucket(tmp_path, min_islands=1), 0, name="a", key=followers_key(bytes(32)))
