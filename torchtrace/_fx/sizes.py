"""Our symbols on PyTorch's ShapeEnv, for a backend or a pass. Importing this module imports sympy."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

# What the guards can compute: a number, a symbol's index alone in a tuple, or a function and its operands.
Formula = Any

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloatPow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
}


class Sizes:
    """The symbols of one graph. Each is given as its hint, and whether it is a size."""

    def __init__(self, hints: Sequence[tuple[int, bool]]) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        self._hints = hints
        self._indices: dict[sympy.Symbol, int] = {}
        self._values: dict[Formula, Any] = {}

    def evaluate(self, formula: Formula) -> Any:
        """An int or a SymInt."""
        if not isinstance(formula, tuple):
            return formula
        if formula not in self._values:
            first, *operands = formula
            self._values[formula] = first(*map(self.evaluate, operands)) if operands else self._symbol(first)
        return self._values[formula]

    def _symbol(self, index: int) -> Any:
        hint, is_size = self._hints[index]
        source = ConstantSource(f"symbol_{index}")
        create = self.env.create_symbol if is_size else self.env.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        self._indices[symbol] = index
        return self.env.create_symintnode(symbol, hint=hint, source=source)

    def _formula(self, expression: Any) -> Formula:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            return (self._indices[expression],)
        function = FUNCTIONS[type(expression).__name__]
        operands = [self._formula(operand) for operand in expression.args]
        if len(operands) == 1:
            return function, operands[0]
        return functools.reduce(lambda left, right: (function, left, right), operands)

    def conditions(self) -> tuple[Formula, ...]:
        """All that PyTorch has assumed about the symbols."""
        assumed = [guard.expr for guard in self.env.guards]
        assumed += [check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks]
        for symbol, index in self._indices.items():
            bounds = self.env.var_to_range[symbol]
            if isinstance(bounds.lower, sympy.Integer) and (not self._hints[index][1] or bounds.lower > 2):
                assumed.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if isinstance(bounds.upper, sympy.Integer):
                assumed.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        formulas = []
        for condition in dict.fromkeys(assumed):
            try:
                formulas.append(self._formula(condition))
            except KeyError:  # it can't be computed natively, so its symbols are held to their values
                used = [self._indices[each] for each in condition.free_symbols if each in self._indices]
                formulas += [(operator.eq, (index,), self._hints[index][0]) for index in used]
        return tuple(formulas)
