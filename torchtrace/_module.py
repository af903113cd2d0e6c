"""An optimized nn.Module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from torchtrace import _C
from torchtrace._errors import TorchTraceError
from torchtrace._pipeline import Options

PICKLE_VERSION = 1


def call_anything(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the tracer a frame to start in, for a callable that is not a Python function."""
    return target(*args, **kwargs)


class OptimizedModule(nn.Module):
    """Calls the original under capture, and is the original in all else: they have one `__dict__`."""

    __slots__ = ("__call__", "__wrapped__")
    __call__: _C.Optimized
    __wrapped__: Any

    def __init__(self, module: nn.Module, options: Options) -> None:
        original = module.__wrapped__ if isinstance(module, OptimizedModule) else module
        call = type(original).__call__
        function = call if inspect.isfunction(call) else call_anything
        forward = inspect.unwrap(type(original).forward)
        optimized = _C.Optimized(
            function,
            (original,),
            forward if inspect.isfunction(forward) else function,
            original,
            options,
            False,
        )
        object.__setattr__(self, "__dict__", original.__dict__)
        object.__setattr__(self, "__wrapped__", original)
        object.__setattr__(self, "__call__", optimized)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        from torchtrace._optimize import Optimizer  # it imports this module

        return Optimizer(self.__call__._options)(self.__wrapped__.forward)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and issubclass(value, OptimizedModule):  # as fully_shard mixes its methods in
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    # PyTorch keeps some of a module's state, such as whether it is sharded, in tables keyed by the module.
    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if isinstance(other, OptimizedModule) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return f"Optimized({self.__wrapped__!r})"

    def __bool__(self) -> bool:
        return bool(self.__wrapped__)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (PICKLE_VERSION, self.__wrapped__, self.__call__._options.to_stored())


def restore(version: int, module: nn.Module, options: dict[str, Any]) -> OptimizedModule:
    """Pickles name this function, so it keeps its name and place."""
    if version > PICKLE_VERSION:
        raise TorchTraceError(f"this module was pickled in format {version}; upgrade torchtrace to load it")
    return OptimizedModule(module, Options.from_stored(options))


def _delegate(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def delegated(self: OptimizedModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, method.__name__)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    return delegated


# The original's class may override any of these, as an RNN does _apply.
for _name, _method in vars(nn.Module).items():
    if inspect.isfunction(_method) and not _name.startswith("__") and _name != "forward":
        setattr(OptimizedModule, _name, _delegate(_method))
