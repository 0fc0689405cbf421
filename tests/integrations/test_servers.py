"""`follow --vllm` and `--sglang`, against HTTP stand-ins that hold a real model.

With vLLM installed, the stand-in loads through the plug-in, as vLLM's own factory builds it.
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from diloco_sparse import Publisher
from diloco_sparse.cli import app
from diloco_sparse.integrations import vllm
from tests.support.engines import llama, train
from tests.support.patches import identical


class Base:
    """What the plug-in inherits from vLLM's `WeightTransferEngine`."""

    def __init__(self, config, vllm_config, device, model):
        self.model, self.device, self.model_config = model, device, None

    def parse_init_info(self, info):
        return self.init_info_cls(**info)

    def update_weights(self, info):
        self.receive_weights(self.update_info_cls(**info))


class Server(HTTPServer):
    def __init__(self, make_engine):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.log, self.version = llama(seed=1).bfloat16(), [], "default"
        self.model.load_weights = lambda pairs: self.model.load_state_dict(dict(pairs), False)
        self.engine, self.broken, self.paused = make_engine(self.model), None, False

    def answer(self, route, body):
        self.log.append(route)
        if route == self.broken:
            raise ValueError("out of memory")
        if route == "/init_weight_transfer_engine":
            self.engine.init_transfer_engine(self.engine.parse_init_info(body["init_info"]))
        elif route == "/update_weights":
            self.engine.update_weights(body["update_info"])
        elif route.endswith("_weight_update"):
            getattr(self.engine, route[1:])()
        elif route == "/update_weights_from_disk":
            self.model = type(self.model).from_pretrained(body["model_path"])
        self.version = body.get("weight_version", self.version)
        self.paused = {"/pause": True, "/resume": False}.get(route, self.paused)
        return {"weight_version": self.version, "is_paused": self.paused}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(self.path.partition("?")[0], body)
        except (TypeError, ValueError) as error:
            status, answer = 500, {"error": str(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    def make_engine(model):
        config = SimpleNamespace(backend="diloco_sparse")
        parts = (
            config,
            SimpleNamespace(parallel_config=None, model_config=None),
            torch.device("cpu"),
        )
        if find_spec("vllm"):
            from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

            vllm.register()
            monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
            engine = WeightTransferEngineFactory.create_engine(*parts, model)
        else:
            infos = {"WeightTransferInitInfo": object, "WeightTransferUpdateInfo": object}
            base = SimpleNamespace(WeightTransferEngine=Base, **infos)
            monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.base", base)
            from diloco_sparse.integrations.vllm_engine import FolderEngine

            engine = FolderEngine(*parts, model)
        reload = SimpleNamespace(start_reload=lambda _: None, finish_reload=lambda *_: None)
        monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.reload", reload)
        return engine

    monkeypatch.chdir(tmp_path)
    with Server(make_engine) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


def follow(server, flag):
    server.log.clear()
    address = f"127.0.0.1:{server.server_port}"
    return CliRunner().invoke(app, ["follow", "store", "served", "--once", flag, address])


@pytest.mark.parametrize("flag", ["--vllm", "--sglang"])
def test_a_server_follows_and_is_left_alone_while_it_is_current(server, flag):
    trainer, publisher = llama(), Publisher("store")
    for step, _ in enumerate(train(trainer, 2)):
        publisher.publish(trainer, step)
        digest = publisher.flush().digest
        assert follow(server, flag).exit_code == 0
        assert server.version == f"step-{step}-{digest}"
    if flag == "--vllm":
        assert (server.log[3], server.log[-1]) == ("/pause", "/resume")
    assert identical(server.model.state_dict(), trainer.bfloat16().state_dict())
    assert follow(server, flag).exit_code == 0 and {*server.log} <= {
        "/weight_info",
        "/is_paused",
        "/model_info",
    }
    server.version = "default"  # It has restarted.
    assert follow(server, flag).exit_code == 0 and digest in server.version


@pytest.mark.parametrize(
    ("broken", "paused"),
    [("/init_weight_transfer_engine", False), ("/update_weights", True), ("/resume", True)],
)
def test_vllm_never_serves_half_a_version(server, broken, paused):
    with Publisher("store") as publisher:
        publisher.publish(llama())
    server.broken = broken
    (line,) = follow(server, "--vllm").stderr.splitlines()
    assert f"{broken}: HTTP 500" in line and "out of memory" in line
    assert server.paused == paused
    server.broken = None
    assert follow(server, "--vllm").exit_code == 0 and not server.paused


def test_a_worker_refuses_a_folder_that_is_absent_or_of_another_version(server):
    with pytest.raises(ValueError, match="this worker cannot read elsewhere"):
        server.answer("/init_weight_transfer_engine", {"init_info": {"folder": "elsewhere"}})
    with Publisher("store") as publisher:
        publisher.publish(llama())
    follow(server, "--vllm")
    with pytest.raises(ValueError, match="does not hold the weights 00"):
        server.answer("/update_weights", {"update_info": {"folder": "served", "digest": "00"}})
