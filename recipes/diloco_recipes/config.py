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

from diloco_recipes.errors import InputError, blaming, one_line
from diloco_recipes.schema import Config, Files, RlConfig, is_loopback, keys, split_address
from diloco_sparse.keys import NO_KEY, load_key, require_key

SHIPPED = Path(__file__).with_name("shipped"), Path(__file__).parents[1]
"""Where the recipes are in a wheel, and in a clone."""
_TYPES = {key: field.type for key, field in keys()}
_COLUMNS = ["text", "prompt", "completion", "question", "answer", "messages", "tools", "system"]
_COLUMNS += ["instruction", "input", "output", "conversations", "history", "reasoning"]
_SECRET = re.compile(
    r"(?i)://[^@\s]*:[^@\s]*@"  # A URL with a password, which may have a slash in it.
    r"|https?://[^/\s]*@"  # A URL with a token for a user name.
    r"|://\S*\?\S*="  # A URL with a query, such as a signature.
    r"|oc\.env:\W*\w*(KEY|TOKEN|SECRET|PASSWORD|CONNECTION_STRING)\b"
)


def load_config(arguments: Sequence[str] = (), *, unused: Collection[str] = ()) -> Config:
    """Read `[recipe.yaml] key=value ...`. The text settings that are `unused` may be missing."""
    settings = OmegaConf.create(asdict(Config()))
    for index, argument in enumerate(arguments):
        # `Path.is_file` would raise for a setting that is too long to be a file's name.
        is_recipe = index == 0 and ("=" not in argument or os.path.isfile(argument))  # noqa: PTH113
        for key, value in (_read_recipe if is_recipe else _read_argument)(argument).items():
            _set(settings, str(key), value)
    for key in unused:
        if OmegaConf.select(settings, key, throw_on_resolution_failure=False) is None:
            _set(settings, key, "unused")
    unresolved: Any = OmegaConf.to_container(settings)
    for key in _TYPES:
        _check(settings, key, reduce(getitem, key.split("."), unresolved))
    config = msgspec.convert(OmegaConf.to_container(settings, resolve=True), Config, strict=False)
    if "site.island" in unused:
        config.site.island = next(iter(config.island_names), None) if config.between_sites else None
    for problems in _plan_problems, _training_problems, _site_problems:
        if problem := next(problems(config), None):  # Later checks assume that earlier ones pass.
            raise InputError(problem)
    return config


def as_recipe(config: Config) -> str:
    """The YAML that loads as this config."""
    return OmegaConf.to_yaml(_escaped(asdict(config), lambda text: True))


def read_key(config: Config) -> bytes | None:
    """The key in `key_file`, or else the one that the environment names."""
    # `load_key` would quote the value, which may be a secret that was given in place of a path.
    if (name := config.key_file) and name != NO_KEY and not Path(name).expanduser().is_file():
        raise InputError("key_file: no such file; `diloco-sparse keygen FILE` makes one")
    return load_key(name)


def read_key_to_train(config: Config) -> bytes | None:
    """As `read_key`, but weights that leave this machine need a key, or the word `none`."""
    key, site = read_key(config), config.site
    hosts = [split_address(site.lighthouse)[0], site.host or "localhost"] if site.lighthouse else []
    networks = [f"tcp://{host} and its network" for host in hosts if not is_loopback(host)]
    with blaming("key_file"):
        for place in site.bucket, config.publish, *networks:
            require_key(config.key_file, place)
    return key


