"""Loads a Hugging Face model with its adapters, and splits it into shards and fragments."""

import ctypes
import math
import mmap
import multiprocessing
import os
import warnings
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from diloco_recipes.errors import InputError, blaming
from diloco_recipes.network import Groups
from diloco_recipes.schema import Config
from diloco_sparse import naming, shards
from diloco_sparse.patches import processor_files
from diloco_sparse.ranks import RankGroup

_ROUTERS = "Llama4Router", "PhimoeTopKRouter"
"""They are linear layers that return several tensors, so peft would wrap them and then fail."""
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
"""Gives freed memory back. glibc would keep the holes that whole matrices leave in its heap."""


class ModelSize(NamedTuple):
    weights: int
    trained: int


def build_tokenizer(config: Config) -> Any:
    key, name = ("tokenizer", config.tokenizer) if config.tokenizer else ("model", config.model)
    cure = "has no tokenizer; name one with tokenizer=..."
    is_bare = (path := Path(name).expanduser()).exists() and not any(path.glob("tokenizer*"))
    tokenizer = _load(AutoTokenizer, name, key, cure if is_bare else "")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one.
        raise InputError(f"{key}={name} {cure}")
    return tokenizer


def load_model(name: str, dtype: object = torch.float32, *, text_only: bool | None = None) -> Any:
    """Load a model, by default in FP32: most fine-tuning steps would round away in BF16."""
    source = _load(AutoConfig, name)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(source), None)
    if causal:  # Of some multimodal models, it would load only the part that reads text.
        wrapped = causal.config_class is source.sub_configs.get("text_config")
        whole = wrapped and not text_only and causal.__name__ not in (source.architectures or ())
    else:  # Others have no such class. They will do, unless a token sees those that follow it.
        sees_ahead = getattr(source.get_text_config(), "use_bidirectional_attention", False)
        whole = hasattr(source, "vision_config") and not (sees_ahead or source.is_encoder_decoder)
    auto = transformers.AutoModelForImageTextToText if whole else AutoModelForCausalLM
    return _load(auto, name, dtype=dtype)


def build_model(config: Config) -> Any:
    """The run's initial model, on the host. It is seeded, so all islands start alike."""
    model = _base_model(config, torch.float32)
    own = None if config.from_scratch else model.generation_config.eos_token_id
    ends = stop_ids(own, build_tokenizer(config))
    model.generation_config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    if config.activation_checkpointing:
        recomputing = {"context_fn": lambda: (nullcontext(), precision(config, model.device))}
        model.gradient_checkpointing_enable({"use_reentrant": False, **recomputing})
    return _with_adapters(model, config)


def check_model(config: Config) -> ModelSize:
    """Download the model once for all islands, and refuse settings that it cannot meet."""
    with torch.device("meta") if config.from_scratch else nullcontext():
        model = _base_model(config, "auto")
    processor_files(model, download=True)
    if config.activation_checkpointing and not model.supports_gradient_checkpointing:
        raise InputError(f"activation_checkpointing: {type(model).__name__} does not support it")
    if config.from_scratch or config.tokenizer:
        tokens, rows = len(build_tokenizer(config)), model.get_input_embeddings().num_embeddings
        if tokens > rows:
            raise InputError(f"the tokenizer has {tokens} tokens, and the model only {rows}")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length, answer = config.data.seq_len, config.rl.answer_tokens if config.rl.reward else 0
    if limit and length + answer > limit:
        keys = f"data.seq_len={length}" + (f" and rl.answer_tokens={answer}" if answer else "")
        raise InputError(f"{keys}: the model takes at most {limit} tokens in all")
    weights = sum(parameter.numel() for parameter in model.parameters())
    if config.fragments > len(trained := trainable(_with_adapters(model, config))):
        raise InputError(f"fragments={config.fragments}: only {len(trained)} tensors are trained")
    return ModelSize(weights, sum(parameter.numel() for parameter in trained))


def _base_model(config: Config, dtype: object) -> Any:
    if not config.from_scratch:
        return load_model(config.model, dtype, text_only=config.text_only)
    architecture = _load(AutoConfig, config.model)
    torch.manual_seed(config.seed)
    with blaming(f"model={config.model} cannot be built"):
        return AutoModelForCausalLM.from_config(architecture, dtype=torch.float32)


def _with_adapters(model: Any, config: Config) -> Any:
    if (rank := config.lora.rank) is None:
        return model
    from peft import LoraConfig, get_peft_model

    routers = [name for name, each in model.named_modules() if type(each).__name__ in _ROUTERS]
    alpha, targets = config.lora.alpha or 2 * rank, config.lora.targets or "all-linear"
    chosen: dict[str, Any] = {"target_modules": targets, "exclude_modules": routers or None}
    torch.manual_seed(config.seed)
    with blaming(f"lora.targets={config.lora.targets}"), warnings.catch_warnings():
        # peft corrects the first setting itself, and the merge unties the weights.
        warnings.filterwarnings("ignore", "fan_in_fan_out|.*ensure_weight_tying")
        return get_peft_model(model, LoraConfig(r=rank, lora_alpha=alpha, **chosen))


