"""Which stub is which graph."""

import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchtrace import _C
from torchtrace._base.control import require_callable
from torchtrace._C import Stub
from torchtrace._capture import dynamo_names, unused
from torchtrace._capture.methods import forward_of, plain_function, reached_from
from torchtrace._capture.module import unwrap


class CallbackHandle:
    """What `on_stub` returns."""

    def remove(self) -> None:
        """Stop calling back."""
        _callbacks.pop(self, None)


_callbacks: dict[CallbackHandle, Callable[[Stub], object]] = {}


def notify(created: Stub) -> None:
    if created.kind == "resume":
        dynamo_names.keep_apart()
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
    scope = Scope.of(fn)
    found = {each.name for owner in scope.owners for each in _C.stubs(owner, scope.code)}
    if scope.is_plain_method:
        found -= _of_other_methods(scope)
    return [each for each in _C.stubs() if each.name in found]


class Scope(NamedTuple):
    """Where the records of one function or module are."""

    owners: list[object]  # the objects whose lives its caches share
    code: types.CodeType | None  # of the function that it runs, under any decorators
    # Its object's other methods have the same owner. Those under one decorator can't be told apart.
    is_plain_method: bool

    @staticmethod
    def of(fn: Callable[..., Any]) -> "Scope":
        original, outer = unwrap(fn)
        if isinstance(original, types.MethodType):
            original = types.MethodType(plain_function(original.__func__), original.__self__)
        owners = [original.__self__ if isinstance(original, types.MethodType) else original]
        for optimized in (outer, unwrap(original)[1]):  # both a module and its forward may be optimized
            if optimized is not None and all(optimized._owner is not each for each in owners):
                owners.append(optimized._owner)
        if isinstance(original, torch.nn.Module):
            owners += reached_from(original)
        function = forward_of(original) if isinstance(original, torch.nn.Module) else inspect.unwrap(original)
        code = getattr(function, "__code__", None)
        return Scope(
            owners, code, isinstance(original, types.MethodType) and function is original and bool(code)
        )


def _of_other_methods(scope: Scope) -> set[str]:
    """The names of the stubs that follow from the start of another function of the same owner."""
    pending: list[Stub] = []
    for session in _C.history(scope.owners[0]):
        by_name = {each.name: each for each in session["stubs"]}
        for site in session["sites"]:
            if not session["is_ambient"] and site["stub"] is None and site["code"] is not scope.code:
                for trace in site["traces"]:
                    pending += filter(None, [by_name.get(trace["stub"]), *trace["successors"]])
    names = set()
    while pending:
        if (each := pending.pop()).name not in names:
            names.add(each.name)
            pending += each.children
    return names


def stub(key: str | torch.fx.GraphModule | Stub) -> Stub:
    """The stub with this name or graph. It works inside a backend too. Raises `KeyError` if there is none.

    def backend(gm, example_inputs):
        print(torchtrace.stub(gm).name)
        return gm.forward
    """
    is_graph = isinstance(key, torch.fx.GraphModule)
    name = key.meta.get("stub") if isinstance(key, torch.fx.GraphModule) else key
    for candidate in _C.stubs():
        if candidate is key or candidate.name == name:
            # Names start again after `reset`. Only a graph and its copies have the very same string.
            if is_graph and not any(graph.meta.get("stub") is name for graph in candidate.graphs):
                break
            return candidate
    raise KeyError(key if isinstance(key, str) else f"no stub for this {type(key).__name__}")


def reset() -> None:
    """Drop all caches and stubs, and number stubs from 1 again.

    torchtrace.reset()
    """
    unused.forget_all()
    _C.reset()
