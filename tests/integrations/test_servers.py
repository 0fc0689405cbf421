"""`follow --vllm` and `--sglang`, against HTTP stand-ins that hold a real model."""

import json
import runpy
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from diloco_recipes.cli import app
from diloco_sparse import Follower, MismatchError, Publisher, integrations
from diloco_sparse.integrations.engines import Vllm
from tests.support.engines import llama, train
from tests.support.patches import identical


class Base:
    """What the plug-in inherits from vLLM's `WeightTransferEngine`."""

    def __init__(self, model):
        self.model = model
        self.model_config = SimpleNamespace(model="start")
        self.vllm_config = SimpleNamespace(kv_transfer_config=None)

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
        self.keys, self.updating = {}, False

    def answer(self, route, body):
        self.log.append(route)
        if route == self.broken:
            raise ValueError("out of memory")
        if route == "/init_weight_transfer_engine":
            self.engine.init_transfer_engine(self.engine.parse_init_info(body["init_info"]))
        elif route == "/update_weights":
            self.engine.update_weights(body["update_info"])
        elif route.endswith("_weight_update"):
            if self.updating == (starts := route.startswith("/start")):
                raise ValueError("an update is open already, or not at all")
            self.updating = starts
            getattr(self.engine, route[1:])()
        elif route == "/update_weights_from_disk":
            self.model = type(self.model).from_pretrained(body["model_path"])
        self.version = body.get("weight_version", self.version)
        self.paused = {"/pause": True, "/resume": False}.get(route, self.paused)
        return {"weight_version": self.version, "is_paused": self.paused}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        route = self.path.partition("?")[0]
        try:
            if (key := self.server.keys.get(route)) and self.headers["Authorization"] != key:
                status, answer = 401, {"error": "Unauthorized"}
            else:
                status, answer = 200, self.server.answer(route, body)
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
    def reload_weights(config, model, weights_iterator, weights_path, is_checkpoint_format):
        model.load_weights(weights_iterator)

    infos = {"WeightTransferInitInfo": object, "WeightTransferUpdateInfo": object}
    module = SimpleNamespace(WeightTransferEngine=Base, reload_weights=reload_weights, **infos)
    module.base = module
    for name in "distributed.weight_transfer", "model_executor.model_loader.reload.inplace":
        monkeypatch.setitem(sys.modules, f"vllm.{name}", module)
    path = Path(integrations.__file__).with_name("vllm_engine.py")
    engine = runpy.run_path(str(path))["FolderEngine"]  # An import would keep the stand-ins.

    monkeypatch.chdir(tmp_path)
    publish(store="first"), Follower("first", "start").update()
    with Server(engine) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        handlers = {s: signal.signal(s, signal.SIG_DFL) for s in (signal.SIGTERM, signal.SIGHUP)}
        yield running
        for ending, handler in handlers.items():
            signal.signal(ending, handler)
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
        assert (server.log[-5], server.log[-1]) == ("/pause", "/resume")
    assert identical(server.model.state_dict(), trainer.bfloat16().state_dict())
    assert follow(server, flag).exit_code == 0 and {*server.log} <= {
        "/weight_info",
        "/is_paused",
        "/model_info",
    }
    server.version = "default"  # It has restarted.
    assert follow(server, flag).exit_code == 0 and digest in server.version


def publish(model=None, store="store", **options):
    with Publisher(store, **options) as publisher:
        publisher.publish(model or llama())
    return publisher.flush()


@pytest.mark.parametrize(
    "broken", ["/init_weight_transfer_engine", "/pause", "/update_weights", "/finish_weight_update"]
)
def test_vllm_is_never_left_paused(server, broken):
    digest, server.broken = publish().digest, broken
    (line,) = follow(server, "--vllm").stderr.splitlines()
    assert broken in line and "HTTP 500" in line and "out of memory" in line
    assert not server.paused and server.version == "default"
    server.broken = None
    assert follow(server, "--vllm").exit_code == 0 and not server.paused
    assert digest in server.version

    server.paused = True  # As a follower leaves it that is killed just before it resumes it.
    Path("store").rename("gone")
    assert follow(server, "--vllm").exit_code == 1 and not server.paused


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_within_a_load_resumes_vllm(server, monkeypatch, ending):
    def call(client, route, *arguments, real=Vllm._call, **options):
        if route == "/update_weights":
            signal.raise_signal(ending)
        return real(client, route, *arguments, **options)

    publish(), monkeypatch.setattr(Vllm, "_call", call)
    assert follow(server, "--vllm").exit_code and "/pause" in server.log and not server.paused


def test_a_servers_key_is_never_shown(server, monkeypatch):
    publish(), monkeypatch.setenv("DILOCO_SPARSE_SERVER_KEY", "hunter22\n")
    server.keys = {"/weight_info": "Bearer hunter22"}
    assert follow(server, "--vllm").exit_code == 0
    with pytest.raises(MismatchError, match="takes no password") as refusal:
        Vllm(f"http://id:hunter22@127.0.0.1:{server.server_port}", Path("served"))
    assert "hunter22" not in str(refusal.value)


def test_a_worker_with_half_a_version_stops(server):
    info = {"folder": "served", "digest": publish(llama(vocab_size=128)).digest}
    Follower("store", "served").update()
    with pytest.raises(SystemExit, match="half loaded"):
        server.engine.update_weights(info)


@pytest.mark.parametrize("change", ["shape", "tie", "quantization"])
def test_vllm_is_not_given_tensors_that_it_would_misread(server, change):
    config = {"shape": {"vocab_size": 128}, "tie": {"tie_word_embeddings": False}}
    dtype = torch.float8_e4m3fn if change == "quantization" else torch.bfloat16
    publish(llama(**config.get(change, {})), dtype=dtype)
    assert "other tensors or shapes; restart it" in follow(server, "--vllm").stderr
    assert "/pause" not in server.log


def test_vllm_must_have_started_on_a_followed_folder(server):
    Path("start/publication.json").unlink()
    server.engine = type(server.engine)(server.model)
    publish()
    assert "started on no followed folder; restart it" in follow(server, "--vllm").stderr
    assert "/pause" not in server.log


def test_sglang_gets_each_of_its_keys_and_a_refusal_ends_following(server, monkeypatch):
    digest = publish().digest
    server.keys = {"/model_info": "Bearer ordinary", "/update_weights_from_disk": "Bearer admin"}
    monkeypatch.setenv("DILOCO_SPARSE_SERVER_KEY", "ordinary")
    polling = ["follow", "store", "served", "--sglang", f"127.0.0.1:{server.server_port}"]
    refusal = CliRunner().invoke(app, polling).stderr
    assert "--admin-api-key" in refusal and "$DILOCO_SPARSE_SERVER_ADMIN_KEY" in refusal
    monkeypatch.setenv("DILOCO_SPARSE_SERVER_ADMIN_KEY", "admin")
    assert follow(server, "--sglang").exit_code == 0 and digest in server.version


def test_a_worker_refuses_a_folder_that_is_absent_or_of_another_version(server):
    with pytest.raises(ValueError, match="this worker cannot read elsewhere"):
        server.answer("/init_weight_transfer_engine", {"init_info": {"folder": "elsewhere"}})
    publish()
    follow(server, "--vllm")
    with pytest.raises(ValueError, match="does not hold the weights 00"):
        server.answer("/update_weights", {"update_info": {"folder": "served", "digest": "00"}})
