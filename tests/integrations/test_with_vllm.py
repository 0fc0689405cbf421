"""The plug-in under vLLM's own routes, engine factory, models and reload. Without vLLM it skips.

No engine runs, so nothing is generated. The weights are compared with a fresh start's.
"""

import copy
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch
from typer.testing import CliRunner

from diloco_recipes.cli import app
from diloco_sparse import Publisher
from diloco_sparse.integrations.vllm import register
from tests.support.architectures import build
from tests.support.islands import free_port, noise
from tests.support.patches import identical
from tests.training.outputs import wait_for

pytest.importorskip("vllm")


def start(folder):
    """A model as a worker loads it, and its config."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32}
    config = EngineArgs(str(Path(folder).absolute()), **options).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            address = f"tcp://127.0.0.1:{free_port()}"
            distributed.init_distributed_environment(1, 0, address, 0, "gloo")
        distributed.destroy_model_parallel()  # Only a mixture of experts gets all the groups.
        distributed.initialize_model_parallel()
        return get_model(vllm_config=config), config


def engine_client(model, config):
    """It passes the routes' calls to the plug-in, as vLLM's engine and worker do."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    register()
    backend = SimpleNamespace(backend="diloco_sparse")
    engine = WeightTransferEngineFactory.create_engine(backend, config, torch.device("cpu"), model)
    client, within = AsyncMock(), set_current_vllm_config(config)
    client.get_weight_version.return_value = "default"
    client.is_paused.return_value = False
    client.init_weight_transfer_engine.side_effect = lambda request: engine.init_transfer_engine(
        engine.parse_init_info(request.init_info)
    )
    client.start_weight_update.side_effect = within(engine.start_weight_update)
    client.update_weights.side_effect = within(
        lambda request: engine.update_weights(request.update_info)
    )
    client.finish_weight_update.side_effect = within(lambda _: engine.finish_weight_update())
    return client


@pytest.fixture(autouse=True)
def without_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vllm.triton_utils.HAS_TRITON", True)
    for name in ("synchronize", "empty_cache"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_: None)
    # Experts then keep the layout in which they were loaded, as under Triton's kernels.
    repack = "vllm.model_executor.layers.fused_moe.experts.cpu_moe.cpu_prepack_moe_weight"
    monkeypatch.setattr(repack, lambda weight, _: weight)


def test_experts_that_a_reload_would_not_repack_are_refused():
    build("mixtral").bfloat16().save_pretrained("start")
    client = engine_client(*start("start"))
    with pytest.raises(
        ValueError, match=r"would not repack the weights of .*CPUUnquantizedExperts"
    ):
        client.init_weight_transfer_engine.side_effect(SimpleNamespace(init_info={"folder": "."}))


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe", "mamba2"])
def test_a_followed_model_has_the_weights_of_a_fresh_start(kind, monkeypatch):
    import fastapi
    import uvicorn
    from vllm.entrypoints.rl.online.api_router import router

    monkeypatch.setattr("diloco_sparse.integrations.vllm._PACKED_ONCE", set())
    build(kind, seed=1).bfloat16().save_pretrained("start")
    served, config = start("start")
    (routes := fastapi.FastAPI()).include_router(router)
    routes.state.engine_client = client = engine_client(served, config)
    server = uvicorn.Server(uvicorn.Config(routes, "127.0.0.1", port := free_port()))
    threading.Thread(target=server.run, daemon=True).start()
    wait_for(lambda: server.started)

    trainer, publisher = build(kind), Publisher("store")
    for step in range(2):
        for index, parameter in enumerate(trainer.parameters()):
            parameter.data += noise(index, 1e-3, parameter.shape)
        publisher.publish(trainer, step)
        digest = publisher.flush().digest
        command = ["follow", "store", "served", "--once", "--vllm", f"127.0.0.1:{port}"]
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0, result.output
    server.should_exit = True

    client.pause_generation.assert_called_with(mode="keep", clear_cache=True)
    client.finish_weight_update.assert_called_with(f"step-1-{digest}")
    copy.deepcopy(trainer).bfloat16().save_pretrained("export")
    assert identical(served.state_dict(), start("export")[0].state_dict())
