"""Finds the data files that the settings name."""

from pathlib import Path

from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.user_code import names_a_function


def find_data(config: Config) -> dict[str, Path]:
    """The data files, by the setting that names each. Data from a function has no file."""
    files = {}
    for key, name in (("data.train", config.data.train), ("data.held_out", config.data.held_out)):
        if name is not None and not (config.rl.reward and names_a_function(name)):
            files[key] = Path(name).expanduser()
            if not files[key].is_file():
                raise InputError(f"{key}={name}: no such file")
    return files
