"""torchtitan's real trainer on a CPU and an older torch, neither of which it supports.

The device's memory counters and the attention kernel are stood in for. So is what this torch lacks:
two pipelining names, an option of FSDP's, and the call that shortens timeouts.
"""

import functools
import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed import pipelining

from tests.integrations.trainers.launch import join

RECIPES = Path(__file__).parents[3] / "recipes/trainers"


def attention(query, key, value, starts, *_, scale=None, **__):
    """Causal attention within each of the packed documents."""
    places = torch.arange(len(query))
    document = torch.bucketize(places, starts.long(), right=True)
    mask = (document[:, None] == document) & (places[:, None] >= places)
    heads = (tensor.transpose(0, 1).float() for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
    return output.transpose(0, 1).contiguous().to(query.dtype)


@functools.cache
def load_for_the_cpu():
    pipelining.PipelineStageInfo = pipelining.analyze_pipeline_activation_liveness = mock.Mock
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", mock.Mock()
    utils.device_module.device_count.return_value = 1
    utils.device_module.get_device_name.return_value = "CPU"
    utils.device_module.get_device_properties.return_value.total_memory = 2**34
    utils.device_module.memory_stats.return_value = {}

    from torchtitan.distributed import fsdp
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import attention as kernels

    distributed.set_pg_timeouts = lambda **_: None
    kernels.varlen_attn = attention
    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **rest: policy(**rest)
    importlib.import_module("diloco_sparse.integrations.torchtitan")


def write_data(text):
    path = Path("tests/assets/c4_test/data.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    documents = (text[start : start + 300] for start in range(0, len(text), 300))
    path.write_text("\n".join(json.dumps({"text": document}) for document in documents))


def train(
    lighthouse, island, tokenizer, arguments, interval, load_step=-1, outer=None, steps=(7, 7)
):
    """Seven steps, with two fragments that take turns every two steps."""
    _store = join(lighthouse)
    os.environ["ISLAND"] = str(island)
    sys.path.append(str(RECIPES))
    from torchtitan.config import ConfigLoader
    from torchtitan.experiments.torchft.llama3 import build_model_config

    from diloco_sparse.integrations.torchtitan import sparse

    config = ConfigLoader().load(arguments)
    if outer is not None:
        config = sparse(config, outer_optimizer=outer)
    config.hf_assets_path = tokenizer
    config.parallelism.data_parallel_shard_degree = 1
    config.model = build_model_config("debugmodel", parallelism=config.parallelism, seq_len=64)
    config.model.local_compile_regions = []
    config.profiler.enable_profiling = False
    config.activation_remat = None
    config.dataloader.max_num_documents = 8
    config.debug.seed = 0
    config.training.steps = steps[island]
    config.training.max_context_length = config.training.num_tokens_per_microbatch_per_dp_rank = 64
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    config.fault_tolerance.sync_steps = 4
    if config.checkpointer is not None:
        config.checkpointer.interval, config.checkpointer.load_step = interval, load_step
    reports, losses = [], []
    config.diloco_sparse["on_round"] = reports.append

    trainer = config.build()
    log = trainer.metrics_processor.log
    trainer.metrics_processor.log = lambda *row, **more: (losses.append(row[1]), log(*row, **more))
    # torchtitan saves a cached state of the optimizers, with the learning rate of the first step.
    optimizers = trainer.engine.optim.optimizers
    optimizers.state_dict = super(type(optimizers), optimizers).state_dict
    trainer.train()
    trainer.close()
    weights = [p.full_tensor() for p in trainer.engine.model_parts[0].parameters()]
    settings = trainer.diloco.settings
    return SimpleNamespace(weights=weights, reports=reports, losses=losses, settings=settings)
