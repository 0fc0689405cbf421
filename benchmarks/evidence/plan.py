"""What is compared: the regimes, and the arms in each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from diloco_sparse import Visible

GSM8K = "data.train=data/train.jsonl data.held_out=data/test.jsonl"
SHAKESPEARE = "data.train=data/shakespeare.txt"
SHORT = "compute=fp32 rounds=12 sync_every=8 data.seq_len=128"
DECAY = "inner.schedule=cosine"


@dataclass(frozen=True)
class Llama:
    """A byte-level model with random weights."""

    width: int
    layers: int


@dataclass(frozen=True)
class Regime:
    name: str
    model: "str | Llama | Regime"
    """A name on the Hub, or random weights, or what another regime's dense run ends with."""
    lr: float
    settings: str
    """As on the command line of `diloco-sparse run`."""
    seeds: int = 1
    """For `dense` and the default. The other arms have one, ..."""
    topk_seeds: int = 1
    """... but for `topk` at the rates that did best with that one."""
    steps: tuple[float, ...] = (2,)
    """Multiples of the default's step."""
    visible_rates: tuple[tuple[float, float, float], ...] = ()
    """The inner and the outer rate, and the momentum: as `topk` is tuned, so may `visible` be."""
    budget: int | None = None
    """A `max_bytes` that holds those runs to the default's bytes, as higher rates send more."""
    adaptive: bool = False
    """Whether the adaptive rule runs."""
    peers: bool = True
    """Whether `pulse` and `topk` run."""
    topk_rates: tuple[tuple[float, float], ...] = ((3e-5, 3), (1e-4, 3), (3e-4, 3), (1e-3, 3))
    """The inner and the outer rate. They must make up for having no momentum."""


SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
LARGE = f"{SHORT} data.held_out_sequences=48"
BASE = Regime(
    "base",
    Llama(width=256, layers=4),  # 3.0M weights.
    2e-3,
    f"{SHAKESPEARE} {DECAY} islands=1 rounds=10 sync_every=50 inner.warmup_rounds=1 "
    "compute=fp32 outer.lr=1 outer.momentum=0 data.seq_len=128 data.batch_size=8",
)

PRETRAIN = Regime(
    "pretrain",
    Llama(width=128, layers=4),  # 0.8M weights.
    1e-3,
    f"{SHAKESPEARE} {DECAY} rounds=150 sync_every=8 inner.warmup_rounds=10 "
    "compute=fp32 data.seq_len=64 data.batch_size=8 data.held_out_sequences=512",
    steps=(),
    peers=False,
)

REGIMES = [
    Regime(
        "finetune",
        SMOL,
        1e-5,
        f"{GSM8K} {LARGE}",
        visible_rates=((1e-4, 0.4, 0.6),),
        budget=250_000,
        steps=(),
        topk_rates=((3e-4, 3),),
    ),
    Regime(
        "finetune-gpt2",
        GPT2,
        1e-5,
        f"{SHAKESPEARE} {LARGE}",
        visible_rates=((3e-5, 0.7, 0.9), (1e-4, 0.4, 0.6)),
        budget=280_000,
    ),
    Regime(
        "lora",
        GPT2,
        2e-4,
        f"{SHAKESPEARE} {LARGE} lora.rank=16",
        visible_rates=((1e-3, 0.7, 0.9), (1e-3, 0.4, 0.6)),
        topk_rates=((6e-4, 3), (2e-3, 3)),
    ),
    PRETRAIN,
    Regime(
        "pretrain-tuned",
        PRETRAIN.model,
        3e-3,
        f"{PRETRAIN.settings} outer.lr=0.4 outer.momentum=0.6",
        seeds=3,
        topk_seeds=3,
        steps=(0.5, 2),
        topk_rates=((1e-3, 1), (3e-3, 1), (3e-3, 2)),
    ),
    *(
        Regime(
            f"pretrain-{rounds}x{steps}",
            Llama(width=96, layers=2),  # 0.24M weights.
            2e-3,
            f"{data} {DECAY} rounds={rounds} sync_every={steps} outer.momentum={momentum} "
            f"inner.warmup_rounds={rounds // 20} eval_every={rounds // 4} compute=fp32 "
            "data.seq_len=64 data.batch_size=8 data.held_out_sequences=512",
            steps=(),
            peers=False,
            adaptive=True,
        )
        for rounds, steps, momentum, data in (
            (20, 100, 0.9, SHAKESPEARE),
            (60, 30, 0.6, GSM8K),
            (300, 8, 0.6, SHAKESPEARE),
        )
    ),
    Regime("grpo", SMOL, 1e-6, "grpo", seeds=3, topk_rates=((3e-6, 3), (3e-5, 3))),
    *(
        Regime(
            f"islands-{count}",
            BASE,
            1e-5,
            f"{GSM8K} {SHORT} islands={count} data.batch_size=2 data.held_out_sequences=160",
            steps=(),
            peers=False,
        )
        for count in (2, 4, 8, 16)
    ),
]


@dataclass(frozen=True)
class Arm:
    name: str
    settings: str
    seeds: int = 1
    rates: str = ""
    """Arms of one name differ in these, and the best stands for them all."""


DENSE, DEFAULT = Arm("dense", "compressor=dense"), Arm("visible", "compressor=visible")


def baselines(regime: Regime) -> list[Arm]:
    return [Arm(arm.name, arm.settings, regime.seeds) for arm in (DENSE, DEFAULT)]


def rivals(regime: Regime, default_share: float | None) -> Iterator[Arm]:
    """`default_share` is the default's bytes over dense's, if it has run."""
    default = Visible()
    for times in regime.steps:
        step = f"visible.spacings={times * default.spacings}"
        step += f" visible.displacements={times * default.displacements}"
        yield Arm(f"visible-x{times:g}", f"{DEFAULT.settings} {step}")
    if regime.adaptive:
        yield Arm("visible-adaptive", f"{DEFAULT.settings} visible.adaptive=true")
    capped = f"visible.max_bytes={regime.budget or 'null'}"
    for inner, outer, momentum in regime.visible_rates:
        settings = f"{capped} inner.lr={inner} outer.lr={outer} outer.momentum={momentum}"
        rates = f"lr {inner:g}, outer {outer:g} and {momentum:g}"
        yield Arm("visible-tuned", f"{DEFAULT.settings} {settings}", rates=rates)
    if not regime.peers:
        return
    yield Arm("pulse", "compressor=pulse")
    for inner, outer in regime.topk_rates if default_share else ():
        k = matching_k(default_share)
        settings = f"compressor=topk topk.k={k} inner.lr={inner} outer.lr={outer} outer.momentum=0"
        yield Arm(f"topk-{k}", settings, rates=f"lr {inner:g}, outer {outer:g}")


def matching_k(share: float) -> int:
    """The k that sends about this share of FP32. They are few, so that runs are used again."""

    def share_of(k: int) -> float:
        bits = math.log2(math.e * 4096 / k) + 2  # A position, and a value.
        return k / 4096 * bits / 32

    ladder = sorted(first * 2**power for first in (1, 3) for power in range(11))
    return min(ladder, key=lambda k: abs(math.log(share_of(k) / share)))
