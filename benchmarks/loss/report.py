"""Stores the runs' results, and sets them beside pooled training's as Markdown."""

import json
from dataclasses import asdict
from statistics import fmean

from benchmarks.loss.plan import TUNED
from benchmarks.loss.tasks import Task


def append(path, task, arm, result):
    changed = {k: v for k, v in asdict(task).items() if v != getattr(Task, k, None)}
    line = json.dumps({"task": changed, "arm": arm, **result})
    with path.open("a", encoding="utf-8") as file:
        file.write(f"{line}\n")
    return line


def read(path):
    """Each stored result, by its task and its arm."""
    results = {}
    for row in map(
        json.loads, path.read_text(encoding="utf-8").splitlines() if path.exists() else ()
    ):
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in row["task"].items()}
        results[Task(**fields), row["arm"]] = row
    return results


def tables(regimes, results):
    main = [["Run", "Rate", "Pooled's loss", "Default", "Other text", "Fewer bytes"]]
    main[0] += "With a delay of 1", "Dense, tuned"
    others = [["Run", "Arm", "Loss", "Other text", "Fewer bytes"]]
    for regime in regimes:
        task = regime.task
        if (pooled := results.get((task, "pooled"))) is None or (task, "default") not in results:
            continue
        loss, rate = _own_loss(task, pooled), f"{task.lr:.0e}".replace("e-0", "e-")
        rivals = [results[run] for run in regime.runs if run[1] == "pooled" and run in results]
        if min(_own_loss(task, rival) for rival in rivals) < loss:
            rate += ", not the best"
        tuned = [_own_loss(task, results[task, arm]) for arm in TUNED if (task, arm) in results]
        dense = _above(min(tuned), loss) if tuned else ""
        short = results.get((task, "default+short"))
        delayed = _cells(task, short, pooled)[0] if short else ""
        default = _cells(task, results[task, "default"], pooled)
        main.append([regime.name, rate, f"{loss:.3f}", *default, delayed, dense])
        for arm in regime.arms:
            if arm not in TUNED and (task, arm) in results:
                others.append([regime.name, f"`{arm}`", *_cells(task, results[task, arm], pooled)])
    return "\n\n".join(map(_markdown, (main, others)))


def _own_loss(task, result):
    return fmean([result["loss"][text] for text in task.texts], task.sizes or None)


def _cells(task, result, pooled):
    """The loss above pooled's on the training text and on the worse other one, and the bytes."""
    loss, theirs = result["loss"], pooled["loss"]
    own = _above(_own_loss(task, result), _own_loss(task, pooled))
    if task.sizes:
        own = ", ".join(_above(loss[text], theirs[text]) for text in task.texts)
    unseen = [text for text in loss if text not in task.texts and not task.scratch]
    worse = max(unseen, key=lambda text: loss[text] / theirs[text], default=None)
    return own, _above(loss[worse], theirs[worse]) if worse else "", f"{result['saving']:,.0f}x"


def _above(loss, pooled):
    return f"{round(loss / pooled - 1, 3) + 0:+.1%}"


def _markdown(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
