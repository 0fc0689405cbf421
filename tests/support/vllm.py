"""Real vLLM on loopback, from the environment that `make test-all` installs it in."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.islands import free_port
from tests.training.outputs import wait_for

BIN = Path(__file__).parents[2] / ".venv-vllm" / "bin"
needs_vllm = pytest.mark.skipif(not (BIN / "vllm").exists(), reason="run `make .venv-vllm/.ready`")
PROMPT = list(range(3, 153))
"""It fills a block of the prefix cache, so a cache that outlived its weights would show."""
_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


@contextmanager
def running(command, log, **variables):
    """A process and all that it starts, which end with the block."""
    own = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    homes = dict.fromkeys(["VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"], str(Path(log).parent.absolute()))
    environment = own | _SETTINGS | homes | variables
    with Path(log).open("w") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(command, env=environment, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Client:
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = Request(f"http://{self.address}{route}", data, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    def version(self):
        """None while the server does not answer."""
        with suppress(OSError):
            return self.call("/weight_info")["weight_version"]
        return None

    def log_probabilities(self):
        """Of the five likeliest tokens, at each of eight steps of greedy decoding."""
        request = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        request |= {"logprobs": 5, "return_tokens_as_token_ids": True}
        steps = self.call("/v1/completions", request)["choices"][0]["logprobs"]["top_logprobs"]
        return [{key.removeprefix("token_id:"): p for key, p in top.items()} for top in steps]


@contextmanager
def serving(folder):
    """`vllm serve` as the guide starts it."""
    client, log = Client(port := free_port()), Path(f"{folder}.log")
    command = [BIN / "vllm", "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--weight-transfer-config", '{"backend": "diloco_sparse"}']
    command += ["--enforce-eager", "--max-model-len", "256"]
    with running(command, log, VLLM_SERVER_DEV_MODE="1") as process:
        wait_for(lambda: client.version() or process.poll() is not None, 600)
        assert process.poll() is None, log.read_text()
        yield client
