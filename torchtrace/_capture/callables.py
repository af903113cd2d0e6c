"""Optimized functions, methods and other callables."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from torchtrace import _C
from torchtrace._base.control import becomes_method
from torchtrace._capture.methods import call_anything, plain_function, shown_for
from torchtrace._capture.options import Options
from torchtrace._tracing.rules import is_dynamo_wrapper


def optimize_callable(target: Callable[..., Any], options: Options) -> _C.Optimized:
    if isinstance(target, _C.Optimized):
        target = target.__wrapped__
    function: Any = target
    prefix: tuple[object, ...] = ()
    if isinstance(target, types.MethodType):
        function, prefix = plain_function(target.__func__), (target.__self__,)
        target = types.MethodType(function, target.__self__)
    owner = prefix[0] if prefix else target  # a bound method is made anew on each access
    if not isinstance(function, types.FunctionType) or is_dynamo_wrapper(function.__code__):
        function, prefix = call_anything, (target,)
    shown = inspect.unwrap(target.func if isinstance(target, functools.partial) else target)
    shown = getattr(shown, "__func__", shown)
    shown = shown if inspect.isfunction(shown) else function
    if function in (nn.Module._call_impl, nn.Module._wrapped_call_impl) and prefix:  # as in Module.compile
        shown = shown_for(cast(nn.Module, prefix[0]))
    optimized = _C.Optimized(function, prefix, shown, owner, options, becomes_method(target))
    functools.update_wrapper(optimized, target, updated=("__dict__",) if function is target else ())
    return optimized


def unbound(optimized: _C.Optimized) -> _C.Optimized:
    """Its `__func__`, if it was made from a bound method. A scheduler binds that of `step` anew."""
    method = vars(optimized).get("__wrapped__")
    if not isinstance(method, types.MethodType):
        raise AttributeError("only an optimized method has a __func__")
    return optimize_callable(method.__func__, optimized._options)
