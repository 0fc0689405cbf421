"""Lists the settings with their defaults and meanings, which it reads from the schema's source."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator

from diloco_sparse.training.config import schema


def describe_keys() -> Iterator[tuple[str, str, str]]:
    """Each key, its default and its meaning."""
    config, meanings = schema.Config(), {}
    for section in ast.parse(inspect.getsource(schema)).body:
        if isinstance(section, ast.ClassDef):
            meanings[section.name, ""] = ast.get_docstring(section) or ""
            for pair in itertools.pairwise(section.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        meanings[section.name, name] = text
    for key, default in schema.flatten(config).items():
        path, _, name = key.rpartition(".")
        owner = type(getattr(config, path) if path else config).__name__
        shown = default if isinstance(default, str) else json.dumps(default)
        yield key, shown, meanings.get((owner, name), meanings[owner, ""])
