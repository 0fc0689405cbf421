import argparse
import multiprocessing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks import loss
from benchmarks.loss import arms, report, tasks
from benchmarks.loss.plan import REGIMES


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.loss",
        description=loss.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("models", type=Path, help="the folder for the models and their tokenized texts")
    add("--gsm8k", type=Path, metavar="FILE", help="GSM8K's train.jsonl")
    add("--plays", type=Path, metavar="FILE", help="the text tinyshakespeare")
    add("--regime", nargs="+", default=["*"], metavar="GLOB", help="run only these")
    add("--arm", nargs="+", default=["*"], metavar="GLOB", help="such as default or 'dense*'")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="how many runs are made at once, on a core each")
    add("--report", action="store_true", help="run nothing, and only print the tables")
    add("--results", type=Path, default=Path(__file__).with_name("results.jsonl"), metavar="FILE")
    return parser, parser.parse_args(arguments)


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def main(arguments=None):
    parser, options = parse(arguments)
    regimes = [regime for regime in REGIMES if matches(regime.name, options.regime)]
    done = report.read(options.results)
    runs = dict.fromkeys(run for regime in regimes for run in regime.runs if run not in done)
    runs = [run for run in runs if matches(run[1], options.arm) and not options.report]
    for model, vocabulary in {(task.model, task.vocabulary) for task, _ in runs}:
        if not tasks.path_of(options.models, model, vocabulary).exists():
            if not (options.gsm8k and options.plays):
                parser.error(f"{options.models} lacks {model}, so pass --gsm8k and --plays")
            tasks.prepare(options.models, model, vocabulary, options.gsm8k, options.plays)
    context = multiprocessing.get_context("forkserver")
    if options.device == "cpu":  # An import may start CUDA, which does not survive a fork.
        context.set_forkserver_preload(["benchmarks.loss.arms", "transformers.modeling_utils"])
    with context.Pool(options.jobs, maxtasksperchild=1) as pool:
        succeeded = list(pool.imap_unordered(partial(arms.record, options), runs))
    print(report.tables(regimes, report.read(options.results)))
    return int(not all(succeeded))


if __name__ == "__main__":
    raise SystemExit(main())