def _read_recipe(name: str) -> dict[Any, Any]:
    _refuse_secret("the recipe's name", name)
    shipped = {file.stem: file for folder in SHIPPED for file in folder.glob("*.yaml")}
    path = Path(name).expanduser()
    path = path if path.is_file() else shipped.get(name.removesuffix(".yaml"), path)
    if not path.exists():
        names = ", ".join(sorted(shipped))
        raise InputError(f"{name} is not a file, a key=value or a shipped recipe ({names})")
    with _reading(path), path.open("rb") as file:
        if in_run_folder := path.name == "config.yaml" and path.with_name("run.json").exists():
            # Earlier releases wrote this file with PyYAML, and escaped nothing in it.
            stored = path.with_name("run.json").read_text(encoding="utf-8")
            document = _escaped(yaml.safe_load(file), lambda text: json.dumps(text) in stored)
        else:
            document = OmegaConf.to_container(OmegaConf.load(file))
    if not (document and isinstance(document, dict)):
        raise InputError(f"{path}: a recipe is a YAML mapping, with lines such as `rounds: 10`")
    # A config.yaml that has the retired keys is of a run that took SGD's step whatever was set.
    visible, outer = document.get("visible"), document.get("outer")
    if isinstance(visible, dict) and isinstance(outer, dict):
        for retired in visible.keys() & {"spacings", "displacements"}:
            if in_run_folder or visible[retired] is None:
                del visible[retired]
                outer.setdefault("optimizer", "sgd")
    return document


def _read_argument(argument: str) -> dict[str, Any]:
    """A value is YAML, unless its key takes text: then `007` and `a #1` stay as they were typed."""
    key, equals, text = argument.partition("=")
    _refuse_secret("an argument", key)
    if not equals:
        raise InputError(f"{argument}: expected key=value (a recipe file must come first)")
    if _TYPES.get(key) == Files and re.fullmatch(r"\[.*[,./].*\]", text):
        return {key: [name.strip().strip("'\"") for name in text[1:-1].split(",")]}
    if _TYPES.get(key) in (str, str | None, Files) and text.lower() not in ("~", "null"):
        return {key: text}
    with _reading(key):
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return {key: parsed["value"]}


def _set(settings: DictConfig, key: str, value: Any) -> None:
    """Set a key, or those of a section one by one: a merge would pass over a `???`."""
    section = [name for name in _TYPES if name.startswith(f"{key}.")]
    if key in _TYPES:
        if key != "key_file":  # It is refused later, unquoted, unless it names a file.
            _refuse_secret(key, value)
        with _reading(key):
            OmegaConf.update(settings, key, value, merge=False)
    elif section and isinstance(value, dict | None):
        for name, inner in (value or {}).items():
            _set(settings, f"{key}.{name}", inner)
    elif section:
        raise InputError(f"{key} is a section; set a key in it, like {section[0]}")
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
        msgspec.convert(value, kind := _TYPES[key], strict=False)
    except msgspec.ValidationError as error:
        why = str(error).replace("`", "").replace("array", "[list]").replace("object", "{mapping}")
        why = f"expected one of {list(get_args(kind))}" if get_origin(kind) is Literal else why
        hint = "; put text in quotes" if re.search("str.*, got (int|float|bool)", why) else ""
        raise InputError(f"{key}={written}: {why}{hint}") from None


def _refuse_secret(key: str, value: object) -> None:
    """No setting may hold a secret, so that all of them can be printed, saved and logged."""
    if _SECRET.search(str(value)):
        where = "neither in a URL nor by a reference to a variable named as a key or a token"
        raise InputError(f"{key}: settings are saved and logged, so give credentials {where}")


