"""What is compared: the regimes, and the arms in each."""

from dataclasses import dataclass, replace

from benchmarks.loss.tasks import Task

TUNED = "dense:1,0", "dense:1.4,0", "dense:0.7,0.5"
"""The outer steps among which dense DiLoCo's best is chosen."""
MIXED = "maths", "plays", "code"


@dataclass(frozen=True)
class Regime:
    name: str
    task: Task
    arms: tuple[str, ...] = TUNED
    """Those beside `pooled`, `default`, and `default+short`, whose results land one step late."""
    is_best: bool = True
    """Whether the rate is meant to be pooled's best. Half and twice that are then run too."""

    @property
    def runs(self) -> list[tuple[Task, str]]:
        rates = [self.task.lr / 2, self.task.lr * 2] if self.is_best else []
        others = [(replace(self.task, lr=rate), "pooled") for rate in rates]
        arms = "pooled", "default", "default+short", *self.arms
        return [*((self.task, arm) for arm in arms), *others]


def both_rates(name, task, *more):
    """A regime at pooled's best rate, and one at a fifth of it."""
    low = replace(task, lr=float(f"{task.lr / 5:g}"))
    return Regime(name, task, (*TUNED, *more)), Regime(f"{name}, a fifth", low, is_best=False)


SMALL = Task("pythia-14m", 1e-4)
OTHER = Task("distilgpt2", 4e-4, 8192, steps=192, batch=2)
UNEVEN = replace(SMALL, islands=3, texts=MIXED, sizes=(5, 1.5, 1))
DROP_IN = "dense:0.7,0.9", "visible:0.7,0.9"
REGIMES = [
    *both_rates(
        *("pythia-14m", SMALL, "default+bucket", "default+delay", "dense", *DROP_IN),
        *("default+delay+dropping", "default+coarser", "default+unflattened"),
        *("topk64", "topk128", "topk128:1,0", "topk128:2,0"),
    ),
    *both_rates("pythia-70m", Task("pythia-70m", 5e-5, 8192)),
    *both_rates("SmolLM2-135M", Task("smollm2-135m", 2e-4, 8192)),
    *both_rates("distilgpt2", OTHER),
    Regime("distilgpt2 in BF16", replace(OTHER, bf16=True), (), is_best=False),
    Regime("distilgpt2 in BF16, a fifth", replace(OTHER, lr=8e-5, bf16=True), (), is_best=False),
    Regime(
        "whole vocabulary, weight decay", replace(SMALL, vocabulary=0, decay=0.1), is_best=False
    ),
    Regime(
        "3 islands, three texts",
        replace(SMALL, islands=3, texts=MIXED),
        (*TUNED, "default+bucket", "default+unweighted"),
    ),
    Regime("3 islands, uneven data", UNEVEN, (*TUNED, "default+repeating", "default+delay")),
    Regime("8 islands", replace(SMALL, islands=8, batch=1, lr=2e-4), (*TUNED, "default+bucket")),
    Regime(
        "8 islands, four times the batch",
        replace(SMALL, islands=8, steps=128, lr=2e-4),
        (*TUNED, "default+finer", "default+delay"),
    ),
    Regime("from scratch", replace(SMALL, scratch=True, lr=4e-3, steps=512)),
    Regime("LoRA", replace(SMALL, lora=16, lr=2e-3)),
    Regime("Muon", replace(SMALL, optimizer="muon", lr=2e-4)),
    Regime("SGD", replace(SMALL, optimizer="sgd", lr=2e-2)),
    Regime("rounds of 32 steps", replace(SMALL, sync_every=32), is_best=False),
]
