"""What an FX graph says of its values beyond what the IR holds. `csrc/tensor/survey.cpp` asks."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from torchtrace._fx import is_held_constant
from torchtrace._fx_meta import TensorFacts
from torchtrace.passes import _schemas

_ORDINARY_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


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


class Evidence:
    """One graph's. It stands in for the graph's module, which a graph need not have."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.nodes: list[fx.Node] = list(graph.nodes)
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


def _record_number(number: Any) -> Record:
    hint = _hint(number)
    is_integer = type(number) in (int, torch.SymInt) and hint is not None
    formula = str(number) if isinstance(number, _SYMBOLIC) else ""
    return Record(is_integer=is_integer, description=formula, number=hint)


def _record_tensor(tensor: torch.Tensor) -> Record:
    requires_grad = tensor.requires_grad
    is_strided = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    if type(tensor) not in _ORDINARY_TENSORS or not is_strided:
        return Record(requires_grad=requires_grad)
    numbers = (*tensor.shape, *tensor.stride())
    hints = tuple(map(_hint, numbers))
    if None in hints:
        return Record(requires_grad=requires_grad)
    kind = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
    bits = tensor.is_conj(), tensor.is_neg()
    state = requires_grad, tensor.is_leaf, tensor.is_inference()
    facts = (hints[: tensor.dim()], hints[tensor.dim() :], *kind, *state, *bits)
    is_symbolic = any(isinstance(number, torch.SymInt) for number in numbers)
    description = repr((numbers, kind, bits)) if is_symbolic else ""
    return Record(is_tensor=True, description=description, requires_grad=requires_grad, facts=facts)
