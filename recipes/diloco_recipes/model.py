"""Loads a Hugging Face model with its adapters, and splits it into shards and fragments."""

import multiprocessing
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from diloco_recipes import template
from diloco_recipes.errors import InputError, one_line
from diloco_recipes.schema import Config
from diloco_sparse import naming
from diloco_sparse.patches import processor_files

_NO_TOKENIZER = "has no tokenizer; name one with tokenizer=..."
_ROUTERS = "Llama4Router", "PhimoeTopKRouter"
"""They are linear layers that return several tensors, so peft would wrap them and then fail."""


def load_tokenizer(name: str, key: str = "model") -> PreTrainedTokenizerBase:
    tokenizer = _load(AutoTokenizer, name, key)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one.
        raise InputError(f"{key}={name} {_NO_TOKENIZER}")
    return cast(PreTrainedTokenizerBase, tokenizer)


def build_tokenizer(config: Config) -> PreTrainedTokenizerBase:
    key = "model" if config.tokenizer is None else "tokenizer"
    return load_tokenizer(getattr(config, key), key)


def load_model(
    name: str, dtype: torch.dtype | str = torch.float32, *, text_only: bool | None = None
) -> PreTrainedModel:
    """Load a model, by default in FP32: most fine-tuning steps would round away in BF16."""
    source = _load(AutoConfig, name)
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(source), None)
    if causal:
        # Of some multimodal models, the causal class would load only the part that reads text.
        wrapped = causal.config_class is source.sub_configs.get("text_config")
        whole = wrapped and not text_only and causal.__name__ not in (source.architectures or ())
    else:  # Others have no such class. They will do, unless a token sees those that follow it.
        sees_ahead = getattr(source.get_text_config(), "use_bidirectional_attention", False)
        whole = hasattr(source, "vision_config") and not (sees_ahead or source.is_encoder_decoder)
    auto = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
    return cast(PreTrainedModel, _load(auto, name, dtype=dtype))


def stop_tokens(own: list[int] | int | None, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    learned = template.stop_tokens(tokenizer) if tokenizer.eos_token else []
    ends = [*(own if isinstance(own, list) else [own]), *map(tokenizer.get_vocab().get, learned)]
    return [token for token in dict.fromkeys(ends) if token is not None]


def build_model(config: Config) -> nn.Module:
    """The run's initial model, on the host, with its LoRA adapters if it has any."""
    load = partial(load_model, config.model, text_only=config.text_only)
    model = _random_model(config) if config.from_scratch else load()
    # Generation must also stop at the tokens that the model will learn to end with.
    own = None if config.from_scratch else model.generation_config.eos_token_id
    ends = stop_tokens(own, build_tokenizer(config))
    model.generation_config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    if config.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return cast(nn.Module, model if config.lora.rank is None else add_adapters(model, config))


def _random_model(config: Config) -> Any:
    """The model's architecture with new weights. They are seeded, so all islands start alike."""
    architecture = _load(AutoConfig, config.model)
    torch.manual_seed(config.seed)
    try:
        return transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.float32)
    except Exception as error:
        raise InputError(f"model={config.model} cannot be built: {one_line(error)[:300]}") from None


def distribute_model(
    model: nn.Module, config: Config, device: torch.device, ranks: dist.ProcessGroup | None
) -> nn.Module:
    """Moves the model to the island's devices, and returns what a training step must call."""
    if ranks is None:
        return model.to(device)
    if config.parallel == "ddp":
        # This option also keeps the buckets as they are. Otherwise a process's first step would
        # add the gradients up in another order, and a resumed run would differ in its last bits.
        return nn.parallel.DistributedDataParallel(
            model.to(device), process_group=ranks, find_unused_parameters=True
        )
    mesh = DeviceMesh.from_group(ranks, device.type)
    kinds = getattr(model, "_no_split_modules", None) or ()
    blocks = [module for module in model.modules() if type(module).__name__ in kinds]
    for module in (*reversed(blocks), model):
        # Reshard the root too, or it would keep its full weights after an evaluation.
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def router_weight(model: Any) -> float:
    """How much the balancing loss of a mixture of experts counts. It is 0 for other models."""
    routes = any("experts" in name or "router" in name for name, _ in model.named_parameters())
    holder = model if hasattr(model, "router_aux_loss_coef") else model.config.get_text_config()
    weight = getattr(holder, "router_aux_loss_coef", getattr(holder, "aux_loss_coef", 0))
    return float(weight) if routes else 0