def _escaped(value: Any, is_literal: Callable[[str], bool]) -> Any:
    """A value whose literal texts omegaconf cannot take for references."""
    if isinstance(value, dict):
        return {key: _escaped(item, is_literal) for key, item in value.items()}
    if isinstance(value, str) and is_literal(value):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return [_escaped(item, is_literal) for item in value] if isinstance(value, list) else value


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """Turn an error of omegaconf or of its YAML parser into one line."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "check its quotes and brackets, and indent with plain spaces"
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}; {hint}") from None
    except OmegaConfBaseException as error:
        hint = r"a reference looks like ${oc.env:NAME}, and \${ stands for the text ${"
        raise InputError(f"{source}: {str(error).splitlines()[0]}; {hint}") from None
    except (yaml.YAMLError, OSError, RecursionError, ValueError) as error:
        hint = "; save the file as UTF-8" if isinstance(error, yaml.YAMLError) else ""
        raise InputError(f"{source}: {one_line(error)}{hint}") from None


def _plan_problems(config: Config) -> Iterator[str]:
    names, every, delay = config.island_names, config.sync_every, config.fragment_sync_delay or 0
    for key, name in [("name", config.name or "run"), *(("islands", name) for name in names)]:
        if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,63}", name):
            yield f"{key}={name}: a name has 1 to 64 characters, no / \\ or :, and no leading dot"
    for key in "islands", "seeds", "compressors":
        if isinstance(listed := getattr(config, key), list) and len(set(listed)) < len(listed):
            yield f"{key}={listed}: give each only once"
    if not names:
        yield "islands=[]: name at least one"
    if len(steps := every if isinstance(every, list) else [every] * len(names)) != len(names):
        yield f"sync_every={every}: give one number, or one for each of the {len(names)} islands"
    if any(count % config.fragments for count in steps):
        yield f"sync_every={every}: must be a multiple of fragments={config.fragments}"
    if delay >= (gap := min(steps) // config.fragments):
        yield f"fragment_sync_delay={delay}: must be below sync_every / fragments, which is {gap}"
    for section in "visible", "pulse", "topk":
        with blaming(section):
            config.rule(section)


def _training_problems(config: Config) -> Iterator[str]:
    data, lora, reward = config.data, config.lora, config.rl.reward
    if unknown := data.columns.keys() - _COLUMNS:
        yield f"data.columns: {min(unknown)} is none of {', '.join(_COLUMNS)}"
    if not data.train and (data.streaming or data.split or data.config or data.train == []):
        yield "data.train is missing: name files, a folder, or a dataset on the Hub"
    if data.held_out_split and not (data.held_out or data.train):
        yield "data.held_out_split needs data.train or data.held_out"
    if config.from_scratch and lora.rank:
        yield "lora.rank cannot be used with from_scratch: adapters need a trained model"
    if (lora.alpha or lora.targets) and not lora.rank:
        yield "lora.alpha and lora.targets need lora.rank"
    if config.publish_dtype == "fp8" and lora.rank and lora.publish == "adapter":
        yield "publish_dtype=fp8 needs lora.publish=merged: an adapter is not quantized"
    if config.inner.optimizer == "muon" and not hasattr(torch.optim, "Muon"):
        yield "inner.optimizer=muon needs torch 2.9 or later"
    if not reward and config.rl != RlConfig():
        yield "the rl settings need rl.reward=file.py:function"
    if reward and not data.train:
        yield "rl.reward needs prompts: add data.train=FILE.jsonl"
    for key, is_set, reason in (
        (f"ranks={config.ranks}", config.ranks > 1, "an island has one rank; use more islands"),
        ("lora.rank", lora.rank, "workers follow a plain model's weights"),
        ("balance_steps", config.balance_steps, "workers sample for every step ahead"),
        ("publish_dtype=fp8", config.publish_dtype == "fp8", "workers sample from BF16 weights"),
        ("from_scratch", config.from_scratch, "workers load a trained model"),
        ("data.streaming", data.streaming, "prompts are held in memory"),
        ("data.accumulate", data.accumulate > 1, "rl.train_prompts splits its steps"),
        ("activation_checkpointing", config.activation_checkpointing, "lower rl.train_prompts"),
    ):
        if reward and is_set:
            yield f"{key} cannot be used with rl.reward: {reason}"


def _site_problems(config: Config) -> Iterator[str]:
    site, names = config.site, config.island_names
    if not config.between_sites:
        if site.island:
            yield "site.island needs site.bucket=URL or site.lighthouse=HOST:PORT, to meet at"
        return
    if config.rl.reward and not config.publish:
        yield "rl.reward between sites needs publish=URL, a store that every site's workers follow"
    if site.lighthouse and site.bucket:
        yield "sites meet at site.bucket or at site.lighthouse: give only one"
    if site.lighthouse:
        with blaming("site.lighthouse"):
            split_address(site.lighthouse)
    if site.island not in names:
        yield f"site.island must say which island this is: one of {', '.join(names)}"
    if config.name is None:
        yield "a run between sites needs name=..., the same at each, by which it resumes"
    if config.min_islands > len(names):
        yield f"site.min_islands={site.min_islands}: there are only {len(names)} islands"
