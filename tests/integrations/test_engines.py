"""The vLLM and SGLang adapters, with a transformers model behind stand-ins for their hooks.

Neither engine is installed. docs/results.md says what has run against a real one.
"""

import copy
import subprocess
import sys
from collections import namedtuple
from types import SimpleNamespace

import msgspec
import pytest
import torch

from diloco_sparse import Follower, Publisher
from diloco_sparse.integrations import sglang, vllm
from tests.support.architectures import build
from tests.support.engines import llama, train
from tests.support.islands import same_bits
from tests.support.patches import identical

UP = "model.layers.0.mlp.up_proj.weight"


class Engine:
    """A model that takes tensors by their checkpoint names, and a log of what it was told."""

    def __init__(self):
        self.model, self.log = llama(seed=1).bfloat16(), []

    def load_weights(self, pairs, how="whole"):
        for name, tensor in pairs:
            self.model.get_parameter(name).data.copy_(tensor)
            self.log.append((how, name))

    def loaded(self, how):
        return {entry[1] for entry in self.log if entry[0] == how}


class LLM(Engine, vllm.WorkerExtension):
    """vLLM's `LLM`, its worker and its model in one."""

    device, idle, plain = torch.device("cpu"), True, True
    vllm_config = SimpleNamespace(kv_transfer_config=None)
    model_runner = SimpleNamespace(on_target_weights_replaced=lambda: None)

    def diloco_sparse_is_plain(self):
        return self.plain

    def collective_rpc(self, method, args):
        method, args = msgspec.msgpack.decode(msgspec.msgpack.encode((method, args)))
        return [getattr(self, method)(*args)]

    def get_model(self):
        return self

    def modules(self):
        return self.model.modules()

    def reload_weights(self, weights_iterator):
        self.load_weights(weights_iterator, "reload")

    def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False):
        self.log.append(("reset",) if reset_connector else ("kept the connector's cache",))
        return self.idle


class SGLang(Engine):
    in_session, full = False, False
    server_args = SimpleNamespace(hicache_storage_backend=None)

    def begin_weight_update(self):
        was_open, self.in_session = self.in_session, True
        return not was_open, "a session is open"

    def update_weights_from_tensor(self, named_tensors, flush_cache):
        if self.full or not self.in_session:
            return False, "no room"
        self.load_weights(named_tensors)
        self.log.append(("reset",) if flush_cache else ("call",))
        return True, "Success"

    def end_weight_update(self):
        self.in_session = False
        return True, "Success"


@pytest.fixture
def hook(monkeypatch):
    """vLLM's modules for updates in place."""

    def load(engine, patches):
        for name, shape, dtype, values, indices in patches:
            if values.isnan().any():
                raise ValueError("NaN")
            weight = engine.model.get_parameter(name).data
            assert (shape, dtype) == (weight.shape, weight.dtype)
            weight.view(-1)[indices] = values
            engine.log.append(("sparse", name))

    module = SimpleNamespace(
        CheckpointWeightPatch=namedtuple("Patch", "name shape dtype values indices"),
        load_checkpoint_weight_patches=load,
    )
    monkeypatch.setitem(sys.modules, vllm._PATCH_HOOK, module)
    loading = SimpleNamespace(finalize_model_weights=lambda model: None)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.weight_utils", loading)
    return module


class Run:
    """A trainer, and an engine that has followed it to its first version."""

    def __init__(self, url, engine, loader):
        self.trainer, self.engine = llama(), engine
        self.publisher, self.follower = Publisher(url), Follower(url, loader)
        self.sync()

    def sync(self):
        self.engine.log.clear()
        self.publisher.publish(self.trainer)
        assert self.publisher.flush() == self.follower.update()
        assert identical(self.engine.model.state_dict(), self.expected().state_dict())

    def expected(self):
        return copy.deepcopy(self.trainer).bfloat16()

    def train(self):
        tokens = torch.arange(8)[None]
        for _ in train(self.trainer, 3):
            self.sync()
            assert same_bits(self.engine.model(tokens).logits, self.expected()(tokens).logits)
            assert self.engine.log.index(("reset",)) == len(self.engine.log) - 1


