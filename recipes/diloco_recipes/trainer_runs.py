"""Reads what `SparseDiLoCoCallback` has recorded in a Trainer's folder, for `report`."""

import json
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import msgspec

from diloco_recipes.errors import InputError
from diloco_recipes.records import Arm, Evaluation, Rl
from diloco_recipes.schema import Config
from diloco_sparse import MismatchError

_VERSION = 1


def read_trainer_run(path: Path) -> tuple[Config, Arm, bool, dict[str, Any]]:
    """The nearest settings of the commands, the result, whether it is final, and the settings."""
    moved, dense, islands, seconds, curve = 0, 0, 1, [], dict[int, Evaluation]()
    for row in _last_run(path):
        match row:
            case {"kind": "start", "settings": settings}:
                finished = False
            case {"kind": "end"}:
                finished = True
            case {"kind": "round"}:
                moved, dense = moved + row["bytes"], dense + row["dense_bytes"]
                islands = max(islands, row["islands"])
                seconds.append(row["seconds"])
            case {"kind": "evaluation"}:
                # A round's later evaluations may be of other data, or of the best model.
                place = {"step": row["round"] * settings["sync_every"], "bytes_moved": moved}
                curve.setdefault(row["round"], msgspec.convert(place | row, Evaluation))
    if not (points := [curve[round] for round in sorted(curve)]):
        raise InputError("it has no evaluation, for which the Trainer needs an eval_strategy")
    rl = None if points[0].held_out_reward is None else Rl([], 0, 0, 0, 0)
    config = Config(model=settings["model"] or "A model", islands=islands)
    config.rl.reward = "the Trainer's" if rl else None
    arm = Arm(settings["compressor"], "", points, moved, dense, median(seconds or [0.0]), rl=rl)
    return config, arm, finished, settings


def _last_run(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # A crash has cut the line short.
            rows.append(json.loads(line))
    if (version := max((row["version"] for row in rows), default=_VERSION)) > _VERSION:
        raise MismatchError(f"{path} has format {version}, of a later release")
    return [row for row in rows if row["run"] == rows[-1]["run"]]
