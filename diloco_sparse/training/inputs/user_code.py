"""Finds a user's function by `file.py:function` or `module:function`."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diloco_sparse.training.config.errors import InputError, with_type
from diloco_sparse.training.config.load import SHIPPED


def names_a_function(source: str) -> bool:
    return ":" in source and source.rpartition(":")[2].isidentifier()


def load_function(key: str, source: str) -> Callable[..., Any]:
    """Import a function. A file may import its neighbours, and a module may be in `.`."""
    if not names_a_function(source):
        raise InputError(f"{key}={source}: expected file.py:function or module:function")
    where, _, name = source.rpartition(":")
    path = None
    if where.endswith(".py"):
        places = (folder / Path(where).expanduser() for folder in (Path(), *SHIPPED))
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise InputError(f"{key}={source}: no such file")
    if (folder := str((path.parent if path else Path()).resolve())) not in sys.path:
        sys.path.append(folder)
    try:
        found = runpy.run_path(str(path)) if path else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}={source}: importing it raised {with_type(error)}") from None
    if not callable(function := found.get(name)):
        raise InputError(f"{key}={source}: {where} has no function {name}")
    return function  # type: ignore[no-any-return]
