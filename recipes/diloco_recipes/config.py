"""Turns a YAML recipe and `key=value` arguments into a checked `Config`.

omegaconf reads and merges them, and resolves references such as `${oc.env:NAME}`. msgspec then
checks each value against the schema, and the rest of this file what types cannot express.
"""

import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import torch
import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diloco_recipes.errors import InputError, one_line
from diloco_recipes.schema import (
    Config,
    DataConfig,
    RlConfig,
    flatten,
    is_loopback,
    split_address,
    type_of,
)
from diloco_sparse.keys import NO_KEY, read_key_file, require_key


def read_key(config: Config) -> bytes | None:
    """The key in `key_file`, or else the one that the environment names."""
    name = config.key_file
    # The message omits the value, which may be a key that was given in place of a path.
    if name not in (None, NO_KEY) and not Path(str(name)).expanduser().is_file():
        raise InputError("key_file: no such file; `diloco-sparse keygen FILE` makes one")
    return read_key_file(name)


def read_key_to_train(config: Config) -> bytes | None:
    """As `read_key`, but weights that leave this machine need a key, or the word `none`."""
    key, site = read_key(config), config.site
    places = [site.bucket, config.publish]
    if site.lighthouse is not None:
        hosts = split_address(site.lighthouse)[0], site.host or "localhost"
        places += [f"tcp://{host} and its network" for host in hosts if not is_loopback(host)]
    try:
        for place in places:
            require_key(config.key_file, place)
    except ValueError as error:
        raise InputError(f"key_file: {error}") from None
    return key


