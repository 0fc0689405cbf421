"""Credentials as AWS's and Azure's own commands take them."""

import base64
import json
import shlex

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks.flaky_s3 import FlakyS3
from diloco_sparse import StoreError
from diloco_sparse.store import ObjectStore, discover
from tests.support.clouds import ACCOUNT, AZURE, NOWHERE, ONE_TRY, S3, SECRET, Azure, point_at

on_s3 = pytest.mark.parametrize("cloud", ["s3"], indirect=True)
on_azure = pytest.mark.parametrize("cloud", [AZURE], indirect=True)


@pytest.fixture
def unset(cloud, bucket_url, monkeypatch):
    """Takes away the variables that name the account and its key, and sets others."""

    def change(**variables):
        for name in cloud.environment():
            if "KEY" in name or "ACCOUNT" in name or "REGION" in name:
                monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return change


def works(url):
    store = ObjectStore(url, ONE_TRY)
    return store.create("small", b"one") and store.read("small", limit=3) == b"one"


@on_s3
@pytest.mark.parametrize("source", ["file", "process"])
def test_an_aws_profile_gives_the_key_the_region_and_the_endpoint(
    cloud, bucket_url, unset, source, tmp_path, monkeypatch
):
    answer = json.dumps({"Version": 1, "AccessKeyId": "paris", "SecretAccessKey": SECRET})
    key = {
        "file": f"aws_access_key_id = paris\naws_secret_access_key = {SECRET}",
        "process": f"credential_process = echo {shlex.quote(answer)}",
    }[source]
    endpoint = cloud.environment()["AWS_ENDPOINT_URL"]
    (config := tmp_path / "config").write_text(
        f"[profile paris]\nregion = eu-west-3\nendpoint_url = {endpoint}\n{key}\n"
    )
    unset(AWS_CONFIG_FILE=config, AWS_PROFILE="paris")
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")
        found = discover(bucket_url)
    assert (found["region"], found["endpoint"]) == ("eu-west-3", endpoint)
    assert found["credential_provider"]()["access_key_id"] == "paris"
    assert works(bucket_url)


@on_s3
def test_the_environment_goes_before_the_profile(cloud, bucket_url, tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text(
        f"[default]\nregion = eu-west-3\nendpoint_url = {NOWHERE}\n"
        "aws_access_key_id = other\naws_secret_access_key = other\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_REGION")
    for profile in ("default", "absent"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        assert discover(bucket_url) == {}
    assert works(bucket_url)


@on_s3
@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "Set AWS_ACCESS_KEY_ID"), ({"AWS_PROFILE": "absent"}, r"profile \(absent\)")],
)
def test_missing_aws_credentials(bucket_url, unset, variables, message):
    unset(**variables)
    with pytest.raises(StoreError, match=message):
        works(bucket_url)


@on_azure
def test_the_variables_of_the_az_command(bucket_url, unset):
    unset()
    with pytest.raises(StoreError, match="Set AZURE_STORAGE_CONNECTION_STRING"):
        works(bucket_url)
    unset(AZURE_STORAGE_ACCOUNT=ACCOUNT)
    with pytest.raises(StoreError, match="AZURE_USE_AZURE_CLI=true"):
        works(bucket_url)
    unset(AZURE_STORAGE_KEY=SECRET)
    assert works(bucket_url)


@on_azure
def test_a_connection_string(cloud, bucket_url, unset):
    endpoint = cloud.environment()["AZURE_STORAGE_ENDPOINT"]
    fields = f"AccountName={ACCOUNT};AccountKey={SECRET};BlobEndpoint={endpoint};"
    unset(AZURE_STORAGE_CONNECTION_STRING=f"DefaultEndpointsProtocol=http;{fields}")
    assert works(bucket_url)


@pytest.mark.parametrize(
    ("text", "endpoint", "key"),
    [
        (
            "AccountName=lab;AccountKey=a2V5==;EndpointSuffix=core.example",
            "https://lab.blob.core.example",
            {"account_key": "a2V5=="},
        ),
        (
            "BlobEndpoint=https://lab.blob.example;SharedAccessSignature=sv=1&sig=x%3D",
            "https://lab.blob.example",
            {"sas_key": "sv=1&sig=x%3D"},
        ),
    ],
)
def test_the_forms_of_a_connection_string(text, endpoint, key, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert discover("az://bucket/run") == {"account_name": "lab", "endpoint": endpoint, **key}


def log_in_to_aws(name, port, file, monkeypatch):
    point_at(S3(port), monkeypatch)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    file.write_text(f"[default]\naws_access_key_id = {name}\naws_secret_access_key = {SECRET}\n")
    return f"Credential={name}/"


def log_in_to_azure(name, port, _, monkeypatch):
    point_at(Azure(port), monkeypatch)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_TOKEN", name)
    return f"Bearer {name}"


def log_in_to_google(name, port, file, monkeypatch):
    """A service account signs its own token, whose header names the key."""
    point_at(S3(port), monkeypatch)
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", str(file))
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form, serialization.NoEncryption())
    account = {"private_key": key.decode(), "private_key_id": name, "client_email": "dummy"}
    file.write_text(json.dumps(account | {"gcs_base_url": f"http://127.0.0.1:{port}"}))
    header = f'{{"typ":"JWT","alg":"RS256","kid":"{name}"}}'
    return base64.urlsafe_b64encode(header.encode()).decode().rstrip("=")


@pytest.mark.parametrize(
    ("scheme", "log_in"), [("s3", log_in_to_aws), ("az", log_in_to_azure), ("gs", log_in_to_google)]
)
def test_a_renewed_login_is_used_after_a_refusal(scheme, log_in, tmp_path, monkeypatch):
    with FlakyS3() as server:
        where = server.server_port, tmp_path / "login", monkeypatch
        first = log_in("first", *where)
        store = ObjectStore(f"{scheme}://bucket/run", ONE_TRY)
        assert store.create("small", b"one") and first in server.authorization
        second = log_in("second", *where)
        server.faults.refusal = 400, b"<Error><Message>The token has expired.</Message></Error>"
        with pytest.raises(StoreError, match="has expired"):
            store.read("small", limit=3)
        server.faults.refusal = None
        assert store.read("small", limit=3) == b"one" and second in server.authorization
