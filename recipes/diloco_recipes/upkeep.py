"""`export` and `fork`, which need a run's settings only where its bucket lacks some weights."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from safetensors.torch import save_file

from diloco_recipes import models, replay, runs
from diloco_recipes.config import load_config, read_key
from diloco_recipes.corpus import Corpus
from diloco_recipes.errors import InputError, blaming, writing
from diloco_recipes.experiment import export_by_ranks
from diloco_recipes.launch import Job
from diloco_recipes.network import Groups
from diloco_recipes.outputs import export_model, weights_digest
from diloco_recipes.schema import Config
from diloco_sparse import MismatchError
from diloco_sparse.history import History
from diloco_sparse.keys import NO_KEY
from diloco_sparse.patches import NAMES, place, saved_form
from diloco_sparse.ranks import RankGroup
from diloco_sparse.store import replacing

_OF_MODEL = "config.json", "generation_config.json", "adapter_config.json", NAMES
_COMPARED: tuple[str, ...] = "compressor", "visible", "pulse", "topk", "outer", "name"
_COMPARED += "reject_outliers", "balance_steps"
_MODEL = "model", "tokenizer", "from_scratch", "text_only", "seed", "lora"
"""The keys that a fork can change, and those that build the model with which the run began."""


def export(given: list[str], round: int | None, output: Any, key: Any, console: Console) -> None:
    """`given` is a URL, the settings of `run`, or both."""
    is_path = given and not re.match(r"[\w.]+=", given[0]) and not Path(given[0]).is_file()
    is_url = is_path and ("/" in given[0] or Path(given[0]).is_dir() or len(given) == 1)
    url = given.pop(0) if is_url else None  # A bare word before settings is a shipped recipe.
    config = load_config(given, unused=("site.island", "data.train"))
    if (url := url or config.site.bucket) is None:
        raise InputError("export reads a bucket: give it the URL, or settings with site.bucket")
    run = History(url, key or read_key(config) or NO_KEY)
    shown = run.shown(run.newest) if round is None else round
    if (output := output or Path(f"round-{shown}")).exists():
        raise InputError(f"{output} exists, and is never overwritten")
    config = runs.as_started(config, runs.agreed_settings(run.settings))
    job, kind, digest = Job(config, Corpus([], []), run.key, output), "model", None
    if is_url and all(each.startswith("key_file=") for each in given):
        kind = _export_alone(run, round, output)
    elif run.is_paired:
        config.site.bucket = url
        digest = export_by_ranks(job, run.settings, run.find(round, from_start=True), console)
    else:
        digest = weights_digest(model := _trained_model(run, round, config, files := run.files()))
        tokenizer_files = {n: data for n, data in files.items() if n not in _OF_MODEL}
        export_model(job, model, output, tokenizer_files)  # A Trainer may have changed those.
    console.print(f"round    {shown} of {run.planned or run.shown(run.newest)}")
    console.print(f"digest   {digest}\n" * bool(digest) + f"{kind:<8} {output}")


def _trained_model(run: History, round: int | None, config: Config, files: dict[str, bytes]) -> Any:
    """The model at a round. A frozen base is tried in each dtype, until its digest is the run's."""
    if config.lora.rank is None and (text := files.get("adapter_config.json")):
        lora, keys = config.lora, ("r", "lora_alpha", "target_modules")
        lora.rank, lora.alpha, lora.targets = map(json.loads(text).get, keys)
    model, errors = _starting_model(config), []
    base = {p: p.data for p in model.parameters() if not p.requires_grad}
    for dtype in (None, torch.bfloat16, torch.float32, torch.float16) if base else [None]:
        for parameter, loaded in base.items():
            parameter.data = loaded.to(dtype or loaded.dtype)
        try:
            replay.reader(run, round, model).catch_up()
            return model.float()
        except MismatchError as error:
            errors.append(error)
    raise MismatchError("only plain LoRA on its own base is merged: " * bool(base) + str(errors[0]))


def _export_alone(run: History, round: int | None, output: Path) -> str:
    """Write what the bucket alone can give, and say what that is."""
    files, name, tensors = run.files(), "model.safetensors", None
    config = json.loads(files.get("config.json", "{}"))
    if build := getattr(transformers, config.get("architectures", ["None"])[0], None):
        with blaming("the run's config.json"):  # It must not choose a kernel to download.
            options = {"dtype": torch.float32, "attn_implementation": "eager"}
            model = build._from_config(build.config_class.from_dict(config), **options)
        with suppress(MismatchError):  # Some of its weights are frozen.
            replay.reader(run, round, model).catch_up()
            kind, tensors = "model", saved_form(model, merge_adapters=False, keep=True)[1]
    if tensors is None:
        (reader := replay.reader(run, round)).catch_up()
        state, names = reader.state_dict(), json.loads(files.pop(NAMES, "{}"))
        tensors = state["anchor"] | {n: t for n, _, t in state["buffers"] if t is not None}
        held = {re.sub(r"^\d+/(module\.)?", "", key): tensor for key, tensor in tensors.items()}
        if names and held.keys() >= {*names.values()}:
            tensors = {saved: held[own].clone() for saved, own in names.items()}
            kind, name = "adapter", "adapter_model.safetensors"
        else:  # With a config, a loader would make up the weights that are missing.
            kind, files = "tensors", {}
    with writing(output), replacing(output) as folder:
        folder.mkdir(parents=True)
        for file, content in files.items():
            place(folder, file).write_bytes(content)
        save_file(tensors, folder / name, {"format": "pt"})
    return kind


def changes(run: History, given: list[str]) -> tuple[Any, dict[str, str], Any]:
    """The starting model, the labels and the outer SGD for a fork with the `given` keys changed."""
    keys = {".".join(argument.partition("=")[0].split(".")[:2]) for argument in given}
    asked = {key.partition(".")[0] for key in keys}
    if unknown := asked - {*_COMPARED, *_MODEL}:
        why = "fork takes KEY=VALUE for what sites compare; give other settings to the sites"
        raise InputError(f"{min(unknown)}: {why}")
    config = runs.as_started(load_config(given), agreed := runs.agreed_settings(run.settings))
    labels = dict(run.settings)
    name = config.compressor if "compressor" in asked else labels["compressor"]
    if name != labels["compressor"]:
        kept = {label: text for label, text in labels.items() if not label.startswith("compressor")}
        labels = kept | config.rule(name).labels()
    for label, text in config.rule(name).labels().items():
        labels |= {label: text} if label.replace("compressor's ", f"{name}.") in keys else {}
    if "name" in asked and runs.NAME in labels:
        labels[runs.NAME] = str(config.name)
    for name in asked & {"reject_outliers", "balance_steps"}:
        labels[f"setting {name}"] = str(getattr(config, name))
    if labels.get("setting balance_steps") == "False":  # Sites state it only if it is on.
        del labels["setting balance_steps"]
    model = _starting_model(config) if asked.intersection(_MODEL) else None
    sgd = config.outer_settings() if "outer" in asked else None
    if sgd and "outer.momentum" not in keys and "outer.momentum" in agreed:
        del sgd["nesterov"]  # That goes with the momentum, which stays.
    return model, labels, sgd


def _starting_model(config: Config) -> Any:
    # It reads no data, so no length of a sequence may be held against the model.
    models.check_model(config := replace(config, ranks=1, data=replace(config.data, seq_len=2)))
    return models.place_model(config, torch.device("cpu"), Groups(RankGroup()))[0]
