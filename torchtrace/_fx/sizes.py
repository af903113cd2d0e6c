"""Symbolic sizes, on PyTorch's ShapeEnv. Importing this module imports sympy, so static traces never do.

The tracer's own inference still decides dtypes, aliasing and effects, for the sizes of the call in hand. Fake
tensors only say how those sizes follow from the inputs', and are not believed unless the two agree.
"""

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves

from torchtrace._fx.examples import Examples
from torchtrace._fx.meta import LazyMeta, TensorFacts

Size = Any  # an int or a SymInt
Layout = tuple[tuple[Size, ...], tuple[Size, ...]]  # sizes and strides
# Where a symbol's value is found: SIZE or STRIDE, a tensor's source and a dimension; or NUMBER and a source.
Leaf = tuple[int, int, int]
SIZE, STRIDE, NUMBER = range(3)
# What the guards can compute: a number, a Leaf, or a function followed by its operands.
Formula = Any

ANY = -1  # in a pattern; see matches() in csrc/torch/tensors.h

_FUNCTIONS: dict[str, Callable[..., Any]] = {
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
# How to apply a function that the program computed a number with to symbols.
_SYMBOLIC: dict[object, Callable[..., Any]] = {
    **{
        f: f
        for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg)
    },
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.ifloordiv: operator.floordiv,
    operator.index: operator.pos,
    int: operator.pos,
    max: torch.sym_max,
    min: torch.sym_min,
}


def symbolic_form(function: object) -> Callable[..., Any] | None:
    return _SYMBOLIC.get(function)


def _hint(size: Size) -> int:
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def _simplest(size: Size) -> Size:
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def _key(value: object) -> object:
    """Stands for an argument in the memo. Fake tensors are shared and kept, so an address will do for one."""
    if isinstance(value, (tuple, list)):
        return type(value), *map(_key, value)
    if isinstance(value, slice):
        return slice, *map(_key, (value.start, value.stop, value.step))
    if isinstance(value, dict):
        return dict, *map(_key, value.items())
    if isinstance(value, torch.SymInt):
        return value.node.expr
    return id(value) if isinstance(value, torch.Tensor) else (type(value), value)


def _outer_dims(sizes: Sequence[int], strides: Sequence[int]) -> Iterator[tuple[int, int | None]]:
    """Each dimension, innermost first, with the one that it lies just outside of in memory, if any."""
    ends: dict[int, int] = {}
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] != 1, -dim)):
        yield dim, ends.get(strides[dim])
        if strides[dim] != 0:
            ends[strides[dim] * sizes[dim]] = dim


