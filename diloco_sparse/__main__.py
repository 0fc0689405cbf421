"""The `diloco-sparse` command."""

import os


def main() -> None:
    # torchft reads this when it is imported, and otherwise prints twenty lines a round.
    os.environ.setdefault("RUST_LOG", "error")

    from diloco_recipes.cli import app

    app(prog_name="diloco-sparse")


if __name__ == "__main__":
    main()
