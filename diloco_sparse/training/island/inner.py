"""Builds the commands' inner optimizers.

Their state is allocated at once, because a distributed checkpoint loads only in place.
"""

from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from diloco_sparse.training.config.schema import InnerConfig
from diloco_sparse.training.inputs.model import trainable


def build_inner(model: nn.Module, config: InnerConfig) -> dict[str, Optimizer]:
    """The optimizers that share a model's weights, by their keys in a checkpoint."""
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
