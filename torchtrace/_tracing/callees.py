"""What PyTorch's functions in Python look up when they run.

Such a function is one node of a graph, and what it does is remembered. That only holds while all that it
calls is PyTorch's own, so the tracer guards these lookups, and inlines the function if one has been patched.
"""

import types
from collections.abc import Iterator
from typing import Any

import torch

from torchtrace._tracing.rules import PYTHON_NAMESPACES, Owner, is_pytorch, owner_of

# A module's dict or the tensor class, a name in it, and what that is to give; None for nothing.
Lookup = tuple[Any, str, object]

_FOLLOWED = (*PYTHON_NAMESPACES, "torch._tensor", "torch._jit_internal")
_DESCRIPTORS = (types.MethodDescriptorType, types.GetSetDescriptorType)  # nearly all of a tensor's members


def _is_foreign(value: object) -> bool:
    if isinstance(value, _DESCRIPTORS):
        return False
    if isinstance(value, types.FunctionType):
        filename = value.__code__.co_filename
        return not is_pytorch(filename) and owner_of(filename) != Owner.LIBRARY
    if isinstance(value, types.MethodType):
        return _is_foreign(value.__func__)
    home = value if isinstance(value, type) else type(value)
    return home.__module__.partition(".")[0] not in ("builtins", "torch", "typing", "collections")


_TENSOR_MEMBERS = {**vars(torch._C.TensorBase), **vars(torch.Tensor)}
STOCK_METHODS = {name: member for name, member in _TENSOR_MEMBERS.items() if not _is_foreign(member)}

# One of PyTorch's functions may be patched with another, which only shows against what was there before.
_first_seen: dict[tuple[int, str], object] = {}
_lookups: dict[types.FunctionType, tuple[Lookup, ...]] = {}


def _is_followed(value: object) -> bool:
    return isinstance(value, types.FunctionType) and value.__globals__.get("__name__") in _FOLLOWED


def _names_in(code: types.CodeType) -> Iterator[str]:
    # The tracer has its own account of __torch_function__.
    yield from (name for name in code.co_names if "torch_function" not in name)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _own_lookups(function: types.FunctionType) -> Iterator[Lookup]:
    """Each name in its code, in each namespace that it could be meant for: decoding would be too slow."""
    names = dict.fromkeys(_names_in(function.__code__))
    spaces = [function.__globals__]
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            is_module = type(value) is types.ModuleType and value.__name__.partition(".")[0] == "torch"
            if is_module and not any(vars(value) is seen for seen in spaces):
                spaces.append(vars(value))
            if callable(value) or (is_module and vars(value) is not space):
                yield space, name, value
    if "_VF" in names:  # It has no attributes but patches, and hands on to the C functions.
        yield from (
            (vars(torch._VF), name, None) for name in names if hasattr(torch._C._VariableFunctions, name)
        )
    for name in names:
        if callable(_TENSOR_MEMBERS.get(name)):
            yield torch.Tensor, name, _TENSOR_MEMBERS[name]


def lookups_of(function: types.FunctionType) -> tuple[Lookup, ...] | None:
    """Those of the function and of its callees. None if one is known to be patched now."""
    if not _is_followed(function):
        return ()
    if function not in _lookups:
        found: dict[tuple[int, str], Lookup] = {}
        functions = [function]
        for each in functions:
            callees = [cell.cell_contents for cell in each.__closure__ or ()]
            for space, name, value in _own_lookups(each):
                if (
                    (value is None and name in space)
                    or _is_foreign(value)
                    or _first_seen.setdefault((id(space), name), value) is not value
                ):
                    return None
                found[id(space), name] = space, name, value
                callees.append(value)
            functions += [callee for callee in callees if _is_followed(callee) and callee not in functions]
        _lookups[function] = tuple(found.values())
    return _lookups[function]
