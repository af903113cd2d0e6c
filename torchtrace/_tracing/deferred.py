"""What the tracer asks before it puts off a print, a log record, a warning or a custom operator."""

import collections
import inspect
import logging
import math
import opcode
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torchtrace._tracing.rules import Owner, owner_of

_SEARCH_DEPTH = 4


def sample_tensor(ndim: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor that takes no format which a real one of that rank and dtype would refuse."""
    hardest = math.nan if dtype.is_floating_point else -1 if dtype.is_signed else 0
    return torch.full((0,) if ndim else (), hardest, dtype=dtype, device="cpu")


def sample_number(kind: type) -> object:
    """Likewise for a number that comes from a tensor."""
    return kind(math.nan if kind is float else -1)


def warning_can_raise() -> bool:
    return any(action == "error" for action, *_ in warnings.filters)


def has_warning_hook() -> bool:
    return any(map(_runs_users_code, _warning_hooks()))


def has_log_listener(logger: logging.Logger) -> bool:
    return any(map(_runs_users_code, _log_listeners(logger)))


def state_of_warning_hooks() -> list[object]:
    return [state for hook in _warning_hooks() for state in _state_of(hook)]


def state_of_log_handlers(logger: logging.Logger) -> list[object]:
    return [state for listener in _log_listeners(logger) for state in _state_of(listener)]


def state_of_operator(operator: object) -> list[object]:
    """What the kernels of a `torch.library.custom_op` can reach."""
    name = getattr(getattr(operator, "overloadpacket", operator), "_qualified_op_name", None)
    definition = torch._library.custom_ops.OPDEFS.get(name)
    wrappers = map(inspect.unwrap, definition._backend_fns.values()) if definition else ()
    kernels = [cell.cell_contents for wrapper in wrappers for cell in wrapper.__closure__ or ()]
    return [state for kernel in filter(_is_users, kernels) for state in _state_of(kernel)]


def _warning_hooks() -> list[object]:
    return [warnings.showwarning, getattr(warnings, "_showwarnmsg_impl", None)]


def _log_listeners(logger: logging.Logger | None) -> list[object]:
    listeners: list[object] = [logger.filters, *logger.filters] if logger else []
    while logger:
        for handler in logger.handlers:
            listeners += [handler, handler.formatter, handler.filters, *handler.filters]
        logger = logger.parent if logger.propagate else None
    return listeners


def _is_users(function: object) -> bool:
    return isinstance(function, types.FunctionType) and owner_of(function.__code__.co_filename) == Owner.USER


def _users_methods(kind: type) -> list[object]:
    """Only a class from outside the logging module can have any, which spares a guard most of the search."""
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "logging")]
    return [part for base in bases for part in vars(base).values() if _is_users(part)]


def _runs_users_code(listener: object) -> bool:
    plugged = [getattr(listener, name, None) for name in ("__func__", "emit", "stream")]
    return any(_is_users(part) or _users_methods(type(part)) for part in (listener, *plugged))


def _state_of(target: Any, depth: int = _SEARCH_DEPTH) -> Iterator[object]:
    """The containers that calling `target`, or one of its methods, may change."""
    kind = type(target)
    if issubclass(kind, (list, dict, set, collections.deque)):
        yield target
    elif depth == 0 or issubclass(kind, (type, types.ModuleType, torch.Tensor, torch.nn.Module)):
        return
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from _state_of(target.__self__, depth)
    elif kind is types.FunctionType:
        if _is_users(target):
            yield from _state_of_function(target, depth - 1)
    elif kind.__dictoffset__:
        methods = _users_methods(kind)
        attributes = object.__getattribute__(target, "__dict__")
        if methods:
            yield attributes
        # Of a library's object, only the callables that have been plugged into it count.
        for part in (*methods, *(part for part in attributes.values() if methods or callable(part))):
            yield from _state_of(part, depth - 1)


def _state_of_function(function: types.FunctionType, depth: int) -> Iterator[object]:
    code = function.__code__
    opcodes = code.co_code[::2]
    if opcode.opmap["STORE_GLOBAL"] in opcodes:
        yield function.__globals__
    for name in code.co_names:
        yield from _state_of(function.__globals__.get(name), depth)
    for cell in function.__closure__ or ():
        if opcode.opmap["STORE_DEREF"] in opcodes:
            yield cell
        if cell != types.CellType():
            yield from _state_of(cell.cell_contents, depth)
