"""Builds an island that reads a run, from the settings that its bucket holds."""

import logging
import re
from ast import literal_eval
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from diloco_recipes.errors import InputError
from diloco_sparse import Bucket, SparseDiLoCo, naming
from diloco_sparse.history import History
from diloco_sparse.keys import NO_KEY

_TENSOR = re.compile(r"""(shape of|shape of frozen|type of buffer) (['"].*)""")
_OF_MODEL = "shape of", "type of buffer", "order of tensors", "frozen parameters"
_OWN_PROGRAM = "only an island that is built as its sites were can read this run"
# That the reader was behind is no news.
logging.getLogger("diloco_sparse").addFilter(lambda each: "reader' was" not in each.getMessage())


def reader(run: History, round: int | None, model: nn.Module | None = None) -> SparseDiLoCo:
    """A `model` must be as the run began with it. It is given the round's weights."""
    if run.is_paired or not (stored := run.settings):
        raise InputError(f"{_OWN_PROGRAM}. `export` does that, if given the settings of `run`")
    bucket = Bucket(run.url, read_only=True, until=run.find(round, from_start=model is not None))
    parts = _fragments(stored, model)
    options: Any = {"name": "this reader", "key": run.key or NO_KEY}
    options["compressor"] = stored["compressor"]  # To decode, none needs its settings.
    try:
        inner, outer = torch.optim.SGD(nn.ModuleList(parts).parameters()), _outer(stored, parts)
        diloco = SparseDiLoCo(bucket, parts, inner, outer, len(parts), **options)
    except (AttributeError, ValueError) as error:
        raise InputError(f"{_OWN_PROGRAM}: {error}") from None
    own = (label for label in stored if model and label.startswith(_OF_MODEL))
    checked = {*own, *(label for label in stored if label.endswith("grouping (digest)"))}
    diloco.require_same({label: stored[label] for label in stored.keys() - checked})
    diloco.require_same(naming.settings(model) if model else {})
    return diloco


def _fragments(stored: Mapping[str, str], model: nn.Module | None) -> list[nn.Module]:
    """Modules with the run's tensors: those of `model`, or else zeros and no frozen ones."""
    parts = [nn.Module() for _ in range(int(stored["number of fragments"]))]
    given = naming.tensors(model) if model else {}
    given |= {f"module.{name}": tensor for name, tensor in given.items()}  # As inside DDP.
    for found in filter(None, map(_TENSOR.fullmatch, stored)):
        name, is_trained = literal_eval(found[2]), found[1] == "shape of"
        index, name = name.split("/", 1) if len(parts) > 1 else (0, name)
        dtype, shape = re.findall(r"(?:torch\.(\w+) )?(\[.*?\])", stored[found[0]])[0]
        if not model and (is_trained or dtype):
            zeros = torch.zeros(literal_eval(shape), dtype=getattr(torch, dtype or "float32"))
            given[name] = zeros if dtype else nn.Parameter(zeros)
        if name in given:
            table: Any = parts[int(index)]._buffers if dtype else parts[int(index)]._parameters
            table[name] = given[name].requires_grad_(is_trained)
    # A parameter that the run does not know must not be passed over.
    parts[-1].further = nn.ParameterList(model.parameters() if model else ())
    return parts


def _outer(stored: Mapping[str, str], parts: list[nn.Module]) -> Any:
    """The outer optimizer, or each fragment's. Every record gives it its settings."""
    is_shared = (kind := stored.get("outer optimizer's class")) is not None
    if (kind := kind or stored["outer optimizer 0's class"]) == "None":
        return None
    stepped = [nn.ModuleList(parts)] if is_shared else parts
    outers = [getattr(torch.optim, kind)([{"params": [*each.parameters()]}]) for each in stepped]
    return outers[0] if is_shared else outers
