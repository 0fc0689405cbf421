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
    """Those beside `pooled` and `default`."""
    is_best: bool = True
    """Whether the rate is meant to be pooled's best. Half and twice that are then run too."""

    @property
    def runs(self) -> list[tuple[Task, str]]:
        rates = [self.task.lr / 2, self.task.lr * 2] if self.is_best else []
        others = [(replace(self.task, lr=rate), "pooled") for rate in rates]
        return [*((self.task, arm) for arm in ("pooled", "default", *self.arms)), *others]


def both_rates(name, task, *more):
    low = replace(task, lr=task.lr / 5)
    return Regime(name, task, (*TUNED, *more)), Regime(f"{name}, a fifth", low, is_best=False)


SMALL = Task("pythia-14m", 1e-4)
REGIMES = [
    *both_rates("pythia-14m", SMALL),
    Regime("three texts", replace(SMALL, islands=3, texts=MIXED)),
    Regime("8 islands", replace(SMALL, islands=8, batch=1)),
    Regime("8 islands, large batch", replace(SMALL, islands=8, steps=128, lr=4e-4)),
    Regime("from scratch", replace(SMALL, scratch=True, lr=2e-3, steps=512)),
    Regime("LoRA", replace(SMALL, lora=16, lr=2e-3)),
    Regime(
        "uneven", replace(SMALL, islands=3, texts=MIXED, sizes=(5, 1.5, 1)), ("default+repeating",)
    ),
    Regime("whole", replace(SMALL, vocabulary=0, decay=0.1)),
]
