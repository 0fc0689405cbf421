import argparse
import shutil
import signal
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import evidence
from benchmarks.evidence.plan import REGIMES, Regime
from benchmarks.evidence.plot import plot
from benchmarks.evidence.report import best_rows, table
from benchmarks.evidence.results import append_result, read_results
from benchmarks.evidence.runs import RunError, planned
from diloco_sparse.training.config.errors import InputError

PLOT = Path(__file__).parents[2] / "docs" / "evidence.png"
RESULTS = Path(__file__).with_name("results.jsonl")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.evidence",
        description=evidence.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output", type=Path, help="the folder for the runs")
    add("--gsm8k", type=Path, metavar="FOLDER", help="with train.jsonl and test.jsonl")
    add("--shakespeare", type=Path, metavar="FILE")
    add("--regime", nargs="+", default=["*"], metavar="GLOB", help="run only these")
    add("--arm", nargs="+", default=["*"], metavar="GLOB", help="such as visible or 'topk-*'")
    add("--seed", nargs="+", type=int, help="run only these of the planned seeds")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run, as in a trial")
    add("--report", action="store_true", help="run nothing, and write the table and the plot")
    add("--results", type=Path, default=RESULTS, metavar="FILE", help="by default the one here")
    add("--plot", type=Path, default=PLOT, metavar="FILE", help="by default docs/evidence.png")
    return parser.parse_args(arguments)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def copy_data(args: argparse.Namespace) -> None:
    (data := args.output / "data").mkdir(parents=True, exist_ok=True)
    if args.shakespeare:
        shutil.copyfile(args.shakespeare, data / "shakespeare.txt")
    for name in ("train.jsonl", "test.jsonl") if args.gsm8k else ():
        shutil.copyfile(args.gsm8k / name, data / name)


def check_data(output: Path, regime: Regime) -> None:
    """Now, and not hours from now."""
    needed = f"{regime.settings} {regime.other_text}"
    for file, option in (("shakespeare.txt", "--shakespeare"), ("test.jsonl", "--gsm8k")):
        if f"data/{file}" in needed and not (output / "data" / file).exists():
            raise InputError(f"{regime.name} needs {option}")


def run_all(args: argparse.Namespace) -> list[str]:
    """Returns what failed. One failure does not hold up the other runs."""
    regimes = [regime for regime in REGIMES if matches(regime.name, args.regime)]
    for regime in regimes:
        check_data(args.output, regime)
    chosen, failures = 0, []
    for run in (run for regime in regimes for run in planned(args.output, regime, args.set)):
        if matches(run.arm.name, args.arm) and (args.seed is None or run.seed in args.seed):
            chosen += 1
            try:
                if run.name not in read_results(args.results):
                    append_result(args.results, run.execute())
            except RunError as error:
                failures.append(str(error))
    if not chosen:
        names = ", ".join(regime.name for regime in REGIMES)
        raise InputError(f"the filters match no planned run; the regimes are {names}")
    return failures


def report(args: argparse.Namespace) -> None:
    """Of every regime that has begun, whatever the filters."""
    results = read_results(args.results)
    regimes = {
        regime: rows
        for regime in REGIMES
        if (rows := best_rows(planned(args.output, regime, args.set), results))
    }
    if not regimes:
        raise InputError(f"{args.results} holds no run with these settings and data")
    (args.output / "table.md").write_text(text := table(regimes), encoding="utf-8")
    plot(regimes, args.plot)
    print(f"\n{text}\nwrote {args.output / 'table.md'} and {args.plot}")


def main(arguments: Sequence[str] | None = None) -> int:
    args, errors = parse(arguments), []
    try:
        copy_data(args)
        errors = [] if args.report else run_all(args)
        report(args)
    except (InputError, OSError) as error:
        errors.append(str(error))
    except KeyboardInterrupt:
        print("\nstopped; the same command goes on from here", file=sys.stderr)
        return 130
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return int(bool(errors))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
