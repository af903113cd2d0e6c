"""Text made from objects that are not plain data."""

import collections
import operator
import re
import string
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchtrace._tracing.standins.intrinsics import evaluate, stands_in_for, unsupported

_CONVERSIONS: dict[str, Callable[[Any], str]] = {"s": str, "r": repr, "a": ascii}


def _parse(template: str) -> list[tuple[str, str | None, str | None, str | None]]:
    return list(string.Formatter().parse(template))


def names_attributes(template: str) -> bool:
    """Run for real. It errs towards yes."""
    return re.search(r"\{[^{}:!]*\.", template) is not None


def format_fields(template: str, /, *args: Any, **keywords: Any) -> str:
    """str.format, for fields that are a position or name and then attributes."""
    text, position, is_numbered = "", 0, False
    for literal, field, spec, conversion in evaluate(_parse, template):
        text += literal
        if field is None:
            continue
        first, *names = field.split(".")
        index = int(first) if first.isdecimal() else position
        is_numbered, position = is_numbered or first.isdecimal(), position + (not first)
        is_given = index < len(args) if not first or first.isdecimal() else first in keywords
        if not is_given or (is_numbered and position) or "[" in field or "{" in spec or "" in names:
            unsupported("this field of str.format()")
        value = keywords[first] if first and not first.isdecimal() else args[index]
        for name in names:
            value = getattr(value, name)
        if conversion is not None and conversion not in "sra":
            unsupported("this conversion of str.format()")
        text += format(value if conversion is None else _CONVERSIONS[conversion](value), spec)
    return text


def _split_at_conversions(template: str) -> list[str]:
    return re.split(r"(%[-+ #0-9.]*.)", template, flags=re.DOTALL)


def interpolate(template: str, values: Any, /) -> str:
    """str.__mod__, for objects that are shown with %s, %r or %a."""
    parts = evaluate(_split_at_conversions, template)
    remaining = [*tuple.__iter__(values)] if isinstance(values, tuple) else [values]
    conversions = [part for part in parts[1::2] if part != "%%"]
    if (
        len(conversions) != len(remaining)
        or "%" in parts[-1]
        or any(part[-1] in "(*%" for part in conversions)
    ):
        unsupported("this use of % on a string")
    text = parts[0]
    for conversion, literal in zip(parts[1::2], parts[2::2], strict=True):
        if conversion == "%%":
            text += "%"
        elif conversion[-1] in _CONVERSIONS:
            text += (conversion[:-1] + "s") % _CONVERSIONS[conversion[-1]](remaining.pop(0))
        elif isinstance(remaining[0], torch.Tensor):
            unsupported(f"formatting a tensor with {conversion}, which may depend on its value")
        else:
            text += evaluate(operator.mod, conversion, (remaining.pop(0),))
        text += literal
    return text  # type: ignore[no-any-return]


def _listed(container: Any, items: Iterable[Any]) -> str:
    if any(item is container for item in items):
        unsupported("showing a container that holds itself")
    return ", ".join([repr(item) for item in items])


@stands_in_for(list.__repr__)
def show_list(self: Any, /) -> str:
    return f"[{_listed(self, list.copy(self))}]"


@stands_in_for(tuple.__repr__)
def show_tuple(self: Any, /) -> str:
    items = [*tuple.__iter__(self)]
    return f"({_listed(self, items)}{',' if len(items) == 1 else ''})"


@stands_in_for(dict.__repr__)
def show_dict(self: Any, /) -> str:
    return "{" + ", ".join([f"{key!r}: {_listed(self, [value])}" for key, value in dict.items(self)]) + "}"


@stands_in_for(collections.deque.__repr__)
def show_deque(self: Any, /) -> str:
    limit = "" if self.maxlen is None else f", maxlen={self.maxlen}"
    return f"deque([{_listed(self, [*self])}]{limit})"


@stands_in_for(types.SimpleNamespace.__repr__)
def show_namespace(self: Any, /) -> str:
    if type(self) is not types.SimpleNamespace:
        unsupported("showing a subclass of SimpleNamespace")
    fields = [f"{name}={_listed(self, [value])}" for name, value in vars(self).items()]
    return f"namespace({', '.join(fields)})"
