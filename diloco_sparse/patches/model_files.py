"""The files that a model needs beside its weights, such as its config and its tokenizer."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torch import nn

from diloco_sparse.patches import saved
from diloco_sparse.patches.safetensors_file import checked_name, holds_weights, names_in

CONFIG = "config.json"
Files = dict[str, bytes]
"""The contents of files, by their paths within the model's folder."""

_VOCABULARY = re.compile(r"(tokenizer|vocab|tekken)\.\w+|[^/]*\.(model|tiktoken)")
_WITH_TOKENIZER = re.compile(
    r"(\w*(tokenizer|processor)_config|special_tokens_map|added_tokens)\.json|merges\.txt"
    r"|tokenizer\.model\.\w+|chat_template\.\w+|additional_chat_templates(/.*)?|\w+\.py"
)


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(map(_VOCABULARY.fullmatch, names))


def goes_with_tokenizer(name: str) -> bool:
    """Whether this is a tokenizer's file, or another that a model cannot save, such as its code."""
    return bool(_VOCABULARY.fullmatch(name) or _WITH_TOKENIZER.fullmatch(name))


def read(folder: Path, wanted: Callable[[str], bool] = bool) -> Files:
    """A folder's files, but for its weights, which are older than any that are published."""
    names = (name for name in names_in(folder) if wanted(name) and not holds_weights(name))
    return {checked_name(name): (folder / name).read_bytes() for name in names}


def with_tokenizer(files: Files, module: nn.Module) -> Files:
    """Unless the files have one, add the tokenizer from where a transformers model was loaded."""
    model = saved.pretrained(module)
    if has_tokenizer(files) or not getattr(model, "name_or_path", ""):
        return files
    from transformers.utils.hub import cached_file

    with suppress(OSError):
        if config := cached_file(model.name_or_path, CONFIG, local_files_only=True):
            stored, own = json.loads(Path(config).read_bytes()), model.config.get_text_config()
            size = (stored.get("text_config") or stored).get("vocab_size")
            if size in (None, getattr(own, "vocab_size", size)):  # Else it is outdated.
                found = read(Path(config).parent, goes_with_tokenizer)
                has_code = "auto_map" in stored or any(b'"auto_map"' in d for d in found.values())
                return {n: d for n, d in found.items() if has_code or not n.endswith(".py")} | files
    return files
