"""The methods of an optimized module, whose calls of modules are captured; see csrc/frame/reach.h."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from torchtrace import _C
from torchtrace._capture.options import Options

# For each module, the modules within it that its methods have called.
_reached = WeakIdKeyDictionary()


def call_anything(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the tracer a frame to start in, for a callable that is not a Python function."""
    return target(*args, **kwargs)


def call_on_leaves(target: Callable[..., Any], leaves: list[Any], spec: pytree.TreeSpec) -> Any:
    """The same, for arguments whose building is part of what is traced."""
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    return target(*args, **kwargs)


def forward_of(module: nn.Module) -> Any:
    """The `forward` of its class, under any decorators. The class of a TorchScript module has none."""
    return inspect.unwrap(getattr(type(module), "forward", call_anything))


def shown_for(module: nn.Module) -> Any:
    """The function under whose name its graphs are reported."""
    forward = forward_of(module)
    return forward if inspect.isfunction(forward) else nn.Module._wrapped_call_impl


def parts_of(module: nn.Module) -> dict[int, nn.Module]:
    return {id(part): part for part in module.modules()}


def note_reached(root: nn.Module, module: nn.Module) -> Any:
    if module is not root:
        _reached.setdefault(root, WeakIdKeyDictionary())[module] = None
    return shown_for(module)


def reached_from(module: nn.Module) -> list[nn.Module]:
    return list(_reached.get(module, ()))


class ReachingFunction:
    """Passes for the function, so that libraries which inspect a method find what they would without us."""

    __slots__ = ("__call__", "_function")
    _function: Any

    def __init__(self, function: types.FunctionType, module: nn.Module, options: Options) -> None:
        self._function = function
        call = functools.partial(_C.call_reaching, module, options)
        if inspect.isgeneratorfunction(function):
            call = functools.partial(_resumed_under, call)
        self.__call__ = functools.partial(call, function)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__call__", "_function", "__class__"):
            return object.__getattribute__(self, name)
        return getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return bool(self._function == plain_function(other))

    def __hash__(self) -> int:
        return hash(self._function)


def plain_function(function: Any) -> Any:
    return function._function if type(function) is ReachingFunction else function


class _Resumer:
    def __init__(self, call: Callable[..., Any], generator: Generator[Any, Any, Any]) -> None:
        self.send = functools.partial(call, generator.send)
        self.throw = functools.partial(call, generator.throw)
        self.close = generator.close

    def __iter__(self) -> "_Resumer":
        return self

    def __next__(self) -> Any:
        return self.send(None)


def _resumed_under(call: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A generator's code runs when it is resumed, long after the call."""

    def resume(resumer: Any) -> Generator[Any, Any, Any]:
        return (yield from resumer)

    return resume(_Resumer(call, function(*args, **kwargs)))


def reaching(attribute: Any, module: nn.Module, options: Options) -> Any:
    """Any other attribute than a module's method is left as it is. A trace inlines the calls anyway."""
    is_method = (
        not _C.is_traced()
        and type(attribute) is types.MethodType
        and type(attribute.__func__) is types.FunctionType
        and isinstance(attribute.__self__, nn.Module)
    )
    if not is_method:
        return attribute
    return types.MethodType(ReachingFunction(attribute.__func__, module, options), attribute.__self__)
