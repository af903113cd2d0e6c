"""Holds what a trace assumed of its sizes against what the user asked for, on PyTorch's symbols."""

import builtins
import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import bound_sympy

from torchtrace._base.errors import TorchTraceError
from torchtrace._export.dynamic_shapes import Wishes, kind_of
from torchtrace._export.formulas import function_of

Place = tuple[int, int]  # a leaf of the arguments, and one of its dimensions
# ("size", leaf, dim), a number, or a key of sizes.FUNCTIONS and its operands.
Condition = Any
_BOUNDS = (operator.ge, operator.le, operator.ne)  # a branch of the program asks for their truth instead
_LARGE = sympy.Integer(1 << 30)
_SYMBOLIC: dict[Any, Any] = {
    builtins.min: torch.sym_min,
    builtins.max: torch.sym_max,
    float: torch.sym_float,
    int: torch.sym_int,
}


class FreeSizes:
    def __init__(self, leaves: Sequence[Any], names: Sequence[str], wishes: Sequence[Wishes]) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        self._leaves, self._names = leaves, names
        self._places = {id(leaf): place for place, leaf in enumerate(leaves)}
        self._wishes = {(leaf, dim): wish for leaf, each in enumerate(wishes) for dim, wish in each.items()}
        self._roots: dict[str, Any] = {}  # by the name of their Dim
        self._sizes = {place: self._make(place, wish) for place, wish in self._wishes.items()}
        self._symbols = {place: size.node.expr.free_symbols for place, size in self._sizes.items()}
        self._guards: list[tuple[Any, Any]] = []  # of the trace
        self._values: dict[int, Any] = {}  # of its formulas, by id
        self.unproven: list[sympy.Basic] = []  # what no range or equation says

    def _name(self, place: Place) -> str:
        return f"{self._names[place[0]]}.size({place[1]})"

    def _hint(self, place: Place) -> int:
        return int(self._leaves[place[0]].size(place[1]))

    def _make(self, place: Place, wish: Any) -> Any:
        root = getattr(wish, "root", wish)
        offset, step = (wish.fn(0), wish.fn(1) - wish.fn(0)) if root is not wish else (0, 1)
        hint, rest = divmod(self._hint(place) - offset, step)
        lowest, highest = root.min or 0, int_oo if root.max is None else root.max
        key = root.__name__ if kind_of(root) == "NAMED" else self._name(place)
        if (
            rest
            or not max(lowest, 2) <= hint <= highest
            or (key in self._roots and self._roots[key].node.hint != hint)
        ):
            raise TorchTraceError(
                f"{self._name(place)} is {self._hint(place)} in the example, which doesn't fit {wish!r}"
            )
        if key not in self._roots:
            source = ConstantSource(f"size_{len(self._roots)}")
            symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self.env.constrain_symbol_range(symbol, max(lowest, 2), highest)
            self._roots[key] = self.env.create_symintnode(symbol, hint=hint, source=source)
        return self._roots[key] if root is wish else self._roots[key] * step + offset

    def size_of(self, tensor: torch.Tensor, dim: int) -> Any:
        """An int, unless it is free."""
        size = self._sizes.get((self._places.get(id(tensor), -1), dim))
        return size if size is not None and size.node.expr.free_symbols else tensor.size(dim)

    def is_free(self, tensor: Any) -> list[bool]:
        dims = range(tensor.dim()) if isinstance(tensor, torch.Tensor) else ()
        return [isinstance(self.size_of(tensor, dim), torch.SymInt) for dim in dims]

    def strides_of(self, tensor: torch.Tensor) -> list[Any]:
        strides, step = list[Any](tensor.stride()), 1
        for dim in reversed(tensor.dim_order()) if any(self.is_free(tensor)) else ():
            strides[dim], step = step, step * self.size_of(tensor, dim)
        return strides

    def fake(self, tensor: torch.Tensor) -> FakeTensor:
        sizes = [self.size_of(tensor, dim) for dim in range(tensor.dim())]
        meta = torch.empty_strided(sizes, self.strides_of(tensor), dtype=tensor.dtype, device="meta")
        return FakeTensor(self.mode, meta, tensor.device)

    def accept(self, guards: Sequence[tuple[Any, Any, str]]) -> None:
        """Those of a trace; see `size_guards` in csrc/frame/whole.cpp."""
        for formula, expected, line in _without_skipped_slices(guards):
            self._guards.append((formula, expected))
            with self.judging(line, is_of_operator=type(formula) is list and formula[0] in _BOUNDS):
                value = self._evaluate(formula, self._values, {})
                bool(value if isinstance(value, torch.SymBool) else value == expected)

    def _evaluate(self, formula: Any, known: dict[int, Any], given: dict[Place, int]) -> Any:
        """With `given` sizes, the others are the example's."""
        if type(formula) is tuple and len(formula) == 1:
            return formula[0]
        if type(formula) is tuple:
            tensor, part, dim = formula
            if given:
                return (
                    given.get((self._places.get(id(tensor), -1), dim), tensor.size(dim))
                    if part == "size"
                    else tensor.stride(dim)
                )
            return self.size_of(tensor, dim) if part == "size" else self.strides_of(tensor)[dim]
        if id(formula) not in known:
            function, parts = function_of(formula), formula[1:]
            operands = [self._evaluate(part, known, given) for part in parts]
            try:
                known[id(formula)] = _SYMBOLIC.get(function, function)(*operands)
            except TypeError:  # it only takes plain numbers, and asking for them fixes them
                known[id(formula)] = formula[0](*map(_plain, operands))
        return known[id(formula)]

    @contextlib.contextmanager
    def judging(self, line: str, *, is_of_operator: bool) -> Iterator[None]:
        """Refuses what is assumed meanwhile, unless the user has left those sizes to us.

        Tracing takes the sizes that operators give to be at least 2, so those may raise a Dim's minimum.
        """
        count = len(self.env.guards)
        yield
        for guard in self.env.guards[count:]:
            places = [place for place, symbols in self._symbols.items() if symbols & guard.expr.free_symbols]
            kinds = {place: kind_of(self._wishes[place]) for place in places}
            for place in places:
                if kinds[place] != "AUTO" and not self._sizes[place].node.expr.free_symbols:
                    self._refuse(place, f"it to be {self._hint(place)}", line)
            when_large = guard.expr.xreplace(dict.fromkeys(guard.expr.free_symbols, _LARGE))
            is_minimum = is_of_operator and when_large == sympy.true and not guard.expr.is_Equality
            is_minimum &= all((self._wishes[place].min or 0) <= 2 for place in places)
            if set(kinds.values()) == {"NAMED"} and not is_minimum:
                names = {root.node._expr: sympy.Symbol(key) for key, root in self._roots.items()}
                self._refuse(places[0], f"{guard.expr.xreplace(names)}, which its Dim doesn't promise", line)
            if bound_sympy(self.env.replace(guard.expr), self.env.var_to_range).lower != sympy.true:
                self.unproven.append(guard.expr)

    def _refuse(self, place: Place, need: str, line: str) -> NoReturn:
        raise TorchTraceError(f"{self._name(place)} can't be free: {line or 'an operator'} needs {need}")

    def _may_be_one(self, symbol: sympy.Symbol) -> bool:
        """Tracing takes a size to be at least 2. That only matters if the program has asked."""
        places = [place for place, size in self._sizes.items() if size.node.expr == symbol]
        if (
            any((self._wishes[place].min or 0) > 1 for place in places)
            or self.env.var_to_range[symbol].lower > 2
        ):
            return False
        hints = {root.node._expr: root.node.hint for root in self._roots.values()} | {symbol: 1}
        given = {place: int(size.node.expr.xreplace(hints)) for place, size in self._sizes.items()}
        known: dict[int, Any] = {}
        with contextlib.suppress(ArithmeticError, ValueError):
            return all(
                self._evaluate(formula, known, given) == expected for formula, expected in self._guards
            )
        return False

    def conditions(self, *, beyond_ranges: bool = False) -> list[tuple[Condition, str]]:
        """What a call must meet, each with its text."""
        dims = {place: sympy.Symbol(self._name(place), integer=True) for place in self._sizes}
        free = {place: size.node.expr for place, size in self._sizes.items() if size.node.expr.free_symbols}
        solved: dict[sympy.Symbol, Any] = {}
        for place, size in sorted(free.items(), key=lambda pair: not pair[1].is_Symbol):
            for symbol in size.free_symbols - solved.keys():
                offset, step = size.subs(symbol, 0), size.coeff(symbol)
                solved[symbol] = FloorDiv(dims[place] - offset, step) if step != 1 else dims[place] - offset
        found = [self.env.replace(each).xreplace(solved) for each in self.unproven]
        related = {place: size for place, size in free.items() if not (beyond_ranges and size.is_Symbol)}
        found += [sympy.Eq(dims[place], size.xreplace(solved)) for place, size in related.items()]
        if not beyond_ranges:
            for symbol, size in solved.items():
                bounds = self.env.var_to_range[symbol]
                found.append(sympy.Ge(size, 1 if self._may_be_one(symbol) else bounds.lower))
                found += [sympy.Le(size, bounds.upper)] if bounds.upper != int_oo else []
        places = {symbol: place for place, symbol in dims.items()}
        return [(_condition_of(each, places), _text_of(each)) for each in found if each != sympy.true]

    def ranges(self) -> dict[sympy.Expr, Any]:
        """For an ExportedProgram."""
        sizes = [size.node.expr for size in (*self._roots.values(), *self._sizes.values())]
        return {size: bound_sympy(size, self.env.var_to_range) for size in sizes if size.free_symbols}


