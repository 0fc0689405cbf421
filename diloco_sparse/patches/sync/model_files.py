"""The files that a model needs beside its weights, such as its config and its tokenizer."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torch import nn

from diloco_sparse.patches.models import saved
from diloco_sparse.patches.tensors.safetensors_file import holds_weights, names_in

CONFIG = "config.json"
Files = dict[str, bytes]
"""The contents of files, by their paths within the model's folder."""

_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.\w+|[^/]*\.(model|tiktoken)")
_WITH_TOKENIZER = re.compile(r"\w*(token|processor|chat_template).*|merges\.txt|\w+\.py")


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(map(_VOCABULARY.fullmatch, names))


def goes_with_tokenizer(name: str) -> bool:
    """Whether this is a tokenizer's file, or another that a model cannot save, such as its code."""
    return bool(_VOCABULARY.fullmatch(name) or _WITH_TOKENIZER.fullmatch(name))


def read(folder: Path, wanted: Callable[[str], bool] = bool) -> Files:
    """A folder's files, but for its weights, which are older than any that are published."""
    names = filter(wanted, names_in(folder))
    return {name: (folder / name).read_bytes() for name in names if not holds_weights(name)}


def with_tokenizer(files: Files, module: nn.Module) -> Files:
    """Unless the files have one, add the tokenizer from where a transformers model was loaded."""
    model = saved.pretrained(module)
    if has_tokenizer(files) or not getattr(model, "name_or_path", ""):
        return files
    from transformers.utils.hub import cached_file

    with suppress(OSError):
        if config := cached_file(model.name_or_path, CONFIG, local_files_only=True):
            size = json.loads(Path(config).read_bytes()).get("vocab_size")
            if size in (None, getattr(model.config, "vocab_size", size)):  # Else it is outdated.
                return read(Path(config).parent, goes_with_tokenizer) | files
    return files
