"""The commands' settings: each key's type, default and meaning, and what follows from them."""

import ipaddress
import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import Field, asdict, dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from diloco_recipes.errors import InputError
from diloco_sparse import Bucket, Dense, Pulse, TopK, Visible

# ruff: noqa: RUF009
Count = Annotated[int, Meta(ge=1)]
Plural = Annotated[int, Meta(ge=2)]
Natural = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Momentum = Annotated[float, Meta(ge=0, lt=1)]
Betas = Annotated[list[Momentum], Meta(min_length=2, max_length=2)]
Timeout = Annotated[float, Meta(gt=0, le=1e6)]
Lease = Annotated[float, Meta(ge=0.1, le=1e6)]
Address = tuple[str, int]
Files = str | list[str] | None
Compressor = Literal["visible", "pulse", "dense", "topk"]


def key(default: object, meaning: str) -> Any:
    return field(default_factory=lambda: copy(default), metadata={"meaning": meaning})


@dataclass
class DataConfig:
    train: Files = key(None, "Name files, globs, folders or Hub datasets; null is Python's manual.")
    held_out: Files = key(None, "Measure the loss on this data, or else on a part of `train`.")
    held_out_sequences: Count | None = key(None, "Hold out this many, or 8; `compare` takes more.")
    seq_len: Plural = key(128, "Allow this many tokens in a sequence, or in an RL prompt.")
    batch_size: Count = key(1, "Give each rank this many sequences, or in RL prompts, at once.")
    mask_prompts: bool = key(False, "Learn only from a pair's answer or a chat's last message.")
    accumulate: Count = key(1, "Add up the gradients of this many batches for each step.")
    columns: dict[str, str] = key({}, "Read these columns, as in `{prompt: ask, completion: say}`.")
    config: str | None = key(None, "Load this configuration of a dataset on the Hub.")
    split: str | None = key(None, "Train on this split of a dataset or a folder, or else `train`.")
    held_out_split: str | None = key(None, "Hold out this split of `held_out`, or else of `train`.")
    streaming: bool = key(False, "Read and tokenize while training, and keep nothing on disk.")


@dataclass
class InnerConfig:
    lr: Positive = key(1e-5, "Set the peak learning rate, as you would for one machine.")
    weight_decay: NonNegative = key(0.0, "Set the decoupled weight decay.")
    clip: Positive | None = key(1.0, "Clip the gradient to this norm, unless it is null.")
    warmup_rounds: Natural = key(0, "Raise the learning rate to its peak over this many rounds.")
    schedule: Literal["constant", "cosine"] = key("constant", "Use `cosine` to decay the rate.")
    optimizer: Literal["adamw", "muon"] = key("adamw", "Use `muon` for Muon on hidden matrices.")
    betas: Betas = key([0.9, 0.999], "Set AdamW's betas.")


@dataclass
class OuterConfig:
    optimizer: Literal["sgd"] | None = key(None, "Use `sgd`, which any `outer` key also selects.")
    lr: Positive | None = key(None, "Set SGD's learning rate; null is 0.7, or 1 under `topk`.")
    momentum: Momentum | None = key(None, "Set Nesterov momentum; null is 0.9, or 0 under `topk`.")


@dataclass
class LoraConfig:
    rank: Count | None = key(None, "Freeze the model, and train LoRA adapters of this rank.")
    alpha: Count | None = key(None, "Scale the adapters by `alpha / rank`; null is twice the rank.")
    targets: list[str] = key([], "Adapt modules whose names end so, or else all linear layers.")
    publish: Literal["adapter", "merged"] = key("adapter", "Use `merged` to publish all weights.")
    fp32_base: bool | None = key(None, "Hold the frozen model in FP32, even where BF16 is exact.")