_TYPES = {key: type_of(key) for key in flatten(Config())}
_SECTIONS = {key.partition(".")[0] for key in _TYPES if "." in key}
_FILES = str | list[str] | None
_PACKAGE = Path(__file__).parent
SHIPPED = (_PACKAGE / "shipped", _PACKAGE.parent)
_COLUMNS = (
    *("text", "prompt", "completion", "question", "answer", "messages", "tools"),
    *("instruction", "input", "output", "conversations", "system", "history", "reasoning"),
)
_SECRET = re.compile(
    r"""
    ://[^@\s]*:[^@\s]*@     # A URL with a password, which may have a slash in it.
    | https?://[^/\s]*@     # A URL with a token for a user name.
    | ://\S*\?\S*=          # A URL with a query, such as a signature.
    | oc\.env:\W*\w*(KEY|TOKEN|SECRET|PASSWORD|CONNECTION_STRING)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


def load_config(arguments: Sequence[str] = (), *, unused: Collection[str] = ()) -> Config:
    """Read `[recipe.yaml] key=value ...`, or raise an `InputError` that names the bad key.

    `unused` names text settings that the command has no use for, so that they need not be given.
    """
    settings = OmegaConf.create(asdict(Config()))
    # `Path.is_file` would raise for a setting that is too long to be a file's name.
    if arguments and ("=" not in arguments[0] or os.path.isfile(arguments[0])):  # noqa: PTH113
        for key, value in _read_recipe(_find_recipe(arguments[0])).items():
            _set(settings, str(key), value)
        arguments = arguments[1:]
    for argument in arguments:
        _set(settings, *_read_argument(argument))
    for key in unused:
        if OmegaConf.select(settings, key, throw_on_resolution_failure=False) is None:
            _set(settings, key, "unused")
    unresolved: Any = OmegaConf.to_container(settings)
    for key in _TYPES:
        _check(settings, key, reduce(getitem, key.split("."), unresolved))
    config = msgspec.convert(OmegaConf.to_container(settings, resolve=True), Config, strict=False)
    if "site.island" in unused:
        config.site.island = next(iter(config.island_names), None) if config.between_sites else None
    if problem := next(_problems(config), None):
        raise InputError(problem)
    return config


def as_recipe(config: Config) -> str:
    """The YAML that loads as this config."""
    return OmegaConf.to_yaml(_escaped(asdict(config), lambda text: True))


def _escaped(value: Any, is_literal: Callable[[str], bool]) -> Any:
    """A value whose literal texts omegaconf cannot take for references."""
    if isinstance(value, dict):
        return {key: _escaped(item, is_literal) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, is_literal) for item in value]
    if isinstance(value, str) and is_literal(value):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """Turn an error of omegaconf or of its YAML parser into one line."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "check its quotes and brackets, and indent with plain spaces"
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}; {hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: {one_line(error)}; save the file as UTF-8") from None
    except OmegaConfBaseException as error:
        hint = r"a reference looks like ${oc.env:NAME}, and \${ stands for the text ${"
        raise InputError(f"{source}: {str(error).splitlines()[0]}; {hint}") from None
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(f"{source}: {one_line(error)}") from None


def _find_recipe(name: str) -> Path:
    _refuse_secret("the recipe's name", name)
    path = Path(name).expanduser()
    shipped = {file.stem: file for folder in SHIPPED for file in folder.glob("*.yaml")}
    if (stem := name.removesuffix(".yaml")) in shipped and not path.is_file():
        return shipped[stem]
    if not path.exists():
        raise InputError(
            f"{name} is not a file, a key=value or a shipped recipe ({', '.join(sorted(shipped))})"
        )
    return path


def _read_recipe(path: Path) -> dict[Any, Any]:
    manifest = path.with_name("run.json")
    with _reading(path), path.open("rb") as file:
        if in_run_folder := path.name == "config.yaml" and manifest.exists():
            # Earlier releases wrote this file with PyYAML, and escaped nothing in it.
            stored = manifest.read_text(encoding="utf-8")
            document = _escaped(yaml.safe_load(file), lambda text: json.dumps(text) in stored)
        else:
            document = OmegaConf.to_container(OmegaConf.load(file))
    if not document:
        raise InputError(f"{path}: the recipe is empty")
    if not isinstance(document, dict):
        raise InputError(f"{path}: a recipe is a YAML mapping, with lines such as `rounds: 10`")
    # A config.yaml that has the retired keys is of a run that took SGD's step whatever was set.
    visible, outer = document.get("visible"), document.get("outer")
    if isinstance(visible, dict) and isinstance(outer, dict):
        for name in ("spacings", "displacements"):
            if name in visible and (in_run_folder or visible[name] is None):
                del visible[name]
                outer.setdefault("optimizer", "sgd")
    return document


def _read_argument(argument: str) -> tuple[str, Any]:
    """A value is YAML, unless its key takes text: then `007` and `a #1` stay as they were typed."""
    key, equals, text = argument.partition("=")
    _refuse_secret("an argument", key)
    if not equals:
        raise InputError(f"{argument}: expected key=value (a recipe file must come first)")
    if _TYPES.get(key) == _FILES and re.fullmatch(r"\[.*[,./].*\]", text):
        return key, [name.strip().strip("'\"") for name in text[1:-1].split(",")]
    if _TYPES.get(key) in (str, str | None, _FILES) and text.lower() not in ("~", "null"):
        return key, text
    with _reading(key):
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return key, parsed["value"]


def _set(settings: DictConfig, key: str, value: Any) -> None:
    """Set a key, or those of a section one by one: a merge would pass over a `???`."""
    if key in _TYPES:
        if key != "key_file":  # It is refused later, unquoted, unless it names a file.
            _refuse_secret(key, value)
        with _reading(key):
            OmegaConf.update(settings, key, value, merge=False)
    elif key in _SECTIONS and isinstance(value, dict | None):
        for name, inner in (value or {}).items():
            _set(settings, f"{key}.{name}", inner)
    elif key in _SECTIONS:
        example = next(name for name in _TYPES if name.startswith(f"{key}."))
        raise InputError(f"{key} is a section; set a key in it, like {example}")
    else:
        close = [name for name in _TYPES if name.endswith(f".{key}")]
        names = " or ".join(close or difflib.get_close_matches(key, _TYPES, n=1))
        hint = f"did you mean {names}?" if names else "`diloco-sparse keys` lists them"
        raise InputError(f"unknown key {key}; {hint}")


def _check(settings: DictConfig, key: str, written: Any) -> None:
    """Resolve a key and check its value. Errors quote a reference, and not what it stands for."""
    if written == MISSING:
        raise InputError(f"the recipe needs a value for {key}: add {key}=...")
    with _reading(f"{key}={written}"):
        value = OmegaConf.select(settings, key)
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    _refuse_secret(key, value)
    # An empty text is a variable that failed to arrive. As a path it would mean this folder.
    if "" in (value if isinstance(value, list) else [value]):
        raise InputError(f"{key}={written}: the value is empty; null leaves a key unset")
    try:
        msgspec.convert(value, _TYPES[key], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{key}={written}: {_expected(_TYPES[key], error)}") from None


def _expected(kind: Any, error: msgspec.ValidationError) -> str:
    if get_origin(kind) is Literal:
        return f"expected one of {list(get_args(kind))}"
    reason = str(error).replace("`", "").replace("array", "[list]").replace("object", "{mapping}")
    return reason + "; put text in quotes" * bool(re.search("str.*, got (int|float|bool)", reason))


def _refuse_secret(key: str, value: object) -> None:
    """No setting may hold a secret, so that all of them can be printed, saved and logged."""
    if _SECRET.search(str(value)):
        raise InputError(
            f"{key}: settings are saved and logged, so give credentials in the environment, and "
            "neither in a URL nor by a reference to a variable named as a key, a token or a secret"
        )


def _problems(config: Config) -> Iterator[str]:
    """Yield a message for each problem. Use only the first: later checks assume earlier ones."""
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

    for key, listed in (("seeds", config.seeds), ("compressors", config.compressors)):
        if len(set(listed)) < len(listed):
            yield f"{key}={listed}: give each only once"
    yield from _data_problems(config.data)
    if config.from_scratch and config.lora.rank is not None:
        yield "lora.rank cannot be used with from_scratch: adapters need a trained model"
    if config.inner.optimizer == "muon" and not hasattr(torch.optim, "Muon"):
        yield "inner.optimizer=muon needs torch 2.9 or later"
    if config.lora.rank is None and (config.lora.alpha or config.lora.targets):
        yield "lora.alpha and lora.targets need lora.rank"
    if config.publish_dtype == "fp8" and config.lora.rank and config.lora.publish == "adapter":
        yield "publish_dtype=fp8 needs lora.publish=merged: an adapter is not quantized"
    yield from _rl_problems(config)
    yield from _site_problems(config)


def _data_problems(data: DataConfig) -> Iterator[str]:
    if unknown := data.columns.keys() - set(_COLUMNS):
        yield f"data.columns: {min(unknown)} is none of {', '.join(_COLUMNS)}"
    if not data.train and (data.streaming or data.split or data.config or data.train == []):
        yield "data.train is missing: name files, a folder, or a dataset on the Hub"
    if data.held_out_split and not (data.held_out or data.train):
        yield "data.held_out_split needs data.train or data.held_out"


def _site_problems(config: Config) -> Iterator[str]:
    site, names = config.site, config.island_names
    if not config.between_sites:
        if site.island is not None:
            yield "site.island needs site.bucket=URL or site.lighthouse=HOST:PORT, to meet at"
        return
    if site.lighthouse is not None:
        if site.bucket is not None:
            yield "sites meet at site.bucket or at site.lighthouse: give only one"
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


def _rl_problems(config: Config) -> Iterator[str]:
    if config.rl.reward is None:
        if config.rl != RlConfig():
            yield "the rl settings need rl.reward=file.py:function"
        return
    if config.data.train is None:
        yield "rl.reward needs prompts: add data.train=FILE.jsonl"
    for key, is_set, reason in (
        (f"ranks={config.ranks}", config.ranks > 1, "an island has one rank; use more islands"),
        ("lora.rank", config.lora.rank, "workers follow a plain model's weights"),
        ("balance_steps", config.balance_steps, "workers sample for every step ahead"),
        ("publish_dtype=fp8", config.publish_dtype == "fp8", "workers sample from BF16 weights"),
        ("from_scratch", config.from_scratch, "workers load a trained model"),
        ("data.streaming", config.data.streaming, "prompts are held in memory"),
        ("data.accumulate", config.data.accumulate > 1, "rl.train_prompts splits its steps"),
        ("activation_checkpointing", config.activation_checkpointing, "lower rl.train_prompts"),
    ):
        if is_set:
            yield f"{key} cannot be used with rl.reward: {reason}"
    if config.between_sites and config.publish is None:
        yield "rl.reward between sites needs publish=URL, a store that every site's workers follow"
