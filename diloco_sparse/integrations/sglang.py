"""Keeps an offline `sglang.Engine` current: `Follower(url, Loader(engine))`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing `patches` loads numba, which keeps some workers from starting.
    from diloco_sparse.patches.sync.live import Changed

__all__ = ["Loader"]


class Loader:
    """Hands the tensors that changed to SGLang, whole, and has it flush its prefix cache."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __call__(self, changes: list[Changed]) -> None:
        layers = _layers(changes)
        if not layers:
            return
        with self._session():
            for layer in layers:
                # SGLang moves what it is given into shared memory, so it gets copies.
                pairs = [(change.name, change.tensor.clone()) for change in layer]
                last = layer is layers[-1]
                _require(self._engine.update_weights_from_tensor(pairs, flush_cache=last))

    @contextmanager
    def _session(self) -> Iterator[None]:
        if not hasattr(self._engine, "begin_weight_update"):  # Older versions have no sessions.
            yield
            return
        _require(self._engine.begin_weight_update())
        try:
            yield
        finally:
            outcome = self._engine.end_weight_update()
        _require(outcome)


def _layers(changes: list[Changed]) -> list[list[Changed]]:
    """Group the changes by layer or expert.

    SGLang puts all of one call on the device at once, and fuses some tensors of a layer.
    """
    layers: dict[str, list[Changed]] = {}
    for change in changes:
        numbered = re.match(r".*\.\d+\.", change.name)
        layers.setdefault(numbered[0] if numbered else change.name, []).append(change)
    return list(layers.values())


def _require(outcome: tuple[bool, str]) -> None:
    success, message = outcome
    if not success:
        raise RuntimeError(f"SGLang refused the weights: {message}")