@dataclass
class RlConfig:
    reward: str | None = key(None, "Train by GRPO on this `file.py:function` or `module:function`.")
    group_size: Plural = key(8, "Sample this many answers to each prompt.")
    answer_tokens: Count = key(256, "Cut an answer off after this many tokens.")
    temperature: Positive = key(1.0, "Sample at this temperature; held-out answers are greedy.")
    clip: Positive = key(0.2, "Set PPO's clip range, around the sampler's probabilities.")
    staleness: Natural = key(1, "Sample from weights that are this many rounds old.")
    workers: Count = key(1, "Start this many rollout workers for each island, on the next GPUs.")
    rollout_prompts: Count = key(16, "Answer this many prompts at once; samples change with it.")
    train_prompts: Count = key(1, "Put this many prompts and their answers in one backward pass.")
    timeout: Timeout = key(600.0, "Wait this many seconds for a worker or for a publication.")


@dataclass
class PulseConfig:
    precision: str = key(Pulse().precision, "Name the precision in which the weights will be used.")
    precision_by_name: dict[str, str] = key({}, "Map globs of parameter names to other precisions.")


@dataclass
class VisibleConfig(PulseConfig):
    max_bytes: float | None = key(None, "Cap the bytes that an island sends in a sync, as in 2e6.")
    step_scale: float = key(Visible().step_scale, "Scale the step sizes; smaller ones send more.")


@dataclass
class TopKConfig:
    k: int = key(TopK().k, "Send this many entries of each 64 x 64 tile.")
    decay: float = key(TopK().decay, "Multiply the residual by this in each round.")


@dataclass
class SiteConfig:
    bucket: str | None = key(None, "Meet other sites at this s3://, az:// or gs:// URL, or folder.")
    lighthouse: str | None = key(None, "Meet sites of one private network at this HOST:PORT.")
    island: str | None = key(None, "Train this one of `islands` on this machine.")
    min_islands: Count | None = key(None, "Require this many for a round; null is a majority.")
    grace: NonNegative = key(Bucket.grace, "Wait this many seconds in a bucket for a late island.")
    lease: Lease = key(Bucket.lease, "Count an island as gone after this many silent seconds.")
    snapshot_every: Count = key(Bucket.snapshot_every, "Allow this many syncs between snapshots.")
    host: str | None = key(None, "Give peers this address, or else the one facing the lighthouse.")
    port: Port = key(29511, "Run torchft's Manager on this port; 0 takes any free one.")
    store_port: Port = key(29512, "Run the islands' TCPStore on this port; 0 takes any free one.")
    timeout: Positive = key(30.0, "Try a connection or a transfer again after this many seconds.")


@dataclass
class WandbConfig:
    project: str = key("diloco-sparse", "Log to this project.")
    mode: Literal["auto", "online", "offline", "disabled"] = key(
        "auto", "Log `online`, `offline` or not (`disabled`); `auto` follows WANDB_MODE or a login."
    )
    entity: str | None = key(None, "Name the user or the team that owns the project.")
    group: str | None = key(None, "Group the islands' runs under this, or else under `name`.")
    tags: list[str] = key([], "Give each island's run these tags.")


