"""Keeps an offline `vllm.LLM` current: `Follower(url, Loader(llm))`.

The follower runs beside the `LLM`, and `WorkerExtension` inside each of its workers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from safetensors.torch import load, save
from torch import Tensor

from diloco_sparse.integrations.engines import require_version

if TYPE_CHECKING:  # Importing `patches` loads numba, which keeps some workers from starting.
    from diloco_sparse.patches.targets import Changed

WORKER_EXTENSION = f"{__name__}.WorkerExtension"
OLDEST, _OLDEST_IN_PLACE, NEWEST = (0, 32), (0, 35), (0, 36)
Mode = Literal["sparse", "whole", "reload"]
_PATCH_HOOK = "vllm.model_executor.model_loader.checkpoint_weight_patch"
_CALL_BYTES = 2**28
_PLAIN_MODELS = "LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
"""vLLM only fuses and shards their weights. Others may compute on theirs as they are loaded."""
_PLAIN_METHODS = "NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"
_PACKED_ONCE = {"CPUUnquantizedExperts", "XPUExperts", "MoonEPExperts"}
"""The kernels for unquantized experts whose weights vLLM repacks at its start but not on reload."""


class Loader:
    """Hands a follower's changes to vLLM's workers, and then empties its caches.

    Args:
        llm: Made with `worker_extension_cls=WORKER_EXTENSION`.
        mode: "reload" sends all tensors, "whole" those that changed, and "sparse" the elements
            that changed. The last two write in place, so they give way to "reload" unless every
            worker finds that vLLM holds the weights as they were loaded.
    """

    def __init__(self, llm: Any, *, mode: Mode = "reload") -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}")
        require_version("vllm", OLDEST if mode == "reload" else _OLDEST_IN_PLACE, NEWEST)
        self._llm, self._mode = llm, mode
        self._tensors: dict[str, Tensor] = {}
        """References to all of the follower's tensors, which its first call lists."""

    def __call__(self, changes: list["Changed"]) -> None:
        if not changes:
            return
        if not self._tensors and not all(self._call(WorkerExtension.diloco_sparse_is_plain)):
            self._mode = "reload"
        whole = {change.name: change.tensor for change in changes}
        self._tensors |= whole
        if self._mode == "reload":
            for index, batch in enumerate(_batches({n: t} for n, t in self._tensors.items())):
                self._call(WorkerExtension.diloco_sparse_stage, save(batch), index == 0)
            self._call(WorkerExtension.diloco_sparse_reload)
        else:
            for name in self._patch(changes) if self._mode == "sparse" else ():
                del whole[name]
            for batch in _batches({name: tensor} for name, tensor in whole.items()):
                self._call(WorkerExtension.diloco_sparse_load, save(batch))
            self._call(WorkerExtension.diloco_sparse_finish)
        if self._llm.reset_prefix_cache(reset_connector=True) is False:
            raise RuntimeError("vLLM kept its prefix cache, because requests are still running")
        if engine := getattr(self._llm, "llm_engine", None):
            engine.reset_encoder_cache()  # It holds the embeddings of images.

    def _patch(self, changes: list["Changed"]) -> list[str]:
        """Send the changed elements where vLLM accepts that, and return those tensors' names."""
        sent: list[str] = []
        for parts in _batches(_sparse(changes)):
            shapes = {name: [*self._tensors[name].shape] for name in parts if name in self._tensors}
            if not all(self._call(WorkerExtension.diloco_sparse_patch, save(parts), shapes)):
                break
            sent += shapes
        return sent

    def _call(self, method: Callable[..., object], *arguments: object) -> list[object]:
        # Pass the method by name and tensors as bytes, as vLLM would pickle anything else.
        return list(self._llm.collective_rpc(method.__name__, args=arguments))


