"""One call of `diloco-sparse run`: its name and its execution."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from benchmarks.evidence.forgetting import held_out_loss
from benchmarks.evidence.llama import write_llama
from benchmarks.evidence.plan import Arm, Llama, Regime
from benchmarks.evidence.results import Result, measure
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.config.schema import Config, flatten

_FRUGAL = "wandb.mode=disabled checkpoint_every=1000000 keep_checkpoint=false"
# These do not change a result, or count in another form.
_UNKEYED = ("site.", "wandb.", "max_wait", "backup_device", "visible.", "pulse.", "topk.", "rl.")
_UNKEYED += ("keep_checkpoint",)


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    output: Path
    regime: Regime
    arm: Arm
    seed: int
    overrides: Sequence[str] = ()

    def __str__(self) -> str:
        rates = self.arm.rates and f" ({self.arm.rates})"
        return f"{self.regime.name}: {self.arm.name}{rates}, seed {self.seed}"

    @cached_property
    def arguments(self) -> list[str]:
        """Their paths start at the output folder."""
        words = f"{self.regime.settings} {self.arm.settings} {_FRUGAL}".split()
        return [*words, f"model={self._model}", f"seed={self.seed}", *self.overrides]

    @cached_property
    def config(self) -> Config:
        return load_config(self.arguments)

    @cached_property
    def name(self) -> str:
        """It ends in a hash of all that decides the result, but for the code."""
        config, defaults = self.config, flatten(Config())
        # A setting at its default is left out, so that a release with a new one keeps the old runs.
        keyed = {
            key: value
            for key, value in flatten(config).items()
            if value != defaults[key] and not key.startswith(_UNKEYED)
        }
        keyed |= {"rule": config.rule(config.compressor).settings()}
        keyed |= {"outer": config.outer_settings()}
        for key in keyed.keys() & {"data.train", "data.held_out"}:
            path = self.output / keyed[key]
            keyed[key] = xxhash.xxh64_hexdigest(path.read_bytes()) if path.is_file() else path.name
        key = xxhash.xxh32_hexdigest(json.dumps(keyed, sort_keys=True).encode())
        return f"{self.regime.name}_{self.arm.name}_{self.seed}_{key}"

    def execute(self) -> Result:
        """Start or resume the run, and measure it."""
        folder, started = self.output / "runs" / self.name, time.monotonic()
        print(f"{self} ...", end=" ", flush=True)
        if not (folder / "summary.json").exists():
            self._train()
        other_text = None
        if data := self.regime.other_text:
            models = self._model, str((folder / "model").resolve())
            with contextlib.chdir(self.output):
                other_text = tuple(held_out_loss(model, data) for model in models)
        result = measure(folder, self.config, other_text)
        shutil.rmtree(folder)
        print(
            f"{result.measure} {result.start:.4f} to {result.end:.4f}, "
            f"{result.saving:,.0f}x, in {time.monotonic() - started:.0f} s"
        )
        return result

    def _train(self) -> None:
        if isinstance(self.regime.model, Llama) and not (self.output / self._model).exists():
            write_llama(self.regime.model, self.output / self._model)
        log = self.output / "logs" / f"{self.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-um", "diloco_sparse", "run", *self.arguments]
        with log.open("a") as file:
            process = subprocess.Popen(
                [*command, f"name={self.name}"], cwd=self.output, stdout=file, stderr=file
            )
        try:
            status = process.wait()
        except KeyboardInterrupt:  # It saves a checkpoint.
            process.terminate()
            process.wait()
            raise
        if status:
            print("failed")
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"{self}: {last} (see {log})")

    @property
    def _model(self) -> str:
        model = self.regime.model
        return model if isinstance(model, str) else f"./models/llama-{model.width}x{model.layers}"


def planned(output: Path, regime: Regime, overrides: Sequence[str]) -> Iterator[Run]:
    """A regime's runs, with every arm's first seed before any second one."""
    for seed in range(regime.seeds):
        yield from (Run(output, regime, a, seed, overrides) for a in regime.arms if seed < a.seeds)