@pytest.mark.parametrize("mode", ["sparse", "whole", "reload"])
def test_vllm_follows_training(tmp_path, hook, mode, monkeypatch):
    monkeypatch.setattr(vllm, "_CALL_BYTES", 20_000)
    run = Run(tmp_path, llm := LLM(), vllm.Loader(llm, mode=mode))
    run.train()
    assert {entry[0] for entry in llm.log} == {mode, "reset"}
    assert ("model.norm.weight" in llm.loaded(mode)) == (mode == "reload")  # It has not changed.
    run.sync()
    assert not llm.log


def test_vllm_falls_back_to_whole_tensors(tmp_path, hook):
    load = hook.load_checkpoint_weight_patches

    def give_up(engine, patches):
        load(engine, patches[:1])
        raise NotImplementedError

    hook.load_checkpoint_weight_patches = give_up
    Run(tmp_path, llm := LLM(), vllm.Loader(llm, mode="sparse")).train()
    assert llm.loaded("whole") > llm.loaded("sparse")


@pytest.mark.parametrize("mode", ["sparse", "whole"])
def test_vllm_is_reloaded_unless_writing_in_place_is_known_to_be_safe(tmp_path, hook, mode):
    (llm := LLM()).plain = False
    Run(tmp_path, llm, vllm.Loader(llm, mode=mode)).train()
    assert {entry[0] for entry in llm.log} == {"reload", "reset"}


def test_a_worker_is_plain_only_with_a_known_model_on_cuda_and_nothing_derived():
    def is_plain(model, device="cuda", **config):
        worker = vllm.WorkerExtension()
        worker.get_model, worker.device = lambda: model, torch.device(device)
        unset = dict.fromkeys(["speculative_config", "lora_config", "kv_transfer_config"])
        worker.vllm_config = SimpleNamespace(**unset | config)
        return worker.diloco_sparse_is_plain()

    model = llama()
    assert is_plain(model)
    assert not is_plain(model, "cpu") and not is_plain(model, speculative_config=object())
    assert not is_plain(build("mixtral")) and not is_plain(build("mamba2"))
    model.lm_head.quant_method = type("Fp8LinearMethod", (), {})()
    assert not is_plain(model)


def test_vllm_gets_sparse_changes_in_batches(tmp_path, hook, monkeypatch):
    monkeypatch.setattr(vllm, "_CALL_BYTES", 1)
    load, sizes = hook.load_checkpoint_weight_patches, []
    hook.load_checkpoint_weight_patches = lambda e, p: sizes.append(len(p)) or load(e, p)
    Run(tmp_path, llm := LLM(), vllm.Loader(llm, mode="sparse")).train()
    assert len(sizes) > 3 and set(sizes) == {1}


def test_sglang_gets_a_changed_tensor_with_the_rest_of_its_layer(tmp_path):
    run = Run(tmp_path, engine := SGLang(), sglang.Loader(engine))
    run.trainer.get_parameter(UP).data[0, 0] += 1
    run.sync()
    assert engine.loaded("whole") == {n for n in run.trainer.state_dict() if ".layers.0." in n}


def test_vllm_gets_a_tensor_with_a_new_nan_whole(tmp_path, hook):
    run = Run(tmp_path, llm := LLM(), vllm.Loader(llm, mode="sparse"))
    next(train(run.trainer, 1))
    run.trainer.get_parameter(UP).data[3, 3] = torch.nan
    run.sync()
    assert llm.loaded("whole") == {UP} and UP not in llm.loaded("sparse") > set()


def test_vllm_packs_a_tied_head_again_after_a_reload(tmp_path):
    def pack(head):
        head.cpu_linear = head.weight.clone()

    pack(head := (llm := LLM()).model.lm_head)
    head.tie_weights, head.quant_method = None, SimpleNamespace(process_weights_after_loading=pack)
    Run(tmp_path, llm, vllm.Loader(llm)).train()
    assert same_bits(head.cpu_linear, head.weight)


