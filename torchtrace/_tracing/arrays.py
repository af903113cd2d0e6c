"""NumPy as a calculator. The guards make these calls on each run; see csrc/trace/builtins/numpy.cpp."""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# The guards of several graphs may each make a call, so it has to be cheap.
_MOST_ELEMENTS = 1 << 16


def _with_operands(count: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), count)


# Functions and methods without effects, and how many of their first arguments may be arrays: `out` may not.
_OPERANDS = {
    **_with_operands(
        1,
        "__abs__ __bool__ __complex__ __float__ __index__ __int__ __invert__ __len__ __neg__ __pos__ all "
        "amax amin any arange argmax argmin argsort around array asarray ascontiguousarray astype bartlett "
        "blackman concatenate copy cumprod cumsum diag diff empty empty_like expand_dims eye flatten flip "
        "full_like geomspace hamming hanning hstack identity isscalar item max mean median min moveaxis "
        "ndim ones ones_like pad prod ravel reshape roll round shape size squeeze stack std sum swapaxes "
        "tolist transpose tri tril tril_indices triu triu_indices unique var vstack zeros zeros_like",
    ),
    **_with_operands(
        2, "__getitem__ allclose append array_equal dot full isclose kron linspace logspace outer repeat tile"
    ),
    **_with_operands(3, "clip interp where"),
    **_with_operands(sys.maxsize, "meshgrid"),
}
_IN_PLACE = {function for name, function in vars(operator).items() if name.startswith("__i")} - {
    operator.index,
    operator.invert,
    operator.inv,
}
_PLAIN = (type(None), type(...), bool, int, float, complex, str, range, slice, type, np.dtype)


def is_pure(callee: Any) -> bool:
    """Of one of NumPy's callables."""
    if isinstance(callee, type):
        is_scalar = issubclass(callee, (np.number, np.bool_)) and callee.__module__ == "numpy"
        return is_scalar or callee in (np.dtype, np.finfo, np.iinfo)
    name = getattr(callee, "__name__", "")
    is_public = getattr(np, name, None) is callee
    if isinstance(callee, np.ufunc):
        return is_public
    return name in _OPERANDS and (is_public or hasattr(callee, "__objclass__"))


_DRAWS = "beta normal permutation rand randint randn random random_sample uniform"


def is_draw(callee: Any) -> bool:
    """Whether it is a method of `RandomState` that only draws numbers."""
    name = getattr(callee, "__name__", "")
    return name in _DRAWS.split() and vars(np.random.RandomState).get(name) is callee


@functools.lru_cache(maxsize=64)
def _copy_for(thread: int, generator: int) -> np.random.RandomState:
    return np.random.RandomState()


def copy_generator(generator: np.random.RandomState) -> np.random.RandomState:
    """A thread uses its copy of each generator again, since a new one would be seeded first."""
    copy: np.random.RandomState = _copy_for(threading.get_ident(), id(generator))
    copy.set_state(generator.get_state(legacy=False))
    return copy


def _count(value: Any) -> int:
    """The elements of its arrays. It raises for what might run the program's own code."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return sum(map(_count, value))
    if kind is np.ndarray and not value.dtype.hasobject:
        return max(value.size, 1)
    if isinstance(value, (*_PLAIN, np.number, np.bool_)) and kind.__module__.startswith(
        ("builtins", "numpy")
    ):
        return 0
    raise TypeError(kind)


def evaluate(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    """The last values are those of the keywords. It raises rather than write to an array."""
    args, keywords = values[: len(values) - len(names)], values[len(values) - len(names) :]
    operands = getattr(function, "nin", None) or _OPERANDS.get(function.__name__, len(args))
    may_write = (
        not {"out", "overwrite_input"}.isdisjoint(names)
        or _count(args[operands:])
        or (function in _IN_PLACE and type(args[0]) is np.ndarray)
    )
    if may_write or _count(values) > _MOST_ELEMENTS:
        raise ValueError(function)
    return function(*args, **dict(zip(names, keywords, strict=True)))
