"""The checks on a `Config` that its types cannot express, such as those between settings."""

import re
from collections.abc import Iterator

import torch

from diloco_sparse.training.config.address import split_address
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import Config, DataConfig, RlConfig

_COLUMNS = (
    *("text", "prompt", "completion", "question", "answer", "messages", "tools"),
    *("instruction", "input", "output", "conversations", "system"),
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


def refuse_secret(key: str, value: object) -> None:
    """No setting may hold a secret, so that all of them can be printed, saved and logged."""
    if _SECRET.search(str(value)):
        raise InputError(
            f"{key}: settings are saved and logged, so give credentials in the environment, and "
            "neither in a URL nor by a reference to a variable named as a key, a token or a secret"
        )


def problems(config: Config) -> Iterator[str]:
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
    if config.ranks > 1:
        yield f"ranks={config.ranks}: with rl.reward an island has one rank; use more islands"
    if config.lora.rank is not None:
        yield "lora.rank cannot be used with rl.reward: workers follow a plain model's weights"
    for key, is_set, reason in (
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