def test_vllm_is_not_called_current_while_its_prefix_cache_is_stale(tmp_path, hook):
    run = Run(tmp_path, llm := LLM(), vllm.Loader(llm))
    next(train(run.trainer, 1))
    llm.idle = False
    with pytest.raises(RuntimeError, match="prefix cache"):
        run.sync()
    assert run.follower.publication is None
    llm.idle = True
    run.sync()
    assert llm.log[-1] == ("reset",)


def test_vllm_names_its_extension_and_its_modes():
    module, _, name = vllm.WORKER_EXTENSION.rpartition(".")
    assert getattr(sys.modules[module], name) is vllm.WorkerExtension
    with pytest.raises(ValueError, match="mode must be one of"):
        vllm.Loader(LLM(), mode="dense")


def test_engines_of_other_versions_are_refused(monkeypatch):
    for name, version in ("vllm", "0.32.0+cpu"), ("sglang", "0.5.23"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))
    vllm.Loader(LLM())
    with pytest.raises(ValueError, match=r"0\.32\.0\+cpu cannot follow: install 0\.35 up to 0\.36"):
        vllm.Loader(LLM(), mode="sparse")
    with pytest.raises(ValueError, match=r"install 1\.0 or later"):
        sglang.Loader(SGLang())
    sys.modules["vllm"].__version__ = "0.36.2rc1"
    vllm.Loader(LLM())
    sys.modules["vllm"].__version__ = "0.37.0"
    with pytest.raises(ValueError, match=r"install 0\.32 up to 0\.36"):
        vllm.Loader(LLM())


def test_caches_that_cannot_be_emptied_are_refused(tmp_path, monkeypatch):
    base = type("Base", (), {"reset_cache": lambda self: None})
    connectors = [type("Offloading", (base,), {"reset_cache": lambda self: True})()]
    group = SimpleNamespace(_connectors=connectors)
    module = SimpleNamespace(get_kv_transfer_group=lambda: group, KVConnectorBase_V1=base)
    for name in "", ".kv_connector.v1":
        monkeypatch.setitem(sys.modules, f"vllm.distributed.kv_transfer{name}", module)
    transfer = SimpleNamespace(is_kv_transfer_instance=True)
    (llm := LLM()).vllm_config = SimpleNamespace(kv_transfer_config=transfer)
    run = Run(tmp_path, llm, vllm.Loader(llm))
    connectors.append(type("LMCache", (base,), {})())
    with pytest.raises(ValueError, match="LMCache cannot empty its cache"):
        run.train()

    (engine := SGLang()).server_args = SimpleNamespace(hicache_storage_backend="file")
    with pytest.raises(ValueError, match="hicache_storage_backend keeps"):
        sglang.Loader(engine)


def test_sglang_follows_training_a_layer_at_a_time(tmp_path):
    Run(tmp_path, engine := SGLang(), sglang.Loader(engine)).train()
    assert engine.log.count(("call",)) == 2  # The embedding and two layers; the last call flushes.


def test_sglang_is_loaded_anew_after_it_refused(tmp_path):
    run = Run(tmp_path, engine := SGLang(), sglang.Loader(engine))
    next(train(run.trainer, 1))
    engine.full = True
    with pytest.raises(RuntimeError, match="SGLang refused the weights: no room"):
        run.sync()
    assert run.follower.publication is None and not engine.in_session
    engine.full = False
    run.sync()
    assert engine.loaded("whole") == dict(engine.model.named_parameters()).keys()


@pytest.mark.process
def test_importing_the_package_or_an_adapter_does_not_load_numba():
    modules = "diloco_sparse, diloco_sparse.integrations.vllm, diloco_sparse.integrations.sglang"
    script = f"import sys, {modules}; assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
