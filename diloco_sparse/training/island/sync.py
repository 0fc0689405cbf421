"""Builds the `SparseDiLoCo` that a run's settings describe."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from diloco_sparse import SparseDiLoCo
from diloco_sparse.training.inputs.model import split_model, trainable
from diloco_sparse.training.runtime.job import Job


def build_diloco(
    job: Job, peers: Any, model: nn.Module, inner: Iterable[Optimizer], **options: Any
) -> SparseDiLoCo:
    """`model` is inside its DDP wrapper, if it has one. `options` go to `SparseDiLoCo`."""
    config = job.config
    fragments = split_model(model, config.fragments)
    sgd = config.outer_settings()
    outer = None if sgd is None else [torch.optim.SGD(trainable(f), **sgd) for f in fragments]
    diloco = SparseDiLoCo(
        peers,
        fragments,
        list(inner),
        outer,
        job.steps_per_round,
        fragment_sync_delay=config.fragment_sync_delay,
        fragment_update_alpha=config.fragment_update_alpha,
        compressor=config.rule(config.compressor),
        name=job.name,
        key=job.key,
        max_wait=config.max_wait,
        reject_outliers=config.reject_outliers,
        balance_steps=config.balance_steps,
        max_staleness=config.max_staleness,
        **options,
    )
    diloco.require_same({"run's name": str(config.name)})
    return diloco
