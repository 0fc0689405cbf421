"""A Trainer brings its own wandb, which may be older than the one that the commands ask for."""

import runpy
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest


def test_the_module_imports_and_start_run_names_the_version(monkeypatch):
    old = SimpleNamespace(__version__="0.19.11", login=lambda verify=False: True, init=dict)
    monkeypatch.setitem(sys.modules, "wandb", old)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    start_run = runpy.run_path(find_spec("diloco_sparse.integrations.wandb").origin)["start_run"]
    assert start_run(mode="offline") == {"mode": "offline"}
    with pytest.raises(ImportError, match=r"with wandb 0\.19\.11"):
        start_run()
