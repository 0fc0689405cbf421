"""Defaults that the commands and the trainer integrations share."""

from typing import Any

OUTER_SGD: dict[str, Any] = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
"""The arguments of the outer `torch.optim.SGD`, as in the DiLoCo paper."""
