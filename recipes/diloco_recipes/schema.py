"""The arms of a comparison: pooled training, dense DiLoCo, and each sparse rule."""

import ast
import ipaddress
import itertools
import json
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints
from urllib.parse import urlsplit

from msgspec import Meta

from diloco_recipes.errors import InputError
from diloco_sparse import Bucket, Dense, Pulse, TopK, Visible

LIGHTHOUSE_PORT = 29510


def split_address(address: str, default_port: int = LIGHTHOUSE_PORT) -> tuple[str, int]:
    """Parse `host`, `host:port`, `[::1]:port` or `http://host:port`."""
    try:
        parts = urlsplit(address if "//" in address else f"//{address}")
        if parts.hostname and parts.scheme in ("", "http") and parts.path in ("", "/"):
            parts.hostname.encode("idna")  # Sockets would raise a UnicodeError for this later.
            return parts.hostname, default_port if parts.port is None else parts.port
    except ValueError:
        pass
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


Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Momentum = Annotated[float, Meta(ge=0, lt=1)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Compressor = Literal["visible", "pulse", "dense", "topk"]
Fraction = Annotated[float, Meta(ge=0, le=1)]


@dataclass
class DataConfig:
    train: str | list[str] | None = None
    """Files, globs, folders or a dataset on the Hub. By default, the Python language reference."""
    held_out: str | list[str] | None = None
    """Data to measure the loss on. By default, a part of `train` that is never trained on."""
    held_out_sequences: Count | None = None
    """How many sequences the loss is measured on: 8, or in `compare` enough for its verdict."""
    seq_len: Annotated[int, Meta(ge=2)] = 128
    """Tokens in a sequence. Examples are packed end to end."""
    batch_size: Count = 1
    """Sequences in one rank's step."""
    mask_prompts: bool = False
    """Leave prompts, questions and all but a chat's last message out of the loss."""
    accumulate: Count = 1
    """Batches whose gradients add up to one step."""
    columns: dict[str, str] = field(default_factory=dict)
    """The columns to read, by their parts in a row, as in {prompt: query, completion: reply}."""
    config: str | None = None
    """The configuration of a dataset on the Hub."""
    split: str | None = None
    """The split of a dataset or a folder to train on. By default, `train`."""
    held_out_split: str | None = None
    """The split to measure the loss on: of `held_out`, or without that of `train`."""
    streaming: bool = False
    """Read and tokenize while training, and keep nothing on disk."""


@dataclass
class InnerConfig:
    lr: Positive = 1e-5
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """The decoupled weight decay."""
    clip: Positive | None = 1.0
    """The largest gradient norm."""
    warmup_rounds: Natural = 0
    """Rounds over which the learning rate rises to its peak."""
    schedule: Literal["constant", "cosine"] = "constant"
    """What the learning rate does after the warm-up."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` trains the hidden matrices with Muon, and the rest with AdamW."""
    betas: Annotated[list[Momentum], Meta(min_length=2, max_length=2)] = field(
        default_factory=lambda: [0.9, 0.999]
    )
    """AdamW's betas."""


@dataclass
class OuterConfig:
    optimizer: Literal["sgd"] | None = None
    """By default the library takes its own outer step. Any `outer` key selects SGD instead."""
    lr: Positive | None = None
    """SGD's learning rate: by default 0.7, or 1 under `topk`."""
    momentum: Momentum | None = None
    """SGD's Nesterov momentum: by default 0.9, or none under `topk`."""


@dataclass
class LoraConfig:
    rank: Count | None = None
    """With a rank, the model is frozen and LoRA adapters are trained."""
    alpha: Count | None = None
    """The adapters are scaled by `alpha / rank`. By default it is twice the rank."""
    targets: list[str] = field(default_factory=list)
    """How the names of the adapted modules end. By default, every linear layer but the head."""
    publish: Literal["adapter", "merged"] = "adapter"
    """What `publish` gets: the adapter alone, or the model with it merged in."""


@dataclass
class RlConfig:
    reward: str | None = None
    """`file.py:function` or `module:function`. With it the run is GRPO, and `data` has prompts."""
    group_size: Annotated[int, Meta(ge=2)] = 8
    """Answers sampled for each prompt."""
    answer_tokens: Count = 256
    """The length at which an answer is cut off."""
    temperature: Positive = 1.0
    """The sampling temperature for training. Held-out answers are greedy."""
    clip: Positive = 0.2
    """The clip range of the ratio between a token's probability and the sampler's."""
    staleness: Natural = 1
    """By how many rounds the weights that sample lag behind those that train."""
    workers: Count = 1
    """Rollout processes for each island."""
    rollout_prompts: Count = 16
    """Prompts that a worker answers at once."""
    train_prompts: Count = 1
    """Prompts in one backward pass, with their answers."""
    timeout: Annotated[float, Meta(gt=0, le=1e6)] = 600.0
    """Seconds to wait for a worker's answer, or for a round to be published."""


@dataclass
class PulseConfig:
    """The arguments of `Pulse`."""

    precision: str = Pulse().precision
    precision_by_name: dict[str, str] = field(default_factory=dict)


@dataclass
class VisibleConfig(PulseConfig):
    """The arguments of `Visible`."""

    max_bytes: float | None = None  # A float, so that 2e6 can be read.
    step_scale: float = Visible().step_scale


@dataclass
class TopKConfig:
    """The arguments of `TopK`."""

    k: int = TopK().k
    decay: float = TopK().decay


@dataclass
class SiteConfig:
    bucket: str | None = None
    """A store's URL or a shared folder. With it, this machine runs one island of `islands`."""
    lighthouse: str | None = None
    """A lighthouse's HOST:PORT, in place of a bucket, for sites on one private network."""
    island: str | None = None
    """Which of `islands` this machine is."""
    min_islands: Count | None = None
    """How many islands a round needs. By default, a majority."""
    grace: NonNegative = Bucket.grace
    """Seconds for which a round in a bucket waits for a live but late island."""
    lease: Annotated[float, Meta(ge=0.1, le=1e6)] = Bucket.lease
    """Seconds without a heartbeat in the bucket after which an island counts as gone."""
    snapshot_every: Count = Bucket.snapshot_every
    """The most syncs between two copies of the shared state in the bucket."""
    host: str | None = None
    """The address at which peers reach this machine. By default, the one facing the lighthouse."""
    port: Port = 29511
    """The port of torchft's Manager."""
    store_port: Port = 29512
    """The port of the TCPStore at which islands meet."""
    timeout: Positive = 30.0
    """Seconds after which a connection or a transfer counts as failed, and is tried again."""


@dataclass
class WandbConfig:
    project: str = "diloco-sparse"
    """The project to log to."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows WANDB_MODE, or else is online if you are logged in and wandb answers."""
    entity: str | None = None
    """The user or the team that owns the project."""
    group: str | None = None
    """The group of the islands' runs. By default, `name`."""
    tags: list[str] = field(default_factory=list)
    """Tags for each island's run."""


@dataclass
class Config:
    name: str | None = None
    """The run's folder under `output`, and its wandb group; sites must agree on it."""
    output: str = "runs"
    """The folder that holds the runs."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model: its name on the Hugging Face Hub, or its folder."""
    from_scratch: bool = False
    """Start from random weights. Then `model` needs only a config, and may be its JSON file."""
    text_only: bool | None = None
    """Of a multimodal model, keep only the part that reads text, as runs before 0.4 did."""
    tokenizer: str | None = None
    """A tokenizer's name or folder. By default, the model's."""
    islands: Count | list[str] = 2
    """How many islands there are, or their names."""
    ranks: Count = 1
    """How many processes each island has, with a GPU each if there are any."""
    parallel: Literal["fsdp", "ddp"] = "fsdp"
    """Whether an island's ranks shard the model, or each hold all of it."""
    rounds: Count = 5
    """How many times the whole model is synced."""
    sync_every: Count | list[Count] = 8
    """Inner steps in a round: one number, or one for each island."""
    compressor: Compressor = "visible"
    """The rule that picks what to send. The section of the same name has its settings."""
    compressors: list[Compressor] = field(default_factory=list)
    """For `compare`: several rules to compare, in place of `compressor`."""
    weight: Literal["equal", "tokens"] | None = None
    """How the islands' updates are weighted. By default, by the size of their shares of data."""
    balance_steps: bool = False
    """Whether a slow island takes fewer steps, so that it reaches each round with the fastest."""
    max_staleness: Natural | None = None
    """How many rounds an island's steps may miss and still count. By default, 4."""
    reject_outliers: bool = True
    """Whether to exclude an update that is far larger than its peers' and its own past ones."""
    fragments: Count = 1
    """How many parts the model is synced in, one after another."""
    fragment_sync_delay: Natural = 0
    """Inner steps that run while a fragment is on the wire."""
    fragment_update_alpha: Fraction = 0.0
    """The share of its own weights that an island keeps after a round."""
    seed: Seed = 0
    """Seeds the data order and dropout."""
    seeds: list[Seed] = field(default_factory=list)
    """For `compare`: several seeds for each arm, in place of `seed`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` gives each rank a GPU, if there are any."""
    backup_device: Literal["cpu", "cuda"] = "cpu"
    """Where the shared weights, the residual and any outer momentum are kept."""
    compute: Literal["auto", "bf16", "fp32"] = "auto"
    """The forward pass's precision. `auto` is BF16 if the hardware has it; in `compare`, FP32."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass, to save memory."""
    eval_every: Count = 1
    """Rounds between measurements of the held-out loss."""
    checkpoint_every: Count = 50
    """Rounds between checkpoints. A stop by a signal always saves one."""
    keep_checkpoint: bool = True
    """Whether `run` keeps a checkpoint at its end, from which more `rounds` can follow."""
    max_wait: Positive = 3600.0
    """Seconds that an island waits for a round before it saves its state and gives up."""
    key_file: str | None = None
    """The file with the key that seals all traffic, or `none`. By default, the environment's."""
    publish: str | None = None
    """A folder or a store's URL, to which every committed round is published as a patch."""
    publish_dtype: Literal["bf16", "fp8"] = "bf16"
    """`fp8` publishes a block-scaled FP8 checkpoint."""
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
        return self.compressor

    @property
    def island_names(self) -> list[str]:
        if isinstance(self.islands, int):
            return [f"island-{index}" for index in range(self.islands)]
        return self.islands

    @property
    def between_sites(self) -> bool:
        """Whether this machine is one site of several."""
        return self.site.bucket is not None or self.site.lighthouse is not None

    @property
    def local_islands(self) -> list[str]:
        """The names of the islands that this machine runs."""
        return self.island_names if self.site.island is None else [self.site.island]

    @property
    def metric(self) -> Literal["loss", "reward"]:
        """The held-out metric by which the run is judged."""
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

    def steps_per_round(self, island: int) -> int:
        return self.sync_every if isinstance(self.sync_every, int) else self.sync_every[island]

    def outer_settings(self) -> dict[str, Any] | None:
        """The arguments of the outer `torch.optim.SGD`, or None for the library's own step."""
        if self.outer == OuterConfig():
            return None
        # These are the DiLoCo paper's. Under top-k the residual plays the momentum's part.
        lr, momentum = (1.0, 0.0) if self.compressor == "topk" else (0.7, 0.9)
        if self.outer.momentum is not None:
            momentum = self.outer.momentum
        return {"lr": self.outer.lr or lr, "momentum": momentum, "nesterov": momentum > 0}

    def resolved(self) -> dict[str, Any]:
        """The settings as nested dicts, with the values that defaults of None stand for."""
        settings = asdict(self)
        if sgd := self.outer_settings():
            settings["outer"] = {"optimizer": "sgd", "lr": sgd["lr"], "momentum": sgd["momentum"]}
        settings["site"]["min_islands"] = self.min_islands
        settings["tokenizer"] = self.tokenizer or self.model
        if self.lora.rank is not None:
            settings["lora"]["alpha"] = self.lora.alpha or 2 * self.lora.rank
        return settings

    def rule(self, name: str) -> Visible | Pulse | Dense | TopK:
        """The compressor of that name, with its section's settings."""
        rules: dict[str, Any] = {"visible": Visible, "pulse": Pulse, "topk": TopK}
        return rules[name](**vars(getattr(self, name))) if name in rules else Dense()


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config, or a section of one, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in vars(config).items():
        if is_dataclass(value):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def type_of(key: str) -> Any:
    """The type of the setting or the section with this dotted key. That of "" is `Config`."""
    section, _, name = key.rpartition(".")
    return get_type_hints(type_of(section), include_extras=True)[name] if key else Config


def describe_keys() -> Iterator[tuple[str, str, str]]:
    """Each key, its default and its meaning, which is the docstring below it in this file."""
    meanings = {}
    for section in ast.parse(Path(__file__).read_bytes()).body:
        if isinstance(section, ast.ClassDef):
            meanings[section.name, ""] = ast.get_docstring(section) or ""
            for pair in itertools.pairwise(section.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        meanings[section.name, name] = text
    for key, default in flatten(Config()).items():
        path, _, name = key.rpartition(".")
        owner = type_of(path).__name__
        shown = default if isinstance(default, str) else json.dumps(default)
        yield key, shown, meanings.get((owner, name), meanings[owner, ""])


@dataclass
class Pooled(Config):
    """The settings of one optimizer that trains on the batches of all islands.

    It is a lone island with no compression, so its rounds leave its weights as they are.
    """

    pool: list[int] = field(default_factory=list)
    """The steps in a round of each island whose batches it takes."""

    @property
    def arm(self) -> str:
        return "pooled"

    @classmethod
    def of(cls, config: Config) -> "Pooled":
        pool = [config.steps_per_round(index) for index in range(len(config.island_names))]
        return replace(
            cls(**vars(config), pool=pool),
            islands=1,
            sync_every=pool[0],
            compressor="dense",
            outer=OuterConfig(),
            weight="equal",
            balance_steps=False,
            fragments=1,
            fragment_sync_delay=0,
            fragment_update_alpha=0.0,
        )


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
