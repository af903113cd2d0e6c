"""How a call's target is put in an FX node, so that FX's generated code calls that very target.

`csrc/fx/to_fx.cpp` asks once per target: for `usual`, and for another way where a call needs them.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.graph import _is_from_torch, inplace_methods
from torch.fx.node import _get_qualified_name

Function = Callable[..., Any]
# The node's target, a name for the node, a Syntax, and whether the callee tells a torch.Size from a tuple.
Spelling = tuple[Function | str, str, int, bool]


class Syntax:
    """The forms in which FX writes a call."""

    CALL, POWER, ATTRIBUTE, IN_PLACE, IN_PLACE_MATMUL, SET_ITEM = range(6)


_SYNTAX_BY_ID = {
    **{id(getattr(operator, name)): Syntax.IN_PLACE for name in inplace_methods},
    id(operator.imatmul): Syntax.IN_PLACE_MATMUL,
    id(operator.setitem): Syntax.SET_ITEM,
    id(operator.pow): Syntax.POWER,
    id(getattr): Syntax.ATTRIBUTE,
}


def usual(target: Function | str) -> Spelling:
    """The target itself, unless FX would fail on it or call something else."""
    if isinstance(target, str):
        return target, _node_name(target), Syntax.CALL, target == "new"
    if not _fx_can_name(target):
        return aliased(target)
    is_plain_torch = _is_from_torch(target) and not isinstance(target, type)
    syntax = _SYNTAX_BY_ID.get(id(target), Syntax.CALL)
    return target, _node_name(target.__name__), syntax, not is_plain_torch


def aliased(target: Function) -> Spelling:
    """A function that only calls the target, and that FX writes as an ordinary call of a global."""

    def alias(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    vars(alias)["_alias_of"] = target
    return _stand_in(alias, target)


def with_keywords_in_dict(target: Function | str) -> Spelling:
    """For keywords that source code can't have, such as `from`: they come as one more argument."""

    def call(*args: Any) -> Any:
        if isinstance(target, str):
            return getattr(args[0], target)(*args[1:-1], **args[-1])
        return target(*args[:-1], **args[-1])

    vars(call)["_takes_keywords_for"] = target
    return _stand_in(call, target)


def _stand_in(function: Function, target: Function | str) -> Spelling:
    name = target if isinstance(target, str) else str(getattr(target, "__name__", type(target).__name__))
    function.__name__ = function.__qualname__ = re.sub(r"\W", "", name, flags=re.ASCII)
    return function, _node_name(function.__name__), Syntax.CALL, True


def out_of_place(target: Function) -> Spelling:
    """`add` for `iadd`, and so on: what Python does when the left operand is immutable."""
    return usual(getattr(operator, f"__{target.__name__[1:]}__"))


def unalias(function: Function) -> Function:
    """The target behind an alias; any other function is returned as it is."""
    target: Function = vars(function).get("_alias_of", function)
    return target


def _node_name(name: str) -> str:
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    if name.islower():
        return name
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _fx_can_name(target: Function) -> bool:
    try:
        hash(target)
        path = _get_qualified_name(target)
        if getattr(target, "__module__", None) == "_operator":
            return getattr(operator, target.__name__) is target
        if not _is_from_torch(target):
            return True  # FX binds it to a global.
        # FX refers to PyTorch's functions by path, but `torch._VF.einsum` is not `torch.einsum`.
        root, _, attributes = path.partition(".")
        return root == "torch" and operator.attrgetter(attributes)(torch) is target
    except Exception:  # Callables need no name, module or source, and FX has an error for each lack.
        return False
