"""Converts a setting's text to the type that the schema gives it."""

from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

NULLS = ("", "~", "null", "Null", "NULL")
_TRUTH = {"true": True, "yes": True, "y": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "n": False, "off": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
_NAMES |= {list: "a list such as [a,b]", dict: "a mapping such as {a: b}"}


def types_by_key(schema: type, prefix: str = "") -> dict[str, Any]:
    """The type of each setting of a dataclass, by dotted key."""
    flat: dict[str, Any] = {}
    for name, kind in get_type_hints(schema).items():
        is_section = isinstance(kind, type) and is_dataclass(kind)
        flat |= types_by_key(kind, f"{prefix}{name}.") if is_section else {prefix + name: kind}
    return flat


def convert(value: Any, kind: Any) -> Any:
    """`value` is text, or a list or a dict of texts. A `ValueError` says what was expected."""
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    if NoneType in options and value in NULLS:
        return None
    for option in options:
        if get_origin(option) is list and isinstance(value, list):
            return [convert(item, get_args(option)[0]) for item in value]
        if get_origin(option) is dict and isinstance(value, dict):
            return {key: convert(item, get_args(option)[1]) for key, item in value.items()}
        if isinstance(value, str) and value not in NULLS:
            try:
                return _scalar(value, option)
            except (KeyError, ValueError):
                continue
    raise ValueError("expected " + " or ".join(_describe(o) for o in options if o is not NoneType))


def _scalar(text: str, kind: Any) -> Any:
    if kind is bool:
        return _TRUTH[text.lower()]
    if kind in (int, float, str):
        return kind(text)
    if get_origin(kind) is Literal and text in get_args(kind):
        return text
    raise ValueError(text)


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {list(get_args(kind))}"
    return _NAMES[get_origin(kind) or kind]
