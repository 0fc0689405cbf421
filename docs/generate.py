"""Writes the config and API reference from the code. Run it with `make docs`.

What stands above a page's marker is written by hand, and is kept.
"""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diloco_sparse
from diloco_recipes.runs import MAY_CHANGE
from diloco_recipes.schema import describe_keys

REFERENCE = Path(__file__).parent / "reference"
MARKER = "<!-- `make docs` generates the rest. -->"

# torchtitan's module is left to its guide, because it cannot be imported without torchtitan.
INTEGRATIONS = {
    "huggingface": ["SparseDiLoCoCallback"],
    "wandb": ["start_run", "WandbCallback"],
    "vllm": ["Loader"],
    "sglang": ["Loader"],
}
MODULES = ["cli", "errors", "history", "keys", "naming", "patches", "ranks", "shards", "store"]
NOT_CONSTRUCTED = ["Publication", "RoundReport"]
WITHOUT_PUBLIC_METHODS = ["Dense", "Pulse", "TopK", "Visible"]
SECTION = re.compile(r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def config_reference() -> Iterator[str]:
    sections: dict[str, list[str]] = {}
    for key, default, meaning in describe_keys():
        mark = "†" if key.startswith(MAY_CHANGE) else ""
        section = key.rpartition(".")[0]
        sections.setdefault(section, []).append(f"- `{key}={default}`{mark}: {meaning}")
    for section, lines in sections.items():
        yield f"## `{section}`" if section else "## The run"
        yield "\n".join(lines)


def api_reference() -> Iterator[str]:
    public = {name: getattr(diloco_sparse, name) for name in diloco_sparse.__all__}
    errors = [name for name in public if name.endswith("Error")]
    for name in sorted(public.keys() - errors, key=lambda name: (name != "SparseDiLoCo", name)):
        yield from entry(name, public[name])
    yield "## Errors"
    yield "\n".join(item(name, public[name].__doc__) for name in errors)
    for module, names in INTEGRATIONS.items():
        for name in names:
            thing = getattr(library_module(f"integrations.{module}"), name)
            yield from entry(f"integrations.{module}.{name}", thing)
    yield "## Public modules"
    yield "\n".join(item(name, library_module(name).__doc__.split("\n\n")[0]) for name in MODULES)


def library_module(name: str) -> Any:
    return importlib.import_module(f"diloco_sparse.{name}")


def entry(title: str, thing: Any) -> Iterator[str]:
    """A class or a function: its signature, its docstring, and its documented members."""
    yield f"## `{title}`"
    if title not in NOT_CONSTRUCTED:
        yield f"`{thing.__name__}{signature(thing)}`"
    yield markdown(inspect.getdoc(thing))
    if inspect.isclass(thing) and title not in WITHOUT_PUBLIC_METHODS:
        public = [item(name, text) for name, text in members(thing) if text and name[0] != "_"]
        if public:
            yield "Members:"
            yield "\n".join(public)


def members(cls: type) -> Iterator[tuple[str, str | None]]:
    """A class's own fields, properties and methods, each with its docstring."""
    # Python keeps the string under a field only in the source.
    (definition,) = ast.parse(inspect.getsource(cls)).body
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, text
    for name, member in vars(cls).items():
        if isinstance(member, property):
            yield name, member.__doc__
        elif name[0] != "_" and inspect.isfunction(method := getattr(cls, name)):
            yield name + signature(method), method.__doc__


def signature(function: Any) -> str:
    """The parameters with their defaults, but without `self` and without types."""
    parameters = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(shown))


def markdown(docstring: str) -> str:
    """A docstring in Google's style, with each of its sections as a list."""

    def as_list(section: re.Match[str]) -> str:
        title, body = section.groups()
        entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
        items = "".join(item(*entry.split(": ", 1)) + "\n" for entry in entries)
        return f"It raises:\n{items}" if title == "Raises" else items

    return SECTION.sub(as_list, docstring).strip()


def item(name: str, docstring: str) -> str:
    """One item of a list. A docstring's own lists are nested in it."""
    prose, *lists = re.split(r"\n+(?=- )", markdown(inspect.cleandoc(docstring)))
    return "\n  ".join([f"- `{name}`: {' '.join(prose.split())}", *lists])


def pages() -> dict[Path, str]:
    """The text that each generated page should have."""
    texts = {}
    for name, blocks in ("config.md", config_reference()), ("api.md", api_reference()):
        by_hand, _ = (REFERENCE / name).read_text(encoding="utf-8").split(MARKER)
        texts[REFERENCE / name] = by_hand + "\n\n".join([MARKER, *blocks]) + "\n"
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
