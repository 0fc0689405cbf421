"""moto's S3 server and Azurite on loopback, as fixtures."""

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

import pytest

from diloco_sparse.patches import publisher

AZURITE = Path(__file__).parents[1] / "azurite/node_modules/azurite/dist/src/blob/main.js"
ACCOUNT, SECRET = "dummy", base64.b64encode(b"dummy").decode()
ONE_TRY = {
    "retry_config": {
        "max_retries": 0,
        "retry_timeout": timedelta(seconds=5),
        "backoff": {"init_backoff": timedelta(0), "max_backoff": timedelta(0), "base": 2},
    }
}
(_deaf := socket.socket()).bind(("127.0.0.1", 0))
NOWHERE = f"http://127.0.0.1:{_deaf.getsockname()[1]}"
"""A port that this process holds, and on which nothing listens."""
ISOLATED = {
    "no_proxy": "*",
    "NO_PROXY": "*",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": NOWHERE,
    "AZURE_MSI_ENDPOINT": NOWHERE,
    "GCE_METADATA_HOST": NOWHERE.removeprefix("http://"),
    "GCE_METADATA_IP": NOWHERE.removeprefix("http://"),
}
"""With these, no client reads the user's own credentials or asks a metadata service."""
AZURE = pytest.param("azure", marks=[pytest.mark.process, pytest.mark.slow])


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
    from moto.server import ThreadedMotoServer  # `make gpu` runs without it.

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield S3(server.get_host_and_port()[1])
    server.stop()


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    if not (shutil.which("node") and AZURITE.exists()):
        pytest.skip("needs Azurite, which `make test-all` installs where there is npm")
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
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in (ISOLATED | cloud.environment()).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["s3", AZURE])
def cloud(request, monkeypatch):
    point_at(cloud := request.getfixturevalue(request.param), monkeypatch)
    monkeypatch.setattr(publisher, "_PAUSES", (0,))
    return cloud


@pytest.fixture
def bucket_url(cloud):
    bucket = f"weights-{secrets.token_hex(4)}"
    urlopen(cloud.creation(bucket), timeout=30).close()
    return f"{cloud.scheme}://{bucket}/run"
