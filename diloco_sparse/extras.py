"""Says how to install what is missing. The package is not on PyPI."""


def how_to_install(extra: str) -> str:
    return f"in a clone of the repository, run pip install '.[{extra}]'"
