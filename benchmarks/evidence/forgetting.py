"""Measures a model's loss on text that a run did not train on."""

from functools import cache

import torch

from diloco_sparse.training.commands.preflight import load_data
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.inputs.model import load_model


@cache
@torch.no_grad()
def held_out_loss(model: str, data: str) -> float:
    """The loss of a model, by its name or folder, on 3,072 held-out tokens of `data`'s settings."""
    sizes = ["data.seq_len=64", "data.held_out_sequences=48", "data.batch_size=8"]
    config = load_config([*data.split(), *sizes, f"model={model}"])
    network, batches = load_model(model).eval(), list(load_data(config).held_out_batches())
    total = sum(network(b.input_ids, labels=b.labels).loss.item() * b.targets for b in batches)
    return round(total / sum(batch.targets for batch in batches), 5)
