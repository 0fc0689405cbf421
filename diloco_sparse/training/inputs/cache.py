"""Where tokenized corpora are kept between runs."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants


def cache_folder() -> Path:
    """A folder in Hugging Face's cache of assets. A cluster may share that read-only."""
    folder = Path(constants.HF_ASSETS_CACHE, "diloco_sparse")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path("runs", ".cache").absolute()
