"""Which stub is which graph."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from torchtrace import _C, _dynamo_names
from torchtrace._C import Stub
from torchtrace._control import require_callable
from torchtrace._module import OptimizedModule


class CallbackHandle:
    """What `on_stub` returns."""

    def remove(self) -> None:
        """Stop calling back."""
        _callbacks.pop(self, None)


_callbacks: dict[CallbackHandle, Callable[[Stub], object]] = {}


def notify(created: Stub) -> None:
    if created.kind == "resume":
        _dynamo_names.keep_apart()
    for callback in list(_callbacks.values()):
        callback(created)


def on_stub(callback: Callable[[Stub], object]) -> CallbackHandle:
    """Call `callback` with each stub as it is created.

    handle = torchtrace.on_stub(lambda stub: print(stub.name, stub.graphs))
    handle.remove()
    """
    require_callable(callback, "on_stub")
    handle = CallbackHandle()
    _callbacks[handle] = callback
    return handle


def stubs(fn: Callable[..., Any] | None = None) -> list[Stub]:
    """The stubs of a function or module, optimized or original, or else all, in the order of their creation.

    for stub in torchtrace.stubs(scale):
        print(stub.name, stub.lineno)
    """
    if fn is None:
        return _C.stubs()
    require_callable(fn, "stubs")
    owner, function = owner_and_function(fn)
    return _C.stubs(owner, getattr(function, "__code__", None))


def owner_and_function(fn: Callable[..., Any]) -> tuple[object, Any]:
    """The object whose life its cache shares, and the function that it runs."""
    original: Any = fn.__func__ if inspect.ismethod(fn) and isinstance(fn.__func__, _C.Optimized) else fn
    if isinstance(original, (_C.Optimized, OptimizedModule)):
        original = original.__wrapped__
    function = type(original).forward if isinstance(original, torch.nn.Module) else original
    owner = original.__self__ if isinstance(original, types.MethodType) else original
    return owner, function


def stub(key: str | torch.fx.GraphModule | Stub) -> Stub:
    """The stub with this name or graph. It works inside a backend too. Raises `KeyError` if there is none.

    def backend(gm, example_inputs):
        print(torchtrace.stub(gm).name)
        return gm.forward
    """
    name = key.meta.get("stub") if isinstance(key, torch.fx.GraphModule) else key
    for candidate in _C.stubs():
        if candidate is key or candidate.name == name:
            return candidate
    raise KeyError(key if isinstance(key, str) else f"no stub for this {type(key).__name__}")
