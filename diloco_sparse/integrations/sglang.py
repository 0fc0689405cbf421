"""Keeps an offline `sglang.Engine` current: `Follower(url, Loader(engine))`."""

import re
from typing import TYPE_CHECKING, Any

from torch import Tensor

from diloco_sparse.integrations.engines import require_version

if TYPE_CHECKING:  # Importing `patches` loads numba, which keeps some workers from starting.
    from diloco_sparse.patches.targets import Changed


class Loader:
    """Hands the layers that changed to SGLang, and has it flush its prefix cache.

    SGLang puts all of one call on the device at once. It fuses some tensors of a layer, and drops
    one whose partner is not in the same call, so a layer goes with its unchanged tensors.
    """

    def __init__(self, engine: Any) -> None:
        require_version("sglang", (1, 0))
        if engine.server_args.hicache_storage_backend:
            raise ValueError("hicache_storage_backend keeps old weights' caches; leave it unset")
        self._engine = engine
        self._layers: dict[str, dict[str, Tensor]] = {}
        """References to all of the follower's tensors, which its first call lists."""

    def __call__(self, changes: list["Changed"]) -> None:
        for name, tensor, _ in changes:
            self._layers.setdefault(_layer_of(name), {})[name] = tensor
        layers = [self._layers[key] for key in dict.fromkeys(_layer_of(c.name) for c in changes)]
        if not layers:
            return
        _require(*self._engine.begin_weight_update())
        try:
            for layer in layers:
                # SGLang moves what it is given into shared memory, so it gets copies.
                pairs = [(name, tensor.clone()) for name, tensor in layer.items()]
                last = layer is layers[-1]
                _require(*self._engine.update_weights_from_tensor(pairs, flush_cache=last))
        finally:
            outcome = self._engine.end_weight_update()
        _require(*outcome)


def _layer_of(name: str) -> str:
    """A tensor's layer or expert, or else its module."""
    numbered = re.match(r".*\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _require(success: bool, message: str) -> None:
    if not success:
        raise RuntimeError(f"SGLang refused the weights: {message}")
