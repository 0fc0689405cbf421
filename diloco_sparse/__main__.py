"""The `diloco-sparse` command."""

import os
import sys
from importlib.util import find_spec

_RECIPES = ("jinja2", "matplotlib", "omegaconf", "rich", "transformers", "typer", "wandb")


def main() -> None:
    if missing := [name for name in _RECIPES if find_spec(name) is None]:
        sys.exit(
            f"diloco-sparse: the commands need {', '.join(missing)}; "
            "install them with: pip install 'diloco-sparse[recipes]'"
        )
    # torchft reads this when it is imported, and otherwise prints twenty lines a round.
    os.environ.setdefault("RUST_LOG", "error")

    from diloco_sparse.cli import app

    app(prog_name="diloco-sparse")


if __name__ == "__main__":
    main()