def _without_skipped_slices(guards: Sequence[tuple[Any, Any, str]]) -> Iterator[tuple[Any, Any, str]]:
    """PyTorch skips a slice that takes all, so `table[:, :n]` assumes n < 512 besides n <= 512.

    That changes no value, so only the second counts.
    """
    limits: dict[tuple[int, str], set[int]] = {}

    def is_limit(formula: Any) -> bool:
        return type(formula) is list and formula[0] is operator.le and len(formula[2]) == 1

    for formula, _, line in guards:
        if is_limit(formula):
            limits.setdefault((_identity_of(formula[1]), line), set()).add(formula[2][0])
    for formula, expected, line in guards:
        known = limits[_identity_of(formula[1]), line] if is_limit(formula) else set()
        if not (known and formula[2][0] == min(known) and min(known) + 1 in known):
            yield formula, expected, line


def _identity_of(formula: Any) -> int:
    return id(formula) if type(formula) is list else hash((id(formula[0]), *formula[1:]))


def _plain(number: Any) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(number)](number) if type(number) in kinds else number


def _text_of(condition: sympy.Basic) -> str:
    return (
        f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)
    )


def _condition_of(expression: sympy.Basic, places: dict[sympy.Symbol, Place]) -> Condition:
    if expression.is_Symbol:
        return "size", *places[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    return type(expression).__name__, *(_condition_of(part, places) for part in expression.args)
