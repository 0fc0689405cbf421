"""Turns a YAML recipe and `key=value` arguments into a checked `Config`.

Every value is read as text, and the schema alone decides its type. So `lr: 1e-6` is a number,
while `name: 007`, `name: no` and a path with `${...}` in it stay as they were typed.
"""

import difflib
import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_sparse.training.address import split_address
from diloco_sparse.training.config import Config, RlConfig, flatten
from diloco_sparse.training.errors import InputError, one_line
from diloco_sparse.training.text import read_text

_DEFAULTS = flatten(Config())
_SECTIONS = {key.partition(".")[0] for key in _DEFAULTS if "." in key}
_NULLS = ("", "~", "null", "Null", "NULL")
_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
SHIPPED = (_PACKAGE / "recipes", _PACKAGE.parent / "recipes")


def load_config(arguments: Sequence[str] = ()) -> Config:
    """Reads `[recipe.yaml] key=value ...`, or raises an `InputError` that names the bad key."""
    settings: list[tuple[str, Any]] = []
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        settings += _read_recipe(_find_recipe(arguments[0]))
        arguments = arguments[1:]
    settings += map(_read_argument, arguments)

    schema = OmegaConf.structured(Config)
    for key, value in settings:
        _assign(schema, key, value)
    for key in sorted(OmegaConf.missing_keys(schema)):
        raise InputError(f"the recipe needs a value for {key}: add {key}=...")
    try:
        config = msgspec.convert(OmegaConf.to_container(schema, resolve=True), Config)
    except msgspec.ValidationError as error:
        reason, _, where = str(error).partition(" - at `$.")
        key = re.split(r"[\[`]", where)[0]
        value = OmegaConf.select(schema, key)
        raise InputError(f"{key}={value}: {reason.replace('`', '')}") from None
    for problem in _problems(config):
        raise InputError(problem)
    return config


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as text, and refuses a key that appears twice."""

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
    if name in shipped and not path.is_file():
        return shipped[name]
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
    return list(document.items())


def _read_argument(argument: str) -> tuple[str, Any]:
    key, equals, value = argument.partition("=")
    if not equals:
        raise InputError(f"{argument}: expected key=value (a recipe file must come first)")
    takes_text = isinstance(_DEFAULTS.get(key), str | None)
    if value.startswith(("[", "{")) and (key in _SECTIONS or not takes_text):
        return key, _parse_yaml(value, key)
    return key, value


def _assign(schema: DictConfig, key: str, value: Any) -> None:
    if key in _SECTIONS:
        if not isinstance(value, dict) and value not in _NULLS:
            example = next(name for name in _DEFAULTS if name.startswith(f"{key}."))
            raise InputError(f"{key}={value}: {key} is a section; set a key in it, like {example}")
        for name, inner in value.items() if isinstance(value, dict) else ():
            _assign(schema, f"{key}.{name}", inner)
        return
    if key not in _DEFAULTS:
        close = [name for name in _DEFAULTS if name.endswith(f".{key}")]
        close = close or difflib.get_close_matches(key, _DEFAULTS, n=1)
        hint = f"did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys"
        raise InputError(f"unknown key {key}; {hint}")
    try:
        OmegaConf.update(schema, key, _for_omegaconf(key, value), merge=False)
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        reason = str(error).splitlines()[0]
        if key in ("islands", "sync_every"):
            reason = "expected a whole number, or a list such as " + (
                "[east,west]" if key == "islands" else "[8,4]"
            )
        raise InputError(f"{key}={value}: {reason}") from None


def _for_omegaconf(key: str, value: Any) -> Any:
    if value in _NULLS:
        return None
    # omegaconf converts text to a field's type, except where that is a union.
    if key == "sync_every":
        return [int(item) for item in value] if isinstance(value, list) else int(value)
    if key == "islands" and not isinstance(value, list):
        return int(value)
    return _escaped(value)


def _escaped(value: Any) -> Any:
    """Keeps omegaconf from reading `${` as a reference."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def _rl_problems(config: Config) -> Iterator[str]:
    if config.rl.reward is None:
        if config.rl != RlConfig():
            yield "the rl settings need rl.reward=file.py:function"
        return
    if config.data.train is None:
        yield "rl.reward needs prompts: add data.train=FILE.jsonl"
    if config.ranks > 1:
        yield f"ranks={config.ranks}: with rl.reward an island has one rank; use more islands"
    if config.lora.rank is not None:
        yield "lora.rank cannot be used with rl.reward: workers follow a plain model's weights"
    if config.site.lighthouse is not None and config.publish is None:
        yield "rl.reward between sites needs publish=URL, a store that every site's workers follow"


def _problems(config: Config) -> Iterator[str]:
    """What is wrong between keys, or in ways that a type cannot say."""
    names = config.island_names
    for key, name in [("name", config.name or "run"), *(("islands", name) for name in names)]:
        if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,63}", name):
            yield f"{key}={name}: a name has 1 to 64 characters, no / \\ or :, and no leading dot"
    if not names or len(set(names)) < len(names):
        yield f"islands={names}: give each island a name of its own"

    steps = config.sync_every if isinstance(config.sync_every, list) else [config.sync_every]
    if isinstance(config.sync_every, list) and len(steps) != len(names):
        yield f"sync_every={steps}: give one number, or one for each of the {len(names)} islands"
    if any(count % config.fragments for count in steps):
        yield f"sync_every={config.sync_every}: must be a multiple of fragments={config.fragments}"
    if config.fragment_sync_delay >= (gap := min(steps) // config.fragments):
        yield (
            f"fragment_sync_delay={config.fragment_sync_delay}: "
            f"must be below sync_every / fragments, which is {gap}"
        )

    for section in ("visible", "pulse", "topk"):
        try:
            config.rule(section)
        except ValueError as error:
            yield f"{section}: {error}"

    if config.lora.rank is None and (config.lora.alpha or config.lora.targets):
        yield "lora.alpha and lora.targets need lora.rank"
    if config.publish is not None:
        if config.lora.rank is not None:
            yield "publish cannot be used with lora.rank: followers expect a plain model's weights"
        if re.match(r"\w+://([^/]*:[^/]*@|.*\?)", config.publish):
            yield "publish: settings are saved and logged, so give credentials in the environment"
    yield from _rl_problems(config)

    site = config.site
    if site.lighthouse is None:
        if site.island is not None:
            yield "site.island needs site.lighthouse=HOST:PORT, where the islands meet"
        return
    try:
        split_address(site.lighthouse)
    except InputError as error:
        yield f"site.lighthouse={error}"
    if site.island not in names:
        yield f"site.island must say which island this is: one of {', '.join(names)}"
    if config.name is None:
        yield "a run between sites needs name=..., the same at each, by which it resumes"
    if config.min_islands > len(names):
        yield f"site.min_islands={site.min_islands}: there are only {len(names)} islands"
