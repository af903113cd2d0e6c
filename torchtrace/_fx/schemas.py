"""The arguments of a node by name, as its operator's schema or its function's signature has them."""

import contextlib
import inspect
import operator
from typing import Any

import torch
from torch import fx

# A schema gives the default of an enumeration as a number.
_DEFAULTS: dict[str, dict[int, object]] = {
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "ScalarType": {4: torch.int64, 6: torch.float32},
    "Layout": {0: torch.strided},
}


def bound_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument, defaults included. Where no name is known, they are `arg0`, `arg1` and so on."""
    if node.op == "output":
        return {"outputs": node.args[0]}
    if node.op in ("call_function", "call_method"):
        for bind in (_by_signature, _by_schema):
            if (bound := bind(node)) is not None:
                return bound
    return {f"arg{place}": value for place, value in enumerate(node.args)} | dict(node.kwargs)


def _by_signature(node: fx.Node) -> dict[str, Any] | None:
    function = getattr(torch.Tensor, node.target, None) if isinstance(node.target, str) else node.target
    if callable(function) and (inspect.isfunction(function) or function is operator.getitem):
        with contextlib.suppress(TypeError, ValueError):
            bound = inspect.signature(function).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            return dict(bound.arguments)
    return None


def _by_schema(node: fx.Node) -> dict[str, Any] | None:
    if isinstance(node.target, torch._ops.OpOverload):
        return _bind(node.target._schema, node.args, node.kwargs)
    # A torch-level call goes by the ATen operator of its name, and the first overload that fits.
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    is_packet = isinstance(node.target, torch._ops.OpOverloadPacket)
    qualified = vars(node.target)["_qualified_op_name"] if is_packet else f"aten::{name}"
    for schema in torch._C._jit_get_schemas_for_operator(qualified) if name.isidentifier() else ():
        bound = _bind(schema, node.args, node.kwargs)
        if bound is not None and all(_fits(bound[each.name], str(each.type)) for each in schema.arguments):
            return bound
    return None


def _bind(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any] | None:
    positional = [each for each in schema.arguments if not each.kwarg_only]
    if len(args) > len(positional) > 0 and str(positional[-1].type) == "List[int]":  # as in x.view(2, 3)
        args = (*args[: len(positional) - 1], args[len(positional) - 1 :])
    given = {each.name: value for each, value in zip(positional, args, strict=False)}
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        return None
    given |= kwargs
    bound = {}
    for each in schema.arguments:
        if each.name not in given and not each.has_default_value():
            return None
        bound[each.name] = given.pop(each.name) if each.name in given else _default_of(each)
    return None if given else bound


def _default_of(argument: Any) -> Any:
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    default = argument.default_value
    return _DEFAULTS[kind].get(default, default) if kind in _DEFAULTS else default


def _fits(value: Any, kind: str) -> bool:
    if isinstance(value, fx.Node):
        return "Tensor" in kind or "tensor_meta" not in value.meta
    if value is None:
        return kind.startswith("Optional")
    return kind != "Tensor" and isinstance(value, str) <= ("str" in kind or "Device" in kind)
