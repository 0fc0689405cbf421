"""Keeps an offline `vllm.LLM` current: `Follower(url, Loader(llm))`.

The follower runs beside the `LLM`, and `WorkerExtension` inside each of its workers.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

if TYPE_CHECKING:  # Importing `patches` loads numba, which keeps some workers from starting.
    from diloco_sparse.patches.sync.live import Changed

__all__ = ["WORKER_EXTENSION", "Loader", "WorkerExtension"]

WORKER_EXTENSION = f"{__name__}.WorkerExtension"

Mode = Literal["sparse", "whole", "reload"]

_PATCH_HOOK = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_CALL_BYTES = 2**28


class Loader:
    """Hands a follower's changes to vLLM's workers, and then resets the prefix cache.

    Args:
        llm: Made with `worker_extension_cls=WORKER_EXTENSION`.
        mode: "sparse" sends the elements that changed, and whole tensors where vLLM cannot take
            those. "whole" sends the tensors that changed. "reload" sends all of them, for a model
            whose weights vLLM quantizes or repacks as it loads them, as its CPU backend does.
    """

    def __init__(self, llm: Any, *, mode: Mode = "sparse") -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}")
        self._llm, self._mode = llm, mode
        self._tensors: dict[str, Tensor] = {}
        """References to all of the follower's tensors, which its first call lists."""

    def __call__(self, changes: list[Changed]) -> None:
        if not changes:
            return
        whole = {change.name: change.tensor for change in changes}
        self._tensors |= whole
        if self._mode == "reload":
            for index, batch in enumerate(_batches(self._tensors.items())):
                self._call(WorkerExtension.diloco_sparse_stage, batch, index == 0)
            self._call(WorkerExtension.diloco_sparse_reload)
        else:
            for name in self._patch(changes) if self._mode == "sparse" else ():
                del whole[name]
            for batch in _batches(whole.items()):
                self._call(WorkerExtension.diloco_sparse_load, batch)
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, because requests are still running")

    def _patch(self, changes: list[Changed]) -> list[str]:
        """Send the changed elements where vLLM accepts that, and return those tensors' names."""
        parts: dict[str, Tensor] = {}
        shapes: dict[str, list[int]] = {}
        for name, tensor, indices in changes:
            if indices is None or not tensor.is_floating_point():
                continue
            values = tensor.view(-1)[indices]
            # To vLLM a NaN means "unchanged".
            if indices.nbytes + values.nbytes < tensor.nbytes and not values.isnan().any():
                parts |= {f"{name}/indices": indices, f"{name}/values": values}
                shapes[name] = list(tensor.shape)
        if shapes and all(self._call(WorkerExtension.diloco_sparse_patch, _dump(parts), shapes)):
            return list(shapes)
        return []

    def _call(self, method: Callable[..., object], *arguments: object) -> list[object]:
        # Pass the method by name and tensors as bytes, as vLLM would pickle anything else.
        return list(self._llm.collective_rpc(method.__name__, args=arguments))


class WorkerExtension:
    """The methods that vLLM mixes into its worker class. Their prefix avoids name clashes."""

    device: torch.device
    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]

    def diloco_sparse_patch(self, payload: bytes, shapes: dict[str, list[int]]) -> bool:
        """Apply sparse changes. Returns False if this vLLM or model takes only whole tensors."""
        try:
            hook = import_module(_PATCH_HOOK)
        except ModuleNotFoundError:
            return False
        parts = {key: part.to(self.device) for key, part in _parse(payload).items()}
        patches = []
        for name, shape in shapes.items():
            values, indices = parts[f"{name}/values"], parts[f"{name}/indices"]
            patches.append(
                hook.CheckpointWeightPatch(name, tuple(shape), values.dtype, values, indices)
            )
        try:
            hook.load_checkpoint_weight_patches(self.get_model(), patches)
        except NotImplementedError:  # The whole tensors will overwrite any partial result.
            return False
        return True

    def diloco_sparse_load(self, payload: bytes) -> None:
        with torch.no_grad():
            self.get_model().load_weights(_parse(payload).items())

    def diloco_sparse_stage(self, payload: bytes, first: bool) -> None:
        if first:
            self._diloco_sparse_staged: dict[str, Tensor] = {}
        self._diloco_sparse_staged |= _parse(payload)

    def diloco_sparse_reload(self) -> None:
        staged, self._diloco_sparse_staged = self._diloco_sparse_staged, {}
        self.reload_weights(weights_iterator=iter(sorted(staged.items())))
        for module in self.get_model().modules():
            # The CPU backend packs a copy of the output head, which stays stale if that is tied.
            if hasattr(module, "tie_weights") and hasattr(module, "cpu_linear"):
                module.quant_method.process_weights_after_loading(module)


def _batches(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[bytes]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > _CALL_BYTES:
            yield _dump(batch)
            batch, size = {}, 0
        batch[name] = tensor
        size += tensor.nbytes
    if batch:
        yield _dump(batch)


def _dump(tensors: dict[str, Tensor]) -> bytes:
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()


def _parse(payload: bytes) -> dict[str, Tensor]:
    return dict(torch.load(io.BytesIO(payload), weights_only=True))