def _load(auto: Any, name: str, key: str = "model", failure: str = "", **options: Any) -> Any:
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.exists():
        raise InputError(f"{key}={name}: no such folder")
    if key == "model" and path.is_dir() and not (path / "config.json").exists():
        hint = f"; did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise InputError(f"model={name}: the folder has no config.json{hint}")
    if path.exists() or multiprocessing.parent_process():  # Only the command shows a download.
        transformers.logging.disable_progress_bar()
    with blaming(f"{key}={name} {failure or 'cannot be loaded'}"):
        source = str(path) if path.exists() else name
        return auto.from_pretrained(source, trust_remote_code=False, **options)


@lru_cache(maxsize=4)
def stop_tokens(tokenizer: Any) -> list[str]:
    """The end tokens of the generation config beside the tokenizer, and then the tokenizer's."""
    ids: Any = []
    with suppress(OSError):  # A model need not have a generation config.
        ids = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    listed = map(tokenizer.added_tokens_decoder.get, ids if isinstance(ids, list) else [ids])
    if not (stops := [str(token) for token in (*listed, tokenizer.eos_token) if token]):
        raise InputError("the tokenizer has no end token to end an answer with")
    return stops


def stop_ids(own: list[int] | int | None, tokenizer: Any) -> list[int]:
    """Where generation ends: at the model's own stop tokens, and at those that it is trained on."""
    learned = stop_tokens(tokenizer) if tokenizer.eos_token else []
    ends = [*(own if isinstance(own, list) else [own]), *map(tokenizer.get_vocab().get, learned)]
    return [token for token in dict.fromkeys(ends) if token is not None]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def router_weight(model: Any) -> float:
    """How much the balancing loss of a mixture of experts counts. It is 0 for other models."""
    routes = any("experts" in name or "router" in name for name, _ in model.named_parameters())
    holder = model if hasattr(model, "router_aux_loss_coef") else model.config.get_text_config()
    weight = getattr(holder, "router_aux_loss_coef", getattr(holder, "aux_loss_coef", 0))
    return float(weight) if routes else 0


def balancing_loss(model: Any, output: Any, mask: Any = None) -> Any:
    """The routers' loss in a pass that gave their logits. transformers leaves out Llama 4's."""
    if "aux_loss" in output or not output.get("router_logits"):
        return output.get("aux_loss", 0)
    logits, chosen = output.router_logits, model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].shape[-1], chosen, mask)


def pick_device(config: Config, slot: int) -> torch.device:
    """The device of this machine's `slot`-th process."""
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", slot % torch.cuda.device_count())
    if config.device == "cuda":
        raise InputError("device=cuda: torch sees no GPU here")
    may_use_mps = config.device == "auto" and config.ranks == 1  # MPS has no collectives.
    return torch.device("mps" if may_use_mps and torch.backends.mps.is_available() else "cpu")


def hardware(device: torch.device) -> str:
    return {"cpu": "the CPU", "mps": "MPS"}.get(device.type) or torch.cuda.get_device_name(device)


def check_devices(config: Config, ranks_here: int) -> None:
    if (device := pick_device(config, 0)).type != "cuda" and config.backup_device == "cuda":
        raise InputError(f"backup_device=cuda: this run trains on {hardware(device)}")
    if device.type == "cuda" and ranks_here > (count := torch.cuda.device_count()):
        raise InputError(f"ranks={config.ranks}: each needs a GPU, and torch sees {count} here")


def uses_bf16(config: Config, device: torch.device) -> bool:
    """Whether to compute in BF16. `auto` needs hardware support, as emulation is very slow."""
    if config.compute != "auto":
        return config.compute == "bf16"
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU.
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device.type == "cpu" and bool(has_bf16)


def precision(config: Config, device: torch.device, *, fp32: bool = False) -> Any:
    """The context of a forward pass, which follows `compute` unless it must be in FP32."""
    if uses_bf16(config, device) and not fp32:
        return torch.autocast(device.type, torch.bfloat16)
    # FSDP2 widens a frozen matrix itself, as it gathers it.
    return _Widening() if config.lora.rank and not config.is_sharded else nullcontext()


def place_model(config: Config, device: torch.device, groups: Groups) -> tuple[Any, Any]:
    """Build this rank's part of the model on its device. Returns it, and what a step must call."""
    if config.is_sharded:
        return (model := _build_sharded(config, device, groups)), model
    _narrow_base(model := build_model(config), config, groups.ranks)
    if groups.compute is None:
        return model.to(device), model
    # This option also keeps the buckets as they are. Otherwise a process's first step would
    # add the gradients up in another order, and a resumed run would differ in its last bits.
    ddp = nn.parallel.DistributedDataParallel
    return model, ddp(model.to(device), process_group=groups.compute, find_unused_parameters=True)


