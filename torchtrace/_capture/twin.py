"""A module that stands for another."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import nn


class Twin(nn.Module):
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
        return bool(self.__wrapped__ == original_of(other))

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
        return self.__wrapped__ + original_of(other)

    def __radd__(self, other: Any) -> Any:
        return other + self.__wrapped__

    def __iadd__(self, other: Any) -> Any:
        return _as_twin(self, operator.iadd(self.__wrapped__, original_of(other)))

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


def original_of(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, Twin) else value


def _as_twin(twin: Twin, result: Any) -> Any:
    return twin if result is twin.__wrapped__ else result


def _delegate(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def delegated(self: Twin, /, *args: Any, **kwargs: Any) -> Any:
        return _as_twin(self, getattr(self.__wrapped__, method.__name__)(*args, **kwargs))

    return delegated


# The original's class may override any of these, as an RNN does _apply.
for _name, _method in vars(nn.Module).items():
    if inspect.isfunction(_method) and not _name.startswith("__") and _name != "forward":
        setattr(Twin, _name, _delegate(_method))
