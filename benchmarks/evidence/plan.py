"""What is compared: the regimes, and the arms in each."""

from dataclasses import dataclass

GSM8K = "data.train=data/train.jsonl data.held_out=data/test.jsonl"
SHAKESPEARE = "data.train=data/shakespeare.txt"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
UNSEEN = "openai-community/gpt2"
"""It had no part in the choice of the default, and nor had any regime with "unseen" in its name."""


@dataclass(frozen=True)
class Llama:
    """A byte-level model with random weights."""

    width: int
    layers: int


@dataclass(frozen=True)
class Arm:
    name: str
    settings: str
    """As on the command line of `diloco-sparse run`. They override the regime's."""
    seeds: int = 1
    rates: str = ""
    """Arms of one name differ in these, and the best stands for them all."""


DENSE, DEFAULT = Arm("dense", "compressor=dense"), Arm("visible", "compressor=visible")
FIXED = Arm("visible-fixed", "compressor=visible visible.spacings=8 visible.displacements=24")
PULSE = Arm("pulse", "compressor=pulse")


def scaled(factor: float) -> Arm:
    return Arm(f"visible-x{factor:g}", f"compressor=visible visible.step_scale={factor}")


def synchronous(batch: int) -> Arm:
    """Data-parallel training: one optimizer takes the batches of all islands in each step."""
    settings = f"compressor=dense islands=1 data.batch_size={batch} outer.lr=1 outer.momentum=0"
    return Arm("synchronous", settings)


def topk(k: int, *rates: tuple[float, float]) -> list[Arm]:
    """It has no outer momentum, so it needs an inner and an outer learning rate of its own."""
    settings = f"compressor=topk topk.k={k} outer.momentum=0"
    return [
        Arm(
            f"topk-{k}",
            f"{settings} inner.lr={lr} outer.lr={outer}",
            rates=f"lr {lr:g}, outer {outer:g}",
        )
        for lr, outer in rates
    ]


def dense_at(*inner_rates: float) -> list[Arm]:
    """These show whether the regime's own learning rate suits dense."""
    return [Arm(f"dense-lr{lr:g}", f"compressor=dense inner.lr={lr}") for lr in inner_rates]


@dataclass(frozen=True)
class Regime:
    name: str
    model: str | Llama
    """A name on the Hub, or random weights."""
    settings: str
    rivals: tuple[Arm, ...] = ()
    seeds: int = 1
    """How many seeds `dense` and the default have."""
    other_text: str = ""
    """Data of another kind, whose loss shows forgetting."""
    title: str = ""
    """A regime with a title has a panel in the picture."""

    @property
    def arms(self) -> list[Arm]:
        pair = [Arm(arm.name, arm.settings, self.seeds) for arm in (DENSE, DEFAULT)]
        return [*pair, *self.rivals]


def pretrain(rounds, steps, momentum, data, *rivals, suffix="", more="", **options) -> Regime:
    model = options.pop("model", Llama(width=96, layers=2))
    settings = (
        f"{data} compute=fp32 rounds={rounds} sync_every={steps} outer.momentum={momentum} "
        f"inner.lr=2e-3 inner.schedule=cosine inner.warmup_rounds={rounds // 20} "
        f"data.seq_len=64 data.batch_size=8 data.held_out_sequences=512 eval_every={rounds // 10} "
    )
    name = f"pretrain-{rounds}x{steps}-m{momentum}{suffix}"
    return Regime(name, model, settings + more, rivals, **options)


def finetune(name, model, rounds, steps, *rivals, more="", **options) -> Regime:
    data, other = (SHAKESPEARE, GSM8K) if model == GPT2 else (GSM8K, SHAKESPEARE)
    settings = (
        f"{data} compute=fp32 rounds={rounds} sync_every={steps} inner.lr=1e-5 "
        f"data.seq_len=64 data.held_out_sequences=48 eval_every={rounds} "
    )
    name = f"{name}-{rounds}x{steps}"
    return Regime(name, model, settings + more, rivals, other_text=other, **options)


REGIMES = [
    pretrain(20, 100, 0.9, SHAKESPEARE, FIXED),
    pretrain(
        *(20, 100, 0.6, SHAKESPEARE, FIXED, synchronous(16)),
        title="Pre-training, 20 rounds of 100 steps",
    ),
    pretrain(60, 30, 0.9, GSM8K),
    pretrain(
        *(60, 30, 0.6, GSM8K, *dense_at(1e-3, 4e-3), FIXED, scaled(2), PULSE),
        *(synchronous(16), *topk(256, (2e-3, 1), (2e-3, 2), (1e-3, 3))),
        seeds=3,
        title="Pre-training, 60 rounds of 30 steps",
    ),
    pretrain(300, 8, 0.9, SHAKESPEARE),
    pretrain(300, 8, 0.6, GSM8K, FIXED, seeds=3, title="Pre-training, 300 rounds of 8 steps"),
    pretrain(40, 30, 0.6, SHAKESPEARE, suffix="-8-islands", more="islands=8 data.batch_size=4"),
    pretrain(40, 30, 0.6, SHAKESPEARE, suffix="-muon", more="inner.optimizer=muon"),
    pretrain(30, 50, 0.6, GSM8K, suffix="-unseen", model=Llama(width=64, layers=4)),
    finetune("smollm2", SMOL, 12, 8),
    finetune(
        *("gpt2", GPT2, 12, 8, FIXED, PULSE, synchronous(2)),
        *topk(8, (1e-4, 3), (3e-4, 3), (1e-3, 3)),
    ),
    *(finetune(f"gpt2-lr{lr}", GPT2, 12, 8, more=f"inner.lr={lr}") for lr in ("3e-5", "1e-4")),
    finetune("gpt2", GPT2, 60, 8, more="eval_every=15", title="Fine-tuning, 60 rounds of 8 steps"),
    finetune("gpt2", GPT2, 12, 32, scaled(2.5), title="Fine-tuning, 12 rounds of 32 steps"),
    finetune("lora", GPT2, 12, 8, more="inner.lr=2e-4 lora.rank=16"),
    finetune("unseen", UNSEEN, 12, 8),
    finetune("unseen-lora", UNSEEN, 12, 8, more="inner.lr=2e-4 lora.rank=8"),
    Regime("grpo", SMOL, "grpo compute=fp32", title="GRPO, 20 rounds of 4 steps"),
]
