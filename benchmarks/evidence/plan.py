"""What is compared: the regimes, and the arms in each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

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
    """For `dense` and the default."""
    other_seeds: int = 1
    steps: tuple[float, ...] = (0.5, 2)
    """Multiples of the default's step."""
    peers: bool = True
    """Whether `pulse` and `topk` run."""
    topk_k: tuple[int, ...] = ()
    """Beside the k that sends about as much as the default did."""
    topk_rates: tuple[tuple[float, float], ...] = ((3, 3), (10, 3))
    """The multiple of `lr`, and the outer rate. They must make up for having no momentum."""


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
    seeds=3,
    topk_rates=((1, 1), (3, 1), (3, 2)),
)
TUNED = f"{PRETRAIN.settings} outer.lr=0.4 outer.momentum=0.6"
"""The usual outer settings are too bold for so short a run, and `topk` has its own tuned too."""

REGIMES = [
    Regime("finetune", SMOL, 1e-5, f"{GSM8K} {LARGE}"),
    Regime("finetune-gpt2", GPT2, 1e-5, f"{SHAKESPEARE} {LARGE}"),
    Regime("lora", GPT2, 2e-4, f"{SHAKESPEARE} {LARGE} lora.rank=16"),
    PRETRAIN,
    replace(PRETRAIN, name="pretrain-tuned", lr=3e-3, settings=TUNED, seeds=1, topk_rates=()),
    Regime("grpo", SMOL, 1e-6, "grpo", seeds=3, topk_rates=((3, 3),)),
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
    seeds, default = regime.other_seeds, Visible()
    for times in regime.steps:
        step = f"visible.spacings={times * default.spacings}"
        step += f" visible.displacements={times * default.displacements}"
        yield Arm(f"visible-x{times:g}", f"{DEFAULT.settings} {step}", seeds)
    if not regime.peers:
        return
    yield Arm("pulse", "compressor=pulse", seeds)
    matched = [matching_k(default_share)] if default_share else []
    for k in sorted({*matched, *regime.topk_k}):
        for times, outer in regime.topk_rates:
            inner = f"{times * regime.lr:g}"
            settings = f"compressor=topk topk.k={k} inner.lr={inner} outer.lr={outer}"
            yield Arm(f"topk-{k}", settings, seeds, f"lr {inner}, outer {outer:g}")


def matching_k(share: float) -> int:
    """The k that sends about this share of FP32. They are few, so that runs are used again."""

    def share_of(k: int) -> float:
        bits = math.log2(math.e * 4096 / k) + 2  # A position, and a value.
        return k / 4096 * bits / 32

    ladder = sorted(first * 2**power for first in (1, 3) for power in range(11))
    return min(ladder, key=lambda k: abs(math.log(share_of(k) / share)))