class Sizes:
    """The symbols of one trace."""

    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, static_shapes=True)
        self.symbols: dict[Leaf, Size] = {}
        self.leaves: dict[sympy.Symbol, Leaf] = {}
        self.fakes: dict[object, torch.Tensor] = {}
        self.results: dict[object, Any] = {}

    def symbol(self, leaf: Leaf, value: int) -> Size:
        if leaf not in self.symbols:
            source = ConstantSource("_".join(map(str, ("leaf", *leaf))))
            create = self.env.create_symbol if leaf[0] == SIZE else self.env.create_unspecified_symbol
            symbol = create(value, source, DimDynamic.DYNAMIC)
            self.leaves[symbol] = leaf
            self.symbols[leaf] = self.env.create_symintnode(symbol, hint=value, source=source)
        return self.symbols[leaf]

    def input(
        self, source: int, facts: TensorFacts, open_sizes: Sequence[bool], open_strides: Sequence[bool]
    ) -> tuple[Layout, Layout]:
        """An outside tensor's layout, and the pattern that its guard checks."""
        sizes: list[Size] = [
            self.symbol((SIZE, source, dim), size) if open_sizes[dim] else size
            for dim, size in enumerate(facts[0])
        ]
        strides: list[Size] = list(facts[1])
        pattern = list(facts[1])
        for dim, inner in _outer_dims(facts[0], facts[1]):
            if inner is not None and (open_sizes[inner] or pattern[inner] < 0):
                strides[dim], pattern[dim] = strides[inner] * sizes[inner], ANY - 1 - inner
            elif open_strides[dim]:
                strides[dim], pattern[dim] = self.symbol((STRIDE, source, dim), strides[dim]), ANY
        size_pattern = tuple(
            ANY if is_open else size for size, is_open in zip(facts[0], open_sizes, strict=True)
        )
        return (tuple(sizes), tuple(strides)), (size_pattern, tuple(pattern))

    def fake(self, facts: TensorFacts, layout: Layout | None) -> torch.Tensor:
        sizes, strides = layout or facts[:2]
        key = _key((sizes, strides)), facts[2], facts[3]
        if key not in self.fakes:
            with self.mode:
                dtype = getattr(torch, facts[2])
                self.fakes[key] = torch.empty_strided(sizes, strides, dtype=dtype, device=facts[3])
        return self.fakes[key]

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], gives_operand: bool) -> Any:
        """The result on fake tensors and symbols, or NotImplemented. A target may be a method's name."""
        key = target, _key(args), _key(kwargs), torch.is_autocast_enabled("cpu")
        if key not in self.results:
            function = getattr(torch.Tensor, target) if isinstance(target, str) else target
            self.results[key] = self._try(lambda: function(*args, **kwargs), gives_operand)
        return self.results[key]

    def _try(self, run: Callable[[], Any], gives_operand: bool) -> Any:
        """The call is known to work, so a failure is only a gap in PyTorch's symbolic support."""
        log = logging.getLogger(FakeTensorMode.__module__)
        was_disabled, log.disabled = log.disabled, True
        try:
            # Python's decompositions keep more sizes symbolic, but some copy where eager returns the operand.
            dispatchers: list[Any] = [enable_python_dispatcher, contextlib.nullcontext]
            for dispatcher in reversed(dispatchers) if gives_operand else dispatchers:
                with contextlib.suppress(Exception), self.mode, dispatcher():
                    return run()
            return NotImplemented
        finally:
            log.disabled = was_disabled

    def layouts(
        self, result: Any, expected: list[tuple[TensorFacts, object]]
    ) -> tuple[Layout | None, ...] | None:
        """One for each tensor in a result, None if it is static; or None if they are not what is expected.

        Each expectation comes with the operand that the tensor should be, or None.
        """
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if result is NotImplemented or len(tensors) != len(expected):
            return None
        layouts: list[Layout | None] = []
        for tensor, (facts, operand) in zip(tensors, expected, strict=True):
            sizes, strides = tuple(map(_simplest, tensor.shape)), list(map(_simplest, tensor.stride()))
            if tuple(map(_hint, sizes)) != facts[0] or (operand is not None and tensor is not operand):
                return None
            if tuple(map(_hint, strides)) != facts[1]:  # a kernel chose a dense layout of its own
                for dim, inner in _outer_dims(facts[0], facts[1]):
                    if inner is None and facts[1][dim] > 1 and facts[0][dim] > 1:
                        return None
                    strides[dim] = facts[1][dim] if inner is None else strides[inner] * sizes[inner]
            is_static = all(isinstance(size, int) for size in (*sizes, *strides))
            layouts.append(None if is_static else (sizes, tuple(strides)))
        return tuple(layouts)

    def answer(self, value: Any) -> Formula:
        """What a question about sizes gave, with a formula for each symbol. Sequences become lists."""
        if isinstance(value, tuple):
            return [self.answer(item) for item in value]
        if not isinstance(value, (torch.SymInt, torch.SymBool)):
            return value
        try:
            return self._formula(value.node.expr)
        except KeyError:
            return bool(value) if isinstance(value, torch.SymBool) else int(value)

    @staticmethod
    def specialize(layout: Layout) -> None:
        for size in (*layout[0], *layout[1]):
            int(size)

    def _formula(self, expression: Any) -> Formula:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol:
            return self.leaves[expression]
        function = _FUNCTIONS[type(expression).__name__]
        operands = [self._formula(operand) for operand in expression.args]
        if len(operands) == 1:
            return function, operands[0]
        return functools.reduce(lambda left, right: (function, left, right), operands)

    def conditions(self) -> tuple[Formula, ...]:
        """All that PyTorch has assumed about the symbols."""
        assumed = [guard.expr for guard in self.env.guards]
        assumed += [check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks]
        for symbol, leaf in self.leaves.items():
            bounds = self.env.var_to_range[symbol]
            if isinstance(bounds.lower, sympy.Integer) and (leaf[0] != SIZE or bounds.lower > 2):
                assumed.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
            if isinstance(bounds.upper, sympy.Integer):
                assumed.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        formulas = []
        for condition in dict.fromkeys(assumed):
            try:
                formulas.append(self._formula(condition))
            except KeyError:  # it can't be computed natively, so its symbols are held to their values
                leaves = [self.leaves[symbol] for symbol in condition.free_symbols if symbol in self.leaves]
                formulas += [(operator.eq, leaf, _hint(self.symbols[leaf])) for leaf in leaves]
        return tuple(formulas)

    def annotate(self, gm: fx.GraphModule, values: dict[int, Any]) -> None:
        """Makes the graph's example values symbolic. `values` has layouts and symbols, by node id."""
        notes = next(node.meta.notes for node in gm.graph.nodes if isinstance(node.meta, LazyMeta))
        layouts = {node: value for node, value in values.items() if isinstance(value, tuple)}
        notes.examples = Examples(notes, self.mode, layouts)
        for node in values.keys() - layouts.keys():
            notes.nodes[node].meta["example_value"] = values[node]
        gm.meta["fake_mode"] = self.mode