@dataclass
class Config:
    name: str | None = key(None, "Name the run's folder, by which it resumes; sites must agree.")
    output: str = key("runs", "Keep the runs in this folder.")
    model: str = key("HuggingFaceTB/SmolLM2-135M-Instruct", "Load this Hub model or folder.")
    from_scratch: bool = key(False, "Start from random weights; `model` may then be a config file.")
    text_only: bool | None = key(None, "Keep only the part of a multimodal model that reads text.")
    tokenizer: str | None = key(None, "Load the tokenizer by this name or folder, not the model's.")
    islands: Count | list[str] = key(2, "Give the number of islands, or a list of their names.")
    ranks: Count = key(1, "Run this many processes in each island, one for each GPU.")
    parallel: Literal["fsdp", "ddp"] = key("fsdp", "Use `ddp` to give every rank the whole model.")
    rounds: Count = key(5, "Sync the whole model this many times; a resumed `run` may raise it.")
    sync_every: Count | list[Count] = key(8, "Set a round's inner steps, or list each island's.")
    compressor: Compressor = key("visible", "Compress by `visible`, `pulse`, `dense` or `topk`.")
    compressors: list[Compressor] = key([], "Give `compare` these rules in place of `compressor`.")
    weight: Literal["equal", "tokens"] | None = key(
        None, "Weight the islands' updates as `equal`, by `tokens`, or else by their data's size."
    )
    balance_steps: bool = key(False, "Let a slow island take fewer steps, so that it keeps up.")
    max_staleness: Natural | None = key(None, "Drop steps that miss more than this many rounds.")
    reject_outliers: bool = key(True, "Exclude an update far larger than its peers' and its past.")
    fragments: Count = key(1, "Sync the model in this many parts; it must divide `sync_every`.")
    fragment_sync_delay: Natural | None = key(None, "Train this many steps during a round.")
    fragment_update_alpha: Fraction = key(0.0, "Keep this share of an island's own weights.")
    seed: Seed = key(0, "Seed the data order, dropout, sampling and random weights.")
    seeds: list[Seed] = key([], "Give `compare` these seeds in place of `seed`.")
    device: Literal["auto", "cpu", "cuda"] = key("auto", "Set it, or try CUDA, MPS, then CPU.")
    backup_device: Literal["auto", "cpu", "cuda"] = key("auto", "Keep sync state on this device.")
    compute: Literal["auto", "bf16", "fp32"] = key(
        "auto", "Autocast to `bf16` or keep `fp32`; `auto` follows the hardware; compare uses FP32."
    )
    activation_checkpointing: bool = key(False, "Recompute activations, to save memory.")
    eval_every: Count = key(1, "Measure the held-out loss or reward after this many rounds.")
    checkpoint_every: Count = key(50, "Save after this many rounds, and when a signal stops a run.")
    keep_checkpoint: bool = key(True, "Keep a checkpoint at the end, so more rounds can follow.")
    max_wait: Positive = key(3600.0, "Wait this many seconds for a round, then save and give up.")
    key_file: str | None = key(None, "Seal with this key, or `none`; null takes the environment's.")
    publish: str | None = key(None, "Publish each round as a patch to this folder or store URL.")
    publish_dtype: Literal["bf16", "fp8"] = key("bf16", "Use `fp8` to publish block-scaled FP8.")
    data: DataConfig = field(default_factory=DataConfig)
    inner: InnerConfig = field(default_factory=InnerConfig)
    outer: OuterConfig = field(default_factory=OuterConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    rl: RlConfig = field(default_factory=RlConfig)
    visible: VisibleConfig = field(default_factory=VisibleConfig)
    pulse: PulseConfig = field(default_factory=PulseConfig)
    topk: TopKConfig = field(default_factory=TopKConfig)
    site: SiteConfig = field(default_factory=SiteConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def arm(self) -> str:
        """What this run is called in a comparison."""
        return "pooled" if isinstance(self, Pooled) else self.compressor

    @property
    def island_names(self) -> list[str]:
        if isinstance(self.islands, int):
            return [f"island-{index}" for index in range(self.islands)]
        return self.islands

    @property
    def between_sites(self) -> bool:
        return self.site.bucket is not None or self.site.lighthouse is not None

    @property
    def is_sharded(self) -> bool:
        return self.ranks > 1 and self.parallel == "fsdp"

    @property
    def local_islands(self) -> list[str]:
        return self.island_names if self.site.island is None else [self.site.island]

    @property
    def metric(self) -> Literal["loss", "reward"]:
        return "loss" if self.rl.reward is None else "reward"

    @property
    def min_islands(self) -> int:
        """How many islands a round needs. A local run needs all, so that it is reproducible."""
        count = len(self.island_names)
        return (self.site.min_islands or count // 2 + 1) if self.between_sites else count

    @property
    def last_round(self) -> int:
        """The run's last round as `SparseDiLoCo.round` counts: each fragment's sync is one."""
        return self.rounds * self.fragments

    @property
    def delay(self) -> int:
        """By default rounds overlap a step, where that is known to keep the loss."""
        if self.fragment_sync_delay is not None:
            return self.fragment_sync_delay
        fits = all(self.steps_per_round(i) > self.fragments for i in range(len(self.island_names)))
        keeps_loss = self.max_staleness != 0 and not (self.outer_settings() or self.rl.reward)
        return int(fits and keeps_loss)

    def steps_per_round(self, island: int) -> int:
        return self.sync_every if isinstance(self.sync_every, int) else self.sync_every[island]

    def outer_settings(self) -> dict[str, Any] | None:
        """The arguments of the outer `torch.optim.SGD`, or None for the library's own step."""
        if self.outer == OuterConfig():
            return None
        # These are the DiLoCo paper's. Under top-k the residual plays the momentum's part.
        lr, momentum = (1.0, 0.0) if self.compressor == "topk" else (0.7, 0.9)
        momentum = momentum if self.outer.momentum is None else self.outer.momentum
        return {"lr": self.outer.lr or lr, "momentum": momentum, "nesterov": momentum > 0}

    def resolved(self) -> dict[str, Any]:
        """The settings as nested dicts, with the values that defaults of None stand for."""
        settings = asdict(self)
        if sgd := self.outer_settings():
            settings["outer"] = {"optimizer": "sgd", "lr": sgd["lr"], "momentum": sgd["momentum"]}
        settings["site"]["min_islands"] = self.min_islands
        settings["fragment_sync_delay"] = self.delay
        settings["tokenizer"] = self.tokenizer or self.model
        if self.lora.rank is not None:
            settings["lora"]["alpha"] = self.lora.alpha or 2 * self.lora.rank
        return settings

    def rule(self, name: str) -> Visible | Pulse | Dense | TopK:
        """The compressor of that name, with its section's settings."""
        rules: dict[str, Any] = {"visible": Visible, "pulse": Pulse, "topk": TopK}
        return rules[name](**vars(getattr(self, name))) if name in rules else Dense()


@dataclass
class Pooled(Config):
    """One optimizer on the batches of all islands: a lone island, whose rounds change nothing."""

    pool: list[int] = key([], "Take the batches of islands with these steps in a round.")

    @classmethod
    def of(cls, config: Config) -> "Pooled":
        pool = [config.steps_per_round(index) for index in range(len(config.island_names))]
        alone = replace(config, islands=1, sync_every=pool[0], weight="equal", balance_steps=False)
        whole = replace(alone, fragments=1, fragment_sync_delay=0, fragment_update_alpha=0.0)
        return cls(**vars(replace(whole, compressor="dense", outer=OuterConfig())), pool=pool)


def arms_of(config: Config) -> list[Config]:
    """The settings of each arm, in the order of training. Each seed begins with pooled."""
    sparse: list[Compressor] = [name for name in config.compressors if name != "dense"]
    sparse = sparse or [config.compressor]
    arms: list[Config] = []
    for seed in config.seeds or [config.seed]:
        common = replace(config, seed=seed, compressors=sparse, keep_checkpoint=False, publish=None)
        dense = replace(common, compressor="dense", outer=replace(config.outer, optimizer="sgd"))
        arms += [Pooled.of(common), dense, *(replace(common, compressor=name) for name in sparse)]
    arms[-1].publish = config.publish  # A store belongs to one run.
    return arms


def keys(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Each dotted key, with its field."""
    for each in fields(section):
        name = prefix + each.name
        yield from keys(each.type, f"{name}.") if is_dataclass(each.type) else [(name, each)]


def flatten(config: Config) -> dict[str, Any]:
    return {name: attrgetter(name)(config) for name, _ in keys(config)}


def describe_keys() -> Iterator[tuple[str, str, str]]:
    """Each key, its default as it would be typed, and its meaning."""
    for (name, each), default in zip(keys(), flatten(Config()).values(), strict=True):
        typed = default if isinstance(default, str) else json.dumps(default)
        yield name, typed, each.metadata["meaning"]


def split_address(address: str, default_port: int = 29510) -> Address:
    """Parse `host`, `host:port`, `[::1]:port` or `http://host:port`."""
    with suppress(ValueError):
        parts = urlsplit(address if "//" in address else f"//{address}")
        if parts.hostname and parts.scheme in ("", "http") and parts.path in ("", "/"):
            parts.hostname.encode("idna")  # Sockets would raise a UnicodeError for this later.
            return parts.hostname, default_port if parts.port is None else parts.port
    raise InputError(f"{address}: expected HOST:PORT, such as 10.0.0.4:{default_port}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether a host resolves, and only to loopback addresses."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