def balancing_loss(model: Any, output: Any, mask: Any = None) -> torch.Tensor | float:
    """The routers' loss in a pass that gave their logits. transformers leaves out Llama 4's."""
    if "aux_loss" in output or not output.get("router_logits"):
        return cast(torch.Tensor | float, output.get("aux_loss", 0))
    logits, chosen = output.router_logits, model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].shape[-1], chosen, mask)


class ModelSize(NamedTuple):
    weights: int
    trained: int


def check_model(config: Config) -> ModelSize:
    """Downloads the model once for all islands, and refuses settings that it cannot meet."""
    if config.from_scratch:
        with torch.device("meta"):
            model = _random_model(config)
    else:
        model = load_model(config.model, "auto", text_only=config.text_only)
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
    if config.lora.rank is not None:
        model = add_adapters(model, config)
    if config.fragments > (count := len(trainable(model))):
        raise InputError(f"fragments={config.fragments}: only {count} tensors are trained")
    return ModelSize(weights, sum(parameter.numel() for parameter in trainable(model)))


def check_devices(config: Config, ranks_here: int) -> None:
    if pick_device(config, 0).type == "cpu":
        if config.backup_device == "cuda":
            raise InputError("backup_device=cuda: this run trains on the CPU")
    elif ranks_here > (count := torch.cuda.device_count()):
        raise InputError(f"ranks={config.ranks}: each needs a GPU, and torch sees {count} here")


def _load(auto: Any, name: str, key: str = "model", **options: Any) -> Any:
    """Call `from_pretrained`, and turn its errors into one line that names the setting."""
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.exists():
        raise InputError(f"{key}={name}: no such folder")
    if key == "model" and path.is_dir() and not (path / "config.json").exists():
        hint = f"; did you mean {path / 'model'}?" if (path / "model").is_dir() else ""
        raise InputError(f"model={name}: the folder has no config.json{hint}")
    if path.exists() or multiprocessing.parent_process():  # Only the command shows a download.
        transformers.logging.disable_progress_bar()
    try:
        source = str(path) if path.exists() else name
        return auto.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:
        if auto is AutoTokenizer and path.exists() and not any(path.glob("tokenizer*")):
            raise InputError(f"{key}={name} {_NO_TOKENIZER}") from error
        raise InputError(f"{key}={name} cannot be loaded: {one_line(error)[:300]}") from error


def pick_device(config: Config, slot: int) -> torch.device:
    """The device of this machine's `slot`-th process."""
    if config.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", slot % torch.cuda.device_count())
    if config.device == "cuda":
        raise InputError("device=cuda: torch sees no GPU here")
    return torch.device("cpu")


def uses_bf16(config: Config, device: torch.device) -> bool:
    """Whether to compute in BF16. `auto` needs hardware support, as emulation is very slow."""
    if config.compute != "auto":
        return config.compute == "bf16"
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU.
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def autocast(config: Config, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, uses_bf16(config, device))


def split_model(model: nn.Module, count: int) -> list[nn.Module]:
    """Split the parameters into `count` consecutive fragments of similar size.

    The tensors keep the model's names. The first fragment also holds the buffers and frozen
    weights.
    """
    if count == 1:
        return [model]
    left = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    fragments: list[nn.Module] = []
    for remaining in range(count, 0, -1):
        fragment = nn.Module()
        room = sum(parameter.numel() for _, parameter in left) / remaining
        while len(left) >= remaining and (room > 0 or remaining == 1):
            name, parameter = left.pop(0)
            setattr(*_place(fragment, name), parameter)
            room -= parameter.numel()
        fragments.append(fragment)
    for name, parameter in model.named_parameters():
        # A frozen weight is never sent, but islands must agree on it.
        if not parameter.requires_grad:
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


def add_adapters(model: Any, config: Config) -> Any:
    """Freeze the model and add adapters. They are seeded, so all islands start alike."""
    import peft

    lora = config.lora
    assert lora.rank is not None
    routers = [name for name, each in model.named_modules() if type(each).__name__ in _ROUTERS]
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=lora.targets or "all-linear",
        exclude_modules=routers or None,
    )
    torch.manual_seed(config.seed)
    try:
        with warnings.catch_warnings():
            # peft corrects that setting itself.
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("ignore", ".*ensure_weight_tying")  # The merge unties them.
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"lora.targets={lora.targets}: {one_line(error)[:300]}") from None
