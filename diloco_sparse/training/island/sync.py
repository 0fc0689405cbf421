"""Builds the optimizers that a run's settings describe: the inner ones, and `SparseDiLoCo`."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from diloco_sparse import SparseDiLoCo, naming
from diloco_sparse.training.config.schema import InnerConfig
from diloco_sparse.training.inputs.model import split_model, trainable
from diloco_sparse.training.island.train_state import TrainProgress
from diloco_sparse.training.records.run_dir import WEIGHTS
from diloco_sparse.training.records.site_data import SiteData
from diloco_sparse.training.runtime.job import Job


def build_inner(model: nn.Module, config: InnerConfig) -> dict[str, Optimizer]:
    """The optimizers that share a model's weights, by their keys in a checkpoint.

    Their state is allocated at once, because a distributed checkpoint loads only in place.
    """
    matrices = _hidden_matrices(model) if config.optimizer == "muon" else []
    taken = set(matrices)
    others = [parameter for parameter in trainable(model) if parameter not in taken]
    optimizers = {"inner": _adamw(others, config)} if others else {}
    return optimizers | ({"muon": _muon(matrices, config)} if matrices else {})


def _hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """What Muon is meant for: every matrix but the embeddings and the head.

    A single row or column is a vector, and torch's Muon fails on one that is sharded.
    """
    ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends.append(cast(Any, model).get_output_embeddings())
    excluded = {parameter for module in ends if module for parameter in module.parameters()}
    matrices = [p for p in trainable(model) if p.ndim == 2 and min(p.shape) > 1]
    return [matrix for matrix in matrices if matrix not in excluded]


def _adamw(parameters: list[nn.Parameter], config: InnerConfig) -> Optimizer:
    first, second = config.betas
    adamw = torch.optim.AdamW(
        parameters, config.lr, (first, second), weight_decay=config.weight_decay, fused=True
    )
    for parameter in parameters:
        adamw.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return adamw


def _muon(parameters: list[nn.Parameter], config: InnerConfig) -> Optimizer:
    """Its steps are scaled to the size of AdamW's, so that one learning rate suits both."""
    muon = torch.optim.Muon(
        parameters, config.lr, weight_decay=config.weight_decay, adjust_lr_fn="match_rms_adamw"
    )
    for parameter in parameters:
        muon.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    return muon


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
        key=job.key or config.key_file,  # Without a key, that may be the word "none".
        max_wait=config.max_wait,
        reject_outliers=config.reject_outliers,
        balance_steps=config.balance_steps,
        max_staleness=config.max_staleness,
        **options,
    )
    diloco.require_same({"run's name": str(config.name)} | naming.settings(model))
    return diloco


class Weight:
    """A function that gives the island's weight, under any setting but `weight=equal`."""

    def __init__(self, job: Job, site_data: SiteData, progress: TrainProgress) -> None:
        self._job, self._site_data, self._progress = job, site_data, progress
        self.steps = 0
        """The steps that this process has taken since the last round."""

    def __call__(self) -> float:
        """By default a corpus counts by its size, which the islands that have it divide."""
        job, config = self._job, self._job.config
        if config.weight == "tokens":
            return self._progress.tokens
        sharers = len(self._site_data.share.sharers)
        size = (job.corpus.count or 1) * (1 if config.rl.reward else config.data.seq_len)
        # A slow island counts for less only if others make up for it with the same data.
        if config.balance_steps and sharers > 1:
            return size / sharers * max(self.steps, 1) / (job.period - config.fragment_sync_delay)
        return size / sharers


def weight_to_agree_on(job: Job) -> dict[str, str]:
    """What sites must have in common for the default weights to be in proportion."""
    if job.config.weight is not None or not job.config.between_sites:
        return {}
    if job.corpus.count is not None:
        return {WEIGHTS: "by the size of the data"}
    stream = job.corpus.checksums().train
    cure = "unless all sites read this stream, turn data.streaming off or give all weight=equal"
    return {WEIGHTS: f"by the size of the stream {stream}, which is unknown ({cure})"}
