"""One call of `diloco-sparse run`: its name, its execution and its result."""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import xxhash

from benchmarks.evidence.plan import DEFAULT, DENSE, Arm, Llama, Regime, baselines, rivals
from diloco_sparse.training.config.load import load_config
from diloco_sparse.training.config.schema import flatten
from diloco_sparse.training.records.metrics_file import read_records
from diloco_sparse.training.records.summary import read_summary

# Only the start and the end are measured, and only a signal makes a checkpoint.
_FRUGAL = "wandb.mode=disabled eval_every=1000000 checkpoint_every=1000000"
# These do not change a result. Of the compressors, only the one in use counts.
_UNKEYED = ("site.", "wandb.", "max_wait", "backup_device", "visible.", "pulse.", "topk.")


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    """Bytes are one island's, over the whole run."""

    measure: str
    """"loss" or "reward"."""
    start: float
    end: float
    payload_bytes: float
    wire_bytes: float
    dense_bytes: float
    stall_seconds: float
    seconds: float
    patch_share: float = 0.0
    """In RL, the patches for rollout workers over as many whole BF16 models."""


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
        regime = self.regime
        words = f"{regime.settings} {_FRUGAL} inner.lr={regime.lr} {self.arm.settings}".split()
        return [*words, f"model={self._model}", f"seed={self.seed}", *self.overrides]

    @cached_property
    def folder(self) -> Path:
        config = load_config(self.arguments)
        # A setting that is off is left out, so that a release with a new one keeps the old runs.
        unused = () if config.rl.reward else ("rl.",)
        keyed = {
            key: value
            for key, value in flatten(config).items()
            if value not in (None, []) and not key.startswith(_UNKEYED + unused)
        }
        keyed |= {"rule": repr(config.rule(config.compressor)), "outer": config.outer_settings()}
        for key in keyed.keys() & {"data.train", "data.held_out"}:
            if (path := self.output / keyed[key]).is_file():
                keyed[key] = xxhash.xxh3_64_hexdigest(path.read_bytes())
        key = xxhash.xxh32_hexdigest(json.dumps(keyed, sort_keys=True).encode())
        return self.output / "runs" / f"{self.regime.name}_{self.arm.name}_{self.seed}_{key}"

    def result(self) -> Result | None:
        """None until the run has finished."""
        if not (self.folder / "summary.json").exists():
            return None
        (arm,), clock = read_summary(self.folder), self.folder / "seconds.txt"
        return Result(
            measure="reward" if arm.rl else "loss",
            start=arm.curve[0].held_out,
            end=arm.curve[-1].held_out,
            payload_bytes=fmean(map(_payload_bytes, self.folder.glob("islands/*"))),
            wire_bytes=arm.bytes_moved,
            dense_bytes=arm.dense_bytes,
            stall_seconds=arm.sync_seconds,
            seconds=sum(map(float, clock.read_text().split())) if clock.exists() else float("nan"),
            patch_share=arm.rl.patch_bytes / (arm.rl.patch_dense_bytes or 1) if arm.rl else 0.0,
        )

    def execute(self, *, keep_model: bool = False) -> None:
        """Starts or resumes the run, unless it has finished."""
        if self.result() is not None:
            return
        self._provide_model()
        log = self.output / "logs" / f"{self.folder.name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        print(f"{self} ...", end=" ", flush=True)
        status = self._call(log)
        if status or (result := self.result()) is None:
            print("failed")
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"{self}: {last} (see {log})")
        for large in () if keep_model else ("model", "store"):
            shutil.rmtree(self.folder / large, ignore_errors=True)
        print(f"{result.measure} {result.start:.4f} to {result.end:.4f} in {result.seconds:.0f} s")

    def _call(self, log: Path) -> int:
        command = [sys.executable, "-um", "diloco_sparse", "run", *self.arguments]
        command.append(f"name={self.folder.name}")
        started = time.monotonic()
        with log.open("a") as file:
            process = subprocess.Popen(command, cwd=self.output, stdout=file, stderr=file)
        try:
            return process.wait()
        except KeyboardInterrupt:  # It saves a checkpoint.
            process.terminate()
            process.wait()
            raise
        finally:
            if (self.folder / "run.json").exists():
                with (self.folder / "seconds.txt").open("a") as clock:
                    print(time.monotonic() - started, file=clock)

    @cached_property
    def _base(self) -> "Run":
        return replace(self, regime=self.regime.model, arm=DENSE, seed=0)

    @property
    def _model(self) -> str:
        match self.regime.model:
            case Llama(width, layers):
                return f"./models/llama-{width}x{layers}"
            case Regime():
                return f"./runs/{self._base.folder.name}/model"
        return self.regime.model

    def _provide_model(self) -> None:
        if isinstance(self.regime.model, Regime):
            self._base.execute(keep_model=True)
        elif isinstance(self.regime.model, Llama) and not (self.output / self._model).exists():
            from benchmarks.evidence.llama import write_llama

            write_llama(self.regime.model, self.output / self._model)


def planned(output: Path, regime: Regime, overrides: Sequence[str]) -> Iterator[Run]:
    """The baselines come first, since the default's result picks a k for `topk`."""

    def runs(arms: Sequence[Arm]) -> Iterator[Run]:
        for seed in range(max((arm.seeds for arm in arms), default=0)):
            yield from (Run(output, regime, a, seed, overrides) for a in arms if seed < a.seeds)

    yield from runs(baselines(regime))
    default = Run(output, regime, DEFAULT, 0, overrides).result()
    others = runs(list(rivals(regime, default and default.wire_bytes / default.dense_bytes)))
    tuned = {}
    for run in others:
        yield run
        if run.arm.name.startswith("topk") and (result := run.result()):
            tuned[run.arm] = merit(result.measure, result.end)
    for seed in range(1, regime.topk_seeds) if tuned else ():
        yield Run(output, regime, max(tuned, key=tuned.get), seed, overrides)


def merit(measure: str, end: float) -> float:
    """More is better."""
    return -math.inf if math.isnan(end) else end if measure == "reward" else -end


def _payload_bytes(island: Path) -> int:
    """A round that a crash made the island run again counts once."""
    reports = read_records(island).reports
    return sum({r.round: r.payload_bytes for r in reports if r.committed}.values())
