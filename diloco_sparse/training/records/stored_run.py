"""Lets a stored run go on as it was started, whatever the defaults are today.

A setting below that the user leaves unset takes its value from the run's folder, or at a site that
has none, from the run's bucket.
"""

import copy
from contextlib import suppress
from typing import Any

from diloco_sparse import DiLoCoError
from diloco_sparse.bucket.formats import settings_path
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.keyfile import read_key
from diloco_sparse.training.config.schema import Config, flatten
from diloco_sparse.training.records.run_dir import started_with

_INHERITED = "outer.optimizer", "outer.lr", "outer.momentum", "weight", "data.held_out_sequences"

WEIGHTS = "setting weight"
"""The label under which islands compare `weight`, if they have left it unset.

Buckets store this label and the text under it, so neither may be reworded.
"""


def as_started(config: Config) -> Config:
    """The settings under which the run goes on. Those of a new run are returned as they are."""
    return inherit(config, started_with(config) or from_bucket(bucket_settings(config)))


def inherit(config: Config, stored: dict[str, Any]) -> Config:
    config = copy.deepcopy(config)
    for key, value in flatten(config).items():
        if key in _INHERITED and value is None:
            section, _, name = key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, stored.get(key))
    return config


def bucket_settings(config: Config) -> dict[str, str]:
    """What the islands in the run's bucket have agreed on, by label.

    It is empty if there is no such run, or if the bucket cannot be read. Later checks report that,
    and the bucket refuses an island whose settings differ.
    """
    with suppress(DiLoCoError, InputError):
        if config.site.bucket is not None:
            objects = RunObjects(config.site.bucket, read_key(config))
            if (manifest := objects.manifest()) and manifest.settings:
                return objects.read(settings_path(manifest.settings[0]), dict[str, str]) or {}
    return {}


def from_bucket(agreed: dict[str, str]) -> dict[str, Any]:
    """The settings, by dotted key, that follow from what a bucket's islands have agreed on."""
    if not agreed:
        return {}
    stored: dict[str, Any] = {} if WEIGHTS in agreed else {"weight": "equal"}
    for label in ("outer optimizer's", "outer optimizer 0's"):
        if agreed.get(f"{label} class") == "SGD":
            stored["outer.optimizer"] = "sgd"
            for name in ("lr", "momentum"):
                with suppress(KeyError, ValueError):
                    stored[f"outer.{name}"] = float(agreed[f"{label} {name}"])
    return stored
