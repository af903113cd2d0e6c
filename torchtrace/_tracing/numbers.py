"""What a graph may call on the numbers that it reads from tensors. See csrc/trace/tensors/late.h."""

import math
import operator
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def _operators(names: str) -> set[Function]:
    return {getattr(operator, f"__{name}__") for name in names.split()}


_TOTAL = {
    *_operators("abs add and eq ge gt index invert le lt mul ne neg not or pos sub xor"),
    *(abs, bool, max, min, sum, math.isfinite, math.isinf, math.isnan),
}
_PARTIAL = {*_operators("floordiv lshift mod pow rshift truediv"), complex, float, int, round}
_OF_INTS = {math.comb, math.factorial, math.gcd, math.isqrt, math.lcm, math.ldexp, math.perm}


def is_function_of_numbers(function: Function) -> bool:
    return function in _TOTAL or function in _PARTIAL or getattr(function, "__self__", None) is math


def may_fail(function: Function) -> bool:
    return function not in _TOTAL


def takes_floats(function: Function) -> bool:
    """Of a function in `math`."""
    return function not in _OF_INTS and function not in (math.dist, math.fsum)
