"""What an FX graph says of its values beyond what the IR holds. `csrc/passes/survey.cpp` asks."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from torchtrace._fx import TensorFacts
from torchtrace._fx.builder import is_held_constant
from torchtrace._fx.meta import LazyMeta
from torchtrace.passes import _schemas

_ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

Layout = tuple[tuple[Any, ...], tuple[Any, ...]]


class Record(NamedTuple):
    """A node's value. `facts` and `number` are examples of it, with hints in place of symbols."""

    is_tensor: bool = False
    is_integer: bool = False
    description: str = ""
    requires_grad: bool = False
    facts: TensorFacts | None = None
    number: int | float | None = None


def stored_value(node: fx.Node) -> Any:
    """The example that a tracer left on a node, or None. This makes no lazy entry."""
    return dict.get(node.meta, "val", dict.get(node.meta, "example_value"))


def symbolic_layout(node: fx.Node) -> Layout | None:
    """The sizes and strides of a tensor, if any of them is symbolic. This makes no fake tensor."""
    value, meta = stored_value(node), node.meta
    if value is None and isinstance(meta, LazyMeta) and meta.notes.examples is not None:
        return meta.notes.examples.layouts.get(meta.node_id)
    if isinstance(value, FakeTensor | FunctionalTensor) and _is_strided(value):
        layout = tuple(value.shape), value.stride()
        return layout if any(isinstance(number, torch.SymInt) for number in layout[0] + layout[1]) else None
    return None


def symbols_in(node: fx.Node) -> set[Any]:
    """The symbols in a tensor's sizes and strides, or in an integer."""
    sizes, strides = symbolic_layout(node) or ((stored_value(node),), ())
    formulas = (number.node.expr for number in (*sizes, *strides) if isinstance(number, torch.SymInt))
    return {symbol for formula in formulas for symbol in formula.free_symbols}


class Evidence:
    """One graph's. It stands in for the graph's module, which a graph need not have."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.nodes: list[fx.Node] = list(graph.nodes)
        # Then the IR has only the hints of symbolic sizes, and every node is worth asking about.
        self.is_symbolic = any(map(symbols_in, graph.find_nodes(op="placeholder", sort=False)))
        self._guesser = _schemas.Guesser()

    def __getattr__(self, name: str) -> Any:
        if not is_held_constant(name):
            raise AttributeError(name)
        return getattr(self.graph.owning_module, name, object())

    def recorded_value(self, node: fx.Node) -> Record | None:
        value = stored_value(node)
        if value is None and node.op == "get_attr":
            value = self._attribute(node)
        if isinstance(value, torch.Tensor):
            return _record_tensor(value)
        if isinstance(value, (int, float, *_SYMBOLIC)):
            return _record_number(value)
        if layout := symbolic_layout(node):
            meta = cast(LazyMeta, node.meta)
            facts = meta.notes.read_tensor(meta.node_id)
            return _record_layout(layout, facts[2:]) if facts else None
        # ShapeProp's.
        shape = dict.get(node.meta, "tensor_meta")
        if value is None and hasattr(shape, "stride") and "example_value" not in node.meta:
            return Record(is_tensor=True, description=repr(shape), requires_grad=True)
        return None

    def guess(self, node: fx.Node) -> _schemas.Guess | None:
        return self._guesser.guess(node, self._tensors)

    def is_surely_tensor(self, node: fx.Node) -> bool:
        # A traced node would have metadata.
        return "stack_trace" not in getattr(node.meta, "lazy_keys", ()) and node in self._tensors

    @functools.cached_property
    def _tensors(self) -> set[fx.Node]:
        return self._guesser.find_tensors(self.nodes, set(filter(self._is_declared_tensor, self.nodes)))

    def _is_declared_tensor(self, node: fx.Node) -> bool:
        value = self._attribute(node) if node.op == "get_attr" else stored_value(node)
        is_traced_tensor = "tensor_meta" in getattr(node.meta, "lazy_keys", ())
        return is_traced_tensor or node.type is torch.Tensor or isinstance(value, torch.Tensor)

    def _attribute(self, node: fx.Node) -> Any:
        try:
            return operator.attrgetter(str(node.target))(self.graph.owning_module)
        except AttributeError:
            return None


def _hint(number: Any) -> Any:
    """None for a symbol that depends on data. Unlike `int(number)`, this adds no guard."""
    return number.node.hint if isinstance(number, _SYMBOLIC) else number


def _formula(number: Any) -> str:
    return _spelled(number.node.expr) if isinstance(number, _SYMBOLIC) else str(number)


# Printing an expression takes far longer than all else that is done for a node.
_spelled = functools.lru_cache(maxsize=256, typed=True)(str)


def _record_number(number: Any) -> Record:
    hint = _hint(number)
    is_integer = type(number) in (int, torch.SymInt) and hint is not None
    formula = _formula(number) if isinstance(number, _SYMBOLIC) else ""
    return Record(is_integer=is_integer, description=formula, number=hint)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def _record_tensor(tensor: torch.Tensor) -> Record:
    if type(tensor) not in _ORDINARY_TENSORS or not _is_strided(tensor):
        return Record(requires_grad=tensor.requires_grad)
    kind = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
    flags = tensor.requires_grad, tensor.is_leaf, tensor.is_inference(), tensor.is_conj(), tensor.is_neg()
    return _record_layout((tuple(tensor.shape), tensor.stride()), (*kind, *flags))


def _record_layout(layout: Layout, other_facts: tuple[Any, ...]) -> Record:
    dtype, device, requires_grad, _, _, is_conj, is_neg = other_facts
    sizes, strides = (tuple(map(_hint, numbers)) for numbers in layout)
    if None in sizes + strides:
        return Record(requires_grad=requires_grad)
    formulas = list(map(_formula, (*layout[0], *layout[1])))
    is_static = all(map(str.isdigit, formulas))
    description = "" if is_static else repr((formulas, dtype, device, is_conj, is_neg))
    facts = cast(TensorFacts, (sizes, strides, *other_facts))
    return Record(is_tensor=True, description=description, requires_grad=requires_grad, facts=facts)
