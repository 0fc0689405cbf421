"""Turns a YAML recipe and `key=value` arguments into a checked `Config`.

Every value is read as text, and the schema alone decides its type. So `lr: 1e-6` is a number,
while `name: 007`, `name: no` and a path with `${...}` in it stay as they were typed. Once the text
is converted, one call of msgspec checks the ranges.
"""

import difflib
import os
import re
from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from diloco_sparse.training.config.convert import NULLS, convert, types_by_key
from diloco_sparse.training.config.errors import InputError, one_line
from diloco_sparse.training.config.schema import Config, flatten
from diloco_sparse.training.config.text import read_text
from diloco_sparse.training.config.validate import problems

_DEFAULTS, _TYPES = flatten(Config()), types_by_key(Config)
_SECTIONS = {key.partition(".")[0] for key in _DEFAULTS if "." in key}
_MISSING = "???"
_FORMS = {
    "islands": "a whole number, or a list such as [east,west]",
    "sync_every": "a whole number, or a list such as [8,4]",
    "targets": "a list such as [q_proj,v_proj]",
    "precision_by_name": "a mapping such as {'*.router.*': fp32}",
    "columns": "a mapping such as '{prompt: query, completion: reply}'",
    "betas": "two numbers, such as [0.9,0.95]",
    "seeds": "a list such as [0,1,2]",
    "max_bytes": "a number of bytes, such as 2e6",
}
_RETIRED = "visible.spacings", "visible.displacements"
_MAX_DEPTH = 16
"""How many levels a recipe may have. The deepest setting lies at the fourth."""
_MAX_REPEATED = 100_000
"""How many characters a recipe's aliases may stand for, in all."""
_PACKAGE = Path(__file__).parents[2]
# A wheel has the recipes inside the package; a checkout has them beside it.
SHIPPED = (_PACKAGE / "recipes", _PACKAGE.parent / "recipes")


def load_config(arguments: Sequence[str] = (), *, unused: Collection[str] = ()) -> Config:
    """Read `[recipe.yaml] key=value ...`, or raise an `InputError` that names the bad key.

    `unused` names text settings that the command has no use for, so that they need not be given.
    """
    settings: list[tuple[str, Any]] = []
    # `Path.is_file` would raise for a setting that is too long to be a file's name.
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):  # noqa: PTH113
        settings += _read_recipe(_find_recipe(arguments[0]))
        arguments = arguments[1:]
    settings += map(_read_argument, arguments)

    values = flatten(Config())
    for key, value in settings:
        _assign(values, key, value)
    values |= {key: "unused" for key in unused if values[key] in (None, _MISSING)}
    if key := min((key for key, value in values.items() if value == _MISSING), default=""):
        raise InputError(f"the recipe needs a value for {key}: add {key}=...")
    nested: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (nested[section] if section else nested)[name] = value
    try:
        config = msgspec.convert(nested, Config)
    except msgspec.ValidationError as error:
        reason, _, where = str(error).partition(" - at `$.")
        key = re.split(r"[\[`]", where)[0]
        raise InputError(f"{key}={values[key]}: {reason.replace('`', '')}") from None
    if "site.island" in unused:
        config.site.island = next(iter(config.island_names), None) if config.between_sites else None
    if problem := next(problems(config), None):
        raise InputError(problem)
    return config


class _Extent(NamedTuple):
    """The size of a YAML node once its aliases are written out."""

    depth: int
    characters: int


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as text, and refuses repeated keys and unbounded nesting or aliases."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._repeated = 0
        self._extents: dict[yaml.Node, _Extent] = {}
        """The extent of each node that has been read to its end."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()

        def require(condition: bool, problem: str) -> None:
            if not condition:
                raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)

        too_deep = f"it is nested more than {_MAX_DEPTH} levels deep"
        require(self._depth < _MAX_DEPTH, too_deep)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measure(node)
            return node
        require(node in self._extents, f"*{event.anchor} is used inside its own anchor")
        require(self._depth + self._extents[node].depth <= _MAX_DEPTH, too_deep)
        self._repeated += self._extents[node].characters
        require(
            self._repeated <= _MAX_REPEATED,
            f"its aliases stand for more than {_MAX_REPEATED:,} characters",
        )
        return node

    def _measure(self, node: yaml.Node) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            return _Extent(1, 1 + len(node.value))
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        depth = max((extent.depth for extent in extents), default=0)
        return _Extent(1 + depth, 1 + sum(extent.characters for extent in extents))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, source: object) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        hint += "; it has a no-break space, which YAML reads as text" if "\xa0" in text else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {one_line(error)}") from None


def _find_recipe(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = {file.stem: file for folder in SHIPPED for file in folder.glob("*.yaml")}
    if (stem := name.removesuffix(".yaml")) in shipped and not path.is_file():
        return shipped[stem]
    if not path.exists():
        raise InputError(
            f"{name} is not a file, a key=value or a shipped recipe ({', '.join(sorted(shipped))})"
        )
    return path


def _read_recipe(path: Path) -> list[tuple[str, Any]]:
    document = _parse_yaml(read_text(path), path)
    if not document:
        raise InputError(f"{path}: the recipe is empty")
    if not isinstance(document, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping, with lines such as `rounds: 10`")
    _upgrade(document, in_run_folder=path.with_name("run.json").exists())
    return list(document.items())


def _upgrade(document: dict[str, Any], *, in_run_folder: bool) -> None:
    """Give the config.yaml of an earlier release the meaning that it had there.

    Such a file has the retired keys, and its run took SGD's outer step whatever was set.
    """
    visible, outer = document.get("visible"), document.get("outer")
    if isinstance(visible, dict) and isinstance(outer, dict):
        for name in (key.removeprefix("visible.") for key in _RETIRED):
            if name in visible and (in_run_folder or visible[name] in NULLS):
                del visible[name]
                outer.setdefault("optimizer", "sgd")


def _read_argument(argument: str) -> tuple[str, Any]:
    key, equals, value = argument.partition("=")
    if not equals:
        raise InputError(f"{argument}: expected key=value (a recipe file must come first)")
    takes_text = isinstance(_DEFAULTS.get(key), str | None)
    if key in ("data.train", "data.held_out") and re.fullmatch(r"\[.*[,./].*\]", value):
        return key, [name.strip().strip("'\"") for name in value[1:-1].split(",")]
    if value.startswith(("[", "{")) and (key in _SECTIONS or not takes_text):
        return key, _parse_yaml(value, key)
    return key, value


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    if key in _SECTIONS:
        if value in NULLS:
            return
        if not isinstance(value, dict):
            example = next(name for name in _DEFAULTS if name.startswith(f"{key}."))
            raise InputError(f"{key}={value}: {key} is a section; set a key in it, like {example}")
        for name, inner in value.items():
            _assign(values, f"{key}.{name}", inner)
        return
    if key in _RETIRED:
        raise InputError(
            f"{key} is gone, with the fixed rule: leave it out, also to resume a run that had it. "
            "visible.step_scale makes the step size smaller or larger"
        )
    if key not in _DEFAULTS:
        close = [name for name in _DEFAULTS if name.endswith(f".{key}")]
        close = close or difflib.get_close_matches(key, _DEFAULTS, n=1)
        hint = "`diloco-sparse keys` lists them"
        if close:
            hint = f"did you mean {' or '.join(close)}?"
        raise InputError(f"unknown key {key}; {hint}")
    try:
        values[key] = value if value == _MISSING else convert(value, _TYPES[key])
    except ValueError as error:
        form = _FORMS.get(key.rpartition(".")[2])
        raise InputError(f"{key}={value}: {f'expected {form}' if form else error}") from None
