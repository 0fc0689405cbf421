"""Holds `diloco-sparse estimate` against the finished runs of the evidence.

    python -m benchmarks.evidence.estimates OUTPUT REGIME...

OUTPUT is the folder that the evidence command was given, which has its data and its models.
"""

import contextlib
import io
import os
import sys
from pathlib import Path

from rich.console import Console

from benchmarks.evidence.__main__ import RESULTS
from benchmarks.evidence.plan import DEFAULT, REGIMES
from benchmarks.evidence.results import read_results
from benchmarks.evidence.runs import Run
from diloco_sparse.training.commands import estimate


def main(output: str, *names: str) -> None:
    os.environ.setdefault("RUST_LOG", "error")
    results, folder = read_results(RESULTS), Path(output).absolute()
    print("| Regime | Estimate, MB | Run, MB | Ratio |\n|---|---|---|---|")
    for regime in (regime for regime in REGIMES if regime.name in names):
        run = Run(folder, regime, DEFAULT, 0)
        config, real = run.config, results[run.name].curve[-1][0]
        with contextlib.chdir(folder):
            trial = estimate.measure(config, None, Console(file=io.StringIO()))
        total = config.rounds * trial.update * sum(estimate.traffic(config, config.compressor))
        cells = f"`{regime.name}`", f"{total / 1e6:.2f}", f"{real / 1e6:.2f}", f"{total / real:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