def _build_sharded(config: Config, device: torch.device, groups: Any) -> Any:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Its threads would read the whole model ahead.
    rows = _OwnRows(groups.ranks)
    with rows, register_module_parameter_registration_hook(lambda _, __, new: rows.turn_to(new)):
        model = build_model(config)
    mesh = DeviceMesh.from_group(groups.compute, device.type)
    dtype = torch.bfloat16 if uses_bf16(config, device) else torch.float32
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    kinds = getattr(model, "_no_split_modules", None) or ()
    blocks = [module for module in model.modules() if type(module).__name__ in kinds]
    for module in (*reversed(blocks), model):
        _narrow_base(module, config, groups.ranks)
        # Reshard the root too, or it would keep its full weights after an evaluation.
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        _trim_heap(0)
    return model


class _OwnRows(TorchFunctionMode):
    """While a model is built, keeps only the rows of each matrix that FSDP2 will give this rank.

    The others read as zeros, from pages that take no memory until they are written. Unlike the meta
    device, this lets transformers and peft convert, tie and seed weights as they do for one rank.
    """

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._whole: nn.Parameter | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.equal:  # transformers ties stored weights only if all their rows agree.
            self.turn_to(None)
            return all(self._ranks.all_gather(func(*args), bool))
        if isinstance(result := func(*args, **kwargs or {}), nn.Parameter):  # It was written to.
            self.turn_to(result)
        return result

    def turn_to(self, parameter: nn.Parameter | None) -> None:
        """Cut the one before. The latest stays whole, as an initializer may read what it drew."""
        done, self._whole = self._whole, parameter
        if done is None or done is parameter or done.is_meta or done.ndim < 2 or not done.numel():
            return
        pages = mmap.mmap(-1, done.nbytes, access=mmap.ACCESS_COPY)
        kept = torch.frombuffer(pages, dtype=done.dtype).view(done.shape)
        count = math.ceil(len(done) / self._ranks.size)
        own = slice(self._ranks.rank * count, (self._ranks.rank + 1) * count)
        kept[own] = done.data[own]
        done.data = kept
        _trim_heap(0)


def _narrow_base(module: nn.Module, config: Config, ranks: RankGroup) -> None:
    """Keep frozen matrices in BF16 if that is exact. Sites compare them, so hardware has no say."""
    if config.lora.rank is None or config.lora.fp32_base:
        return
    for matrix in module.parameters():
        if matrix.ndim > 1 and not matrix.requires_grad and not shards.is_sharded(matrix):
            narrow = matrix.bfloat16()
            if all(ranks.all_gather(torch.equal(matrix, narrow.float()), bool)):
                matrix.data = narrow


def is_narrow(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.dtype == torch.bfloat16


class _Widening(TorchFunctionMode):
    """Gives operations FP32 copies. The model stays as it is, as a publisher's thread reads it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and is_narrow(args[0]):  # Copy one expert, not all.
            return func(*args).float()
        args, kwargs = tree_map_only(is_narrow, torch.Tensor.float, (args, kwargs or {}))
        return func(*args, **kwargs)


def widen_on_host(model: nn.Module, *, keep: bool) -> None:
    """Replace each parameter by a whole one in FP32. Every rank calls this, and one keeps them."""
    for parameter, names in naming.parameters(model).items():
        whole = nn.Parameter(shards.whole(parameter).to("cpu" if keep else "meta").float(), False)
        for name in names:
            setattr(*_place(model, name), whole)


def split_model(model: nn.Module, count: int) -> list[nn.Module]:
    """Split the parameters into consecutive fragments of similar size, under their own names."""
    if count == 1:
        return [model]
    left = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    fragments = [nn.Module() for _ in range(count)]
    for fragment, remaining in zip(fragments, range(count, 0, -1), strict=True):
        room = sum(parameter.numel() for _, parameter in left) / remaining
        while len(left) >= remaining and (room > 0 or remaining == 1):
            name, parameter = left.pop(0)
            setattr(*_place(fragment, name), parameter)
            room -= parameter.numel()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # It is never sent, but islands must agree on it.
            setattr(*_place(fragments[0], name), parameter)
    for (owner, _), name in naming.buffers(model).items():
        # Share the dict of buffers itself, as a module may replace a buffer with another tensor.
        twin, _ = _place(fragments[0], name)
        twin._buffers = owner._buffers
        twin._non_persistent_buffers_set = owner._non_persistent_buffers_set
    return fragments


def _place(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor of this name, made if need be, and the name in there."""
    *parents, leaf = name.split(".")
    for parent in parents:
        if not hasattr(module, parent):
            module.add_module(parent, nn.Module())
        module = module.get_submodule(parent)
    return module, leaf