class WorkerExtension:
    """The methods that vLLM mixes into its worker class. Their prefix avoids name clashes."""

    device: torch.device
    vllm_config: Any
    model_runner: Any
    get_model: Callable[[], Any]
    reload_weights: Callable[..., None]

    def diloco_sparse_is_plain(self) -> bool:
        """Whether this worker's weights lie as they were loaded, with nothing derived from them."""
        model, config = self.get_model(), self.vllm_config
        methods = {type(getattr(each, "quant_method", None)).__name__ for each in model.modules()}
        return (
            type(model).__name__ in _PLAIN_MODELS
            and methods <= {*_PLAIN_METHODS}
            and self.device.type == "cuda"  # Other backends repack their matrices.
            and torch.version.hip is None
            and not (config.speculative_config or config.lora_config or config.kv_transfer_config)
        )

    def diloco_sparse_finish(self) -> None:
        """End an update in place as vLLM's own engines do."""
        from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

        finalize_model_weights(self.get_model())
        self.model_runner.on_target_weights_replaced()

    def diloco_sparse_patch(self, payload: bytes, shapes: dict[str, list[int]]) -> bool:
        """Apply sparse changes. Returns False if the model takes only whole tensors."""
        hook = import_module(_PATCH_HOOK)
        parts = {key: part.to(self.device) for key, part in load(payload).items()}
        patches = [
            hook.CheckpointWeightPatch(n, (*s,), parts[n].dtype, parts[n], parts[f"{n}/indices"])
            for n, s in shapes.items()
        ]
        try:
            hook.load_checkpoint_weight_patches(self.get_model(), patches)
        except NotImplementedError:  # The whole tensors will overwrite any partial result.
            return False
        return True

    def diloco_sparse_load(self, payload: bytes) -> None:
        with torch.no_grad():
            self.get_model().load_weights(load(payload).items())

    def diloco_sparse_stage(self, payload: bytes, first: bool) -> None:
        if first:
            require_reloadable(self.get_model(), self.vllm_config)
            self._diloco_sparse_staged: dict[str, Tensor] = {}
        self._diloco_sparse_staged |= load(payload)

    def diloco_sparse_reload(self) -> None:
        staged, self._diloco_sparse_staged = self._diloco_sparse_staged, {}
        self.reload_weights(weights_iterator=iter(sorted(staged.items())))
        repack_head(self.get_model())


def repack_head(model: Any) -> None:
    """The CPU backend packs a copy of the head, which a reload leaves stale if it is tied."""
    for module in model.modules():
        if hasattr(module, "tie_weights") and hasattr(module, "cpu_linear"):
            module.quant_method.process_weights_after_loading(module)


def require_reloadable(model: Any, config: Any) -> None:
    """Refuse an engine in which a reload would leave wrong weights, or what old ones computed."""
    if config.kv_transfer_config and config.kv_transfer_config.is_kv_transfer_instance:
        from vllm.distributed.kv_transfer import get_kv_transfer_group
        from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

        group = get_kv_transfer_group()
        for kind in (type(each) for each in getattr(group, "_connectors", [group])):
            if kind.reset_cache is KVConnectorBase_V1.reset_cache:  # It only reports success.
                raise ValueError(f"{kind.__name__} cannot empty its cache; start vLLM without it")
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    for method in (each for each in methods if type(each).__name__ == "UnquantizedFusedMoEMethod"):
        experts = type(getattr(getattr(method, "moe_kernel", None), "fused_experts", None))
        if _PACKED_ONCE & {kind.__name__ for kind in experts.__mro__}:
            raise ValueError(
                f"vLLM would not repack the weights of {experts.__name__} after a reload; "
                "restart it on a followed folder, or use another backend for the experts"
            )


def register() -> None:
    """vLLM calls this as a plug-in, which gives it the weight-transfer backend `diloco_sparse`."""
    with suppress(ImportError, ValueError):  # An old vLLM has no backends, and any may call twice.
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory as Factory

        Factory.register_engine("diloco_sparse", f"{__package__}.vllm_engine", "FolderEngine")


def _sparse(changes: list["Changed"]) -> Iterator[dict[str, Tensor]]:
    """The new values and the indices of each tensor that is better sent in part."""
    for name, tensor, indices in changes:
        if indices is not None and tensor.is_floating_point():
            values = tensor.view(-1)[indices]
            # To vLLM a NaN means "unchanged".
            if indices.nbytes + values.nbytes < tensor.nbytes and not values.isnan().any():
                yield {name: values, f"{name}/indices": indices}


def _batches(items: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Batches of a bounded size. vLLM refuses a call of 4 GiB, and moves each to every GPU."""
    batch, size = dict[str, Tensor](), 0
    for item in items:
        nbytes = sum(tensor.nbytes for tensor in item.values())
        if batch and size + nbytes > _CALL_BYTES:
            yield batch
            batch, size = {}, 0
        batch, size = batch | item, size + nbytes
    if batch:
        yield batch
