"""Keeps an offline `vllm.LLM` current: `Follower(url, Loader(llm))`.

The follower runs beside the `LLM`, and `WorkerExtension` inside each of its workers.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

if TYPE_CHECKING:  # Importing `patches` loads numba, which keeps some workers from starting.
    from diloco_sparse.patches.sync.live import Changed

__all__ = ["WORKER_EXTENSION", "Loader", "WorkerExtension"]

WORKER_EXTENSION = f"{__name__}.WorkerExtension"

Mode = Literal["sparse", "whole", "reload"]

_PATCH_HOOK = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_CALL_BYTES = 2**28
_PLAIN_MODELS = "LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
"""vLLM only fuses and shards their weights. Others may compute on theirs as they are loaded."""
_PLAIN_METHODS = "NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"
_PACKED_ONCE = {"CPUUnquantizedExperts", "XPUExperts", "MoonEPExperts"}
"""The kernels for unquantized experts whose weights vLLM repacks at its start but not on reload."""

T = TypeVar("T")


class Loader:
    """Hands a follower's changes to vLLM's workers, and then resets the prefix cache.

    Args:
        llm: Made with `worker_extension_cls=WORKER_EXTENSION`.
        mode: "sparse" sends the elements that changed, "whole" the tensors that changed, and
            "reload" all of them. The first two write in place, so they give way to "reload"
            unless every worker finds that vLLM holds the weights as they were loaded.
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
        if not self._tensors and not all(self._call(WorkerExtension.diloco_sparse_is_plain)):
            self._mode = "reload"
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
            self._call(WorkerExtension.diloco_sparse_finish)
        if self._llm.reset_prefix_cache() is False:
            raise RuntimeError("vLLM kept its prefix cache, because requests are still running")
        engine = getattr(self._llm, "llm_engine", None)
        if hasattr(engine, "reset_encoder_cache"):  # It holds the embeddings of images.
            engine.reset_encoder_cache()  # type: ignore[union-attr]

    def _patch(self, changes: list[Changed]) -> list[str]:
        """Send the changed elements where vLLM accepts that, and return those tensors' names."""
        sent: list[str] = []
        for batch in _within_a_call(_sparse(changes), lambda entry: 10 * len(entry[1])):
            parts = {f"{name}/indices": indices for name, indices, _ in batch}
            parts |= {f"{name}/values": values for name, _, values in batch}
            shapes = {name: list(self._tensors[name].shape) for name, *_ in batch}
            if not all(self._call(WorkerExtension.diloco_sparse_patch, _dump(parts), shapes)):
                break
            sent += shapes
        return sent

    def _call(self, method: Callable[..., object], *arguments: object) -> list[object]:
        # Pass the method by name and tensors as bytes, as vLLM would pickle anything else.
        return list(self._llm.collective_rpc(method.__name__, args=arguments))


class WorkerExtension:
    """The methods that vLLM mixes into its worker class. Their prefix avoids name clashes."""

    device: torch.device
    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]

    def diloco_sparse_is_plain(self) -> bool:
        """Whether this worker's weights lie as they were loaded, with nothing derived from them."""
        model, config = self.get_model(), getattr(self, "vllm_config", None)
        methods = {type(getattr(each, "quant_method", None)).__name__ for each in model.modules()}
        return (
            type(model).__name__ in _PLAIN_MODELS
            and methods <= {*_PLAIN_METHODS}
            and self.device.type == "cuda"  # Other backends repack their matrices.
            and torch.version.hip is None
            and not any(getattr(config, f"{kind}_config", None) for kind in ("speculative", "lora"))
        )

    def diloco_sparse_finish(self) -> None:
        """End an update in place as vLLM's own engines do, where it has these steps."""
        with suppress(ModuleNotFoundError):
            loading = import_module("vllm.model_executor.model_loader.weight_utils")
            if hasattr(loading, "finalize_model_weights"):
                loading.finalize_model_weights(self.get_model())
        if replaced := getattr(
            getattr(self, "model_runner", None), "on_target_weights_replaced", None
        ):
            replaced()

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
            require_reloadable(self.get_model())
            self._diloco_sparse_staged: dict[str, Tensor] = {}
        self._diloco_sparse_staged |= _parse(payload)

    def diloco_sparse_reload(self) -> None:
        staged, self._diloco_sparse_staged = self._diloco_sparse_staged, {}
        self.reload_weights(weights_iterator=iter(sorted(staged.items())))
        for module in self.get_model().modules():
            # The CPU backend packs a copy of the output head, which stays stale if that is tied.
            if hasattr(module, "tie_weights") and hasattr(module, "cpu_linear"):
                module.quant_method.process_weights_after_loading(module)


def require_reloadable(model: Any) -> None:
    """Refuse a model that vLLM's reload would leave with wrong weights."""
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if type(method).__name__ != "UnquantizedFusedMoEMethod":
            continue
        experts = type(getattr(getattr(method, "moe_kernel", None), "fused_experts", None))
        if _PACKED_ONCE & {kind.__name__ for kind in experts.__mro__}:
            raise ValueError(
                f"vLLM would not repack the weights of {experts.__name__} after a reload; "
                "restart it on a followed folder, or use another backend for the experts"
            )


def register() -> None:
    """vLLM calls this as a plug-in, which gives it the weight-transfer backend `diloco_sparse`."""
    with suppress(ImportError, ValueError):  # It is an older vLLM, or this has been called before.
        factory = import_module("vllm.distributed.weight_transfer.factory")
        module = f"{__package__}.vllm_engine"
        factory.WeightTransferEngineFactory.register_engine("diloco_sparse", module, "FolderEngine")


def _sparse(changes: list[Changed]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name, the indices and the new values of each tensor that is better sent in part."""
    for name, tensor, indices in changes:
        if indices is not None and tensor.is_floating_point():
            values = tensor.view(-1)[indices]
            # To vLLM a NaN means "unchanged".
            if indices.nbytes + values.nbytes < tensor.nbytes and not values.isnan().any():
                yield name, indices, values


def _batches(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[bytes]:
    return (_dump(dict(batch)) for batch in _within_a_call(tensors, lambda pair: pair[1].nbytes))


def _within_a_call(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches of a bounded size. vLLM refuses a call of 4 GiB, and moves each to every GPU."""
    batch, size = list[T](), 0
    for item in items:
        if batch and size + nbytes(item) > _CALL_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += nbytes(item)
    if batch:
        yield batch


def _dump(tensors: dict[str, Tensor]) -> bytes:
    torch.save(tensors, file := io.BytesIO())
    return file.getvalue()


def _parse(payload: bytes) -> dict[str, Tensor]:
    return dict(torch.load(io.BytesIO(payload), weights_only=True))
