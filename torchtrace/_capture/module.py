"""Modules that stand for another: an optimized one, and a disabled one."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from torchtrace import _C
from torchtrace._base.control import disable, disabled_function
from torchtrace._base.errors import require_known_format
from torchtrace._capture.methods import call_anything, reaching, shown_for
from torchtrace._capture.options import Options

PICKLE_VERSION = 2


class _Twin(nn.Module):
    """Has its own way of being called, and is the original in all else: they have one `__dict__`."""

    __slots__ = ("__call__", "__wrapped__")
    __wrapped__: Any

    def __init__(self, original: nn.Module, call: Callable[..., Any]) -> None:
        object.__setattr__(self, "__dict__", original.__dict__)
        object.__setattr__(self, "__wrapped__", original)
        object.__setattr__(self, "__call__", call)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    # Parametrizations and fully_shard subclass this and assign the result, which must reach the original.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    # PyTorch keeps some of a module's state, such as whether it is sharded, in tables keyed by the module.
    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == _original(other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__wrapped__[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.__wrapped__[key]

    def __contains__(self, item: Any) -> bool:
        return item in self.__wrapped__

    def __reversed__(self) -> Any:
        return reversed(self.__wrapped__)

    def __add__(self, other: Any) -> Any:
        return self.__wrapped__ + _original(other)

    def __radd__(self, other: Any) -> Any:
        return other + self.__wrapped__

    def __iadd__(self, other: Any) -> Any:
        return _as_twin(self, operator.iadd(self.__wrapped__, _original(other)))

    def __mul__(self, other: Any) -> Any:
        return self.__wrapped__ * other

    def __rmul__(self, other: Any) -> Any:
        return other * self.__wrapped__

    def __imul__(self, other: Any) -> Any:
        return _as_twin(self, operator.imul(self.__wrapped__, other))

    def __enter__(self) -> Any:
        return _as_twin(self, self.__wrapped__.__enter__())

    def __exit__(self, *exception: object) -> Any:
        return self.__wrapped__.__exit__(*exception)


def _original(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, _Twin) else value


def _as_twin(twin: _Twin, result: Any) -> Any:
    return twin if result is twin.__wrapped__ else result


class _Forward:
    """An optimized module's `forward`. Its class has the original's, which is where torch.fx looks."""

    def __init__(self, original: type[nn.Module]) -> None:
        self._original = weakref.ref(original)

    def __get__(self, twin: "OptimizedModule | None", kind: type) -> Any:
        from torchtrace._capture.optimize import with_options  # it imports this module

        if twin is None:
            return cast(Any, self._original()).forward
        return with_options(twin.__wrapped__.forward, twin.__call__._options)

    def __set__(self, twin: "OptimizedModule", value: Any) -> None:
        twin.__wrapped__.forward = value


_twin_classes: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary()


class OptimizedModule(_Twin):
    """Calls the original under capture."""

    __slots__ = ("_orig_mod",)
    __call__: _C.Optimized

    def __new__(cls, module: nn.Module, options: Options) -> "OptimizedModule":
        kind = type(_original(module))
        if kind not in _twin_classes:
            members = {"__slots__": (), "__module__": __name__, "forward": _Forward(kind)}
            _twin_classes[kind] = type(OptimizedModule.__name__, (OptimizedModule,), members)
        return object.__new__(_twin_classes[kind])

    def __init__(self, module: nn.Module, options: Options) -> None:
        original = module.__wrapped__ if isinstance(module, OptimizedModule) else module
        call = type(original).__call__
        function = call if inspect.isfunction(call) else call_anything
        optimized = _C.Optimized(function, (original,), shown_for(original), original, options, False)
        super().__init__(original, optimized)

    def __getattr__(self, name: str) -> Any:
        return reaching(super().__getattr__(name), self.__wrapped__, self.__call__._options)

    def __repr__(self) -> str:
        return f"Optimized({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        stored = PICKLE_VERSION, self.__wrapped__, self.__call__._options.to_stored()
        return restore, (*stored, True) if hasattr(self, "_orig_mod") else stored


def with_original_name(twin: OptimizedModule) -> OptimizedModule:
    """Programs for torch.compile use `_orig_mod`. But libraries read much into it, so `optimize` has none."""
    object.__setattr__(twin, "_orig_mod", twin.__wrapped__)
    return twin


class DisabledModule(_Twin):
    """Calls the original outside capture."""

    __slots__ = ("_is_recursive",)
    _is_recursive: bool

    def __init__(self, module: nn.Module, recursive: bool) -> None:
        super().__init__(module, disabled_function(module, recursive))
        object.__setattr__(self, "_is_recursive", recursive)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        return disable(self.__wrapped__.forward, self._is_recursive)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Disabled({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return disable, (self.__wrapped__, self._is_recursive)


def restore(
    version: int, target: Callable[..., Any], options: dict[str, Any], has_original_name: bool = False
) -> Callable[..., Any]:
    """What the pickle of an optimized module or callable calls."""
    from torchtrace._capture.optimize import Optimizer  # it imports this module

    require_known_format(version, PICKLE_VERSION, "module" if isinstance(target, nn.Module) else "function")
    restored = Optimizer(Options.from_stored(options))(target)
    return (
        with_original_name(restored)
        if has_original_name and isinstance(restored, OptimizedModule)
        else restored
    )


restore.__module__ = "torchtrace._module"  # pickles name it


def _delegate(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def delegated(self: _Twin, /, *args: Any, **kwargs: Any) -> Any:
        return _as_twin(self, getattr(self.__wrapped__, method.__name__)(*args, **kwargs))

    return delegated


# The original's class may override any of these, as an RNN does _apply.
for _name, _method in vars(nn.Module).items():
    if inspect.isfunction(_method) and not _name.startswith("__") and _name != "forward":
        setattr(_Twin, _name, _delegate(_method))
